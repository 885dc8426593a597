"""One thread's way through time: its places in the arrays, and the prefetching of its inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxgru._cell.loop import Loop
from jaxgru._cell.problem import Arrays
from jaxgru._gpu.lib import ptx, threads, turing
from jaxgru._gpu.lib.layout import Layout
from jaxgru._gpu.lib.loop_arrays import LoopTables
from jaxgru._gpu.lib.memory import Place, Table, ceil_div, divide, lookup
from jaxgru._gpu.lib.pointwise import Loaders
from jaxgru._gpu.persistent.config import Persistent
from jaxgru._gpu.persistent.exchange import Position
from jaxgru._gpu.persistent.groups import Round
from jaxgru._gpu.persistent.prefetch import Ring
from jaxgru._gpu.persistent.schedule import Schedule

T = TypeVar("T")


class TimeLoop:
    """One thread's share of a pass: a few adjacent units of one row. With a schedule, step 0 is its group's first.

    Attributes:
        position: Its row and units within its block.
        row: Its place in a carry.
        start, stop: The steps of this round.
    """

    def __init__(
        self,
        config: Persistent,
        loop: Loop,
        layout: Layout,
        tables: LoopTables,
        round: Round,
        ring: jax.Ref,
        schedule: Schedule | None,
    ) -> None:
        self._config = config
        self._loop = loop
        self._layout = layout
        self._round = round
        self.start = jnp.int32(round.start)
        self.stop = round.stop

        thread = round.thread
        row, lane = config.row_and_lane(thread)
        unit = lane * config.vector
        column = thread.block * config.units + unit
        weight_set, group_in_set = divide(thread.cluster, ceil_div(layout.rows, config.rows))
        section_width = loop.cell.widest // config.sections
        units = Place(weight_set, round.section * section_width + column, section_width - column)
        self.position = Position(thread, row, unit, units, weight_set * config.sections + round.section)

        batch_row = group_in_set * config.rows + row
        index = weight_set * layout.rows + jnp.minimum(batch_row, layout.rows - 1)
        if schedule is not None:
            index = weight_set * layout.rows + lookup(schedule.order, index)
        self.row = units._replace(row=index).only_if((batch_row < layout.rows) & (row < config.rows))
        self._written_row = self.row.only_if(round.writes)

        self._row_at_step_0 = layout.start(index)
        self._steps: Array | int = layout.steps
        if schedule is not None:
            self._first_step = lookup(schedule.first, thread.cluster)
            self._steps = lookup(schedule.steps, thread.cluster)
            self._row_at_step_0 += self._first_step * layout.stride

        self._is_owner = None if config.owner_warps == config.warps else thread.warp < config.owner_warps
        self._ring = Ring(ring, tables.reads, 32 * config.owner_warps, *config.ring_shares(thread, row, lane))

    def owning(self, work: Callable[[], T], otherwise: T) -> T:
        """Does pointwise work. Warps that own no row skip it, and only help with the matmuls."""
        return threads.when(self._is_owner, work, otherwise)

    def writing(self, step: Array | int) -> Place:
        """Where the thread writes in a sequence."""
        return self._written_row._replace(row=self._row_at_step_0 + step * self._layout.stride)

    # The inputs

    def _ring_step(self, step: Array) -> Array:
        count = self._config.ring_steps
        return step & (count - 1) if count.bit_count() == 1 else divide(step, count)[1]

    def _reading(self, step: Array) -> Place:
        return self.row._replace(row=self._row_at_step_0 + jnp.minimum(step, self._steps - 1) * self._layout.stride)

    def _request(self, step: Array) -> None:
        place = self._reading(step)
        self._ring.request(self._ring_step(step), place.only_if(step < self.stop))
        ptx.commit_fetches()

    def _load(self, step: Array) -> Arrays:
        return self._ring.load(self._reading(step).only_if(step < self.stop))

    def _await(self, pending: int) -> None:
        ptx.await_fetches(pending)
        ptx.sync_warp()  # Another lane fetched the flags.

    def fill_ring(self) -> Arrays:
        """Fetches the first steps, and gives what `request_next` takes. It also waits for the weights' fetches."""
        if turing.is_target():
            self.owning(lambda: self._ring.store(self._ring_step(self.start), self._load(self.start)), None)
            self._await(0)
            return self._load(self.start + 1)

        def request_all() -> None:
            threads.loop(0, self._config.ring_steps - 1, lambda i, _: self._request(self.start + i), None)

        self.owning(request_all, None)
        self._await(0)
        return ()

    def request_next(self, step: Array, in_registers: Arrays) -> Arrays:
        """Starts to fetch the first step that has not been asked for. Call it once in each step.

        On Turing, that step's values wait in registers. Each call gives them, and the next moves them to the ring.
        """
        if turing.is_target():
            self._ring.store(self._ring_step(step + 1), in_registers)
            return self._load(step + 2)
        self._request(step + self._config.ring_steps - 1)
        return ()

    def await_next(self) -> None:
        """Waits for the first step that has not been waited for."""
        self._await(self._config.ring_steps - 2)

    def drain_ring(self) -> None:
        """Waits for the last fetches, which might otherwise land on those of the next round."""
        self._await(0)

    def inputs(self, step: Array) -> Loaders:
        ring_step = self._ring_step(step)
        return {
            node: functools.partial(self._ring.read, ring_step, sequence, tile)
            for sequence, read in enumerate(self._loop.reads)
            for tile, node in enumerate(read.nodes)
        }

    # What steps hand on

    def resume(self, last: Table, first: Table | None) -> Arrays:
        """The tiles that a round starts from: `first` or zeros, or else what the round before left in `last`."""
        fresh = (threads.zeros(self._config.vector),) * last.tiles if first is None else first.load(self.row)
        if self._round.together is None:
            return fresh
        is_later = self.start > 0
        left = last.load(self.row.only_if(is_later))
        return tuple(jnp.where(is_later, a, b) for a, b in zip(left, fresh, strict=True))

    def leave(self, last: Table, tiles: Sequence[Array]) -> None:
        last.store(self._written_row, tiles)

    def zero_skipped(self, sequences: Sequence[Table]) -> None:
        """Writes zeros to these tables at the steps that the group leaves out, in its last round."""
        total = self._layout.steps

        def write(i: Array, _: None) -> None:
            step = self._steps + i
            place = self.writing(jnp.where(self._first_step + step < total, step, step - total))
            for table in sequences:
                table.store(place, [threads.zeros(self._config.vector)] * table.tiles)

        if self._config.skips and sequences:
            count = jnp.where(self.stop == self._steps, total - self._steps, 0)
            self.owning(lambda: threads.loop(0, count, write, None), None)
