"""Launching a kernel, and the control flow of its threads. See `bridge` for what a thread's values are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgru._gpu.lib.bridge import as_word, asm


class Thread(NamedTuple):
    """Where a thread is: its cluster in the grid, its block in the cluster, its warp, and its lane."""

    cluster: Array
    block: Array
    warp: Array
    lane: Array


def _in_own_buffers(arrays: object) -> Any:
    """Keeps XLA from fusing a slice into a launch, which would hand the kernel a pointer into a larger buffer.

    Mosaic refuses such a pointer unless it is aligned to 256 bytes, and XLA does not check that. Besides, an array
    that the kernel updates in place would be read from one buffer and written to another.

    Each array has a barrier of its own, because XLA can see through a barrier that has several operands.
    """
    return jax.tree.map(lax.optimization_barrier, arrays)


def launch(
    body: Callable[..., None],
    inputs: object,
    updated: object,
    outputs: object,
    scratch: object,
    *,
    clusters: int,
    blocks: int,
    warps: int,
    name: str,
    exact: bool = False,
) -> tuple[Any, Any]:
    """Runs `body(thread, inputs, updated, outputs, scratch)` on pytrees of refs; returns `(updated, outputs)`.

    Unless it is `exact`, functions such as `tanh` are the hardware's, which are about as accurate as TF32.
    """
    from jaxgru._gpu.lib import mosaic

    def run(updated_refs: Any) -> Any:
        def kernel(input_refs: Any, output_refs: Any, scratch_refs: Any) -> None:
            (index,) = asm(lambda out: f"mov.u32 {out[0]}, %tid.x;", [(jnp.int32, 1)])
            block = lax.axis_index("block") if blocks > 1 else jnp.int32(0)
            thread = Thread(lax.axis_index("cluster"), block, index >> 5, index & 31)
            body(thread, input_refs, updated_refs, output_refs, scratch_refs)

        launch_on = mosaic.kernel(
            kernel, outputs, scratch, clusters=clusters, blocks=blocks, warps=warps, name=name, exact=exact
        )
        return launch_on(_in_own_buffers(inputs))

    @jax.jit  # The boundary at which the refs become buffers that XLA updates in place.
    def in_place(updated: object) -> tuple[Any, Any]:
        refs = jax.tree.map(jax.new_ref, updated)
        results = run(refs)
        return jax.tree.map(jax.freeze, refs), results

    with jax.enable_x64(False), jax.numpy_dtype_promotion("standard"):
        return _in_own_buffers(in_place(_in_own_buffers(updated)))


def loop(start: Array | int, stop: Array | int, body: Callable[[Array, Any], Any], state: Any) -> Any:
    """`lax.fori_loop`. All threads of a block must have the same bounds."""
    return lax.fori_loop(start, stop, body, state)


def when(condition: Array | None, body: Callable[[], Any], otherwise: Any = None) -> Any:
    """`body()` in the threads where `condition` is true, or in all. It may wait only for those that run it too."""
    return body() if condition is None else lax.switch(as_word(condition), (lambda: otherwise, body))


def zeros(n: int) -> Array:
    """A float32 vector of zeros, in the layout that a loop's carry needs."""
    from jaxgru._gpu.lib import mosaic

    return mosaic.zeros(n)
