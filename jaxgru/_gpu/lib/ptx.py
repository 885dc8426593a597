"""The GPU instructions that the kernels use, as Pallas operations.

Those on clusters need sm_90. `fetch` and those in TF32 need sm_80. The rest also work on sm_75: see `turing`.

Each operation gives `asm` a function, usually named `code`, that returns its PTX text. That function takes the results
and then the operands, each as a list of the names of its 32-bit registers, which are called words here.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jaxgru._gpu.lib import turing
from jaxgru._gpu.lib.bridge import as_word, asm, guarded, length
from jaxgru._gpu.lib.bridge import shared_address as shared_address


class OneOf(NamedTuple):
    """The one of several global arrays of one dtype that has the key `which`, which is known only at run time."""

    refs: dict[int, jax.Ref]
    which: Array | int

    @property
    def dtype(self) -> np.dtype:
        return next(iter(self.refs.values())).dtype


def one_of(refs: dict[int, jax.Ref], which: Array | int) -> jax.Ref | OneOf:
    return OneOf(refs, which) if len(refs) > 1 else next(iter(refs.values()))


class Span(NamedTuple):
    """Adjacent values in one row of a 2-D array in global memory.

    Attributes:
        ref: The array.
        row, column, offset: The first value is `ref[row, column + offset]`. `offset` is known at compile time.
        extent: The number of values, from the first, that may be accessed.
        piece: The number of bytes that one instruction accesses.
    """

    ref: jax.Ref | OneOf
    row: Array
    column: Array
    offset: int
    extent: Array
    piece: int


def unpack(x: Array) -> list[Array]:
    """A vector of 32-bit values as scalars."""

    def code(*regs: list[str]) -> str:
        *scalars, words = regs
        return " ".join(f"mov.b32 {scalar}, {word};" for (scalar,), word in zip(scalars, words, strict=True))

    return asm(code, [(x.dtype, 1)] * length(x), x)


def transpose(vectors: Sequence[Array]) -> list[Array]:
    """Transposes, within each thread, the square of 32-bit values whose rows are these vectors."""
    n = len(vectors)

    def code(*regs: list[str]) -> str:
        outs = regs[:n]
        rows = regs[n:]
        cells = list(itertools.product(range(n), repeat=2))
        # A result may share a register with an operand, so every value is read before any is written.
        reads = " ".join(f"mov.b32 x{n * i + j}, {rows[i][j]};" for i, j in cells)
        writes = " ".join(f"mov.b32 {outs[j][i]}, x{n * i + j};" for i, j in cells)
        return f".reg .b32 x<{n * n}>; {reads} {writes}"

    return asm(code, [(vectors[0].dtype, n)] * n, *vectors, pure=True)


def keep_first(x: Array, count: Array) -> Array:
    """A float32 vector with all but its first `count` values made zero."""
    n = length(x)

    def code(out: list[str], words: list[str], count: list[str]) -> str:
        selects = " ".join(f"setp.gt.s32 p, {count[0]}, {i}; selp.b32 y{i}, {words[i]}, 0, p;" for i in range(n))
        writes = " ".join(f"mov.b32 {out[i]}, y{i};" for i in range(n))
        return f".reg .pred p; .reg .b32 y<{n}>; {selects} {writes}"

    return asm(code, [(jnp.float32, n)], x, count, pure=True)[0]


# Global memory. Values past a span's extent read as zero and are not written.


def load_global(span: Span, n: int) -> Array:
    """The span's first `n` values."""

    def access(words: list[str], byte: int) -> str:
        clear = " ".join(f"mov.b32 {word}, 0;" for word in words)
        return f"{clear} @p ld.global{_width(words)} {_list(words)}, [at+{_start(span) + byte}];"

    def code(out: list[str], *place: list[str]) -> str:
        return _pieces(span, place, out, access)

    return asm(code, [(span.ref.dtype, n)], *_place(span))[0]


def store_global(span: Span, value: Array) -> None:
    def access(words: list[str], byte: int) -> str:
        return f"@p st.global{_width(words)} [at+{_start(span) + byte}], {_list(words)};"

    def code(words: list[str], *place: list[str]) -> str:
        return _pieces(span, place, words, access)

    asm(code, [], value, *_place(span), writes=True)


