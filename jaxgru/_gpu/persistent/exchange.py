"""A block's share of one stage's matmul, with its weights in registers and shared memory.

The operands are scaled float16: see `scaling`. How the other operand reaches the block is up to each subclass.
"""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxgru._cell.cell import Cell, Matmul
from jaxgru._cell.problem import Arrays
from jaxgru._gpu.lib import ptx, scaling, threads
from jaxgru._gpu.lib.memory import Place, Shared, Table, ceil_div, divide
from jaxgru._gpu.lib.reducing import Reduction
from jaxgru._gpu.lib.threads import Thread
from jaxgru._gpu.persistent.config import Persistent, StageScratch
from jaxgru._gpu.persistent.groups import Round
from jaxgru._gpu.persistent.levels import Board, BoardContext, LevelExchange
from jaxgru._gpu.persistent.weights import FRAGMENT, Packed, Split, with_zeros


class Position(NamedTuple):
    """Where a thread's pointwise work lies.

    Attributes:
        row, unit: Its row and its first unit within its block.
        units: Its place in an array that has a row for each set of weights.
        packed_set: Its set among the packed weights, in which each section counts as a set.
    """

    thread: Thread
    row: Array
    unit: Array
    units: Place
    packed_set: Array


class UnitConstants:
    """Keeps tiles that are the same in every row and step, in shared memory if there is any for them.

    Acquiring a counter empties the L1 cache, so a register that was spilled would come from L2 in every step.
    """

    def __init__(self, scratch: jax.Ref | None, position: Position, vector: int) -> None:
        self._memory = None if scratch is None else Shared.of(scratch)
        self._position = position
        self._vector = vector
        self._count = itertools.count()

    def keep(self, tile: Array) -> Callable[[], Array]:
        """A function that gives this tile, at any time after `publish`."""
        if self._memory is None:
            return lambda: tile
        home = self._memory.moved(next(self._count), self._position.unit)
        home.store(tile, self._position.row == 0)
        return functools.partial(home.load, self._vector)

    def publish(self) -> None:
        if self._memory is not None:
            ptx.sync_block()


class StageContext(NamedTuple):
    """All that a thread knows of one stage.

    Attributes:
        is_last: Whether no exchange of the step comes after this one.
        resident: How many of a warp's fragments stay in registers.
        largest: The table of `Packed.largest`.
        mailbox: The stage's own global memory, if its exchange has any.
    """

    config: Exchanging
    matmul: Matmul
    backward: bool
    is_last: bool
    resident: int
    position: Position
    weights: jax.Ref
    largest: Table
    scratch: StageScratch
    constants: UnitConstants
    mailbox: Any


