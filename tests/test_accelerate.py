"""Where `accelerate` finds scans, what it leaves alone, and what it says."""

import dataclasses
import inspect
import re
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxgru
from jaxgru._pointwise import from_jaxpr, vjp
from tests.problems import GRU, assert_close, draw
from tests.same_function import assert_rewritten, assert_same, randomised, values_and_gradients
from tests.test_program import clip_gradient, scale_gradient

pytestmark = pytest.mark.usefixtures("x64")
N = 4  # steps, rows and units alike


def plain(w, h, x):
    return jnp.tanh(h @ w + x)


def scanned(cell=plain, head=lambda h, x: h, scan=lax.scan):
    def run(w, h, xs):
        def step(h, x):
            h = cell(w, h, x)
            return h, head(h, x)

        return scan(step, h, xs)

    return run


def arguments(steps=N, dtype=np.float64):
    return randomised((np.zeros((N, N), dtype), np.zeros((N, N), dtype), np.zeros((steps, N, N), dtype)))


def text_of(fn, *args):
    """The program, without its source lines."""
    return jax.jit(lambda *args: fn(*args)).lower(*args).as_text()


def in_chunks(w, h, xs):
    return lax.scan(lambda h, chunk: scanned()(w, h, chunk), h, xs.reshape(2, 2, N, N))


def over_layers(w, h, xs):
    return lax.scan(lambda xs, w: scanned()(w, h, xs @ w)[::-1], xs, jnp.stack([w, w.T]))


def in_an_encoder(w, h, xs):
    return scanned(lambda w, h, x: plain(w, h, scanned()(w.T, x, xs)[0]))(w, h, xs)


PLACES = {
    "jit": (jax.jit(jax.jit(scanned())), 1),
    "checkpoint": (jax.checkpoint(scanned()), 1),
    "cond": (lambda *args: lax.cond(args[0].sum() > 0, scanned(), scanned(lambda w, h, x: h @ w * x), *args), 2),
    "a checkpointed step": (scanned(jax.checkpoint(jax.jit(plain))), 1),
    "a checkpoint around a constant": (
        jax.checkpoint(scanned(jax.jit(lambda w, h, x: plain(w, h, x) * np.arange(N)))),
        1,
    ),
    "a checkpointed step around a constant": (
        scanned(jax.checkpoint(jax.jit(lambda w, h, x: plain(w, h, x) * np.arange(N)))),
        1,
    ),
    "chunks": (in_chunks, 1),
    "layers": (over_layers, 1),
    "an encoder": (in_an_encoder, 2),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_cell_is_found_inside(place):
    fn, cells = PLACES[place]
    assert_rewritten(fn, *arguments(), cells=cells)


def test_a_cell_is_found_inside_a_while_loop():
    def twice(w, h, xs):
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, scanned()(w, s[1], xs)[0]), (0, h))

    fast = jaxgru.accelerate(twice, strict=True, implementation="xla")
    assert [e.implementation for e in fast.explain(*arguments())] == ["xla"]
    assert_close(fast(*arguments()), twice(*arguments()), 1e-10)


@pytest.mark.skipif(not hasattr(jax, "shard_map"), reason="this jax has no jax.shard_map")
@pytest.mark.parametrize("inside", [True, False])
def test_shard_map_inside_and_outside(inside):
    mesh, specs = jax.sharding.Mesh(jax.devices("cpu")[:2], "rows"), (P("rows"), P(None, "rows"))
    mapped = partial(jax.shard_map, mesh=mesh, in_specs=(P(), *specs), out_specs=specs)
    fn = scanned(lambda w, h, x: plain(w, h * w[0], x @ w), lambda h, x: h * lax.pmean(h, "rows"))
    if inside:
        assert_rewritten(mapped(fn), *arguments())
    else:
        assert_same(mapped(jaxgru.accelerate(fn, strict=True, implementation="xla")), mapped(fn), *arguments())


@pytest.mark.skipif(not hasattr(jax, "set_mesh"), reason="this jax has no jax.set_mesh")
def test_explicit_mesh_axes():
    def cell(w, h, x):
        gate, new = jnp.split(jnp.concatenate([x, h], -1) @ jnp.tile(w, (2, 2)) + jnp.tile(w[0], 2), 2, -1)
        return jnp.where(x[:, :1] > 0, w[1], jax.nn.sigmoid(gate) * jnp.tanh(new) + h * x)

    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    with jax.set_mesh(mesh):
        args = jax.device_put(arguments(), (P(), P("rows"), P(None, "rows")))
        fast = jaxgru.accelerate(scanned(cell), strict=True, implementation="xla")

        def gradients(fn):
            return jax.jit(jax.grad(lambda *args: (fn(*args)[1] ** 2).sum(), (0, 1, 2)))(*args)

        got, wanted = gradients(fast), gradients(scanned(cell))
        assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, wanted)
        assert_close(got, wanted, 1e-10)


