"""The projection and the gradients' matmuls in scaled float16: their accuracy, their range and their transforms."""

from functools import partial
from types import SimpleNamespace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxgru._cell.cell import Gates, Matmul
from jaxgru._gpu.lib import scaling
from jaxgru._gpu.matmuls import float16, narrowing, path
from jaxgru._gpu.matmuls.arrays import MatmulPrimals, MatmulTangents
from jaxgru._gpu.matmuls.narrowing import WIDEST_FOR_A_WARP, narrow_rows
from jaxgru._gpu.steps.per_step import PerStep
from jaxgru._transforms import matmul_primitive
from tests import peephole, test_accelerate_kernels
from tests.normed_networks import NETWORKS
from tests.problems import GRU, LSTM, Problem, assert_close, draw, in_float64, pull_back, solve, stack
from tests.test_accelerate_kernels import in_the_kernels
from tests.test_derivatives import grad_of_grad, jvp, transposed_pullback
from tests.test_layouts import batch_first
from tests.test_sharding import RESULT_SPECS, SPECS, mesh_of, place
from tests.test_skip_padding import ONE_BLOCK

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2")

TF32 = 2e-3


@pytest.fixture
def at_any_size(monkeypatch):
    """Takes float16 for the smallest problems."""
    monkeypatch.setattr(float16, "suits", lambda *_: True)
    monkeypatch.setattr(float16, "takes_projection", lambda _: True)
    monkeypatch.setattr(path, "_is_large", lambda _: True)
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def narrowings(launches, monkeypatch):
    """Puts a stand-in for the narrowing kernel too, and lists the (sets, rows) that it takes."""
    seen = []

    def narrow_rows(name, x, valid=None, least=None, rows_multiple=1):
        seen.append(x.shape[:2])
        x = x if valid is None else jnp.where(valid, x, 0)
        x = jnp.pad(x, [(0, 0), (0, -x.shape[1] % rows_multiple), (0, 0)])
        scale, inverse = scaling.factors(
            jnp.abs(x).max(-1, keepdims=True).clip(None if least is None else least * 2**14)
        )
        return jnp.pad(x * scale, [(0, 0), (0, 0), (0, -x.shape[-1] % 16)]).astype("float16"), inverse

    monkeypatch.setattr(narrowing, "narrow_rows", narrow_rows)
    return seen


@pytest.fixture
def narrowed(narrowings, at_any_size):
    return narrowings


def check(function, *args, limit=TF32):
    got = jax.jit(partial(function, implementation="pallas"))(*args)
    assert_close(got, in_float64(function, *args), limit)


def far_apart(cell, *shape):
    """Features from 1e-12 to 1e12 with weights to match, and rows whose cotangents are as far apart."""
    problem = draw(cell, *shape).without("c0", "h0").nan_padded()
    features, rows = (np.logspace(-12, 12, n, dtype=np.float32) for n in problem.xs.shape[:0:-1])
    params = problem.params._replace(w_ih=problem.params.w_ih / features[:, None])
    cotangents = jax.tree.map(lambda d: d * rows[:, None], problem.cotangents)
    return problem._replace(params=params, xs=problem.xs * features, cotangents=cotangents), features, rows


def check_range(run, cell, *shape):
    """Each gradient is brought back to one size first, so that no row or feature hides behind a larger one."""
    problem, features, rows = far_apart(cell, *shape)

    def evened(outputs, gradients):
        params, carry, xs = jax.tree.map(partial(np.asarray, dtype=np.float64), gradients)
        carry = jax.tree.map(lambda d: d / rows[:, None], carry)
        return outputs, params._replace(w_ih=params.w_ih / features[:, None]), carry, xs * features / rows[:, None]

    got = run(cell.layer, problem, implementation="pallas")
    assert_close(evened(*got), evened(*in_float64(partial(solve, cell.layer), problem)), TF32)