def fetch(span: Span, n: int, address: Array, offset: int, when: Array | None = None) -> None:
    """Starts to copy `n` values to shared memory. See `commit_fetches` and `await_fetches`."""
    cache = "cg" if span.piece == 16 else "ca"  # Only a copy of 16 bytes can bypass L1.
    guard = jnp.int32(1) if when is None else as_word(when)
    word_count = n * span.ref.dtype.itemsize // 4

    def code(to: list[str], guard: list[str], *place: list[str]) -> str:
        def access(_: list[str], byte: int) -> str:
            # Past the span's extent the source's size is zero, and `cp.async` fills the piece with zeros.
            source = f"[at+{_start(span) + byte}], {span.piece}, size"
            copy = f"cp.async.{cache}.shared.global [{to[0]}+{offset + byte}], {source};"
            return f"selp.u32 size, {span.piece}, 0, p; @q {copy}"

        copies = _pieces(span, place, [""] * word_count, access)  # The copied words pass through no registers.
        return f".reg .u32 size; .reg .pred q; setp.ne.s32 q, {guard[0]}, 0; {copies}"

    asm(code, [], address, guard, *_place(span))


def commit_fetches() -> None:
    """Closes a group of this thread's fetches."""
    if not turing.is_target():
        asm(lambda: "cp.async.commit_group;", [])


def await_fetches(pending: int) -> None:
    """Waits for all but the newest `pending` groups of this thread's fetches."""
    if not turing.is_target():
        asm(lambda: f"cp.async.wait_group {pending};", [])


def _place(span: Span) -> tuple[Any, ...]:
    """The operands that locate a span at run time."""
    array = (*span.ref.refs.values(), span.ref.which) if isinstance(span.ref, OneOf) else (span.ref,)
    return *array, span.row, span.column, span.extent


def _start(span: Span) -> int:
    """The span's constant offset in bytes."""
    return span.offset * span.ref.dtype.itemsize


def _pieces(span: Span, place: Sequence[list[str]], words: list[str], access: Callable[[list[str], int], str]) -> str:
    """The text that accesses `words` one piece at a time. `place` holds the registers of `_place(span)`.

    `access(piece's words, piece's first byte)` gives the text for one piece. That text can use two registers: `at` is
    the 64-bit address of `ref[row, column]`, and `p` is true if the piece starts within the span's extent.
    """
    *array, row, column, extent = (word for (word,) in place)
    itemsize = span.ref.dtype.itemsize
    words_per_piece = span.piece // 4
    code = f".reg .u64 at; .reg .pred p; {_at_row(span.ref, array, row)}"
    code += f" mad.wide.u32 at, {column}, {itemsize}, at;"
    for first in range(0, len(words), words_per_piece):
        byte = 4 * first
        code += f" setp.gt.s32 p, {extent}, {byte // itemsize}; "
        code += access(words[first : first + words_per_piece], byte)
    return code


def _at_row(ref: jax.Ref | OneOf, array: list[str], row: str) -> str:
    """The text that sets `at` to the address of a row. `array` holds the first registers of `_place`."""
    if not isinstance(ref, OneOf):
        return f"mad.wide.u32 at, {row}, {ref.shape[1] * ref.dtype.itemsize}, {array[0]};"
    *bases, which = array
    code = ".reg .u32 pitch; mov.u64 at, 0; mov.u32 pitch, 0;"
    for (key, each), base in zip(ref.refs.items(), bases, strict=True):
        code += f" setp.eq.s32 p, {which}, {key}; selp.u64 at, {base}, at, p;"
        code += f" selp.u32 pitch, {each.shape[1] * ref.dtype.itemsize}, pitch, p;"
    return f"{code} mad.wide.u32 at, {row}, pitch, at;"


# Counters in global memory, by which blocks that share no cluster synchronise. A counter is the 32-bit word at a span's
# start.


