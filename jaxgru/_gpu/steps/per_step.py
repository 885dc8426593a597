"""The per-step driver, for weights that cannot stay on the chip: each wave is XLA's matmuls, then one kernel.

That kernel does the phase after the matmuls, and after the last wave also the first phase of the next step. A block
takes one row. It updates the sequences in place, and leaves the next wave's operands in scaled float16 (see
`scaling`), or in the call's dtype if the call is exact, or is in bfloat16 on a card that multiplies in that. The arrays
are those of `layout`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jaxgru._cell.loop import Loop, LoopResults
from jaxgru._cell.problem import Problem
from jaxgru._devices import Device
from jaxgru._gpu.lib import loop_arrays, ptx, threads
from jaxgru._gpu.lib.layout import Layout
from jaxgru._gpu.lib.loop_arrays import LoopInputs, LoopTables
from jaxgru._gpu.lib.memory import Place, Shared, Table, ceil_div, divide, launch, round_up
from jaxgru._gpu.lib.phases import Phase, phases_of
from jaxgru._gpu.lib.pointwise import Pointwise, Values
from jaxgru._gpu.lib.reducing import Partial, Reducer, Reduction, RowLayout
from jaxgru._gpu.lib.waves import Wave, waves_of
from jaxgru._gpu.steps.stage_matmul import VECTOR, BlockMatmul, StageMatmul, by_one_thread
from jaxgru._xla import scan_driver

MAX_WIDTH = 4096  # One block holds a row.
_UNROLLED_STAGES = 8


@dataclass(frozen=True)
class PerStep:
    exact: bool = False

    def __str__(self) -> str:
        return f"the {'exact ' * self.exact}per-step kernel"

    def microseconds(self, problem: Problem, device: Device, backward: bool) -> float:
        """One step's time, by a fit to an H200 that is mostly within 20%. Only its order among kernels matters."""
        for_each_weight, for_each_multiplication = (1e-6, 4e-8) if self.exact else (5e-7, 1.2e-9)
        total = 0.0
        for stage in problem.cell.stages:
            columns = problem.sets * stage.gates * stage.gate_width
            weights = columns * stage.weight_rows
            matmul = weights * (for_each_weight + for_each_multiplication * problem.rows)
            pointwise = 4e-6 * columns * problem.rows
            total += 6 + (matmul + pointwise) * 132 / device.sms
        return total


class _Updated(NamedTuple):
    """The arrays that every launch updates in place, or their refs.

    Attributes:
        step: For each row, the step of the pass that is under way.
        row_largest: For each of the latest wave's operands, the magnitude by which each row was scaled, if it was.
        live: For each row, the tiles that the latest phase has left for later ones.
    """

    step: Any
    row_largest: list[Any]
    live: Any
    written: list[Any]
    last_carries: list[Any]


class _Scratch(NamedTuple):
    """Shared memory in which the warps meet: to scale each operand, and for any reductions."""

    largest: list[Any]
    boards: Any


def _warps(loop: Loop) -> int:
    return 4 * ceil_div(loop.cell.widest, 128 * VECTOR)


def _row_layout(loop: Loop) -> RowLayout:
    return RowLayout(VECTOR, span=32 * VECTOR, width=_warps(loop) * 32 * VECTOR)


def _boards_shape(loop: Loop) -> ShapeDtypeStruct | None:
    """Two boards, with room for two words from every thread."""
    return ShapeDtypeStruct((2, 2 * 32 * _warps(loop)), jnp.float32) if loop.cell.has_reductions else None


def _reducer(loop: Loop, column: Array, boards: jax.Ref) -> Reducer:
    """The boards are used in turn, so a reduction's barrier also protects the board of the one before."""
    turns = itertools.cycle(range(2))

    def across(reduction: Reduction, partial: Partial) -> Partial:
        board = Shared.of(boards).moved(next(turns))
        for place, value in reduction.board_entries(partial, column):
            board.moved(0, place).store(value, reduction.lane(column) == 0)
        ptx.sync_block()
        return reduction.of_group(lambda place: board.moved(0, place).load(1), column)

    return Reducer(_row_layout(loop), column, across)


