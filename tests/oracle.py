"""What the layers mean, as a float64 NumPy loop over rows and steps that shares nothing with the package."""

import jax
import numpy as np


def _exact():
    return lambda x: np.exp(-np.logaddexp(0, -x)), np.tanh


def _rational():
    def tanh(x):
        c = np.clip(x, -3, 3)
        return c * (27 + c**2) / (27 + 9 * c**2)

    return lambda x: tanh(x / 2) / 2 + 0.5, tanh


def _affine(x, w, b):
    return (x if w is None else (x[..., None, :] @ w)[..., 0, :]) + (0 if b is None else b)


def _step(params, state, x, sigmoid, tanh):
    gi, gh = _affine(x, params.w_ih, params.b_ih), _affine(state[-1], params.w_hh, params.b_hh)
    if len(state) == 1:
        (i_r, i_z, i_n), (h_r, h_z, h_n) = np.split(gi, 3, -1), np.split(gh, 3, -1)
        z = sigmoid(i_z + h_z)
        return [(1 - z) * tanh(i_n + sigmoid(i_r + h_r) * h_n) + z * state[0]]
    i, f, g, o = np.split(gi + gh, 4, -1)
    c = sigmoid(f) * state[0] + sigmoid(i) * tanh(g)
    return [c, sigmoid(o) * tanh(c)]


def run(params, carry, xs, reset=None, lengths=None, reverse=False, fast_activations=False):
    """`(carry, ys)` for `xs` of shape (T, B, I). All the floating arrays may share further leading axes."""
    params, carry, xs = jax.tree.map(lambda x: np.asarray(x, np.float64), (params, carry, xs))
    (*lead, steps, rows, _), hidden = xs.shape, params.w_hh.shape[-2]
    initial = [np.zeros((*lead, hidden)) if s is None else s for s in params[4:]]
    final, ys = [np.zeros((*lead, rows, hidden)) for _ in initial], np.zeros((*lead, steps, rows, hidden))
    for row in range(rows):
        state = initial if carry is None else [s[..., row, :] for s in jax.tree.leaves(carry)]
        times = range(steps if lengths is None else int(lengths[row]))
        for t in reversed(times) if reverse else times:
            state = initial if reset is not None and reset[t, row] else state
            state = _step(params, state, xs[..., t, row, :], *(_rational() if fast_activations else _exact()))
            ys[..., t, row, :] = state[-1]
        for target, s in zip(final, state, strict=True):
            target[..., row, :] = s
    return (final[0] if len(final) == 1 else tuple(final)), ys


def gradients(function, args, cotangents, step=1e-6):
    """The gradient of `<function(*args), cotangents>` in every element of `args`, by central differences."""
    leaves, tree = jax.tree.flatten(jax.tree.map(lambda x: np.asarray(x, np.float64), args))
    count, cuts = sum(x.size for x in leaves), np.cumsum([x.size for x in leaves])[:-1]
    moves = np.split(step * np.concatenate([np.eye(count), -np.eye(count)]), cuts, axis=1)
    moved = [x + move.reshape(2 * count, *x.shape) for x, move in zip(leaves, moves, strict=True)]
    pairs = zip(jax.tree.leaves(function(*tree.unflatten(moved))), jax.tree.leaves(cotangents), strict=True)
    loss = sum((y * np.asarray(dy, np.float64)).reshape(2 * count, -1).sum(1) for y, dy in pairs)
    slopes = np.split((loss[:count] - loss[count:]) / (2 * step), cuts)
    return tree.unflatten([slope.reshape(x.shape) for x, slope in zip(leaves, slopes, strict=True)])