def noise(x, impl="threefry2x32"):
    return jax.random.normal(jax.random.key(x[0, 0].astype(int), impl=impl), x.shape)


@jax.custom_vjp
def clip_both(pair):
    return pair


clip_both.defvjp(lambda pair: (pair, None), lambda _, g: (tuple(jnp.clip(x, -0.1, 0.1) for x in g),))


@jax.custom_vjp
def soft_in_training(x):
    return jnp.sign(x)


soft_in_training.defvjp(lambda x: (jnp.tanh(x), x), lambda x, g: (g * (1 - jnp.tanh(x) ** 2),))

KEPT_MEANINGS = {
    "a clipped gradient in the encoder and the head": scanned(
        lambda w, h, x: plain(w, h, clip_gradient(x @ w)), lambda h, x: clip_gradient(h) + clip_gradient(h)
    ),
    "stopped and scaled weights": scanned(lambda w, h, x: plain(scale_gradient(w, 2.0), h, x @ lax.stop_gradient(w))),
    "noise from each step's key": scanned(lambda w, h, x: plain(w, h, x + noise(9 * x))),
    "a choice by an integer": scanned(lambda w, h, x: lax.select_n((x > 0) * 1 + (x > 0.5), plain(w, h, x), h, x)),
    "a clipped gradient of inputs and weights together": scanned(
        lambda w, h, x: plain(w, h, jnp.dot(*clip_both((x, w.T)))),
        lambda h, x: lax.cond(True, clip_gradient, jnp.sin, h),
    ),
    "constants that print alike": scanned(lambda w, h, x: (1 + 1e-9) * plain(w, h, x) - np.array(1 + 2e-9) * h),
    "deliberate rounding": scanned(lambda w, h, x: plain(w, h, x).astype(jnp.bfloat16).astype(h.dtype)),
    "powers and remainders": scanned(lambda w, h, x: lax.clamp(0.1, plain(w, h, x), 0.9) ** 1.5 % 0.3),
    "a float power of either sign": scanned(lambda w, h, x: plain(w, h, x) ** 2.0),
    "the inverse error function": scanned(lambda w, h, x: lax.erf_inv(0.9 * plain(w, h, x))),
    "dropout on the inputs and the state together": scanned(
        lambda w, h, x: (
            jnp.where(jnp.tile(x, 2)[:, 1:] > 0, 2 * jnp.hstack([x[:, 1:], h]), 0) @ jnp.vstack([w, w.T])[1:]
        )
    ),
    "spikes": scanned(lambda w, h, x: 0.9 * h + (h > 0) @ w + x),
    "no inputs": scanned(lambda w, h, x: plain(w, h, w[0])),
    "inputs at another precision": scanned(lambda w, h, x: plain(w, h, jnp.dot(x, w, precision="highest"))),
    "an output that is the same at each step": scanned(head=lambda h, x: (jnp.ones(2), x)),
}


@pytest.mark.parametrize("name", KEPT_MEANINGS)
def test_what_leaves_the_loop_keeps_its_meaning(name):
    assert_rewritten(KEPT_MEANINGS[name], *arguments())


def test_an_unused_output_meets_no_infinite_slope():
    def run(w, h, xs):
        def step(h, x):
            size = jnp.sqrt(jnp.abs(h))
            return plain(w, h, x) / (1 + lax.stop_gradient(size)), size

        return lax.scan(step, h, xs)[0]

    w, h, xs = arguments()
    assert_rewritten(run, w, 0 * h, xs)


def test_a_flat_function_meets_no_infinite_slope():
    def cell(w, h, x):
        return plain(w, h, x) + jnp.floor(jnp.sqrt(jnp.abs(h))) + jnp.sqrt(jnp.floor(h * h))

    w, h, xs = arguments()
    assert_rewritten(scanned(cell), w, 0 * h, xs)


@jax.custom_jvp
def steep(x):
    return jnp.sin(x)


steep.defjvp(lambda xs, tangents: (jnp.sin(*xs), 3 * tangents[0]))


