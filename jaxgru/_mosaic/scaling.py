"""Float16 operands with float32's range.

Float16 has TF32's precision in half the space and at twice the speed, but not its range. So both operands of the
recurrent matmul are scaled by powers of two: the weights for each output, and the other operand for each row and
step. Tiny gradients and huge states lose nothing, and rows do not affect each other.
"""

import jax.numpy as jnp
from jax import Array, lax


def factors(largest: Array) -> tuple[Array, Array]:
    """The power of two that brings a float32 magnitude into [2**14, 2**15), and its inverse."""
    exponent = jnp.maximum(lax.bitcast_convert_type(largest, jnp.int32) >> 23, 15)
    scale, inverse = (lax.bitcast_convert_type(e << 23, jnp.float32) for e in (268 - exponent, exponent - 14))
    return scale, inverse


def narrow(x: Array, axes: int | tuple[int, ...]) -> tuple[Array, Array]:
    """`x` scaled and in float16, and the largest finite magnitudes along `axes`, by which it was scaled."""
    x = x.astype(jnp.float32)
    largest = jnp.where(jnp.isfinite(x), jnp.abs(x), 0).max(axes, keepdims=True)
    return (x * factors(largest)[0]).astype(jnp.float16), largest


def narrow_weights(w_hh: Array, width: int, backward: bool) -> tuple[Array, Array]:
    """(sets, H, gates * H) as float16 (sets, width, gates, width), and each output's magnitude (sets, outputs)."""
    sets, hidden, _ = w_hh.shape
    w, largest = narrow(w_hh.reshape(sets, hidden, -1, hidden), (2, 3) if backward else 1)
    return jnp.pad(w, [(0, 0), (0, width - hidden), (0, 0), (0, width - hidden)]), largest.reshape(sets, -1)
