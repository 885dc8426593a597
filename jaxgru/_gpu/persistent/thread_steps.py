"""One thread's steps in the persistent kernel: the phases of pointwise work, with an exchange between each two."""

from __future__ import annotations

import functools
from typing import NamedTuple

from jax import Array

from jaxgru._cell.loop import Loop
from jaxgru._cell.problem import Arrays
from jaxgru._gpu.lib import loop_arrays, threads
from jaxgru._gpu.lib.loop_arrays import LoopTables
from jaxgru._gpu.lib.memory import Table
from jaxgru._gpu.lib.phases import Phase, phases_of
from jaxgru._gpu.lib.pointwise import Loaders, Pointwise, Values
from jaxgru._gpu.lib.reducing import Reducer
from jaxgru._gpu.lib.waves import Wave
from jaxgru._gpu.persistent.config import Persistent
from jaxgru._gpu.persistent.exchange import UnitConstants, WaveExchange
from jaxgru._gpu.persistent.time_loop import TimeLoop


class _Carried(NamedTuple):
    """What one step hands to the next.

    Attributes:
        sums: For each write that is summed, its tiles' sums so far.
        unwritten: If the kernel writes late, the last phase's results.
        ahead: If the kernel looks ahead, what it has loaded and computed for the next step.
        fetched: What `TimeLoop.request_next` last gave.
    """

    carries: Arrays
    sums: dict[int, Arrays]
    unwritten: Values
    ahead: Values
    fetched: Arrays


