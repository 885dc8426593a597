"""The persistent driver: all of a loop's steps, with their pointwise work and their matmuls, in one launch."""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxgru._cell.cell import Matmul
from jaxgru._cell.loop import Loop, LoopResults, Stage
from jaxgru._gpu.lib import loop_arrays, threads
from jaxgru._gpu.lib.layout import Layout
from jaxgru._gpu.lib.loop_arrays import LoopInputs, LoopTables
from jaxgru._gpu.lib.memory import ceil_div, divide, launch, lookup
from jaxgru._gpu.lib.waves import Wave, waves_of
from jaxgru._gpu.persistent import groups, sections
from jaxgru._gpu.persistent.config import Persistent, StageScratch
from jaxgru._gpu.persistent.exchange import Exchange, Exchanging, StageContext, UnitConstants, WaveContext, WaveExchange
from jaxgru._gpu.persistent.groups import Round
from jaxgru._gpu.persistent.levels import BoardContext, Level, LevelExchange, across_warps
from jaxgru._gpu.persistent.prefetch import Ring
from jaxgru._gpu.persistent.schedule import Schedule
from jaxgru._gpu.persistent.thread_steps import ThreadSteps
from jaxgru._gpu.persistent.time_loop import TimeLoop
from jaxgru._gpu.persistent.weights import Packed
from jaxgru._xla.scan_driver import with_sums_ahead

# The next four hold arrays or shapes outside the kernel, and refs inside it.


class _Inputs(NamedTuple):
    loop: LoopInputs
    weights: list[Packed]
    schedule: Schedule | None


class _Updated(NamedTuple):
    overwritten: list[Any]
    counters: Any


class _Outputs(NamedTuple):
    written: list[Any]
    last_carries: list[Any]
    sums: Any
    mailboxes: list[Any]
    boards: dict[int, Any]


class _Scratch(NamedTuple):
    stages: list[StageScratch]
    kept: Any
    ring: Any
    boards: dict[int, StageScratch]


def run(config: Persistent, loop: Loop) -> LoopResults:
    loop = with_sums_ahead(loop)
    waves = waves_of(loop, across_warps(loop, config.row_layout))
    levels = {i: Level.of(loop, wave.reductions, config.row_layout) for i, wave in enumerate(waves) if wave.reductions}
    backward = loop.is_backward
    layout = Layout.of(loop.reads[0].array, loop.descending)
    group_count = layout.sets * ceil_div(layout.rows, config.rows)

    weights, mailboxes, stage_scratch, boards, board_scratch = [], [], [], {}, {}
    if isinstance(config, Exchanging):
        weights = [_packed(config, loop, stage) for stage in loop.stages]
        mailboxes = [config.mailbox(stage.matmul, backward, group_count) for stage in loop.stages]
        stage_scratch = config.stage_scratch(_matmuls(config, loop), backward)
        boards = {i: config.board_mailbox(level.board_words, group_count) for i, level in levels.items()}
        board_scratch = {i: config.board_scratch(level.board_words) for i, level in levels.items()}
    schedule = None
    if config.skips and loop.valid is not None:
        schedule = Schedule.of(loop.valid, layout, config.rows)
    overwritten = loop_arrays.overwritten_arrays(loop)
    new = [shape if x is None else None for shape, x in zip(loop_arrays.written_shapes(loop), overwritten, strict=True)]
    ring = Ring.scratch(loop, config.vector, 32 * config.owner_warps, config.ring_steps)
    grid = config.grid(group_count * config.sections)

    updated, outputs = launch(
        functools.partial(_kernel, config, loop, waves, levels, layout),
        _Inputs(LoopInputs.of(loop), weights, schedule),
        _Updated(overwritten, groups.counters(group_count) if config.meets_by_ticket else None),
        _Outputs(new, loop_arrays.carry_shapes(loop), _sums_shape(loop), mailboxes, boards),
        _Scratch(stage_scratch, config.kept_scratch(loop.cell, backward), ring, board_scratch),
        name=f"jaxgru_{loop.cell.name.lower()}_{config.prefix}{'backward' if backward else 'forward'}",
        clusters=grid.clusters,
        blocks=grid.blocks,
        warps=config.warps,
        exact=config.exact,
    )
    return LoopResults(tuple(outputs.last_carries), _written(updated, outputs), outputs.sums)


