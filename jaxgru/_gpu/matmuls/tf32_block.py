"""One block's square of a TF32 matmul. Each warp has a quarter, and the operands pass through shared memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxgru._gpu.lib import ptx, threads
from jaxgru._gpu.lib.memory import Shared, divide, lookup

SIDE = 128  # A block's outputs along each side of its square.
STEP_K = 16  # How much of K it takes in one step.
WARPS = 4
VECTOR = 4
_RING_STEPS = 4
_RUNS = range(0, SIDE // 2, 32)  # A warp's outputs along either side, as `ptx.mma_tf32` takes them.
_PITCH = SIDE + 8  # The padding makes the lanes of one load fall in different banks.
# The tensor cores cut off what TF32 lacks. This adds half of its last place, on average, in a single instruction.
_ROUNDING = 1 + 2**-12 / math.log(2)

RING = ShapeDtypeStruct((_RING_STEPS, 2, STEP_K * _PITCH), jnp.float32)
Sums = list[list[Array]]
_Located = list[Array] | None  # The array's rows that a thread fetches from, if they have to be looked up.


class Window(NamedTuple):
    """The part of a global array from `[row, column]` on, which has so many `rows`.

    Attributes:
        refs: The arrays that it may be in, of which `which` picks one.
        k_is_rows: In an operand, K runs down the rows, and not along them.
        order: A column of indices. If given, the window's rows are those that it lists from `row` on.
    """

    refs: Sequence[jax.Ref | None]
    row: Array
    column: Array
    rows: Array
    which: Array | int = 0
    k_is_rows: bool = False
    order: jax.Ref | None = None

    def below(self, rows: Array) -> Window:
        return self._replace(row=self.row + rows, rows=self.rows - rows)

    def beside(self, columns: Array) -> Window:
        return self._replace(column=self.column + columns)

    def locate(self, row: int) -> Array:
        """Where one of the window's rows is in the array."""
        index = self.row + row if row else self.row
        return index if self.order is None else lookup(self.order, jnp.minimum(index, self.order.shape[0] - 1))

    @property
    def columns(self) -> Array:
        """How many columns the array has from the window's first on."""
        return pick(self.which, [0 if ref is None else ref.shape[1] for ref in self.refs]) - self.column

    def span(self, located: Array, extent: Array, multiple: int = VECTOR) -> ptx.Span:
        """The first values of a located row. `multiple` divides each column at which a span begins or ends."""
        present = {i: ref for i, ref in enumerate(self.refs) if ref is not None}
        piece = 4 * math.gcd(VECTOR, multiple, *(ref.shape[1] for ref in present.values()))
        return ptx.Span(ptx.one_of(present, self.which), located, self.column, 0, extent, piece)


def pick(index: Array | int, values: Sequence[int]) -> Array:
    """`values[index]`, in a kernel."""
    picked = jnp.int32(values[0])
    for i, (before, value) in enumerate(itertools.pairwise(values), 1):
        picked = picked if value == before else jnp.where(index >= i, jnp.int32(value), picked)
    return picked


class _Operand:
    """One side of the matmul, on its way through the ring.

    In each run of 32 outputs, lane `4 * g + t` gets `4 * t + (0..3)` along K of the outputs `4 * g + (0..3)`. The ring
    holds the window's rows in an order that spreads those over the banks.
    """

    def __init__(self, thread: threads.Thread, window: Window, ring: Shared, first_output: Array) -> None:
        warp = thread.warp
        g = thread.lane >> 2
        t = thread.lane & 3
        if window.k_is_rows:
            fetched_row = warp
            fetched_column = VECTOR * thread.lane
            slot = 4 * warp * _PITCH
            first_read = t * _PITCH + VECTOR * g
            output_stride = 1
            self._load_stride = 4 * _PITCH
        else:
            fetched_row = 4 * g + warp
            fetched_column = VECTOR * t
            slot = (8 * warp + g) * STEP_K
            first_read = g * STEP_K + VECTOR * t
            output_stride = STEP_K
            self._load_stride = 8 * STEP_K
        self._output_stride = output_stride
        self._window = window.below(fetched_row).beside(fetched_column)
        self._target = ring.moved(0, 0, slot + fetched_column)
        self._source = ring.moved(0, 0, first_read + first_output * output_stride)

    def rows(self, step: Array) -> tuple[Window, range]:
        """The rows from which this thread fetches in a step."""
        if self._window.k_is_rows:
            return self._window.below(step * STEP_K), range(0, STEP_K, WARPS)
        return self._window, range(0, SIDE, 32)

    def request(self, step: Array, wanted: Array, located: _Located) -> None:
        window, rows = self.rows(step)
        target = self._target.moved(step & (_RING_STEPS - 1))
        if not window.k_is_rows:
            window = window.beside(step * STEP_K)
        slots_apart = _PITCH if window.k_is_rows else 32 * STEP_K
        rows_left = jnp.where(wanted, window.rows, 0)
        columns = window.columns
        for i, (row, in_array) in enumerate(zip(rows, located or map(window.locate, rows), strict=True)):
            span = window.span(in_array, jnp.where(row < rows_left, columns, 0))
            target.moved(0, 0, i * slots_apart).fetch(span, VECTOR)

    def read(self, step: Array, run: int, by_k: bool) -> list[Array]:
        """For the run from this output on, a vector for each place along K, or else for each output."""
        source = self._source.moved(step & (_RING_STEPS - 1), 0, run * self._output_stride)
        vectors = [source.moved(0, 0, i * self._load_stride).load(VECTOR) * _ROUNDING for i in range(4)]
        return vectors if by_k == self._window.k_is_rows else ptx.transpose(vectors)


