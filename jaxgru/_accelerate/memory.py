"""How many steps a rewritten scan may take at once.

The user's scan holds one step's values at a time, and under a gradient also what each step saves. A rewritten scan
holds its values for all the steps that it takes at once. It must stay within three times the user's, plus 256 MiB.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import jax
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn

from jaxgru import _compat
from jaxgru._accelerate import hoisting
from jaxgru._accelerate.body import Body, Operation, operations_for
from jaxgru._accelerate.labels import size_of
from jaxgru._accelerate.match import Match
from jaxgru._accelerate.moved.plan import Plan, bytes_of
from jaxgru._accelerate.verdict import SplitScan
from jaxgru._pointwise import jaxprs
from jaxgru._pointwise.moves import MOVES
from jaxgru._pointwise.primitives import IDENTITIES, POINTWISE

# Both limits leave room below 256 MiB for what the estimates miss, such as a library's workspace.
FOR_SEQUENCES = 192 * 2**20
WITH_WEIGHTS = 224 * 2**20

_FUSED = POINTWISE | MOVES  # XLA keeps the results of these primitives only for other operations to read.
_LINEAR = MOVES | IDENTITIES | {"add", "convert_element_type", "neg", "sub"}  # These save nothing for a gradient.


class Chunks(NamedTuple):
    """Time is cut into chunks of `steps`. If they are `recomputed`, a gradient saves only the carries between them."""

    steps: int
    recomputed: bool


class Derivative(NamedTuple):
    """A run under differentiation.

    Attributes:
        perturbed: The positions of the scan's operands that have tangents.
        sharing: How many runs of this scan share the memory, this one included.
        is_forward: Whether it is known to be in forward mode.
    """

    perturbed: Sequence[int]
    sharing: int
    is_forward: bool = False


class Footprint(NamedTuple):
    """What a rewritten scan holds.

    Attributes:
        weights: The bytes of the drivers' copies of the weights.
        per_step: The bytes for each step, from whether it is training, and whether the hoisted work's residuals count.
    """

    body: Body
    weights: int
    per_step: Callable[[bool, bool], int]


def footprint_of_cell(match: Match) -> Footprint:
    return Footprint(match.body, _weights_bytes(match), functools.partial(bytes_per_step, match))


def footprint_of_plan(plan: Plan, training: bool) -> Footprint:
    def per_step(training: bool, with_residuals: bool) -> int:
        total = _hoisted_bytes(plan.operations_before() + plan.operations_after(), with_residuals)
        total += bytes_of([x for x in plan.sequences if x.source] + plan.written) * (2 if training else 1)
        if training:  # The weights' gradients take each matmul's operands and its products' gradients, or their copies.
            total += 2 * bytes_of({x for matmul in plan.matmuls for x in (matmul.operand, matmul.product)})
        if with_residuals:
            total += _hoisted_bytes(plan.operations, with_residuals) + bytes_of(plan.body.old_states)
        return total

    return Footprint(plan.body, 0 if training else _copied_weights_bytes(plan), per_step)


def _copied_weights_bytes(plan: Plan) -> int:
    """The fixed values that are computed outside the loop. Under a gradient, the user's scan has them there too."""
    outside = plan.operations_before() + plan.operations_after()
    read = [*plan.fixed, *(x for operation in outside if operation.name not in _FUSED for x in operation.operands)]
    return bytes_of({x for x in read if x.is_fixed and x.source})


def bytes_around_the_loop(plan: Plan) -> int:
    """What a kept loop reads and writes at each step of training, besides the scan's own inputs and outputs."""
    passed = {*plan.sequences, *plan.written, *(matmul.product for matmul in plan.matmuls)}
    return bytes_of(passed.difference(plan.body.ys, (x for x in plan.body.arguments if not x.is_carried)))


def bytes_in_the_loop(plan: Plan) -> int:
    """What one step of a kept loop holds, if XLA frees nothing."""
    held = {*plan.body.old_states, *plan.sequences, *plan.written}
    held.update(x for op in plan.operations if op.name not in _FUSED for x in op.operands if not x.is_fixed)
    held.update(x for op in plan.operations if op.name not in _FUSED for x in op.results)
    return bytes_of(held) + sum(_bytes_inside(operation.eqn, _FUSED) for operation in plan.operations)


