"""The one form in which every implementation sees a call: time first, one batch axis, dtypes settled.

Sequences and weight matrices share one dtype. The state, the biases and the constants share another, the state's dtype,
which is float32 or wider. In every per-row array the batch is axis -2.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Literal, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxgru import _compat
from jaxgru._cell.cell import Cell, Extras, Gates, Perturbed
from jaxgru._devices import Device

Implementation = Literal["pallas", "xla", "custom_vjp", "reference"]
Precision = lax.Precision | tuple[lax.Precision, ...] | lax.DotAlgorithm | lax.DotAlgorithmPreset
Arrays = tuple[Array, ...]
Tree = TypeVar("Tree")
Linear = TypeVar("Linear")

_PRESETS = lax.DotAlgorithmPreset
TF32_OR_LESS = (
    *(lax.Precision.DEFAULT, lax.Precision.HIGH),
    *(_PRESETS.DEFAULT, _PRESETS.TF32_TF32_F32, _PRESETS.BF16_BF16_F32),
)
FLOAT32_OR_LESS = (
    *(*TF32_OR_LESS, lax.Precision.HIGHEST),
    *(_PRESETS.F32_F32_F32, _PRESETS.TF32_TF32_F32_X3, _PRESETS.BF16_BF16_F32_X3, _PRESETS.BF16_BF16_F32_X6),
)


class Weights(NamedTuple):
    """`w_hh` and `b_hh` have an entry for each stage. Without `w_ih`, the inputs are already projected."""

    w_ih: Array | None
    w_hh: Arrays
    b_ih: Array | None
    b_hh: tuple[Array | None, ...]


class Inputs(NamedTuple):
    """`carry` has an array (B, width) for each state, and `xs` is (T, B, features)."""

    carry: Arrays
    xs: Array
    extras: Extras[Array]


class Outputs(NamedTuple):
    """The last state, and a sequence (T, B, width) for each of the cell's outputs."""

    carry: Arrays
    ys: Arrays

    def tangents_only_for(self, has_tangent: Sequence[bool]) -> "Outputs":
        """These tangents, with JAX's own zero for each state and output that has none."""
        tangents = zip([*self.carry, *self.ys], has_tangent, strict=True)
        kept = tuple(tangent if has else _compat.no_tangent(tangent) for tangent, has in tangents)
        return Outputs(kept[: len(self.carry)], kept[len(self.carry) :])


class Residuals(NamedTuple):
    """The sequences that the forward pass saves for the backward pass. All of them are zero in the padding.

    In `gates`, each group's tiles lie side by side in one array, and a group without gates is `None`.
    """

    saved: Arrays
    operands: Arrays
    gates: Gates[Any]


class Gradients(NamedTuple):
    """What the backward pass gives. All of it is for each row and unit: the sums over those are left to XLA.

    Attributes:
        extras: `None` where a gradient is not wanted.
        gates: As in `Residuals`. That of the input's gates is also the gradient of `xs @ w_ih`.
        bias: The sums of `gates` over time, side by side.
    """

    carry: Arrays
    extras: Extras[Any]
    bias: Array | None
    gates: Gates[Any]


class Linearized(NamedTuple, Generic[Linear]):
    """The argument of a derivative: the point at which it is taken, and the part in which it is linear.

    That part is the `Outputs`' cotangents in reverse mode, and tangents in the form of `Gradients` in forward mode.
    """

    residuals: Residuals
    extras: Extras[Array]
    linear: Linear


@dataclass(frozen=True)
class Problem:
    """The sizes and types by which an implementation and its kernels are chosen.

    Attributes:
        features: The number of rows in `w_ih`, or `None` if the inputs are already projected.
        dtype: That of the sequences and the weight matrices.
        sets: The number of sets of weights, which is more than one only under `vmap`. Each has `rows` batch rows.
    """

    cell: Cell
    steps: int
    rows: int
    features: int | None
    dtype: np.dtype
    state_dtype: np.dtype
    precision: Precision
    sets: int = 1

    @property
    def ragged(self) -> bool:
        return self.cell.valid is not None

    @property
    def exact(self) -> bool:
        """Whether the call needs more than TF32's precision. A call in 16 bits could not show it."""
        return self.dtype.itemsize > 2 and not self.precision_within(TF32_OR_LESS)

    def precision_within(self, kinds: tuple[Precision, ...]) -> bool:
        of_each_side = self.precision if type(self.precision) is tuple else [self.precision]
        return all(precision in kinds for precision in of_each_side)


