"""When a kernel does each part of a step's pointwise work, and what it must keep meanwhile.

A step's `waves` cut it into *phases*. Phase `k` ends with the operand of wave `k`, and the last ends with the new
carries. Work that depends on a carry or a product is done as early as it can be, so that little is left when a matmul
ends. Other work is done when it is first needed.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxgru._cell.loop import Loop, Read
from jaxgru._gpu.lib.waves import Wave
from jaxgru._pointwise.program import Node, Nodes

_AHEAD = -1  # The number of the phase that runs during the step before.


class Phase(NamedTuple):
    """The work between two waves.

    Attributes:
        ends_with: The operand of the next wave or, in the last phase, the new carries.
        writes: The positions among the loop's `writes` of those that are ready after it.
        written: The nodes of those.
        live: The nodes that later phases need, and cannot load again.
    """

    ends_with: Nodes
    writes: tuple[int, ...]
    written: Nodes
    live: Nodes

    @property
    def results(self) -> Nodes:
        return (*self.ends_with, *self.written, *self.live)


class Phases(NamedTuple):
    """A step's phases, and what a kernel that looks ahead does for them during the step before.

    Attributes:
        loaded_ahead: The nodes of the sequences that the first phase reads.
        computed_ahead: Costly nodes that depend on no carry and no product, such as a backward step's activations.
    """

    in_order: list[Phase]
    loaded_ahead: Nodes
    computed_ahead: Nodes


def phases_of(loop: Loop, waves: Sequence[Wave], looks_ahead: bool) -> Phases:
    nodes = [node for node in loop.needed_nodes() if loop.graph[node].name != "constant"]
    graph = loop.graph.with_inputs_at({node for wave in waves for node in wave.product})
    last = len(waves)
    earliest = _earliest_phases(loop._replace(graph=graph), waves, nodes)

    ends_with = [*(wave.operand for wave in waves), tuple(carry.new for carry in loop.carries)]
    write_phases = [
        max((earliest[node] for node in write.nodes if node in earliest), default=last) for write in loop.writes
    ]
    used_in = collections.defaultdict[Node, set[int]](set)
    for phase, results in [*enumerate(ends_with), *zip(write_phases, (w.nodes for w in loop.writes), strict=True)]:
        for node in results:
            used_in[node].add(phase)

    # The biases and the constants are always at hand. So is a row of a sequence, until the step overwrites it.
    at_hand_until = dict.fromkeys(_nodes_of(loop.biases + loop.constants + loop.reads), last)
    at_hand_until |= dict.fromkeys(loop.bias_sums, last)
    for write, phase in zip(loop.writes, write_phases, strict=True):
        if write.overwrites is not None:
            at_hand_until |= dict.fromkeys(loop.reads[write.overwrites].nodes, phase)

    home: dict[Node, int] = {}  # The phase from whose end a node must be kept.
    for node in reversed(nodes):
        if node in at_hand_until:
            home[node] = at_hand_until[node]
            continue
        if node in earliest:
            home[node] = earliest[node]
        else:
            home[node] = _AHEAD if looks_ahead and graph[node].is_costly else min(used_in[node])
        for arg in graph[node].args:
            used_in[arg].add(home[node])

    def live_after(phase: int) -> Nodes:
        return tuple(node for node in nodes if home[node] <= phase < max(used_in[node], default=phase))

    in_order = []
    for phase, results in enumerate(ends_with):
        writes = tuple(i for i, ready in enumerate(write_phases) if ready == phase)
        written = tuple(node for i in writes for node in loop.writes[i].nodes)
        in_order.append(Phase(results, writes, written, live_after(phase)))
    loaded_ahead = tuple(node for node in _nodes_of(loop.reads) if looks_ahead and 0 in used_in[node])
    return Phases(in_order, loaded_ahead, live_after(_AHEAD))


def _earliest_phases(loop: Loop, waves: Sequence[Wave], nodes: list[Node]) -> dict[Node, int]:
    """For each node that depends on a carry or a product, the first phase in which it can be computed."""
    earliest = {carry.old: 0 for carry in loop.carries}
    for index, wave in enumerate(waves):
        earliest |= dict.fromkeys(wave.product, index + 1)
    for node in nodes:
        if of_args := [earliest[arg] for arg in loop.graph[node].args if arg in earliest]:
            earliest[node] = max(of_args)
    return earliest


def _nodes_of(reads: Iterable[Read]) -> list[Node]:
    return [node for read in reads for node in read.nodes]
