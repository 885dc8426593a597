"""The pointwise work of the per-step driver, which launches a kernel for each wave of each step.

A launch does the phase after its wave. After the last wave, it also does the first phase of the next step. So the first
phase of the first step is the end of a step -1, whose own results are not used. The arrays are those of `layout`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jaxgru._cell.loop import Loop, LoopResults
from jaxgru._gpu.lib import loop_arrays
from jaxgru._gpu.lib.layout import Layout
from jaxgru._gpu.lib.loop_arrays import LoopTables
from jaxgru._gpu.lib.memory import Place, Table, divide, round_up
from jaxgru._gpu.lib.phases import Phase, phases_of
from jaxgru._gpu.lib.pointwise import Loaders, Pointwise, Values
from jaxgru._gpu.lib.waves import Wave
from jaxgru._xla import scan_driver

VECTOR = 4  # The number of adjacent units in each thread.


class CutLoop(NamedTuple):
    """A loop, with its step cut into waves and the phases around them."""

    loop: Loop
    layout: Layout
    waves: Sequence[Wave]
    phases: list[Phase]

    @classmethod
    def of(cls, loop: Loop, waves: Sequence[Wave]) -> CutLoop:
        layout = Layout.of(loop.reads[0].array, loop.descending)
        return cls(loop, layout, waves, phases_of(loop, waves, looks_ahead=False).in_order)

    @property
    def live_width(self) -> int:
        """The width of a tile that one launch leaves for a later one."""
        return round_up(self.loop.cell.widest, VECTOR)


class RowArrays(NamedTuple):
    """The arrays that the pointwise work updates in place, or their refs.

    Attributes:
        live: For each row, the tiles that the latest phase has left for later ones.
        carries: The first carries until the last step, and then the last ones.
    """

    live: Any
    written: list[Any]
    carries: list[Any]

    @classmethod
    def before_the_first_step(cls, cut: CutLoop) -> RowArrays:
        loop = cut.loop
        most_live = max(len(phase.live) for phase in cut.phases)
        live = ShapeDtypeStruct((cut.layout.sets, cut.layout.rows, most_live * cut.live_width), jnp.float32)
        each_write = zip(loop_arrays.overwritten_arrays(loop), loop_arrays.written_shapes(loop), strict=True)
        each_carry = zip(loop.carries, loop_arrays.carry_shapes(loop), strict=True)
        return cls(
            live=empty(live) if most_live else None,
            written=[empty(shape) if array is None else array for array, shape in each_write],
            carries=[empty(shape) if carry.first is None else carry.first for carry, shape in each_carry],
        )

    def results(self, loop: Loop) -> LoopResults:
        """The loop's results, once the last step has run."""
        written = tuple(self.written)
        sums = scan_driver.sums_of(loop, written)
        # XLA would put off the sums, and keep the gradients for them while their narrow copy is in use.
        if sums is not None:
            sums, written = lax.optimization_barrier((sums, written))
        return LoopResults(tuple(self.carries), written, sums)


def empty(shape: ShapeDtypeStruct) -> Array:
    """The reshape gives its type the current mesh, as a kernel's results have. Else a launch would be traced twice."""
    return lax.empty((1, *shape.shape), shape.dtype).reshape(shape.shape)


class RowWork:
    """In the launch after wave `index`, a thread's work on its units of one row.

    It loads all that it needs before it stores anything.

    Attributes:
        row: The thread's place in an array that has a row for each batch row.
        units: Its place in an array that has a row for each set of weights.
        step: The step of the pass that is under way.
    """

    def __init__(
        self, cut: CutLoop, index: int, tables: LoopTables, live: jax.Ref, pointwise: Pointwise, row: Place, step: Array
    ) -> None:
        self.row = row
        self.units = row._replace(row=divide(row.row, cut.layout.rows)[0])
        self.step = step
        self.ends_the_step = index == len(cut.waves) - 1
        self._cut = cut
        self._index = index
        self._tables = tables
        self._live = live
        self._pointwise = pointwise

    def finish(self, products: Values) -> Values:
        """Does the work that follows these products. The values that it returns include the next wave's operands."""
        phase = self._cut.phases[self._index + 1]
        known = products | self._live_values()
        place = self._at(self.step)
        values = self._evaluate(phase, known, place)
        if not self.ends_the_step:
            self._tables.store(phase.writes, place, values)
            self._leave_live(phase, values)
            return values

        first_phase = self._cut.phases[0]
        known = self._carries_after(values)
        next_place = self._at(self.step + 1)
        next_values = self._evaluate(first_phase, known, next_place)
        # XLA offers the memory of a program's results to the arrays that a kernel writes first. The first phase writes
        # the operands, which live longest, so they make the most of it.
        self._tables.store(first_phase.writes, next_place, next_values)
        self._tables.store(phase.writes, place, values)
        for carry, last in zip(self._cut.loop.carries, self._tables.last_carries, strict=True):
            last.store(self.row.only_if(self.step == self._cut.layout.steps - 1), [values[carry.new]])
        self._leave_live(first_phase, next_values)
        return next_values

    def _at(self, step: Array) -> Place:
        """The thread's place in a sequence, which is empty outside the pass."""
        layout = self._cut.layout
        inside = jnp.minimum(jnp.maximum(step, 0), layout.steps - 1)
        return self.row._replace(row=layout.start(self.row.row) + inside * layout.stride).only_if(step == inside)

    def _carries_after(self, values: Values) -> Values:
        """The carries with which the next step starts."""
        carries = {}
        before_the_pass = self.row.only_if(self.step < 0)
        for carry, table in zip(self._cut.loop.carries, self._tables.last_carries, strict=True):
            start = self._pointwise.zero if carry.first is None else table.load_tile(before_the_pass)
            carries[carry.old] = jnp.where(self.step < 0, start, values[carry.new])
        return carries

    def _loaders(self, place: Place) -> Loaders:
        loop = self._cut.loop
        loaders = loop_arrays.loaders(loop.reads, self._tables.reads, place)
        loaders |= loop_arrays.loaders(loop.constants, self._tables.constants, self.row)
        return loaders | loop_arrays.loaders(loop.biases, self._tables.biases, self.units)

    def _evaluate(self, phase: Phase, known: Values, place: Place) -> Values:
        return self._pointwise.evaluate(phase.results, known, self._loaders(place))

    def _live_table(self, phase: Phase) -> Table:
        width = self._cut.live_width
        return Table(self._live, width, VECTOR, range(len(phase.live) * width))

    def _live_values(self) -> Values:
        before = self._cut.phases[self._index]
        return dict(zip(before.live, self._live_table(before).load(self.row), strict=True)) if before.live else {}

    def _leave_live(self, phase: Phase, values: Values) -> None:
        if phase.live:
            self._live_table(phase).store(self.row, [values[node] for node in phase.live])
