"""The matmuls around the kernels, the projection and the three gradients, in scaled float16: see `lib.scaling`.

An operand with a column for each gate is scaled by row. Where a matmul sums over those rows, their factors move to
the other operand before it is scaled in turn. So each row of a sequence, and each feature, has a scale of its own. A
term loses precision only below 2**-29 of the largest in the sums of that row or feature.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgru._cells.problem import Factors, Inputs, MatmulSeed, Pre, Spec, Weights, join
from jaxgru._gpu import tuning
from jaxgru._gpu.lib import narrowing, scaling


def _multiply(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


def _unmerged(x: Array) -> tuple[Array, Array]:
    """An operand for two matmuls. XLA would make them one, and copy their other operands side by side."""
    return lax.optimization_barrier((x, x))


def _narrow(spec: Spec, arrays: list[Array], **options: Array | None) -> tuple[list[Array], Array]:
    return narrowing.narrow_rows(f"jaxgru_{spec.cell.name.lower()}_narrow", arrays, **options)


def project(spec: Spec, weights: Weights, inputs: Inputs) -> tuple[Array, Array | None]:
    """`xs @ w_ih` in the kernels' layout, and a factor for each row, if the kernel is to multiply it by one."""
    (sets, outer, steps, inner, features), hidden = inputs.xs.shape, weights.w_hh.shape[1]
    problem = spec.problem(steps, outer * inner, features, hidden, inputs.xs.dtype)
    if weights.w_ih is None or not tuning.float16_pays(problem._replace(sets=sets)):
        return jax.vmap(spec.project)(inputs.xs, weights.w_ih), None
    (w,), w_factors = _narrow(spec, [weights.w_ih])
    (xs,), factors = _narrow(spec, [inputs.xs.reshape(sets, -1, features)], multipliers=w_factors[..., 0])
    w = jnp.pad(w[..., : weights.w_ih.shape[-1]], [(0, 0), (0, xs.shape[-1] - features), (0, 0)])
    leading = inputs.xs.shape[:-1]
    return _multiply("snk,skj->snj", xs, w).reshape(*leading, -1), factors.reshape(*leading, 1)


def gradients(spec: Spec, wanted: MatmulSeed, given: Factors, dpre: Pre) -> MatmulSeed:
    """The gradients that have a shape in `wanted`. Sequences are (sets, rows, width), with time among the rows."""
    cell, hidden, (parts, tree) = spec.cell, given.h.shape[-1], jax.tree.flatten(dpre)
    parts, factors = _narrow(spec, parts, valid=given.valid)
    gates, apart = jax.tree.unflatten(tree, parts)

    def of_inputs(gates: Array) -> Array:
        if given.w_ih is None:
            return dpre.gates
        (w,), w_factors = _narrow(spec, [given.w_ih])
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
