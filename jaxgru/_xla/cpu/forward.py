"""The forward scan. Each step writes straight into arrays for all of time, so that no chunk is copied."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array, lax

from jaxgru import _compat
from jaxgru._cell import passes
from jaxgru._cell.cell import Cell, Extras, Gates
from jaxgru._cell.problem import Arrays, Inputs, Outputs, Spec, Weights, floats_as, join, split
from jaxgru._pointwise.program import ARITHMETIC, COSTLY
from jaxgru._xla import scan_driver
from jaxgru._xla.cpu import chunks
from jaxgru._xla.cpu.stored import Stored, storing_activations


def _once(function: Callable[..., Array]) -> Callable[..., Array]:
    """Without the barrier, XLA evaluates a function again in each of a CPU's loops that reads it."""
    return lambda *args: lax.optimization_barrier(function(*args))


_EVALUATED_ONCE = {name: _once(ARITHMETIC[name]) for name in COSTLY}


class _Progress(NamedTuple):
    """The state after some steps, and the sequences with those steps filled in. JAX drops any that nothing reads."""

    state: Arrays
    ys: Arrays
    stored: Stored


def _at_the_start(cell: Cell, inputs: Inputs) -> _Progress:
    def blank(width: int) -> Array:
        return _compat.zeros_like(inputs.carry[0], shape=(*inputs.xs.shape[:2], width))

    apart = tuple(blank(stage.apart * stage.gate_width) if stage.apart else None for stage in cell.stages)
    stored = Stored(
        state=tuple(map(blank, cell.states)),
        gates=Gates(blank(cell.input_gates * cell.input_width), apart),
        activations=tuple(map(blank, storing_activations(cell).cell.saved[len(cell.saved) :])),
    )
    return _Progress(inputs.carry, tuple(map(blank, cell.outputs)), stored)


def _filled_in(t: Array, sequence: Array, x: Array) -> Array:
    """The sequence with `x` at step `t`, where it is still zero.

    This adds, because a second derivative in reverse mode would copy the whole sequence for each step that is set.
    """
    return sequence.at[t].add(x, mode="promise_in_bounds", unique_indices=True)


def run(spec: Spec, length: int, weights: Weights, inputs: Inputs) -> tuple[Outputs, Stored]:
    """The forward pass, in chunks of `length` steps."""
    cell = spec.cell
    storing = spec.with_cell(storing_activations(cell).cell)
    matrices = scan_driver.matrices_of(cell, weights.w_hh, backward=False)
    multiply = scan_driver.multiplying_by(spec, matrices, backward=False)
    driver = functools.partial(scan_driver.step, multiply=multiply, functions=_EVALUATED_ONCE)
    # jax 0.10.2 does not vectorise a step that reads several gates from one slice of a sequence.
    w_ih_parts = (None,) if weights.w_ih is None else split(weights.w_ih, cell.input_gates)

    def step(progress: _Progress, now: tuple[Array, Arrays, Arrays]) -> tuple[_Progress, None]:
        t, tiles, per_step = floats_as(now, inputs.carry[0].dtype)
        projected = join(tiles)
        one_step = Inputs(progress.state, projected, Extras(per_step, inputs.extras.constants))
        outputs, residuals = passes.forward(driver, storing, weights, one_step, passes.Projection(projected), save=True)
        assert residuals is not None
        stored_now = Stored(outputs.carry, residuals.gates, residuals.saved[len(cell.saved) :])
        fill_in = functools.partial(_filled_in, t)
        ys, stored = jax.tree.map(fill_in, (progress.ys, progress.stored), (outputs.ys, stored_now))
        return _Progress(outputs.carry, ys, stored), None

    def chunk(progress: _Progress, sequences: tuple[Array, Array, Arrays]) -> tuple[_Progress, None]:
        times, xs, per_step = sequences
        tiles = tuple(spec.project(xs, w) for w in w_ih_parts)
        return lax.scan(step, progress, (times, tiles, per_step), reverse=spec.reverse)

    sequences = chunks.times(inputs), inputs.xs, inputs.extras.per_step
    (carry, ys, stored), _ = chunks.scan(chunk, _at_the_start(cell, inputs), sequences, length, spec.reverse)

    results = cell.forward.results.unflatten(cell.forward.program.outputs)
    stored_states = dict(zip(results.states, stored.state, strict=True))
    ys = tuple(stored_states.get(node, y) for node, y in zip(results.outputs, ys, strict=True))
    return Outputs(carry, floats_as(ys, inputs.xs.dtype)), stored
