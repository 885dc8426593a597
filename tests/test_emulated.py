"""The kernels' own code, run on the CPU by `tests.emulator` and held to the float64 reference."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

from jaxgru._gpu.persistent.between_warps import BetweenWarps
from jaxgru._gpu.persistent.in_cluster import InCluster
from jaxgru._gpu.persistent.through_global_memory import ThroughGlobalMemory
from jaxgru._gpu.steps import stage_matmul
from jaxgru._gpu.steps.large_step import LargeStep
from jaxgru._gpu.steps.per_step import PerStep
from tests import oracle, peephole
from tests.problems import GRU, LSTM, assert_close, assert_equal, draw, in_float64, pull_back, solve, stack, tolerance

CLUSTER, GLOBAL = ["forward", "backward"], ["global_forward", "global_backward"]
PER_STEP = ["per_step_forward", "per_step_backward"]


def kinds(emulator):
    return list(dict.fromkeys(emulator.launched))


@pytest.mark.parametrize(
    ("cell", "shape", "dtype", "kernel", "launched"),
    [
        (GRU, (5, 3, 3, 70), jnp.float32, None, CLUSTER),
        (LSTM, (3, 5, 3, 37), jnp.bfloat16, BetweenWarps(1, 64, 4, 4, 32, 2), CLUSTER),
        (LSTM, (3, 3, 3, 70), jnp.float32, InCluster(2, 64, 8, 2, 32, 4), CLUSTER),
        (GRU, (3, 9, 3, 70), jnp.bfloat16, InCluster(1, 128, 8, 8, 32, 2), CLUSTER),
        (GRU, (1, 11, 5, 34), jnp.float32, None, ["step", "backward"]),
        (GRU, (3, 2, 3, 70), jnp.float32, PerStep(), PER_STEP),
        (LSTM, (2, 2, 3, 70), jnp.bfloat16, PerStep(), PER_STEP),
        (GRU, (4, 11, 3, 122), jnp.float32, ThroughGlobalMemory(8, 16, 8, 8, 2, 3), GLOBAL),
        (LSTM, (3, 13, 3, 70), jnp.bfloat16, ThroughGlobalMemory(2, 64, 8, 16, 32, 2), GLOBAL),
    ],
    ids=["warps", "warps, one block", "cluster", "one block", "fused step", "per step", "bfloat16", "global", "tall"],
)
def test_kernels(emulator, force, cell, shape, dtype, kernel, launched):
    problem = draw(cell, *shape, dtype=dtype).nan_padded()
    force(kernel)
    with jax.disable_jit():
        got = pull_back(cell.layer, problem, implementation="pallas", reverse=True)
    assert kinds(emulator) == launched
    assert_close(got, in_float64(partial(solve, cell.layer), problem, reverse=True), tolerance("pallas", dtype))


@pytest.mark.parametrize(
    ("cell", "hidden", "kernel", "launched"),
    [
        (GRU, 70, None, CLUSTER),
        (LSTM, 37, None, CLUSTER),
        (GRU, 100, ThroughGlobalMemory(4, 32, 8, 16, 8, 3, exact=True), GLOBAL),
        (GRU, 70, PerStep(exact=True), PER_STEP),
    ],
    ids=["cluster", "warps", "global", "per step"],
)
def test_exact_kernels(emulator, force, cell, hidden, kernel, launched):
    problem = draw(cell, 3, 3, 3, hidden)
    force(kernel)
    with jax.disable_jit():
        got = pull_back(cell.layer, problem, implementation="pallas", precision="highest")
    assert kinds(emulator) == launched
    assert_close(got, in_float64(partial(solve, cell.layer), problem), 2e-6)


@pytest.mark.slow
def test_a_block_that_gives_up_on_its_group_gets_the_same_bits_alone(emulator, force):
    force(ThroughGlobalMemory(2, 64, 8, 8, 8, 3))
    run = partial(pull_back, GRU.layer, draw(GRU, 3, 9, 3, 100), implementation="pallas")
    with jax.disable_jit():
        together, signals = run(), emulator.signals
        emulator.impatient = True
        assert_equal(run(), together)
    assert emulator.signals - signals == 2 * signals > 0  # It takes each member through each step twice.


@pytest.mark.parametrize("fills_the_card", [False, True], ids=["a product for each gate", "one product"])
def test_sets_of_weights_step_by_step(emulator, force, monkeypatch, fills_the_card):
    """Each set's rows are padded for the matmul."""
    force(PerStep())
    monkeypatch.setattr(stage_matmul, "FILLS_THE_CARD", 0 if fills_the_card else 2**30)
    problems = [draw(GRU, 2, 3, 3, 6, seed=seed) for seed in range(2)]
    with jax.disable_jit():
        got = jax.vmap(partial(pull_back, GRU.layer, implementation="pallas"))(stack(problems))
    assert kinds(emulator) == PER_STEP
    assert_close(got, stack([in_float64(partial(solve, GRU.layer), each) for each in problems]), tolerance("pallas"))


def test_the_large_step(emulator, force):
    force(LargeStep())
    problem = draw(GRU, 1, 11, 70, 13)
    with jax.disable_jit():
        got = GRU.layer(*problem.nan_padded()[:4], lengths=problem.lengths, implementation="pallas")
    assert kinds(emulator) == ["large_step"]
    assert_close(got, oracle.run(*problem[:4], lengths=problem.lengths), tolerance("pallas"))


@pytest.mark.parametrize(
    ("steps", "stages", "kernel", "launched"),
    [
        (3, 2, None, CLUSTER),
        (18, 0, None, CLUSTER),
        (3, 3, ThroughGlobalMemory(4, 32, 8, 8, 32, 3), GLOBAL),
        (3, 3, PerStep(), PER_STEP),
        (3, 1, PerStep(), PER_STEP),
        (1, 1, None, ["step", "backward"]),
    ],
    ids=["warps", "no stage", "global", "per step", "one stage per step", "fused step"],
)
def test_a_cell_with_every_kind_of_extra(emulator, force, steps, stages, kernel, launched):
    force(kernel)
    problem = peephole.draw(steps, 3, 38, stages=stages)
    with jax.disable_jit():
        got = peephole.pull_back(problem, "pallas")
    assert kinds(emulator) == launched
    assert_close(got, peephole.expected(problem), tolerance("pallas"))
