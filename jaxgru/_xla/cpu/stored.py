"""What the forward scan stores. That includes the activations' values, which a CPU is slow to compute again."""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxgru._cell.cell import Cell, Extras, ForwardArguments, Gates
from jaxgru._cell.problem import Arrays, Residuals, split
from jaxgru._pointwise.function import Function
from jaxgru._pointwise.program import COSTLY, Graph, Node, Nodes, like
from jaxgru._xla import scan_driver


class Stored(NamedTuple):
    """What each step leaves for its derivative. What the backward equations do not read is never written.

    Attributes:
        state: The state that leaves the step, so that it and an output can be one buffer.
        activations: The costly values of the forward step.
    """

    state: Arrays
    gates: Gates[Any]
    activations: Arrays


class StoringCell(NamedTuple):
    """A cell whose saved tiles end with its activations, and a function that gives its other residuals from those."""

    cell: Cell
    restore: Function[tuple[ForwardArguments, Nodes], tuple[Nodes, Nodes]]


@functools.lru_cache(maxsize=256)
def storing_activations(cell: Cell) -> StoringCell:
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
    return StoringCell(storing, Function.of(graph, (arguments, activations), (saved, step.operands)))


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


def residuals_from(storing: StoringCell, state: Arrays, stored: Stored, extras: Extras[Array]) -> Residuals:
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
