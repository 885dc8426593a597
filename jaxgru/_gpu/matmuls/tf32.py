"""A narrow float32 layer's projection in one launch, and its three gradients in another.

XLA takes six launches for these gradients, computes columns of a GRU's that nobody wants, and spends most of a layer's
compile time on tuning them. The weights' gradients are small and have a very long K, so each block takes a
share of the rows, and XLA adds up the shares. With a `Packing`, both kernels take only the rows that are not padding.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxgru._cell.cell import Cell, Gates
from jaxgru._cell.problem import Problem
from jaxgru._devices import Device
from jaxgru._gpu.lib import threads
from jaxgru._gpu.lib.memory import ceil_div, divide, launch, lookup, shared_bytes
from jaxgru._gpu.matmuls import tf32_block
from jaxgru._gpu.matmuls.arrays import MatmulPrimals, MatmulTangents
from jaxgru._gpu.matmuls.packing import Packing
from jaxgru._gpu.matmuls.tf32_block import SIDE, STEP_K, Window, pick

MAX_SHARE = 2**15  # Rows in one sum of a weight's gradient. The tensor cores round sums towards zero, which adds up.


def _fills_blocks(size: int) -> bool:
    """Whether at most a quarter of the blocks along a side of this size is padding."""
    return 4 * size >= 3 * SIDE * _squares(size)


def suits(problem: Problem) -> bool:
    """Whether the kernels can match XLA's matmuls on a float32 problem."""
    cell = problem.cell
    if cell.has_blocks:
        return False
    # A later stage's gates start within a row, at a column that must be aligned as the row is.
    is_aligned = len(cell.stages) <= 1 or cell.input_width % tf32_block.VECTOR == 0
    return all(map(_fills_blocks, cell.widths)) and max(problem.features or 0, cell.widest) <= 2 * SIDE and is_aligned


def is_narrow(problem: Problem) -> bool:
    return problem.cell.widest <= SIDE and _fills_blocks(problem.features or 0)


def _blocks_on_an_sm(device: Device) -> int:
    """An SM has registers for two blocks. One with 99 KiB of shared memory holds only one."""
    return 2 if 2 * shared_bytes(tf32_block.RING) <= device.shared_memory else 1


