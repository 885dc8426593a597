"""`"xla"` on a CPU: a forward and a backward scan over chunks of time, each with a scan over a chunk's steps.

A step multiplies only by the recurrent weights. The other matmuls take a whole chunk, so that all cores can share them.
They do not take all of time, as on an accelerator, because a CPU wants its data in cache and pays for every page of a
new buffer. A CPU is also slow to compute an activation function again, so the forward scan stores their values.

As in `jaxgru._transforms.derivative`, the derivative is stated as a linear map, and reverse mode transposes it into the
explicit backward equations.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jaxgru import _compat, _patches
from jaxgru._cell import blocks, passes
from jaxgru._cell.cell import Cell, Extra, Extras, ForwardArguments, Gates, Matmul
from jaxgru._cell.problem import (
    Arrays,
    Gradients,
    Inputs,
    Linearized,
    Outputs,
    Residuals,
    Spec,
    Weights,
    floats_as,
    join,
    split,
)
from jaxgru._pointwise.function import Function
from jaxgru._pointwise.program import ARITHMETIC, COSTLY, Graph, Node, Nodes, like
from jaxgru._xla import cpu_chunks, cpu_matmul, scan_driver, scans


def _once(function: Callable[..., Array]) -> Callable[..., Array]:
    """Without the barrier, XLA evaluates a function again in each of a CPU's loops that reads it."""
    return lambda *args: lax.optimization_barrier(function(*args))


_EVALUATED_ONCE = {name: _once(ARITHMETIC[name]) for name in COSTLY}


class _Stored(NamedTuple):
    """What each step leaves for its derivative. What the backward equations do not read is never written.

    Attributes:
        state: The state that leaves the step, so that it and an output can be one buffer.
        activations: The costly values of the forward step.
    """

    state: Arrays
    gates: Gates[Any]
    activations: Arrays


_Written = tuple[Arrays, _Stored]  # The outputs, and what is stored.


class _StoringCell(NamedTuple):
    """A cell whose saved tiles end with its activations, and a function that gives its other residuals from those."""

    cell: Cell
    restore: Function[tuple[ForwardArguments, Nodes], tuple[Nodes, Nodes]]


@functools.lru_cache(maxsize=256)
def _storing_activations(cell: Cell) -> _StoringCell:
    graph = Graph()
    arguments = cell.forward.new_arguments(graph)
    step = cell.forward.inline(graph, arguments)
    backward_arguments = cell.backward.new_arguments(graph)._replace(
        saved=step.saved, operands=step.operands, gates=arguments.gates, extras=arguments.extras
    )
    gradients = cell.backward.inline(graph, backward_arguments)

    widths = _widths(cell, graph, arguments, jax.tree.leaves(step))
    activations = tuple(node for node in widths if graph[node].name in COSTLY)
    saved = step.saved + activations
    storing = replace(
        cell,
        saved=cell.saved + tuple(widths[node] for node in activations),
        forward=Function.of(graph, arguments, step._replace(saved=saved)),
        backward=Function.of(graph, backward_arguments._replace(saved=saved), gradients),
    )
    return _StoringCell(storing, Function.of(graph, (arguments, activations), (saved, step.operands)))


def _widths(cell: Cell, graph: Graph, arguments: ForwardArguments, results: list[Node]) -> dict[Node, int]:
    """The width of each node on the way to these results that depends on a state or a gate."""
    widths = dict(zip(arguments.states, cell.states, strict=True))
    widths |= dict.fromkeys(arguments.gates.of_inputs, cell.input_width)
    for stage, gates in zip(cell.stages, arguments.gates.apart, strict=True):
        widths |= dict.fromkeys(gates, stage.gate_width)
    for node in graph.ancestors(results):
        for arg in widths.keys() & graph[node].args:
            widths[node] = widths[arg]
    return widths


def _with_step(t: Array, sequence: Array, x: Array) -> Array:
    return lax.dynamic_update_index_in_dim(sequence, x, t, 0)


@_patches.jit(static_argnums=())  # `checkify` fails on an index that stands bare in a `jax.checkpoint`.
def _at_step(t: Array, stored: _Stored) -> _Stored:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, t, keepdims=False), stored)


