"""The forward scan."""

import functools
from collections.abc import Callable

import jax
from jax import Array, lax

from jaxgru import _compat
from jaxgru._cell import passes
from jaxgru._cell.cell import Cell, Extras, Gates
from jaxgru._cell.problem import Arrays, Inputs, Outputs, Spec, Weights, floats_as, join, split
from jaxgru._pointwise.program import ARITHMETIC, COSTLY
from jaxgru._xla import scan_driver
from jaxgru._xla.cpu import chunks, stages
from jaxgru._xla.cpu.stored import Stored, storing_activations


def _once(function: Callable[..., Array]) -> Callable[..., Array]:
    """Without the barrier, XLA evaluates a function again in each of a CPU's loops that reads it."""
    return lambda *args: lax.optimization_barrier(function(*args))


_EVALUATED_ONCE = {name: _once(ARITHMETIC[name]) for name in COSTLY}


_Written = tuple[Arrays, Stored]  # The outputs and what is stored, of one step or of all. JAX drops what is not read.
_Progress = tuple[Arrays, _Written]  # A state, and what has been written.
_Step = Callable[[Arrays, tuple[Arrays, Arrays]], _Progress]


def _blank_sequences(cell: Cell, inputs: Inputs) -> _Written:
    def blank(width: int) -> Array:
        return _compat.zeros_like(inputs.carry[0], shape=(*inputs.xs.shape[:2], width))

    apart = tuple(blank(stage.apart * stage.gate_width) if stage.apart else None for stage in cell.stages)
    stored = Stored(
        state=tuple(map(blank, cell.states)),
        gates=Gates(blank(cell.input_gates * cell.input_width), apart),
        activations=tuple(map(blank, storing_activations(cell).cell.saved[len(cell.saved) :])),
    )
    return tuple(map(blank, cell.outputs)), stored


def _filled_in(t: Array, sequence: Array, x: Array) -> Array:
    """The sequence with `x` at step `t`, where it is still zero.

    This adds, because a second derivative in reverse mode would copy the whole sequence for each step that is set.
    """
    return sequence.at[t].add(x, mode="promise_in_bounds", unique_indices=True)


def _in_chunks(spec: Spec, length: int, inputs: Inputs, project: Callable[[Array], Arrays], step: _Step) -> _Progress:
    """Scans over `step`. Each step writes straight into the sequences for all of time, so that no chunk is copied."""

    def step_in_place(progress: _Progress, now: tuple[Array, Arrays, Arrays]) -> tuple[_Progress, None]:
        state, written = progress
        t, tiles, per_step = now
        state, written_now = step(state, (tiles, per_step))
        return (state, jax.tree.map(functools.partial(_filled_in, t), written, written_now)), None

    def chunk(progress: _Progress, sequences: tuple[Array, Array, Arrays]) -> tuple[_Progress, None]:
        times, xs, per_step = sequences
        return lax.scan(step_in_place, progress, (times, project(xs), per_step), reverse=spec.reverse)

    start = inputs.carry, _blank_sequences(spec.cell, inputs)
    sequences = chunks.times(inputs), inputs.xs, inputs.extras.per_step
    return chunks.scan(chunk, start, sequences, length, spec.reverse)[0]


def run(spec: Spec, length: int, weights: Weights, inputs: Inputs) -> tuple[Outputs, Stored]:
    """The forward pass, in chunks of `length` steps."""
    cell = spec.cell
    storing = spec.with_cell(storing_activations(cell).cell)
    multiply = stages.multiplying_by(spec, weights.w_hh, backward=False)
    driver = functools.partial(scan_driver.step, multiply=multiply, functions=_EVALUATED_ONCE)
    # jax 0.10.2 does not vectorise a step that reads several gates from one slice of a sequence.
    w_ih_parts = (None,) if weights.w_ih is None else split(weights.w_ih, cell.input_gates)

    def project(xs: Array) -> Arrays:
        return tuple(spec.project(xs, w) for w in w_ih_parts)

    def step(state: Arrays, now: tuple[Arrays, Arrays]) -> tuple[Arrays, _Written]:
        tiles, per_step = floats_as(now, state[0].dtype)
        projected = join(tiles)
        one_step = Inputs(state, projected, Extras(per_step, inputs.extras.constants))
        outputs, residuals = passes.forward(driver, storing, weights, one_step, passes.Projection(projected), save=True)
        assert residuals is not None
        stored_now = Stored(outputs.carry, residuals.gates, residuals.saved[len(cell.saved) :])
        return outputs.carry, (outputs.ys, stored_now)

    if length == inputs.xs.shape[0]:
        sequences = project(inputs.xs), inputs.extras.per_step
        carry, written = lax.scan(step, inputs.carry, sequences, reverse=spec.reverse)
    else:
        carry, written = _in_chunks(spec, length, inputs, project, step)
    ys, stored = written

    results = cell.forward.results.unflatten(cell.forward.program.outputs)
    stored_states = dict(zip(results.states, stored.state, strict=True))
    ys = tuple(stored_states.get(node, y) for node, y in zip(results.outputs, ys, strict=True))
    return Outputs(carry, floats_as(ys, inputs.xs.dtype)), stored