@pytest.mark.parametrize(("cell", "kernel"), [(GRU, ONE_BLOCK), (LSTM, PerStep())], ids=["gru", "lstm"])
def test_emulated(emulator, force, at_any_size, cell, kernel):
    force(kernel)
    with jax.disable_jit():
        check_range(pull_back, cell, 3, 3, 7, 37)
    # The weights twice, the inputs, and the gates' gradients, of which a GRU has two arrays.
    assert emulator.launched.count("narrow") == (5 if cell is GRU else 4)


def check_block_diagonal_weights(wrap):
    network = NETWORKS["heads"]
    args = network.arguments(2, 4, 24, np.float32)
    with mock.patch.object(float16, "_of_blocks", wraps=float16._of_blocks) as of_blocks:
        got = in_the_kernels(wrap, network, args)
    assert of_blocks.called
    assert_close(got, test_accelerate_kernels.in_float64(network, args), TF32)


def test_block_diagonal_weights_emulated(emulator, at_any_size):
    check_block_diagonal_weights(jax.disable_jit())


@pytest.mark.gpu
def test_block_diagonal_weights_on_a_card(at_any_size):
    check_block_diagonal_weights(jax.jit)


def test_the_narrowing_kernel_on_rows_that_take_a_block(emulator):
    rng, valid = np.random.default_rng(0), np.array([[1, 0, 1], [1, 1, 0]], bool)[..., None]
    sizes = np.float32(10) ** rng.integers(-30, 30, (2, 3, 1)).astype("f")
    x = sizes * rng.standard_normal((2, 3, WIDEST_FOR_A_WARP + 5), np.float32)
    narrow_it = partial(narrow_rows, "jaxgru_gru_narrow", jnp.asarray(x), jnp.asarray(valid), rows_multiple=8)
    padded, own = np.pad(valid * x / sizes, [(0, 0), (0, 0), (0, 11)]), narrow_it()
    least = own[1] * np.float32([1, 0.25, 4, 1, 1, 1, 1, 1])[:, None]
    shared = narrow_it(least=least)
    np.testing.assert_array_equal(shared[1], np.maximum(own[1], least))
    for got, factors in (own, shared):
        np.testing.assert_allclose(np.float32(got[:, :3]) * (factors[:, :3] / sizes), padded, rtol=2**-11 + 1e-6)
        np.testing.assert_array_equal(got[:, 3:], np.zeros((2, 5, padded.shape[-1])))


def check_gates_of_unlike_sizes(gradients, summed, inputs_apart, recurrent_apart, rows=12, hidden=5):
    """In each row, the gradients of the gates that only the state feeds are up to 1e6 times the others, or 1e-6."""
    rng, counts = np.random.default_rng(0), (summed + inputs_apart, summed + recurrent_apart)
    stage = Matmul(hidden, hidden, counts[1], summed)
    cell = SimpleNamespace(name="Cell", input_gates=counts[0], input_width=hidden, stages=(stage,))
    widths = 3, hidden, counts[0] * hidden, recurrent_apart * hidden
    xs, h, gates, apart = (rng.standard_normal((rows, width), np.float32) for width in widths)
    apart *= np.logspace(-6, 6, rows, dtype=np.float32)[:, None]
    w_ih = rng.standard_normal((3, counts[0] * hidden), np.float32)
    arrays = jax.tree.map(lambda x: jnp.asarray(x[None]), (MatmulPrimals(w_ih, xs, (h,), None), Gates(gates, (apart,))))
    dxs, dw_ih, dw_hh = (d[0] for d in jax.tree.leaves(gradients(cell, MatmulTangents(True, True, (True,)), *arrays)))
    gates, apart, edge = np.float64(gates), np.float64(apart), summed * hidden
    wanted = gates @ w_ih.T, xs.T @ gates, h.T @ gates[:, :edge], h.T @ apart
    assert_close((dxs, dw_ih, dw_hh[:, :edge], dw_hh[:, edge:]), wanted, TF32)


KINDS_OF_GATES = pytest.mark.parametrize("counts", [(2, 1, 1), (1, 0, 2), (0, 1, 1), (1, 2, 1)], ids=str)


@KINDS_OF_GATES
def test_gates_of_unlike_sizes_emulated(emulator, counts):
    with jax.disable_jit():
        check_gates_of_unlike_sizes(float16.gradients, *counts)
    assert emulator.launched.count("narrow") == 3


