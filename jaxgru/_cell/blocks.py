"""The matmuls of a stage whose weights are block-diagonal.

Such a stage cuts its operand and each of its gates into `groups` parts. A part of a gate is made from the same part of
the operand alone. The weights leave out the zeros: a column has only the rows of its own group.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxgru._cell.cell import Matmul
from jaxgru._cell.problem import Spec


def of_weights(w: Array, stage: Matmul) -> Array:
    """The blocks on the diagonal, as (groups, rows, columns). `w` may hold only some of the stage's gates."""
    return _by_group(w, stage.gate_width, stage.groups).swapaxes(0, 1)


def times(spec: Spec, stage: Matmul, operand: Array, w: Array) -> Array:
    """`operand @ w`, for a stage with any number of groups."""
    return spec.dot(operand, w) if stage.groups == 1 else product(spec, stage, operand, of_weights(w, stage))


def product(spec: Spec, stage: Matmul, operand: Array, blocks: Array) -> Array:
    """`operand @ w`, where `blocks` is `of_weights(w)`."""
    groups_first = _multiply(spec, _by_group(operand, stage.operand_width, stage.groups), blocks)
    # Without the barrier, XLA may hand a bias to cuBLAS, which adds the first group's part of it to every group.
    groups_first = lax.optimization_barrier(groups_first)
    return _by_tile(jnp.moveaxis(groups_first, 0, -2), stage.gate_width)


def transposed_product(spec: Spec, stage: Matmul, dproduct: Array, blocks: Array) -> Array:
    """`dproduct @ w.T`, where `blocks` is `of_weights(w).mT`."""
    groups_first = _multiply(spec, _by_group(dproduct, stage.gate_width, stage.groups), blocks)
    return _by_tile(jnp.moveaxis(groups_first, 0, -2), stage.operand_width)


def weights_gradient(spec: Spec, stage: Matmul, operand: Array, dproduct: Array) -> Array:
    """The gradient of the weights, from sequences of shape (T, B, columns)."""
    precision: Any = spec.problem.precision
    operand = _by_group(operand, stage.operand_width, stage.groups)
    dproduct = _by_group(dproduct, stage.gate_width, stage.groups)
    return _by_tile(jnp.einsum("tbgi,tbgj->igj", operand, dproduct, precision=precision), stage.gate_width)


def _multiply(spec: Spec, x: Array, blocks: Array) -> Array:
    """The product has the groups first, and the weights' dtype. A CPU has no batched matmul from 16 bits to 32."""
    precision: Any = spec.problem.precision
    return jnp.einsum("...gi,gij->g...j", x.astype(blocks.dtype), blocks, precision=precision)


def _by_group(x: Array, width: int, groups: int) -> Array:
    """From tiles of this width, side by side, to (..., groups, each tile's units in that group)."""
    *leading, columns = x.shape
    x = x.reshape(*leading, columns // width, groups, width // groups)
    return x.swapaxes(-3, -2).reshape(*leading, groups, columns // groups)


def _by_tile(x: Array, width: int) -> Array:
    """The inverse of `_by_group`."""
    *leading, groups, columns = x.shape
    x = x.reshape(*leading, groups, groups * columns // width, width // groups)
    return x.swapaxes(-3, -2).reshape(*leading, groups * columns)