def _forward(spec: Spec, length: int, weights: Weights, inputs: Inputs) -> tuple[Outputs, _Stored]:
    cell = spec.cell
    storing = spec.with_cell(_storing_activations(cell).cell)
    matrices = scan_driver.matrices_of(cell, weights.w_hh, backward=False)
    multiply = scan_driver.multiplying_by(spec, matrices, backward=False)
    driver = functools.partial(scan_driver.step, multiply=multiply, functions=_EVALUATED_ONCE)
    results = cell.forward.results.unflatten(cell.forward.program.outputs)
    same_as_state = [results.states.index(node) if node in results.states else None for node in results.outputs]

    def step(state: Arrays, projected: Array, per_step: Arrays) -> tuple[Arrays, _Written]:
        projected, per_step = floats_as((projected, per_step), state[0].dtype)
        one_step = Inputs(state, projected, Extras(per_step, inputs.extras.constants))
        outputs, residuals = passes.forward(driver, storing, weights, one_step, passes.Projection(projected), save=True)
        assert residuals is not None
        stored = _Stored(outputs.carry, residuals.gates, residuals.saved[len(cell.saved) :])
        return outputs.carry, (outputs.ys, stored)

    def step_in_place(so_far: tuple[Arrays, _Written], now: tuple[Array, ...]) -> tuple[tuple[Arrays, _Written], None]:
        state, written = so_far
        t, *rest = now
        state, new = step(state, *rest)
        return (state, jax.tree.map(functools.partial(_with_step, t), written, new)), None

    def chunk(so_far: tuple[Arrays, _Written], sequences: tuple[Any, ...]) -> tuple[tuple[Arrays, _Written], None]:
        times, xs, per_step = sequences
        return lax.scan(step_in_place, so_far, (times, spec.project(xs, weights.w_ih), per_step), reverse=spec.reverse)

    steps = inputs.xs.shape[0]

    def blank(width: int) -> Array:
        return _compat.zeros_like(inputs.carry[0], shape=(steps, inputs.xs.shape[1], width))

    apart = tuple(blank(stage.apart * stage.gate_width) if stage.apart else None for stage in cell.stages)
    gates = Gates(blank(cell.input_gates * cell.input_width), apart)
    activations = tuple(map(blank, storing.cell.saved[len(cell.saved) :]))
    blanks = tuple(map(blank, cell.outputs)), _Stored(tuple(map(blank, cell.states)), gates, activations)
    sequences = jnp.arange(steps), inputs.xs, inputs.extras.per_step
    (carry, (ys, stored)), _ = cpu_chunks.scan(chunk, (inputs.carry, blanks), sequences, length, spec.reverse)
    ys = tuple(y if index is None else stored.state[index] for y, index in zip(ys, same_as_state, strict=True))
    return Outputs(carry, floats_as(ys, inputs.xs.dtype)), stored


@_patches.jit(static_argnums=(0,))  # `checkify` fails on an index that stands bare in a `jax.checkpoint`.
def _entering(reverse: bool, first: Array, all_leaving: Array, leaving: Array, times: Array) -> Array:
    """A state as it enters each step of a chunk, from that state as it leaves those steps, and as it leaves all."""
    if leaving.shape[0] != all_leaving.shape[0]:
        before = times[-1] + 1 if reverse else times[0] - 1
        inside = jnp.clip(before, 0, all_leaving.shape[0] - 1)
        first = jnp.where(before == inside, all_leaving[inside], first)
    return jnp.concatenate([leaving[1:], first[None]] if reverse else [first[None], leaving[:-1]])


def _residuals(storing: _StoringCell, state: Arrays, stored: _Stored, extras: Extras[Array]) -> Residuals:
    """One step's residuals, from the state that enters it and what it stored."""
    cell = storing.cell
    apart = (
        () if x is None else split(x, stage.apart) for x, stage in zip(stored.gates.apart, cell.stages, strict=True)
    )
    gates = Gates(split(stored.gates.of_inputs, cell.input_gates), tuple(apart))
    tiles = storing.restore.program(*jax.tree.leaves((state, gates, extras, stored.activations)))
    widths = (*cell.saved, *(stage.operand_width for stage in cell.stages))
    whole = [like(x, scan_driver.zeros(state[0], width)) for x, width in zip(tiles, widths, strict=True)]
    saved, operands = storing.restore.results.unflatten(whole)
    return Residuals(saved, operands, stored.gates)