def _at_word(span: Span, code: Callable[..., str], results: int, *args: Array) -> list[Array]:
    """Inlines `code(*results, address, *args)`, with `p` true in the threads whose span is not empty.

    `results` is the number of int32 results. The results and `args` are scalars, so `code` gets one register for each.
    """

    def text(*regs: list[str]) -> str:
        outs = [word for (word,) in regs[:results]]
        place = regs[results : results + 4]
        operands = [word for (word,) in regs[results + 4 :]]

        def access(words: list[str], byte: int) -> str:
            return code(*outs, f"[at+{_start(span)}]", *operands)

        return _pieces(span, place, [""], access)

    return asm(text, [(jnp.int32, 1)] * results, *_place(span), *args, writes=True)


def increment(span: Span) -> Array:
    """Adds one to the counter, and gives the counter's old value."""

    def code(old: str, at: str) -> str:
        return f"mov.b32 {old}, 0; @p atom.relaxed.gpu.global.add.u32 {old}, {at}, 1;"

    return _at_word(span, code, 1)[0]


def set_if_zero(span: Span, value: Array) -> Array:
    """Sets the counter to `value` if the counter is zero, and gives the counter's old value."""

    def code(old: str, at: str, new: str) -> str:
        return f".reg .b32 x; mov.b32 x, 0; @p atom.relaxed.gpu.global.cas.b32 x, {at}, 0, {new}; mov.b32 {old}, x;"

    return _at_word(span, code, 1, value)[0]


def await_nonzero(span: Span, polls: Array) -> None:
    """Waits until the counter is not zero, but gives up after `polls` reads."""

    def code(at: str, polls: str) -> str:
        start = f".reg .s32 x, left; mov.s32 left, {polls};"
        poll = f"ld.relaxed.gpu.global.u32 x, {at}; sub.s32 left, left, 1; setp.eq.s32 p, x, 0;"
        return f"{start} again: setp.gt.and.s32 p, left, 0, p; @!p bra done; {poll} bra again; done:"

    _at_word(span, code, 0, polls)


def signal(span: Span) -> None:
    """Adds one to the counter, and releases earlier writes to the whole GPU.

    The released writes are this thread's, and those that the thread's block made before a `sync_block`.
    """
    _at_word(span, lambda at: f"@p red.release.gpu.global.add.u32 {at}, 1;", 0)


def await_signals(span: Span, count: Array) -> None:
    """Waits until the counter has reached `count`, and acquires what those signals released."""

    def code(at: str, count: str) -> str:
        return f".reg .u32 x; again: ld.acquire.gpu.global.u32 x, {at}; setp.lt.u32 p, x, {count}; @p bra again;"

    _at_word(span, code, 0, count)


# Shared memory. An address is a scalar, and `offset` a constant number of bytes past it.


def load_shared(address: Array, offset: int, dtype: DTypeLike, n: int) -> Array:
    def code(out: list[str], at: list[str]) -> str:
        return f"ld.shared{_width(out)} {_list(out)}, [{at[0]}+{offset}];"

    return asm(code, [(dtype, n)], address)[0]


def store_shared(address: Array, offset: int, value: Array, when: Array | None) -> None:
    def code(at: list[str], words: list[str]) -> str:
        return f"st.shared{_width(words)} [{at[0]}+{offset}], {_list(words)};"

    guarded(when, code, address, value)


def sync_warp() -> None:
    asm(lambda: "bar.warp.sync 0xffffffff;", [])


def sync_block() -> None:
    # The `.aligned` form needs all warps at one instruction, but LLVM may copy a barrier into both sides of a `when`.
    asm(lambda: "barrier.sync 0;", [])


# Other blocks' shared memory. A barrier completes a phase when the bytes that its block expects have arrived.


def remote_address(address: Array, block: Array | int) -> Array:
    """The address by which this thread reaches `address` in a block of its cluster."""

    def code(out: list[str], at: list[str], block: list[str]) -> str:
        return f"mapa.shared::cluster.u32 {out[0]}, {at[0]}, {block[0]};"

    return asm(code, [(jnp.int32, 1)], address, jnp.int32(block), pure=True)[0]


