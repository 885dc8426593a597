"""The suite's shapes, and random data for them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxgru
from benchmarks.recurrences import RECURRENCES
from benchmarks.steps import Arrays, Widths

GATES = {"gru": 3, "lstm": 4, "mgu": 2, "peephole": 4}


class Shape(NamedTuple):
    """The sizes of a problem. `cell` is a key of `GATES` or of `RECURRENCES`.

    The inputs are as wide as the state, unless a `Layer` or a `Step` gives their width. With `seeds`, that many sets of
    weights each have data of their own.
    """

    cell: str
    steps: int
    batch: int
    hidden: int
    seeds: int | None = None

    def __str__(self) -> str:
        seeds = f"{self.seeds} × " if self.seeds else ""
        return f"{self.title} {seeds}({self.steps}, {self.batch}, {self.hidden})"

    @property
    def title(self) -> str:
        """The cell's name in tables."""
        if self.cell in RECURRENCES:
            return RECURRENCES[self.cell].title
        return "Peephole LSTM" if self.cell == "peephole" else self.cell.upper()

    @classmethod
    def parse(cls, text: str) -> "Shape":
        """A row number of the suite, or `cell,T,B,H[,seeds]`."""
        if text.isdigit() and 1 <= int(text) <= len(SUITE):
            return SUITE[int(text) - 1]
        cell, *sizes = text.lower().split(",")
        if cell not in (*GATES, *RECURRENCES) or len(sizes) not in (3, 4):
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
CPU_SUITE = (
    Shape("gru", 500, 2, 16),
    Shape("gru", 128, 8, 64),
    Shape("gru", 128, 32, 128),
    Shape("gru", 128, 256, 128),
    Shape("gru", 64, 64, 512),
    Shape("lstm", 128, 32, 128),
    Shape("lstm", 64, 64, 512),
)


class Layer(NamedTuple):
    """What a whole layer adds to a `Shape`. An `exact` layer computes in true float32."""

    name: str
    features: int
    layers: int = 1
    bidirectional: bool = False
    ragged: bool = False
    batch_first: bool = False
    exact: bool = False

    @property
    def options(self) -> str:
        """The options that differ from the defaults, in words."""
        words = [f"{self.layers} layers"] if self.layers > 1 else []
        words += [field.replace("_", " ") for field in self._fields if getattr(self, field) is True]
        return ", ".join(words)


LAYERS = (
    (Shape("gru", 256, 32, 128), Layer("stack", 128, layers=3)),
    (Shape("gru", 256, 32, 128), Layer("both-ways", 128, bidirectional=True)),
    (Shape("lstm", 128, 64, 256), Layer("tagger", 300, layers=2, bidirectional=True, ragged=True, batch_first=True)),
    (Shape("gru", 512, 512, 256), Layer("ragged", 128, ragged=True)),
    (Shape("gru", 128, 1024, 256), Layer("batch-first", 256, batch_first=True)),
    (Shape("lstm", 70, 64, 1024), Layer("language", 1024)),
    (Shape("lstm", 400, 16, 640), Layer("speech", 640)),
    (Shape("gru", 128, 32, 768), Layer("wide-gru", 768)),
    (Shape("gru", 64, 16, 2048), Layer("widest", 1024)),
    (Shape("gru", 128, 32, 128), Layer("exact", 128, exact=True)),
    (Shape("lstm", 128, 96, 512), Layer("exact-wide", 512, exact=True)),
    (Shape("gru", 2048, 40, 32), Layer("audio", 1)),
    (Shape("gru", 500, 4096, 16), Layer("tiny", 16)),
)


class Step(NamedTuple):
    """What a user's step adds to a `Shape`. A projected state is `projection` wide, or else half as wide as H."""

    name: str
    features: int
    projection: int | None = None
    train: bool = True
    dtype: str = "float32"


STEPS = (
    (Shape("reset-before", 128, 32, 128), Step("reset-before", 128)),
    (Shape("reset-before", 128, 96, 512), Step("reset-before-wide", 512)),
    (Shape("projected", 128, 32, 512), Step("projected", 256, projection=256)),
    (Shape("leaky", 256, 128, 256), Step("leaky", 128)),
    (Shape("two-lstm", 128, 64, 256), Step("two-lstm", 256)),
    (Shape("five-gru", 400, 256, 128), Step("five-gru", 128)),
    (Shape("ode", 64, 64, 128), Step("ode", 64)),
    (Shape("projected", 64, 32, 2048), Step("projected-wide", 512, projection=512)),
    (Shape("min-gru", 512, 32, 256), Step("min-gru", 256)),
    (Shape("advantages", 128, 1024, 1), Step("advantages", 1, train=False)),
    (Shape("norm-gru", 128, 32, 128), Step("norm-gru", 128)),
    (Shape("norm-gru", 64, 64, 512), Step("norm-gru-wide", 512)),
    (Shape("norm-lstm", 128, 64, 256), Step("norm-lstm", 256)),
    (Shape("heads", 128, 32, 768), Step("heads", 768)),
    (Shape("world", 64, 16, 512), Step("world-small", 512, dtype="bfloat16")),
    (Shape("world", 64, 16, 2048), Step("world-medium", 1024, dtype="bfloat16")),
    (Shape("world", 64, 16, 8192), Step("world-large", 4096, dtype="bfloat16")),
)