class ThreadSteps:
    """One thread's steps in a round."""

    def __init__(
        self,
        config: Persistent,
        loop: Loop,
        waves: list[Wave],
        tables: LoopTables,
        time: TimeLoop,
        exchanges: list[WaveExchange],
        kept: UnitConstants,
    ) -> None:
        self.loop = loop
        self.waves = waves
        self.tables = tables
        self.time = time
        self.exchanges = exchanges
        self.pointwise = Pointwise(loop, config.vector, Reducer(config.row_layout, time.position.units.column))
        self.looks_ahead = config.looks_ahead(loop.is_backward)
        self.phases = phases_of(loop, waves, self.looks_ahead)
        self.last_phase = self.phases.in_order[-1]
        self.late_writes = self.last_phase.writes if config.writes_late else ()

        biases = loop_arrays.loaders(loop.biases, tables.biases, time.position.units)
        bias_sums = [node for node in loop.bias_sums if set(loop.graph.sources([node], ())) <= biases.keys()]
        self.biases = {node: kept.keep(x) for node, x in self.pointwise.evaluate(bias_sums, {}, biases).items()}
        kept.publish()
        self.constants = loop_arrays.load_now(loop.constants, tables.constants, time.row)

    def run(self, sum_tables: dict[int, Table]) -> None:
        time = self.time
        tables = self.tables
        resumed = map(time.resume, tables.last_carries, tables.first_carries)
        carries = tuple(tile for (tile,) in resumed)
        sums = {index: time.resume(table, None) for index, table in sum_tables.items()}
        unwritten = dict.fromkeys(self.last_phase.written if self.late_writes else (), self.pointwise.zero)
        fetched = time.fill_ring()
        ahead = self._look_ahead(time.start) if self.looks_ahead else {}

        last = threads.loop(time.start, time.stop, self._step, _Carried(carries, sums, unwritten, ahead, fetched))

        time.drain_ring()
        tables.store(self.late_writes, time.writing(time.stop - 1), last.unwritten)
        for table, tile in zip(tables.last_carries, last.carries, strict=True):
            time.leave(table, [tile])
        for index, table in sum_tables.items():
            time.leave(table, last.sums[index])
        # The gates' gradients overwrite the gates, which are zero in the padding already.
        each_write = zip(tables.writes, self.loop.writes, strict=True)
        time.zero_skipped([t for t, write in each_write if write.overwrites is None or not self.loop.is_backward])
        if self.exchanges:
            self.exchanges[-1].close()

    def _step(self, step: Array, carried: _Carried) -> _Carried:
        """The phases in turn, with an exchange between each two."""
        olds = (carry.old for carry in self.loop.carries)
        known = self.constants | carried.ahead | dict(zip(olds, carried.carries, strict=True))
        for index, exchange in enumerate(self.exchanges):
            known |= self._until_exchange(step, index, known)
            exchange.start(step)
            carried = self.time.owning(functools.partial(self._meanwhile, step, index, known, carried), carried)
            exchange.finish(step)
        return self.time.owning(functools.partial(self._after_exchanges, step, known, carried), carried)

    def _loaders(self, step: Array) -> Loaders:
        return {**self.time.inputs(step), **self.biases}

    def _evaluate(self, step: Array, index: int, nodes: list[int], known: Values) -> Values:
        """Phase `index`, from its inputs and the product before it."""
        if index > 0:
            product = self.exchanges[index - 1].collect(step)
            known = known | dict(zip(self.waves[index - 1].product, product, strict=True))
        elif not self.looks_ahead:
            self.time.await_next()
        return self.pointwise.evaluate(nodes, known, self._loaders(step))

    def _until_exchange(self, step: Array, index: int, known: Values) -> Values:
        """A phase that submits an operand. It gives what is still to be written, and what later phases need."""
        phase = self.phases.in_order[index]
        results = [*phase.written, *(node for node in phase.live if node not in known)]

        def work() -> Values:
            values = self._evaluate(step, index, [*phase.ends_with, *results], known)
            self.exchanges[index].submit(step, self._operands(self.waves[index], values))
            return {node: values[node] for node in results}

        return self.time.owning(work, dict.fromkeys(results, self.pointwise.zero))

    def _operands(self, wave: Wave, values: Values) -> list[Arrays]:
        """That of each of the wave's stages, and then that of its level, if it has one."""
        units = self.time.position.units
        operands = [self.pointwise.operand(self.loop.stages[index], values, units) for index in wave.stages]
        if wave.reductions:
            operands.append(tuple(values[tile] for node in wave.reductions for tile in self.loop.graph[node].args))
        return operands

    def _meanwhile(self, step: Array, index: int, known: Values, carried: _Carried) -> _Carried:
        """The work that the owners do while an operand travels: writing, fetching and looking ahead."""
        time = self.time
        phase = self.phases.in_order[index]
        if index == 0:
            self.tables.store(self.late_writes, time.writing(step - 1).only_if(step > time.start), carried.unwritten)
        self.tables.store(phase.writes, time.writing(step), known)
        carried = carried._replace(sums=self._added(carried.sums, phase, known))
        if index == 0:
            carried = carried._replace(fetched=time.request_next(step, carried.fetched))
        if index == len(self.exchanges) - 1 and self.looks_ahead:
            time.await_next()
            carried = carried._replace(ahead=self._look_ahead(step + 1))
        return carried

    def _after_exchanges(self, step: Array, known: Values, carried: _Carried) -> _Carried:
        """The last phase."""
        phase = self.last_phase
        values = self._evaluate(step, len(self.exchanges), [*phase.ends_with, *phase.written], known)
        if not self.exchanges:
            carried = carried._replace(fetched=self.time.request_next(step, carried.fetched))
        if not self.late_writes:
            self.tables.store(phase.writes, self.time.writing(step), values)
        return carried._replace(
            carries=tuple(values[node] for node in phase.ends_with),
            sums=self._added(carried.sums, phase, values),
            unwritten={node: values[node] for node in carried.unwritten},
        )

    def _look_ahead(self, step: Array) -> Values:
        loaders = self._loaders(step)
        loaded = {node: loaders[node]() for node in self.phases.loaded_ahead}
        return loaded | self.pointwise.evaluate(self.phases.computed_ahead, self.constants | loaded, loaders)

    def _added(self, sums: dict[int, Arrays], phase: Phase, values: Values) -> dict[int, Arrays]:
        """The sums over time, with what this phase writes."""
        sums = dict(sums)
        for index in sums.keys() & set(phase.writes):
            nodes = self.loop.writes[index].nodes
            sums[index] = tuple(total + values[node] for total, node in zip(sums[index], nodes, strict=True))
        return sums