def test_a_derived_gradient_has_the_slope_of_jaxs_own():
    def f(x):
        return jnp.tanh(steep(x)) * steep(lax.stop_gradient(x)) + x * x

    back = vjp.vjp(from_jaxpr.program_of(jax.make_jaxpr(f)(0.3)), (0,), jnp.dtype(float))
    assert_close(jax.value_and_grad(lambda x: back(x, 1.0)[0])(0.3), jax.value_and_grad(jax.grad(f))(0.3), 1e-10)


@jax.custom_jvp
def always_steep(x):
    return jnp.sin(x)


always_steep.defjvp(lambda xs, tangents: (always_steep(*xs), 3 * tangents[0]))


def second_derivative(fn, *args):
    first = jax.grad(lambda *args: (fn(*args)[1] ** 2).sum())
    return jax.jit(jax.grad(lambda *args: sum(map(jnp.sum, jax.tree.leaves(first(*args))))))(*args)


@pytest.mark.parametrize("implementation", ["xla", "custom_vjp", None])
@pytest.mark.parametrize("surrogate", [steep, always_steep])
def test_a_second_derivative_sees_the_value_that_a_rule_gives(request, surrogate, implementation):
    """`None` is the scan that a GPU takes."""
    if surrogate is always_steep and jax.__version_info__ < (0, 12):
        pytest.skip("JAX's scans drop the rule")
    if implementation is None:
        request.getfixturevalue("hopper")
    run = scanned(lambda w, h, x: jnp.tanh(surrogate(surrogate(h) @ w + x)))
    fast = jaxgru.accelerate(run, strict=True, implementation=implementation)
    assert_close(second_derivative(fast, *arguments()), second_derivative(run, *arguments()), 1e-10)


def test_so_does_that_of_a_layer_with_such_an_activation():
    params, carry, xs, *_ = draw(GRU, dtype=np.float64)
    got, wanted = (
        second_derivative(partial(GRU.layer, activation_fn=steep, implementation=name), params, carry, xs)
        for name in ("xla", "reference")
    )
    assert_close(got, wanted, 1e-10)


def test_a_long_step_has_each_kind_of_operation_differentiated_once(monkeypatch):
    def cell(w, h, x):
        return reduce(lambda y, i: jnp.tanh(y * (1 + i / 100) + h), range(100), h @ w + x)

    traces, jax_vjp = [], jax.vjp
    monkeypatch.setattr(jax, "vjp", lambda f, *xs: traces.append(len(jax.make_jaxpr(f)(*xs).eqns)) or jax_vjp(f, *xs))
    vjp._rule.cache_clear()
    assert jaxgru.accelerate(scanned(cell), implementation="xla").explain(*arguments())[0].implementation == "xla"
    assert 0 < sum(traces) < 20


@pytest.mark.parametrize("implementation", ["xla", "custom_vjp", "reference"])
@pytest.mark.parametrize("precision", ["highest", None])
def test_every_matmul_has_the_users_precision(implementation, precision):
    dot = partial(jnp.dot, precision=precision)
    fast = jaxgru.accelerate(scanned(lambda w, h, x: jnp.tanh(dot(h, w) + dot(x, w.T))), implementation=implementation)
    text = text_of(jax.grad(lambda *args: fast(*args)[1].sum(), (0, 1, 2)), *arguments(dtype=np.float32))
    matmuls = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert len(matmuls) >= 6
    assert {"[HIGHEST, HIGHEST]" in line for line in matmuls} == {precision == "highest"}


def test_weak_types_stay_weak():
    fn = scanned(head=lambda h, x: (jnp.where(x > 0, 1.0, 0.0), h))
    _, ys = jax.eval_shape(jaxgru.accelerate(fn, implementation="xla"), *arguments())
    assert [y.weak_type for y in ys] == [True, False]


def printing(w, h, x):
    jax.debug.callback(lambda _: None, x)
    return plain(w, h, x)


