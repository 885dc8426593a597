"""The kernels: which one takes a pass, and how it runs. The arrays have the leading axes of `lib.layout`.

Each kernel has its own limits and configurations. Nothing is searched at run time.
"""

import functools
from dataclasses import replace
from typing import TypeVar

import jax.numpy as jnp

from jaxgru._cell import passes
from jaxgru._cell.cell import Cell
from jaxgru._cell.loop import Driver
from jaxgru._cell.problem import (
    Arrays,
    Gradients,
    Inputs,
    Linearized,
    Outputs,
    Problem,
    Residuals,
    Spec,
    Weights,
    floats_as,
)
from jaxgru._devices import Device
from jaxgru._gpu.lib.memory import ceil_div
from jaxgru._gpu.matmuls import around
from jaxgru._gpu.matmuls.path import MatmulPath
from jaxgru._gpu.persistent import kernel as persistent
from jaxgru._gpu.persistent import tuning, without_exchange
from jaxgru._gpu.persistent.config import Persistent
from jaxgru._gpu.persistent.without_exchange import WithoutExchange
from jaxgru._gpu.steps import fused_step, large_step, per_step, single_step
from jaxgru._gpu.steps.fused_step import FusedStep
from jaxgru._gpu.steps.large_step import LargeStep
from jaxgru._gpu.steps.per_step import PerStep

Tree = TypeVar("Tree")
SequenceKernel = Persistent | PerStep
Kernel = SequenceKernel | FusedStep | LargeStep

MAX_ROWS = 2**31 - 2**16  # Steps times batch rows. A row's index has 32 bits, with room for a ragged last block.
MAX_STAGES = 16  # Each stage adds to the machine code, and to the time that it takes to compile.


def obstacle(problem: Problem) -> str | None:
    """Why no kernel can take a problem, if none can."""
    cell = problem.cell
    widest = per_step.MAX_WIDTH if cell.stages else without_exchange.MAX_WIDTH
    rows = problem.sets * problem.steps * problem.rows
    sequences = cell.gate_count + len(cell.saved) + len(cell.outputs) + len(cell.extras.per_step)
    if cell.widest > widest:
        return f"the kernels take a hidden size of at most {widest}, and it is {cell.widest}"
    if rows > MAX_ROWS:
        return f"the kernels take at most {MAX_ROWS} steps times rows, vmapped axes included, and got {rows}"
    if len(cell.stages) > MAX_STAGES:
        return f"the kernels take at most {MAX_STAGES} matmuls in a step, and it has {len(cell.stages)}"
    if not cell.stages and cell.has_reductions:
        return "the kernels take a reduction only in a step that also has a recurrent matmul"
    if not cell.stages and sequences > (most := without_exchange.MAX_SEQUENCES):
        return f"a step without a matmul may read at most {most} sequences, and it reads {sequences}"
    return cell.kernel_obstacle


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, device: Device, backward: bool, required: bool) -> Kernel | None:
    """The kernel for one pass. Unless one is `required`, a single step for which XLA is faster gets none."""
    if problem.steps == 1:
        # XLA's matmuls make better use of the chip than the fused step once they are large.
        width = problem.cell.widest
        is_small = max(problem.sets * problem.rows, 16) * width * (single_step.inputs_width(problem) + width) <= 2**25
        if not is_small and not backward and (large := LargeStep.serving(problem)):
            return large
        if not required and not (is_small and FusedStep.can_serve(problem, device)):
            return None
        if not backward and (fused := FusedStep.serving(problem, device)):
            return fused
    kernel = _for_sequence(problem, device, backward)
    return _skipping(kernel, problem, device, backward) or kernel