class StepData(NamedTuple):
    """The arguments of a `Recurrence`'s scan, and the cotangent of its outputs."""

    params: Arrays
    xs: Arrays
    reset: Array
    dys: Array


def draw_step(shape: Shape, step: Step, dtype: str, reset_rate: float) -> StepData:
    """Matrices from U(±1/√rows), other weights from U(±1/√H) about their means, and sequences from N(0, 1)."""
    rng = np.random.default_rng(0)
    recurrence = RECURRENCES[shape.cell]
    widths = Widths(step.features, shape.hidden, step.projection or shape.hidden // 2)
    seed_axis = () if shape.seeds is None else (shape.seeds,)
    leading_axes = (*seed_axis, shape.steps, shape.batch)

    def uniform(name: str, size: tuple[int, ...]) -> Array:
        fan_in = size[-2] if len(size) > 1 else shape.hidden
        values = recurrence.weight_means.get(name, 0) + rng.uniform(-1, 1, seed_axis + size) / fan_in**0.5
        return jax.device_put(values.astype(jnp.dtype(dtype)))

    def normal(size: tuple[int, ...]) -> Array:
        return jax.device_put(rng.standard_normal(size, np.float32).astype(jnp.dtype(dtype)))

    def outputs(weights: Arrays, inputs: Arrays, reset: Array) -> Array:
        return recurrence.scan(weights, inputs, reset, 1)

    weights = {name: uniform(name, size) for name, size in recurrence.weight_shapes(widths).items()}
    inputs = {name: normal(leading_axes + size) for name, size in recurrence.input_shapes(widths).items()}
    reset = jax.device_put(rng.random(leading_axes) < reset_rate)
    ys = jax.eval_shape(outputs if shape.seeds is None else jax.vmap(outputs), weights, inputs, reset)
    return StepData(weights, inputs, reset, normal(ys.shape))


class OtherParams(NamedTuple):
    """The parameters of a cell that jaxgru has no layer for.

    That cell is an MGU, whose gates are f, n, or else an LSTM with `peepholes` for its gates i, f, o.
    """

    w_ih: Array
    w_hh: Array
    b_ih: Array
    b_hh: Array
    peepholes: Array | None = None


CellParams = jaxgru.GRUParams | jaxgru.LSTMParams | OtherParams
_PARAMS_CLASSES: dict[str, type[CellParams]] = {"gru": jaxgru.GRUParams, "lstm": jaxgru.LSTMParams}


class Data(NamedTuple):
    """The arguments of a layer, and the cotangent of its outputs."""

    params: CellParams
    xs: Array
    reset: Array
    dys: Array


def draw(shape: Shape, dtype: str, reset_rate: float = 0.02, long_memory: bool = False, cotangent: float = 1.0) -> Data:
    """Weights and biases from U(±1/√H), and inputs and cotangents from N(0, 1).

    Args:
        shape: The cell and its sizes.
        dtype: The dtype of all but the reset mask.
        reset_rate: The chance of a reset in each row at each step.
        long_memory: Make the recurrent weights orthogonal, and add 3 to the bias of the gate that keeps the state.
        cotangent: The factor by which the cotangents are scaled.
    """
    rng = np.random.default_rng(0)
    hidden = shape.hidden
    gates = GATES[shape.cell]
    seed_axis = () if shape.seeds is None else (shape.seeds,)

    def uniform(*size: int) -> np.ndarray:
        return rng.uniform(-1, 1, seed_axis + size) / hidden**0.5

    def orthogonal() -> np.ndarray:
        return np.linalg.qr(rng.normal(size=(*seed_axis, hidden, hidden)))[0]

    def on_device(x: np.ndarray) -> Array:
        return jax.device_put(x.astype(jnp.dtype(dtype)))

    w_ih = uniform(hidden, gates * hidden)
    w_hh = uniform(hidden, gates * hidden)
    b_ih = uniform(gates * hidden)
    b_hh = uniform(gates * hidden)
    peepholes = [uniform(3 * hidden)] if shape.cell == "peephole" else []
    if long_memory:
        w_hh = np.concatenate([orthogonal() for _ in range(gates)], -1)
        b_ih[..., hidden : 2 * hidden] += 3  # the GRU's update gate, the LSTM's forget gate
    kind = _PARAMS_CLASSES.get(shape.cell, OtherParams)
    params = kind(*(on_device(x) for x in (w_ih, w_hh, b_ih, b_hh, *peepholes)))

    leading_axes = (*seed_axis, shape.steps, shape.batch)
    xs = rng.standard_normal((*leading_axes, hidden), np.float32)
    dys = rng.standard_normal((*leading_axes, hidden), np.float32) * cotangent
    reset = rng.random(leading_axes) < reset_rate
    return Data(params, on_device(xs), jax.device_put(reset), on_device(dys))
