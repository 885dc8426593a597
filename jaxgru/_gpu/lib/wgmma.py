"""A block's tile of a float16 matmul, on Hopper's `wgmma` and Pallas' warp-specialised pipeline.

A block has three warpgroups. The last one only copies the operand and the weights to shared memory. The other two each
multiply half of the tile's columns, and do all the kernel's other work. Like `mosaic`, this module is imported only
when a kernel is traced.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxgru._gpu.lib.tile_product import MULTIPLYING_WARPGROUPS, TILE_ROWS, TileProduct

_COPYING_REGISTERS = 24  # The copying warpgroup gives the rest of its registers to the others.
# `wgmma` reads its operands in blocks of eight rows and 128 bytes, each with its 16-byte words shuffled.
_WGMMA_ORDER = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)


def with_product(product: TileProduct, work: Callable[[Callable[[], None]], None]) -> None:
    """See `threads.with_product`."""
    rows = pl.ds(product.row_tile * TILE_ROWS, TILE_ROWS)
    columns = pl.ds(product.column_tile * product.columns, product.columns)
    warpgroup = lax.axis_index("warpgroup")
    own_count = product.columns // MULTIPLYING_WARPGROUPS
    own_columns = pl.ds(warpgroup * own_count, own_count)

    def in_chunks(count: int, shared_along: str, blocks: int) -> plgpu.BlockSpec:
        """If several blocks of a cluster need the same array, each fetches a part of it for all of them."""
        return plgpu.BlockSpec(
            (count, product.depth),
            lambda chunk: (0, chunk),
            transforms=_WGMMA_ORDER,
            memory_space=plgpu.SMEM,
            collective_axes=(shared_along,) if blocks > 1 else (),
        )

    def run(factors: Any, factors_have_arrived: Any, sums_are_ready: Any) -> None:
        def add_chunk(indices: tuple[Array], operand: Any, weights: Any, total: Array) -> Array:
            def of_chunk(accumulator: Any) -> Any:
                plgpu.wgmma(accumulator, operand, weights.at[own_columns].transpose((1, 0)))
                return accumulator[...]

            (chunk,) = indices
            by_row = plgpu.Layout.WGMMA.reduce(1)
            factor = plgpu.load(factors.at[chunk], layout=by_row, optimized=False)  # type: ignore[call-arg]
            part = pl.run_scoped(of_chunk, plgpu.ACC((TILE_ROWS, own_count), jnp.float32))
            return total + part * _in_each_column(factor, own_count)

        def multiply(add_all_chunks: Callable[[Array], Array]) -> None:
            plgpu.barrier_wait(factors_have_arrived)
            zeros = plgpu.layout_cast(jnp.zeros((TILE_ROWS, own_count), jnp.float32), plgpu.Layout.WGMMA)
            product.sums[:, own_columns] = add_all_chunks(zeros)
            plgpu.barrier_arrive(sums_are_ready)
            plgpu.barrier_wait(sums_are_ready)

        @pl.when(warpgroup == MULTIPLYING_WARPGROUPS)
        def fetch_factors() -> None:
            plgpu.copy_gmem_to_smem(product.factors.at[:, rows], factors, factors_have_arrived)

        row_blocks, column_blocks = product.cluster
        pipeline = plgpu.emit_pipeline_warp_specialized(
            add_chunk,  # type: ignore[arg-type]
            grid=(product.chunks,),
            in_specs=[in_chunks(TILE_ROWS, "block", column_blocks), in_chunks(product.columns, "tier", row_blocks)],
            max_concurrent_steps=product.ring_steps,
            memory_registers=_COPYING_REGISTERS,
            wg_axis="warpgroup",
            num_compute_wgs=MULTIPLYING_WARPGROUPS,
            compute_context=lambda add_all_chunks: work(functools.partial(multiply, add_all_chunks)),
        )
        pipeline(product.operand.at[rows], product.weights.at[columns])

    pl.run_scoped(
        run,
        plgpu.SMEM((product.chunks, TILE_ROWS), jnp.float32),
        plgpu.Barrier(),
        plgpu.Barrier(num_arrivals=MULTIPLYING_WARPGROUPS),
        collective_axes="warpgroup",
    )


def _in_each_column(of_rows: Array, columns: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(of_rows, (TILE_ROWS, columns), (0,)), plgpu.Layout.WGMMA)
