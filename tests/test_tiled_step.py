"""The tiled driver without a card. The emulator runs all but its matmul, and Pallas' interpreter runs that matmul."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxgru._gpu.lib import threads
from jaxgru._gpu.lib.tile_product import LAUNCHED_WARPS, TILE_ROWS, TileProduct
from jaxgru._gpu.steps.tiled_step import TiledStep
from tests import peephole
from tests.problems import GRU, LSTM, assert_close, draw, in_float64, pull_back, solve, stack, tolerance
from tests.test_emulated import kinds
from tests.test_machine_code import needs_the_compiler

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2")

TILED = ["tiled_forward", "tiled_backward"]


@pytest.mark.parametrize(
    ("cell", "shape", "dtype", "kernel"),
    [
        (GRU, (3, 70, 3, 131), jnp.float32, TiledStep((2, 2))),
        (LSTM, (2, 5, 3, 38), jnp.bfloat16, TiledStep((1, 1), rows_ahead=2)),
    ],
    ids=["ragged tiles", "bfloat16"],
)
def test_layers_in_the_emulator(emulator, force, cell, shape, dtype, kernel):
    problem = draw(cell, *shape, dtype=dtype).nan_padded()
    force(kernel)
    with jax.disable_jit():
        got = pull_back(cell.layer, problem, implementation="pallas", reverse=True)
    assert kinds(emulator) == TILED
    assert_close(got, in_float64(partial(solve, cell.layer), problem, reverse=True), tolerance("pallas", dtype))


def test_three_stages_of_two_widths_with_every_kind_of_extra_in_the_emulator(emulator, force):
    force(TiledStep((1, 2), rows_ahead=1))
    problem = peephole.draw(2, 3, 140, stages=3)
    with jax.disable_jit():
        got = peephole.pull_back(problem, "pallas")
    assert kinds(emulator) == TILED
    assert_close(got, peephole.expected(problem), tolerance("pallas"))


def test_sets_of_weights_in_the_emulator(emulator, force):
    force(TiledStep((2, 1)))
    problems = [draw(GRU, 2, 3, 3, 70, seed=seed) for seed in range(2)]
    with jax.disable_jit():
        got = jax.vmap(partial(pull_back, GRU.layer, implementation="pallas"))(stack(problems))
    assert kinds(emulator) == TILED
    assert_close(got, stack([in_float64(partial(solve, GRU.layer), each) for each in problems]), tolerance("pallas"))


@pytest.mark.parametrize(
    ("cluster", "columns", "chunks", "depth"), [((1, 1), 192, 2, 64), ((2, 2), 64, 4, 256)], ids=["block", "cluster"]
)
def test_the_matmul_in_the_interpreter_of_pallas(capsys, cluster, columns, chunks, depth):
    """The cluster has more chunks than its shared memory holds at once."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jaxgru._gpu.lib import mosaic

    tiers, blocks = cluster
    rng = np.random.default_rng(0)
    operand = rng.standard_normal((tiers * TILE_ROWS, chunks * depth)).astype(np.float16)
    weights = rng.standard_normal((blocks * columns, chunks * depth)).astype(np.float16)
    factors = np.exp2(rng.integers(-3, 4, (chunks, len(operand)))).astype(np.float32)

    def kernel(inputs, tiles, sums):
        tier = lax.axis_index("tier") if tiers > 1 else 0
        block = lax.axis_index("block") if blocks > 1 else 0

        def work(multiply):
            multiply()
            own_rows = pl.ds(lax.axis_index("warpgroup") * (TILE_ROWS // 2), TILE_ROWS // 2)
            tiles[tier, own_rows, block] = sums[own_rows, :columns]  # Half of these are the other warpgroup's.

        threads.with_product(TileProduct(*inputs, sums, tier, block, cluster), work)

    tiles = jax.ShapeDtypeStruct((tiers, TILE_ROWS, blocks, columns), jnp.float32)
    grid = {"clusters": 1, "tiers": tiers, "blocks": blocks, "warps": LAUNCHED_WARPS}
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        launch = mosaic.kernel(kernel, tiles, TileProduct.sums_shape(columns), **grid, name="tile", exact=False)
        got = np.asarray(launch((operand, factors, weights)))
    expected = (operand * np.repeat(factors.T, depth, axis=1).astype(float)) @ weights.T
    assert_close(got.reshape(expected.shape), expected, 1e-6)
    assert "RACE" not in capsys.readouterr().out


@needs_the_compiler
def test_it_compiles_for_hopper_and_fits():
    """A process compiles for one architecture only. The warpgroups trade registers, and hang if there are too few."""
    code = """
from jaxgru._devices import ARCHITECTURES
from jaxgru._gpu import kernels
from jaxgru._gpu.steps.tiled_step import TiledStep
from tests.machine_code import assemble, call_for, instructions, kernels_of
kernels.choose = lambda *_: TiledStep(rows_ahead=2)
kernels.pairing_pays = lambda *_: False
for kernel in kernels_of("sm_90", *call_for("lstm,2,300,8,2000,bfloat16")):
    code = assemble(kernel, "sm_90")
    fits = code.shared_bytes <= ARCHITECTURES["sm_90"].shared_memory
    print(kernel.name, code.registers, code.spilled_bytes, fits, "HGMMA" in "".join(instructions(code)))
"""
    result = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.stdout.splitlines() == [f"jaxgru_lstm_{name} 168 0 True True" for name in TILED], result.stderr
