"""What the exchanges within one block or one cluster share: their barriers, and how many clusters run at once."""

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxgru._cell.cell import Matmul
from jaxgru._devices import Device
from jaxgru._gpu.lib import ptx
from jaxgru._gpu.lib.memory import Shared
from jaxgru._gpu.lib.threads import Thread
from jaxgru._gpu.persistent.config import Grid, StageScratch
from jaxgru._gpu.persistent.exchange import Exchange, Exchanging, StageContext
from jaxgru._gpu.persistent.levels import Board, BoardContext

# How many clusters of each size run at once on Hopper's 132 SMs.
_CLUSTERS_ON_HOPPER = {1: 132, 2: 64, 4: 28, 6: 14, 8: 14}
LARGEST_CLUSTER = max(_CLUSTERS_ON_HOPPER)


def clusters_at_once(blocks: int, device: Device) -> int:
    """How many clusters of this size the device runs at once, with one block on each SM.

    A cluster cannot span two GPCs, and JAX does not say how a card's SMs fall into those. Where the count has not been
    measured, it is that of the least favourable size of GPC: a cluster too many would double a launch's time.
    """
    assert device.architecture is not None
    gpc_sizes = device.architecture.gpc_sizes
    if blocks == 1 or not gpc_sizes:
        return _CLUSTERS_ON_HOPPER[blocks] * device.sms // _CLUSTERS_ON_HOPPER[1]
    return min((device.sms // size) * (size // blocks) for size in gpc_sizes)


class OneCluster(Exchanging):
    """A configuration whose group is one block or one cluster."""

    def _several_blocks(self) -> str:
        return f"{self.blocks} blocks that exchange through a cluster"

    def runs_on(self, device: Device) -> bool:
        return self.blocks <= (LARGEST_CLUSTER if device.clusters else 1)

    @property
    def writes_late(self) -> bool:
        """Few rows leave time for that while the operand travels between blocks."""
        return self.blocks > 1 and self.rows <= 4

    def grid(self, groups: int) -> Grid:
        return Grid(groups, self.blocks)

    def groups_at_once(self, device: Device) -> int:
        return clusters_at_once(self.blocks, device)

    def exchange_microseconds(self, matmul: Matmul, backward: bool) -> float:
        return 0.3 + 3.5e-4 * matmul.gates * self.rows * self.units

    def board(self, context: BoardContext) -> Board:
        return _BoardInEachBlock(self, context)

    def board_microseconds(self) -> float:
        return 0.3

    def board_scratch(self, words: int) -> StageScratch:
        board = ShapeDtypeStruct((2, self.rows, words), jnp.float32)
        return StageScratch(sums=board, barriers=self._barriers_scratch)

    @property
    def _barriers_scratch(self) -> ShapeDtypeStruct | None:
        return ShapeDtypeStruct((2, 2), jnp.int32) if self.blocks > 1 else None


class Link:
    """One exchange's way between the blocks, which write to each other's shared memory and wait for those bytes."""

    def __init__(self, config: Exchanging, thread: Thread, barriers: Shared, is_last: bool) -> None:
        self._blocks = config.blocks
        self._barriers = barriers
        self._leader = (thread.warp == config.warps - 1) & (thread.lane == 0)
        if self._blocks > 1:
            for slot in range(2):
                ptx.init_barrier(barriers.moved(jnp.int32(slot)).address, self._leader)
            if is_last:  # All the exchanges' barriers are ready now.
                ptx.sync_cluster()

    def put(self, place: Shared, value: Array, slot: Array, block: Array | int, when: Array | None = None) -> None:
        """Writes to that place in a block of the cluster.

        A send that only some lanes make takes a branch, and lanes that send to one address take turns.
        """
        if self._blocks == 1:
            place.store(value, when)
        else:
            place.within(block).send(value, self._barriers.moved(slot).within(block), when)

    def await_cluster(self, step: Array, count: Array | int) -> None:
        """Waits until `count` bytes have come from the cluster's blocks, this one included."""
        if self._blocks == 1:
            ptx.sync_block()
            return
        barrier = self._barriers.moved(step & 1).address
        ptx.expect_bytes(barrier, count, self._leader)
        ptx.await_barrier(barrier, (step >> 1) & 1)

    def close(self) -> None:
        """Keeps a block alive while its sends are on their way."""
        if self._blocks > 1:
            ptx.sync_cluster()


class WithBarriers(Exchange):
    """A stage's exchange through a `Link`."""

    def __init__(self, context: StageContext) -> None:
        super().__init__(context)
        self.link = Link(self.config, self.thread, self.memory.barriers, context.is_last)

    def close(self) -> None:
        self.link.close()


class _BoardInEachBlock(Board):
    """Every block has a copy of the whole board, with two slots that are used in turn."""

    def __init__(self, config: OneCluster, context: BoardContext) -> None:
        memory: StageScratch = jax.tree.map(Shared.of, context.scratch)
        self._blocks = config.blocks
        self._bytes = 4 * config.rows * context.words
        self._own_row = memory.sums.moved(0, context.row)
        self._link = Link(config, context.thread, memory.barriers, context.is_last)

    def write(self, step: Array, place: Array, value: Array, lane: Array, lanes: int) -> None:
        """Each lane writes to another block."""
        slot = step & 1
        for first in range(0, self._blocks, lanes):
            block = jnp.minimum(lane + first, self._blocks - 1)
            self._link.put(self._own_row.moved(slot, 0, place), value, slot, block, lane + first < self._blocks)

    def finish(self, step: Array) -> None:
        self._link.await_cluster(step, self._bytes)

    def read(self, step: Array, place: Array) -> Array:
        return self._own_row.moved(step & 1, 0, place).load(1)

    def close(self) -> None:
        self._link.close()
