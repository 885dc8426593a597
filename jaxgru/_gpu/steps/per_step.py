"""The per-step driver, for weights that cannot stay on the chip: each wave is XLA's matmuls, then one kernel.

That kernel does the pointwise work, as `row_work` says. A block takes one row. It updates the sequences in place, and
leaves the next wave's operands in scaled float16 (see `scaling`). They stay in the call's dtype if the call is exact,
or if it is in bfloat16 on a card that multiplies in that.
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
from jaxgru._gpu.lib import ptx, threads
from jaxgru._gpu.lib.loop_arrays import LoopInputs, LoopTables
from jaxgru._gpu.lib.memory import Place, Shared, Table, ceil_div, launch
from jaxgru._gpu.lib.pointwise import Pointwise, Values
from jaxgru._gpu.lib.reducing import Partial, Reducer, Reduction, RowLayout
from jaxgru._gpu.lib.waves import waves_of
from jaxgru._gpu.steps.row_work import VECTOR, CutLoop, RowArrays, RowWork, empty
from jaxgru._gpu.steps.stage_matmul import BlockMatmul, StageMatmul, by_one_thread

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
    """

    step: Any
    row_largest: list[Any]
    arrays: RowArrays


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
    cut = CutLoop.of(loop, waves_of(loop))
    layout = cut.layout
    matmuls = [
        (BlockMatmul if stage.matmul.groups > 1 else StageMatmul)(loop, stage, layout.rows, config.exact)
        for stage in loop.stages
    ]
    by_wave = [[matmuls[index] for index in wave.stages] for wave in cut.waves]
    inputs = LoopInputs.of(loop)._replace(first_carries=(None,) * len(loop.carries))  # They are in `RowArrays`.
    warps = _warps(loop)

    def after_wave(index: int) -> Callable[[list[Array], _Updated], tuple[list[Array], _Updated]]:
        """The launch that takes this wave's products to the next wave's operands."""
        following = by_wave[(index + 1) % len(by_wave)]

        @jax.jit  # There is one trace and one kernel for all the unrolled steps.
        def launch_once(products: list[Array], updated: _Updated) -> tuple[list[Array], _Updated]:
            updated, operands = launch(
                functools.partial(_kernel, cut, matmuls, index),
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

    launches = [after_wave(index) for index in range(len(by_wave))]

    def one_step(_: Array, state: tuple[list[Array], _Updated]) -> tuple[list[Array], _Updated]:
        operands, updated = state
        for of_wave, launch_once in zip(by_wave, launches, strict=True):
            products = [matmul(operand) for matmul, operand in zip(of_wave, operands, strict=True)]
            operands, updated = launch_once(products, updated)
        return operands, updated

    no_products = [empty(jax.eval_shape(matmul, matmul.operand_shape)) for matmul in by_wave[-1]]
    start = launches[-1](no_products, _before_the_first_step(cut, matmuls[0].is_scaled))
    unroll = ceil_div(_UNROLLED_STAGES, len(matmuls))
    _, updated = lax.fori_loop(0, layout.steps, one_step, start, unroll=unroll)
    return updated.arrays.results(loop)


def _before_the_first_step(cut: CutLoop, is_scaled: bool) -> _Updated:
    one_number = ShapeDtypeStruct((cut.layout.sets, cut.layout.rows, 1), jnp.float32)
    most_operands = max(len(wave.stages) for wave in cut.waves)
    return _Updated(
        step=jnp.full(one_number.shape, -1, jnp.int32),
        row_largest=[empty(one_number) if is_scaled else None for _ in range(most_operands)],
        arrays=RowArrays.before_the_first_step(cut),
    )


def _kernel(
    cut: CutLoop,
    matmuls: list[StageMatmul],
    index: int,
    thread: threads.Thread,
    refs: tuple[list[jax.Ref], list[Any], LoopInputs],
    updated: _Updated,
    operand_refs: list[jax.Ref],
    scratch: _Scratch,
) -> None:
    """The work after wave `index`."""
    loop = cut.loop
    product_refs, largest_refs, inputs = refs
    tables = LoopTables(loop, VECTOR, inputs, updated.arrays.written, updated.arrays.carries)
    column = (thread.warp * 32 + thread.lane) * VECTOR
    pointwise = Pointwise(loop, VECTOR, _reducer(loop, column, scratch.boards))
    row = Place(thread.cluster, column, loop.cell.widest - column)
    step = Table.of_flags(updated.step).load_tile(row)
    work = RowWork(cut, index, tables, updated.arrays.live, pointwise, row, step)

    products: Values = {}
    for i, stage in enumerate(cut.waves[index].stages):
        largest = None if largest_refs[i] is None else tables.table(largest_refs[i], matmuls[stage].product_width)
        product = matmuls[stage].read(product_refs[i], updated.row_largest[i], largest, row, work.units)
        products.update(zip(loop.stages[stage].product, product, strict=True))
    values = work.finish(products)

    for i, stage in enumerate(cut.waves[(index + 1) % len(cut.waves)].stages):
        operand = pointwise.operand(loop.stages[stage], values, work.units)
        matmuls[stage].write(
            operand_refs[i], updated.row_largest[i], operand, row, work.units, thread, scratch.largest[i]
        )
    if work.ends_the_step:
        Table(updated.step, 1, 1).store(by_one_thread(row), [step + 1])  # Every warp has read it by now.
