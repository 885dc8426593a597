"""The reductions that span several warps. Those of one wave form a *level*, and share one exchange."""

import itertools
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from jax import Array

from jaxgru._cell.loop import Loop
from jaxgru._cell.problem import Arrays
from jaxgru._gpu.lib.reducing import Reduction, RowLayout
from jaxgru._gpu.lib.threads import Thread
from jaxgru._gpu.persistent.config import StageScratch
from jaxgru._pointwise.program import Node, Nodes
from jaxgru._pointwise.reductions import REDUCTIONS


class Level(NamedTuple):
    """Some reductions, and the nodes of each one's tiles."""

    reductions: tuple[Reduction, ...]
    tiles: tuple[Nodes, ...]

    @classmethod
    def of(cls, loop: Loop, nodes: Nodes, layout: RowLayout) -> "Level":
        ops = [loop.graph[node] for node in nodes]
        return cls(tuple(Reduction(op.name, op.param, layout) for op in ops), tuple(op.args for op in ops))

    @property
    def board_words(self) -> int:
        return sum(reduction.board_words for reduction in self.reductions)


def across_warps(loop: Loop, layout: RowLayout) -> list[Node]:
    """The loop's reductions that span several warps."""
    ops = {node: loop.graph[node] for node in loop.needed_nodes() if loop.graph[node].name in REDUCTIONS}
    return [node for node, op in ops.items() if Reduction(op.name, op.param, layout).needs_a_board]


class BoardContext(NamedTuple):
    """All that a thread knows of one level's board, which has so many `words` for each of the group's rows.

    Attributes:
        is_last: Whether no exchange of the step comes after this one.
    """

    words: int
    is_last: bool
    thread: Thread
    row: Array
    scratch: StageScratch
    mailbox: Any


class Board(ABC):
    """Memory that all the blocks of a group write to and read from."""

    @abstractmethod
    def write(self, step: Array, place: Array, value: Array, lane: Array, lanes: int) -> None:
        """Writes a word in the thread's row. So many `lanes` hold the same word, and this thread is one of them."""

    @abstractmethod
    def finish(self, step: Array) -> None:
        """Waits for the other blocks' words, unless the wave's meeting does that."""

    @abstractmethod
    def read(self, step: Array, place: Array) -> Array: ...

    @abstractmethod
    def close(self) -> None: ...


class LevelExchange:
    """A level in a group of blocks, with the methods of an `Exchange`. `column` is the first of the thread's units."""

    def __init__(self, level: Level, board: Board, column: Array) -> None:
        self._level = level
        self._board = board
        self._column = column
        self._offsets = list(itertools.accumulate((each.board_words for each in level.reductions), initial=0))
        self.finish = board.finish
        self.close = board.close

    def submit(self, step: Array, operand: Arrays) -> None:
        tiles = iter(operand)
        for reduction, nodes, offset in zip(self._level.reductions, self._level.tiles, self._offsets, strict=False):
            partial = reduction.of_piece([next(tiles) for _ in nodes], self._column)
            for place, value in reduction.board_entries(partial, self._column):
                self._board.write(step, place + offset, value, reduction.lane(self._column), reduction.lanes)

    def start(self, step: Array) -> None:
        pass

    def collect(self, step: Array) -> Arrays:
        def result(reduction: Reduction, offset: int) -> Array:
            return reduction.of_group(lambda place: self._board.read(step, place + offset), self._column)[-1]

        return tuple(map(result, self._level.reductions, self._offsets))
