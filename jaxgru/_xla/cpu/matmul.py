"""`x @ dw`, with a transpose that suits a CPU.

The transpose gives the weights' gradient, `x.T @ g`. JAX's own rule states that as `(g.T @ x).T`. Where it sums over
several axes, XLA then copies `g` transposed, which is several times as wide as `x`. Merging those axes first would keep
a mesh from splitting the rows.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxgru._cell.problem import Precision


def times(x: Array, w: Array, precision: Precision) -> Array:
    """`x @ w`, for `x` of shape (*sets, steps, *rows, features) and `w` of shape (*sets, features, columns)."""
    return _times_p.bind(x, w, precision=precision)


def _dot(a: Array, b: Array, summed: tuple[Sequence[int], Sequence[int]], sets: int, **options: Any) -> Array:
    return lax.dot_general(a, b, (summed, (range(sets), range(sets))), **options)


def _plain(x: Array, w: Array, *, precision: Precision) -> Array:
    return _dot(x, w, ([x.ndim - 1], [w.ndim - 2]), sets=w.ndim - 2, precision=precision)


def _abstract_eval(x: Any, w: Any, *, precision: Precision) -> Any:
    return jax.make_jaxpr(functools.partial(_plain, precision=precision))(x, w).out_avals[0]


def _transpose(g: Any, x: Any, w: Any, *, precision: Precision) -> tuple[Array | None, Array | None]:
    if isinstance(g, ad.Zero):
        return None, None
    if ad.is_undefined_primal(x):
        return times(g, w.mT, precision), None
    sets = w.aval.ndim - 2
    steps_and_rows = range(sets, x.ndim - 1)
    is_split = any(jax.typeof(x).sharding.spec)  # A sum over a mesh's explicit axis must be told its result's sharding.
    sharding = {"out_sharding": w.aval.sharding} if is_split else {}
    return None, _dot(x, g, (steps_and_rows, steps_and_rows), sets, precision=precision, **sharding)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, precision: Precision) -> tuple[Array, int]:
    x, w = operands
    x_axis, w_axis = axes
    if x_axis is None:  # The primitive would need a copy of `x` for each `w`.
        return jax.vmap(functools.partial(_plain, precision=precision), (None, w_axis))(x, w), 0
    if w_axis is None:
        first_rows = w.ndim - 1
        return times(jnp.moveaxis(x, x_axis, first_rows), w, precision), first_rows
    return times(jnp.moveaxis(x, x_axis, 0), jnp.moveaxis(w, w_axis, 0), precision), 0


_times_p = Primitive("jaxgru_times")
_times_p.def_impl(_plain)
_times_p.def_abstract_eval(_abstract_eval)
ad.defjvp(
    _times_p,
    lambda dx, x, w, precision: times(dx, w, precision),
    lambda dw, x, w, precision: times(x, dw, precision),
)
ad.primitive_transposes[_times_p] = _transpose
batching.primitive_batchers[_times_p] = _batch
mlir.register_lowering(_times_p, mlir.lower_fun(_plain, multiple_results=False))
