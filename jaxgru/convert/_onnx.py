"""ONNX: transposed weights behind an axis of directions. The gates are z, r, n and i, o, f, g."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxgru._params import GRUParams, LSTMParams, Params, ResetBeforeGRUParams
from jaxgru.convert._common import GATES, Tensor, contiguous, export, kind_of, read, reorder
from jaxgru.convert._onnx_activations import Pointwise, of_direction, text

_ORDER: dict[type, str] = {GRUParams: "zrn", ResetBeforeGRUParams: "zrn", LSTMParams: "iofg"}
_DIRECTIONS = {"forward": 1, "reverse": 1, "bidirectional": 2}
_READ = ("direction", "activations", "activation_alpha", "activation_beta", "initial_h")
_ARGUMENTS = {"X": "xs", "sequence_lens": "lengths"}  # The node's inputs that are arguments of the call.


def _direction(attributes: Mapping[str, Any]) -> str | None:
    direction = None if attributes.get("direction") is None else text(attributes["direction"])
    if direction not in (None, *_DIRECTIONS):
        raise ValueError(f"direction must be one of {list(_DIRECTIONS)}, but got {direction!r}.")
    return direction


def _index(direction: str | None, directions: int, reverse: bool | None) -> int:
    """Where the chosen direction lies in the weights."""
    if direction is not None and _DIRECTIONS[direction] != directions:
        needed = _DIRECTIONS[direction]
        raise ValueError(f"With direction={direction!r}, the first axis of R must be {needed}, but got {directions}.")
    if directions not in (1, 2) or (directions == 2 and reverse is None):
        raise ValueError(f"R has {directions} directions. Of two, take each with reverse=False and reverse=True.")
    if directions == 1 and reverse and direction != "reverse":
        raise ValueError('reverse is True, but R has one direction, which is forward unless direction="reverse".')
    if direction == "reverse" and not reverse:
        raise ValueError(
            f'reverse must be True for a node with direction="reverse", but got {reverse}. The parameters cannot hold'
            " a direction, so pass reverse=True both to from_onnx and to the layer."
        )
    return int(directions == 2 and bool(reverse))


def _check_attributes(kind: type[Params], hidden: int, attributes: Mapping[str, Any]) -> None:
    allowed: dict[str, list[int | None]] = {
        "hidden_size": [hidden],
        "input_forget": [0],
        "clip": [None],
        "layout": [0, 1],
    }
    allowed |= {"output_sequence": [0, 1]}  # Before opset 7, it said whether the node gives Y.
    allowed |= {"linear_before_reset": [0, 1]} if kind is GRUParams else {}
    for name, value in attributes.items():
        if name in _ARGUMENTS:
            raise ValueError(f"{name} is no weight, and would be dropped. Pass it to the layer as {_ARGUMENTS[name]}.")
        if name in allowed and (np.ndim(value) or value not in allowed[name]):
            raise ValueError(f"The attribute {name} must be {' or '.join(map(str, allowed[name]))}, but got {value!r}.")
        if name not in (*allowed, *_READ) and (name, kind) != ("initial_c", LSTMParams):
            raise ValueError(f"The attribute {name} has no counterpart in jaxgru, but got {value!r}.")
    if kind is GRUParams and "linear_before_reset" not in attributes:
        raise ValueError(
            "Pass the GRU node's linear_before_reset, or ONNX's default, linear_before_reset=0, if it has none."
            " The two are different functions, and the weights do not show which they are for."
        )


def _check_activations(needed: Mapping[str, Pointwise], stated: Mapping[str, Pointwise | None]) -> None:
    """Parameters cannot hold functions, so the caller has to show that they have the node's."""
    usual = of_direction({}, 1, 0)
    for name, function in needed.items():
        given = stated[name] or usual[name]
        if given == function:
            continue
        with jax.ensure_compile_time_eval():
            points = jnp.linspace(-9.9, 10.1, 81)
            same = np.allclose(given(points), function(points), atol=1e-5)
        if not same:
            raise ValueError(
                f"The node's activations need another {name} than {stated[name] or 'the default'}, and the"
                " parameters cannot hold one. Pass `**jaxgru.convert.onnx_activations(**attributes)` both to from_onnx"
                " and to the layer."
            )


def _initial_state(name: str, attributes: Mapping[str, Any], shape: tuple[int, int], index: int) -> Array | None:
    """A state that every row starts from is the parameters' initial state. `shape` is `(directions, H)`."""
    if name not in attributes:
        return None
    (directions, hidden), batch_first = shape, attributes.get("layout")
    states = read(name, attributes[name], (None, directions, hidden) if batch_first else (directions, None, hidden))
    rows = states[:, index] if batch_first else states[index]
    if (rows != rows[:1]).any():
        part = f"{name}[{':, ' if batch_first else ''}{index}]"
        raise ValueError(
            f"{name} differs from row to row, so it is no weight. Pass `{part}` to the layer in its carry."
        )
    return rows[0] if rows.any() else None


