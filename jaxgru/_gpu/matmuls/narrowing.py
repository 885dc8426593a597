"""A kernel that copies rows to scaled float16 (see `scaling`) in one pass, where XLA would read them twice."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxgru._gpu.lib import ptx, scaling, threads
from jaxgru._gpu.lib.memory import Place, Table, ceil_div, divide, launch, lookup, round_up

MAX_WIDTH = 16384  # One block holds a row.
WIDEST_FOR_A_WARP = 2048  # A row waits in registers for its scale. A wider one takes a whole block.
_WARPS = 8
_VECTOR = 4


def narrow_rows(
    name: str,
    x: Array,
    valid: Array | None = None,
    multipliers: Array | None = None,
    least: Array | None = None,
    rows_multiple: int = 1,
) -> tuple[Array, Array]:
    """A (sets, rows, width) array in float16, and the factor that restores each row.

    The width is padded with zeros to a multiple of 16.

    Args:
        valid: (sets, rows, 1), false for the rows that are zeros and need not be read.
        multipliers: (sets, width), by which the columns are multiplied first.
        least: The factors of another array's rows. None of the new factors is smaller, so they can serve for both.
        rows_multiple: Each set is padded with rows of zeros to a multiple of this.
    """
    sets, rows, width = x.shape
    padded_rows = round_up(rows, rows_multiple)
    lanes = 32 if width <= WIDEST_FOR_A_WARP else 32 * _WARPS  # So many threads share a row.
    rows_in_block = 32 * _WARPS // lanes

    def kernel(thread: threads.Thread, refs: Any, _: None, written: Any, board: jax.Ref) -> None:
        source, valid_ref, multiplier_ref, least_ref = refs
        target, factors = written
        row_in_block, lane = divide(32 * thread.warp + thread.lane, lanes)
        row = thread.cluster * rows_in_block + row_in_block
        exists = row < sets * padded_rows
        row = jnp.minimum(row, sets * padded_rows - 1)
        weight_set, row_in_set = divide(row, padded_rows)
        source_row = weight_set * rows + jnp.minimum(row_in_set, rows - 1)
        is_read = row_in_set < rows
        if valid is not None:
            is_read &= lookup(valid_ref, source_row) != 0

        def each_part(ref: jax.Ref, row: Array, when: Array) -> list[tuple[Table, Place]]:
            size = ref.shape[1]
            columns = (lane * _VECTOR + start for start in range(0, width, lanes * _VECTOR))
            return [(Table(ref, size, _VECTOR), Place(row, column, size - column).only_if(when)) for column in columns]

        def load(ref: jax.Ref, row: Array) -> list[Array]:
            return [table.load_tile(place) for table, place in each_part(ref, row, is_read)]

        parts = load(source, source_row)
        if multipliers is not None:
            parts = [part * m for part, m in zip(parts, load(multiplier_ref, weight_set), strict=True)]
        sizes = parts if least is None else [*parts, threads.zeros(_VECTOR) + lookup(least_ref, row) * 2.0**14]
        largest = ptx.warp_largest(sizes) if lanes == 32 else scaling.block_largest(sizes, thread, board)
        scale, inverse = scaling.factors(largest)
        for (table, place), part in zip(each_part(target, row, exists), parts, strict=True):
            table.store(place, [part * scale])
        Table(factors, 1, 1).store(Place(row, lane, 1 - lane).only_if(exists), [inverse])

    narrow = ShapeDtypeStruct((sets, padded_rows, round_up(width, 16)), jnp.float16)
    _, results = launch(
        kernel,
        (x, None if valid is None else valid.astype(jnp.int32), multipliers, least),
        None,
        (narrow, ShapeDtypeStruct((sets, padded_rows, 1), jnp.float32)),
        ShapeDtypeStruct((_WARPS,), jnp.float32),
        name=name,
        clusters=ceil_div(sets * padded_rows, rows_in_block),
        blocks=1,
        warps=_WARPS,
    )
    return results
