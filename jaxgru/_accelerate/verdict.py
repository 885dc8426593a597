"""Whether a scan is a cell, or splits into parts among which are cells.

The verdict is the same on every platform, and for any number of steps.
"""

from collections.abc import Callable
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jaxgru import _compat
from jaxgru._accelerate import hoisting, lines, passengers
from jaxgru._accelerate.body import Body, NotACell, operations_for
from jaxgru._accelerate.flatten import Unrolls, flatten
from jaxgru._accelerate.hoisting import MATMULS
from jaxgru._accelerate.match import Match, match_cell
from jaxgru._accelerate.moved.plan import Plan, plan_for, restated_if_faster
from jaxgru._accelerate.passengers import Delay, WordCell
from jaxgru._accelerate.split import Part, split
from jaxgru._accelerate.unpack import Unpacked, unpack
from jaxgru._pointwise import jaxprs
from jaxgru._pointwise.primitives import is_float


class JudgedPart(NamedTuple):
    """A part, and the `means` by which it runs. Without any, it has an `obstacle` and stays a scan.

    Attributes:
        is_a_layer: Whether it would be a cell as a scan of its own. A counter or a running sum would not.
        plan: How work can be moved out of its scan, if it stays one and multiplies its carry by fixed weights.
    """

    part: Part
    means: Match | WordCell | Delay | None
    obstacle: str = ""
    has_recurrent_matmul: bool = False
    is_a_layer: bool = False
    plan: Plan | None = None


class SplitScan(NamedTuple):
    unpacked: Unpacked
    parts: list[JudgedPart]

    @property
    def has_a_stage(self) -> bool:
        return any(part.is_a_layer and part.has_recurrent_matmul for part in self.parts)


class Verdict(NamedTuple):
    """A scan is a cell with its `match`, or it has a `split`, or else it has an `obstacle`.

    Attributes:
        has_recurrent_matmul: Such a scan is surely meant as a recurrent network, so the user hears if it is no cell.
        is_empty: Its carry has no rows or no units. It passes for a cell, as there is nothing to compute.
        plan: How work can be moved out of its loop, if it has an obstacle and multiplies its carry by fixed weights.
    """

    match: Match | None = None
    split: SplitScan | None = None
    obstacle: str = ""
    has_recurrent_matmul: bool = False
    is_empty: bool = False
    plan: Plan | None = None

    @property
    def can_be_rewritten(self) -> bool:
        return self.match is not None or self.split is not None

    @property
    def is_a_cell(self) -> bool:
        return self.can_be_rewritten or self.is_empty


def judge(scan: JaxprEqn, holds_a_layer: Callable[[JaxprEqn], bool], unrolls: Unrolls) -> Verdict:
    """The verdict on a scan.

    Args:
        holds_a_layer: Says whether an equation in the scan has a recurrent network's loop over time in it.
        unrolls: Says whether a scan in it may be a loop over layers.
    """
    body = flatten(scan)
    verdict = _as_cells(scan, body, holds_a_layer, unrolls)
    if verdict.is_a_cell:
        return verdict
    if not verdict.has_recurrent_matmul:
        is_empty = any(x.is_empty for x in body.carry)
        return Verdict(obstacle="its carry is empty", is_empty=True) if is_empty else verdict
    if any(map(holds_a_layer, _compat.equations_in(scan))):  # That layer is rewritten where it stands.
        return verdict
    return verdict._replace(plan=plan_for(flatten(scan, restates=restated_if_faster)))


def _as_cells(scan: JaxprEqn, body: Body, holds_a_layer: Callable[[JaxprEqn], bool], unrolls: Unrolls) -> Verdict:
    has_a_loop_over_layers = any(op.name == "scan" and unrolls(op.eqn) for op in body.path())
    split_scan = _split(
        flatten(scan, unrolls) if has_a_loop_over_layers else body, holds_a_layer, has_a_loop_over_layers
    )
    if split_scan is None:
        return _whole(body, holds_a_layer)
    parts = split_scan.parts
    misses = [part.obstacle for part in parts if part.has_recurrent_matmul and part.means is None]
    is_all_rewritten = all(part.means is not None for part in parts)
    if split_scan.has_a_stage or (is_all_rewritten and any(part.is_a_layer for part in parts)):
        return Verdict(split=split_scan, has_recurrent_matmul=any(part.has_recurrent_matmul for part in parts))
    verdict = _whole(body, holds_a_layer)
    # The parts know better what is amiss, unless the cuts left pieces that the user would not recognise.
    if misses and verdict.match is None and not has_a_loop_over_layers and not _is_cut_across_rows(split_scan, body):
        return Verdict(obstacle=".\nAlso, ".join(dict.fromkeys(misses)), has_recurrent_matmul=True)
    return verdict


