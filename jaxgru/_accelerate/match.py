"""A scan's body as a `Cell`, with the place in the body from which each of the drivers' arrays comes."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxgru._accelerate import carries, dtypes, hoisting, matmuls, obstacles
from jaxgru._accelerate.body import Body, NotACell, Operation, Refusals, Value, operations_for, sharded_axes
from jaxgru._accelerate.gates import GateLayout, StageGates, find_gates
from jaxgru._accelerate.labels import Label, Labels, size_of
from jaxgru._accelerate.obstacles import Wording
from jaxgru._accelerate.path import KnownTile, PathGraph
from jaxgru._accelerate.tiles import Tiled
from jaxgru._accelerate.views import View
from jaxgru._cell import derive
from jaxgru._cell.cell import Cell, Extra, Extras
from jaxgru._cell.problem import Problem, promoted
from jaxgru._pointwise.primitives import NotPointwise
from jaxgru._pointwise.program import Graph, Node


class Match(NamedTuple):
    """How a scan runs on the drivers.

    Attributes:
        batch_rank: The number of batch axes, with which each state starts.
        rows: The batch labels that share their weights. The others are `gates.sets`.
        emitted: The values in the loop that the scan's outputs need. Their nodes are positions in the cell's outputs.
        dtype: That of the drivers' sequences.
        reached: The values that gradients reach, from the results for which this match gives derivatives.
    """

    body: Body
    cell: Cell
    gates: GateLayout
    batch_rank: int
    rows: Labels
    extras: Extras[KnownTile]
    emitted: dict[Value, Tiled]
    dtype: np.dtype
    reached: set[Value]

    @property
    def state_dtype(self) -> np.dtype:
        return dtypes.state_dtype(self.dtype)

    def problem(self, steps: int) -> Problem:
        """That of one set of weights."""
        return Problem(
            cell=self.cell,
            steps=steps,
            rows=size_of(self.rows),
            features=self.gates.features,
            dtype=self.dtype,
            state_dtype=self.state_dtype,
            precision=self.gates.precision,
        )

    def operations_outside(self) -> list[Operation]:
        """The work before the drivers and after them."""
        return operations_for([*(view.value for view in self.views()), *self.body.ys], self.emitted)

    def views(self) -> Iterator[View]:
        """All that the drivers' arrays are made of, besides the first carry."""
        gates = self.gates
        yield from (extra.view for extra in (*self.extras.per_step, *self.extras.constants))
        for gate in [gate for stage in gates.stages for gate in stage.gates] + gates.inputs_apart:
            yield from gate.biases
            if gate.weights:
                yield gate.weights
            if not gates.input_matmuls:
                yield from gate.inputs
        for of_one_gate in gates.input_matmuls:
            for matmul in of_one_gate:
                yield from (matmul.x, matmul.w)


def match_cell(body: Body, served: Sequence[Value] | None = None, unperturbed: Collection[Value] = ()) -> Match:
    """Raises `NotACell`, with every obstacle, unless the body is a cell.

    Args:
        served: The results whose derivatives the match must give. By default, all.
        unperturbed: Inputs that have no tangent, and so must not become gates of their own.
    """
    path = _checked_path(body)
    reached = body.reached_by_gradients(body.results if served is None else served)
    emitted = {value: path.tiles_of(value, value in reached) for value in _emitted_values(body, path, reached)}
    outputs = list(dict.fromkeys((node, tiled.width) for tiled in emitted.values() for node in tiled.flat()))
    new_states = [path.state(value, value in reached) for value in body.new_states]
    for dtype in dtypes.sequence_dtypes(body, path.graph, emitted):
        gates, results = find_gates(path, new_states + [node for node, _ in outputs], dtype, unperturbed)
        if promoted(dtype, [view.value.aval for gate in gates.input_gates for view in gate.inputs]) == dtype:
            break
    extras = _extras(path.graph, results + [stage.operand for stage in gates.stages])

    states = zip(body.old_states, results, strict=False)
    step = derive.ForwardStep(
        graph=path.graph,
        states=[derive.State(path.state(old), new, path.tiled[old].width) for old, new in states],
        outputs=[(node, width) for node, (_, width) in zip(results[len(new_states) :], outputs, strict=True)],
        stages=list(map(_stage, gates.stages)),
        inputs_apart=tuple(gate.node for gate in gates.inputs_apart),
        input_width=gates.input_gates[0].width,
        extras=Extras(
            per_step=tuple((node, Extra(x.width, is_flag=not x.has_units)) for node, x in extras.per_step),
            constants=tuple((node, Extra(x.width)) for node, x in extras.constants),
        ),
        differentiable={node for node, x in extras.per_step + extras.constants if x.view.value in reached},
    )
    try:
        cell = derive.cell(step, dtypes.state_dtype(dtype))
    except NotPointwise as obstacle:
        raise NotACell(Wording(f"a derivative with {obstacle}", obstacles.OFF_THE_PATH)) from None
    return Match(
        body=body,
        cell=cell,
        gates=gates,
        batch_rank=path.batch_rank,
        rows=_sharded_first([label for label in path.batch if label not in gates.sets], body.old_states),
        extras=Extras(*(tuple(tile for _, tile in group) for group in extras)),
        emitted={value: _as_positions(tiled, outputs) for value, tiled in emitted.items()},
        dtype=dtype,
        reached=reached,
    )