def send(address: Array, offset: int, value: Array, barrier: Array, when: Array | None) -> None:
    """Stores at a remote address, and counts the bytes on a remote barrier of the same block."""

    def code(at: list[str], words: list[str], barrier: list[str]) -> str:
        store = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{_width(words)}"
        return f"{store} [{at[0]}+{offset}], {_list(words)}, [{barrier[0]}];"

    guarded(when, code, address, value, barrier)


def init_barrier(barrier: Array, when: Array) -> None:
    guarded(when, lambda at: f"mbarrier.init.shared::cta.b64 [{at[0]}], 1;", barrier)
    asm(lambda: "fence.mbarrier_init.release.cluster;", [])


def expect_bytes(barrier: Array, count: Array | int, when: Array) -> None:
    def code(at: list[str], count: list[str]) -> str:
        return f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [{at[0]}], {count[0]};"

    guarded(when, code, barrier, jnp.int32(count))


def await_barrier(barrier: Array, parity: Array) -> None:
    """Waits for the barrier's phase of this parity. The wait acquires at the cluster's scope, where `send` releases."""

    def code(at: list[str], parity: list[str]) -> str:
        attempt = f"mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [{at[0]}], {parity[0]};"
        return f".reg .pred done; again: {attempt} @!done bra again;"

    asm(code, [], barrier, parity)


def sync_cluster() -> None:
    asm(lambda: "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;", [])


def sigmoid(x: Array) -> Array:
    """`1 / (1 + exp(-x))`. A sigmoid made from the faster `tanh.approx` would lose its accuracy in the tails."""
    scale = -1 / math.log(2)  # exp(-x) = 2 ** (scale * x)

    def one_value(result: str, word: str) -> str:
        exponential = f"mul.f32 t, {word}, {scale}; ex2.approx.ftz.f32 t, t;"
        return f"{exponential} add.f32 t, t, 1.0; rcp.approx.ftz.f32 {result}, t;"

    def code(out: list[str], words: list[str]) -> str:
        values = " ".join(one_value(result, word) for result, word in zip(out, words, strict=True))
        return f".reg .f32 t; {values}"

    return asm(code, [(jnp.float32, length(x))], x, pure=True)[0]


def extreme(which: Literal["max", "min"], x: Array, y: Array) -> Array:
    """The larger or the smaller of two float32 vectors, or NaN where either is. The plain instruction ignores a NaN."""

    def one_value(result: str, a: str, b: str) -> str:
        return f"setp.nan.f32 p, {a}, {b}; {which}.f32 t, {a}, {b}; selp.b32 {result}, 0x7fffffff, t, p;"

    def code(*regs: list[str]) -> str:
        return ".reg .pred p; .reg .b32 t; " + " ".join(map(one_value, *regs))

    return asm(code, [(jnp.float32, length(x))], x, y, pure=True)[0]


# Arithmetic across a warp. In the matmuls, lane `4 * g + t` ends with output rows `2 * t` and `2 * t + 1`, as a pair
# of vectors. K is the axis that a matmul sums over. Any order along K is right if both operands share that order, so
# each lane takes adjacent values.


def swap_lanes(x: Array, mask: int) -> Array:
    """A float32 scalar of the lane whose number differs from this one's in the bits of `mask`."""

    def code(out: list[str], word: list[str]) -> str:
        return f"shfl.sync.bfly.b32 {out[0]}, {word[0]}, {mask}, 31, 0xffffffff;"

    return asm(code, [(jnp.float32, 1)], x)[0]


def warp_largest(values: Sequence[Array], lanes: int = 32, stride: int = 1) -> Array:
    """The largest magnitude, NaN aside, among the float32 values of every `stride`th lane in a run of `lanes`."""

    def code(out: list[str], *vectors: list[str]) -> str:
        within_lane = " ".join(f"abs.f32 x, {word}; max.f32 top, top, x;" for words in vectors for word in words)
        if lanes // stride < 32 or turing.is_target():
            lane_bits = range(stride.bit_length() - 1, lanes.bit_length() - 1)
            swaps = [f"shfl.sync.bfly.b32 x, top, {1 << bit}, 31, 0xffffffff;" for bit in lane_bits]
            across_lanes = " ".join(f"{swap} max.f32 top, top, x;" for swap in swaps)
        else:
            # Floats that are not negative have the same order as their bits.
            across_lanes = "redux.sync.max.u32 top, top, 0xffffffff;"
        return f".reg .b32 x, top; mov.b32 top, 0; {within_lane} {across_lanes} mov.b32 {out[0]}, top;"

    return asm(code, [(jnp.float32, 1)], *values)[0]


