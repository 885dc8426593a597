"""The NNX and linen modules, held to the oracle."""

from functools import partial
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxgru
from tests import oracle
from tests.problems import GRU, assert_close, assert_equal, draw, tolerance

KEY = jax.random.key(0)
NORMAL = nn.initializers.normal(0.5)


def random_like(tree):
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda x: jnp.asarray(0.5 * rng.standard_normal(x.shape), x.dtype), tree)


@pytest.fixture(params=["nnx", "linen"])
def build(request, cell):
    """Makes a module with random parameters, ready to call. Returns it and each layer's parameters."""

    def build(features=3, **options):
        if request.param == "nnx":
            module = getattr(jaxgru.nnx, cell.name)(features, 5, **options, rngs=nnx.Rngs(0))
            nnx.update(module, random_like(nnx.state(module, nnx.Param)))
            return module, module.get_params()
        module = getattr(jaxgru.linen, cell.name)(5, **options)
        variables = random_like(jax.eval_shape(module.init, KEY, None, jnp.zeros((6, 4, features))))
        layers = [cell.params(**{"w_ih": None} | fields) for fields in variables["params"].values()]
        return module.bind(variables, rngs={"dropout": KEY}), layers

    return build


def test_one_layer_is_the_function(cell, build, implementation):
    module, (params,) = build(learn_initial_state=True, implementation=implementation)
    _, carry, xs, reset, lengths, _ = draw(cell)
    limit = tolerance(implementation)
    assert_close(module(carry, xs, reset, lengths=lengths), oracle.run(params, carry, xs, reset, lengths), limit)
    assert_close(module(module.initialize_carry((4,)), xs), oracle.run(params, None, xs), limit)


def test_options_reach_the_function(cell, build):
    options = {"reverse": True, "fast_activations": True}
    module, (params,) = build(5 * cell.gates, projected_inputs=True, use_bias=False, time_major=False, **options)
    xs = draw(cell, features=5 * cell.gates).xs
    carry, ys = module(None, xs.swapaxes(0, 1))
    assert len(jax.tree.leaves(params)) == 1
    assert_close((carry, ys.swapaxes(0, 1)), oracle.run(params, None, xs, **options), 1e-5)


def test_steps_through_a_stack_in_a_scan(cell, build):
    module, layers = build(num_layers=2, learn_initial_state=True)
    _, _, xs, reset, *_ = draw(cell)
    low, hidden = oracle.run(layers[0], None, xs, reset)
    high, ys = oracle.run(layers[1], None, hidden, reset)
    wanted = jax.tree.map(lambda *s: np.stack(s), low, high), ys
    assert_close(module(None, xs, reset), wanted, 1e-5)
    got = lax.scan(lambda carry, now: module.step(carry, *now), module.initialize_carry(4), (xs, reset))
    assert_close(got, wanted, 1e-5)


@pytest.mark.parametrize("time_major", [True, False])
def test_neither_direction_sees_across_an_episode(cell, build, implementation, time_major):
    options = {"learn_initial_state": True, "time_major": time_major, "implementation": implementation}
    module, layers = build(num_layers=2, bidirectional=True, **options)
    _, _, xs, reset, lengths, _ = draw(cell, 9, seed=2)
    wanted = np.zeros((9, 4, 10))
    for row in range(4):
        for episode in np.split(np.arange(lengths[row]), np.flatnonzero(reset[: lengths[row], row])):
            x = xs[episode, row : row + 1]
            for ahead, back in (layers[:2], layers[2:]):
                x = np.concatenate([oracle.run(ahead, None, x)[1], oracle.run(back, None, x, reverse=True)[1]], -1)
            wanted[episode, row] = x[:, 0]
    arrange = (lambda x: x) if time_major else (lambda x: x.swapaxes(0, 1))
    ys = module(None, arrange(xs), arrange(reset), lengths=lengths)[1]
    assert_close(arrange(ys), wanted, tolerance(implementation))

    own = np.zeros((9, 4), bool)
    own[:, 0] = reset[:, 0].cumsum() == 1
    changed = arrange(module(None, arrange(xs + own[..., None]), arrange(reset), lengths=lengths)[1] != ys)
    assert own.any()
    assert changed.any(-1).tolist() == own.tolist()


def test_dropout_acts_between_layers(cell, build):
    (module, _), (plain, _), xs = build(num_layers=2, dropout=0.5), build(num_layers=2), draw(cell).xs
    assert_equal(module(None, xs, deterministic=True), plain(None, xs))
    (carry, ys), (plain_carry, plain_ys) = module(None, xs), plain(None, xs)
    assert_equal(jax.tree.leaves(carry)[0][0], jax.tree.leaves(plain_carry)[0][0])
    assert ys.all()
    assert not np.allclose(ys, plain_ys, atol=0.01)
    assert not np.allclose(ys, module(None, xs)[1], atol=0.01)


@pytest.mark.parametrize(
    ("dtype", "param_dtype", "result"),
    [(jnp.bfloat16, jnp.float32, jnp.bfloat16), (None, jnp.bfloat16, jnp.float32), (jnp.float16,) * 3],
)
def test_dtypes(cell, build, dtype, param_dtype, result):
    (module, (params,)), xs = build(dtype=dtype, param_dtype=param_dtype), draw(cell).xs
    _, ys = lax.scan(module.step, module.initialize_carry(4), xs)
    assert (params.w_hh.dtype, ys.dtype, module(None, xs)[1].dtype) == (param_dtype, result, result)
    assert_close(ys, oracle.run(params, None, xs)[1], 2e-2)


