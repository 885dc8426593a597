"""A NumPy stand-in for the instructions in `jaxgru._gpu.lib`, so that the kernels' own code runs without a GPU.

All threads of the grid run in lockstep: a scalar has shape (threads, 1) and a vector (threads, n). The emulator
checks bounds, alignment, fetches that are read before they are awaited, and the bytes that barriers count. Memory
that was never written holds NaN. It cannot see a missing barrier: that takes a GPU and `compute-sanitizer`.
"""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxgru._gpu.lib import ptx, threads


@dataclass
class Ref:
    shape: tuple
    dtype: np.dtype
    data: np.ndarray | None = None  # global memory
    address: int = 0  # shared memory


BLOCK_SPACE = 1 << 18  # A remote address is (1 + block) * BLOCK_SPACE + the local one.


class Emulator:
    """Blocks take their tickets in a shuffled order. If `impatient`, a group's first member gives up on the others."""

    def __init__(self):
        self.launched, self.signals, self.impatient = [], 0, False

    def install(self, monkeypatch):
        for name in vars(Emulator):
            if not name.startswith("_") and name != "install":
                monkeypatch.setattr(threads if hasattr(threads, name) else ptx, name, getattr(self, name))
        return self

    def launch(self, body, inputs, updated, outputs, scratch, *, clusters, blocks, warps, name, exact=False):
        self.launched.append(name.split("_", 2)[2])
        index = np.arange(clusters * blocks * warps * 32, dtype=np.int32)[:, None]
        self._threads, self._blocks, self._block = len(index), blocks, index // (32 * warps)
        self._running = np.ones((len(index), 1), bool)
        self._size, self._fetches, self._bytes, self._phases = 0, [[]], {}, {}
        scratch = jax.tree.map(self._allocate, scratch)
        assert self._size <= 227 * 1024
        self._shared = np.full((clusters * blocks, self._size), 0xFF, np.uint8)
        outputs = jax.tree.map(lambda s: np.full(s.shape, np.nan, s.dtype), outputs)
        refs = jax.tree.map(lambda x: Ref(x.shape, x.dtype, np.array(x)), (inputs, updated, outputs))
        thread = self._block // blocks, self._block % blocks, index // 32 % warps, index % 32
        with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
            body(threads.Thread(*map(jnp.asarray, thread)), *refs, scratch)
        return jax.tree.map(lambda ref: jnp.asarray(ref.data), refs[1:])

    def _allocate(self, s):
        ref = Ref(s.shape, s.dtype, address=self._size)
        self._size += -(-s.size * s.dtype.itemsize // 1024) * 1024
        return ref

    def _each(self, x):
        x = np.asarray(x)
        return np.broadcast_to(x, (self._threads, x.shape[1] if x.ndim else 1))

    def loop(self, start, stop, body, state):
        start, stop = (self._each(x) for x in (start, stop))
        (first,), running = np.unique(start[self._running]), self._running
        for i in range(first, stop[running].max()):
            condition = None if (stop[running] > i).all() else stop > i
            state = self.when(condition, partial(body, jnp.int32(i), state), state)
        return state

    def when(self, condition, body, otherwise=None):
        if condition is None:
            return body()
        if not self._live(condition).any():
            return otherwise
        outer, self._running = self._running, self._running & np.asarray(condition)
        results, self._running = body(), outer
        return jax.tree.map(lambda new, old: jnp.where(condition, new, old), results, otherwise)

    def _live(self, when):
        return (self._running & self._each(True if when is None else when))[:, 0]

    def zeros(self, n):
        return jnp.zeros((self._threads, n), jnp.float32)

    def transpose(self, vectors):
        return list(np.stack(vectors).swapaxes(0, 2))

    def keep_first(self, x, count):
        return jnp.where(np.arange(x.shape[1]) < self._each(count), x, 0)

    def sigmoid(self, x):
        return jax.nn.sigmoid(x)

    def extreme(self, which, x, y):
        return {"max": jnp.maximum, "min": jnp.minimum}[which](x, y)

    def unpack(self, x):
        return [x[:, i : i + 1] for i in range(x.shape[1])]

    def _global(self, span, n):
        per_piece, element = span.piece // span.ref.dtype.itemsize, np.arange(n)
        assert span.piece in (4, 8, 16)
        live = self._running & (element // per_piece * per_piece < self._each(span.extent))
        rows, columns = self._each(span.row) + 0 * element, self._each(span.column) + span.offset + element
        assert (rows[live] >= 0).all()
        assert ((rows * span.ref.shape[1] + columns - element)[live] % per_piece == 0).all(), "misaligned"
        return live, (rows[live], columns[live])

    def _in_each_array(self, span):
        """For each array that the span may be in, the span of the threads that pick it."""
        if not isinstance(span.ref, ptx.OneOf):
            return [span]
        refs, which = span.ref
        assert np.isin(self._each(which)[self._running], list(refs)).all()
        return [span._replace(ref=ref, extent=np.where(which == key, span.extent, 0)) for key, ref in refs.items()]

    def load_global(self, span, n):
        values = np.zeros((self._threads, n), span.ref.dtype)
        for part in self._in_each_array(span):
            live, index = self._global(part, n)
            values[live] = part.ref.data[index]
        return jnp.asarray(values)

    def store_global(self, span, value):
        assert value.dtype == span.ref.dtype
        for part in self._in_each_array(span):
            live, index = self._global(part, value.shape[1])
            part.ref.data[index] = np.asarray(value)[live]

    def fetch(self, span, n, address, offset, when=None):
        value = self.load_global(span, n)
        self.store_shared(
            address, offset, np.full(value.nbytes, 0xFF, np.uint8).view(value.dtype).reshape(value.shape), when
        )
        self._fetches[-1].append((address, offset, value, self._live(when)[:, None]))

    def commit_fetches(self):
        self._fetches.append([])

    def await_fetches(self, pending):
        while len(self._fetches) - 1 > pending:
            for copy in self._fetches.pop(0):
                running, self._running = self._running, copy[-1]
                self.store_shared(*copy)
                self._running = running

    def _atomically(self, span, update, order):
        live, (rows, columns) = self._global(span, 1)
        old = np.zeros(live.shape, np.int32)
        who = np.flatnonzero(live)
        for i in order(who):
            old[who[i]] = span.ref.data[rows[i], columns[i]]
            span.ref.data[rows[i], columns[i]] = update(old[who[i], 0], who[i])
        return jnp.asarray(old)

    def increment(self, span):
        self._tickets = self._atomically(
            span, lambda old, _: old + 1, lambda who: np.random.default_rng(0).permutation(len(who))
        )
        return self._tickets

    def set_if_zero(self, span, value):
        value, tickets = self._each(value)[:, 0], np.asarray(self._tickets)[:, 0] * (1 if self.impatient else -1)
        return self._atomically(span, lambda old, thread: old or value[thread], lambda who: np.argsort(tickets[who]))

    def await_nonzero(self, span, polls):
        pass

    def signal(self, span):
        live, index = self._global(span, 1)
        self.signals += live.sum()
        np.add.at(span.ref.data, index, 1)

    def await_signals(self, span, count):
        live, index = self._global(span, 1)
        count = self._each(count)[live]
        assert ((span.ref.data[index] == count) | (count == 0)).all(), "a counter would hang, or let a reader in early"

    def shared_address(self, ref):
        return jnp.int32(ref.address)

    def _locate(self, address):
        peer, local = np.divmod(self._each(address), BLOCK_SPACE)
        assert (peer <= self._blocks).all()
        return np.where(peer == 0, self._block, self._block // self._blocks * self._blocks + peer - 1), local

    def load_shared(self, address, offset, dtype, n):
        (block, local), size = self._locate(address + offset), n * np.dtype(dtype).itemsize
        local = np.where(self._running, local, 0)
        assert (block == self._block).all()
        assert (local % size == 0).all(), "misaligned"
        return jnp.asarray(self._shared[block, local + np.arange(size)].view(dtype))

    def store_shared(self, address, offset, value, when):
        live = self._live(when)
        (block, local), data = self._locate(address + offset), np.array(self._each(value)).view(np.uint8)
        assert (local[live] % data.shape[1] == 0).all(), "misaligned"
        self._shared[block[live], local[live] + np.arange(data.shape[1])] = data[live]

    def sync_warp(self):
        pass

    def sync_block(self):
        running = self._running.reshape(len(self._shared), -1)
        assert (running.all(1) == running.any(1)).all(), "some warps skip a barrier"

    def sync_cluster(self):
        pass

    def remote_address(self, address, block):
        return address + (1 + block) * BLOCK_SPACE

    def _count(self, barrier, count, when):
        live = self._live(when)
        block, local = self._locate(barrier)
        np.add.at(self._bytes[local[0, 0]], block[live, 0], self._each(count)[live, 0])

    def send(self, address, offset, value, barrier, when):
        assert (self._locate(address)[0] == self._locate(barrier)[0]).all()
        self.store_shared(address, offset, value, when)
        self._count(barrier, self._each(value)[0].nbytes, when)

    def init_barrier(self, barrier, when):
        self._bytes[int(barrier)], self._phases[int(barrier)] = np.zeros(len(self._shared), int), 0

    def expect_bytes(self, barrier, count, when):
        self._count(barrier, -count, when)

    def await_barrier(self, barrier, parity):
        assert not self._bytes[int(barrier)].any(), "a barrier would hang"
        assert self._phases[int(barrier)] % 2 == parity
        self._phases[int(barrier)] += 1

    def swap_lanes(self, x, mask):
        other = np.arange(self._threads) ^ mask
        assert (self._running == self._running[other]).all(), "some lanes skip a shuffle"
        return jnp.asarray(self._each(x)[other])

    def warp_largest(self, values, lanes=32, stride=1):
        sizes = np.abs(np.hstack(values)).reshape(self._threads // lanes, lanes // stride, stride, -1)
        return jnp.asarray(np.tile(np.fmax.reduce(sizes, axis=(1, 3), initial=0), lanes // stride).reshape(-1, 1))

    def round_to_tf32(self, x):
        return jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10)

    def _mma(self, sums, weights, operand):
        """`weights` is (warp, g, t, depth, unit)."""
        rows = np.asarray(operand, np.float32).reshape(weights.shape[:4])
        out = np.einsum("wgtku,wrtk->wgru", weights.astype(np.float32), rows)
        return [total + out[:, :, i::2].reshape(self._threads, -1) for i, total in enumerate(sums)]

    def mma_float16(self, sums, weights, operand):
        w = np.stack(weights, 1).reshape(-1, 8, 4, 2 * len(weights), 2, 2).swapaxes(-1, -2)
        return self._mma(sums, w.reshape(-1, 8, 4, 4 * len(weights), 2), operand)

    def mma_tf32(self, sums, weights, operand):
        weights, operand = ((np.array(x).view(np.int32) & -(2**13)).view(np.float32) for x in (weights, operand))
        return self._mma(sums, weights.swapaxes(0, 1).reshape(-1, 8, 4, 4, 4), operand)
