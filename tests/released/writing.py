"""Writes a release's files, with that release's package first on the path."""

import inspect
import json
import pickle

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx, serialization

import jaxgru
from tests.released import FEATURES, HIDDEN, ROWS, XS, act_and_learn, arguments, signature

RNG = np.random.default_rng(0)


def redrawn(tree):
    return jax.tree.map(lambda x: RNG.uniform(-1, 1, x.shape).astype(x.dtype), tree)


def signatures():
    for module in (jaxgru, jaxgru.nnx, jaxgru.linen, jaxgru.convert):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if not inspect.isclass(value) or module is not jaxgru.nnx:
                yield path, signature(value)
            ours = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith("jaxgru")]
            for method in sorted({m for c in ours for m in vars(c)}):
                public = method[0] != "_" or method == "__call__" or (method == "__init__" and module is jaxgru.nnx)
                if public and inspect.isroutine(getattr(value, method)):
                    yield f"{path}.{method}", signature(getattr(value, method))


def write(release):
    trees, pickles, outputs = {}, {}, {}
    for name, init in release.INITS.items():
        params = redrawn(init(jax.random.key(0), FEATURES, HIDDEN, learn_initial_state=True))
        state = jax.device_get(jaxgru.rollout_step(params, jaxgru.init_rollout(params, ROWS), XS[2])[0])
        trees[name] = pickles[name] = {"params": params, "state": state}
        outputs[name] = act_and_learn(params, state)
    for name, module in release.nnx_modules().items():
        nnx.update(module, redrawn(nnx.state(module)))
        trees[name], pickles[name], outputs[name] = (
            nnx.to_pure_dict(nnx.state(module)),
            module,
            module(*arguments(name)),
        )
    for name, module in release.linen_modules().items():
        trees[name], pickles[name] = redrawn(module.init(jax.random.key(0), *arguments(name))), module
        outputs[name] = module.apply(trees[name], *arguments(name))

    for family in ("nnx", "linen"):
        modules = {name: pickles.pop(name) for name in list(pickles) if name.startswith(family)}
        (release.FOLDER / f"{family}.pickle").write_bytes(pickle.dumps(modules))
    (release.FOLDER / "functions.pickle").write_bytes(pickle.dumps(pickles))
    (release.FOLDER / "variables.msgpack").write_bytes(serialization.to_bytes(trees))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(release.FOLDER.resolve() / "orbax", trees)
    outputs = {name: [np.asarray(x).tolist() for x in jax.tree.leaves(tree)] for name, tree in outputs.items()}
    for file, entries in (("outputs", outputs.items()), ("signatures", signatures())):
        lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in entries)
        (release.FOLDER / f"{file}.json").write_text(f"{{\n{lines}\n}}\n")
