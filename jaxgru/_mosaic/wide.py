"""The sweeps for weights that cannot stay on the chip: each step is XLA's matmul, then one kernel for the rest.

A block takes one row. It updates the sequences in place, and leaves the next matmul's operand in scaled float16
(see `scaling`). The arrays are those of `sequence`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgru import _masking
from jaxgru._cells import Tiles
from jaxgru._mosaic import pointwise, ptx, scaling
from jaxgru._mosaic.layout import Layout
from jaxgru._mosaic.memory import Place, Shared, Table, divide, launch, load_all, store_all, tables
from jaxgru._problem import Gradients, Inputs, Mask, Outputs, Pre, Record, Spec, Weights, join

VECTOR, UNROLL = 4, 8


class _Step(NamedTuple):
    """What a kernel's body is given: its thread's places, the step's mask, and the matmul's result."""

    units: Place  # in the weights
    row: Place  # in a carry
    now: Place  # in a sequence
    mask: Mask
    product: Tiles


def _sweep(
    spec: Spec,
    w_hh: Array,
    layout: Layout,
    body: Callable[..., Tiles],
    first: Array | None,
    given: Any,
    loop: Any,
    mask: Mask,
) -> tuple[Array, Any]:
    """Repeats the matmul and `body(step, given, loop) -> next operand`, which updates the tables in `loop`.

    Forward, the operand is the state, and `first` the one to start from. Backward, `first` is `None`, the operand
    is the gates' gradients, and it starts as zero. Returns the product of the last operand, and `loop`.
    """
    hidden, backward, rows = w_hh.shape[1], first is None, (layout.sets, layout.rows)
    width, warps = 16 * -(-hidden // 16), 4 * -(-hidden // (128 * VECTOR))
    w, w_largest = scaling.narrow_weights(w_hh, width, backward)
    w = w.reshape(layout.sets, width, -1)

    def multiply(operand: Array) -> Array:
        equation = "srk,snk->srn" if backward else "srk,skn->srn"
        return jnp.einsum(equation, operand, w, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)

    def kernel(thread: ptx.Thread, refs: Any, updated: Any, operand_ref: Any, scratch: Any) -> None:
        (product_ref, w_largest_ref, given_refs, mask_refs), (counter_ref, largest_ref, loop_refs) = refs, updated
        column = (thread.warp * 32 + thread.lane) * VECTOR
        row, padded = Place(thread.cluster, column, hidden - column), Place(thread.cluster, column, width - column)
        units, scalar = row._replace(row=divide(row.row, layout.rows)[0]), Place(row.row, jnp.int32(0), jnp.int32(1))
        step, largest = (ptx.load_global(Table(ref, 1, 1).span(scalar), 1) for ref in (counter_ref, largest_ref))
        now, inverse = row._replace(row=layout.start(row.row) + step * layout.stride), scaling.factors(largest)[1]
        pairs = zip(
            Table(product_ref, width, VECTOR).load(padded),
            Table(w_largest_ref, hidden, VECTOR).load(units),
            strict=True,
        )
        product = tuple(tile * inverse * scaling.factors(magnitude)[1] for tile, magnitude in pairs)
        views = tables((given_refs, loop_refs), hidden, VECTOR)
        operand = body(_Step(units, row, now, pointwise.load_mask(tables(mask_refs, 1, 1), now), product), *views)

        board = Shared.of(scratch)
        board.moved(thread.warp).store(ptx.warp_largest(operand), thread.lane == 0)
        ptx.sync_block()
        largest = ptx.warp_largest([board.moved(jnp.minimum(thread.lane, warps - 1)).load(1)])
        Table(operand_ref, width, VECTOR).store(padded, [tile * scaling.factors(largest)[0] for tile in operand])
        scalar = scalar._replace(extent=1 - column)
        store_all(tables((counter_ref, largest_ref), 1, 1), scalar, [step + 1, largest])

    @jax.jit  # One trace and one kernel for all the unrolled steps.
    def turn(state: tuple[Array, Any]) -> tuple[Array, Any]:
        operand, updated = state
        inputs, result = (
            (multiply(operand), w_largest, given, flags),
            jax.ShapeDtypeStruct(operand.shape, operand.dtype),
        )
        name = f"jaxgru_{spec.cell.name.lower()}_wide_{'backward' if backward else 'forward'}"
        grid = {"clusters": layout.sets * layout.rows, "blocks": 1, "warps": warps}
        board = jax.ShapeDtypeStruct((warps,), jnp.float32)
        updated, operand = launch(kernel, inputs, updated, result, board, name=name, **grid)
        return operand, updated

    operand, largest = jnp.zeros((*rows, w.shape[2]), jnp.float16), jnp.zeros((*rows, 1), jnp.float32)
    if first is not None:
        first = lax.optimization_barrier(first)  # XLA would take seconds to work out the scales of a zero carry.
        operand, largest = scaling.narrow(
            jnp.pad(first.reshape(*rows, hidden), [(0, 0), (0, 0), (0, width - hidden)]), 2
        )
    flags, state = pointwise.widen_mask(mask), (operand, (jnp.zeros((*rows, 1), jnp.int32), largest, loop))
    operand, (_, largest, loop) = lax.fori_loop(0, layout.steps, lambda _, state: turn(state), state, unroll=UNROLL)
    product = multiply(operand).reshape(*rows, -1, width)[..., :hidden].reshape(*rows, -1)
    return product * scaling.factors(largest)[1] * scaling.factors(w_largest)[1][:, None], loop


def forward(spec: Spec, weights: Weights, inputs: Inputs, keep: bool) -> tuple[Outputs, Record | None]:
    """The forward sweep and, with `keep`, the record. A reset row's matmul is replaced by the initial state's."""
    cell, (carry, xs, mask), h0 = spec.cell, inputs, weights.initial[-1]

    def body(step: _Step, given: Any, loop: Any) -> Tiles:
        (small, fresh, gi), (state_tables, ys, states, kept) = given, loop
        unit, (reset, valid) = pointwise.UnitWeights.load(spec, small, step.units), step.mask
        gh = _masking.restart(step.product, (None,) * cell.gates if fresh is None else fresh.load(step.units), reset)
        products = cell.merge((kept.gates if keep else gi).load(step.now), gh)
        state = _masking.restart(load_all(state_tables, step.row), unit.initial, reset)
        store_all(states, step.now, _masking.blank(state, valid))
        state = unit.advance(state, products, valid, step.now, ys, kept)
        store_all(state_tables, step.row, state)
        return state[-1:]

    gi = jax.vmap(spec.project)(xs, weights.w_ih)
    fresh = None if h0 is None else jax.vmap(lambda h, w: spec.dot(h, w, jnp.float32))(h0, weights.w_hh)
    results, *rest = pointwise.forward_results(spec, inputs, keep)
    ys, states, apart = jax.tree.map(lambda s: lax.empty(s.shape, s.dtype), (results.ys, *rest))
    given = pointwise.without_matrices(weights), fresh, None if keep else gi
    loop = carry, ys, states, Pre(gi, apart) if keep else None
    layout = Layout.of(xs, spec.reverse)
    _, (carry, ys, states, kept) = _sweep(spec, weights.w_hh, layout, body, carry[-1], given, loop, mask)
    return Outputs(carry, ys), Record(states, kept) if keep else None


def backward(spec: Spec, w_hh: Array, rows: tuple[Record, Mask, Outputs]) -> Gradients:
    """The backward sweep. Each kernel first finishes the step before it, whose matmul has just run."""
    cell, (kept, (reset, valid), (dcarry, dys)) = spec.cell, rows
    layout = Layout.of(dys, not spec.reverse)

    def body(step: _Step, given: Any, loop: Any) -> Tiles:
        (directs, dinitials), pre = loop
        restarted = step.row._replace(
            extent=jnp.where(False if step.mask.reset is None else step.mask.reset, step.row.extent, 0)
        )
        direct, dinitial = load_all(directs, step.row), load_all(dinitials, restarted)
        dstate, dinitial = _masking.unrestart(direct, step.product[0], dinitial, step.mask.reset)
        direct, dpre = pointwise.retreat(spec, load_all((given, pre), step.now), dstate, step.mask.valid)
        store_all(pre, step.now, dpre)
        store_all(directs, step.row, direct)
        store_all(dinitials, restarted, dinitial)
        return cell.recurrent(dpre)

    earlier, last = None, None
    if reset is not None:
        first_step, shift = (-1, -1) if layout.descending else (0, 1)
        rolled = jnp.roll(reset, shift, axis=2)
        earlier, last = rolled.at[:, :, first_step].set(False), rolled[:, :, first_step]
    loop = (dcarry, tuple(map(jnp.zeros_like, dcarry))), kept.pre
    dh, ((direct, dinitial), dpre) = _sweep(
        spec, w_hh, layout, body, None, (dys, kept.states), loop, Mask(earlier, valid)
    )
    dbias = join(tuple(part.sum(2, dtype=jnp.float32) for part in dpre if part is not None))
    return Gradients(*_masking.unrestart(direct, dh.reshape(direct[0].shape), dinitial, last), dbias, dpre)
