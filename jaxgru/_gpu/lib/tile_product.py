"""What a kernel asks of `threads.with_product`: one tile of `operand @ weights.T`, in shared memory."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxgru._devices import ARCHITECTURES

TILE_ROWS = 64  # `wgmma` takes so many rows.
MULTIPLYING_WARPGROUPS = 2
WORKING_WARPS = 4 * MULTIPLYING_WARPGROUPS
LAUNCHED_WARPS = WORKING_WARPS + 4  # One more warpgroup copies.
_PADDING = 8  # It makes the rows that a warp stores at once fall in different banks.
_RESERVED_BYTES = 3 * 1024  # Shared memory for the barriers, and for aligning the arrays.


class TileProduct(NamedTuple):
    """A block's tile. K is cut into equal *chunks*, at least two, and each is a multiple of 64 long.

    Attributes:
        operand: (rows, K) in float16.
        factors: (chunks, rows) in float32. Each chunk of a row of the operand is to be multiplied by its factor.
        weights: (columns, K) in float16.
        sums: Shared memory of `sums_shape`, for the tile.
        row_tile, column_tile: The tile's position among those of the whole product.
        cluster: The cluster's tiers, and the blocks in each. A tier's blocks have the same rows, and the blocks at one
            position in all the tiers have the same columns.
    """

    operand: jax.Ref
    factors: jax.Ref
    weights: jax.Ref
    sums: jax.Ref
    row_tile: Array
    column_tile: Array
    cluster: tuple[int, int]

    @staticmethod
    def sums_shape(columns: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((TILE_ROWS, columns + _PADDING), jnp.float32)

    @property
    def columns(self) -> int:
        return int(self.sums.shape[1]) - _PADDING

    @property
    def chunks(self) -> int:
        return int(self.factors.shape[0])

    @property
    def depth(self) -> int:
        """The length of a chunk."""
        return int(self.operand.shape[1]) // self.chunks

    @property
    def ring_steps(self) -> int:
        """How many chunks can be in shared memory or on their way."""
        sums = 4 * TILE_ROWS * (self.columns + _PADDING)
        factors = 4 * TILE_ROWS * self.chunks
        chunk = 2 * (TILE_ROWS + self.columns) * self.depth
        return (ARCHITECTURES["sm_90"].shared_memory - _RESERVED_BYTES - sums - factors) // chunk
