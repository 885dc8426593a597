"""`"xla"` on a CPU: one scan whose steps hold all the matmuls, and whose derivative is the explicit equations.

An accelerator wants few large matmuls, which `_autodiff` gives it. A CPU wants its data in cache, and pays for every
page of a buffer that spans all of time.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from jaxgru import _masking
from jaxgru._cells import Tiles
from jaxgru._problem import Inputs, Mask, Outputs, Spec, Weights, split, total


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _times(spec: Spec, x: Array, w: Array, transposed: Array) -> Array:
    """`x @ w`. Its backward pass reads `transposed`, which is `w.T` made once for all steps."""
    return spec.dot(x, w)


def _times_jvp(spec: Spec, primals: Tiles, tangents: Tiles) -> tuple[Array, Array]:
    (x, _, transposed), (dx, dw, _) = primals, tangents
    terms = [] if isinstance(dw, SymbolicZero) else [spec.dot(x, dw)]
    terms += [] if isinstance(dx, SymbolicZero) else [jnp.inner(dx, transposed, precision=spec.precision)]
    product = _times(spec, *primals)
    return product, total(terms, product)


_times.defjvp(_times_jvp, symbolic_zeros=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _advance(spec: Spec, state: Tiles, pre: Tiles, valid: Array | None) -> tuple[Tiles, Array]:
    return _masking.advance(spec.cell, spec.activations, state, pre, valid)


@_advance.defjvp
def _advance_jvp(spec: Spec, primals: Any, tangents: Any) -> Any:
    """The transpose of the backward equations, which reverse mode transposes back."""
    state, pre, valid = primals
    results, seen = _advance(spec, *primals), _masking.blank(state, valid)

    def retreat(dstate: Tiles, dy: Array) -> tuple[Tiles, Tiles]:
        direct, dpre = _masking.retreat(spec.cell, spec.activations, seen, pre, dstate, dy, valid)
        return tuple(d if jnp.ndim(d) else jnp.zeros_like(dy) for d in direct), dpre

    return results, jax.vjp(retreat, *jax.tree.map(jnp.zeros_like, results))[1](tangents[:2])


def layer(spec: Spec, weights: Weights, inputs: Inputs) -> Outputs:
    wide, width = inputs.carry[0].dtype, weights.w_hh.shape[0]
    matrices = jax.tree.map(lambda w: w.astype(wide), weights[:2])
    transposed = lax.optimization_barrier(jax.tree.map(jnp.transpose, matrices))
    b_ih, b_hh, initial = jax.tree.map(lambda v: v[None], weights[2:])

    def gates(x: Array, side: int, bias: Array | None) -> Tiles:
        x = x if matrices[side] is None else _times(spec, x, matrices[side], transposed[side])
        return split(x if bias is None else x + bias, width)

    @functools.partial(jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names("pre"))
    def step(state: Tiles, now: tuple[Array, Mask]) -> tuple[Tiles, Array]:
        x, (reset, valid) = now
        state = _masking.restart(state, initial, reset)
        pre = spec.cell.merge(gates(x.astype(wide), 0, b_ih), gates(_masking.blank(state, valid)[-1], 1, b_hh))
        state, y = _advance(spec, state, checkpoint_name(pre, "pre"), valid)
        return state, y.astype(x.dtype)

    return Outputs(*lax.scan(step, inputs.carry, (inputs.xs, inputs.mask), reverse=spec.reverse))
