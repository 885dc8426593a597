"""The persistent kernel for a cell that has no stage. Its units are independent, so no block waits for another.

Such a pass only streams its sequences, and its speed is that of memory if enough bytes are on their way.
"""

from jaxgru._cell.cell import Cell
from jaxgru._cell.problem import Problem
from jaxgru._devices import Device
from jaxgru._gpu.lib.memory import ceil_div, divide
from jaxgru._gpu.lib.threads import Thread
from jaxgru._gpu.persistent.config import Grid, Persistent

MAX_WIDTH = 2**24  # The bytes in a row of all the gates must fit 32 bits.
MAX_SEQUENCES = 20  # Shared memory must hold two steps of each.
_WARPS = 4
_BLOCKS_ON_AN_SM = 4


class WithoutExchange(Persistent):
    """It is always exact, as the hardware's faster functions would have no rounding of a matmul to hide behind."""

    @classmethod
    def serving(cls, problem: Problem, device: Device, backward: bool) -> "WithoutExchange":
        """A warp takes one row or several. While the card has room, threads take few units and fetch far ahead."""
        width = problem.cell.widest
        values = problem.sets * problem.rows * width
        fills_the_card = values >= _BLOCKS_ON_AN_SM * device.sms * 32 * _WARPS * 4
        # Turing has no room for the most sequences at four units a thread, and fetches only one step ahead.
        vector = 4 if fills_the_card and width % 4 == 0 and not device.is_turing else 2
        lanes = next((lanes for lanes in (4, 8, 16) if lanes * vector >= width), 32)
        units = lanes * vector
        ring_steps = 2 if device.is_turing else 4 if fills_the_card else 16
        config = cls(ceil_div(width, units), units, _WARPS, 32 * _WARPS // lanes, 0, ring_steps, exact=True)
        fitted = config.fitted(problem.cell, device, backward)
        assert fitted is not None, "`MAX_SEQUENCES` leaves room for the shortest ring"
        return fitted

    def _several_blocks(self) -> str:
        return f"{self.blocks} independent blocks"

    def looks_ahead(self, backward: bool) -> bool:
        return False

    def grid(self, groups: int) -> Grid:
        return Grid(groups * self.blocks, 1)

    def in_group(self, thread: Thread) -> Thread:
        group, block = divide(thread.cluster, self.blocks)
        return thread._replace(cluster=group, block=block)

    def groups_at_once(self, device: Device) -> int:
        return _BLOCKS_ON_AN_SM * device.sms // self.blocks

    def _one_fill_microseconds(self, cell: Cell, backward: bool) -> float:
        return 0.2
