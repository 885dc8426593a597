"""How a CPU's scans cut time into chunks.

A chunk should have enough rows, over all its steps, that a matmul on them keeps every core busy. It should have few
enough that its arrays stay in cache, and that the next chunk reuses their pages.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgru._cell.problem import Inputs, Outputs, Spec

ROWS = 1024  # over all the steps of a chunk
MOST_STEPS = 256  # A `vmap` around a function that has already been traced adds rows that are not known here.

_Carry = TypeVar("_Carry")
_Xs = TypeVar("_Xs")
_Ys = TypeVar("_Ys")


def length_for(steps: int, rows: int) -> int:
    """The number of steps in a chunk. If possible it divides `steps`, as a remainder is a second loop to compile."""
    if jax.export.is_symbolic_dim(steps) or jax.export.is_symbolic_dim(rows):
        return 1
    best = max(1, min(ROWS // max(rows, 1), MOST_STEPS))
    if steps < 2 * best:
        return steps
    nearby = [*range(best, best // 2, -1), *range(best + 1, 2 * best), *range(best // 2, best // 4, -1)]
    return next((length for length in nearby if steps % length == 0), best)


def with_remainder(layer: Callable[[int, Inputs], Outputs], spec: Spec, inputs: Inputs) -> Outputs:
    """Runs `layer(length, inputs)`, which takes only whole chunks of that length, on any number of steps."""
    steps, rows, _ = inputs.xs.shape
    length = length_for(steps, rows * spec.examples)
    remainder = steps % length
    if remainder == 0:
        return layer(length, inputs)
    if remainder == 1:  # XLA would inline a loop of one step, and may round its result differently for each reader.
        remainder += length

    parts = [(length, slice(None, -remainder)), (remainder, slice(-remainder, None))]
    order = -1 if spec.reverse else 1
    carry = inputs.carry
    pieces = []
    for length, span in parts[::order]:
        per_step = tuple(x[span] for x in inputs.extras.per_step)
        carry, ys = layer(length, Inputs(carry, inputs.xs[span], inputs.extras._replace(per_step=per_step)))
        pieces.append(ys)
    return Outputs(carry, tuple(jnp.concatenate(pair) for pair in zip(*pieces[::order], strict=True)))


def times(inputs: Inputs) -> Array:
    """The position of each step. It is unsigned, or JAX would emit code for negative indices."""
    return jnp.arange(inputs.xs.shape[0], dtype=jnp.uint32)


def scan(
    chunk: Callable[[_Carry, _Xs], tuple[_Carry, _Ys]], carry: _Carry, xs: _Xs, length: int, reverse: bool
) -> tuple[_Carry, _Ys]:
    """`lax.scan`, for a function that takes `length` steps at a time."""
    steps = jax.tree.leaves(xs)[0].shape[0]
    if steps == length:
        return chunk(carry, xs)
    if length == 1:  # XLA would copy each sequence to give it an axis of size one.

        def step(carry: _Carry, now: _Xs) -> tuple[_Carry, _Ys]:
            carry, ys = chunk(carry, jax.tree.map(lambda x: x[None], now))
            return carry, jax.tree.map(lambda y: y[0], ys)

        return lax.scan(step, carry, xs, reverse=reverse)
    in_chunks = jax.tree.map(lambda x: x.reshape(steps // length, length, *x.shape[1:]), xs)
    carry, ys = lax.scan(chunk, carry, in_chunks, reverse=reverse)
    return carry, jax.tree.map(lambda y: y.reshape(steps, *y.shape[2:]), ys)