def test_flax_initializers():
    options = {"kernel_init": nn.initializers.ones, "recurrent_kernel_init": nn.initializers.zeros, "bias_init": NORMAL}
    (params,) = jaxgru.nnx.GRU(3, 5, **options, rngs=nnx.Rngs(0)).get_params()
    tree = jaxgru.linen.GRU(5, **options).init(KEY, None, draw(GRU).xs)["params"]["layer_0"]
    for p in (params, SimpleNamespace(**tree)):
        assert (p.w_ih.min(), p.w_hh.any(), p.b_ih.all(), p.b_hh.all()) == (1, False, True, True)


@pytest.mark.parametrize("grad", [jax.grad, nnx.grad])
def test_gradients_of_an_nnx_module(cell, grad):
    params, carry, xs, reset, _, (_, dys) = draw(cell)
    module = getattr(jaxgru.nnx, cell.name).from_params(params)
    assert not nnx.state(module, nnx.RngState)
    got = jax.jit(grad(lambda module: (module(carry, xs, reset)[1] * dys).sum()))(module)
    wanted = oracle.gradients(lambda *args: oracle.run(*args, reset)[1], (params, carry, xs), dys)[0]
    assert_close(jax.tree.leaves(got), jax.tree.leaves(wanted._asdict()), 1e-5)


def test_cells_in_flax_rnn(cell):
    params, _, xs, *_ = draw(cell)
    wanted = np.concatenate([oracle.run(params, None, xs, reverse=reverse)[1] for reverse in (False, True)], -1)
    ours = getattr(jaxgru.nnx, f"{cell.name}Cell")(3, 5, learn_initial_state=True, rngs=nnx.Rngs(0))
    nnx.update(ours, {"layer_0": jax.device_put(params._asdict())})
    assert_close(nnx.Bidirectional(nnx.RNN(ours), nnx.RNN(ours), time_major=True)(xs), wanted, 1e-5)

    rnn = lambda: nn.RNN(getattr(jaxgru.linen, f"{cell.name}Cell")(5, learn_initial_state=True))  # noqa: E731
    both, tree = nn.Bidirectional(rnn(), rnn(), time_major=True), {"cell": {"layer_0": params._asdict()}}
    variables = {"params": {"forward_rnn": tree, "backward_rnn": tree}}
    assert jax.tree.map(jnp.shape, both.init(KEY, xs)) == jax.tree.map(jnp.shape, variables)
    assert_close(both.apply(variables, xs), wanted, 1e-5)


class CopiedRNN(nn.Module):
    """What RL code bases have today. One that also makes a cell for its zeros gets the name `GRUCell_1`."""

    cell_name: str

    @partial(nn.scan, variable_broadcast="params", split_rngs={"params": False})
    @nn.compact
    def __call__(self, carry, x):
        return nn.GRUCell(5, bias_init=NORMAL, name=self.cell_name)(jnp.where(x[1][:, None], 0, carry), x[0])


@pytest.mark.parametrize("name", ["GRUCell_0", "GRUCell_1"])
def test_scanned_rnn_takes_over_a_checkpoint(name, implementation):
    _, carry, xs, reset, _, cotangents = draw(GRU)
    theirs, ours = CopiedRNN(name), jaxgru.linen.ScannedRNN(implementation=implementation)
    variables = theirs.init(KEY, carry, (xs, reset))

    def results(module):
        outputs, pullback = jax.vjp(lambda v, carry, xs: module.apply(v, carry, (xs, reset)), variables, carry, xs)
        return outputs, pullback(cotangents)

    with jax.default_matmul_precision("highest"):
        wanted = results(theirs)
    assert_close(results(ours), wanted, tolerance(implementation))
    fresh = ours.init(KEY, ours.initialize_carry(4, 5), (xs, reset))["params"]
    assert jax.tree.map(jnp.shape, fresh) == {"GRUCell_0": jax.tree.map(jnp.shape, variables["params"][name])}


@pytest.mark.parametrize(
    ("options", "call", "message"),
    [
        ({"bidirectional": True}, lambda m, xs: m.step(None, xs[0]), "step cannot run a bidirectional layer"),
        ({"num_layers": 2}, lambda m, xs: m(np.zeros((4, 5), "f"), xs), r"carry must have shape \(2, \*batch, 5\)"),
        ({"num_layers": 0}, None, "num_layers must be at least 1"),
        ({"num_layers": 2, "dropout": 1.0}, None, "dropout must be"),
        ({"bidirectional": True, "reverse": True}, None, "reverse must be False"),
        ({"dtype": jnp.int32}, None, "dtype must be"),
        ({"dtype": jnp.float32}, lambda m, xs: m(None, xs.astype(int)), "xs must be float16"),
    ],
)
@pytest.mark.parametrize("cell", [GRU], ids=["gru"])
def test_errors(build, options, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(build(**options)[0], draw(GRU).xs)