def mma_float16(sums: Sequence[Array], weights: Sequence[Array], operand: Array) -> list[Array]:
    """Adds to `sums` the product of 8 rows and 16 units, over K = 16 for each of the `n` vectors in `weights`.

    Lane `4 * g + t` gives the `4 * n` adjacent values of k from `4 * n * t` on: for row `g` in `operand`, and for units
    `2 * g + (0, 1)` in `weights`. Each vector of `weights` covers four values of k, and its axes are (pair of k, unit,
    k in the pair). The lane's sums are those of the same two units.
    """

    def code(even: list[str], odd: list[str], old_even: list[str], old_odd: list[str], *args: list[str]) -> str:
        *weight_fragments, operand_words = args
        new = _interleave(even, odd)
        addend = _interleave(old_even, old_odd)
        text = ""
        # For each eight values of k, a lane has two words of the weights and one of the operand.
        weight_words = list(itertools.chain(*weight_fragments))
        depth, count = ("k8", 1) if turing.is_target() else ("k16", 2)
        for first in range(0, len(operand_words), count):
            stop = first + count
            text += _mma(depth, "f16", new, weight_words[2 * first : 2 * stop], operand_words[first:stop], addend)
            addend = new
        return text

    return asm(code, [(jnp.float32, 2)] * 2, *sums, *weights, operand)


def round_to_tf32(x: Array) -> Array:
    def code(out: list[str], words: list[str]) -> str:
        return " ".join(f"cvt.rna.tf32.f32 {result}, {word};" for result, word in zip(out, words, strict=True))

    return asm(code, [(jnp.float32, length(x))], x, pure=True)[0]


def mma_tf32(sums: Sequence[Array], weights: Sequence[Array], operand: Array) -> list[Array]:
    """Adds to `sums` the product of 8 rows and 32 units, over K = 16.

    Lane `4 * g + t` gives k = `4 * t + (0..3)`: for row `g` in `operand`, and for units `4 * g + (0..3)` in `weights`,
    which has one vector for each k. The lane's sums are those of the same four units.
    """

    def code(even: list[str], odd: list[str], old_even: list[str], old_odd: list[str], *args: list[str]) -> str:
        *weights_by_k, operand_words = args
        text = ""
        for units in (slice(0, 2), slice(2, 4)):
            new = _interleave(even[units], odd[units])
            old = _interleave(old_even[units], old_odd[units])
            first_half = weights_by_k[0][units] + weights_by_k[1][units]
            second_half = weights_by_k[2][units] + weights_by_k[3][units]
            text += _mma("k8", "tf32", new, first_half, operand_words[:2], old)
            text += _mma("k8", "tf32", new, second_half, operand_words[2:], new)
        return text

    return asm(code, [(jnp.float32, 4)] * 2, *sums, *weights, operand)


def _interleave(even: list[str], odd: list[str]) -> list[str]:
    """The sums of an even and an odd row for two units, in the order of `mma`'s accumulator."""
    return [even[0], odd[0], even[1], odd[1]]


def _mma(depth: str, dtype: str, *operands: list[str]) -> str:
    """One `mma`, D = A B + C, with `operands` in the order D, A, B, C. `depth` is PTX's name for K, such as "k16"."""
    registers = ", ".join("{" + ", ".join(words) + "}" for words in operands)
    return f"mma.sync.aligned.m16n8{depth}.row.col.f32.{dtype}.{dtype}.f32 {registers}; "


def _width(words: list[str]) -> str:
    """The suffix of a load or a store that moves these words."""
    return ".b32" if len(words) == 1 else f".v{len(words)}.b32"


def _list(words: list[str]) -> str:
    """These words as one operand."""
    return words[0] if len(words) == 1 else "{" + ", ".join(words) + "}"