def footprint_of_parts(split: SplitScan, plans: Sequence[Plan], training: bool) -> Footprint:
    """`plans` has those of the parts whose loops have work moved out."""
    matches = [part.means for part in split.parts if isinstance(part.means, Match)]
    others = [part.part.body for part in split.parts if not isinstance(part.means, Match)]
    between_parts = _bytes(
        x.aval for x in {x for part in split.parts for x in part.part.sequences if not x.is_time_varying or x.source}
    )

    def per_step(training: bool, with_residuals: bool) -> int:
        of_each = [bytes_per_step(match, training, with_residuals) for match in matches]
        of_each += [_all_values_bytes(body, training, with_residuals) for body in others]
        # Without a gradient, a part's own arrays are free for the next part.
        return between_parts + (sum(of_each) if training else max(of_each))

    weights = sum(map(_weights_bytes, matches)) + sum(footprint_of_plan(plan, training).weights for plan in plans)
    return Footprint(split.unpacked.original, weights, per_step)


def with_pairs(footprint: Footprint, paired: Sequence[Match]) -> Footprint:
    """These parts share launches, so they hold their arrays at the same time, and stacked copies of some."""

    def per_step(training: bool, with_residuals: bool) -> int:
        of_paired = sum(bytes_per_step(match, training, with_residuals) for match in paired)
        # In training, the footprint counts every part's own arrays already.
        return footprint.per_step(training, with_residuals) + of_paired * (1 if training else 2)

    return Footprint(footprint.body, footprint.weights + sum(map(_weights_bytes, paired)), per_step)


