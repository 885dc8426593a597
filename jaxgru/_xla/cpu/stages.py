"""A step's matmuls. A wide stage has one for each gate.

XLA runs independent operations on different cores. So one gate's pointwise work then runs beside another's matmul, and
the gates need no concatenation. For a narrow stage, the further operations cost more than that saves.
"""

import functools
import operator

from jax import Array, lax

from jaxgru._cell.cell import Matmul
from jaxgru._cell.problem import Arrays, Spec, join, split
from jaxgru._xla import scan_driver

WIDE = 256 * 256  # The number of weights for one gate.


def goes_by_gate(stage: Matmul) -> bool:
    return stage.groups == 1 and stage.operand_width * stage.gate_width >= WIDE


def multiplying_by(spec: Spec, w_hh: Arrays, backward: bool) -> scan_driver.Multiply:
    """`scan_driver.multiplying_by`, from the weights as they are stored."""
    stages = spec.cell.stages[::-1] if backward else spec.cell.stages
    # The barriers have the transposed or sliced weights made once, for all steps.
    matrices = scan_driver.matrices_of(spec.cell, w_hh, backward)
    at_once = scan_driver.multiplying_by(spec, lax.optimization_barrier(matrices) if backward else matrices, backward)
    of_each_gate = {
        index: lax.optimization_barrier([w.mT if backward else w for w in split(weights, stage.gates)])
        for index, (stage, weights) in enumerate(zip(stages, w_hh[::-1] if backward else w_hh, strict=True))
        if goes_by_gate(stage)
    }

    def multiply(index: int, operand: Array) -> Array:
        if index not in of_each_gate:
            return at_once(index, operand)
        dot = functools.partial(spec.dot, dtype=operand.dtype)
        if backward:
            return functools.reduce(operator.add, map(dot, split(operand, stages[index].gates), of_each_gate[index]))
        return join([dot(operand, w) for w in of_each_gate[index]])

    return multiply