def run(config: PerStep, loop: Loop) -> LoopResults:
    layout = Layout.of(loop.reads[0].array, loop.descending)
    matmuls = [
        (BlockMatmul if stage.matmul.groups > 1 else StageMatmul)(loop, stage, layout.rows, config.exact)
        for stage in loop.stages
    ]
    waves = waves_of(loop)
    phases = phases_of(loop, waves, looks_ahead=False).in_order
    by_wave = [[matmuls[index] for index in wave.stages] for wave in waves]
    inputs = LoopInputs.of(loop)
    warps = _warps(loop)

    def after_wave(index: int) -> Callable[[list[Array], _Updated], tuple[list[Array], _Updated]]:
        """The launch that takes this wave's products to the next wave's operands."""
        following = by_wave[(index + 1) % len(waves)]

        @jax.jit  # There is one trace and one kernel for all the unrolled steps.
        def launch_once(products: list[Array], updated: _Updated) -> tuple[list[Array], _Updated]:
            updated, operands = launch(
                functools.partial(_kernel, loop, layout, phases, waves, matmuls, index),
                (products, [matmul.largest for matmul in by_wave[index]], inputs),
                updated,
                [matmul.operand_shape for matmul in following],
                _Scratch([ShapeDtypeStruct((warps,), jnp.float32)] * len(following), _boards_shape(loop)),
                name=f"jaxgru_{loop.cell.name.lower()}_per_step_{'backward' if loop.is_backward else 'forward'}",
                clusters=layout.sets * layout.rows,
                blocks=1,
                warps=warps,
                exact=config.exact,
            )
            return operands, updated

        return launch_once

    launches = [after_wave(index) for index in range(len(waves))]

    def one_step(_: Array, state: tuple[list[Array], _Updated]) -> tuple[list[Array], _Updated]:
        operands, updated = state
        for of_wave, launch_once in zip(by_wave, launches, strict=True):
            products = [matmul(operand) for matmul, operand in zip(of_wave, operands, strict=True)]
            operands, updated = launch_once(products, updated)
        return operands, updated

    # The first phase of the first step is the end of a step -1, whose own results are not used.
    no_products = [_empty(jax.eval_shape(matmul, matmul.operand_shape)) for matmul in by_wave[-1]]
    start = launches[-1](no_products, _before_the_first_step(loop, layout, phases, waves, matmuls[0].is_scaled))
    unroll = ceil_div(_UNROLLED_STAGES, len(matmuls))
    _, updated = lax.fori_loop(0, layout.steps, one_step, start, unroll=unroll)

    written = tuple(updated.written)
    sums = scan_driver.sums_of(loop, written)
    # XLA would put off the sums, and keep the gradients for them while their narrow copy is in use.
    if sums is not None:
        sums, written = lax.optimization_barrier((sums, written))
    return LoopResults(tuple(updated.last_carries), written, sums)


def _empty(shape: ShapeDtypeStruct) -> Array:
    """The reshape gives its type the current mesh, as a kernel's results have. Else a launch would be traced twice."""
    return lax.empty((1, *shape.shape), shape.dtype).reshape(shape.shape)


def _live_width(loop: Loop) -> int:
    return round_up(loop.cell.widest, VECTOR)


def _before_the_first_step(
    loop: Loop, layout: Layout, phases: list[Phase], waves: list[Wave], is_scaled: bool
) -> _Updated:
    rows = layout.sets, layout.rows
    most_live = max(len(phase.live) for phase in phases)
    most_operands = max(len(wave.stages) for wave in waves)
    one_number = ShapeDtypeStruct((*rows, 1), jnp.float32)
    each_write = zip(loop_arrays.overwritten_arrays(loop), loop_arrays.written_shapes(loop), strict=True)
    return _Updated(
        step=jnp.full((*rows, 1), -1, jnp.int32),
        row_largest=[_empty(one_number) if is_scaled else None for _ in range(most_operands)],
        live=_empty(ShapeDtypeStruct((*rows, most_live * _live_width(loop)), jnp.float32)) if most_live else None,
        written=[_empty(shape) if array is None else array for array, shape in each_write],
        last_carries=list(map(_empty, loop_arrays.carry_shapes(loop))),
    )


