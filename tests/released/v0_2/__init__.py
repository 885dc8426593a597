"""What version 0.2.0 (commit 604df47) offered and saved, for `tests/test_promises.py`.

The files here were written by `python -m tests.released.v0_2` with that version's package, on jax 0.10.2 and Flax
0.12.8. They stand for users' programs and checkpoints, so they are never written again.
"""

from functools import partial
from pathlib import Path

from flax import nnx

import jaxgru
from tests.released import FEATURES, HIDDEN

FOLDER = Path(__file__).parent
_STACKED = {"num_layers": 2, "bidirectional": True, "learn_initial_state": True}

INITS = {
    "gru": jaxgru.init_gru,
    "lstm": jaxgru.init_lstm,
    "reset-before gru": partial(jaxgru.init_gru, reset_after=False),
    "projected lstm": partial(jaxgru.init_lstm, projection_features=1),
}


def nnx_modules():
    def build(kind, **options):
        return kind(FEATURES, HIDDEN, **options, rngs=nnx.Rngs(0))

    return {
        "nnx.GRU": build(jaxgru.nnx.GRU, reset_after=False, reverse=True, fast_activations=True),
        "nnx.LSTM": build(jaxgru.nnx.LSTM, projection_features=1, forget_bias=1.0, **_STACKED),
        "nnx.GRUCell": build(jaxgru.nnx.GRUCell, reset_after=False),
        "nnx.LSTMCell": build(jaxgru.nnx.LSTMCell, gate_fn=jaxgru.convert.keras2_hard_sigmoid),
    }


def linen_modules():
    return {
        "linen.GRU": jaxgru.linen.GRU(HIDDEN, reset_after=False, **_STACKED),
        "linen.LSTM": jaxgru.linen.LSTM(HIDDEN, projection_features=1, reverse=True),
        "linen.GRUCell": jaxgru.linen.GRUCell(HIDDEN, gate_fn=jaxgru.convert.keras2_hard_sigmoid),
        "linen.LSTMCell": jaxgru.linen.LSTMCell(HIDDEN, forget_bias=1.0),
        "linen.ScannedRNN": jaxgru.linen.ScannedRNN(hidden_size=HIDDEN, precision="highest", cell_name="GRUCell_1"),
    }
