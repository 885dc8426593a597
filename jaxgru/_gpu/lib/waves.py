"""The order of a step's work across units. Stages and reductions that do not wait for each other form a *wave*.

A kernel's blocks meet once for each wave, so a step takes as many meetings as its longest chain has links.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxgru._cell.loop import Loop
from jaxgru._pointwise.program import Node, Nodes


class Wave(NamedTuple):
    """Work across units, which takes the nodes of its `operand` to those of its `product`.

    Attributes:
        stages: Positions among the loop's stages.
        product: The products of those stages in order, and then the `reductions`.
    """

    stages: tuple[int, ...]
    reductions: Nodes
    operand: Nodes
    product: Nodes


def waves_of(loop: Loop, reductions: Sequence[Node] = ()) -> list[Wave]:
    """All the loop's stages and these reductions, each in the first wave for which its operand is ready."""
    graph = loop.graph
    stages = dict(enumerate(loop.stages))
    unknown = {*reductions, *(node for stage in loop.stages for node in stage.product)}

    def is_ready(operand: Nodes) -> bool:
        return unknown.isdisjoint(graph.ancestors(operand))

    waves = []
    while unknown:
        ready = {index: stage for index, stage in stages.items() if is_ready(stage.operand)}
        reduced = tuple(node for node in reductions if node in unknown and is_ready(graph[node].args))
        operands = [stage.operand for stage in ready.values()] + [graph[node].args for node in reduced]
        product = (*(node for stage in ready.values() for node in stage.product), *reduced)
        assert product, "an operand depends only on the products of earlier stages"
        waves.append(Wave(tuple(ready), reduced, sum(operands, ()), product))
        unknown.difference_update(product)
        stages = {index: stage for index, stage in stages.items() if index not in ready}
    return waves
