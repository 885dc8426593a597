"""The bridge from Pallas values to PTX registers. The only module that reaches below Pallas.

The kernels are written from one thread's point of view. A *scalar* (shape `()`) is one value in each thread,
which may differ between threads. A *vector* is `n` values in each thread; Pallas sees it as an array of
`128 * n` values spread over a warpgroup. Ordinary `jax.numpy` arithmetic works on both.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils as mgpu_utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

WARPGROUP = 128
# From jax 0.12 on, inline code may take a kernel's input only if it says that it does not write to it.
_READ_ONLY = plgpu.RefType(**({"write": False} if hasattr(plgpu.RefType, "write") else {}))  # type: ignore[arg-type]


def length(x: Array) -> int:
    """The number of values that each thread holds."""
    return x.size // WARPGROUP if x.ndim else 1


def shared_address(ref: jax.Ref) -> Array:
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=_struct(jnp.int32, 1))
    def address(_: object, memref: ir.Value) -> Any:
        return _from_words([llvm.ptrtoint(_i32(), mgpu_utils.memref_ptr(memref))], jnp.int32, 1)

    return address(ref)


def asm(
    code: Callable[..., str], results: Sequence[tuple[Any, int]], *args: Any, pure: bool = False, writes: bool = False
) -> list[Array]:
    """Inlines `code(*results, *args)`, where each is a list of register names: 32-bit words, or a ref's pointer.

    `results` gives each result's dtype and its length in each thread. `writes` says that the code writes to the ref.
    """
    ref_type = plgpu.RefType() if writes else _READ_ONLY
    types = [ref_type if isinstance(arg, jax.Ref) else layout_of(arg.shape) for arg in args]
    sizes = [np.dtype(dtype).itemsize * n // 4 for dtype, n in results]
    arg_sizes = [1 if isinstance(arg, jax.Ref) else arg.dtype.itemsize * length(arg) // 4 for arg in args]
    names, count = (f"${i}" for i in itertools.count()), sum(sizes)
    text = code(*([next(names) for _ in range(size)] for size in [*sizes, *arg_sizes]))

    @plgpu.inline_mgpu(arg_types=types, return_type=[_struct(*result) for result in results])
    def emit(_: object, *values: Any) -> list[ir.Value]:
        flat = [word for value in values for word in _to_words(value)]
        constraints = ["=r"] * count + ["r" if word.type == _i32() else "l" for word in flat]
        struct = llvm.StructType.get_literal([_i32()] * count)
        out_type = ir.Type.parse("!llvm.void") if count == 0 else _i32() if count == 1 else struct
        out: Any = llvm.inline_asm(out_type, flat, f"{{ {text} }}", ",".join(constraints), has_side_effects=not pure)
        words = (out if count == 1 else llvm.extractvalue(_i32(), out, [i]) for i in range(count))
        return [_from_words([next(words) for _ in range(size)], *r) for size, r in zip(sizes, results, strict=True)]

    return emit(*args)


def guarded(when: Array | None, code: Callable[..., str], *args: Array) -> None:
    """Inlines one instruction for the threads in which `when` is true, or for all."""
    if when is None:
        asm(code, [], *args)
    else:
        guard = ".reg .pred p; setp.ne.s32 p, {}, 0; @p "
        asm(lambda flag, *regs: guard.format(*flag) + code(*regs), [], as_word(when), *args)


def as_word(flag: Array) -> Array:
    """A boolean as 0 or 1. For each `astype` of a boolean, Mosaic would start `ptxas` to ask for its version."""
    return lax.select(flag, jnp.int32(1), jnp.int32(0))


def layout_of(shape: tuple[int, ...]) -> Any:
    return plgpu.Layout.WG_STRIDED(shape, vec_size=shape[0] // WARPGROUP) if shape else plgpu.Layout.WG_SPLAT(())


def _struct(dtype: DTypeLike, n: int) -> plgpu.ShapeDtypeStruct:
    shape = () if n == 1 else (WARPGROUP * n,)
    return plgpu.ShapeDtypeStruct(shape, np.dtype(dtype), layout_of(shape))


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
    struct, element = _struct(dtype, n), mgpu_utils.dtype_to_ir_type(np.dtype(dtype))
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