class _Columns(NamedTuple):
    """A group of gates that the same matmuls feed: its columns in the input's product, and in one stage's."""

    of_inputs: slice | None = None
    stage: int | None = None
    of_stage: slice | None = None


def _groups(cell: Cell) -> list[_Columns]:
    """The groups in the order of `Gates`. Each has one array of gradients, however many matmuls feed it."""
    summed = []
    apart = []
    start = 0
    for index, stage in enumerate(cell.stages):
        columns = stage.summed * stage.gate_width
        if stage.summed:
            summed.append(_Columns(slice(start, start + columns), index, slice(0, columns)))
        if stage.apart:
            apart.append(_Columns(None, index, slice(columns, stage.gates * stage.gate_width)))
        start += columns
    end = cell.input_gates * cell.input_width
    return summed + [_Columns(slice(start, end))] * (start < end) + apart


class _GroupWeights(NamedTuple):
    """A group's columns of `w_ih`, and of the tangents of the weights and biases. `None` is absent, or zero."""

    w_ih: Array | None
    dw_ih: Array | None
    dw_hh: Array | None
    dbias: Array | None


def _sum(*terms: Array | None) -> Array | None:
    given = [term for term in terms if term is not None]
    return functools.reduce(operator.add, given) if given else None


def _cut(x: Array | None, columns: slice | None) -> Array | None:
    return None if x is None or columns is None else x[..., columns]


def _weights_of(group: _Columns, weights: Weights, dweights: Weights) -> _GroupWeights:
    w_ih, dw_ih, db_ih = (_cut(x, group.of_inputs) for x in (weights.w_ih, dweights.w_ih, dweights.b_ih))
    if group.stage is None:
        return _GroupWeights(w_ih, dw_ih, None, db_ih)
    dw_hh, db_hh = (_cut(x[group.stage], group.of_stage) for x in (dweights.w_hh, dweights.b_hh))
    return _GroupWeights(w_ih, dw_ih, dw_hh, _sum(db_ih, db_hh))


def _gates_tangent(
    spec: Spec, group: _Columns, weights: _GroupWeights, xs: Array, dxs: Array | None, operands: Arrays
) -> Array | None:
    """For a whole chunk, the part that does not pass through the operands. Its transpose holds the large matmuls."""
    precision = spec.problem.precision
    terms = []
    if dxs is not None and group.of_inputs is not None:
        if weights.w_ih is None:
            terms.append(dxs[..., group.of_inputs])
        else:
            terms.append(cpu_matmul.times(dxs, weights.w_ih, precision))
    if weights.dw_ih is not None:
        terms.append(cpu_matmul.times(xs, weights.dw_ih, precision))
    if group.stage is not None and weights.dw_hh is not None:
        stage = spec.cell.stages[group.stage]
        if stage.groups == 1:
            terms.append(cpu_matmul.times(operands[group.stage], weights.dw_hh, precision))
        else:
            terms.append(blocks.times(spec, stage, operands[group.stage], weights.dw_hh))
    if weights.dbias is not None:
        terms.append(like(weights.dbias[None, None], scan_driver.zeros(xs, weights.dbias.shape[0])))
    return _sum(*terms)


def _as_gates(cell: Cell, of_groups: list[Array | None], state: Array) -> Gates[Any]:
    """One step's tangents of the groups, in the form of `Gates`."""
    of_inputs = []
    apart: list[Array | None] = [None] * len(cell.stages)
    for group, tangent in zip(_groups(cell), of_groups, strict=True):
        columns = group.of_inputs or group.of_stage
        if tangent is None:
            tangent = scan_driver.zeros(state, columns.stop - columns.start)
        if group.of_inputs is None:
            apart[group.stage] = tangent
        else:
            of_inputs.append(tangent)
    return Gates(join(of_inputs), tuple(apart))


