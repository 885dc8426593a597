"""Which parts of a split scan share their launches.

A *pair* is two cells with the same equations and sizes, of which neither reads the other, such as an actor's and a
critic's. While the card has room, a pair takes little longer than one of its cells.
"""

from collections.abc import Sequence
from dataclasses import replace

from jaxgru import _dispatch
from jaxgru._accelerate import derivatives, memory
from jaxgru._accelerate.body import Value
from jaxgru._accelerate.labels import size_of
from jaxgru._accelerate.match import Match
from jaxgru._accelerate.moved.costs import Setting
from jaxgru._accelerate.verdict import JudgedPart, SplitScan
from jaxgru._cell.problem import Problem

Turns = list[tuple[int, ...]]  # The order in which the parts run. Each turn has the positions of one part or of two.


def one_by_one(split: SplitScan) -> Turns:
    return [(position,) for position in range(len(split.parts))]


def in_pairs(split: SplitScan, setting: Setting) -> Turns:
    """The turns in which the parts are fastest."""
    may_take_kernels = setting.requested in (None, "pallas")
    if not may_take_kernels or memory.has_symbolic_sizes(setting.scan) or not isinstance(setting.examples, int):
        return one_by_one(split)
    turns: Turns = []
    for level in _levels(split.parts):
        waiting: dict[Problem, int] = {}  # For each problem, a part that has no partner yet.
        for position in level:
            problem = _problem_to_share(split.parts[position], setting)
            if problem is None:
                turns.append((position,))
            elif problem in waiting:
                turns.append((waiting.pop(problem), position))
            else:
                waiting[problem] = position
        turns += [(position,) for position in waiting.values()]
    return turns if len(turns) < len(split.parts) else one_by_one(split)


def _levels(parts: Sequence[JudgedPart]) -> list[list[int]]:
    """The parts' positions, in lists whose parts read only those of earlier lists."""
    levels: list[list[int]] = [[] for _ in parts]
    readable_from: dict[Value, int] = {}  # For each value that a part writes, the first level that may read it.
    for position, judged in enumerate(parts):
        level = max((readable_from.get(x, 0) for x in judged.part.sequences), default=0)
        levels[level].append(position)
        for x in judged.part.outputs:
            readable_from.setdefault(x, level + 1)
    return levels


def _problem_to_share(part: JudgedPart, setting: Setting) -> Problem | None:
    """The part's problem, if it is a cell that would gain by sharing its launches with another of the same problem."""
    match = part.means
    if not isinstance(match, Match) or not match.cell.stages:
        return None
    sets = size_of(match.gates.sets) * setting.examples
    problem = replace(match.problem(setting.scan.params["length"]), sets=sets)
    would_gain = _dispatch.decide(problem, setting.device, None).pairs
    return problem if would_gain and derivatives.can_share_a_run(match) else None