def _kernel(
    loop: Loop,
    layout: Layout,
    phases: list[Phase],
    waves: list[Wave],
    matmuls: list[StageMatmul],
    index: int,
    thread: threads.Thread,
    refs: tuple[list[jax.Ref], list[Any], LoopInputs],
    updated: _Updated,
    operand_refs: list[jax.Ref],
    scratch: _Scratch,
) -> None:
    """The work after wave `index`. It loads all that it needs before it stores anything."""
    product_refs, largest_refs, inputs = refs
    tables = LoopTables(loop, VECTOR, inputs, updated.written, updated.last_carries)
    column = (thread.warp * 32 + thread.lane) * VECTOR
    pointwise = Pointwise(loop, VECTOR, _reducer(loop, column, scratch.boards))
    row = Place(thread.cluster, column, loop.cell.widest - column)
    units = row._replace(row=divide(row.row, layout.rows)[0])
    step = Table.of_flags(updated.step).load_tile(row)

    def at(step: Array) -> Place:
        """The thread's place in a sequence, which is empty outside the pass."""
        inside = jnp.minimum(jnp.maximum(step, 0), layout.steps - 1)
        return row._replace(row=layout.start(row.row) + inside * layout.stride).only_if(step == inside)

    def live_table(phase: Phase) -> Table:
        return Table(updated.live, _live_width(loop), VECTOR, range(len(phase.live) * _live_width(loop)))

    def evaluate(phase: Phase, known: Values, place: Place) -> Values:
        loaders = loop_arrays.loaders(loop.reads, tables.reads, place)
        loaders |= loop_arrays.loaders(loop.constants, tables.constants, row)
        loaders |= loop_arrays.loaders(loop.biases, tables.biases, units)
        return pointwise.evaluate([*phase.ends_with, *phase.written, *phase.live], known, loaders)

    before = phases[index]
    phase = phases[index + 1]
    known: Values = {}
    for i, stage in enumerate(waves[index].stages):
        largest = None if largest_refs[i] is None else tables.table(largest_refs[i], matmuls[stage].product_width)
        product = matmuls[stage].read(product_refs[i], updated.row_largest[i], largest, row, units)
        known.update(zip(loop.stages[stage].product, product, strict=True))
    if before.live:
        known.update(zip(before.live, live_table(before).load(row), strict=True))
    place = at(step)
    values = evaluate(phase, known, place)

    ends_the_step = index == len(waves) - 1
    if ends_the_step:
        known = {}
        for carry, first in zip(loop.carries, tables.first_carries, strict=True):
            start = pointwise.zero if first is None else first.load_tile(row.only_if(step < 0))
            known[carry.old] = jnp.where(step < 0, start, values[carry.new])
        next_place = at(step + 1)
        next_values = evaluate(phases[0], known, next_place)
        # XLA offers the memory of a program's results to the arrays that a kernel writes first. The first phase writes
        # the operands, which live longest, so they make the most of it.
        tables.store(phases[0].writes, next_place, next_values)
        tables.store(phase.writes, place, values)
        for carry, last in zip(loop.carries, tables.last_carries, strict=True):
            last.store(row.only_if(step == layout.steps - 1), [values[carry.new]])
        phase = phases[0]
        values = next_values
    else:
        tables.store(phase.writes, place, values)

    if phase.live:
        live_table(phase).store(row, [values[node] for node in phase.live])
    for i, stage in enumerate(waves[(index + 1) % len(waves)].stages):
        operand = pointwise.operand(loop.stages[stage], values, units)
        matmuls[stage].write(operand_refs[i], updated.row_largest[i], operand, row, thread, scratch.largest[i])
    if ends_the_step:
        Table(updated.step, 1, 1).store(by_one_thread(row), [step + 1])  # Every warp has read it by now.
