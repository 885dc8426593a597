"""A kernel that copies rows to scaled float16 (see `scaling`) in one pass, where XLA would read them twice."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxgru._gpu.lib import ptx, scaling, threads
from jaxgru._gpu.lib.memory import Place, Table, divide, launch, lookup

WARPS, VECTOR = 8, 4
WIDEST_FOR_A_WARP = 2048  # A row waits in registers for its scale. A wider one takes a whole block.


def narrow_rows(
    name: str, arrays: Sequence[Array], valid: Array | None = None, multipliers: Array | None = None
) -> tuple[list[Array], Array]:
    """The rows of some (sets, rows, width) arrays in float16, and the factor that restores each row in all of them.

    The widths are padded with zeros to multiples of 16.

    Args:
        valid: (sets, rows, 1), false for the rows that are zeros and need not be read.
        multipliers: (sets, width), by which the columns are multiplied first.
    """
    (sets, rows, _), widths = arrays[0].shape, [x.shape[-1] for x in arrays]
    lanes = 32 if sum(widths) <= WIDEST_FOR_A_WARP else 32 * WARPS

    def kernel(thread: threads.Thread, refs: Any, _: None, written: Any, board: jax.Ref) -> None:
        (sources, valid_ref, multiplier_ref), (targets, factors) = refs, written
        offset, lane = divide(32 * thread.warp + thread.lane, lanes)
        row = thread.cluster * (32 * WARPS // lanes) + offset
        inside, row = row < sets * rows, jnp.minimum(row, sets * rows - 1)
        read = None if valid is None else lookup(valid_ref, row) != 0

        def each_part(ref: jax.Ref, row: Array, columns: int, when: Array | None) -> list[tuple[Table, Place]]:
            width, starts = ref.shape[1], (lane * VECTOR + k for k in range(0, columns, lanes * VECTOR))
            return [(Table(ref, width, VECTOR), Place(row, k, width - k).only_if(when)) for k in starts]

        def load(ref: jax.Ref, row: Array) -> list[Array]:
            return [table.load(place)[0] for table, place in each_part(ref, row, ref.shape[1], read)]

        tiles = [tile for ref in sources for tile in load(ref, row)]
        if multipliers is not None:
            tiles = [tile * m for tile, m in zip(tiles, load(multiplier_ref, divide(row, rows)[0]), strict=True)]
        largest = ptx.warp_largest(tiles) if lanes == 32 else scaling.block_largest(tiles, thread, board)
        scale, inverse = scaling.factors(largest)
        parts = (part for ref, n in zip(targets, widths, strict=True) for part in each_part(ref, row, n, inside))
        for (table, place), tile in zip(parts, tiles, strict=True):
            table.store(place, [tile * scale])
        Table(factors, 1, 1).store(Place(row, lane, 1 - lane).only_if(inside), [inverse])

    targets = [ShapeDtypeStruct((sets, rows, 16 * -(-width // 16)), jnp.float16) for width in widths]
    given = list(arrays), None if valid is None else valid.astype(jnp.int32), multipliers
    results, board = (targets, ShapeDtypeStruct((sets, rows, 1), jnp.float32)), ShapeDtypeStruct((WARPS,), jnp.float32)
    grid = {"clusters": -(-sets * rows * lanes // (32 * WARPS)), "blocks": 1, "warps": WARPS}
    return launch(kernel, given, None, results, board, name=name, **grid)[1]
