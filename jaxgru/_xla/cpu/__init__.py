"""`"xla"` on a CPU: a forward and a backward scan over chunks of time, each with a scan over a chunk's steps.

A step multiplies only by the recurrent weights. The other matmuls take a whole chunk, so that all cores can share them.
They do not take all of time, as on an accelerator, because a CPU pays for every page of a new buffer.

As in `jaxgru._transforms.derivative`, the derivative is stated as a linear map, and reverse mode transposes it into the
explicit backward equations.
"""

import functools

import jax
from jax.custom_derivatives import SymbolicZero

from jaxgru import _compat
from jaxgru._cell.problem import Inputs, Outputs, Spec, Weights, floats_as
from jaxgru._xla.cpu import chunks, forward, tangent


def layer(spec: Spec, weights: Weights, inputs: Inputs) -> Outputs:
    weights = floats_as(weights, inputs.carry[0].dtype)
    return chunks.with_remainder(lambda length, part: _on_whole_chunks(spec, length, weights, part), spec, inputs)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _on_whole_chunks(spec: Spec, length: int, weights: Weights, inputs: Inputs) -> Outputs:
    return forward.run(spec, length, weights, inputs)[0]


def _jvp(
    spec: Spec, length: int, primals: tuple[Weights, Inputs], tangents: tuple[Weights, Inputs]
) -> tuple[Outputs, Outputs]:
    spec = spec.differentiated()
    outputs, stored = forward.run(spec, length, *primals)
    tangents = jax.tree.map(lambda t: None if isinstance(t, SymbolicZero) else t, tangents)
    spec, has_tangent = spec.for_tangents(*tangents)
    doutputs = _compat.transposable(functools.partial(tangent.run, spec, length, *primals, stored), *tangents)
    return outputs, doutputs.tangents_only_for(has_tangent)


_on_whole_chunks.defjvp(_jvp, symbolic_zeros=True)