LEFT_ALONE = {
    "a sum or mean over the batch": lambda w, h, x: jax.nn.standardize(h @ w, axis=0),
    "that sums over several states or gates": lambda w, h, x: (
        (jnp.hstack([h, x]) * jnp.hstack([h, h])) @ jnp.vstack([w, w])
    ),
    "between different rows or units": lambda w, h, x: h * (h @ w[:, :1]),
    "that mixes rows": lambda w, h, x: w @ h,
    "whose weights change": lambda w, h, x: h @ x,
    "at a second precision": lambda w, h, x: plain(w, h, jnp.dot(h, w.T, precision="highest")),
    "of a part of the rows or units": lambda w, h, x: (h @ jnp.hstack([w, w[:, :1]]))[:, 1:],
    "made of parts of 1": lambda w, h, x: jnp.broadcast_to(h @ w[:, :1], h.shape),
    "a `custom_vjp` of the weights alone": lambda w, h, x: plain(clip_gradient(w), h, x),
    "an `rbg` key": lambda w, h, x: plain(w, h, noise(x, "rbg")),
    "`pow` of int": lambda w, h, x: plain(w, h, x) ** np.arange(N),  # As a float, 0 ** 0 would have NaN for a slope.
    "a side effect": printing,
    "computes the value in another way": lambda w, h, x: soft_in_training(h @ w),
}


@pytest.mark.parametrize("words", LEFT_ALONE)
def test_other_scans_are_left_exactly_as_they_are(words):
    fn = scanned(LEFT_ALONE[words])
    message = rf"the scan at .*test_accelerate.py:\d+ .*: .*{re.escape(words)}.* at .*test_accelerate.py:\d+"
    fast = jaxgru.accelerate(fn, implementation="reference")  # With "xla", most would have work moved out.
    with pytest.warns(UserWarning, match=message) as caught:
        texts = [text_of(each, *arguments()) for each in (fast, fast, fn)]
    assert len(caught) == 1
    assert len({re.sub(r'"\d+"|<\d+>|= \d+ : ui64', "", text) for text in texts}) == 1  # but for a callback's address
    with pytest.raises(ValueError, match=message):
        jaxgru.accelerate(fn, strict=True)(*arguments())


def test_the_line_is_that_of_the_operation():
    def cell(w, h, x):
        h = plain(w, h, x)
        return h / jnp.linalg.norm(h, axis=0, keepdims=True)

    jnp.linalg.norm(jnp.ones((N, N)), axis=0, keepdims=True)  # JAX keeps this trace, and its line.
    (explanation,) = jaxgru.accelerate(scanned(cell)).explain(*arguments())
    assert explanation.implementation == "lax.scan"
    assert f"(`reduce_sum`) at {__file__}:{inspect.getsourcelines(cell)[1] + 2}, `return h / " in explanation.reason


def test_a_cell_may_read_a_counter():
    def counting(w, h, xs):
        return lax.fori_loop(0, N, lambda i, h: plain(w, h, i), h)

    fast = jaxgru.accelerate(counting, strict=True, implementation="xla")
    assert fast.explain(*arguments())[-1].implementation == "xla"
    assert_same(fast, counting, *arguments())


def test_a_counter_that_the_cell_reads_and_changes_is_refused():
    def counting(w, h, xs):
        def step(carry, x):
            count, h = carry
            return (count + (h[0, 0] > 0), plain(w, h, x * count)), None

        return lax.scan(step, (0, h), xs)

    with pytest.raises(ValueError, match=r"a carry of .*int64\[\], .*float64\[4,4\], where a cell's is"):
        jaxgru.accelerate(counting, strict=True)(*arguments())


def test_a_scan_under_a_custom_derivative_keeps_it():
    fn = jax.custom_jvp(scanned())
    fn.defjvp(lambda args, tangents: (fn(*args), tangents[1:]))
    with pytest.warns(UserWarning, match="inside `custom_jvp_call`"):
        assert_same(jaxgru.accelerate(fn, implementation="xla"), fn, *arguments())


@pytest.mark.filterwarnings("error")
def test_a_function_without_a_cell_is_a_complaint():
    returns = scanned(lambda w, h, x: 0.9 * h + x.sum())
    with pytest.raises(ValueError, match=r"no scan in run is a recurrent cell: the scan at .* no recurrent matmul"):
        jaxgru.accelerate(returns, strict=True)(*arguments())
    with pytest.warns(UserWarning, match="no scan in run is a recurrent cell"):
        jaxgru.accelerate(returns)(*arguments())
    jaxgru.accelerate(lambda w, h, xs: returns(w, *scanned()(w, h, xs)), strict=True)(*arguments())
    layer = jaxgru.accelerate(partial(jaxgru.gru, jaxgru.init_gru(jax.random.key(0), N, N), None), strict=True)
    assert jax.eval_shape(layer, arguments()[2])[1].shape == (N, N, N)
    assert layer.explain(arguments()[2]) == []
    with pytest.warns(UserWarning, match="plain has no `lax.scan`"):
        jaxgru.accelerate(plain)(*arguments())
    with pytest.raises(ValueError, match=r"plain has no `lax\.scan`"):
        jaxgru.accelerate(plain, strict=True)(*arguments())


