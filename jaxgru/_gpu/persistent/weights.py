"""How a stage's weights fall to the blocks and the warps, and their order in memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgru._cell.cell import Matmul

FRAGMENT = 16 * 16  # The weights of one `mma` instruction, which take four registers in each thread of a warp.


class Split(NamedTuple):
    """How a block's share of a stage falls to its warps, which form a grid over the outputs and over K.

    Attributes:
        runs: The number of parts of a warp's K. Each comes from one block, and has one scale for each row.
        chunks: The number of chunks in a run.
        chunk_k: The length of a chunk.
        m_tiles: The number of `mma` tiles of 16 outputs for each warp.
        pieces: The number of float16 values whose sum stands for each value of an operand.
    """

    output_warps: int
    k_warps: int
    runs: int
    chunks: int
    chunk_k: int
    m_tiles: int
    pieces: int

    @property
    def fragments(self) -> int:
        """The number of fragments of weights for each warp."""
        return self.runs * self.chunks * self.m_tiles * self.pieces * self.chunk_k // 16


class Packed(NamedTuple):
    """`scaling.narrow_weights`, with a row of `values` for each warp, in the order of its registers."""

    values: Any
    largest: Any


def by_block(pieces: Sequence[Array], units: int) -> Array:
    """The pieces of padded weights as (piece and set, operand block, unit, gate, gate block, unit)."""
    _, operand_width, gates, gate_width = pieces[0].shape
    return jnp.stack(pieces).reshape(-1, operand_width // units, units, gates, gate_width // units, units)


def outputs_by_block(w: Array, backward: bool) -> Array:
    """From `by_block` to (piece and set, block, outputs..., K...), for blocks that each compute their own outputs."""
    return w.transpose((0, 1, 2, 4, 3, 5) if backward else (0, 4, 3, 5, 1, 2))


def in_register_order(w: Array, split: Split, warps_share_runs: bool) -> Array:
    """From (piece and set, block, outputs..., K...) to `Packed.values`.

    Args:
        warps_share_runs: Whether the warps divide each run between them. Otherwise, each has whole runs.
    """
    outer, inner = (split.runs, split.chunks) if warps_share_runs else (1, split.runs * split.chunks)
    outputs = split.output_warps, split.m_tiles, 8, 2
    k = outer, split.k_warps, inner, 4, split.chunk_k // 16, 2, 2
    w = w.reshape(split.pieces, -1, *outputs, *k)
    # To (block, K warp, output warp, chunks..., m tile, piece, half, lane, register): see `ptx.mma_float16`.
    w = w.transpose(1, 7, 2, 6, 8, 3, 0, 10, 4, 9, 11, 5, 12)
    return w.reshape(-1, split.fragments * FRAGMENT)


def k_width(matmul: Matmul, backward: bool) -> int:
    """The width of each tile that a pass multiplies by these weights."""
    return matmul.gate_width if backward else matmul.operand_width


def is_enough(k_units: int, matmul: Matmul, backward: bool) -> bool:
    """Whether a block can do with so many of the operand's units.

    With block-diagonal weights that keep the width, it needs only a *window* of whole groups around its own units.
    """
    is_a_window = matmul.operand_width == matmul.gate_width and k_units % matmul.weight_rows == 0
    return k_units >= k_width(matmul, backward) or is_a_window


def with_zeros(w: Array, matmul: Matmul, backward: bool, k_units: int) -> tuple[Array, Matmul]:
    """Block-diagonal weights as dense ones, for blocks that gather `k_units` of each of the operand's tiles.

    If that is not all of a tile, each output keeps only the rows for the aligned window that holds its own group.
    """
    groups = matmul.groups
    in_window = min(groups, k_units * groups // k_width(matmul, backward))
    is_own = np.arange(in_window)[:, None] == np.arange(groups) % in_window
    w = w.reshape(-1, 1, matmul.weight_rows, matmul.gates, groups, matmul.gate_width // groups)
    w = jnp.where(is_own[None, :, None, None, :, None], w, 0)  # (set, group in the window, row, gate, group, column)
    window = in_window * k_width(matmul, backward) // groups
    if backward:
        return w.swapaxes(1, 4), matmul._replace(gate_width=window, groups=1)
    return w, matmul._replace(operand_width=window, groups=1)