def shares(squares: int, k: int, other_squares: int, other_k: int, device: Device) -> int:
    """How many blocks share the long K of each of these squares, in a launch with others that take one block each."""
    at_once = _blocks_on_an_sm(device) * device.sms

    def duration(count: int) -> float:
        """In steps of a block. Two on one SM slow each other. Long blocks end unevenly, and many add up slowly."""
        blocks = squares * count
        steps = ceil_div(k, count * STEP_K)
        other_steps = other_k / STEP_K if other_squares else 0
        if_spread_evenly = (blocks * steps + other_squares * other_steps) / at_once
        slowdown = 1.4 if min(blocks + other_squares, at_once) > device.sms else 1
        return slowdown * max(steps, other_steps, if_spread_evenly) + 0.1 * steps + 0.04 * blocks

    fewest = ceil_div(k, MAX_SHARE)
    return min(range(fewest, max(fewest, at_once // squares) + 1), key=duration)


def _valid_rows(packing: Packing | None, weight_set: Array, rows: int) -> tuple[Any, jax.Ref | None]:
    """In a kernel, how many of a set's rows count, and their order."""
    return (rows, None) if packing is None else (lookup(packing.counts, weight_set), packing.order)


def _squares(size: int) -> int:
    """The number of blocks along a side of this size."""
    return ceil_div(size, SIDE)


def _launch(kernel: Callable[..., None], name: str, blocks: int, inputs: object, outputs: object) -> Any:
    scratch = tf32_block.RING
    _, results = launch(
        kernel, inputs, None, outputs, scratch, name=name, clusters=blocks, blocks=1, warps=tf32_block.WARPS
    )
    return results


def _times_weights(
    thread: threads.Thread, ring: jax.Ref, block: Array, sets: int, refs: tuple[Any, ...], transposed: bool
) -> None:
    """A square of `x @ w`, which leaves any padding unwritten, or of `x @ w.T`, which is zero there."""
    x, w, packing, result = refs
    rows = x.shape[0] // sets
    w_rows = w.shape[0] // sets
    width = result.shape[1]
    steps = ceil_div(x.shape[1], STEP_K)
    rest, column = divide(block, _squares(width))
    weight_set, row = divide(rest, _squares(rows))
    top = row * SIDE
    left = column * SIDE
    zero = jnp.int32(0)

    count, order = _valid_rows(packing, weight_set, rows)
    own_rows = Window([x], weight_set * rows + top, zero, count - top, order=order)
    w_top, w_left = (left, zero) if transposed else (zero, left)
    weights = Window([w], weight_set * w_rows + w_top, w_left, w_rows - w_top, k_is_rows=not transposed)

    def work(steps: Array | int) -> None:
        sums = tf32_block.multiply(thread, ring, own_rows, weights, steps)
        target = own_rows._replace(refs=[result], column=left, rows=rows - top)
        tf32_block.store(thread, sums, target, width - left, width)

    if packing is not None and transposed:
        work(jnp.where(top < count, jnp.int32(steps), 0))
    else:
        threads.when(None if packing is None else top < count, partial(work, steps))


def project(cell: Cell, xs: Array, w_ih: Array, packing: Packing | None = None) -> Array:
    sets, rows, _ = xs.shape
    width = w_ih.shape[-1]

    def kernel(thread: threads.Thread, given: Any, _: None, result: jax.Ref, ring: jax.Ref) -> None:
        _times_weights(thread, ring, thread.cluster, sets, (*given, result), transposed=False)

    name = f"jaxgru_{cell.name.lower()}_projection"
    blocks = sets * _squares(rows) * _squares(width)
    return _launch(kernel, name, blocks, (xs, w_ih, packing), ShapeDtypeStruct((sets, rows, width), jnp.float32))


class _Corner(NamedTuple):
    """Where one block's square of a weight's gradient begins.

    Attributes:
        matrix: Whose gradient it is: 0 for `w_ih`, and then each stage's.
        group: Its group of gates, by its position among the arrays of `Gates`.
        top: Its first row in the gradient.
        source: Its first column in that group.
        columns: How many columns are left from there on.
        left: Its first column in the gradient.
    """

    matrix: int
    group: int
    top: int
    source: int
    columns: int
    left: int


def _corners(cell: Cell, heights: Sequence[int]) -> list[_Corner]:
    """The squares of the gradients of all the matrices, which have these heights."""
    whole = [_Corner(0, 0, 0, 0, cell.input_gates * cell.input_width, 0)]
    for matrix, (stage, summed) in enumerate(zip(cell.stages, cell.summed_gates, strict=True), 1):
        summed_columns = stage.summed * stage.gate_width
        whole.append(_Corner(matrix, 0, 0, summed.start * cell.input_width, summed_columns, 0))
        whole.append(_Corner(matrix, matrix, 0, 0, stage.apart * stage.gate_width, summed_columns))
    return [
        part._replace(top=top, source=part.source + left, columns=part.columns - left, left=part.left + left)
        for part in whole
        for top, left in itertools.product(range(0, heights[part.matrix], SIDE), range(0, part.columns, SIDE))
    ]


def gradients(
    cell: Cell,
    wanted: MatmulTangents,
    given: MatmulPrimals,
    dgates: Gates[Any],
    device: Device,
    packing: Packing | None = None,
) -> MatmulTangents:
    """The first blocks take the weights' gradients, and the rest that of the inputs."""
    sets, rows, width = dgates.of_inputs.shape
    matrices = [wanted.w_ih, *wanted.w_hh]
    operands = [None if w is None else x for w, x in zip(matrices, [given.xs, *given.operands], strict=True)]
    heights = tuple(0 if x is None else x.shape[-1] for x in operands)
    corners = _corners(cell, heights)
    w_ih = None if wanted.xs is None else given.w_ih
    input_blocks = 0 if w_ih is None else sets * _squares(rows) * _squares(w_ih.shape[-2])
    share_count = shares(sets * len(corners), rows, input_blocks, width, device)
    weight_blocks = sets * share_count * len(corners)
    stride = share_count * STEP_K

    def kernel(thread: threads.Thread, refs: Any, _: None, written: Any, ring: jax.Ref) -> None:
        operand_refs, group_refs, w_ref, packing_refs = refs
        dxs_ref, share_refs = written

        def of_weights() -> None:
            index, corner = divide(thread.cluster, len(corners))
            matrix, group, top, source, columns, left = map(partial(pick, corner), zip(*corners, strict=True))
            weight_set, share = divide(index, share_count)
            height = pick(matrix, heights)
            count, order = _valid_rows(packing_refs, weight_set, rows)
            steps = ceil_div(rows, stride) if order is None else divide(count + (stride - 1), stride)[0]
            first = share * (steps * STEP_K)
            x = Window(operand_refs, weight_set * rows + first, top, count - first, matrix, k_is_rows=True, order=order)
            sums = tf32_block.multiply(thread, ring, x, x._replace(refs=group_refs, column=source, which=group), steps)
            target = Window(share_refs, index * height + top, left, height - top, matrix)
            tf32_block.store(thread, sums, target, columns, math.gcd(*cell.widths))

        def of_inputs() -> None:
            arrays = group_refs[0], w_ref, packing_refs, dxs_ref
            _times_weights(thread, ring, thread.cluster - weight_blocks, sets, arrays, transposed=True)

        threads.when(thread.cluster < weight_blocks if input_blocks else None, of_weights)
        if input_blocks:
            threads.when(thread.cluster >= weight_blocks, of_inputs)

    dxs = None if w_ih is None else ShapeDtypeStruct((sets, rows, w_ih.shape[-2]), jnp.float32)
    shapes = jax.tree.map(lambda w: ShapeDtypeStruct((sets, share_count, *w.shape), w.dtype), matrices)
    name = f"jaxgru_{cell.name.lower()}_gradients"
    inputs = operands, [dgates.of_inputs, *dgates.apart], w_ih, packing
    dxs, terms = _launch(kernel, name, weight_blocks + input_blocks, inputs, (dxs, shapes))
    dw_ih, *dw_hh = jax.tree.map(lambda x: x.sum(1), terms)
    were_projected = wanted.xs is not None and w_ih is None
    return MatmulTangents(dgates.of_inputs if were_projected else dxs, dw_ih, tuple(dw_hh))
