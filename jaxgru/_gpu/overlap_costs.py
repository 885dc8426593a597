"""Whether a stack's layers gain by overlapping, and in how many chunks of time. `_api/overlap.py` has the method."""

from dataclasses import replace

from jaxgru._cell.problem import Problem
from jaxgru._devices import Device
from jaxgru._gpu import kernels
from jaxgru._gpu.persistent.config import Persistent

MOST_TICKS = 24  # Each tick adds to the time that a program takes to compile.
MOST_RESIDUAL_BYTES = 2**29  # The idle slots and the chunks' copies add about half to these.
MOST_GRADIENT_BYTES = 2**27  # XLA may keep every tick's gradients of the weights, and add them up at the end.
LEAST_GAIN = 1.15  # The idle slots take memory, which a smaller gain would not repay.

# These three are fitted to training calls on an H200.
_LAUNCHES_MICROSECONDS = 30
_WEIGHTS_IN_A_MICROSECOND = 1e5  # Each call loads its weights, and writes their gradients.
_MULTIPLICATIONS_IN_A_MICROSECOND = 3e7  # for the matmuls around the recurrent kernels


def chunks_for(problem: Problem, layers: int, device: Device) -> int | None:
    """The best number of chunks for this many layers that each have this problem, or `None` to run them in turn."""
    together = replace(problem, sets=problem.sets * layers)
    if kernels.obstacle(together) is not None or _residual_bytes(together) > MOST_RESIDUAL_BYTES:
        return None

    def ticks(chunks: int) -> int:
        return chunks + layers - 1

    def is_possible(chunks: int) -> bool:
        is_even = problem.steps % chunks == 0 and problem.steps // chunks > 1
        return is_even and ticks(chunks) * 4 * _weight_count(together) <= MOST_GRADIENT_BYTES

    def microseconds(chunks: int) -> float:
        return ticks(chunks) * _microseconds(replace(together, steps=problem.steps // chunks), device)

    fewest = 2 * (layers - 1)  # With fewer, the idle slots would add more than half to the residuals.
    counts = [chunks for chunks in range(fewest, MOST_TICKS) if ticks(chunks) <= MOST_TICKS and is_possible(chunks)]
    if not counts or not isinstance(kernels.choose(together, device, False, True), Persistent):
        return None
    best = min(counts, key=microseconds)
    return best if LEAST_GAIN * microseconds(best) < layers * _microseconds(problem, device) else None


def _residual_bytes(problem: Problem) -> int:
    """What the backward pass reads, including the inputs."""
    cell = problem.cell
    operands = sum(stage.operand_width for stage in cell.stages)
    columns = (problem.features or 0) + cell.gate_columns + sum(cell.saved) + operands
    return problem.sets * problem.steps * problem.rows * columns * problem.dtype.itemsize


def _weight_count(problem: Problem) -> int:
    return problem.sets * problem.cell.weight_count(problem.features)


def _microseconds(problem: Problem, device: Device) -> float:
    """The time of one training call, if its two passes took no longer than the estimate for the forward pass.

    The fastest kernels do that well. With the others, overlapping gains more than this says.
    """
    kernel = kernels.choose(problem, device, False, True)
    assert isinstance(kernel, kernels.SequenceKernel)
    weights = _weight_count(problem)
    recurrence = kernel.microseconds(problem, device, backward=False)
    matmuls = problem.rows * weights / _MULTIPLICATIONS_IN_A_MICROSECOND
    return _LAUNCHES_MICROSECONDS + weights / _WEIGHTS_IN_A_MICROSECOND + problem.steps * (recurrence + matmuls)
