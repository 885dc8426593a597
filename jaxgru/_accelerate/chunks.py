"""Running a scan as a loop over chunks of time."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from jaxgru import _compat
from jaxgru._accelerate.memory import Chunks

# From a number of steps, and the scan's operands for those steps, to its results.
Run = Callable[[int, Sequence[Array]], list[Array]]
_Progress = tuple[list[Array], list[Array]]  # The carry, and the outputs so far.


def in_chunks(run: Run, scan: JaxprEqn, args: Sequence[Array], chunks: Chunks) -> list[Array]:
    """The scan's results. Each chunk reads and writes its own part of the sequences, so that none is copied whole."""
    steps, reverse = scan.params["length"], scan.params["reverse"]
    wrap: Callable[..., Callable[..., list[Array]]] = jax.checkpoint if chunks.recomputed else lambda f: f
    if chunks.steps == steps:
        return wrap(functools.partial(run, steps))(args)

    constant_count, carry_count = _compat.scan_counts(scan)
    constants = args[:constant_count]
    first_carry = args[constant_count : constant_count + carry_count]
    xs = args[constant_count + carry_count :]

    def advance(length: int, progress: _Progress, start: Array | int) -> _Progress:
        def chunk(carry: Sequence[Array], start: Array | int) -> list[Array]:
            return run(length, [*constants, *carry, *(lax.dynamic_slice_in_dim(x, start, length) for x in xs)])

        carry, ys = progress
        results = wrap(chunk)(carry, start)
        parts = zip(ys, results[carry_count:], strict=True)
        return results[:carry_count], [lax.dynamic_update_slice_in_dim(y, part, start, 0) for y, part in parts]

    count, remainder = divmod(steps, chunks.steps)
    starts = chunks.steps * jnp.arange(count) + (remainder if reverse else 0)
    ys = [ad.instantiate_zeros(ad.Zero(aval)) for aval in _compat.avals(scan.outvars[carry_count:])]
    progress, _ = lax.scan(
        lambda progress, start: (advance(chunks.steps, progress, start), None),
        (list(first_carry), ys),
        starts,
        reverse=reverse,
    )
    if remainder:
        progress = advance(remainder, progress, 0 if reverse else steps - remainder)
    return [*progress[0], *progress[1]]
