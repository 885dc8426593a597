"""How the persistent kernel divides its work. Each way of exchanging operands has a subclass of `Persistent`."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxgru._cell.cell import Cell, Matmul
from jaxgru._cell.problem import Problem
from jaxgru._devices import Device
from jaxgru._gpu.lib import memory
from jaxgru._gpu.lib.memory import ceil_div, divide
from jaxgru._gpu.lib.reducing import RowLayout
from jaxgru._gpu.lib.threads import Thread
from jaxgru._gpu.persistent import sections
from jaxgru._gpu.persistent.prefetch import FLAG_SLOTS, Share


class StageScratch(NamedTuple):
    """A stage's shared memory: shapes outside the kernel, and refs or positions inside it.

    What other blocks write has two slots, which are used in turn, as no block can be two steps ahead of another.

    Attributes:
        weights: Those that do not fit the registers.
    """

    weights: Any = None
    sums: Any = None
    operand: Any = None
    scales: Any = None
    barriers: Any = None


class Grid(NamedTuple):
    """A launch's clusters, and the blocks in each."""

    clusters: int
    blocks: int


@dataclass(frozen=True)
class Persistent(ABC):
    """A *group* of `blocks` blocks takes `rows` batch rows through all of time. Each block owns `units` of every tile.

    All warps share the matmuls. For the pointwise work, each thread of some or all takes adjacent units of one row. A
    tile that is narrower than the widest leaves the last lanes idle.

    Attributes:
        resident: How many fragments of weights each warp holds in registers. Shared memory holds the rest.
        ring_steps: The number of steps of input that are in shared memory or on their way.
        exact: Whether it has float32's precision, not TF32's.
        skips: Whether a group has rows of like lengths, and leaves out the steps that are padding in all of them.
        sections: If there are several, a group takes only one of them. See `sections`.
    """

    blocks: int
    units: int
    warps: int
    rows: int
    resident: int
    ring_steps: int
    exact: bool = False
    skips: bool = False
    sections: int = 1

    prefix: ClassVar[str] = ""  # It goes into the kernel's name.
    meets_by_ticket: ClassVar[bool] = False  # Whether a block finds its group as `groups` says.

    def __str__(self) -> str:
        group = "one block" if self.blocks == 1 else self._several_blocks()
        rows = f"{self.rows} row{'s' * (self.rows > 1)}{', skipping padding' * self.skips}"
        units = f" of each of {self.sections} sections of the units" * (self.sections > 1)
        return f"the {'exact ' * self.exact}persistent kernel, with {group} for {rows}{units},"

    @abstractmethod
    def _several_blocks(self) -> str:
        """Words for a group of more than one block."""

    # The pointwise work

    @property
    def width(self) -> int:
        """The width of a tile, with its padding."""
        return self.blocks * self.units

    @property
    def vector(self) -> int:
        """The number of adjacent units in each thread."""
        return max(2, self.units // 32, self.units * self.rows // (32 * self.warps))

    @property
    def lanes(self) -> int:
        """The number of threads that share a row in a block."""
        return self.units // self.vector

    @property
    def row_layout(self) -> RowLayout:
        return RowLayout(self.vector, span=self.units, width=self.width)

    @property
    def owner_warps(self) -> int:
        """The number of warps that do the pointwise work."""
        return self.rows * self.lanes // 32

    def row_and_lane(self, thread: Thread) -> tuple[Array, Array]:
        """A thread's row in its block, and its position among the threads of that row."""
        if self.lanes == 32:
            return thread.warp, thread.lane
        return divide(32 * thread.warp + thread.lane, self.lanes)

    def ring_shares(self, thread: Thread, row: Array, lane: Array) -> tuple[Share, Share]:
        """A thread's share in prefetching tiles, and in prefetching flags."""
        of_tiles = Share(32 * jnp.minimum(thread.warp, self.owner_warps - 1) + thread.lane, None)
        return of_tiles, Share(row, lane == 0)

    def looks_ahead(self, backward: bool) -> bool:
        """Whether a step's inputs are read during the exchange before it, which takes a ring step and registers."""
        return self.ring_steps > 2 and self.rows <= (8 if backward else 5)

    @property
    def writes_late(self) -> bool:
        """Whether a step's last results are written during the next exchange."""
        return False

    # The launch

    @abstractmethod
    def grid(self, groups: int) -> Grid: ...

    @abstractmethod
    def groups_at_once(self, device: Device) -> int: ...

    def in_group(self, thread: Thread) -> Thread:
        """The thread with its group as its `cluster`, and its block's position in that group as its `block`."""
        return thread

    def stage_scratch(self, matmuls: Sequence[Matmul], backward: bool) -> list[StageScratch]:
        return []

    def levels_scratch(self, cell: Cell, backward: bool) -> list[StageScratch]:
        """An upper bound on the shared memory of the reductions."""
        return []

    def kept_scratch(self, cell: Cell, backward: bool) -> ShapeDtypeStruct | None:
        """Shared memory for what is constant for each unit, if registers are too few for that."""
        return None

    def shared_bytes(self, cell: Cell, backward: bool) -> int:
        """An upper bound. A pass takes less if its sequences have 16 bits, or if it does not read them all."""
        cell = sections.of_cell(cell, self.sections)
        extra_tiles = sum(not extra.is_flag for extra in cell.extras.per_step)
        # Neither a layer's two masks nor the projection's factors may change the choice of a configuration.
        flags = max(len(cell.extras.per_step) - extra_tiles, 2) + 1
        if backward:
            tiles = cell.gate_count + len(cell.saved) + len(cell.stages) + len(cell.outputs)
            flags += len(cell.backward.program.reductions)  # See `with_sums_ahead`.
        else:
            tiles = cell.input_gates
        words = (tiles + extra_tiles) * 32 * self.owner_warps * self.vector + flags * FLAG_SLOTS
        ring = ShapeDtypeStruct((self.ring_steps, words), jnp.int32)
        matmuls = cell.stages[::-1] if backward else cell.stages
        of_exchanges = self.stage_scratch(matmuls, backward), self.levels_scratch(cell, backward)
        return memory.shared_bytes((of_exchanges, self.kept_scratch(cell, backward), ring))

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def fitted(self, cell: Cell, device: Device, backward: bool) -> Self | None:
        """This configuration with as long a ring as the shared memory holds, if that is two steps or more.

        Any shared memory that is left takes the weights whose registers the pointwise work needs.
        """
        fewest_resident = max(self.resident - self._crowded_out(cell, backward), 0)
        rings = range(self.ring_steps, 1, -1)
        for ring_steps, resident in itertools.product(rings, range(fewest_resident, self.resident + 1)):
            config = replace(self, ring_steps=ring_steps, resident=resident)
            if config.shared_bytes(cell, backward) <= device.shared_memory:
                return config
        return None

    def _crowded_out(self, cell: Cell, backward: bool) -> int:
        """How many fragments, of four registers each, would make the assembler spill.

        The backward pass of a norm holds each gain and the sum of its gradient, and about 16 registers of statistics.
        """
        if not (backward and cell.has_reductions):
            return 0
        return ceil_div(2 * self.vector * len(cell.extras.constants) + 16, 4)

    def card_fills(self, problem: Problem, device: Device) -> int:
        """How many times over the groups fill the card."""
        groups = problem.sets * self.sections * ceil_div(problem.rows, self.rows)
        return ceil_div(groups, max(self.groups_at_once(device), 1))

    def microseconds(self, problem: Problem, device: Device, backward: bool) -> float:
        """One step's time, by a fit to an H200 that is mostly within 20%. Only its order among kernels matters."""
        cell = sections.of_cell(problem.cell, self.sections)
        return self.card_fills(problem, device) * self._one_fill_microseconds(cell, backward)

    @abstractmethod
    def _one_fill_microseconds(self, cell: Cell, backward: bool) -> float: ...
