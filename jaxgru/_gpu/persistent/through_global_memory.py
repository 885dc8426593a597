"""The exchange through global memory, which needs no cluster and takes groups as large as the card.

In both directions a block owns `units` outputs, and gathers the whole operand. Its owners store their part, the block
meets, and one thread adds to a counter with release semantics. A warp reads its share of K, from L2 straight into
registers, once it has acquired the counts of the blocks that write it. Two slots are used in turn: a block that writes
step `t + 2` has seen step `t + 1` from all, so all have read `t`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxgru._cell.cell import Cell, Matmul
from jaxgru._cell.problem import Arrays, Problem
from jaxgru._devices import Device
from jaxgru._gpu.lib import ptx, scaling
from jaxgru._gpu.lib.memory import divide, round_up
from jaxgru._gpu.lib.threads import Thread
from jaxgru._gpu.persistent import groups
from jaxgru._gpu.persistent.config import Grid, StageScratch
from jaxgru._gpu.persistent.exchange import Exchange, Exchanging, StageContext, WaveContext, WaveExchange
from jaxgru._gpu.persistent.levels import Board, BoardContext, LevelExchange
from jaxgru._gpu.persistent.weights import (
    Packed,
    Split,
    by_block,
    in_register_order,
    is_enough,
    k_width,
    outputs_by_block,
)

T = TypeVar("T")
_REGISTERS_AHEAD = 18  # So many registers of the operand are on their way while the warp multiplies.


class Mailbox(NamedTuple):
    """A stage's global memory, with a row for each group and slot."""

    operand: Any  # (block, chunk, piece, row, K)
    scales: Any  # (block, row)


