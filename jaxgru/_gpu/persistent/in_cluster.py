"""The exchange within one block, or through the shared memory of a cluster.

A block owns `units` of each tile, and the weights' columns for them in every gate. Forward, it *gathers* the operand
from all blocks and computes its own gates. Backward, it multiplies its own gate gradients and *scatters* partial sums
to the blocks that own them. Either way a stage has one barrier in the block and one in the cluster.

A block holds weights only for the operand's blocks within its *reach*. Those are the first blocks if the operand is
narrow, and a window around the block itself if the weights are block-diagonal.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxgru._cell.cell import Matmul
from jaxgru._cell.problem import Arrays, Problem
from jaxgru._gpu.lib import ptx, scaling, threads
from jaxgru._gpu.lib.memory import Shared, ceil_div, divide
from jaxgru._gpu.persistent.barriers import OneCluster, WithBarriers
from jaxgru._gpu.persistent.config import StageScratch
from jaxgru._gpu.persistent.exchange import Exchange, StageContext
from jaxgru._gpu.persistent.weights import Packed, Split, by_block, in_register_order, is_enough, outputs_by_block

_CHUNK_K = 32


class InCluster(OneCluster):
    """A warp does the pointwise work of one row, and all warps share the matmuls."""

    @classmethod
    def candidates(cls, problem: Problem, only_full_blocks: bool) -> Iterator["InCluster"]:
        """The configurations for a problem, from the one that spreads its work thinnest.

        Args:
            only_full_blocks: Leave out the thin ones, as another exchange serves few rows.
        """
        width = problem.cell.widest
        gates = sum(stage.gates for stage in problem.cell.stages)
        wide_blocks = ceil_div(width, 128)
        ring_steps = 4 if width <= 256 else 3
        # A block of six or seven rows gains less from its idle warps than it pays for the branch around them.
        heights = (8,) if only_full_blocks else (1, 2, 3, 4, 5, 8)
        has_wide_blocks = width <= 256 and gates * wide_blocks <= 6
        reduces_in_one_warp = problem.cell.has_reductions and has_wide_blocks and wide_blocks == 1
        if not only_full_blocks and not reduces_in_one_warp:
            resident = 36 if gates <= 3 else 32
            yield from (cls(2 * wide_blocks, 64, 8, rows, resident, ring_steps, problem.exact) for rows in heights)
        if has_wide_blocks:
            yield from (cls(wide_blocks, 128, 8, rows, 32, ring_steps, problem.exact) for rows in heights)

    def reach(self, matmul: Matmul, backward: bool) -> int:
        """How many blocks of the operand meet a block's gates. Backward, each warp needs whole tiles of 16 outputs."""
        least = 16 * self.warps // self.units if backward else 1
        enough = (n for n in range(least, self.blocks + 1, least) if is_enough(n * self.units, matmul, False))
        return next(n for n in enough if self.blocks % n == 0 or not self.is_a_window(n, matmul))

    def is_a_window(self, reach: int, matmul: Matmul) -> bool:
        return reach * self.units < matmul.operand_width

    def contributors(self, matmul: Matmul) -> int:
        """Backward, how many blocks send partial sums to a block that owns some of the operand."""
        reach = self.reach(matmul, backward=True)
        return reach if self.is_a_window(reach, matmul) else ceil_div(matmul.gate_width, self.units)

    def split(self, matmul: Matmul, backward: bool) -> Split:
        reach = self.reach(matmul, backward)
        if backward:
            chunks = matmul.gates * self.units // _CHUNK_K
            return Split(self.warps, 1, 1, chunks, _CHUNK_K, reach * self.units // 16 // self.warps, self.pieces)
        output_warps = min(self.warps, self.units // 16)
        k_warps = self.warps // output_warps
        chunks = self.units // _CHUNK_K // k_warps
        m_tiles = matmul.gates * self.units // 16 // output_warps
        return Split(output_warps, k_warps, reach, chunks, _CHUNK_K, m_tiles, self.pieces)

    def exchange_scratch(self, matmul: Matmul, backward: bool) -> StageScratch:
        split = self.split(matmul, backward)
        senders = 1 if backward else self.blocks
        slots, parts = (2, self.contributors(matmul)) if backward else (1, split.k_warps)
        chunks = split.k_warps * split.chunks
        return StageScratch(
            sums=self._sums_scratch(slots, parts, matmul, backward),
            operand=ShapeDtypeStruct((2, senders, chunks, split.pieces, self.rows, _CHUNK_K), jnp.float16),
            scales=ShapeDtypeStruct((2, 2 if backward else senders, 8), jnp.float32),
            barriers=self._barriers_scratch,
        )

    def pack(self, weights: Array, matmul: Matmul, backward: bool) -> Packed:
        split = self.split(matmul, backward)
        reach = self.reach(matmul, backward)
        pieces, largest = self._narrow(weights, matmul, backward)
        w = by_block(pieces, self.units)
        if self.is_a_window(reach, matmul):
            windows = [slice(first, first + reach) for first in range(0, self.blocks, reach)]
            w = jnp.concatenate([w[:, window, :, :, window] for window in windows], axis=4)
        else:
            w = w[:, :reach]
        # Backward, a block has all the outputs within its reach, and only its own units of K.
        w = w.transpose(0, 4, 1, 2, 3, 5) if backward else outputs_by_block(w, backward)
        return Packed(in_register_order(w, split, warps_share_runs=True), largest)

    def exchange(self, context: StageContext) -> Exchange:
        return _Scatter(context) if context.backward else _Gather(context)


class _ByRows(WithBarriers):
    """What both directions share. `first_block` is the first within this block's reach."""

    config: InCluster

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self.reach = self.config.reach(context.matmul, context.backward)
        self.is_a_window = self.config.is_a_window(self.reach, context.matmul)
        self.first_block = divide(self.thread.block, self.reach)[0] * self.reach if self.is_a_window else 0
        chunk, column = divide(self.position.unit, _CHUNK_K)
        self.own_row = self.memory.operand.moved(0, 0, chunk, 0, self.position.row, column)

    def _multiply_slot(self, slot: Array, sender: Array | int) -> Iterator[tuple[int, int, Array]]:
        row = jnp.minimum(self.g, self.config.rows - 1)
        operand = self.memory.operand.moved(slot, sender, self.k_warp * self.split.chunks, 0, row, self.t * 8)
        scales = self.memory.scales.moved(slot, sender, 2 * self.t)
        return self._multiply(
            lambda run, chunk: [[operand.moved(0, run, chunk, piece).load(8) for piece in range(self.split.pieces)]],
            lambda run: [scales.moved(0, run).load(2)],
        )


class _Gather(_ByRows):
    """`operand @ w`: from a row's operand to its gates."""

    def submit(self, step: Array, operand: Arrays) -> None:
        blocks = self.config.blocks
        thread = self.thread
        slot = step & 1
        row = self.own_row.moved(slot, thread.block)
        scale = self.memory.scales.moved(slot, thread.block, thread.warp)
        (pieces,), inverse = scaling.narrow_row(operand, 32, self.split.pieces)
        self.link.put(scale, inverse, slot, jnp.minimum(thread.lane, blocks - 1), thread.lane < blocks)
        for other, (index, piece) in itertools.product(range(blocks), enumerate(pieces)):
            self.link.put(row.moved(0, 0, 0, index), piece, slot, other)

    def start(self, step: Array) -> None:
        pass

    def finish(self, step: Array) -> None:
        config = self.config
        self.link.await_cluster(step, config.rows * (2 * self.split.pieces * config.width + 4 * config.blocks))
        self._share_within_block(self._multiply_slot(step & 1, self.first_block))


class _Scatter(_ByRows):
    """`dgates @ w.T`: from the gradients of a row's gates to that of its operand.

    Unless all blocks send sums to all, every block also sends a *token* to all, so that none gets two steps ahead.
    """

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self.contributors = self.config.contributors(context.matmul)
        self.has_tokens = min(self.reach, self.contributors) < self.config.blocks
        all_contribute = self.is_a_window or self.contributors == self.config.blocks
        self.contributes = None if all_contribute else self.thread.block < self.contributors

    def submit(self, step: Array, operand: Arrays) -> None:
        slot = step & 1
        row = self.own_row.moved(slot)
        tiles, inverse = scaling.narrow_row(operand, 32, self.split.pieces)
        for gate, pieces in enumerate(tiles):
            for index, piece in enumerate(pieces):
                row.moved(0, 0, gate * self.config.units // _CHUNK_K, index).store(piece)
        self.memory.scales.moved(slot, 0, self.position.row).store(inverse, self.thread.lane == 0)

    def start(self, step: Array) -> None:
        ptx.sync_block()
        if self.has_tokens:
            self._send_tokens(step & 1)
        threads.when(self.contributes, partial(self._send_sums, step & 1))

    def _send_sums(self, slot: Array) -> None:
        config = self.config
        m_tiles = self.split.m_tiles
        together = math.gcd(m_tiles, config.units // 16)  # So many m tiles in a row go to the same block.
        targets: list[tuple[Shared, Array]] = []
        part = self.thread.block - self.first_block
        for m_tile in range(0, m_tiles, together):
            owner, column = divide((self.output_warp * m_tiles + m_tile) * 16, config.units)
            sums = self.memory.sums.moved(slot, part, 2 * self.t, column + 2 * self.g)
            targets.append((sums, owner + self.first_block))
        totals = list(self._multiply_slot(slot, 0))

        def put_sums(parity: int) -> None:
            for m_tile, row, total in totals:
                if row == parity:
                    sums, owner = targets[m_tile // together]
                    self.link.put(sums.moved(0, 0, row, 16 * (m_tile % together)), total, slot, owner)

        for parity in range(min(2, config.rows)):
            threads.when(self.has_row[parity], partial(put_sums, parity))

    def _send_tokens(self, slot: Array) -> None:
        thread = self.thread
        blocks = self.config.blocks
        place = self.memory.scales.moved(slot, 1, thread.block)
        sends = (thread.warp == self.config.warps - 1) & (thread.lane < blocks)
        self.link.put(place, thread.lane, slot, jnp.minimum(thread.lane, blocks - 1), sends)

    def _if_reached(self, value: Array | int) -> Array | int:
        """Zero in the blocks that hold only the padding of a narrow operand. They get no sums."""
        if self.reach == self.config.blocks or self.is_a_window:
            return value
        return jnp.where(self.thread.block < self.reach, value, 0)

    def finish(self, step: Array) -> None:
        config = self.config
        sums = self.contributors * config.rows * config.units
        tokens = config.blocks if self.has_tokens else 0
        self.link.await_cluster(step, self._if_reached(4 * sums) + 4 * tokens)

    def collect(self, step: Array) -> Arrays:
        (tile,) = self._collect(step & 1, self.contributors)
        return (jnp.asarray(self._if_reached(tile)),)