@pytest.mark.parametrize("name", ["jaxgru_rnn", "jaxgru_gru", "jaxgru_derived"])
def test_no_name_hides_a_scan(name):
    assert_rewritten(jax.jit(jax.named_scope(name)(scanned())), *arguments())


def test_by_default_a_gpu_rewrites_more_than_a_cpu_but_never_one_step(request, monkeypatch):
    fast = jaxgru.accelerate(scanned(), strict=True)
    assert text_of(fast, *arguments()) == text_of(scanned(), *arguments())
    assert "the device is a CPU" in fast.explain(*arguments())[0].reason
    request.getfixturevalue("hopper")
    assert text_of(fast, *arguments(1)) == text_of(scanned(), *arguments(1))
    assert "no more than one step" in fast.explain(*arguments(1))[0].reason
    assert "is rewritten" in fast.explain(*arguments())[0].reason
    monkeypatch.setenv("JAXGRU_IMPLEMENTATION", "reference")
    assert fast.explain(*arguments(1))[0].implementation == "reference"


@pytest.mark.skipif(not jaxgru._compat.OWN_PRIMITIVES, reason="this jax has no kernels")
@pytest.mark.parametrize(
    ("cell", "reason"),
    [
        (lambda w, h, x: jnp.arctan(h @ w + x), "the kernels have no `atan`"),
        (lambda w, h, x: jnp.tanh(jnp.dot(h, w, precision="F64_F64_F64") + x), "the precision is F64_F64_F64"),
    ],
)
def test_what_the_kernels_lack_takes_the_scan(hopper, cell, reason):
    args = arguments(dtype=np.float32)
    (explanation,) = jaxgru.accelerate(scanned(cell)).explain(*args)
    assert explanation.implementation == "xla"
    assert reason in explanation.reason
    with pytest.raises(ValueError, match=reason):
        jaxgru.accelerate(scanned(cell), implementation="pallas")(*args)


@pytest.mark.parametrize(
    ("carry", "weights"), [("bfloat16", "bfloat16"), ("float32", "bfloat16"), ("float16", "float32")]
)
def test_mixed_dtypes(carry, weights):
    def cell(w, h, x):
        w = w.astype(weights)
        return (0.5 * h + jnp.tanh(h.astype(weights) @ w + x.astype(weights) @ w.T)).astype(carry)

    w, h, xs = arguments(dtype=np.float32)
    assert_rewritten(scanned(cell), w, jnp.asarray(h, carry), xs, limit=2e-2)


@pytest.mark.parametrize("shape", [(0, N, N), (N, 0, N)], ids=["no steps", "no rows"])
def test_nothing_to_compute(shape):
    args = arguments()[0], np.ones(shape[1:]), np.ones(shape)
    assert_same(jaxgru.accelerate(scanned(), strict=True, implementation="xla"), scanned(), *args)


def test_symbolic_steps_and_rows():
    fast, (w, h, xs) = jaxgru.accelerate(scanned(), strict=True, implementation="xla"), arguments()
    shapes = jax.export.symbolic_args_specs((w, h, xs), (None, "b, _", "t, b, _"))
    exported = jax.export.export(jax.jit(fast))(*shapes)
    assert "jaxgru_derived" in exported.mlir_module()
    assert_close(exported.call(w, h[:3], xs[:2, :3]), scanned()(w, h[:3], xs[:2, :3]), 1e-10)


@dataclasses.dataclass
class Result:
    last: jax.Array
    squash: object


def test_arguments_and_results_need_not_be_arrays():
    class Network:
        @partial(jaxgru.accelerate, strict=True, implementation="xla")
        def apply(self, w, h, xs, *, steps, name):
            """Its own words."""
            last, ys = scanned()(w, h, xs[:steps] if name == "short" else xs)
            return {"name": name, "steps": steps, "object": Result(last, lambda x: x), "ys": ys, "none": None}

    (w, h, xs), apply = arguments(), Network().apply
    with jax.checking_leaks():
        got = apply(w, h, xs, steps=2, name="short")
    assert (got["name"], got["steps"], got["none"], apply.__doc__) == ("short", 2, None, "Its own words.")
    assert_close((got["object"].squash(got["object"].last), got["ys"]), scanned()(w, h, xs[:2]), 1e-10)