@pytest.mark.gpu
@KINDS_OF_GATES
def test_gates_of_unlike_sizes_on_a_card(counts):
    def jitted(cell, wanted, *arrays):
        return jax.jit(partial(float16.gradients, cell, wanted))(*arrays)

    check_gates_of_unlike_sizes(jitted, *counts, rows=1000, hidden=701)


def test_range(narrowed, cell):
    check_range(solve, cell, 20, 17, 7, 5)
    assert (1, 340) in narrowed


@pytest.mark.parametrize(
    ("wanted", "absent"), [(["w_ih"], []), (["w_hh", "xs"], []), (["w_hh", "xs"], ["w_ih"])], ids="-".join
)
def test_some_of_the_gradients(narrowed, wanted, absent):
    problem = draw(GRU, features=15).without(*absent)

    def run(problem, **options):
        def loss(some):
            params = problem.params._replace(**{name: x for name, x in some.items() if name != "xs"})
            return jnp.sin(GRU.layer(params, problem.carry, some.get("xs", problem.xs), **options)[1]).sum()

        return jax.grad(loss)({name: getattr(problem.params, name, problem.xs) for name in wanted})

    check(run, problem)
    assert (1, 24) in narrowed


@pytest.mark.parametrize("stages", [1, 0, 2])
def test_a_derived_cell(narrowed, stages):
    """Only a cell with one square stage has its gradients in float16."""
    problem = peephole.draw(5, 3, 6, stages=stages)
    assert_close(
        jax.jit(partial(peephole.pull_back, implementation="pallas"))(problem), peephole.expected(problem), TF32
    )
    assert ((1, 15) in narrowed) == (stages == 1)


@pytest.mark.parametrize("stages", [2, 0])
def test_the_projection_of_any_cell_emulated(emulator, at_any_size, stages):
    problem = peephole.draw(2, 3, 6, stages=stages)
    with jax.disable_jit():
        got = peephole.pull_back(problem, "pallas")
    assert emulator.launched == ["narrow", "narrow", "forward", "backward"]
    assert_close(got, peephole.expected(problem), TF32)


def test_seeds_between_shared_axes_of_batch_first_rows(narrowed):
    problems = stack([batch_first(draw(LSTM, 5, 6, seed=seed), (2, 3)) for seed in range(4)])

    def run(problems, **options):
        def layer(params, carry, xs):
            one = partial(LSTM.layer, time_major=False, **options)
            seeds = jax.vmap(lambda p, c, x, n: one(p, c, x, lengths=n))
            return jax.vmap(seeds, (None, 1, 1, 1), 1)(params, carry, xs, problems.lengths)

        outputs, pullback = jax.vjp(layer, *problems[:3])
        return outputs, pullback(problems.cotangents)

    check(run, problems)
    assert (4, 30) in narrowed


@pytest.mark.parametrize("fields", [("params",), ("cotangents",), ("xs", "carry")], ids="-".join)
def test_irregular_axes_take_the_plain_matmuls(narrowed, fields):
    one, many = draw(GRU), stack([draw(GRU, seed=seed) for seed in range(3)])
    axes = Problem(*(0 if field in fields else None for field in Problem._fields))
    problem = Problem(*(o if axis is None else m for o, m, axis in zip(one, many, axes, strict=True)))
    check(lambda p, **o: jax.vmap(partial(pull_back, GRU.layer, **o), (axes,))(p), problem, limit=1e-5)
    assert not narrowed


@pytest.mark.parametrize("derivative", [jvp, grad_of_grad, transposed_pullback])
def test_other_derivatives_take_the_plain_matmuls(narrowed, monkeypatch, derivative):
    def run(problem, along, **options):
        def loss(at):
            return jnp.sin(GRU.layer(*at, problem.reset, lengths=problem.lengths, **options)[1]).sum()

        return derivative(loss, problem[:3], along)

    monkeypatch.setattr(matmul_primitive, "_plain", plain := mock.Mock(wraps=matmul_primitive._plain))
    check(run, draw(GRU), draw(GRU, seed=1)[:3], limit=3e-5)
    assert {call.args[0].transposed for call in plain.mock_calls} == {False, derivative is grad_of_grad}
    assert not narrowed


