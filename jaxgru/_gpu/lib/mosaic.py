"""All that the kernels need of Pallas' Mosaic GPU back end. It is the only module that imports that back end.

It also reaches below Pallas, to pass values to inline PTX, so look here first when a new jax breaks the lowering tests.
Older jax lacks the back end, so `bridge` and `threads` import this module only when a kernel is traced.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

_WARPGROUP = 128
# From jax 0.12 on, inline code may take a kernel's input only if it says that it does not write to it.
_READ_ONLY = plgpu.RefType(**({"write": False} if hasattr(plgpu.RefType, "write") else {}))  # type: ignore[arg-type]


def kernel(
    body: Callable[..., None],
    outputs: object,
    scratch: object,
    *,
    clusters: int,
    blocks: int,
    warps: int,
    name: str,
    exact: bool,
) -> Callable[[object], Any]:
    """The function from inputs to outputs that launches `body(inputs, outputs, scratch)`, on pytrees of refs."""
    launch = plgpu.kernel(
        body,
        out_type=[outputs],
        scratch_types=[jax.tree.map(lambda s: plgpu.SMEM(s.shape, s.dtype), scratch)],
        grid=(clusters,),
        grid_names=("cluster",),
        cluster=(blocks,) if blocks > 1 else (),
        cluster_names=("block",) if blocks > 1 else (),
        num_threads=warps // 4,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=not exact, unsafe_no_auto_barriers=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
    )
    return lambda inputs: launch(inputs)[0]


def zeros(n: int) -> Array:
    return plgpu.layout_cast(jnp.zeros(_WARPGROUP * n, jnp.float32), _layout((_WARPGROUP * n,)))


def shared_address(ref: jax.Ref) -> Array:
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=_struct(jnp.int32, 1))
    def address(_: object, memref: ir.Value) -> Any:
        return _from_words([llvm.ptrtoint(_i32(), mgpu_utils.memref_ptr(memref))], jnp.int32, 1)

    return address(ref)


def inline_asm(
    text: str, results: Sequence[tuple[DTypeLike, int]], args: Sequence[Array | jax.Ref], pure: bool, writes: bool
) -> list[Array]:
    """Inlines PTX whose operands are the 32-bit words of the results, and then those of the arguments."""
    ref_type = plgpu.RefType() if writes else _READ_ONLY
    arg_types = [ref_type if isinstance(arg, jax.Ref) else _layout(arg.shape) for arg in args]
    word_counts = [np.dtype(dtype).itemsize * n // 4 for dtype, n in results]

    @plgpu.inline_mgpu(arg_types=arg_types, return_type=[_struct(*result) for result in results])
    def emit(_: object, *values: object) -> list[ir.Value]:
        operands = [word for value in values for word in _to_words(value)]
        words = iter(_call_asm(text, operands, sum(word_counts), pure))
        each_result = zip(word_counts, results, strict=True)
        return [_from_words([next(words) for _ in range(count)], *result) for count, result in each_result]

    return emit(*args)


def _call_asm(text: str, operands: list[ir.Value], count: int, pure: bool) -> list[ir.Value]:
    """The `count` words that the PTX gives."""
    constraints = ["=r"] * count + ["r" if word.type == _i32() else "l" for word in operands]
    if count == 0:
        result_type = ir.Type.parse("!llvm.void")
    elif count == 1:
        result_type = _i32()
    else:
        result_type = llvm.StructType.get_literal([_i32()] * count)
    result: Any = llvm.inline_asm(
        result_type, operands, f"{{ {text} }}", ",".join(constraints), has_side_effects=not pure
    )
    return [result] if count == 1 else [llvm.extractvalue(_i32(), result, [i]) for i in range(count)]


def _layout(shape: tuple[int, ...]) -> Any:
    return plgpu.Layout.WG_STRIDED(shape, vec_size=shape[0] // _WARPGROUP) if shape else plgpu.Layout.WG_SPLAT(())


def _struct(dtype: DTypeLike, n: int) -> plgpu.ShapeDtypeStruct:
    shape = () if n == 1 else (_WARPGROUP * n,)
    return plgpu.ShapeDtypeStruct(shape, np.dtype(dtype), _layout(shape))


def _to_words(value: object) -> list[ir.Value]:
    if not isinstance(value, mgpu.FragmentedArray):
        return [mgpu_utils.memref_ptr(value)]
    register = value.registers.item()
    if not value.shape:
        return [llvm.bitcast(_i32(), register)]
    count = mgpu.bitwidth(register.type) // 32
    words = vector.bitcast(ir.VectorType.get((count,), _i32()), register)
    return [vector.extract(words, [], [i]) for i in range(count)]


def _from_words(words: list[ir.Value], dtype: DTypeLike, n: int) -> Any:
    struct = _struct(dtype, n)
    element = mgpu_utils.dtype_to_ir_type(np.dtype(dtype))
    if n == 1:
        register = llvm.bitcast(element, words[0])
    else:
        packed = vector.from_elements(ir.VectorType.get((len(words),), _i32()), words)
        register = vector.bitcast(ir.VectorType.get((n,), element), packed)
    layout = struct.layout.to_mgpu()
    registers = np.full(layout.registers_shape(struct.shape), register, dtype=object)
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=mgpu_utils.is_signed(struct.dtype))


def _i32() -> ir.Type:
    return ir.IntegerType.get_signless(32)
