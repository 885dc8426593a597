"""The tiled driver, for many rows of a wide state on Hopper: each stage of each step is one kernel, matmul included.

A block takes a tile of 64 rows and 64 units through the stage's matmul, and then through the pointwise work that
`row_work` describes. The loads for that work are under way while the matmul runs. No block holds a whole row, so an
operand has a float16 scale for each row of each tile, and a cell may have no reduction.

This driver is compiled and emulated, but has not run on a card, so `kernels.choose` never picks it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jaxgru._cell.loop import Loop, LoopResults, Stage
from jaxgru._cell.problem import Arrays
from jaxgru._gpu.lib import scaling, threads
from jaxgru._gpu.lib.layout import Layout
from jaxgru._gpu.lib.loop_arrays import LoopInputs, LoopTables
from jaxgru._gpu.lib.memory import Place, Shared, Table, ceil_div, divide, launch, lookup, round_up
from jaxgru._gpu.lib.pointwise import Pointwise
from jaxgru._gpu.lib.tile_product import LAUNCHED_WARPS, TILE_ROWS, WORKING_WARPS, TileProduct
from jaxgru._gpu.lib.waves import Wave
from jaxgru._gpu.steps.row_work import VECTOR, CutLoop, RowArrays, RowWork, empty

TILE_UNITS = 64
_LANES = TILE_UNITS // VECTOR  # So many threads share a row of a tile.
_ROWS_AT_ONCE = 32 * WORKING_WARPS // _LANES
_UNROLLED_STAGES = 8


@dataclass(frozen=True)
class TiledStep:
    """How the tiled driver divides its work.

    Attributes:
        cluster: The tiles of rows and the tiles of units in a cluster. Its blocks share what they fetch from L2.
        rows_ahead: For how many of its four rows a thread loads the sequences before the matmul. Each takes registers.
    """

    cluster: tuple[int, int] = (2, 2)
    rows_ahead: int = 4

    def __str__(self) -> str:
        return "the tiled per-step kernel"


class _Grid(NamedTuple):
    """The tiles of one set of weights, in whole clusters."""

    row_tiles: int
    unit_tiles: int

    @classmethod
    def of(cls, config: TiledStep, cut: CutLoop) -> _Grid:
        row_tiles = ceil_div(cut.layout.rows, TILE_ROWS)
        return cls(round_up(row_tiles, config.cluster[0]), round_up(_chunks(cut.loop.cell.widest), config.cluster[1]))


class _Operand(NamedTuple):
    """A stage's operand, as `TileProduct` takes it. A row is (tiles, parts, units), and a tile is a chunk of K."""

    values: Any
    factors: Any


class _Weights(NamedTuple):
    """A stage's weights in scaled float16, with a row for each set, tile, part of the product and unit."""

    values: Any
    largest: Any


class _Updated(NamedTuple):
    """The arrays that every launch updates in place. `step` has each block's count of the pass's steps."""

    step: Any
    arrays: RowArrays


def _chunks(width: int) -> int:
    """The number of tiles for so many units. Pallas' pipeline needs at least two."""
    return max(ceil_div(width, TILE_UNITS), 2)


def _operand_shapes(loop: Loop, stage: Stage, layout: Layout, grid: _Grid) -> _Operand:
    rows = layout.sets * grid.row_tiles * TILE_ROWS
    chunks = _chunks(loop.operand_width(stage))
    return _Operand(
        values=ShapeDtypeStruct((rows, chunks * len(stage.operand) * TILE_UNITS), jnp.float16),
        factors=ShapeDtypeStruct((chunks, rows), jnp.float32),
    )


