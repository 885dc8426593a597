"""The gates' tangents for a whole chunk. In reverse mode, these matmuls give the gradients of the weights and inputs.

The gates are taken in groups, such that the same matmuls feed all the gates of a group. The backward scan then writes
each gate's gradient once, and no matmul needs a slice of what it wrote. In a wide stage, each gate is a
group: see `stages`.
"""

import functools
import itertools
import operator
from typing import Any, NamedTuple

from jax import Array, lax

from jaxgru._cell import blocks
from jaxgru._cell.cell import Cell, Gates
from jaxgru._cell.problem import Arrays, Spec, Weights, join
from jaxgru._pointwise.program import like
from jaxgru._xla import scan_driver
from jaxgru._xla.cpu import matmul, stages


class Group(NamedTuple):
    """A group of gates, with its columns of `w_ih` and of the weights' tangents. `None` is absent, or zero.

    Attributes:
        width: That of all its gates together.
        input_start: Its first column among the gates that the input feeds, if the input feeds it.
        stage: The position of the stage that feeds it, if one does.
    """

    width: int
    input_start: int | None
    stage: int | None
    w_ih: Array | None
    dw_ih: Array | None
    dw_hh: Array | None
    dbias: Array | None


def groups_of(cell: Cell, weights: Weights, dweights: Weights) -> list[Group]:
    """Each stage's summed gates and those that stay apart, and then the gates that the input feeds alone."""

    def group(width: int, input_start: int | None, stage: int | None = None, stage_start: int = 0) -> Group:
        def columns(x: Array | None, start: int | None) -> Array | None:
            return None if x is None or start is None else _columns(x, start, width)

        dw_hh, db_hh = (None, None) if stage is None else (dweights.w_hh[stage], dweights.b_hh[stage])
        return Group(
            width=width,
            input_start=input_start,
            stage=stage,
            w_ih=columns(weights.w_ih, input_start),
            dw_ih=columns(dweights.w_ih, input_start),
            dw_hh=columns(dw_hh, stage_start),
            dbias=_sum(columns(dweights.b_ih, input_start), columns(db_hh, stage_start)),
        )

    groups = []
    start = 0
    for index, stage in enumerate(cell.stages):
        edges = range(stage.gates + 1) if stages.goes_by_gate(stage) else sorted({0, stage.summed, stage.gates})
        for first, stop in itertools.pairwise(edges):
            column = first * stage.gate_width
            input_start = start + column if first < stage.summed else None
            groups.append(group((stop - first) * stage.gate_width, input_start, index, column))
        start += stage.summed * stage.gate_width
    if rest := cell.input_gates * cell.input_width - start:
        groups.append(group(rest, start))
    return groups


def tangent(spec: Spec, group: Group, xs: Array, dxs: Array | None, operands: Arrays) -> Array | None:
    """The part of a group's tangent that does not pass through the operands."""
    times = functools.partial(matmul.times, precision=spec.problem.precision)
    terms = []
    if dxs is not None and group.input_start is not None:
        terms.append(_columns(dxs, group.input_start, group.width) if group.w_ih is None else times(dxs, group.w_ih))
    if group.dw_ih is not None:
        terms.append(times(xs, group.dw_ih))
    if group.stage is not None and group.dw_hh is not None:
        stage = spec.cell.stages[group.stage]
        stage_times = times if stage.groups == 1 else functools.partial(blocks.times, spec, stage)
        terms.append(stage_times(operands[group.stage], group.dw_hh))
    total = _sum(*terms, None if group.dbias is None else group.dbias[None, None])
    return None if total is None else like(total, scan_driver.zeros(xs, group.width))


def as_gates(cell: Cell, groups: list[Group], tangents: list[Array | None], state: Array) -> Gates[Any]:
    """One step's tangents of the groups, in the form of `Residuals.gates`."""
    of_inputs = []
    apart: list[list[Array]] = [[] for _ in cell.stages]
    for group, given in zip(groups, tangents, strict=True):
        tiles = scan_driver.zeros(state, group.width) if given is None else given
        if group.input_start is None:
            assert group.stage is not None
            apart[group.stage].append(tiles)
        else:
            of_inputs.append(tiles)
    return Gates(join(of_inputs), tuple(join(tiles) if tiles else None for tiles in apart))


def _columns(x: Array, start: int, width: int) -> Array:
    """Older jax would make a gather of an index, on which `checkify` fails inside a `jax.checkpoint`."""
    return lax.slice_in_dim(x, start, start + width, axis=-1)


def _sum(*terms: Array | None) -> Array | None:
    given = [term for term in terms if term is not None]
    return functools.reduce(operator.add, given) if given else None