def chunks_for(
    footprint: Footprint, scan: JaxprEqn, examples: int, args: Sequence[Array], derivative: Derivative | None
) -> Chunks | None:
    """How to cut time, or `None` if the drivers' copies of the weights alone would take too much.

    Args:
        examples: How many such scans `vmap` runs side by side.
    """
    steps = scan.params["length"]
    training = derivative is not None
    sharing = derivative.sharing if derivative else 1
    recomputed = training and footprint.body.checkpointed
    if has_symbolic_sizes(scan) or jax.export.is_symbolic_dim(examples):
        return Chunks(steps, recomputed)
    weights = footprint.weights * (3 if training else 1)  # Training also has their gradients and 16-bit copies.
    allowed = min(FOR_SEQUENCES, WITH_WEIGHTS - weights) // (max(examples, 1) * sharing)

    # Unless it is recomputed, the hoisted work saves no more than it did in the loop, so its residuals do not count.
    for_all_steps = steps * footprint.per_step(training, recomputed)
    if derivative and for_all_steps > allowed:
        allowed += 2 * _saved_bytes(scan, args, derivative.perturbed) // sharing
    if allowed < 0:
        return None
    if for_all_steps <= allowed:
        return Chunks(steps, recomputed)

    per_step = footprint.per_step(training, training) + _sliced_bytes(footprint.body, training)
    longest = min(steps, max(2, allowed // per_step))  # Two steps take twice what the user's scan does.
    # A length that divides the steps is better, because a remainder is a second program to compile.
    divisors = (length for length in range(longest, longest // 2, -1) if steps % length == 0)
    return Chunks(next(divisors, longest), recomputed=training)


def has_symbolic_sizes(scan: JaxprEqn) -> bool:
    lengths = [eqn.params["length"] for eqn in jaxprs.within(scan) if eqn.primitive.name == "scan"]
    sizes = [size for aval in _compat.avals([*scan.invars, *scan.outvars]) for size in getattr(aval, "shape", ())]
    return any(map(jax.export.is_symbolic_dim, lengths + sizes))


def bytes_per_step(match: Match, training: bool = False, with_residuals: bool = False) -> int:
    """What a rewritten scan holds for each step. `with_residuals` counts what the hoisted work saves, too."""
    return _drivers_bytes(match, training) + _hoisted_bytes(match.operations_outside(), with_residuals)


def _all_values_bytes(body: Body, training: bool, with_residuals: bool) -> int:
    """What a part that is no cell of floats holds for each step, at most. As tiles, words take twice their size."""
    states_and_outputs = 2 * _bytes(x.aval for x in body.carry + body.ys) * (2 if training else 1)
    return states_and_outputs + _hoisted_bytes(operations_for(body.results), with_residuals)


def _bytes(avals: Iterable[ShapedArray]) -> int:
    return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in avals if hasattr(aval, "dtype"))


def _sliced_bytes(body: Body, training: bool) -> int:
    """What a chunk's own parts of the scan's inputs and outputs take for each step, with their gradients."""
    xs = [x for x in body.arguments if x.is_time_varying]
    return _bytes(x.aval for x in xs + body.ys) * (2 if training else 1)


def _hoisted_bytes(hoisted: Sequence[Operation], with_residuals: bool) -> int:
    """What the work before and after the loop holds for each step, if XLA frees nothing."""
    free = _LINEAR if with_residuals else _FUSED
    operations = [op for op in hoisted if not op.is_fixed and op.name not in free]
    held = {x for op in operations for x in op.operands + op.results if not x.is_fixed and x.source}
    copying = [op for op in operations if with_residuals or not hoisting.runs_step_by_step(op)]
    copied = [x for op in copying for x in hoisting.copied_by(op)]
    total = _bytes(x.aval for x in [*held, *copied]) + sum(_bytes_inside(op.eqn, free) for op in operations)
    return 2 * total if with_residuals else total  # The gradients of those values are as large again.


def _bytes_inside(eqn: JaxprEqn, free: frozenset[str]) -> int:
    """What the functions that an equation calls hold. An operation counts twice: for its results and its operands."""
    inner = list(_compat.equations_in(eqn))
    holding = [each for each in inner if each.primitive.name not in free | _compat.CALLS]
    per_call = 2 * _bytes(aval for each in holding for aval in _compat.avals(each.outvars))
    per_call += sum(_bytes_inside(each, free) for each in inner)
    return per_call * eqn.params["length"] if eqn.primitive.name == "scan" else per_call


def _drivers_bytes(match: Match, training: bool) -> int:
    """What the drivers' operands, results and residuals take for each step."""
    cell = match.cell
    per_step = match.extras.per_step
    columns = (match.gates.features or 0) + sum(cell.outputs) + sum(x.width for x in per_step if x.has_units)
    if training:
        columns = 2 * (columns + cell.gate_columns)  # Each of those has a gradient of its own size.
        columns += sum(cell.saved) + sum(stage.operand_width for stage in cell.stages)
        # The gradient of a flag is a whole tile.
        columns += sum(x.width for x in per_step if not x.has_units and x.view.value in match.reached)
    else:
        columns += cell.input_gates * cell.input_width
    return size_of(match.gates.sets + match.rows) * columns * match.dtype.itemsize


def _weights_bytes(match: Match) -> int:
    """The drivers take each stage's weights side by side and once for each set, which may be a copy."""
    return size_of(match.gates.sets) * match.cell.weight_count(match.gates.features) * match.dtype.itemsize


def _saved_bytes(scan: JaxprEqn, args: Sequence[Array], perturbed: Sequence[int]) -> int:
    """What the user's scan saves for its gradient, besides its own operands and results."""

    def results_and_residuals(*args: Array) -> object:
        function = jaxprs.of_only(functools.partial(_compat.bind, scan), args, perturbed)
        return jax.vjp(function, *(args[i] for i in perturbed))

    jaxpr = jax.make_jaxpr(results_and_residuals)(*args).jaxpr
    results = jaxpr.outvars[: len(scan.outvars)]
    residuals = jaxpr.outvars[len(scan.outvars) :]
    saved = jaxprs.variables_among(residuals) - jaxprs.variables_among([*jaxpr.invars, *results])
    return _bytes(_compat.avals(list(saved)))
