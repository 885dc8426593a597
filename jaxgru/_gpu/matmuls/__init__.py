"""The matmuls around the kernels, the projection and the three gradients, where XLA's plain ones are slower.

Sequences are (sets, rows, width), with time among the rows.
"""

import jax
from jax import Array

from jaxgru._cells.problem import Factors, Inputs, MatmulSeed, Pre, Problem, Spec, Weights
from jaxgru._gpu import tuning
from jaxgru._gpu.matmuls import float16, tf32


def project(spec: Spec, weights: Weights, inputs: Inputs) -> tuple[Array, Array | None]:
    """`xs @ w_ih` in the kernels' layout, and a factor for each row, if the kernel is to multiply it by one."""
    (sets, outer, steps, inner, features), hidden = inputs.xs.shape, weights.w_hh.shape[1]
    problem = spec.problem(steps, outer * inner, features, hidden, inputs.xs.dtype)._replace(sets=sets)
    in_float16 = tuning.float16_pays(problem)
    if weights.w_ih is None or not (in_float16 or tuning.tf32_projection_pays(problem)):
        return jax.vmap(spec.project)(inputs.xs, weights.w_ih), None
    operands = spec.cell, inputs.xs.reshape(sets, -1, features), weights.w_ih
    results = float16.project(*operands) if in_float16 else (tf32.project(*operands), None)
    return jax.tree.map(lambda x: x.reshape(*inputs.xs.shape[:-1], -1), results)


def gradients(spec: Spec, problem: Problem, wanted: MatmulSeed, given: Factors, dpre: Pre) -> MatmulSeed:
    """The gradients that have a shape in `wanted`, which include a weight's."""
    if tuning.float16_pays(problem):
        return float16.gradients(spec.cell, wanted, given, dpre)
    return tf32.gradients(spec.cell, wanted, given, dpre, spec.device.processors)