class Greedy:
    """A pytree whose rule raises, as that of a TFP distribution does in a subclass with arguments of its own."""

    def __init__(self, values, epsilon):
        self.values, self.probs = values, epsilon / N + (1 - epsilon) * jax.nn.softmax(values)


jax.tree_util.register_pytree_node(Greedy, lambda x: ((x.values, x.epsilon), None), lambda _, xs: Greedy(*xs))


@pytest.mark.parametrize("with_a_module", [False, True])
def test_arguments_and_results_that_jax_cannot_flatten(with_a_module):
    def network(w, prior, xs, module):
        last, ys = scanned()(w, prior.probs, xs)
        return {0: last, "policy": Greedy(ys, 0.1)}, [Greedy(last, 0.2)]  # JAX cannot sort these keys either.

    def through(network):
        def run(w, h, xs):
            named, (final,) = network(w, Greedy(h, 0.3), xs, nnx.Dropout(0.5) if with_a_module else None)
            return named[0], named["policy"].values, named["policy"].probs, final.probs

        return run

    fast = jaxgru.accelerate(network, strict=True, implementation="xla")
    assert_same(through(fast), through(network), *arguments())


def test_an_nnx_module_is_changed_as_by_its_own_call():
    def build():
        rnn = nnx.RNN(nnx.GRUCell(N, N, rngs=nnx.Rngs(0)))
        return nnx.Sequential(rnn, nnx.BatchNorm(N, rngs=nnx.Rngs(1)), nnx.Dropout(0.5, rngs=nnx.Rngs(2)))

    def train(model, call):
        loss = nnx.value_and_grad(lambda model: (call(model, xs) ** 3).sum())
        return nnx.jit(loss)(model), nnx.state(model, nnx.Any(nnx.BatchStat, nnx.RngCount))

    xs, fast = arguments(dtype=np.float32)[2], partial(jaxgru.accelerate, strict=True, implementation="xla")
    wanted = train(build(), lambda model, xs: model(xs))
    assert_close(train(build(), fast(lambda model, xs: model(xs))), wanted, 1e-4)
    assert_close(train(build(), lambda model, xs: fast(model)(xs)), wanted, 1e-4)


def test_the_state_of_a_split_nnx_module_is_changed_as_by_the_plain_call():
    def twice(wrap):
        rngs = nnx.Rngs(0)
        graph, state = nnx.split(nnx.Sequential(nnx.RNN(nnx.GRUCell(N, N, rngs=rngs)), nnx.Dropout(0.5, rngs=rngs)))
        apply = wrap(lambda state, xs: nnx.merge(graph, state)(xs))
        return [apply(state, arguments(dtype=np.float32)[2]) for _ in range(2)], nnx.filter_state(state, nnx.RngCount)

    assert_close(twice(partial(jaxgru.accelerate, strict=True, implementation="xla")), twice(lambda fn: fn), 1e-4)


def test_a_jitted_function_is_rewritten_and_compiled_once(caplog):
    fast = jaxgru.accelerate(jax.jit(scanned()), implementation="xla")
    with jax.log_compiles():
        fast(*arguments())
        assert caplog.records
        caplog.clear()
        fast(*arguments())
    assert not [record for record in caplog.records if "Compiling" in record.message]


def test_scan_is_lax_scan_for_cells():
    def backwards(scan):
        return lambda w, h, _: scan(lambda h, _: (plain(w, h, 1.0), h), h, None, 3, True)

    fast = backwards(partial(jaxgru.scan, implementation="xla"))
    assert "jaxgru_derived" in jax.jit(fast).lower(*arguments()).as_text(debug_info=True)
    assert_close(*(values_and_gradients(f, *arguments()) for f in (fast, backwards(lax.scan))), 1e-10)
    with pytest.raises(ValueError, match=r"needs a step that is a recurrent cell, but .* mixes rows at .*\.py:\d+"):
        scanned(LEFT_ALONE["that mixes rows"], scan=jaxgru.scan)(*arguments())
    with pytest.raises(ValueError, match="but it has no recurrent matmul"):
        scanned(lambda w, h, x: h + x.sum(), scan=jaxgru.scan)(*arguments())


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jaxgru.accelerate({"params": 1}), TypeError, "fn must be a function"),
        (lambda: jaxgru.accelerate(plain, implementation="cudnn"), ValueError, "implementation must be"),
        (lambda: jaxgru.accelerate(plain, strict="yes"), (TypeError, ValueError), "strict"),
        (lambda: scanned(scan=partial(jaxgru.scan, implementation="fast"))(*arguments()), ValueError, "implementation"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
