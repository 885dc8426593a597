"""Cells whose units fall into *sections* that never meet, as those of an LSTM with heads do.

Each section is a narrower cell with weights of its own. So a small cluster can take it, where the whole cell would need
a large group of blocks. The sequences stay whole, and a cluster reads and writes only its section's columns.
"""

import functools
import math
from dataclasses import replace

from jax import Array

from jaxgru._cell.cell import Cell, Matmul
from jaxgru._cell.problem import Problem

_ALIGNMENT = 4  # A thread's adjacent units must lie in one section.


def counts(cell: Cell) -> list[int]:
    """Each number of sections, above one, into which the cell can be cut."""
    if cell.has_reductions or len(cell.widths) > 1:
        return []
    most = math.gcd(*(stage.groups for stage in cell.stages))
    return [count for count in range(2, most + 1) if most % count == 0 and cell.widest // count % _ALIGNMENT == 0]


def of_matmul(matmul: Matmul, count: int) -> Matmul:
    """One section's part of a stage."""
    operand_width, gate_width, gates, summed, groups = matmul
    return Matmul(operand_width // count, gate_width // count, gates, summed, groups // count)


@functools.lru_cache(maxsize=256)
def of_cell(cell: Cell, count: int) -> Cell:
    """One section, as a cell."""

    def narrowed(widths: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(width // count for width in widths)

    return replace(
        cell,
        states=narrowed(cell.states),
        outputs=narrowed(cell.outputs),
        saved=narrowed(cell.saved),
        input_width=cell.input_width // count,
        stages=tuple(of_matmul(stage, count) for stage in cell.stages),
    )


def of_problem(problem: Problem, count: int) -> Problem:
    """A problem with a set of weights for each section."""
    return replace(problem, cell=of_cell(problem.cell, count), sets=problem.sets * count)


def apart(x: Array, width: int, count: int) -> Array:
    """From (sets, rows, tiles of this width) to (sets and sections, rows, each tile's units in that section)."""
    sets, rows, _ = x.shape
    x = x.reshape(sets, rows, -1, count, width // count)
    return x.transpose(0, 3, 1, 2, 4).reshape(sets * count, rows, -1)


def together(x: Array, width: int, count: int) -> Array:
    """The inverse of `apart`, for an array without an axis of rows."""
    sets = len(x) // count
    return x.reshape(sets, count, -1, width // count).swapaxes(1, 2).reshape(sets, -1)
