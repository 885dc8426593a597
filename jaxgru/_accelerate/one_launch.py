"""Two independent calls of one function as a single call under `vmap`, so that their kernels share a launch.

Stacked arrays have one gradient. If the loss uses only one call's results, the other call gets a gradient of zeros,
which an infinite slope turns into NaN. In the user's scan it gets none at all. So each call's tangents carry a *token*,
an empty array, from its arguments to its results. JAX gives the token a gradient only if it gives one to those results.
If the token gets none, the gradients of the call's arguments are dropped.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxgru._accelerate.moved import tangents as symbolic
from jaxgru._accelerate.moved.tangents import Tangent

Function = Callable[[list[Array]], list[Array]]
_Pair = tuple[list[Array], list[Array]]


def on_both(function: Function, first: list[Array], second: list[Array]) -> _Pair:
    """`function` of each of two lists of arrays, which have the same types."""

    def stacked(args: list[Array]) -> list[Array]:
        results = jax.vmap(function)(list(map(jnp.stack, zip(*_halves(args), strict=True))))
        of_first, of_second = zip(*map(jnp.unstack, results), strict=True)
        return [*of_first, *of_second]

    def in_turn(args: list[Array]) -> list[Array]:
        return [result for half in _halves(args) for result in function(half)]

    def rule(primals: tuple[list[Array]], tangents: tuple[list[Tangent]]) -> tuple[list[Array], list[Tangent]]:
        (args,), (dargs,) = primals, tangents
        dfirst, dsecond = _halves(dargs)
        if symbolic.perturbed(dfirst) != symbolic.perturbed(dsecond):  # Stacking would make zeros of the missing ones.
            return symbolic.jvp(in_turn, args, dargs)
        dfirst, first_token = _with_token(dfirst)
        dsecond, second_token = _with_token(dsecond)
        results, dresults = symbolic.jvp(stacked, args, dfirst + dsecond)
        dfirst, dsecond = _halves(dresults)
        return results, _depending_on(first_token, dfirst) + _depending_on(second_token, dsecond)

    both = jax.custom_jvp(stacked)
    both.defjvp(rule, symbolic_zeros=True)  # type: ignore[arg-type]
    return _halves(both(first + second))


def _halves(items: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    middle = len(items) // 2
    return list(items[:middle]), list(items[middle:])


def _with_token(tangents: Sequence[Any]) -> tuple[list[Any], Array]:
    """The same tangents, and their token."""
    positions = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero | ad.Zero)]
    token, *marked = _token_p.bind(*(tangents[i] for i in positions))
    by_position = dict(zip(positions, marked, strict=True))
    return [by_position.get(i, tangent) for i, tangent in enumerate(tangents)], token


def _depending_on(token: Array, tangents: Sequence[Tangent]) -> list[Tangent]:
    """The same tangents. The sum of the empty token is zero."""
    return [x if isinstance(x, SymbolicZero) else x + token.sum().astype(x.dtype) for x in tangents]


def _token_and_operands(*operands: Array) -> list[Array]:
    return [jnp.zeros(0, jnp.float32), *operands]


def _transpose(cotangents: Sequence[Any], *operands: Any) -> list[Any]:
    of_token, *of_operands = cotangents
    is_used = not isinstance(of_token, ad.Zero)
    return [g if is_used and ad.is_undefined_primal(x) else None for x, g in zip(operands, of_operands, strict=True)]


def _jvp(operands: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Any]]:
    marked, token = _with_token(tangents)
    return _token_p.bind(*operands), [token, *marked]


_token_p = Primitive("jaxgru_token")
_token_p.multiple_results = True
_token_p.def_impl(_token_and_operands)
_token_p.def_abstract_eval(lambda *operands: [ShapedArray((0,), jnp.float32), *operands])
ad.primitive_jvps[_token_p] = _jvp
ad.primitive_transposes[_token_p] = _transpose
batching.primitive_batchers[_token_p] = lambda operands, axes: (_token_p.bind(*operands), [None, *axes])
mlir.register_lowering(_token_p, mlir.lower_fun(_token_and_operands))
