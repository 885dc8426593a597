"""Supervised training on ragged sequences: which of nine speakers said the vowels /ae/?

The data are Japanese Vowels (Kudo, Toyama and Shimbo, 1999), as sktime ships them: 640 utterances of 7 to 29 frames,
with 12 cepstral coefficients in each. The model is a bidirectional stack. Run it again with more epochs, and it
resumes from its Orbax checkpoint.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax import Array
from sktime.datasets import load_japanese_vowels

import jaxgru

FRAMES, FEATURES, SPEAKERS, HIDDEN, BATCH = 29, 12, 9, 32, 30


class Utterances(NamedTuple):
    frames: np.ndarray  # (N, FRAMES, FEATURES), padded
    lengths: np.ndarray
    speakers: np.ndarray


def load(split: str) -> Utterances:
    table, speakers = load_japanese_vowels(split)
    utterances = [np.stack(row, axis=1) for row in table.to_numpy()]
    frames = np.stack([np.pad(x, [(0, FRAMES - len(x)), (0, 0)]) for x in utterances], dtype=np.float32)
    return Utterances(frames, np.array([len(x) for x in utterances]), speakers.astype(int) - 1)


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.rnn = jaxgru.nnx.GRU(FEATURES, HIDDEN, num_layers=2, bidirectional=True, time_major=False, rngs=rngs)
        self.head = nnx.Linear(2 * HIDDEN, SPEAKERS, rngs=rngs)

    def __call__(self, batch: Utterances) -> Array:
        _, ys = self.rnn(None, batch.frames, lengths=batch.lengths)
        return self.head(ys.sum(1) / batch.lengths[:, None])  # The outputs are zero in the padding.


@nnx.jit
def train_step(model: Classifier, optimizer: nnx.Optimizer, batch: Utterances) -> Array:
    def loss(model: Classifier) -> Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(batch), batch.speakers).mean()

    value, grads = nnx.value_and_grad(loss)(model)
    optimizer.update(model, grads)
    return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--checkpoints", type=Path, default="checkpoints")
    args = parser.parse_args()

    train, test = load("train"), load("test")
    model = Classifier(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
    learner = nnx.Dict(model=model, optimizer=optimizer)
    with ocp.CheckpointManager(
        args.checkpoints.resolve(), options=ocp.CheckpointManagerOptions(max_to_keep=1)
    ) as saved:
        if done := saved.latest_step() or 0:
            nnx.update(learner, saved.restore(done, args=ocp.args.StandardRestore(nnx.state(learner))))
            print(f"Resumed after epoch {done}")
        for epoch in range(done + 1, args.epochs + 1):
            batches = np.random.default_rng(epoch).permutation(len(train.lengths)).reshape(-1, BATCH)
            losses = [train_step(model, optimizer, Utterances(*(x[rows] for x in train))) for rows in batches]
            print(f"Epoch {epoch}: loss {jnp.mean(jnp.array(losses)):.6f}")
            saved.save(epoch, args=ocp.args.StandardSave(nnx.state(learner)))
    print(f"Test accuracy: {(jax.jit(model)(test).argmax(-1) == test.speakers).mean():.3f}")


if __name__ == "__main__":
    main()