@dataclass(frozen=True)
class Spec:
    """The static part of a call.

    Attributes:
        problem: Its sizes are those of the traced call. `vmap`, a mesh or `remat` may give a pass others.
        device: Where the call runs, as far as tracing can tell. It changes the code, not what the code computes.
        named: The caller chose the implementation, so nothing may stand in for it.
        wanted: In a backward pass, whether each of the extras needs a gradient.
        examples: On a CPU, how many such calls `vmap` is known to run side by side. It only tunes the code.
    """

    problem: Problem
    implementation: Implementation
    device: Device
    reverse: bool = False
    remat: bool = False
    named: bool = False
    wanted: Extras[bool] = Extras()  # noqa: RUF009
    examples: int = 1

    @property
    def cell(self) -> Cell:
        return self.problem.cell

    def with_cell(self, cell: Cell) -> Self:
        return replace(self, problem=replace(self.problem, cell=cell))

    def dot(self, x: Array, w: Array, dtype: DTypeLike | None = None) -> Array:
        """`x @ w` with operands in the dtype of `w`, at the call's precision."""
        precision: Any = self.problem.precision
        return jnp.dot(x.astype(w.dtype), w, precision=precision, preferred_element_type=dtype)

    def project(self, xs: Array, w_ih: Array | None) -> Array:
        return xs if w_ih is None else self.dot(xs, w_ih)

    def masked(self, inputs: Inputs) -> Inputs:
        """The inputs with zeros for `xs` in the padding, where it may hold anything."""
        return inputs._replace(xs=zero_padding(inputs.xs, self.cell.valid_among(inputs.extras)))

    def differentiated(self) -> Self:
        return self.with_cell(self.cell.differentiated)

    def for_gradients(self, extras: Extras[Any]) -> Self:
        """The spec of a backward pass that gives gradients for those of `extras` that are not `None`."""
        return replace(self, wanted=Extras(*(tuple(x is not None for x in group) for group in extras)))

    def for_tangents(self, dweights: Weights, dinputs: Inputs) -> tuple[Self, tuple[bool, ...]]:
        """The spec of a derivative along these tangents, of which `None` is zero. See `Cell.for_tangents`."""

        def any_given(*tangents: Array | None) -> bool:
            return any(tangent is not None for tangent in tangents)

        spec = self.for_gradients(dinputs.extras)
        perturbed = Perturbed(
            states=tuple(map(any_given, dinputs.carry)),
            inputs=any_given(dinputs.xs, dweights.w_ih, dweights.b_ih),
            stages=tuple(map(any_given, dweights.w_hh, dweights.b_hh)),
            extras=spec.wanted,
        )
        cell, has_tangent = spec.cell.for_tangents(perturbed)
        return spec.with_cell(cell), has_tangent


def split(x: Array, count: int) -> Arrays:
    """Cuts the last axis into this many tiles.

    It slices, because jax 0.10.2 miscompiles the transpose of `jnp.split` at some tiny shapes on CPUs with AVX-512.
    """
    width = x.shape[-1] // count
    return tuple(lax.slice_in_dim(x, i * width, (i + 1) * width, axis=-1) for i in range(count)) if count > 1 else (x,)


def join(tiles: Sequence[Array]) -> Array:
    return jnp.concatenate(tiles, axis=-1)


def zero_padding(tree: Tree, valid: Array | None) -> Tree:
    """These sequences, with zeros where `valid` is false."""
    return tree if valid is None else jax.tree.map(lambda x: jnp.where(valid, x, 0.0), tree)


def is_float(x: Array | jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def floats_as(tree: Tree, dtype: DTypeLike) -> Tree:
    return jax.tree.map(lambda x: x.astype(dtype) if is_float(x) else x, tree)


def promoted(*trees: object) -> np.dtype:
    """The dtype that holds all these arrays and dtypes, whatever the promotion mode."""
    given = {getattr(x, "dtype", x) for x in jax.tree.leaves(trees)}
    dtypes = set(map(jax.dtypes.canonicalize_dtype, given))
    if len(dtypes) == 1:  # This is the usual case, in which `result_type` would only slow an eager step down.
        return dtypes.pop()
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)
