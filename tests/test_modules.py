"""The NNX and linen modules, held to the oracle."""

import dataclasses
from collections import namedtuple
from functools import partial
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from jax import lax

import jaxgru
from jaxgru import _compat, _stack
from tests import oracle
from tests.problems import GRU, LSTM, assert_close, assert_equal, draw, tolerance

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


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({"dtype": jnp.bfloat16, "num_layers": 2}, jnp.float32),
        ({"dtype": jnp.float16, "param_dtype": jnp.float16, "bidirectional": True}, jnp.float32),
        ({"dtype": jnp.bfloat16, "param_dtype": jnp.float64}, jnp.float32),
        ({"dtype": jnp.float64}, jnp.float64),
    ],
)
@pytest.mark.parametrize("cell", [LSTM], ids=["lstm"])
def test_the_default_carry_has_the_dtype_of_initialize_carry(cell, options, wanted, x64):
    module, xs = jaxgru.linen.LSTM(5, **options), draw(cell).xs
    calls = [partial(module.init_with_output, KEY, None, xs)]
    if not module.bidirectional:
        calls.append(partial(module.init_with_output, KEY, None, xs[0], method="step"))
    carries = [module.initialize_carry(4), *(jax.eval_shape(call)[0][0] for call in calls)]
    assert {x.dtype for x in jax.tree.leaves(carries)} == {jnp.dtype(wanted)}


