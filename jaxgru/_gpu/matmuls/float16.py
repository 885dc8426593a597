"""A large layer's projection and three gradients in scaled float16: see `lib.scaling`.

An operand with a column for each gate is scaled by row. Where a matmul sums over those rows, their factors move to
the other operand before it is scaled in turn. So each row of a sequence, and each feature, has a scale of its own. A
term loses precision only below 2**-29 of the largest in the sums of that row or feature.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgru._cells.cell import Cell
from jaxgru._cells.problem import Factors, MatmulSeed, Pre, join
from jaxgru._gpu.lib import narrowing, scaling


def _multiply(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


def _unmerged(x: Array) -> tuple[Array, Array]:
    """An operand for two matmuls. XLA would make them one, and copy their other operands side by side."""
    return lax.optimization_barrier((x, x))


def _narrow(cell: Cell, arrays: list[Array], **options: Array | None) -> tuple[list[Array], Array]:
    return narrowing.narrow_rows(f"jaxgru_{cell.name.lower()}_narrow", arrays, **options)


def project(cell: Cell, xs: Array, w_ih: Array, valid: Array | None) -> tuple[Array, Array]:
    """`xs @ w_ih`, but for a factor for each row."""
    (w,), w_factors = _narrow(cell, [w_ih])
    (xs,), factors = _narrow(cell, [xs], valid=valid, multipliers=w_factors[..., 0])
    w = jnp.pad(w[..., : w_ih.shape[-1]], [(0, 0), (0, xs.shape[-1] - w.shape[1]), (0, 0)])
    return _multiply("snk,skj->snj", xs, w), factors


def gradients(cell: Cell, wanted: MatmulSeed, given: Factors, dpre: Pre) -> MatmulSeed:
    hidden, (parts, tree) = given.h.shape[-1], jax.tree.flatten(dpre)
    parts, factors = _narrow(cell, parts, valid=given.valid)
    gates, apart = jax.tree.unflatten(tree, parts)

    def of_inputs(gates: Array) -> Array:
        if given.w_ih is None:
            return dpre.gates
        (w,), w_factors = _narrow(cell, [given.w_ih])
        return _multiply("snj,skj->snk", gates, w) * factors * w_factors.mT

    def of_weights(x: Array, *parts: tuple[Array, int]) -> Array:
        x, largest = scaling.narrow(x * factors, 1)
        pairs = zip(_unmerged(x), parts, strict=False)
        products = [_multiply("snk,snj->skj", x, d)[..., : count * hidden] for x, (d, count) in pairs if count]
        return join(products) * scaling.factors(largest)[1].mT

    for_w_ih, for_w_hh = _unmerged(gates)
    return MatmulSeed(
        None if wanted.xs is None else of_inputs(gates),
        None if wanted.w_ih is None else of_weights(given.xs, (for_w_ih, cell.input_gates)),
        None if wanted.w_hh is None else of_weights(given.h, (for_w_hh, cell.summed), (apart, cell.recurrent_apart)),
    )
