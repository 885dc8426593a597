import pickle

import jax
from flax import nnx

import jaxgru
from tests.released import FEATURES, HIDDEN, RESET, XS, v0_2
from tests.released.writing import redrawn, write

write(v0_2)

# Version 0.2.0 kept an option that was set on a layer, and ignored it.
layer = jaxgru.nnx.GRU(FEATURES, HIDDEN, num_layers=2, dropout=0.5, rngs=nnx.Rngs(0))
nnx.update(layer, redrawn(nnx.state(layer, nnx.Param)))
layer.time_major = False
saved = {"layer": pickle.dumps(layer), "split": pickle.dumps(nnx.split(layer))}
saved["outputs"] = jax.device_get(layer(None, XS, RESET))
(v0_2.FOLDER / "ignored_option.pickle").write_bytes(pickle.dumps(saved))