class ThroughGlobalMemory(Exchanging):
    """Blocks that are no cluster, and find each other as `groups` says."""

    prefix = "global_"
    meets_by_ticket = True

    @classmethod
    def candidates(cls, problem: Problem, device: Device) -> Iterator[ThroughGlobalMemory]:
        """The groups that fit the card. They must, as their blocks wait for each other."""
        cell = problem.cell
        width = round_up(cell.widest, 128 if cell.widest <= 1024 else 256)
        units_and_rows = [(16, 8), (32, 8), (16, 16), (32, 16)]
        if not problem.exact:
            units_and_rows += [(64, 8), (64, 16), (32, 32)]
        most_exchanges = len(cell.stages) + len(cell.forward.program.reductions + cell.backward.program.reductions)
        for units, rows in units_and_rows:
            blocks = width // units
            if blocks <= device.sms and groups.rounds_alone(blocks, most_exchanges) * problem.steps < 2**31:
                yield cls(blocks, units, 8, rows, 32, 3, problem.exact)

    def _several_blocks(self) -> str:
        return f"{self.blocks} blocks that exchange through global memory"

    def grid(self, groups: int) -> Grid:
        return Grid(groups * self.blocks, 1)

    def groups_at_once(self, device: Device) -> int:
        return device.sms // self.blocks

    def k_warps(self, backward: bool) -> int:
        """Warps that share a part of K each load it. Backward, K is long and the outputs are few."""
        return math.gcd(self.blocks, self.warps) if backward else 128 // self.units

    def split(self, matmul: Matmul, backward: bool) -> Split:
        k_warps = self.k_warps(backward)
        output_warps = self.warps // k_warps
        all_gates = matmul.gates * self.units
        outputs, run_k = (self.units, all_gates) if backward else (all_gates, self.units)
        # Blocks that the outputs do not need are left out, if each warp's counter can still have equally many blocks.
        most_runs = self.blocks // k_warps
        divisors = (n for n in range(1, most_runs + 1) if most_runs % n == 0)
        runs = next(n for n in divisors if is_enough(n * k_warps * self.units, matmul, backward))
        chunk_k = min(self.units, 32)
        return Split(output_warps, k_warps, runs, run_k // chunk_k, chunk_k, outputs // 16 // output_warps, self.pieces)

    def _k_units(self, split: Split) -> int:
        """How many units of each of the operand's tiles a block gathers."""
        return split.runs * split.k_warps * self.units

    def exchange_scratch(self, matmul: Matmul, backward: bool) -> StageScratch:
        return StageScratch(sums=self._sums_scratch(1, self.split(matmul, backward).k_warps, matmul, backward))

    def kept_scratch(self, cell: Cell, backward: bool) -> ShapeDtypeStruct | None:
        """Forward, each gate has a bias, and each tile of a product has its weights' scales."""
        tiles = cell.gate_count + sum(stage.gates for stage in cell.stages)
        return None if backward else ShapeDtypeStruct((tiles, self.units), jnp.float32)

    def mailbox(self, matmul: Matmul, backward: bool, groups: int) -> Mailbox:
        values = (matmul.gates if backward else 1) * self.width * self.rows * self.pieces
        scales = self.blocks * 8 * self.n_tiles
        return Mailbox(
            ShapeDtypeStruct((2 * groups, values), jnp.float16), ShapeDtypeStruct((2 * groups, scales), jnp.float32)
        )

    def exchange_microseconds(self, matmul: Matmul, backward: bool) -> float:
        split = self.split(matmul, backward)
        gathered = self.pieces * self.rows * self._k_units(split) * (matmul.gates if backward else split.output_warps)
        return 1.2 + 7.5e-5 * matmul.gates * self.rows * self.units + 1.6e-5 * gathered

    def pack(self, weights: Array, matmul: Matmul, backward: bool) -> Packed:
        split = self.split(matmul, backward)
        pieces, largest = self._narrow(weights, matmul, backward, self._k_units(split))
        w = outputs_by_block(by_block(pieces, self.units), backward)
        return Packed(in_register_order(w, split, warps_share_runs=False), largest)

    def exchange(self, context: StageContext) -> Exchange:
        return _AllGather(context)

    def board(self, context: BoardContext) -> Board:
        return _BoardInGlobalMemory(context)

    def wave(self, members: Sequence[Exchange | LevelExchange], context: WaveContext) -> WaveExchange:
        return _Meeting(self, members, context)

    def board_microseconds(self) -> float:
        return 1.2

    def board_mailbox(self, words: int, groups: int) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((2 * groups, self.rows * words), jnp.float32)


def _in_mailbox(
    ref: jax.Ref, thread: Thread, step: Array, column: Array, n: int, when: Array | bool = True
) -> ptx.Span:
    row = 2 * thread.cluster + (step & 1)
    extent = jnp.where(when, jnp.int32(n), jnp.int32(0))
    return ptx.Span(ref, row, column, 0, extent, n * ref.dtype.itemsize)


class _Meeting(WaveExchange):
    """A wave, with one signal from each block. The group has `count` counters, and each hears equally many blocks.

    For a stage that is alone, a counter hears the blocks that one part of K comes from, and a warp waits only for its
    own part. Otherwise the warps wait for all the counters between them, and then meet.
    """

    def __init__(
        self, config: ThroughGlobalMemory, members: Sequence[Exchange | LevelExchange], context: WaveContext
    ) -> None:
        super().__init__(members)
        self._context = context
        self._thread = context.round.thread
        self._warps = config.warps
        self._count = config.k_warps(context.backward)
        self._blocks_for_each = config.blocks // self._count
        self._alone = members[0] if len(members) == 1 and isinstance(members[0], Exchange) else None

    def _counter(self, index: Array, when: Array | bool) -> ptx.Span:
        return groups.word(self._context.round.counters, self._thread.cluster, 1 + index, when)

    def start(self, step: Array) -> None:
        """Releases all that the block has written."""
        thread = self._thread
        in_a_row = 1 if self._alone is None else self._alone.split.runs
        index, _ = divide(thread.block, in_a_row)
        if in_a_row < self._blocks_for_each:  # A block that nobody reads is waited for all the same.
            _, index = divide(index, self._count)
        leader = (thread.warp == self._warps - 1) & (thread.lane == 0)
        ptx.sync_block()
        ptx.signal(self._counter(index, leader))

    def finish(self, step: Array) -> None:
        context = self._context
        assert context.round.together is not None
        waves_so_far = step * context.waves + (context.number + 1)
        signals = jnp.where(context.round.together, waves_so_far * self._blocks_for_each, 0)
        index = divide(self._thread.warp, self._count)[1] if self._alone is None else self._alone.k_warp
        ptx.await_signals(self._counter(index, True), signals)
        if self._alone is None:
            ptx.sync_block()
        super().finish(step)


class _BoardInGlobalMemory(Board):
    def __init__(self, context: BoardContext) -> None:
        self._context = context

    def _word(self, step: Array, place: Array, when: Array | bool = True) -> ptx.Span:
        context = self._context
        return _in_mailbox(context.mailbox, context.thread, step, context.row * context.words + place, 1, when)

    def write(self, step: Array, place: Array, value: Array, lane: Array, lanes: int) -> None:
        ptx.store_global(self._word(step, place, lane == 0), value)

    def finish(self, step: Array) -> None:
        pass

    def read(self, step: Array, place: Array) -> Array:
        return ptx.load_global(self._word(step, place), 1)

    def close(self) -> None:
        """The next round writes to shared memory that this one's last step reads."""
        ptx.sync_block()


class _AllGather(Exchange):
    """`operand @ w`, or `dgates @ w.T`."""

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self.mailbox: Mailbox = context.mailbox
        self.piece_size = self.config.rows * self.split.chunk_k
        self.chunk_size = self.split.pieces * self.piece_size
        self.scales_in_block = 8 * self.config.n_tiles
        # A block that owns none of a narrow product's units would only add to the traffic by reading the operand.
        product_width = context.matmul.operand_width if context.backward else context.matmul.gate_width
        is_narrow = 2 * product_width <= self.config.width
        self.reads = self.thread.block * self.config.units < product_width if is_narrow else True

    def _span(self, ref: jax.Ref, step: Array, column: Array, n: int, when: Array | bool = True) -> ptx.Span:
        return _in_mailbox(ref, self.thread, step, column, n, when)

    def submit(self, step: Array, operand: Arrays) -> None:
        config = self.config
        split = self.split
        thread, row, unit, *_ = self.position
        tiles, inverse = scaling.narrow_row(operand, config.lanes, split.pieces)
        chunk, column = divide(unit, split.chunk_k)
        column += (thread.block * split.chunks + chunk) * self.chunk_size + row * split.chunk_k
        span = self._span(self.mailbox.operand, step, column, config.vector)
        for gate, pieces in enumerate(tiles):
            start = gate * config.units // split.chunk_k * self.chunk_size
            for index, piece in enumerate(pieces):
                ptx.store_global(span._replace(offset=start + index * self.piece_size), piece)
        scale_column = thread.block * self.scales_in_block + row
        ptx.store_global(self._span(self.mailbox.scales, step, scale_column, 1, unit == 0), inverse)

    def start(self, step: Array) -> None:
        pass

    def finish(self, step: Array) -> None:
        config = self.config
        context = self.context
        split = self.split
        n = split.chunk_k // 4  # A lane's values in each row of a chunk.
        first_block = self.k_warp * split.runs
        gathered = split.k_warps * split.runs
        if gathered * config.units < k_width(context.matmul, context.backward):  # They are the block's window.
            first_block += divide(self.thread.block, gathered)[0] * gathered
        column = first_block * split.chunks * self.chunk_size + self.g * split.chunk_k + n * self.t
        operand = self._span(self.mailbox.operand, step, column, n, self.reads)
        scales = self._span(self.mailbox.scales, step, first_block * self.scales_in_block + 2 * self.t, 2, self.reads)

        def load(index: int) -> tuple[list[list[Array]], list[Array]]:
            """A chunk and, with the last of a run, its scales."""
            run, chunk = divmod(index, split.chunks)
            rows = range(0, config.rows, 8)
            pieces = range(index * self.chunk_size, (index + 1) * self.chunk_size, self.piece_size)
            values = [
                [ptx.load_global(operand._replace(offset=piece + row * split.chunk_k), n) for piece in pieces]
                for row in rows
            ]
            if chunk < split.chunks - 1:
                return values, []
            return values, [
                ptx.load_global(scales._replace(offset=run * self.scales_in_block + row), 2) for row in rows
            ]

        registers_for_chunk = config.n_tiles * (split.pieces * n // 2 + 2 / split.chunks)
        pinned = not context.backward or config.vector == 2  # Wider vectors leave no registers to spare backward.
        loaded = _ahead(load, split.runs * split.chunks, int(_REGISTERS_AHEAD // registers_for_chunk), pinned)
        totals = self._multiply(
            lambda run, chunk: loaded(run * split.chunks + chunk)[0],
            lambda run: loaded((run + 1) * split.chunks - 1)[1],
        )
        self._share_within_block(totals)

    def close(self) -> None:
        """The next round writes to shared memory that this one's last step reads."""
        ptx.sync_block()


def _ahead(load: Callable[[int], T], count: int, distance: int, pinned: bool) -> Callable[[int], T]:
    """`load`, but each call also issues the loads for the next `distance` indices.

    Unless they are `pinned` there, the assembler moves loads closer to their use.
    """
    issued: list[T] = []

    def get(index: int) -> T:
        issued.extend(map(load, range(len(issued), min(index + distance + 1, count))))
        if pinned:
            ptx.sync_warp()
        return issued[index]

    return get