def test_a_long_memory_steps_on_from_the_default_carry(cell):
    """The second gate keeps the state. A step then changes it by less than bfloat16 can show."""
    params = draw(cell).params
    params = params._replace(b_ih=params.b_ih + 6 * (np.arange(5 * cell.gates) // 5 == 1))
    params, xs = jax.tree.map(lambda x: jnp.asarray(x, jnp.bfloat16), (params, np.ones((600, 1, 3))))
    module, wanted = getattr(jaxgru.nnx, cell.name).from_params(params), oracle.run(params, None, xs)[0]
    for carry, done in ((cell.layer(params, None, xs[:10])[0], 10), (module.step(None, xs[0])[0], 1)):
        assert {x.dtype for x in jax.tree.leaves(carry)} == {jnp.dtype("float32")}
        assert_close(lax.scan(module.step, carry, xs[done:])[0], wanted, 2e-2)


def test_flax_initializers():
    options = {"kernel_init": nn.initializers.ones, "recurrent_kernel_init": nn.initializers.zeros, "bias_init": NORMAL}
    (params,) = jaxgru.nnx.GRU(3, 5, **options, rngs=nnx.Rngs(0)).get_params()
    tree = jaxgru.linen.GRU(5, **options).init(KEY, None, draw(GRU).xs)["params"]["layer_0"]
    for p in (params, SimpleNamespace(**tree)):
        assert (p.w_ih.min(), p.w_hh.any(), p.b_ih.all(), p.b_hh[:10].any()) == (1, False, True, False)


@pytest.mark.parametrize("scheme", ["flax", "torch"])
def test_bias_init_means_what_it_does_in_flax(cell, scheme):
    _, carry, xs, *_ = draw(cell)
    zeros, name = nn.initializers.zeros, f"{cell.name}Cell"
    inits = {"kernel_init": zeros, "recurrent_kernel_init": zeros, "bias_init": nn.initializers.ones}
    theirs, ours = getattr(nn, name)(5, **inits), getattr(jaxgru.linen, name)(5, **inits, scheme=scheme)
    assert_close(*(module.init_with_output(KEY, carry, xs[0])[0] for module in (ours, theirs)), 1e-6)
    theirs = getattr(nnx, name)(3, 5, **inits, rngs=nnx.Rngs(0))
    ours = getattr(jaxgru.nnx, name)(3, 5, **inits, scheme=scheme, rngs=nnx.Rngs(0))
    assert_close(ours(carry, xs[0]), theirs(carry, xs[0]), 1e-6)


COLUMNS, UNITS = jax.sharding.PartitionSpec(None, "model"), jax.sharding.PartitionSpec("model")
SPECS = {"w_ih": COLUMNS, "w_hh": COLUMNS, "b_ih": UNITS, "b_hh": UNITS}


def annotated(with_partitioning):
    kernel, bias = with_partitioning(NORMAL, (None, "model")), with_partitioning(NORMAL, ("model",))
    return {"kernel_init": kernel, "recurrent_kernel_init": kernel, "bias_init": bias}


def test_partitioning_annotations_in_linen():
    xs, options = draw(LSTM).xs, {"forget_bias": 1.0, "param_dtype": jnp.bfloat16}
    module = jaxgru.linen.LSTM(5, **annotated(nn.with_partitioning), **options)
    plain = jaxgru.linen.LSTM(5, **annotated(lambda init, names: init), **options)
    variables = jax.jit(module.init)(KEY, None, xs)
    assert nn.get_partition_spec(variables) == {"params": {"layer_0": SPECS}}
    assert_equal(nn.meta.unbox(variables), jax.jit(plain.init)(KEY, None, xs))
    assert_equal(module.apply(variables, None, xs), plain.apply(nn.meta.unbox(variables), None, xs))


@pytest.mark.parametrize("api", [nn, nnx], ids=["linen's", "its own"])
def test_partitioning_annotations_in_nnx(api):
    mesh, xs = jax.sharding.Mesh(jax.devices("cpu")[:2], ("model",)), draw(GRU).xs
    (params,) = jaxgru.nnx.GRU(3, 4, **annotated(lambda init, names: init), rngs=nnx.Rngs(0)).get_params()
    options = annotated(partial(api.with_partitioning, mesh=mesh))
    for module in (jaxgru.nnx.GRU(3, 4, **options, rngs=nnx.Rngs(0)), jaxgru.nnx.GRU.from_params(params, **options)):
        assert nnx.to_pure_dict(nnx.get_partition_spec(nnx.state(module))) == {"layer_0": SPECS}
        assert_close(module(None, xs), oracle.run(params, None, xs), 1e-5)


def test_the_typed_keywords_are_the_options():
    assert set(_stack.CellKeywords.__annotations__) == {field.name for field in dataclasses.fields(_stack.Options)}


def test_tabulate(cell):
    try:
        nnx.tabulate(nnx.GRUCell(3, 5, rngs=nnx.Rngs(0)), jnp.ones(5), jnp.ones(3))
    except IndexError:
        pytest.skip("this Flax cannot tabulate its own cell")

    class Network(nnx.Module):
        def __init__(self, rngs):
            self.layer = getattr(jaxgru.nnx, cell.name)(3, 5, rngs=rngs)
            self.cell = getattr(jaxgru.nnx, f"{cell.name}Cell")(5, 2, rngs=rngs)

        def __call__(self, xs):
            carry, _ = self.layer(None, xs)
            _, y = cell.step(self.layer.get_params()[0], carry, xs[0])
            return self.cell(None, y)

    table = nnx.tabulate(Network(nnx.Rngs(0)), jnp.ones((6, 4, 3)), console_kwargs={"width": 200})
    assert f"{cell.name}Cell" in table
    assert f"Total Parameters: {cell.gates * (5 * 10 + 2 * 9)} " in table


def test_a_list_of_carries_is_one_for_each_layer():
    """With as many rows as layers, the shapes cannot tell."""
    (low, first, xs, *_), (high, second, *_) = draw(GRU, rows=2), draw(GRU, rows=2, features=5, seed=1)
    wanted = oracle.run(high, second, oracle.run(low, first, xs)[1])[1]
    module = jaxgru.nnx.GRU.from_params([low, high])
    for carry in ([first, second], (jnp.asarray(first), jnp.asarray(second))):
        assert_close(module(carry, xs)[1], wanted, 1e-5)
    with pytest.raises(TypeError, match=r"a tuple \(c, h\) of two arrays, each with a leading axis of 2"):
        jaxgru.nnx.LSTM(3, 5, num_layers=2, rngs=nnx.Rngs(0))([(first, second), (first, second)], xs)


@pytest.mark.parametrize(
    ("fields", "hidden_first"),
    [
        ("hidden cell", True),
        ("h c", True),
        ("hx memory", True),
        ("hn cn", True),
        ("last_hiddens last_cells", True),
        ("cell_hstate cell_cstate", True),
        ("cn hn", False),
        ("state cache", False),
        ("c h", False),
        ("cell_state h_t", False),
        ("a b", False),
    ],
)
def test_a_named_carry_is_read_by_its_names(fields, hidden_first):
    params, carry, xs, _, steps, _ = draw(LSTM, steps=1)

    def named(pair):
        return State(*pair[:: -1 if hidden_first else 1])

    State, (final, ys) = namedtuple("State", fields), oracle.run(params, carry, xs)
    assert_close(jaxgru.lstm(params, named(carry), xs), (named(final), ys), 1e-5)
    assert_close(jaxgru.lstm_step(params, named(carry), xs[0]), (named(final), ys[0]), 1e-5)
    assert_close(jaxgru.rollout_step(params, jaxgru.RolloutState(named(carry), steps), xs[0])[0][0], named(final), 1e-5)
    if fields == "hidden cell":
        twice = partial(jax.tree.map, lambda s: np.stack([s, s]))
        assert_close(jaxgru.nnx.LSTM.from_params(params)(named(carry), xs)[0], named(final), 1e-5)
        both = jaxgru.nnx.LSTM.from_params([params] * 2, bidirectional=True)
        assert_close(both(twice(named(carry)), xs)[0], twice(named(final)), 1e-5)


def test_haikus_own_state():
    hk, (params, (c, h), xs, *_) = pytest.importorskip("haiku"), draw(LSTM).without("b_hh")
    # Its gates are i, g, f, o, and it adds 1 to the forget gate.
    i, f, g, o = np.split(np.vstack([params.w_ih, params.w_hh, params.b_ih - np.repeat([0, 1, 0, 0], 5)]), 4, axis=1)
    joined, state = np.hstack([i, g, f, o]), hk.LSTMState(hidden=h, cell=c)
    theirs = hk.transform(lambda: hk.dynamic_unroll(hk.LSTM(5), xs, state))
    ys, final = theirs.apply({"lstm/linear": {"w": joined[:-1], "b": joined[-1]}}, None)
    assert_close(jaxgru.lstm(params, state, xs), (final, ys), 1e-5)


@pytest.mark.parametrize("api", [jax, nnx], ids=["jax", "nnx"])
def test_gradients_of_an_nnx_module(cell, api):
    if api is jax and jax.tree_util.all_leaves([nnx.Linear(1, 1, rngs=nnx.Rngs(0))]):
        pytest.skip("this Flax's modules are not pytrees")
    params, carry, xs, reset, _, (_, dys) = draw(cell)
    module = getattr(jaxgru.nnx, cell.name).from_params(params)
    assert not nnx.state(module, nnx.RngState)
    got = api.jit(api.grad(lambda module: (module(carry, xs, reset)[1] * dys).sum()))(module)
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


def test_a_checkpoint_restores_into_scanned_rnn(tmp_path):
    _, carry, xs, reset, *_ = draw(GRU)
    theirs, ours = CopiedRNN("GRUCell_1"), jaxgru.linen.ScannedRNN(cell_name="GRUCell_1")
    saved, target = (random_like(jax.eval_shape(m.init, KEY, carry, (xs, reset))) for m in (theirs, ours))
    target = jax.tree.map(jnp.zeros_like, target)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", saved)
        checkpointer.wait_until_finished()
        assert_equal(checkpointer.restore(tmp_path / "saved", target), saved)
    restored = serialization.from_bytes(target, serialization.to_bytes(saved))
    assert_close(ours.apply(restored, carry, (xs, reset)), theirs.apply(saved, carry, (xs, reset)), 1e-5)


def test_other_copies_forms_of_scanned_rnn():
    ScannedRNN, (params, carry, xs, reset, *_) = jaxgru.linen.ScannedRNN, draw(GRU).without("h0")
    variables = {"params": {"GRUCell_0": jaxgru.convert.to_flax(params)}}
    assert ScannedRNN(5) == ScannedRNN(hidden_size=5)
    assert_close(ScannedRNN(5).apply(variables, carry, (xs, reset)), oracle.run(params, carry, xs, reset), 1e-5)
    assert ScannedRNN(5).initialize_carry(4).shape == ScannedRNN().initialize_carry(4, 5).shape == (4, 5)
    assert ScannedRNN.initialize_carry((4, 2), 5).shape == (4, 2, 5)
    assert ScannedRNN.initialize_carry(np.int64(4), jnp.array(5)).shape == (4, 5)
    xs_of_any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b,"), jnp.float32)
    assert jax.eval_shape(lambda x: ScannedRNN.initialize_carry(x.shape[0], 5), xs_of_any_batch).shape[1] == 5
    assert [(ScannedRNN(n).hidden_size, ScannedRNN(n).precision) for n in (1, 2, 3)] == [
        (1, None),
        (2, None),
        (3, None),
    ]
    for call in (
        lambda: ScannedRNN.initialize_carry(4),
        lambda: ScannedRNN.initialize_carry(5, 2, 4),
        lambda: ScannedRNN.initialize_carry(KEY, (4, 5)),
        lambda: ScannedRNN().init(KEY, ScannedRNN.initialize_carry(5, 4), (xs, reset)),
        lambda: ScannedRNN(8).init(KEY, carry, (xs, reset)),
        lambda: ScannedRNN().init(KEY, (carry, carry), (xs, reset)),
        lambda: ScannedRNN(5, "lstm"),
        lambda: ScannedRNN("highest"),
        lambda: ScannedRNN(None, True),
        lambda: ScannedRNN({"GRU_HIDDEN_DIM": 5}),
        lambda: ScannedRNN.initialize_carry(KEY, 4),
        lambda: ScannedRNN.initialize_carry(jax.random.PRNGKey(0), 4),
        lambda: ScannedRNN.initialize_carry(4, hidden_dim=5),
        lambda: ScannedRNN(5).initialize_carry(4, cell_type="lstm"),
    ):
        with pytest.raises((TypeError, ValueError), match=r"jaxgru\.accelerate"):
            call()


def test_explain_takes_a_module_or_its_variables(cell, hopper):
    params, _, xs, reset, lengths, _ = draw(cell)
    wanted, stack = jaxgru.explain(params, xs), {"num_layers": 2, "bidirectional": True}
    ours = partial(getattr(jaxgru.nnx, cell.name), 3, 5, **stack)
    linen = partial(getattr(jaxgru.linen, cell.name), 5, **stack)
    module, variables = nnx.eval_shape(lambda: ours(rngs=nnx.Rngs(0))), jax.eval_shape(linen().init, KEY, None, xs)
    assert wanted.implementation == ("pallas" if _compat.OWN_PRIMITIVES else "xla")
    for given in (module, nnx.state(module), linen(), linen().bind(variables), variables, variables["params"]):
        assert jaxgru.explain(given, xs, reset=reset, lengths=lengths) == wanted
    assert jaxgru.explain(getattr(jaxgru.linen, f"{cell.name}Cell")(5), xs) == wanted
    named = jaxgru.explain(params, xs, implementation="reference")
    assert jaxgru.explain(nnx.eval_shape(lambda: ours(implementation="reference", rngs=nnx.Rngs(0))), xs) == named
    assert jaxgru.explain(linen(implementation="reference"), xs, variables=variables) == named
    assert jaxgru.explain(variables, xs, implementation="reference") == named
    with pytest.raises(ValueError, match="with I = 3"):
        jaxgru.explain(linen(), xs[..., :2], variables=variables)
    with pytest.raises(ValueError, match=r"reset must have shape \(6, 4\)"):
        jaxgru.explain(module, xs, reset=reset.T)
    with pytest.raises(ValueError, match="pass the layer's entry"):
        jaxgru.explain({"params": {"Dense_0": {"kernel": params.w_ih}, "RNN_0": variables["params"]}}, xs)


def test_explain_names_a_layer_that_differs(launches):
    reason = jaxgru.explain(jaxgru.linen.GRU(64, num_layers=2), jax.ShapeDtypeStruct((1, 4, 2**15), "f")).reason
    assert reason.startswith("XLA's matmuls are faster")
    assert "; layer_1 takes pallas: the fused step kernel" in reason


def test_explain_takes_scanned_rnn(hopper):
    (params, carry, xs, *_), ScannedRNN = draw(GRU).without("h0"), jaxgru.linen.ScannedRNN
    variables, wanted = {"params": {"GRUCell_1": jaxgru.convert.to_flax(params)}}, jaxgru.explain(params, xs)
    for given, more in [(ScannedRNN(5), {}), (ScannedRNN(), {"carry": carry}), (variables, {})]:
        assert jaxgru.explain(given, xs, **more) == wanted
    assert jaxgru.explain(ScannedRNN(implementation="xla"), xs, variables=variables).implementation == "xla"
    with pytest.raises(ValueError, match="pass its carry= or its variables="):
        jaxgru.explain(ScannedRNN(), xs)
    with pytest.raises(TypeError, match=r"jaxgru.accelerate\(function\).explain"):
        jaxgru.explain(CopiedRNN("GRUCell_0"), xs)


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
