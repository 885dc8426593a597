"""What version 0.1.0 offered and saved, for `tests/test_promises.py`.

The files here were written by `python -m tests.released` with that version's package first on the path, on jax 0.10.2.
They stand for users' programs and checkpoints, so they are never written again. Version 0.2.0's are in `v0_2`.
"""

import dataclasses
import inspect
from pathlib import Path

import numpy as np
from flax import nnx

import jaxgru

FOLDER = Path(__file__).parent
STEPS, ROWS, FEATURES, HIDDEN = 3, 2, 3, 2
XS = np.sin(np.arange(STEPS * ROWS * FEATURES, dtype=np.float32)).reshape(STEPS, ROWS, FEATURES)
RESET = np.array([[False, False], [False, True], [False, False]])
_STACKED = {"num_layers": 2, "bidirectional": True, "learn_initial_state": True}

INITS = {"gru": jaxgru.init_gru, "lstm": jaxgru.init_lstm}


def nnx_modules():
    return {
        "nnx.GRU": jaxgru.nnx.GRU(FEATURES, HIDDEN, use_bias=False, reverse=True, rngs=nnx.Rngs(0)),
        "nnx.LSTM": jaxgru.nnx.LSTM(FEATURES, HIDDEN, **_STACKED, rngs=nnx.Rngs(0)),
        "nnx.GRUCell": jaxgru.nnx.GRUCell(FEATURES, HIDDEN, fast_activations=True, rngs=nnx.Rngs(0)),
        "nnx.LSTMCell": jaxgru.nnx.LSTMCell(FEATURES, HIDDEN, rngs=nnx.Rngs(0)),
    }


def linen_modules():
    return {
        "linen.GRU": jaxgru.linen.GRU(HIDDEN, **_STACKED),
        "linen.LSTM": jaxgru.linen.LSTM(HIDDEN, use_bias=False, reverse=True),
        "linen.GRUCell": jaxgru.linen.GRUCell(HIDDEN),
        "linen.LSTMCell": jaxgru.linen.LSTMCell(HIDDEN, fast_activations=True),
        "linen.ScannedRNN": jaxgru.linen.ScannedRNN(),
    }


def arguments(name):
    """What the module of this name is called with."""
    if name.endswith("ScannedRNN"):
        return XS[0, :, :HIDDEN], (XS, RESET)
    if name.endswith("Cell"):
        return XS[1, :, :HIDDEN] if "GRU" in name else (XS[1, :, :HIDDEN], XS[2, :, :HIDDEN]), XS[0]
    return None, XS, RESET


def act_and_learn(params, state):
    """A step from a saved rollout state, and a sequence."""
    layer = jaxgru.lstm if hasattr(params, "c0") else jaxgru.gru
    return jaxgru.rollout_step(params, state, XS[0], max_steps=3), layer(params, None, XS, RESET)


def _default(value):
    plain = value is None or isinstance(value, bool | int | float | str)
    return repr(value) if plain else getattr(value, "__name__", type(value).__name__)


def signature(function):
    """`name`, `name=default`, `*`, `*args` and `**options` in order. Flax's own `parent` and `name` are left out."""
    words = []
    for p in inspect.signature(function).parameters.values():
        if inspect.isclass(function) and dataclasses.is_dataclass(function) and p.name in ("parent", "name"):
            continue
        if p.kind is p.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        stars = {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        words.append(stars + p.name + ("" if p.default is p.empty else f"={_default(p.default)}"))
    return words