def _sharded_first(rows: Sequence[Label], states: Sequence[Value]) -> Labels:
    """The drivers merge the rows' axes into one. On a mesh with explicit axes, only the first may be sharded."""
    axes = {axis for state in states for axis in sharded_axes(state)}
    if sum(label.name in axes for label in rows) > 1:
        raise NotACell(Wording("a batch that is sharded along several of its axes", "Merge those axes before the scan"))
    return tuple(sorted(rows, key=lambda label: label.name not in axes))


def _checked_path(body: Body) -> PathGraph:
    """The carry's path, if neither it nor the rest of the step has an obstacle."""
    refusals = Refusals()
    path = None
    if (batch_rank := carries.batch_rank_of(body)) is not None:
        with refusals.gathering():
            path = _followed_path(body, batch_rank)
    else:
        carries.refuse(body, refusals)
    with refusals.gathering():
        hoisting.check_for_effects(body)
    with refusals.gathering():
        hoisting.check(operation for operation in hoisting.hoisted_operations(body) if operation not in body.effects)
    refusals.raise_if_any()
    assert path is not None
    return path


def _followed_path(body: Body, batch_rank: int) -> PathGraph:
    """An operand of shape (B, G, K) may be G tiles or one. If neither makes a cell, the nearer miss is reported."""
    options = [matmuls.wanted_widths(body, batch_rank, whole_rows) for whole_rows in (False, True)]
    refusals = []
    for wanted_widths in options[:1] if options[0] == options[1] else options:
        try:
            return PathGraph(body, batch_rank, wanted_widths, dtypes.state_dtype(dtypes.widest_dtype(body)))
        except NotACell as refusal:
            refusals.append(refusal)
    raise min(refusals, key=lambda refusal: len(refusal.obstacles))


def _emitted_values(body: Body, path: PathGraph, reached: set[Value]) -> list[Value]:
    """The values that the loop writes, from which the scan's outputs are computed after it.

    The drivers give an unused output a cotangent of zero. So the loop offers only values that have no gradient, or that
    the new states' gradients pass through anyway. Any other would multiply that zero by a slope that the user's scan
    never takes, and that may be infinite.
    """
    offered = {state for state in body.new_states if state.is_carried and state in reached}
    for operation in reversed(body.path()):
        if any(x.differentiable and x in offered for x in operation.results):
            offered.update(x for x in operation.operands + operation.results if x.is_carried)
    offered.update(body.old_states)
    offered.update(x for x in path.tiled if not x.differentiable)

    after_the_loop = [operation for operation in operations_for(body.ys, offered) if operation.is_carried]
    read = [*body.ys, *(x for operation in after_the_loop for x in operation.operands)]
    return [x for x in dict.fromkeys(read) if x in offered]


def _extras(graph: Graph, roots: Sequence[Node]) -> Extras[tuple[Node, KnownTile]]:
    """The known tiles that no gate has taken, each with its node."""
    known = [(node, key) for node in graph.ancestors(roots) if isinstance(key := graph[node].param, KnownTile)]
    return Extras(
        per_step=tuple((node, tile) for node, tile in known if tile.view.value.is_time_varying),
        constants=tuple((node, tile) for node, tile in known if tile.view.value.is_fixed),
    )


def _stage(stage: StageGates) -> derive.Stage:
    summed = tuple(gate.node for gate in stage.summed)
    apart = tuple(gate.node for gate in stage.apart)
    return derive.Stage(stage.operand, stage.operand_width, stage.gate_width, summed, apart, stage.groups)


def _as_positions(tiled: Tiled, outputs: list[tuple[Node, int]]) -> Tiled:
    return tiled.map(lambda node: outputs.index((node, tiled.width)))
