"""One block's square tile of a TF32 matmul. Each warp has a quarter, and the operands pass through shared memory."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxgru._gpu.configs import TILE, TILE_DEPTH
from jaxgru._gpu.lib import ptx, threads
from jaxgru._gpu.lib.memory import Place, Shared, Table, divide

WARPS, STAGES, VECTOR = 4, 4, 4
_RUNS = range(0, TILE // 2, 32)  # A warp's outputs along either side, as `ptx.mma_tf32` takes them.
_PITCH = TILE + 8  # So that the lanes of one load fall in different banks.
# The tensor cores cut off what TF32 lacks. This adds half of its last place, on average, in a single instruction.
_ROUNDING = 1 + 2**-12 / math.log(2)

RING = ShapeDtypeStruct((STAGES, 2, TILE_DEPTH * _PITCH), jnp.float32)
Sums = list[list[Array]]


class Window(NamedTuple):
    """The part of a global array from `[row, column]` on, which has so many `rows`.

    Attributes:
        refs: The arrays that it may be in, of which `which` picks one.
        deep: In an operand, the matmul's depth runs down the rows.
    """

    refs: Sequence[jax.Ref | None]
    row: Array
    column: Array
    rows: Array
    which: Array | int = 0
    deep: bool = False

    def visit(self, work: Callable[[jax.Ref], None]) -> None:
        present = [(i, ref) for i, ref in enumerate(self.refs) if ref is not None]
        for i, ref in present:
            threads.when(jnp.equal(self.which, jnp.int32(i)) if len(present) > 1 else None, partial(work, ref))


class _Operand:
    """Lane `4 * g + t` gets depths `4 * t + (0..3)` of outputs `4 * g + (0..3)`, in each run of 32 outputs.

    The ring holds the window's rows in an order that spreads those over the banks.
    """

    def __init__(self, thread: threads.Thread, window: Window, ring: Shared, start: Array) -> None:
        self.window, warp, g, t = window, thread.warp, thread.lane >> 2, thread.lane & 3
        if window.deep:
            self.row, self.column, slot, read = warp, VECTOR * thread.lane, 4 * warp * _PITCH, t * _PITCH + VECTOR * g
            self.strides = 1, 4 * _PITCH  # from one output to the next, and from one of a lane's loads
        else:
            self.row, self.column, slot = 4 * g + warp, VECTOR * t, (8 * warp + g) * TILE_DEPTH
            read, self.strides = g * TILE_DEPTH + VECTOR * t, (TILE_DEPTH, 8 * TILE_DEPTH)
        self.target, self.source = (
            ring.moved(0, 0, slot + self.column),
            ring.moved(0, 0, read + start * self.strides[0]),
        )

    def request(self, step: Array, wanted: Array) -> None:
        window, target, depth = self.window, self.target.moved(step & (STAGES - 1)), step * TILE_DEPTH
        row, column = self.row, window.column + self.column
        row, column = (row + depth, column) if window.deep else (row, column + depth)
        rows_apart, slots_apart = (WARPS, _PITCH) if window.deep else (32, 32 * TILE_DEPTH)

        def fetch(ref: jax.Ref) -> None:
            table, extent = Table(ref, ref.shape[1], VECTOR), jnp.where(wanted, ref.shape[1] - column, 0)
            for i in range(4):
                mine = row + i * rows_apart
                place = Place(window.row + mine, column, extent).only_if(mine < window.rows)
                target.moved(0, 0, i * slots_apart).fetch(table.span(place), VECTOR)

        window.visit(fetch)

    def read(self, step: Array, run: int, by_depth: bool) -> list[Array]:
        """For the run from this output on, a vector for each depth, or else for each output."""
        source = self.source.moved(step & (STAGES - 1), 0, run * self.strides[0])
        vectors = [source.moved(0, 0, i * self.strides[1]).load(VECTOR) * _ROUNDING for i in range(4)]
        return vectors if by_depth == self.window.deep else ptx.transpose(vectors)


def _corner(thread: threads.Thread) -> list[Array]:
    return [index * (TILE // 2) for index in divide(thread.warp, 2)]


def multiply(thread: threads.Thread, ring: jax.Ref, first: Window, second: Window, steps: int) -> Sums:
    """A thread's sums over `steps * TILE_DEPTH` depths, or as many as the windows have."""
    sides = enumerate(zip((first, second), _corner(thread), strict=True))
    left, right = (_Operand(thread, window, Shared.of(ring).moved(0, i), start) for i, (window, start) in sides)

    def request(step: Array, _: None = None) -> None:
        left.request(step, step < steps)
        right.request(step, step < steps)
        ptx.commit_fetches()

    def add(step: Array, sums: Sums) -> Sums:
        ptx.await_fetches(STAGES - 2)
        ptx.sync_block()  # This step has come for all, and all have read the one that the request overwrites.
        columns, old, new = [right.read(step, run, by_depth=True) for run in _RUNS], iter(sums), []
        for run in _RUNS:
            pairs = itertools.product(columns, left.read(step, run, by_depth=False))
            new += [ptx.mma_tf32(next(old), *pair) for pair in pairs]
            if run == 0:  # The tensor cores have work by now.
                request(step + STAGES - 1)
        return new

    threads.loop(0, STAGES - 1, request, None)
    sums = threads.loop(0, steps, add, [[threads.zeros(VECTOR)] * 2] * (len(_RUNS) ** 2 * VECTOR))
    ptx.await_fetches(0)
    return sums


def store(thread: threads.Thread, sums: Sums, target: Window, columns: Array, multiple: int) -> None:
    """Writes at most so many `columns`. `multiple` divides each column at which a product begins or ends."""
    top, left = _corner(thread)
    top, left = top + 8 * (thread.lane & 3), left + VECTOR * (thread.lane >> 2)

    def write(ref: jax.Ref) -> None:
        for (down, across, i), pair in zip(itertools.product(_RUNS, _RUNS, range(VECTOR)), sums, strict=True):
            for parity, values in enumerate(pair):
                row, column = top + (down + 4 * parity + i), left + across
                place = Place(target.row + row, target.column + column, columns - column).only_if(row < target.rows)
                ptx.store_global(Table(ref, multiple, VECTOR).span(place), values)

    target.visit(write)
