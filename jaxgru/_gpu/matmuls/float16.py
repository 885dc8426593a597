"""A large layer's projection and three gradients in scaled float16: see `lib.scaling`.

An operand with a column for each gate is scaled by row. Where a matmul sums over those rows, their factors move to
the other operand before it is scaled in turn. So each row of a sequence, and each feature, has a scale of its own. A
term loses precision only below 2**-29 of the largest in the sums of that row or feature.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxgru._cell.cell import Cell, Gates, Matmul
from jaxgru._cell.problem import Problem
from jaxgru._devices import Device
from jaxgru._gpu.lib import scaling
from jaxgru._gpu.matmuls import narrowing
from jaxgru._gpu.matmuls.arrays import MatmulPrimals, MatmulTangents

# XLA cuts a long sum over rows into equal parts. It would copy both operands to pad them for that.
_ROWS_MULTIPLE = 128


def suits(problem: Problem, device: Device) -> bool:
    """Whether, with enough rows, a float32 problem's matmuls repay the passes that narrow their operands."""
    cell = problem.cell
    features = problem.features or 0
    fits = max(features, cell.gate_columns) <= narrowing.MAX_WIDTH
    # Turing's float32 matmuls do not run on its tensor cores, so narrowing is repaid sooner there.
    is_wide = cell.input_width >= 256 and (max(features, cell.input_width) > 256 or device.is_turing)
    return fits and is_wide


def takes_projection(cell: Cell) -> bool:
    """A float16 matmul is slow unless its result's width is a multiple of 8. A padded result would need a copy."""
    return cell.input_gates * cell.input_width % 8 == 0


def takes_gradients(cell: Cell) -> bool:
    return len(cell.stages) == 1 and len(cell.widths) == 1


def _multiply(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


def _narrow(cell: Cell, x: Array, **options: Any) -> tuple[Array, Array]:
    return narrowing.narrow_rows(f"jaxgru_{cell.name.lower()}_narrow", x, **options)


def project(cell: Cell, xs: Array, w_ih: Array, valid: Array | None) -> tuple[Array, Array]:
    """`xs @ w_ih`, but for a factor for each row."""
    w, w_factors = _narrow(cell, w_ih)
    xs, factors = _narrow(cell, xs, valid=valid, multipliers=w_factors[..., 0])
    w = jnp.pad(w[..., : w_ih.shape[-1]], [(0, 0), (0, xs.shape[-1] - w.shape[1]), (0, 0)])
    return _multiply("snk,skj->snj", xs, w), factors


def _recurrent(stage: Matmul, gates: Array, apart: Array) -> Array:
    """`gates` with `apart` written over the columns that only the inputs feed, so that one matmul serves `w_hh`."""
    missing = max(stage.gates * stage.gate_width - gates.shape[-1], 0)
    gates = jnp.pad(gates, [(0, 0), (0, 0), (0, missing)])
    apart = apart[..., : stage.apart * stage.gate_width]
    return lax.dynamic_update_slice_in_dim(gates, apart.astype(gates.dtype), stage.summed * stage.gate_width, axis=2)


def _of_blocks(operand: Array, factors: Array, gates: Array, groups: int) -> Array:
    """The gradient of block-diagonal weights. The operand has a factor for each unit, and is as wide as a gate."""
    sets, rows, width = operand.shape
    group = width // groups
    operand = operand.reshape(sets, rows, groups, group)
    gates = gates.reshape(sets, rows, -1, groups, group)
    factors = factors.reshape(sets, groups, group).mT[:, :, None, :, None]
    return (_multiply("sngk,snpgj->skpgj", operand, gates) * factors).reshape(sets, group, -1)


def gradients(cell: Cell, wanted: MatmulTangents, given: MatmulPrimals, dgates: Gates[Any]) -> MatmulTangents:
    """The barriers order the work so that each large array can have the memory of one that is no longer needed."""
    (stage,) = cell.stages
    wide = dgates.of_inputs
    rows = wide.shape[1]
    narrow_gates = functools.partial(_narrow, cell, valid=given.valid, rows_multiple=_ROWS_MULTIPLE)
    apart = least = None  # The gates that are apart, in float16, and their rows' factors.
    if wanted.w_hh[0] is not None and stage.apart:
        (apart, least), wide = lax.optimization_barrier((narrow_gates(dgates.apart[0]), wide))
    gates, factors = narrow_gates(wide, least=least)

    def of_inputs(gates: Array) -> Array:
        if given.w_ih is None:
            return dgates.of_inputs
        w, w_factors = _narrow(cell, given.w_ih, rows_multiple=8)
        dxs = _multiply("snj,skj->snk", gates, w) * factors * w_factors.mT
        return dxs[:, :rows, : given.w_ih.shape[1]]

    def operand(x: Array | None, gradient: object) -> tuple[Array, Array] | None:
        if x is None or gradient is None:
            return None
        x, largest = scaling.narrow(x * factors[:, :rows], 1)
        return jnp.pad(x, [(0, 0), (0, -rows % _ROWS_MULTIPLE), (0, -x.shape[-1] % 8)]), largest

    def of_weights(narrowed: tuple[Array, Array], gates: Array, count: int, groups: int = 1) -> Array:
        x, largest = narrowed
        height = largest.shape[-1]
        columns = count * cell.input_width
        if groups > 1:
            return _of_blocks(x[..., :height], scaling.factors(largest)[1], gates[..., :columns], groups)
        return _multiply("snk,snj->skj", x, gates)[:, :height, :columns] * scaling.factors(largest)[1].mT

    operands = operand(given.xs, wanted.w_ih), operand(given.operands[0], wanted.w_hh[0])
    gates, xs, h = lax.optimization_barrier((gates, *operands))
    dxs = None if wanted.xs is None else of_inputs(gates)
    dw_ih = None if xs is None else of_weights(xs, gates, cell.input_gates)
    # This one also keeps XLA from making the weights' two matmuls one, and copying their operands side by side.
    gates, dxs, dw_ih = lax.optimization_barrier((gates, dxs, dw_ih))
    if apart is not None and least is not None:
        gates = _recurrent(stage, gates, apart.astype(jnp.float32) * (least / factors))
    return MatmulTangents(dxs, dw_ih, (None if h is None else of_weights(h, gates, stage.gates, stage.groups),))
