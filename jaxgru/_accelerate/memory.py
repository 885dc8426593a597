"""How many steps a rewritten scan may take at once.

The user's scan holds one step's values at a time, and under a gradient also what each step saves. A rewritten scan
holds its values for all the steps that it takes at once. It must stay within three times the user's, plus 256 MiB.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.extend.core import JaxprEqn, Literal

from jaxgru import _compat
from jaxgru._accelerate import hoisting
from jaxgru._accelerate.gates import Plan
from jaxgru._accelerate.step import LAYOUTS, Kind, needed, within
from jaxgru._accelerate.views import size_of
from jaxgru._cells import translate

# Both leave room below 256 MiB for what the estimates miss, such as a library's workspace.
FOR_SEQUENCES = 128 * 2**20
WITH_WEIGHTS = 224 * 2**20

_FUSED = translate.POINTWISE | LAYOUTS  # XLA keeps their results only for other operations to read.


class Chunks(NamedTuple):
    """Time is cut into chunks of `steps`. If they are `recomputed`, a gradient saves only the carries between them."""

    steps: int
    recomputed: bool


def chunks_for(
    plan: Plan, scan: JaxprEqn, examples: int, args: Sequence[Array], perturbed: Sequence[int]
) -> Chunks | None:
    """How to cut time, or `None` if the drivers' copies of the weights alone would take too much.

    Args:
        examples: How many such scans `vmap` runs side by side.
        perturbed: The positions of the operands that are being differentiated, if any are.
    """
    steps, training = scan.params["length"], bool(perturbed)
    recomputed = training and plan.step.checkpointed
    if has_symbolic_sizes(scan) or jax.export.is_symbolic_dim(examples):
        return Chunks(steps, recomputed)
    hoisted = _hoisted_bytes(plan, training)
    drivers = _drivers_bytes(plan, training)
    weights = _weights_bytes(plan) * (3 if training else 1)  # Training also has their gradients and narrow copies.

    # Under a gradient, the hoisted work saves what it did in the loop. Its own gradients are as large again.
    per_step = drivers + hoisted * (2 if recomputed else 1)
    allowed = min(FOR_SEQUENCES, WITH_WEIGHTS - weights) // max(examples, 1)
    if training and steps * per_step > allowed:
        allowed += 2 * _saved_bytes(scan, args, perturbed)
    if allowed < 0:
        return None
    if steps * per_step <= allowed:
        return Chunks(steps, recomputed)

    sliced = _bytes(x.aval for x in plan.step.arguments if x.kind == Kind.TIMED) + _bytes(y.aval for y in plan.step.ys)
    per_step = drivers + (hoisted + sliced) * (2 if training else 1)
    longest = min(steps, max(2, allowed // per_step))  # Two steps take twice what the user's scan does.
    # A remainder is a second program to compile.
    even = next((length for length in range(longest, longest // 2, -1) if steps % length == 0), longest)
    return Chunks(even, recomputed=training)


def has_symbolic_sizes(scan: JaxprEqn) -> bool:
    avals = _compat.avals([*scan.invars, *scan.outvars])
    sizes = [scan.params["length"], *(size for aval in avals for size in getattr(aval, "shape", ()))]
    return any(map(jax.export.is_symbolic_dim, sizes))


def _bytes(avals: Iterable[Any]) -> int:
    return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in avals if hasattr(aval, "dtype"))


def _hoisted_bytes(plan: Plan, training: bool) -> int:
    """What the work before and after the loop holds for each step, if XLA frees nothing."""
    wanted = [*(view.value for view in plan.views()), *plan.step.ys]
    operations = [op for op in needed(wanted, plan.emitted) if op.kind != Kind.FIXED and op.name not in _FUSED]
    held = {x for op in operations for x in [*op.operands, *op.results] if x.kind != Kind.FIXED and x.source}
    inner = [eqn for op in operations for eqn in within(op.eqn) if eqn is not op.eqn]
    unfused = [eqn for eqn in inner if eqn.primitive.name not in _FUSED | _compat.CALLS]
    copied = [x for op in operations if training or not hoisting.runs_step_by_step(op) for x in hoisting.copied_by(op)]
    # An operation inside a `cond` or a custom derivative counts twice: for its results, and for its operands.
    inner_bytes = 2 * _bytes(aval for eqn in unfused for aval in _compat.avals(eqn.outvars))
    return _bytes(x.aval for x in [*held, *copied]) + inner_bytes


def _drivers_bytes(plan: Plan, training: bool) -> int:
    """What the drivers' operands, results and residuals take for each step."""
    cell, axes = plan.cell, plan.axes
    features = sum(p.features.size for p in plan.projections[0]) if plan.projections else 0
    tiles = cell.outputs + sum(axes.unit in view.labels for view in plan.extras.per_step)
    if training:  # Everything but the residuals has a gradient of its own size.
        columns = 2 * features + axes.unit.size * (2 * (cell.preactivations + tiles) + cell.residuals)
    else:
        columns = features + axes.unit.size * (cell.input_gates + tiles)
    return size_of([*axes.sets, *axes.rows]) * columns * plan.dtype.itemsize


def _weights_bytes(plan: Plan) -> int:
    """The drivers take the gates' weights side by side, which may be a copy."""
    views = [gate.weights for gate in plan.recurrent_gates if gate.weights]
    views += [p.w for projections in plan.projections or () for p in projections]
    return sum(size_of(view.labels) for view in views) * plan.dtype.itemsize


def _saved_bytes(scan: JaxprEqn, args: Sequence[Array], perturbed: Sequence[int]) -> int:
    """What the user's scan saves for its gradient, besides its own operands and results."""

    def linearize(*args: Array) -> Any:
        def function(varied: dict[int, Array]) -> list[Array]:
            return _compat.bind(scan, [varied.get(i, x) for i, x in enumerate(args)])

        return jax.vjp(function, {i: args[i] for i in perturbed})

    jaxpr = jax.make_jaxpr(linearize)(*args).jaxpr
    results, saved = jaxpr.outvars[: len(scan.outvars)], jaxpr.outvars[len(scan.outvars) :]
    held_anyway = {v for v in [*jaxpr.invars, *results] if not isinstance(v, Literal)}
    return _bytes(_compat.avals(list({v for v in saved if not isinstance(v, Literal)} - held_anyway)))
