"""A stage in the per-step driver: XLA's matmul between two launches, and the kernels' way to its arrays."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jaxgru._cell import blocks
from jaxgru._cell.cell import Matmul
from jaxgru._cell.loop import Loop, Stage
from jaxgru._cell.problem import Arrays
from jaxgru._gpu.lib import ptx, scaling, threads, turing
from jaxgru._gpu.lib.memory import Place, Table, round_up
from jaxgru._gpu.steps.row_work import VECTOR

FILLS_THE_CARD = 2**21  # A product with so many values has a tile of 128 × 128 for every SM of a large card.


class StageMatmul:
    """A stage: what XLA does between the kernels, how a kernel feeds it, and how the next reads its product.

    Backward, each gate has a product of its own, unless there are very many rows. A single product with a long K would
    leave most SMs idle, or cost a launch to add up its parts.

    Attributes:
        weights: Padded to multiples of 16.
        largest: The magnitudes by which the weights were scaled, if they were.
    """

    def __init__(self, loop: Loop, stage: Stage, rows: int, exact: bool) -> None:
        self.is_scaled = (stage.weights.dtype != jnp.bfloat16 or turing.is_target()) and not exact
        self.product_width = loop.product_width(stage)
        self._is_backward = loop.is_backward
        self._precision = lax.Precision.HIGHEST if exact else lax.Precision.DEFAULT
        self._sets = len(stage.weights)
        self._rows = round_up(rows, 8)  # Else XLA would pad the operand for cuBLAS at every step.
        self._spare_rows = self._rows - rows
        self._parts = len(stage.operand)
        fills_the_card = self._sets * rows * self.product_width >= FILLS_THE_CARD and stage.matmul.groups == 1
        self._product_parts = 1 if fills_the_card else self._parts
        self._operand_width = loop.operand_width(stage)
        self._padded_operand_width = round_up(self._operand_width, 16)
        self._padded_product_width = round_up(self.product_width, 16)
        self.weights, self.largest = self._prepared(stage.weights, stage.matmul)

    def _prepared(self, weights: Array, matmul: Matmul) -> tuple[Array, Array | None]:
        padded = matmul._replace(
            operand_width=round_up(matmul.operand_width, 16), gate_width=round_up(matmul.gate_width, 16)
        )
        return self._by_gate(weights, matmul, padded)

    def _by_gate(self, weights: Array, matmul: Matmul, padded: Matmul) -> tuple[Array, Array | None]:
        if not self.is_scaled:
            return scaling.by_gate(weights, matmul, padded), None
        (narrow,), largest = scaling.narrow_weights(weights, matmul, padded, self._is_backward)
        return narrow, largest

    def _multiply(self, subscripts: str, operand: Array, weights: Array) -> Array:
        dtype = jnp.float32 if self.is_scaled else self.weights.dtype
        return jnp.einsum(subscripts, operand, weights, precision=self._precision, preferred_element_type=dtype)

    @property
    def operand_shape(self) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((self._sets, self._rows, self._parts * self._padded_operand_width), self.weights.dtype)

    def __call__(self, operand: Array) -> Array:
        """The product as (sets, parts, rows, outputs), still scaled."""
        operand = operand.reshape(self._sets, self._rows, self._parts, self._padded_operand_width)
        if self._is_backward:
            operand, weights = (x.reshape(*x.shape[:2], self._product_parts, -1) for x in (operand, self.weights))
            return self._multiply("srpk,snpk->sprn", operand, weights)
        all_gates = self.weights.reshape(self._sets, self._padded_operand_width, 1, -1)
        return self._multiply("srpk,skpn->sprn", operand, all_gates)

    def read(self, product: jax.Ref, row_largest: jax.Ref, largest: Table | None, row: Place, units: Place) -> Arrays:
        """In a kernel, a thread's tiles of the product."""
        table = Table(product, self._padded_product_width, VECTOR)
        first = row.row + units.row * ((self._product_parts - 1) * self._rows + self._spare_rows)
        extent = self._padded_product_width - row.column
        parts = [table.load(Place(first + i * self._rows, row.column, extent)) for i in range(self._product_parts)]
        tiles = tuple(sum(rest, first) for first, *rest in zip(*parts, strict=True))
        if largest is None:
            return tiles
        _, inverse = scaling.factors(Table.of_flags(row_largest).load_tile(row))
        pairs = zip(tiles, largest.load(units), strict=True)
        return tuple(tile * inverse * scaling.factors(magnitude)[1] for tile, magnitude in pairs)

    def write(
        self,
        operand: jax.Ref,
        row_largest: jax.Ref,
        tiles: Arrays,
        row: Place,
        units: Place,
        thread: threads.Thread,
        board: jax.Ref,
    ) -> None:
        """In a kernel, stores a thread's tiles of the operand. The block's warps meet here."""
        if self.is_scaled:
            largest = scaling.block_largest(tiles, thread, board)
            Table(row_largest, 1, 1).store(by_one_thread(row), [largest])
            tiles = tuple(tile * scaling.factors(largest)[0] for tile in tiles)
        else:
            ptx.sync_block()
        place = Place(row.row + units.row * self._spare_rows, row.column, self._padded_operand_width - row.column)
        Table(operand, self._padded_operand_width, VECTOR).store(place, tiles)


class BlockMatmul(StageMatmul):
    """A stage with block-diagonal weights. Its `weights` are (sets, groups, rows, gates, columns), without padding."""

    def _prepared(self, weights: Array, matmul: Matmul) -> tuple[Array, Array | None]:
        groups = matmul.groups
        one_block = Matmul(matmul.weight_rows, matmul.gate_width // groups, matmul.gates, matmul.summed)
        weights, largest = self._by_gate(jax.vmap(blocks.of_weights, (0, None))(weights, matmul), one_block, one_block)
        if largest is not None:
            tiles = 1 if self._is_backward else matmul.gates
            largest = largest.reshape(self._sets, groups, tiles, -1).swapaxes(1, 2).reshape(self._sets, -1)
        return weights.reshape(self._sets, groups, *weights.shape[1:]), largest

    def __call__(self, operand: Array) -> Array:
        sets, groups, *_ = self.weights.shape
        operand = operand.reshape(sets, self._rows, self._parts, -1)[..., : self._operand_width]
        operand = operand.reshape(sets, self._rows, self._parts, groups, -1)
        if self._is_backward:
            product = self._multiply("srpgk,sgnpk->sprgn", operand, self.weights)
        else:
            product = self._multiply("srgk,sgkpn->srpgn", operand[:, :, 0], self.weights)
        tiles = product.reshape(sets, self._parts, self._rows, -1, self.product_width)
        padded = jnp.pad(tiles, [(0, 0)] * 4 + [(0, self._padded_product_width - self.product_width)])
        return padded.reshape(sets, self._parts, self._rows, -1)


def by_one_thread(row: Place) -> Place:
    return Place(row.row, jnp.int32(0), 1 - row.column)