@pytest.mark.parametrize("how", ["shard_map", "auto", "explicit", "explicit vmap"])
def test_on_a_mesh(narrowed, how):
    problem, run, specs = draw(GRU, 6, 8), partial(pull_back, GRU.layer), SPECS
    mesh = mesh_of(jax.devices("cpu"), AxisType.Explicit if how.startswith("explicit") else AxisType.Auto)
    if how == "explicit vmap":
        problem, specs = stack([draw(GRU, 6, 8, seed=seed) for seed in range(4)]), jax.P("data")
        run = lambda p, **o: jax.vmap(partial(pull_back, GRU.layer, **o))(p)  # noqa: E731
    split = jax.shard_map(run, mesh=mesh, in_specs=(SPECS,), out_specs=RESULT_SPECS) if how == "shard_map" else run
    with jax.set_mesh(mesh):
        got = jax.jit(split)(place(problem, specs, mesh))
    assert_close(got, in_float64(run, problem), TF32)
    assert ((1, 12) in narrowed) == (how in ("shard_map", "explicit"))


@pytest.mark.parametrize(
    ("shape", "options", "taken"),
    [
        ((64, 128, 264, 256), {}, True),
        ((64, 128, 264, 256), {"precision": "highest"}, False),
        ((64, 32, 264, 256), {}, False),
        ((65, 129, 264, 256), {}, True),
        ((64, 128, 256, 256), {}, False),
        ((128, 256, 512, 512), {}, False),
        ((128, 256, 520, 520), {}, True),
        ((1024, 256, 520, 520), {}, False),
        ((127, 257, 512, 512), {}, True),
        ((4, 8192, 512, 512), {}, True),
    ],
    ids=[
        "large",
        "exact",
        "few rows",
        "odd",
        "narrow",
        "much memory",
        "wide",
        "wide, and much memory",
        "rows that XLA would pad",
        "few steps",
    ],
)
def test_which_calls_take_float16(narrowings, shape, options, taken):
    params, xs = draw(GRU, 1, 1, *shape[2:]).params, jax.ShapeDtypeStruct(shape[:3], jnp.float32)
    jax.jit(jax.grad(lambda params, xs: GRU.layer(params, None, xs, **options)[1].sum())).lower(params, xs)
    assert bool(narrowings) == taken


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(9, 33, 301, 261), (20, 33, 7, 600), (3, 5, 2600, 2600)], ids=str)
def test_on_a_card(at_any_size, cell, shape):
    assert solve.lower(cell.layer, draw(cell, *shape)).as_text().count("_narrow") >= 4
    check_range(solve, cell, *shape)


@pytest.mark.gpu
def test_sets_of_weights_on_a_card(at_any_size):
    def run(problems, **options):
        return jax.vmap(partial(pull_back, GRU.layer, **options))(problems)

    check(run, stack([draw(GRU, 5, 7, 21, 70, seed=seed) for seed in range(3)]))


@pytest.mark.gpu
@pytest.mark.parametrize("stages", [0, 1, 2])
def test_a_derived_cell_on_a_card(at_any_size, stages):
    problem = peephole.draw(5, 11, 38, stages=stages)
    run = jax.jit(partial(peephole.pull_back, implementation="pallas"))
    assert "_narrow" in run.lower(problem).as_text()
    assert_close(run(problem), peephole.expected(problem), TF32)


@pytest.mark.gpu
def test_zero_weights_have_gradients_and_nan_stays_in_its_row(at_any_size):
    problem = draw(GRU, 5, 7, 21, 70).without("lengths")
    problem.params.w_ih[3], problem.params.w_hh[:] = 0, 0
    check(partial(pull_back, GRU.layer), problem)
    problem.xs[2, 4, 0] = np.nan
    (_, ys), (_, _, dxs) = solve(GRU.layer, problem, implementation="pallas")
    assert [list(np.flatnonzero(np.isnan(x).any((0, 2)))) for x in (ys, dxs)] == [[4], [4]]
