"""Which configuration of the persistent kernel takes a problem: small rules, with no search at run time."""

from collections.abc import Iterator
from dataclasses import replace

from jaxgru._cell.problem import Problem
from jaxgru._devices import Device
from jaxgru._gpu.persistent import sections
from jaxgru._gpu.persistent.barriers import OneCluster
from jaxgru._gpu.persistent.between_warps import BetweenWarps
from jaxgru._gpu.persistent.config import Persistent
from jaxgru._gpu.persistent.in_cluster import InCluster
from jaxgru._gpu.persistent.through_global_memory import ThroughGlobalMemory


def in_one_cluster(problem: Problem, device: Device, backward: bool) -> Persistent | None:
    """The configuration that gives each few rows one block or one cluster, if their weights fit there."""
    found = []
    for count in (*reversed(sections.counts(problem.cell)), 1):  # Among equals, the smallest clusters win.
        if config := _for_each_set(sections.of_problem(problem, count), device, backward):
            found.append(replace(config, sections=count))
    return min(found, key=lambda config: config.microseconds(problem, device, backward), default=None)


def _for_each_set(problem: Problem, device: Device, backward: bool) -> Persistent | None:
    """`in_one_cluster`, with no further cut into sections.

    A step is a chain of dependent instructions, which is shortest when the work is spread thin: narrow blocks and
    few rows. That holds while all clusters run at once. Past that, wide blocks of eight rows waste the least.
    """
    widest_so_far = None
    for config in _thinnest_first(problem, backward):
        if config.runs_on(device):
            widest_so_far = _fitted(config, problem, device, backward) or widest_so_far
            if widest_so_far and widest_so_far.card_fills(problem, device) == 1:
                break
    return widest_so_far


def _fitted(config: OneCluster, problem: Problem, device: Device, backward: bool) -> Persistent | None:
    """`config.fitted`. Turing also keeps inputs in registers, so it moves weights to shared memory if they fit there.

    Otherwise, the forward pass of an LSTM with 128 units would spill 200 bytes in each thread.
    """
    if device.is_turing and isinstance(config, BetweenWarps) and not backward:
        lighter = replace(config, resident=24).fitted(problem.cell, device, backward)
        if lighter is not None:
            return lighter
    return config.fitted(problem.cell, device, backward)


def _thinnest_first(problem: Problem, backward: bool) -> Iterator[OneCluster]:
    between_warps = list(BetweenWarps.candidates(problem, backward))
    yield from between_warps
    if problem.cell.widest > 64 or not between_warps:
        yield from InCluster.candidates(problem, only_full_blocks=bool(between_warps))


def through_global_memory(problem: Problem, device: Device, backward: bool) -> list[Persistent]:
    """All such configurations that hold the weights."""
    candidates = ThroughGlobalMemory.candidates(problem, device)
    return list(filter(None, (config.fitted(problem.cell, device, backward) for config in candidates)))