class Exchange(ABC):
    """One stage's matmul in a group of blocks.

    In each step, the warps that own rows `submit` them, all warps `start` and `finish`, and the owners `collect`.
    Work between `start` and `finish` is hidden behind the journey to the other blocks.
    """

    def __init__(self, context: StageContext) -> None:
        self.context = context
        self.config = context.config
        self.position = context.position
        self.thread = context.position.thread
        self.split = self.config.split(context.matmul, context.backward)
        self.memory: StageScratch = jax.tree.map(Shared.of, context.scratch)
        self.k_warp, self.output_warp = divide(self.thread.warp, self.split.output_warps)
        # These two are named as in `ptx.mma_float16`.
        self.g = self.thread.lane >> 2
        self.t = self.thread.lane & 3
        # Whether each of this lane's two rows of sums exists, or `None` if all do.
        self.has_row = [None if self.config.rows >= 8 else 2 * self.t + i < self.config.rows for i in range(2)]
        magnitudes = context.largest.load(self.position.units)
        self.unscale = [context.constants.keep(scaling.factors(x)[1]) for x in magnitudes]
        self.fragments = self._load_weights()

    @abstractmethod
    def submit(self, step: Array, operand: Arrays) -> None: ...

    @abstractmethod
    def start(self, step: Array) -> None: ...

    @abstractmethod
    def finish(self, step: Array) -> None: ...

    def collect(self, step: Array) -> Arrays:
        return self._collect(0, self.split.k_warps)

    @abstractmethod
    def close(self) -> None:
        """A step's last exchange is closed after the last step."""

    def _load_weights(self) -> list[Array | Shared]:
        """Those in shared memory are spread evenly among the resident ones, so that their loads hide behind matmuls."""
        config = self.config
        thread = self.thread
        total = self.split.fragments
        in_shared = total - self.context.resident
        warp = (self.position.packed_set * config.blocks + thread.block) * config.warps + thread.warp
        table = Table(self.context.weights, FRAGMENT, 8)
        place = Place(warp, thread.lane * 8, jnp.int32(8))
        home = self.memory.weights.moved(0, thread.warp, thread.lane * 8) if in_shared else None

        fragments: list[Array | Shared] = []
        for i in range(total):
            slot = i * in_shared // total
            if home is not None and (i + 1) * in_shared // total > slot:
                home.moved(slot).fetch(table.span(place, i), 8)
                fragments.append(home.moved(slot))
            else:
                fragments.append(ptx.load_global(table.span(place, i), 8))
        ptx.commit_fetches()
        return fragments

    def _product(self, run: int, m_tile: int, chunks: list[list[list[Array]]]) -> list[list[Array]]:
        """An m tile's sums over a run, still scaled. Each chunk has the operand's pieces for each n tile."""
        split = self.split
        zero = threads.zeros(2)
        per_chunk = split.chunk_k // 16
        sums = [[zero, zero]] * self.config.n_tiles
        for (chunk, rows), piece in itertools.product(enumerate(chunks, run * split.chunks), range(split.pieces)):
            first = ((chunk * split.m_tiles + m_tile) * split.pieces + piece) * per_chunk
            weights = [f.load(8) if isinstance(f, Shared) else f for f in self.fragments[first : first + per_chunk]]
            for other in range(split.pieces - piece):  # The product of two remainders is negligible.
                sums = [ptx.mma_float16(old, weights, x[other]) for old, x in zip(sums, rows, strict=True)]
        return sums

    def _multiply(
        self, operand: Callable[[int, int], list[list[Array]]], scales: Callable[[int], list[Array]]
    ) -> Iterator[tuple[int, int, Array]]:
        """This warp's sums, each with its m tile and its row, which is counted from `2 * t`.

        For each n tile, `operand(run, chunk)` gives its pieces, and `scales(run)` a vector. Both are called in order.
        """
        split = self.split
        totals: dict[tuple[int, int], Array] = {}
        for run in range(split.runs):
            chunks = [operand(run, chunk) for chunk in range(split.chunks)]
            factors = list(map(ptx.unpack, scales(run)))
            for m_tile in range(split.m_tiles):
                for n_tile, sums in enumerate(self._product(run, m_tile, chunks)):
                    for i in range(min(2, self.config.rows)):
                        key = m_tile, 8 * n_tile + i
                        term = sums[i] * factors[n_tile][i]
                        totals[key] = totals[key] + term if run else term
        return ((m_tile, row, total) for (m_tile, row), total in totals.items())

    def _share_within_block(self, totals: Iterator[tuple[int, int, Array]]) -> None:
        """One slot is enough, because these sums are read before their reader submits the next step."""
        column = self.output_warp * (16 * self.split.m_tiles) + 2 * self.g
        sums = self.memory.sums.moved(0, self.k_warp, 2 * self.t, column)
        for m_tile, row, total in totals:
            sums.moved(0, 0, row, 16 * m_tile).store(total, self.has_row[row % 2])
        ptx.sync_block()

    def _collect(self, slot: Array | int, parts: int) -> Arrays:
        """This thread's tiles of the product, each the sum of its parts in shared memory."""
        config = self.config
        mine = self.memory.sums.moved(slot, 0, self.position.row, self.position.unit)

        def total(tile: int) -> Array:
            first, *rest = (mine.moved(0, part, 0, tile * config.units).load(config.vector) for part in range(parts))
            return sum(rest, first)

        return tuple(total(tile) * unscale() for tile, unscale in enumerate(self.unscale))


class WaveContext(NamedTuple):
    """What a thread knows of a wave, which has this `number` among the step's `waves`."""

    number: int
    waves: int
    backward: bool
    round: Round


class WaveExchange:
    """The exchanges of one wave. All start before any finishes, so their operands travel at the same time."""

    def __init__(self, members: Sequence[Exchange | LevelExchange]) -> None:
        self.members = members

    def submit(self, step: Array, operands: Sequence[Arrays]) -> None:
        for member, operand in zip(self.members, operands, strict=True):
            member.submit(step, operand)

    def start(self, step: Array) -> None:
        for member in self.members:
            member.start(step)

    def finish(self, step: Array) -> None:
        for member in self.members:
            member.finish(step)

    def collect(self, step: Array) -> Arrays:
        return tuple(tile for member in self.members for tile in member.collect(step))

    def close(self) -> None:
        self.members[-1].close()


