"""A narrow layer's projection and gradients in the TF32 kernels. `test_float16_matmuls` has the transforms' rules."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

from jaxgru._cell import equations, masking
from jaxgru._cell.cell import Gates
from jaxgru._devices import Device
from jaxgru._gpu.matmuls import path, tf32
from jaxgru._gpu.matmuls.arrays import MatmulPrimals, MatmulTangents
from jaxgru._gpu.matmuls.packing import Packing
from jaxgru._gpu.persistent.between_warps import BetweenWarps
from tests import peephole
from tests.problems import GRU, LSTM, assert_close, assert_repeats, draw, in_float64, pull_back, solve, stack, tolerance
from tests.test_layouts import batch_first
from tests.test_lowering import lowered
from tests.test_sharding import RESULT_SPECS, SPECS, mesh_of, place

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2")

ONE_MATMUL = 4e-4  # Operands that were cut off, and not rounded, would be off by 7e-4.
H100 = Device.typical("sm_90")


@pytest.fixture(autouse=True)
def _needs_tf32(device):
    if device is not None and device.is_turing:
        pytest.skip("Turing has no TF32")


@pytest.fixture(params=[pytest.param(marker, marks=getattr(pytest.mark, marker)) for marker in ("emulated", "gpu")])
def where(request):
    """Runs the test in the emulator, and on a card."""
    if request.param == "emulated":
        request.getfixturevalue("emulator")
    with jax.disable_jit(request.param == "emulated"):
        yield


def own_kernels(text):
    return [name for name in ("projection", "gradients") if f"_{name}_mosaic_gpu" in text]


def cell_named(name, *widths):
    """One of `equations`, or the peephole cell with this number of stages."""
    if isinstance(name, int):
        return peephole.cell(name, *widths, np.float32)
    return masking.cell(getattr(equations, name), widths)


def draw_arrays(cell, sets, rows, features):
    """What the gradients are made from. Without features, the inputs are projected."""
    rng, columns = np.random.default_rng(0), cell.input_gates * cell.input_width

    def sequence(width):
        return rng.standard_normal((sets, rows, width), np.float32) if width else None

    w_ih = rng.standard_normal((sets, features, columns), np.float32) if features else None
    given = MatmulPrimals(w_ih, sequence(features), tuple(sequence(s.operand_width) for s in cell.stages), None)
    return given, Gates(sequence(columns), tuple(sequence(s.apart * s.gate_width) for s in cell.stages))


def in_numpy(cell, given, dgates):
    dw_hh, start = [], 0
    for stage, operand, apart in zip(cell.stages, given.operands, dgates.apart, strict=True):
        summed = dgates.of_inputs[..., start : (start := start + stage.summed * stage.gate_width)]
        dw_hh.append(operand.mT @ (summed if apart is None else np.concatenate([summed, apart], -1)))
    if given.w_ih is None:
        return MatmulTangents(dgates.of_inputs, None, tuple(dw_hh))
    return MatmulTangents(dgates.of_inputs @ given.w_ih.mT, given.xs.mT @ dgates.of_inputs, tuple(dw_hh))


def shapes_in_one_set(tree):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), tree)


AGAINST_NUMPY = {
    "ragged": (("GRU", 45), 2, 133, 131, "xs w_ih w_hh[0]", 3),
    "an empty share": (("LSTM", 34, 34), 1, 7, 6, "xs w_hh[0]", 2),
    "one weight": (("GRU", 132), 1, 70, 8, "w_ih", 1),
    "projected": (("GRU", 12), 2, 20, 0, "xs w_hh[0]", 1),
    "two stages": (("RESET_BEFORE_GRU", 68), 2, 20, 5, "xs w_ih w_hh[0] w_hh[1]", 2),
    "two widths": (("PROJECTED_LSTM", 36, 15), 2, 20, 5, "xs w_ih w_hh[0] w_hh[1]", 2),
    "later stages alone": ((3, 12, 10), 1, 20, 5, "w_hh[1] w_hh[2]", 1),
    "no stage": ((0, 45, 45), 2, 20, 5, "xs w_ih", 2),
}


@pytest.mark.parametrize("case", AGAINST_NUMPY)
def test_against_numpy(where, monkeypatch, case):
    """The first set of weights has a NaN in its last row, which must reach nothing that it is no term of."""
    name, sets, rows, features, wanted, shares = AGAINST_NUMPY[case]
    monkeypatch.setattr(tf32, "shares", lambda *_: shares)
    cell = cell_named(*name)
    given, dgates = draw_arrays(cell, sets, rows, features)
    dgates.of_inputs[0, -1, -1] = np.nan
    exact = jax.tree_util.tree_map_with_path(
        lambda field, x: x if jax.tree_util.keystr(field)[1:] in wanted.split() else None, in_numpy(cell, given, dgates)
    )
    assert len(jax.tree.leaves(exact)) == len(wanted.split())
    got = tf32.gradients(cell, shapes_in_one_set(exact), *jax.device_put((given, dgates)), H100)
    for a, b in zip(*map(jax.tree.leaves, (got, exact)), strict=True):
        np.testing.assert_array_equal(np.isnan(a), np.isnan(b))
    assert_close(*jax.tree.map(np.nan_to_num, (got, exact)), ONE_MATMUL)
    if features:
        assert_close(tf32.project(cell, *jax.device_put((given.xs, given.w_ih))), given.xs @ given.w_ih, ONE_MATMUL)


@pytest.mark.parametrize("name", [("GRU", 5), ("PROJECTED_LSTM", 8, 3)], ids=["one stage", "two stages"])
def test_packed_rows_against_numpy(where, monkeypatch, name):
    """The sets have no valid row, a few, and all. The padding holds NaN in every operand."""
    monkeypatch.setattr(tf32, "shares", lambda *_: 2)
    cell, rows = cell_named(*name), 133
    valid = np.random.default_rng(0).random((3, rows, 1)) < np.reshape([0, 0.3, 1], (3, 1, 1))
    drawn, dgates = draw_arrays(cell, 3, rows, 6)

    def padded_with(value):
        xs, operands, gates = jax.tree.map(lambda x: np.where(valid, x, value), (drawn.xs, drawn.operands, dgates))
        return drawn._replace(xs=xs, operands=operands), gates

    exact = in_numpy(cell, *padded_with(0))
    given, gates = jax.device_put(padded_with(np.nan))
    packing = Packing.of(jnp.asarray(valid))
    got = tf32.gradients(cell, shapes_in_one_set(exact), given, gates, H100, packing)
    assert_close(got, exact, ONE_MATMUL)
    assert not np.where(valid, 0, got.xs).any()
    projected = tf32.project(cell, given.xs, given.w_ih, packing)
    assert_close(np.where(valid, projected, 0), valid * (drawn.xs @ drawn.w_ih), ONE_MATMUL)


@pytest.mark.parametrize("stages", [2, 0, 3])
def test_a_derived_cell_in_the_emulator(emulator, monkeypatch, stages):
    monkeypatch.setattr(tf32, "_fills_blocks", lambda _: True)
    problem = peephole.draw(2, 3, 12, stages=stages)
    with jax.disable_jit():
        got = peephole.pull_back(problem, "pallas")
    assert emulator.launched == ["projection", "forward", "backward", "gradients"]
    assert_close(got, peephole.expected(problem), tolerance("pallas"))


def test_a_layer_in_the_emulator(emulator):
    problem = draw(GRU, 2, 3, 97, 98).nan_padded()
    with jax.disable_jit():
        got = pull_back(GRU.layer, problem)
    assert emulator.launched == ["projection", "forward", "backward", "gradients"]
    assert_close(got, in_float64(partial(solve, GRU.layer), problem), tolerance("pallas"))


@pytest.mark.slow
def test_a_packed_layer_in_the_emulator(emulator, force, monkeypatch):
    """The projection leaves a tile of rows unwritten, which no residual may show."""
    force(BetweenWarps(1, 64, 4, 4, 32, 4, skips=True))
    monkeypatch.setattr(tf32, "suits", lambda _: True)
    monkeypatch.setattr(path, "_is_large", lambda _: True)
    problem = draw(GRU, 3, 44, 3, 5).nan_padded()
    with jax.disable_jit():
        outputs, pullback = jax.vjp(partial(GRU.layer, reset=problem.reset, lengths=problem.lengths), *problem[:3])
        got = outputs, pullback(problem.cotangents)
    assert emulator.launched == ["projection", "forward", "backward", "gradients"]
    assert_close(got, in_float64(partial(solve, GRU.layer), problem), tolerance("pallas"))
    (gates,) = (x for x in jax.tree.leaves(pullback) if x.shape == (3, 44, 15))
    assert not np.asarray(gates)[np.arange(3)[:, None] >= problem.lengths].any()


@pytest.mark.parametrize(
    ("shape", "options", "taken"),
    [
        ((3, 2, 256, 96), {}, ["projection", "gradients"]),
        ((64, 1024, 128, 128), {}, ["gradients"]),
        ((256, 256, 40, 256), {"lengths": np.arange(256)}, ["projection", "gradients"]),
        ((256, 256, 40, 256), {}, ["gradients"]),
        ((8, 8, 40, 256), {"lengths": np.arange(8)}, []),
        ((3, 2, 128, 128), {"precision": "highest"}, []),
        ((3, 2, 8, 128), {}, []),
        ((3, 2, 0, 128), {}, []),
        ((3, 2, 128, 64), {}, []),
        ((256, 256, 40, 192), {}, ["gradients"]),
        ((256, 256, 40, 160), {}, []),
    ],
    ids=[
        "full tiles",
        "many rows",
        "packed",
        "no padding",
        "few wide rows",
        "exact",
        "few features",
        "no features",
        "few units",
        "three quarters of two blocks",
        "less of two blocks",
    ],
)
def test_which_calls_take_them(hopper, shape, options, taken):
    params, xs = draw(GRU, 1, 1, *shape[2:]).params, jax.ShapeDtypeStruct(shape[:3], jnp.float32)
    gradient = jax.grad(lambda params, xs: GRU.layer(params, None, xs, **options)[1].sum(), (0, 1))
    assert own_kernels(lowered(gradient, params, xs)) == taken


@pytest.mark.parametrize("packed", [False, True], ids=["whole", "packed"])
@pytest.mark.parametrize("how", ["shard_map", "explicit"])
def test_they_lower_on_a_mesh_in_strict_modes(pretend, monkeypatch, how, packed):
    pretend("sm_90")
    monkeypatch.setattr(path, "_is_large", lambda _: packed)
    mesh = mesh_of(jax.devices("cpu"), AxisType.Auto if how == "shard_map" else AxisType.Explicit)
    problem, run = place(draw(GRU, 3, 8, 100, 100), SPECS, mesh), partial(pull_back, GRU.layer)
    if how == "shard_map":
        run = jax.shard_map(run, mesh=mesh, in_specs=(SPECS,), out_specs=RESULT_SPECS)
    strict = jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise")
    with jax.enable_x64(True), strict[0], strict[1], jax.checking_leaks():
        text = lowered(run, problem)
    assert own_kernels(text) == ["projection", "gradients"]
    assert ("stablehlo.scatter" in text) == packed


@pytest.mark.parametrize("size", ["0", "n"])
def test_an_empty_or_symbolic_axis_of_vmap_takes_the_plain_matmuls(hopper, size):
    shape = jax.export.symbolic_shape(size)
    problems = jax.tree.map(lambda x: jax.ShapeDtypeStruct((*shape, *x.shape), x.dtype), draw(GRU, 3, 2, 128, 128))
    run = jax.jit(jax.vmap(partial(pull_back, GRU.layer)))
    assert not own_kernels(jax.export.export(run, platforms=["cuda"])(problems).mlir_module())


def test_no_sum_is_so_long_that_its_rounding_adds_up():
    assert 2**24 / tf32.shares(6, 2**24, 2**17, 384, H100) <= tf32.MAX_SHARE


@pytest.mark.parametrize(("architecture", "at_once"), [("sm_90", 2), ("sm_80", 2), ("sm_89", 1), ("sm_120", 1)])
def test_a_long_sum_fills_the_card_once(architecture, at_once):
    """A block takes 68 KiB, so an SM with 99 KiB holds one."""
    device = Device.typical(architecture)
    blocks = 6 * tf32.shares(6, 2**19, 0, 384, device)
    assert at_once - 0.5 < blocks / device.sms <= at_once


def check(function, *args, taken=("projection", "gradients")):
    program = jax.jit(partial(function, implementation="pallas")).lower(*args)
    assert own_kernels(program.as_text()) == list(taken)
    run = partial(program.compile(), *jax.device_put(args))
    assert_close(run(), in_float64(function, *args), tolerance("pallas"))
    assert_repeats(run)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cell", "shape"), [(GRU, (37, 61, 227, 99)), (LSTM, (40, 130, 128, 128))], ids=["gru", "lstm"]
)
def test_on_a_card(cell, shape):
    check(partial(pull_back, cell.layer), draw(cell, *shape).nan_padded())


@pytest.mark.gpu
@pytest.mark.parametrize(("cell", "hidden"), [(GRU, 230), (GRU, 193), (LSTM, 200)], ids=["230", "193", "lstm"])
def test_many_rows_on_a_card(cell, hidden):
    problem = draw(cell, 33, 751, 41, hidden).without("lengths")
    check(partial(pull_back, cell.layer), problem, taken=["gradients"])


@pytest.mark.gpu
@pytest.mark.parametrize(("cell", "reverse"), [(GRU, False), (LSTM, True)], ids=["gru", "lstm"])
def test_packed_rows_on_a_card(cell, reverse):
    problem, run = draw(cell, 257, 131, 41, 226).nan_padded(), partial(pull_back, cell.layer, reverse=reverse)
    check(run, problem)


@pytest.mark.gpu
def test_packed_seeds_of_batch_first_rows_on_a_card():
    def run(problems, **options):
        return jax.vmap(partial(pull_back, GRU.layer, time_major=False, **options))(problems)

    problems = [batch_first(draw(GRU, 400, 28, 250, 100, seed=seed).nan_padded(), (4, 7)) for seed in range(3)]
    check(run, stack(problems))


@pytest.mark.gpu
def test_projected_inputs_on_a_card():
    check(partial(pull_back, GRU.layer), draw(GRU, 9, 5, 300, 100).without("w_ih").nan_padded(), taken=["gradients"])


@pytest.mark.gpu
def test_seeds_of_batch_first_rows_on_a_card():
    def run(problems, **options):
        return jax.vmap(partial(pull_back, LSTM.layer, time_major=False, **options))(problems)

    check(run, stack([batch_first(draw(LSTM, 9, 6, 100, 126, seed=seed), (2, 3)) for seed in range(3)]))


@pytest.mark.gpu
@pytest.mark.parametrize(("stages", "hidden"), [(0, 42), (1, 42), (2, 44), (3, 44)])
def test_a_derived_cell_on_a_card(monkeypatch, stages, hidden):
    monkeypatch.setattr(tf32, "_fills_blocks", lambda _: True)
    problem = peephole.draw(4, 11, hidden, stages=stages)
    run = jax.jit(partial(peephole.pull_back, implementation="pallas"))
    assert own_kernels(run.lower(problem).as_text()) == ["projection", "gradients"]
    assert_close(run(problem), peephole.expected(problem), tolerance("pallas"))
