"""Groups of blocks that wait for each other without a cluster, and can never hang.

CUDA does not promise that a grid's blocks run together: another kernel or process may hold SMs. So a block
takes its group and its place from a ticket, which makes the running blocks complete the oldest group first, and no
block waits for a step until its whole group is known to be running.

One word for each group settles that. The last member to arrive sets it to *together*. A member that has waited too
long sets it to *alone*, and does the whole group's work by itself, one step of one member at a time. That is slow, and
gives the same bits. The others leave, which frees their SMs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxgru._gpu.lib import ptx, threads
from jaxgru._gpu.lib.memory import Shared, divide
from jaxgru._gpu.lib.threads import Thread

_LINE = 32  # Each word has a cache line to itself.
_WORDS = 10  # For each group: its verdict, a counter for each warp's share of K, and the first's tickets.
_LEAVES, _TOGETHER, _ALONE = range(3)


class Round(NamedTuple):
    """Some steps of one member's work. The defaults are those of a block that takes its own through all of time.

    Attributes:
        thread: Its `cluster` is the group, and its `block` is the member.
        together: Whether the other members are running, and must be waited for.
        writes: Whether the results count. If not, the round only submits its operands.
        counters: The ref of `counters`.
        section: The group's section of the units.
    """

    thread: Thread
    start: Array | int
    stop: Array | int
    together: Array | None = None
    writes: Array | None = None
    counters: Any = None
    section: Array | int = 0


class Group(NamedTuple):
    """The sizes of a group's work. `steps_of` gives the steps of the group with that number."""

    blocks: int
    exchanges: int
    most_steps: int
    steps_of: Callable[[Array], Array | int]


def counters(groups: int) -> Array:
    return jnp.zeros((groups, _WORDS * _LINE), jnp.int32)


def word(ref: jax.Ref, group: Array, index: Array | int, when: Array | bool) -> ptx.Span:
    return ptx.Span(ref, group, jnp.int32(_LINE) * index, 0, jnp.where(when, jnp.int32(1), jnp.int32(0)), 4)


def patience(blocks: int, exchanges: int) -> int:
    """How often a member polls for the rest: for longer than earlier groups run, and about as long as working alone."""
    return min(20_000 + 16 * blocks * exchanges, 2**31 - 1)


def rounds_alone(blocks: int, exchanges: int) -> int:
    """How many rounds a block that works alone takes for one step.

    It runs the step for every member, once for each exchange and once more. Each time, one more exchange finds the
    right operand from all members. Only the last time does it write.
    """
    return (exchanges + 1) * blocks


def run(body: Callable[[Round], None], thread: Thread, sizes: Group, ref: jax.Ref, scratch: jax.Ref) -> None:
    """Joins a group, and runs this block's rounds. `ref` holds `counters`, and `scratch` has two idle words."""
    ticket, role = _join(thread, sizes, ref, scratch)
    group, member = divide(ticket, sizes.blocks)
    together = role == _TOGETHER
    steps = sizes.steps_of(group)
    rounds_in_step = rounds_alone(sizes.blocks, sizes.exchanges)

    def one_round(index: Array, _: None) -> None:
        step, within_step = divide(index, rounds_in_step)
        repetition, other_member = divide(within_step, sizes.blocks)
        playing = thread._replace(cluster=group, block=jnp.where(together, member, other_member))
        stop = jnp.where(together, steps, step + 1)
        body(Round(playing, step, stop, together, together | (repetition == sizes.exchanges), ref))

    # A member of a whole group has one round, and one that leaves has none.
    threads.loop(0, jnp.where(role == _ALONE, rounds_in_step * steps, role), one_round, None)


def _join(thread: Thread, sizes: Group, ref: jax.Ref, scratch: jax.Ref) -> tuple[Array, Array]:
    """The block's ticket, and its role: `_TOGETHER`, `_ALONE` or `_LEAVES`. One thread finds them for all."""
    first = (thread.warp == 0) & (thread.lane == 0)
    ticket = ptx.increment(word(ref, jnp.int32(0), _WORDS - 1, first))
    group, member = divide(ticket, sizes.blocks)
    verdict = word(ref, group, 0, first)
    is_last = member == sizes.blocks - 1
    ptx.await_nonzero(verdict, jnp.where(is_last, 0, patience(sizes.blocks, sizes.exchanges * sizes.most_steps)))
    proposal = jnp.where(is_last, _TOGETHER, _ALONE)
    earlier = ptx.set_if_zero(verdict, proposal)
    role = jnp.where(earlier == 0, proposal, jnp.where(earlier == _TOGETHER, _TOGETHER, _LEAVES))

    board = Shared.of(scratch).as_words()
    board.store(ticket, first)
    board.moved(1).store(role, first)
    ptx.sync_block()
    return board.load(1), board.moved(1).load(1)