def _for_sequence(problem: Problem, device: Device, backward: bool) -> SequenceKernel:
    if not problem.cell.stages:
        return WithoutExchange.serving(problem, device, backward)
    in_cluster = tuning.in_one_cluster(problem, device, backward)
    if in_cluster and (in_cluster.blocks <= 2 or in_cluster.card_fills(problem, device) == 1):
        return in_cluster
    kernels: list[SequenceKernel] = [in_cluster] if in_cluster else []
    kernels += [*tuning.through_global_memory(problem, device, backward), PerStep(problem.exact)]
    return min(kernels, key=lambda kernel: kernel.microseconds(problem, device, backward))


def _skipping(kernel: SequenceKernel, problem: Problem, device: Device, backward: bool) -> Persistent | None:
    """A kernel that skips padding, if the pass is long enough to repay sorting the rows.

    With skipping, the longest row sets the time, so the thinner blocks of a smaller batch can be faster. They are
    slower where there is no padding, and the amount of padding is not known yet. So each candidate is judged on two
    batches: one without padding, and one of which two thirds are padding.
    """
    if not problem.ragged or problem.steps <= 1:
        return None
    if problem.steps * kernel.microseconds(problem, device, backward) < 200:
        return None
    third = replace(problem, rows=ceil_div(problem.rows, 3))

    def cost(kernel: SequenceKernel) -> float:
        return kernel.microseconds(problem, device, backward) * kernel.microseconds(third, device, backward)

    best = min(kernel, _for_sequence(third, device, backward), key=cost)
    return replace(best, skips=True) if isinstance(best, Persistent) else None


def pairing_pays(problem: Problem, device: Device) -> bool:
    """Whether two such problems leave enough of the card idle to repay copying their inputs side by side."""

    def microseconds(problem: Problem) -> float:
        kernel = choose(problem, device, False, True)
        assert isinstance(kernel, SequenceKernel)
        return kernel.microseconds(problem, device, backward=False)

    both = replace(problem, sets=2 * problem.sets)
    return problem.steps > 1 and obstacle(both) is None and microseconds(both) < 1.7 * microseconds(problem)


def forward(kernel: Kernel, path: MatmulPath, spec: Spec, weights: Weights, inputs: Inputs) -> Outputs:
    outputs, _ = _forward(kernel, path, spec, weights, inputs, save=False)
    return outputs


def forward_saving(
    kernel: Kernel, path: MatmulPath, spec: Spec, weights: Weights, inputs: Inputs
) -> tuple[Outputs, Residuals | None]:
    return _forward(kernel, path, spec, weights, inputs, save=True)


def _forward(
    kernel: Kernel, path: MatmulPath, spec: Spec, weights: Weights, inputs: Inputs, save: bool
) -> tuple[Outputs, Residuals | None]:
    weights, inputs = _in_whole_words(spec.cell, (weights, inputs))
    driver: Driver
    projection = passes.Projection(inputs.xs)  # The kernels for a single step project the inputs themselves.
    if isinstance(kernel, FusedStep):
        driver = functools.partial(fused_step.run, kernel, weights.w_ih)
    elif isinstance(kernel, LargeStep):
        driver = functools.partial(large_step.run, weights.w_ih)
    else:
        driver = _sequence_driver(kernel)
        projection = around.project(path, spec, weights.w_ih, inputs)
    return passes.forward(driver, spec, weights, inputs, projection, save)


def backward(kernel: Kernel, path: MatmulPath, spec: Spec, w_hh: Arrays, at: Linearized[Outputs]) -> Gradients:
    assert isinstance(kernel, SequenceKernel)
    return passes.backward(_sequence_driver(kernel), spec, *_in_whole_words(spec.cell, (w_hh, at)))


def _sequence_driver(kernel: SequenceKernel) -> Driver:
    if isinstance(kernel, Persistent):
        return functools.partial(persistent.run, kernel)
    return functools.partial(per_step.run, kernel)


def _in_whole_words(cell: Cell, arrays: Tree) -> Tree:
    """The kernels move 32-bit words, so 16-bit arrays go through them as float32 if any tile has an odd width."""
    return floats_as(arrays, jnp.float32) if any(width % 2 for width in cell.widths) else arrays
