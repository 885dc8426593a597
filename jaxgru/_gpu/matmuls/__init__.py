"""The matmuls around the kernels, the projection and the three gradients, where XLA's plain ones are slower.

Sequences are (sets, rows, width), with time among the rows.
"""

import jax
from jax import Array

from jaxgru._cells.problem import Factors, Inputs, MatmulSeed, Pre, Problem, Spec, Weights, where_valid
from jaxgru._gpu import tuning
from jaxgru._gpu.matmuls import float16, tf32


def project(spec: Spec, weights: Weights, inputs: Inputs, mask: bool = True) -> tuple[Array, Array | None]:
    """`xs @ w_ih` in the kernels' layout, and a factor for each row, if the kernel is to multiply it by one.

    With `mask` it is zero in the padding. Without, it may be anything there, even memory that was never written.
    """
    (sets, outer, steps, inner, features), hidden = inputs.xs.shape, weights.w_hh.shape[1]
    xs, valid = (spec.masked(inputs).xs, None) if mask else (inputs.xs, spec.cell.valid(inputs.extras))
    problem = spec.problem(steps, outer * inner, features, hidden, xs.dtype, valid)._replace(sets=sets)
    in_float16, packed = tuning.float16_pays(problem), features > 0 and tuning.packing_pays(problem)
    if weights.w_ih is None or not (in_float16 or packed or tuning.tf32_projection_pays(problem)):
        return jax.vmap(spec.project)(xs, weights.w_ih), None
    rows, valid = jax.tree.map(lambda x: x.reshape(sets, outer * steps * inner, x.shape[-1]), (xs, valid))
    results: tuple[Array, Array | None]
    if in_float16:
        results = float16.project(spec.cell, rows, weights.w_ih, valid)
    else:
        results = tf32.project(spec.cell, rows, weights.w_ih, tf32.Packing.of(valid) if packed else None), None
    return jax.tree.map(lambda x: x.reshape(*xs.shape[:-1], -1), results)


def gradients(spec: Spec, problem: Problem, wanted: MatmulSeed, given: Factors, dpre: Pre) -> MatmulSeed:
    """The gradients that have a shape in `wanted`, which include a weight's."""
    options = spec.device.processors, tuning.one_launch_pays(problem)
    if tuning.packing_pays(problem):
        return tf32.gradients(spec.cell, wanted, given, dpre, *options, tf32.Packing.of(given.valid))
    given = given._replace(xs=where_valid(given.valid, given.xs))
    if tuning.float16_pays(problem):
        return float16.gradients(spec.cell, wanted, given, dpre)
    return tf32.gradients(spec.cell, wanted, given, dpre, *options)
