"""ONNX: transposed weights behind an axis of directions. The gates are z, r, n and i, o, f, g."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgru._params import GRUParams, LSTMParams, Params
from jaxgru.convert._common import GATES, OTHER_VARIANT, export, kind_of, read, reorder

_ORDER = {GRUParams: "zrn", LSTMParams: "iofg"}
_ACTIVATIONS = {GRUParams: ["sigmoid", "tanh"], LSTMParams: ["sigmoid", "tanh", "tanh"]}


def _check_attributes(kind: Any, directions: int, hidden: int, attributes: dict[str, Any]) -> None:
    if kind is GRUParams and not attributes.pop("linear_before_reset", 0):
        raise ValueError(
            "Pass linear_before_reset=1 if the GRU node has it. Without it the node has ONNX's default,"
            f" linear_before_reset=0. {OTHER_VARIANT}"
        )
    if (names := attributes.get("activations")) is not None:
        attributes["activations"] = [(n.decode() if isinstance(n, bytes) else n).lower() for n in names]
    same = {"hidden_size": hidden, "input_forget": 0, "activations": _ACTIVATIONS[kind] * directions, "clip": None}
    for name, value in attributes.items():
        # `direction` and `layout` describe the call, not the weights: they are `reverse` and `time_major`.
        if name not in ("direction", "layout") and value != same.get(name):
            needed = f"must be {same[name]!r}" if name in same else "has no counterpart in jaxgru"
            raise ValueError(f"The attribute {name} {needed}, but got {value!r}.")


def from_onnx(
    W: Any, R: Any, B: Any = None, P: Any = None, *, reverse: bool | None = None, **attributes: Any
) -> Params:
    """The parameters of one direction of an ONNX `GRU` or `LSTM` node.

    Args:
        W: `(directions, 3H, I)`.
        R: `(directions, 3H, H)`.
        B: `(directions, 6H)`, or `None`.
        P: An LSTM's peepholes, which must be zero or `None`.
        reverse: Which of two directions to take.
        **attributes: The node's. A GRU needs `linear_before_reset=1`; ONNX's default is the other GRU.

    Examples:
        >>> jaxgru.convert.from_onnx(np.ones((1, 24, 5)), np.ones((1, 24, 8)), linear_before_reset=1).w_ih.shape
        (5, 24)
    """
    R = read("R", R, (None, None, None))
    directions, columns, hidden = R.shape
    kind, W = kind_of("R", hidden, columns), read("W", W, (directions, columns, None))
    if P is not None and read("P", P, (directions, 3 * hidden)).any():
        raise ValueError("P must be zero or None: jaxgru's LSTM has no peepholes.")
    _check_attributes(kind, directions, hidden, attributes)
    if directions not in (1, 2) or (reverse is None if directions == 2 else reverse):
        raise ValueError(f"R has {directions} directions. Of two, take each with reverse=False and reverse=True.")
    index = int(bool(reverse))
    bias = [] if B is None else jnp.split(read("B", B, (directions, 2 * columns))[index], 2)
    return kind(*(reorder(x, _ORDER[kind], GATES[kind]) for x in (W[index].T, R[index].T, *bias)))


def to_onnx(params: Params, reverse_params: Params | None = None) -> dict[str, np.ndarray]:
    """The inputs `W`, `R` and, with biases, `B` of a node. A GRU's node must have `linear_before_reset=1`.

    With `reverse_params`, they are those of a bidirectional node.

    Examples:
        >>> {name: x.shape for name, x in jaxgru.convert.to_onnx(jaxgru.init_gru(jax.random.key(0), 5, 8)).items()}
        {'W': (1, 24, 5), 'R': (1, 24, 8), 'B': (1, 48)}
    """
    kind, directions = type(params), [export(p, "ONNX") for p in (params, reverse_params) if p is not None]
    first, *_, last = (jax.tree.map(np.shape, p) for p in directions * 2)
    if first != last:
        raise ValueError(f"reverse_params must have the shapes of params, {first}, but got {last}.")
    stacked = jax.tree.map(lambda *xs: reorder(np.stack(xs), GATES[kind], _ORDER[kind]), *directions)
    arrays = {"W": stacked.w_ih.swapaxes(1, 2).copy(), "R": stacked.w_hh.swapaxes(1, 2).copy()}
    return arrays if stacked.b_ih is None else arrays | {"B": np.concatenate([stacked.b_ih, stacked.b_hh], axis=1)}