def _weights(loop: Loop, stage: Stage, grid: _Grid) -> _Weights:
    depth = _chunks(loop.operand_width(stage)) * TILE_UNITS
    outputs = grid.unit_tiles * TILE_UNITS
    operand_width = outputs if loop.is_backward else depth
    gate_width = depth if loop.is_backward else outputs
    padded = stage.matmul._replace(operand_width=operand_width, gate_width=gate_width)
    (w,), largest = scaling.narrow_weights(stage.weights, stage.matmul, padded, loop.is_backward)

    w = w.reshape(len(w), -1, TILE_UNITS, stage.matmul.gates, gate_width // TILE_UNITS, TILE_UNITS)
    sets, operand_tile, operand_unit, gate, gate_tile, gate_unit = range(6)
    of_operand = operand_tile, operand_unit
    of_gates = gate_tile, gate, gate_unit
    order = (*of_operand, *of_gates) if loop.is_backward else (*of_gates, *of_operand)
    return _Weights(w.transpose(sets, *order).reshape(-1, depth * len(stage.operand)), largest)


def run(config: TiledStep, loop: Loop) -> LoopResults:
    """Takes a loop without reductions, whose stages are dense and have at most four gates each."""
    assert not loop.cell.has_reductions
    assert all(stage.matmul.groups == 1 and stage.matmul.gates <= 4 for stage in loop.stages)
    cut = CutLoop.of(loop, [Wave((i,), (), stage.operand, stage.product) for i, stage in enumerate(loop.stages)])
    layout = cut.layout
    grid = _Grid.of(config, cut)
    operand_shapes = [_operand_shapes(loop, stage, layout, grid) for stage in loop.stages]
    inputs = LoopInputs.of(loop)
    all_blocks = layout.sets * grid.row_tiles * grid.unit_tiles
    tiers, blocks = config.cluster

    def of_stage(index: int) -> Callable[[_Operand, _Updated], tuple[_Operand, _Updated]]:
        """The launch that takes this stage's operand to the next stage's."""
        stage = loop.stages[index]
        weights = _weights(loop, stage, grid)

        @jax.jit  # There is one trace and one kernel for all the unrolled steps.
        def launch_once(operand: _Operand, updated: _Updated) -> tuple[_Operand, _Updated]:
            updated, operand = launch(
                functools.partial(_kernel, config, cut, index),
                (operand, weights, inputs),
                updated,
                operand_shapes[(index + 1) % len(loop.stages)],
                TileProduct.sums_shape(len(stage.product) * TILE_UNITS),
                name=f"jaxgru_{loop.cell.name.lower()}_tiled_{'backward' if loop.is_backward else 'forward'}",
                clusters=all_blocks // (tiers * blocks),
                tiers=tiers,
                blocks=blocks,
                warps=LAUNCHED_WARPS,
            )
            return operand, updated

        return launch_once

    launches = [of_stage(index) for index in range(len(loop.stages))]

    def one_step(_: Array, state: tuple[_Operand, _Updated]) -> tuple[_Operand, _Updated]:
        for launch_once in launches:
            state = launch_once(*state)
        return state

    updated = _Updated(jnp.full((all_blocks, 1), -1, jnp.int32), RowArrays.before_the_first_step(cut))
    start = launches[-1](_Operand(*map(empty, operand_shapes[-1])), updated)
    _, updated = lax.fori_loop(0, layout.steps, one_step, start, unroll=ceil_div(_UNROLLED_STAGES, len(launches)))
    return updated.arrays.results(loop)


class _Tile(NamedTuple):
    """A block's tile: its set of weights, and its position among that set's tiles."""

    weight_set: Array
    row: Array
    unit: Array

    @classmethod
    def of(cls, config: TiledStep, grid: _Grid, thread: threads.Thread) -> _Tile:
        tiers, blocks = config.cluster
        rest, unit_cluster = divide(thread.cluster, grid.unit_tiles // blocks)
        weight_set, row_cluster = divide(rest, grid.row_tiles // tiers)
        tier, block = divide(thread.block, blocks)
        return cls(weight_set, row_cluster * tiers + tier, unit_cluster * blocks + block)


def _kernel(
    config: TiledStep,
    cut: CutLoop,
    index: int,
    thread: threads.Thread,
    refs: tuple[_Operand, _Weights, LoopInputs],
    updated: _Updated,
    next_operand: _Operand,
    sums: jax.Ref,
) -> None:
    """The matmul of stage `index`, and the work after it."""
    loop = cut.loop
    stage = loop.stages[index]
    next_stage = loop.stages[(index + 1) % len(loop.stages)]
    operand, weights, inputs = refs
    grid = _Grid.of(config, cut)
    tile = _Tile.of(config, grid, thread)
    product = TileProduct(
        operand.values,
        operand.factors,
        weights.values,
        sums,
        row_tile=tile.weight_set * grid.row_tiles + tile.row,
        column_tile=tile.weight_set * grid.unit_tiles + tile.unit,
        cluster=config.cluster,
    )

    def around(multiply: Callable[[], None]) -> None:
        tables = LoopTables(loop, VECTOR, inputs, updated.arrays.written, updated.arrays.last_carries)
        pointwise = Pointwise(loop, VECTOR)
        first_row, lane = divide(32 * thread.warp + thread.lane, _LANES)
        column = tile.unit * TILE_UNITS + lane * VECTOR
        block = product.row_tile * grid.unit_tiles + tile.unit
        step = lookup(updated.step, block)

        def work_on(row_in_tile: Array) -> RowWork:
            row_in_set = tile.row * TILE_ROWS + row_in_tile
            row = tile.weight_set * cut.layout.rows + jnp.minimum(row_in_set, cut.layout.rows - 1)
            place = Place(row, column, loop.cell.widest - column).only_if(row_in_set < cut.layout.rows)
            return RowWork(cut, index, tables, updated.arrays.live, pointwise, place, step)

        rows = [first_row + offset for offset in range(0, TILE_ROWS, _ROWS_AT_ONCE)]
        works = list(map(work_on, rows))
        for work in works[: config.rows_ahead]:
            work.load_ahead()

        multiply()

        # A thread's first row exists if any of its rows does.
        largest = tables.table(weights.largest, loop.product_width(stage)).load(works[0].units)
        weight_factors = [scaling.factors(magnitude)[1] for magnitude in largest]
        for row, work in zip(rows, works, strict=True):
            first_part = Shared.of(sums).moved(row, lane * VECTOR)
            parts = [first_part.moved(0, i * TILE_UNITS).load(VECTOR) * x for i, x in enumerate(weight_factors)]
            values = work.finish(dict(zip(stage.product, parts, strict=True)))
            tiles = pointwise.operand(next_stage, values, work.units)
            _store_operand(next_operand, tiles, product.row_tile * TILE_ROWS + row, tile.unit, lane)
        if works[0].ends_the_step:  # Every warp read the count before the matmul.
            by_one_thread = Place(block, jnp.int32(0), 1 - first_row - lane)
            Table(updated.step, 1, 1).store(by_one_thread, [step + 1])

    threads.with_product(product, around)


def _store_operand(operand: _Operand, tiles: Arrays, row: Array, chunk: Array, lane: Array) -> None:
    """Stores a thread's units of a chunk. A narrow operand has fewer chunks than the grid has tiles of units."""
    exists = chunk < operand.factors.shape[0]
    pieces, factor = scaling.narrow_row(tiles, _LANES, pieces=1)
    depth = len(tiles) * TILE_UNITS
    place = Place(row, chunk * depth + lane * VECTOR, jnp.int32(VECTOR))
    Table(operand.values, TILE_UNITS, VECTOR, range(depth)).store(place.only_if(exists), [piece for (piece,) in pieces])
    Table(operand.factors, 1, 1, range(1)).store(Place(chunk, row, 1 - lane).only_if(exists), [factor])
