"""jaxgru and its JAX peers. Each computes the same function of the same weights, held in its own layout."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

import jaxgru


class Contender(NamedTuple):
    """`layer(weights, xs, reset) -> ys`, and the linear map from jaxgru's parameters to those weights."""

    layer: Callable[[Any, Array, Array], Array]
    weights: Callable[[Any], Any] = lambda params: params


def _is_gru(params: Any) -> bool:
    return isinstance(params, jaxgru.GRUParams)


def ours(params: Any, xs: Array, reset: Array, **options: Any) -> Array:
    layer: Any = jaxgru.gru if _is_gru(params) else jaxgru.lstm
    return layer(params, None, xs, reset, **options)[1]


def ours_acting(params: Any, xs: Array, reset: Array, **options: Any) -> Array:
    step: Any = jaxgru.gru_step if _is_gru(params) else jaxgru.lstm_step
    h = jnp.zeros_like(xs[0])
    return lax.scan(
        lambda carry, now: step(params, carry, *now, **options), h if _is_gru(params) else (h, h), (xs, reset)
    )[1]


def flax_weights(params: Any) -> dict[str, Any]:
    gates = "rzn" if _is_gru(params) else "ifgo"
    tree: dict[str, Any] = {}
    for gate, w_ih, w_hh, b_ih, b_hh in zip(gates, *(jnp.split(x, len(gates), -1) for x in params[:4]), strict=True):
        tree[f"i{gate}"], tree[f"h{gate}"] = {"kernel": w_ih}, {"kernel": w_hh}
        if gate == "n":
            tree["in"]["bias"], tree["hn"]["bias"] = b_ih, b_hh
        else:
            tree[f"{'i' if _is_gru(params) else 'h'}{gate}"]["bias"] = b_ih + b_hh
    return tree


def flax_scan(weights: dict[str, Any], xs: Array, reset: Array) -> Array:
    """Flax's cell in a scan with a reset mask, as recurrent RL code bases have it."""
    h = jnp.zeros_like(xs[0])
    cell, start = (nn.GRUCell(h.shape[-1]), h) if "hn" in weights else (nn.OptimizedLSTMCell(h.shape[-1]), (h, h))

    def step(carry: Any, now: tuple[Array, Array]) -> Any:
        carry = jax.tree.map(lambda s: jnp.where(now[1][:, None], 0, s), carry)
        return cell.apply({"params": weights}, carry, now[0])

    return lax.scan(step, start, (xs, reset))[1]


def tuned_scan(params: Any, xs: Array, reset: Array, unroll: int = 8) -> Array:
    """The same with fused weights, the input projection hoisted, and the loop unrolled."""

    def gru(carry: Array, now: tuple[Array, Array]) -> tuple[Array, Array]:
        h = jnp.where(now[1][:, None], 0, carry)
        (i_r, i_z, i_n), (h_r, h_z, h_n) = jnp.split(now[0], 3, -1), jnp.split(h @ params.w_hh + params.b_hh, 3, -1)
        r, z = nn.sigmoid(i_r + h_r), nn.sigmoid(i_z + h_z)
        h = (1 - z) * jnp.tanh(i_n + r * h_n) + z * h
        return h, h

    def lstm(carry: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        c, h = (jnp.where(now[1][:, None], 0, s) for s in carry)
        i, f, g, o = jnp.split(now[0] + h @ params.w_hh + params.b_hh, 4, -1)
        c = nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g)
        h = nn.sigmoid(o) * jnp.tanh(c)
        return (c, h), h

    h, sequence = jnp.zeros_like(xs[0]), (xs @ params.w_ih + params.b_ih, reset)
    return (
        lax.scan(gru, h, sequence, unroll=unroll)
        if _is_gru(params)
        else lax.scan(lstm, (h, h), sequence, unroll=unroll)
    )[1]


def contenders(mode: str) -> dict[str, Contender]:
    layer = ours_acting if mode == "act" else ours
    return {
        "jaxgru": Contender(layer),
        "xla": Contender(partial(layer, implementation="xla")),
        "remat": Contender(partial(layer, remat=True)),
        "flax": Contender(flax_scan, flax_weights),
        "tuned": Contender(tuned_scan),
    }


def work(layer: Callable[..., Array], mode: str, seeds: int | None) -> Callable[..., Any]:
    """The timed call: `(weights, xs, reset, dys) -> (ys,)`, and in training the gradients of the weights and inputs."""

    def call(weights: Any, xs: Array, reset: Array, dys: Array) -> tuple[Any, ...]:
        if mode != "train":
            return (layer(weights, xs, reset),)
        ys, pullback = jax.vjp(lambda weights, xs: layer(weights, xs, reset), weights, xs)
        return ys, *pullback(dys)

    return call if seeds is None else jax.vmap(call)
