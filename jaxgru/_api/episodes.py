"""Where episodes end, which is where the reverse direction of a bidirectional layer resets."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxgru._api import checks


def ends(reset: ArrayLike | None, lengths: ArrayLike | None, mask: ArrayLike | None, time_major: bool) -> Array | None:
    """The reset mask of the reverse direction, which enters each episode at that episode's last step.

    A step ends an episode if the next real step has a reset.
    """
    if reset is None:
        return None
    time_axis = 0 if time_major else -1
    starts = jnp.asarray(checks.flags("reset", reset)).astype(bool)
    starts = jnp.moveaxis(starts, time_axis, 0)
    steps = starts.shape[0]
    next_step = jax.lax.broadcasted_iota(jnp.int32, starts.shape, 0) + 1
    with jax.numpy_dtype_promotion("standard"):
        row_lengths = steps if lengths is None else jnp.asarray(checks.counts("lengths", lengths))[None]
        next_is_valid = next_step < row_lengths
        if mask is not None:
            is_real = jnp.moveaxis(jnp.asarray(checks.flags("mask", mask)).astype(bool), time_axis, 0)
            starts = _at_first_real_step(starts, is_real & (next_step <= row_lengths))
    next_starts = jnp.roll(starts, -1, axis=0)
    ends = next_starts & next_is_valid & (next_step < steps)  # A traced length may exceed the number of steps.
    return jnp.moveaxis(ends, 0, time_axis)


def _at_first_real_step(flags: Array, is_real: Array) -> Array:
    """For each step, the flag of the first real step from there on, or false if there is none. Time is axis 0."""
    step = jax.lax.broadcasted_iota(jnp.int32, flags.shape, 0)
    # Each real step gets a number that grows with time, and whose lowest bit is the step's flag.
    even_and_later = jnp.iinfo(jnp.int32).max - 1
    numbers = jnp.where(is_real, 2 * step + flags.astype(jnp.int32), even_and_later)
    return jax.lax.cummin(numbers, axis=0, reverse=True) % 2 == 1