class Exchanging(Persistent):
    """A configuration for cells that have stages."""

    @abstractmethod
    def split(self, matmul: Matmul, backward: bool) -> Split: ...

    @abstractmethod
    def exchange_scratch(self, matmul: Matmul, backward: bool) -> StageScratch:
        """All of a stage's shared memory but for its weights."""

    @abstractmethod
    def exchange_microseconds(self, matmul: Matmul, backward: bool) -> float:
        """What a stage takes besides its `mma` instructions."""

    @abstractmethod
    def pack(self, weights: Array, matmul: Matmul, backward: bool) -> Packed: ...

    @abstractmethod
    def exchange(self, context: StageContext) -> Exchange: ...

    @abstractmethod
    def board(self, context: BoardContext) -> Board: ...

    @abstractmethod
    def board_microseconds(self) -> float: ...

    def wave(self, members: Sequence[Exchange | LevelExchange], context: WaveContext) -> WaveExchange:
        return WaveExchange(members)

    def board_scratch(self, words: int) -> StageScratch:
        """A level's shared memory, if it needs any."""
        return StageScratch()

    def board_mailbox(self, words: int, groups: int) -> Any:
        """The shape of a level's own global memory, if it needs any."""
        return None

    def mailbox(self, matmul: Matmul, backward: bool, groups: int) -> Any:
        """The shapes of a stage's own global memory, if it needs any."""
        return None

    @property
    def n_tiles(self) -> int:
        """The number of `mma` tiles of 8 rows."""
        return ceil_div(self.rows, 8)

    @property
    def pieces(self) -> int:
        return 2 if self.exact else 1

    def resident_by_stage(self, matmuls: Sequence[Matmul], backward: bool) -> list[int]:
        """Each stage's share of the resident fragments, which is in proportion to its size."""
        so_far = list(itertools.accumulate((self.split(matmul, backward).fragments for matmul in matmuls), initial=0))
        total = so_far[-1]
        bounds = [count * min(self.resident, total) // total for count in so_far]
        return [stop - start for start, stop in itertools.pairwise(bounds)]

    def stage_scratch(self, matmuls: Sequence[Matmul], backward: bool) -> list[StageScratch]:
        found = []
        for matmul, resident in zip(matmuls, self.resident_by_stage(matmuls, backward), strict=True):
            rest = self.split(matmul, backward).fragments - resident
            weights = ShapeDtypeStruct((rest, self.warps, FRAGMENT), jnp.float16) if rest else None
            found.append(self.exchange_scratch(matmul, backward)._replace(weights=weights))
        return found

    def levels_scratch(self, cell: Cell, backward: bool) -> list[StageScratch]:
        return [self.board_scratch(each.board_words) for each in self.reductions_on_boards(cell, backward)]

    def reductions_on_boards(self, cell: Cell, backward: bool) -> list[Reduction]:
        """Those of a pass's reductions that span several warps. Each takes at most one exchange."""
        program = (cell.backward if backward else cell.forward).program
        every = [Reduction(op.name, op.param, self.row_layout) for op in program.reductions]
        return [reduction for reduction in every if reduction.needs_a_board]

    def _one_fill_microseconds(self, cell: Cell, backward: bool) -> float:
        fragments = sum(self.split(matmul, backward).fragments for matmul in cell.stages)
        instructions = fragments * self.n_tiles * (1.5 if self.exact else 1)
        of_stages = sum(self.exchange_microseconds(matmul, backward) for matmul in cell.stages)
        # The backward pass exchanges about as often as the forward pass, as it reads the forward pass's sums.
        of_levels = len(self.reductions_on_boards(cell, backward=False)) * self.board_microseconds()
        return of_stages + of_levels + 0.019 * instructions

    def _sums_scratch(self, slots: int, parts: int, matmul: Matmul, backward: bool) -> ShapeDtypeStruct:
        """The rows of the sums are padded, so that the lanes of one store fall in different banks."""
        columns = self.units * (1 if backward else matmul.gates)
        return ShapeDtypeStruct((slots, parts, self.rows, columns + 4), jnp.float32)

    def _narrow(
        self, weights: Array, matmul: Matmul, backward: bool, k_units: int | None = None
    ) -> tuple[list[Array], Array]:
        """`scaling.narrow_weights`, padded to the group's width, or along K to `k_units` of each tile."""
        k_units = k_units or self.width
        if matmul.groups > 1:
            weights, matmul = with_zeros(weights, matmul, backward, k_units)
        rows, columns = (self.width, k_units) if backward else (k_units, self.width)
        padded = matmul._replace(operand_width=rows, gate_width=columns)
        return scaling.narrow_weights(weights, matmul, padded, backward, self.pieces)
