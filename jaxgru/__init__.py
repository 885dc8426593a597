"""Fast GRU and LSTM layers for JAX, with episode resets.

The functions are here. Flax modules are in `jaxgru.nnx` and `jaxgru.linen`, and other libraries' weights come in and go
out through `jaxgru.convert`. The modules load when they are first used, so this import does not load Flax.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxgru import _compat as _compat  # first, as the others rely on what it imports
from jaxgru._accelerate.api import accelerate, scan
from jaxgru._api.functions import gru, gru_step, lstm, lstm_step
from jaxgru._api.init import init_gru, init_lstm
from jaxgru._dispatch import Explanation
from jaxgru._explain import explain
from jaxgru._params import GRUParams, LSTMParams, ProjectedLSTMParams, ResetBeforeGRUParams
from jaxgru._rollout import RolloutState, init_rollout, reset_from_done, reset_with_truncation, rollout_step

if TYPE_CHECKING:
    from jaxgru import convert as convert
    from jaxgru import linen as linen
    from jaxgru import nnx as nnx

__version__ = "0.3.0"

__all__ = [
    "Explanation",
    "GRUParams",
    "LSTMParams",
    "ProjectedLSTMParams",
    "ResetBeforeGRUParams",
    "RolloutState",
    "accelerate",
    "explain",
    "gru",
    "gru_step",
    "init_gru",
    "init_lstm",
    "init_rollout",
    "lstm",
    "lstm_step",
    "reset_from_done",
    "reset_with_truncation",
    "rollout_step",
    "scan",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("convert", "linen", "nnx"):
        return importlib.import_module(f"jaxgru.{name}")
    is_module = name in ("GRU", "LSTM", "GRUCell", "LSTMCell")
    hint = f". Write jaxgru.nnx.{name} or jaxgru.linen.{name}." if is_module else ""
    raise AttributeError(f"module 'jaxgru' has no attribute {name!r}{hint}")
