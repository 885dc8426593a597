"""The suite's shapes, and random data for them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxgru


class Shape(NamedTuple):
    """The inputs are as wide as the state. With `seeds`, that many sets of weights each have data of their own."""

    cell: str
    steps: int
    batch: int
    hidden: int
    seeds: int | None = None

    def __str__(self) -> str:
        return (
            f"{self.cell.upper()} {f'{self.seeds} × ' if self.seeds else ''}({self.steps}, {self.batch}, {self.hidden})"
        )

    @classmethod
    def parse(cls, text: str) -> "Shape":
        """A row number of the suite, or `cell,T,B,H[,seeds]`."""
        if text.isdigit() and 1 <= int(text) <= len(SUITE):
            return SUITE[int(text) - 1]
        cell, *sizes = text.lower().split(",")
        if cell not in ("gru", "lstm") or len(sizes) not in (3, 4):
            raise ValueError(text)
        return cls(cell, *map(int, sizes))


SUITE = (
    Shape("gru", 128, 32, 128),  # Stoix
    Shape("gru", 128, 160, 128),  # JaxMARL IPPO
    Shape("gru", 128, 32, 128, seeds=32),  # a sweep over seeds
    Shape("gru", 132, 2, 256),  # PQN MemoryChain
    Shape("gru", 128, 1024, 256),  # wide
    Shape("gru", 128, 96, 512),  # JaxMARL QMIX
    Shape("gru", 64, 128, 512),  # Craftax PPO
    Shape("gru", 32, 512, 1024),  # XLand-MiniGrid
    Shape("gru", 1024, 16, 128),  # long
    Shape("lstm", 128, 32, 128),
    Shape("lstm", 128, 256, 512),  # PQN Craftax
)
CPU_SUITE = (Shape("gru", 128, 32, 64), Shape("gru", 128, 128, 128), Shape("gru", 64, 256, 256))


class Data(NamedTuple):
    params: Any
    xs: Array
    reset: Array
    dys: Array


def draw(shape: Shape, dtype: str, reset_rate: float = 0.02, long_memory: bool = False, cotangent: float = 1.0) -> Data:
    """Weights and biases from U(±1/√H). With `long_memory`, orthogonal recurrent weights and +3 on the keeping gate."""
    rng, hidden, lead = np.random.default_rng(0), shape.hidden, () if shape.seeds is None else (shape.seeds,)
    kind, gates = (jaxgru.GRUParams, 3) if shape.cell == "gru" else (jaxgru.LSTMParams, 4)
    sizes = [(hidden, gates * hidden)] * 2 + [(gates * hidden,)] * 2
    w_ih, w_hh, b_ih, b_hh = (rng.uniform(-1, 1, lead + size) / hidden**0.5 for size in sizes)
    if long_memory:
        w_hh = np.concatenate([np.linalg.qr(rng.normal(size=(*lead, hidden, hidden)))[0] for _ in range(gates)], -1)
        b_ih[..., hidden : 2 * hidden] += 3  # the GRU's update gate, the LSTM's forget gate
    size = (*lead, shape.steps, shape.batch, hidden)
    xs, dys = rng.standard_normal(size, np.float32), rng.standard_normal(size, np.float32) * cotangent
    params, xs, dys = jax.tree.map(
        lambda x: jax.device_put(x.astype(jnp.dtype(dtype))), (kind(w_ih, w_hh, b_ih, b_hh), xs, dys)
    )
    return Data(params, xs, jax.device_put(rng.random(size[:-1]) < reset_rate), dys)