def _tangent(
    spec: Spec, length: int, weights: Weights, inputs: Inputs, stored: _Stored, dweights: Weights, dinputs: Inputs
) -> Outputs:
    """The outputs' tangents, from those of the weights and the inputs, where `None` is zero."""
    storing = _storing_activations(spec.cell)
    spec = spec.with_cell(storing.cell)
    cell = spec.cell
    state_dtype = inputs.carry[0].dtype
    # The backward scan multiplies by the transposed weights. The barrier has them made once, for all steps.
    w_hh_transposed = lax.optimization_barrier(scan_driver.matrices_of(cell, weights.w_hh, backward=True))
    multiply = scan_driver.multiplying_by(spec, w_hh_transposed, backward=True)
    groups = [(group, _weights_of(group, weights, dweights)) for group in _groups(cell)]

    def residuals_at(state: Arrays, stored_now: _Stored, per_step: Arrays) -> Residuals:
        return _residuals(storing, state, stored_now, Extras(per_step, inputs.extras.constants))

    def whole_tile(tangent: Array | None, extra: Extra) -> Array | None:
        return None if tangent is None else jnp.broadcast_to(tangent, (tangent.shape[0], extra.width))

    @functools.partial(jax.checkpoint, prevent_cse=False)  # Or a scan of its own would store the slopes first.
    def step(dstate: Arrays, now: tuple[Any, ...]) -> tuple[Arrays, Arrays]:
        t, state, per_step, dper_step, of_groups = now
        dextras = Extras(tuple(map(whole_tile, dper_step, cell.extras.per_step)), dinputs.extras.constants)
        at = Linearized(
            residuals=residuals_at(state, _at_step(t, stored._replace(state=())), per_step),
            extras=Extras(per_step, inputs.extras.constants),
            linear=Gradients(dstate, dextras, None, _as_gates(cell, of_groups, state[0])),
        )
        results = scans.tangent_step(spec, weights.w_hh, at, multiply)
        return results.carry, floats_as(results.ys, inputs.xs.dtype)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # Or the operands would be stored for all of time.
    def chunk(dstate: Arrays, sequences: tuple[Any, ...]) -> tuple[Arrays, Arrays]:
        times, xs, dxs, per_step, dper_step, stored_here = floats_as(sequences, state_dtype)
        each_state = zip(inputs.carry, stored.state, stored_here.state, strict=True)
        states = tuple(_entering(spec.reverse, *of_one_state, times) for of_one_state in each_state)
        operands = jax.vmap(residuals_at)(states, stored_here, per_step).operands
        of_groups = [_gates_tangent(spec, *group, xs, dxs, operands) for group in groups]
        return lax.scan(step, dstate, (times, states, per_step, dper_step, of_groups), reverse=spec.reverse)

    dfirst = tuple(_compat.zeros_like(x) if d is None else d for x, d in zip(inputs.carry, dinputs.carry, strict=True))
    times = jnp.arange(inputs.xs.shape[0])
    sequences = times, inputs.xs, dinputs.xs, inputs.extras.per_step, dinputs.extras.per_step, stored
    return Outputs(*cpu_chunks.scan(chunk, dfirst, sequences, length, spec.reverse))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _layer(spec: Spec, length: int, weights: Weights, inputs: Inputs) -> Outputs:
    """The layer on whole chunks of `length` steps."""
    return _forward(spec, length, weights, inputs)[0]


def _layer_jvp(
    spec: Spec, length: int, primals: tuple[Weights, Inputs], tangents: tuple[Weights, Inputs]
) -> tuple[Outputs, Outputs]:
    spec = spec.differentiated()
    outputs, stored = _forward(spec, length, *primals)
    tangents = jax.tree.map(lambda t: None if isinstance(t, SymbolicZero) else t, tangents)
    spec, has_tangent = spec.for_tangents(*tangents)
    doutputs = _compat.transposable(functools.partial(_tangent, spec, length, *primals, stored), *tangents)
    return outputs, doutputs.tangents_only_for(has_tangent)


_layer.defjvp(_layer_jvp, symbolic_zeros=True)


def layer(spec: Spec, weights: Weights, inputs: Inputs) -> Outputs:
    weights = floats_as(weights, inputs.carry[0].dtype)
    return cpu_chunks.with_remainder(lambda length, part: _layer(spec, length, weights, part), spec, inputs)