def _matmuls(config: Persistent, loop: Loop) -> list[Matmul]:
    """The stages as one group of blocks sees them."""
    return [sections.of_matmul(stage.matmul, config.sections) for stage in loop.stages]


def _packed(config: Exchanging, loop: Loop, stage: Stage) -> Packed:
    count = config.sections
    weights = sections.apart(stage.weights, stage.matmul.gate_width, count)
    values, largest = config.pack(weights, sections.of_matmul(stage.matmul, count), loop.is_backward)
    return Packed(values, sections.together(largest, loop.product_width(stage), count))


def _written(updated: _Updated, outputs: _Outputs) -> tuple[Any, ...]:
    return tuple(new if old is None else old for old, new in zip(updated.overwritten, outputs.written, strict=True))


def _sums_columns(loop: Loop) -> dict[int, range]:
    """For each write that is summed, its columns in `LoopResults.sums`."""
    sizes = {i: len(write.nodes) * write.width for i, write in enumerate(loop.writes) if write.is_summed}
    bounds = itertools.pairwise(itertools.accumulate(sizes.values(), initial=0))
    return {i: range(*pair) for i, pair in zip(sizes, bounds, strict=True)}


def _sums_shape(loop: Loop) -> ShapeDtypeStruct | None:
    columns = sum(map(len, _sums_columns(loop).values()))
    return ShapeDtypeStruct((*loop.first_state.shape[:-1], columns), jnp.float32) if columns else None


def _kernel(
    config: Persistent,
    loop: Loop,
    waves: list[Wave],
    levels: dict[int, Level],
    layout: Layout,
    thread: threads.Thread,
    inputs: _Inputs,
    updated: _Updated,
    outputs: _Outputs,
    scratch: _Scratch,
) -> None:
    tables = LoopTables(loop, config.vector, inputs.loop, _written(updated, outputs), outputs.last_carries)
    sums = {i: tables.table(outputs.sums, loop.writes[i].width, columns) for i, columns in _sums_columns(loop).items()}

    def steps_of(group: Array) -> Array | int:
        return layout.steps if inputs.schedule is None else lookup(inputs.schedule.steps, group)

    def run_round(round: Round) -> None:
        time = TimeLoop(config, loop, layout, tables, round, scratch.ring, inputs.schedule)
        kept = UnitConstants(scratch.kept, time.position, config.vector)

        def of_stage(config: Exchanging, index: int, is_last: bool) -> Exchange:
            stage = loop.stages[index]
            matmuls = _matmuls(config, loop)
            resident = config.resident_by_stage(matmuls, loop.is_backward)
            context = StageContext(
                config=config,
                matmul=matmuls[index],
                backward=loop.is_backward,
                is_last=is_last,
                resident=resident[index],
                position=time.position,
                weights=inputs.weights[index].values,
                largest=tables.table(inputs.weights[index].largest, loop.product_width(stage)),
                scratch=scratch.stages[index],
                constants=kept,
                mailbox=outputs.mailboxes[index],
            )
            return config.exchange(context)

        def of_level(config: Exchanging, number: int, is_last: bool) -> LevelExchange:
            context = BoardContext(
                words=levels[number].board_words,
                is_last=is_last,
                thread=time.position.thread,
                row=time.position.row,
                scratch=scratch.boards[number],
                mailbox=outputs.boards[number],
            )
            return LevelExchange(levels[number], config.board(context), time.position.units.column)

        def of_wave(number: int, wave: Wave) -> WaveExchange:
            assert isinstance(config, Exchanging)
            is_last = number == len(waves) - 1
            last_stage = wave.stages[-1] if is_last and not wave.reductions else None
            members: list[Exchange | LevelExchange] = [of_stage(config, i, i == last_stage) for i in wave.stages]
            if wave.reductions:
                members.append(of_level(config, number, is_last))
            return config.wave(members, WaveContext(number, len(waves), loop.is_backward, round))

        exchanges = list(itertools.starmap(of_wave, enumerate(waves)))
        ThreadSteps(config, loop, waves, tables, time, exchanges, kept).run(sums)

    if config.meets_by_ticket:
        group = groups.Group(config.blocks, len(waves), layout.steps, steps_of)
        groups.run(run_round, thread, group, updated.counters, scratch.stages[0].sums)
    else:
        thread = config.in_group(thread)
        number, section = divide(thread.cluster, config.sections)
        run_round(Round(thread._replace(cluster=number), 0, steps_of(number), section=section))
