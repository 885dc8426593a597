"""The fused step: both matmuls, the reset and the gates in one launch, straight from the weights as they are stored.

A block takes 32 hidden units of a tile of rows. Its warps multiply in TF32, each over a share of the depth, and
leave their sums in shared memory for the pointwise work. The arrays are those of `layout`.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgru import _masking
from jaxgru._mosaic import pointwise, ptx, tuning
from jaxgru._mosaic.memory import Place, Shared, Table, divide, launch, load_all, store_all, tables
from jaxgru._problem import Inputs, Outputs, Pre, Record, Spec, Weights

UNITS, DEPTH, VECTOR = 32, 16, 4  # See `ptx.mma_tf32`.


class _Block:
    """The rows and units of one block, as one of its threads sees them."""

    def __init__(self, config: tuning.StepConfig, thread: ptx.Thread, rows: int, hidden: int) -> None:
        self.config, self.thread, self.rows, self.hidden = config, thread, rows, hidden
        rest, unit_tile = divide(thread.cluster, -(-hidden // UNITS))
        self.weight_set, row_tile = divide(rest, -(-rows // config.rows))
        self.first_row, self.first_unit = row_tile * config.rows, unit_tile * UNITS
        self.depth_warp, row_warp = divide(thread.warp, config.row_warps)
        self.warp_row = row_warp * (8 * config.tiles)
        self.g, self.t = thread.lane >> 2, thread.lane & 3

    def place(self, row: Array, column: Array, width: int) -> Place:
        """Columns of the block's `row` in a per-row table."""
        exists = (row < self.config.rows) & (self.first_row + row < self.rows)
        index = self.weight_set * self.rows + jnp.minimum(self.first_row + row, self.rows - 1)
        return Place(index, column, jnp.where(exists, width - column, 0))

    def multiply(
        self, sums: list[Any], weights: Table, depth: int, operand: Callable[[int, Array], Array]
    ) -> list[Any]:
        """Adds this warp's share of a matmul to `sums[gate][tile]`. `operand(tile, column)` loads the left side."""
        config, column = self.config, self.first_unit + VECTOR * self.g

        def chunk(i: Array, sums: list[Any]) -> list[Any]:
            k = (i * config.depth_warps + self.depth_warp) * DEPTH + VECTOR * self.t
            first = self.weight_set * depth + k
            w = [
                weights.load(Place(first + j, column, jnp.where(k + j < depth, self.hidden - column, 0)))
                for j in range(VECTOR)
            ]
            x = [ptx.round_to_tf32(operand(tile, k)) for tile in range(config.tiles)]
            new = []
            for gate, tiles in enumerate(sums):
                rounded = [ptx.round_to_tf32(depth_row[gate]) for depth_row in w]
                new.append([ptx.mma_tf32(pair, rounded, rows) for pair, rows in zip(tiles, x, strict=True)])
            return new

        return ptx.loop(-(-depth // (DEPTH * config.depth_warps)), chunk, sums)


def forward(spec: Spec, weights: Weights, inputs: Inputs, keep: bool) -> tuple[Outputs, Record | None]:
    """One step and, with `keep`, the record for the backward sweep."""
    # In a user's scan, XLA would fuse its slices into this launch and work out their offsets on the host at every
    # step, which takes longer than the step. The barriers on both sides prevent that.
    inputs = jax.lax.optimization_barrier(inputs)
    cell, (carry, xs, mask) = spec.cell, inputs
    sets, outer, _, inner, features = xs.shape
    rows, hidden, projected = outer * inner, weights.w_hh.shape[1], weights.w_ih is None
    config, count = tuning.step_config(hidden, sets, rows), cell.gates + cell.apart

    def products(block: _Block, w: Any, x: Table, h: Table, mask_refs: Any) -> tuple[Any, ...]:
        mine = [block.warp_row + 8 * tile + block.g for tile in range(config.tiles)]
        flags = [pointwise.load_mask(mask_refs, block.place(row, jnp.int32(0), 1)).reset for row in mine]
        zeros = [[ptx.zeros(VECTOR)] * 2] * config.tiles

        def state(tile: int, column: Array) -> Array:
            units = Place(block.weight_set, column, hidden - column)
            initial = None if w.initial[-1] is None else w.initial[-1].load(units)[0]
            value = h.load(block.place(mine[tile], column, hidden))
            return _masking.restart(value, [initial], flags[tile])[0]

        gi = [zeros] * cell.gates
        if not projected:
            gi = block.multiply(gi, w.w_ih, features, lambda i, k: x.load(block.place(mine[i], k, features))[0])
        gh = block.multiply(gi[: cell.summed] + [zeros] * cell.apart, w.w_hh, hidden, state)
        return (*gh[: cell.summed], *gi[cell.summed :], *gh[cell.summed :])

    def kernel(thread: ptx.Thread, refs: Any, _: None, output_refs: Any, scratch: Any) -> None:
        weight_refs, (carry_refs, x_ref, mask_refs) = refs
        w, first, ((results, states, apart), gates) = tables((weight_refs, carry_refs, output_refs), hidden, VECTOR)
        x = Table(x_ref, hidden if projected else features, VECTOR)
        block, sums = _Block(config, thread, rows, hidden), Shared.of(scratch)
        target = sums.moved(block.depth_warp, block.warp_row + 2 * block.t, VECTOR * block.g)
        for gate, tiles in enumerate(products(block, w, x, first[-1], mask_refs)):
            for tile, pair in enumerate(tiles):
                for i, value in enumerate(pair):
                    target.moved(0, 8 * tile + i, gate * UNITS).store(value)
        offset = VECTOR * (thread.lane & 7)
        column = block.first_unit + offset
        unit = pointwise.UnitWeights.load(spec, w, Place(block.weight_set, column, hidden - column))
        ptx.sync_block()

        def finish(i: Array, _: None) -> None:
            row = (i * config.warps + thread.warp) * 4 + (thread.lane >> 3)
            place, mine = block.place(row, column, hidden), sums.moved(0, row & (config.rows - 1), offset)
            reset, valid = pointwise.load_mask(mask_refs, place)
            state = _masking.restart(load_all(first, place), unit.initial, reset)
            merged = []
            for gate in range(count):
                head, *rest = (mine.moved(part, 0, gate * UNITS).load(VECTOR) for part in range(config.depth_warps))
                merged.append(sum(rest, head))
            for gate, tile in enumerate(x.load(place) if projected else ()):
                merged[gate] += tile
            store_all(states, place, _masking.blank(state, valid))
            store_all(
                results.carry, place, unit.advance(state, tuple(merged), valid, place, results.ys, Pre(gates, apart))
            )

        ptx.loop(-(-config.rows // (4 * config.warps)), finish, None)

    gates = jax.ShapeDtypeStruct((*xs.shape[:-1], cell.gates * hidden), xs.dtype) if keep else None
    _, written = launch(
        kernel,
        (weights, Inputs(carry, xs, pointwise.widen_mask(mask))),
        None,
        (pointwise.forward_results(spec, inputs, keep), gates),
        jax.ShapeDtypeStruct((config.depth_warps, config.rows, count * UNITS + 4), jnp.float32),
        clusters=sets * -(-rows // config.rows) * -(-hidden // UNITS),
        blocks=1,
        warps=config.warps,
        name=f"jaxgru_{cell.name.lower()}_step",
    )
    (results, states, apart), kept = jax.lax.optimization_barrier(written)
    return results, Record(states, Pre(kept, apart)) if keep else None