def from_onnx(
    W: Tensor,
    R: Tensor,
    B: Tensor | None = None,
    P: Tensor | None = None,
    *,
    reverse: bool | None = None,
    gate_fn: Pointwise | None = None,
    activation_fn: Pointwise | None = None,
    **attributes: Any,
) -> Params:
    """The parameters of one direction of an ONNX `GRU` or `LSTM` node.

    The node's `direction` and `layout` describe the call, where they are `reverse` and `time_major`.

    Args:
        W: `(directions, 3H, I)`.
        R: `(directions, 3H, H)`.
        B: `(directions, 6H)`, or `None`.
        P: An LSTM's peepholes, which must be zero or `None`.
        reverse: Which of two directions to take. A node with `direction="reverse"` needs `True`, as the layer does.
        gate_fn, activation_fn: What the layer will be run with, if the node's `activations` are not the defaults.
            They are checked against those. `onnx_activations` gives them.
        **attributes: The node's. A GRU needs `linear_before_reset`: 1 gives `GRUParams`, and ONNX's default, 0,
            gives `ResetBeforeGRUParams`. `initial_h` and `initial_c`, if all their rows are alike, become `h0` and
            `c0`.

    Examples:
        >>> jaxgru.convert.from_onnx(np.ones((1, 24, 5)), np.ones((1, 24, 8)), linear_before_reset=1).w_ih.shape
        (5, 24)
    """
    attributes = {name: value for name, value in attributes.items() if value is not None}
    R = read("R", R, (None, None, None))
    directions, columns, hidden = R.shape
    kind, W = kind_of("R", hidden, columns), read("W", W, (directions, columns, None))
    if P is not None and read("P", P, (directions, 3 * hidden)).any():
        raise ValueError("P must be zero or None: jaxgru's LSTM has no peepholes.")
    _check_attributes(kind, hidden, attributes)
    index, states = _index(_direction(attributes), directions, reverse), "h" if kind is GRUParams else "ch"
    if (names := attributes.get("activations")) is not None and len(names) != (count := directions * (len(states) + 1)):
        raise ValueError(f"activations must name {count} functions for these weights, but got {names}.")
    _check_activations(
        of_direction(attributes, directions, index), {"gate_fn": gate_fn, "activation_fn": activation_fn}
    )
    if kind is GRUParams and not attributes["linear_before_reset"]:
        kind = ResetBeforeGRUParams
    bias = [] if B is None else jnp.split(read("B", B, (directions, 2 * columns))[index], 2)
    initial = {f"{s}0": _initial_state(f"initial_{s}", attributes, (directions, hidden), index) for s in states}
    weights = (reorder(x, _ORDER[kind], GATES[kind]) for x in (W[index].T, R[index].T, *bias))
    fields = dict(zip(kind._fields, weights, strict=False)) | initial
    return kind._make(map(fields.get, kind._fields))


def onnx_activations(*, reverse: bool | None = None, **attributes: Any) -> dict[str, Pointwise]:
    """The `gate_fn` and `activation_fn` of an ONNX node, as keyword arguments for `from_onnx` and for the layer.

    Args:
        reverse: Which direction of a bidirectional node to take. It is needed only if the two differ.
        **attributes: The node's, of which `activations`, `activation_alpha`, `activation_beta` and `direction` count.

    Examples:
        >>> attributes = {"activations": ["HardSigmoid", "Relu"], "linear_before_reset": 0}
        >>> functions = jaxgru.convert.onnx_activations(**attributes)
        >>> params = jaxgru.convert.from_onnx(np.ones((1, 24, 5)), np.ones((1, 24, 8)), **attributes, **functions)
        >>> jaxgru.gru(params, None, jnp.ones((10, 2, 5)), **functions)[1].shape
        (10, 2, 8)
    """
    directions = _DIRECTIONS[_direction(attributes) or "forward"]
    each = [of_direction(attributes, directions, index) for index in range(directions)]
    if reverse is None and each[0] != each[-1]:
        raise ValueError("The node's two directions differ. Take each with reverse=False and reverse=True.")
    return each[-1 if reverse else 0]


def to_onnx(params: Params, reverse_params: Params | None = None) -> dict[str, np.ndarray]:
    """The inputs `W`, `R` and, with biases, `B` of a node. With `reverse_params`, the node is bidirectional.

    The node must have `linear_before_reset=1` for `GRUParams`, and 0 for `ResetBeforeGRUParams`.

    Examples:
        >>> {name: x.shape for name, x in jaxgru.convert.to_onnx(jaxgru.init_gru(jax.random.key(0), 5, 8)).items()}
        {'W': (1, 24, 5), 'R': (1, 24, 8), 'B': (1, 48)}
    """
    kind = type(params)
    directions = [export(p, "ONNX", ResetBeforeGRUParams) for p in (params, reverse_params) if p is not None]
    first, *_, last = (jax.tree.map(np.shape, p) for p in directions * 2)
    if first != last or type(first) is not type(last):
        raise ValueError(f"reverse_params must have the class and shapes of params, {first}, but got {last}.")
    stacked = jax.tree.map(lambda *xs: reorder(np.stack(xs), GATES[kind], _ORDER[kind]), *directions)
    arrays = {"W": stacked.w_ih.swapaxes(1, 2), "R": stacked.w_hh.swapaxes(1, 2)}
    if stacked.b_ih is not None:
        arrays["B"] = np.concatenate([stacked.b_ih, stacked.b_hh], axis=1)
    return contiguous(arrays)