def _warps_corner(thread: threads.Thread) -> list[Array]:
    """The first row and column of a warp's quarter."""
    return [index * (SIDE // 2) for index in divide(thread.warp, 2)]


def multiply(thread: threads.Thread, ring: jax.Ref, first: Window, second: Window, steps: Array | int) -> Sums:
    """A thread's sums over `steps * STEP_K` of K, or as much as the windows have.

    The second window may have an order only if K runs down the rows of both, and then it is that of the first.
    """
    top, left_edge = _warps_corner(thread)
    left = _Operand(thread, first, Shared.of(ring).moved(0, 0), top)
    right = _Operand(thread, second, Shared.of(ring).moved(0, 1), left_edge)

    def look_up(step: Array) -> _Located:
        if first.order is None:
            return None
        window, rows = left.rows(step)
        return [window.locate(row) for row in rows]

    def request(step: Array, located: _Located) -> _Located:
        """Gives the rows for the next request, which then need not wait for them."""
        wanted = step < steps
        left.request(step, wanted, located)
        right.request(step, wanted, None if second.order is None else located)
        ptx.commit_fetches()
        return look_up(step + 1) if first.k_is_rows else located

    def add(step: Array, carried: tuple[Sums, _Located]) -> tuple[Sums, _Located]:
        sums, located = carried
        ptx.await_fetches(_RING_STEPS - 2)
        ptx.sync_block()  # This step has come for all, and all have read the one that the request overwrites.
        columns = [right.read(step, run, by_k=True) for run in _RUNS]
        old = iter(sums)
        new = []
        for run in _RUNS:
            pairs = itertools.product(columns, left.read(step, run, by_k=False))
            new += [ptx.mma_tf32(next(old), *pair) for pair in pairs]
            if run == 0:  # The tensor cores have work by now.
                located = request(step + _RING_STEPS - 1, located)
        return new, located

    located = threads.loop(0, _RING_STEPS - 1, request, look_up(jnp.int32(0)))
    zeros = [[threads.zeros(VECTOR)] * 2] * (len(_RUNS) ** 2 * VECTOR)
    sums, _ = threads.loop(0, steps, add, (zeros, located))
    ptx.await_fetches(0)
    return sums


def store(thread: threads.Thread, sums: Sums, target: Window, columns: Array, multiple: int) -> None:
    """Writes at most so many `columns`. `multiple` divides each column at which a product begins or ends."""
    top, left = _warps_corner(thread)
    top += 8 * (thread.lane & 3)
    left += VECTOR * (thread.lane >> 2)
    mine = target.below(top).beside(left)
    extent = columns - left
    rows = (down + i for down in _RUNS for i in range(2 * VECTOR))
    spans = {row: mine.span(mine.locate(row), jnp.where(row < mine.rows, extent, 0), multiple) for row in rows}
    for (down, across, i), pair in zip(itertools.product(_RUNS, _RUNS, range(VECTOR)), sums, strict=True):
        for parity, values in enumerate(pair):
            span = spans[down + 4 * parity + i]
            ptx.store_global(span._replace(offset=across, extent=span.extent - across) if across else span, values)
