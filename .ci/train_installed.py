"""Trains a Flax model with an installed jaxgru, outside the checkout."""

from importlib.resources import files

import jax
from flax import nnx

import jaxgru

assert "site-packages" in jaxgru.__file__
assert files("jaxgru").joinpath("py.typed").is_file()

layer, xs = jaxgru.nnx.GRU(4, 4, rngs=nnx.Rngs(0)), jax.random.uniform(jax.random.key(0), (8, 16, 4))


def update(layer: jaxgru.nnx.GRU, _: None) -> tuple[jaxgru.nnx.GRU, jax.Array]:
    loss, grads = jax.value_and_grad(lambda layer: ((layer(None, xs, xs[..., 0] > 0.9)[1] - xs) ** 2).mean())(layer)
    return jax.tree.map(lambda x, d: x - d, layer, grads), loss


_, losses = jax.lax.scan(update, layer, length=200)
assert losses[-1] < 0.2 * losses[0], losses
print(f"jax {jax.__version__}: the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