def _is_cut_across_rows(split_scan: SplitScan, body: Body) -> bool:
    """Whether the carry was cut into pieces whose batch axes differ, as for `h.at[0]` or `jnp.roll(h, 1, -1)`."""

    def batches(each: Body) -> set[tuple[int, ...]]:
        return {state.aval.shape[:-1] for state in each.old_states}

    return len(batches(split_scan.unpacked.body)) > len(batches(body))


def _whole(body: Body, holds_a_layer: Callable[[JaxprEqn], bool]) -> Verdict:
    # A loop over chunks or updates has matmuls on its path, but the recurrence is that of the layer in it.
    if _has_a_matmul(body) and not any(holds_a_layer(operation.eqn) for operation in body.path()):
        try:
            return Verdict(match_cell(body), has_recurrent_matmul=True)
        except NotACell as obstacle:
            return Verdict(obstacle=f"its step has {obstacle}", has_recurrent_matmul=True)
    try:
        _check_for_a_layer(body)
        match = match_cell(body)
        _check_for_inputs(match)
        return Verdict(match)
    except NotACell as obstacle:
        return Verdict(obstacle=f"it has no recurrent matmul of its own, and its step has {obstacle}")


def _has_a_matmul(body: Body) -> bool:
    return any(jaxprs.holds(operation.eqn, MATMULS) for operation in body.path())


def _split(body: Body, holds_a_layer: Callable[[JaxprEqn], bool], was_unrolled: bool) -> SplitScan | None:
    """The body's parts, unless it is all of one piece or must stay so."""
    are_arrays = all(hasattr(x.aval, "dtype") for x in body.arguments)
    if not body.old_states or body.effects or not are_arrays:
        return None
    if any(holds_a_layer(operation.eqn) for operation in operations_for(body.results)):
        return None
    try:  # Each part repeats the fixed work that it needs, which must mean the same as doing it once in each step.
        hoisting.check(operation for operation in operations_for(body.results) if operation.is_fixed)
    except NotACell:
        return None
    unpacked = unpack(body)
    if len(unpacked.body.old_states) <= 1 and not (was_unrolled or unpacked.cuts):
        return None
    parts = split(unpacked.body) if unpacked.body.old_states else []
    if not parts or (len(parts) == 1 and not unpacked.cuts and not was_unrolled):
        return None
    return SplitScan(unpacked, list(map(_judged, parts)))


def _judged(part: Part) -> JudgedPart:
    body = part.body
    has_a_matmul = _has_a_matmul(body)
    try:
        if not any(state.is_carried for state in body.new_states):
            hoisting.check(operations_for(body.results))
            return JudgedPart(part, Delay())
        if not any(is_float(state.aval.dtype) for state in body.old_states):
            hoisting.check(operations_for(body.results))
            return JudgedPart(part, passengers.word_cell(body))
        match = match_cell(body)
    except NotACell as obstacle:
        return JudgedPart(part, None, f"its step has {obstacle}", has_a_matmul, plan=plan_for(body))
    return JudgedPart(part, match, has_recurrent_matmul=has_a_matmul, is_a_layer=has_a_matmul or _is_a_layer(match))


def _is_a_layer(match: Match) -> bool:
    try:
        _check_for_a_layer(match.body)
        _check_for_inputs(match)
    except NotACell:
        return False
    return True


def _check_for_a_layer(body: Body) -> None:
    """Most scans without a recurrent matmul are no recurrent networks. A cell among them has several units."""
    shapes = {getattr(state.aval, "shape", ()) for state in body.old_states}
    if not shapes:
        raise NotACell("no carry that changes")
    if len(shapes) > 1:
        raise NotACell("states of different shapes")
    if shapes.pop()[-1:] in [(), (1,)]:
        raise NotACell("a state of only one unit")
    inside = (eqn for operation in operations_for(body.results) for eqn in jaxprs.within(operation.eqn))
    if any(eqn.primitive.name in ("scan", "while") or lines.is_our_primitive(eqn.primitive) for eqn in inside):
        raise NotACell("a loop in it")


def _check_for_inputs(match: Match) -> None:
    if not any(gate.inputs for gate in match.gates.input_gates):
        raise NotACell("no input with a value for each step and unit")
