"""A rewritten scan has every derivative that the user's scan has, and it is finite wherever theirs is."""

from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgru
from jaxgru._accelerate import memory
from tests.problems import assert_close
from tests.same_function import assert_same, randomised

pytestmark = pytest.mark.usefixtures("x64")
W, H, XS = randomised((np.zeros((4, 4)), np.zeros((3, 4)), np.zeros((5, 3, 4))))
XS[:2, 0] = 0  # One row is padded on the left.
ZEROS = np.zeros_like(H)


@pytest.fixture(params=["xla", "gpu-scan", "in chunks"])
def fast(request, monkeypatch):
    """Accelerates a function, for each of the drivers that have both modes, and asserts that it is rewritten."""
    if request.param != "xla":
        request.getfixturevalue("hopper")
    if request.param == "in chunks":
        monkeypatch.setattr(memory, "chunks_for", lambda *args: memory.Chunks(2, recomputed=bool(args[-1])))

    def accelerated(fn):
        wrapper = jaxgru.accelerate(fn, strict=True, implementation="xla" if request.param == "xla" else None)

        def checked(*args):
            assert "is rewritten" in wrapper.explain(*jax.eval_shape(lambda: args))[0].reason
            return wrapper(*args)

        return checked

    return accelerated


def assert_finite_and_same(transform, fast, fn, *args):
    got, wanted = (jax.jit(transform(f))(*args) for f in (fast, fn))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(wanted))
    assert_close(got, wanted, 1e-10)


def with_a_statistic(update):
    """The loss, and a second state that it never uses."""

    def loss(w, xs):
        def step(carry, x):
            h = jnp.tanh(carry[0] @ w + x)
            return (h, update(carry[1], h, x)), h

        (_, statistic), ys = lax.scan(step, (ZEROS, ZEROS), xs)
        return (ys**2).sum(), jnp.nan_to_num(statistic, posinf=0, neginf=0)

    return loss


def compared_with_a_root(w, xs):
    def step(h, x):
        h = jnp.tanh(h @ w + x)
        return jnp.where(h > jnp.sqrt(jnp.abs(x)), 0.5 * h, h), None

    return lax.scan(step, H, xs)[0].sum(), 0.0


UNUSED = {
    "a running RMS": with_a_statistic(lambda rms, h, x: jnp.sqrt(0.9 * rms**2 + 0.1 * h**2)),
    "a root before the loop": with_a_statistic(lambda mean, h, x: 0.9 * mean + h * jnp.sqrt(x * x)),
    "a statistic that is NaN": with_a_statistic(lambda mean, h, x: mean + h * (x / x)),
    "an input that is only compared": compared_with_a_root,
}


@pytest.mark.skipif(jax.__version_info__ < (0, 9), reason="the plain scan's gradients are NaN too")
@pytest.mark.parametrize("name", UNUSED)
def test_what_the_loss_does_not_use_meets_no_infinite_slope(fast, name):
    gradient = partial(jax.grad, argnums=(0, 1), has_aux=True)
    assert_finite_and_same(gradient, fast(UNUSED[name]), UNUSED[name], W, XS)


def normalised(w, xs, power):
    def step(carry, x):
        variance = 0.9 * carry[1] + 0.1 * x * x
        h = jnp.tanh(carry[0] @ w + x / (jnp.sqrt(variance) + 1e-3))
        return (h, variance), h * variance**0.25 if jax.__version_info__ >= (0, 9) else h  # See `_compat.no_tangent`.

    return lax.scan(step, (H, ZEROS), xs)[1].sum()


def cubic(w, xs, power):
    return lax.scan(lambda h, x: (h + 0.1 * (h @ w + x - h**power), None), H, xs)[0].sum()


def forward_mode(fn):
    return lambda w, *rest: jax.jvp(lambda w: fn(w, *rest), (w,), (w,))


def hessian_vector_product(fn):
    return forward_mode(jax.grad(fn))


@pytest.mark.parametrize("transform", [forward_mode, hessian_vector_product])
@pytest.mark.parametrize("fn", [normalised, cubic])
def test_what_has_no_tangent_meets_no_infinite_slope(request, fast, fn, transform):
    if "in chunks" in request.node.name and jax.__version_info__ < (0, 9):
        pytest.skip("on this jax, a state hands the next chunk a tangent of zero")
    assert_finite_and_same(transform, fast(fn), fn, W, XS, 3.0)


def test_a_mixed_second_derivative_sees_what_the_first_left_out(fast):
    def fn(w, xs):
        def step(carry, x):
            mean = 0.9 * carry[1] + x
            h = jnp.tanh(carry[0] @ w + mean)
            return (h, mean, carry[2] + h), h

        (_, mean, total), ys = lax.scan(step, (H, H, H), xs)
        return (ys * mean).sum(), total

    def mixed(fn):
        return jax.grad(lambda xs: sum(map(jnp.sum, jax.grad(fn, has_aux=True)(W, xs))))

    assert_finite_and_same(mixed, fast(fn), fn, XS)


@pytest.mark.skipif(jax.__version_info__ < (0, 10, 2), reason="this jax cannot transpose the plain scan")
def test_linear_transpose(fast):
    def fn(xs):
        return lax.scan(lambda h, x: (h @ W + x, h), ZEROS, xs)[1]

    assert_finite_and_same(lambda f: jax.linear_transpose(f, XS), fast(fn), fn, XS)


def random_network(seed):
    """Four states that feed each other at random, a loss of some of the results, and two choices of arguments."""
    rng = np.random.default_rng(seed)
    reads = rng.random((5, 8)) < 0.3  # For each new state and the output: the old states, products and inputs.
    reads[0, 4] = True
    blocked, used = rng.random(reads.shape) < 0.1, rng.permutation(5)[: rng.integers(1, 3)]
    operand = rng.integers(4)

    def loss(w, u, v, scale, xs, *first):
        def step(states, x):
            terms = [*states, states[operand] @ w + x @ u, states[operand] @ w.T, x @ v, scale * x]
            results = []
            for row, stops in zip(reads, blocked, strict=True):
                read = [lax.stop_gradient(t) if stop else t for t, r, stop in zip(terms, row, stops, strict=True) if r]
                results.append(reduce(lambda a, b: jnp.tanh(a + 0.5) * b, read, jnp.cos(x)))
            return results[:4], results[4] + results[seed % 4]

        last, ys = lax.scan(step, list(first), xs)
        return sum(jnp.sin([*last, ys][i]).sum() for i in used)

    args = randomised((W, W, W, W[0], XS, H, H, H, H), seed)
    inner, outer = (tuple(rng.permutation(len(args))[: rng.integers(1, 4)].tolist()) for _ in range(2))
    return loss, args, inner, outer


@pytest.mark.parametrize("seed", range(3))
def test_any_results_by_any_arguments(fast, seed):
    loss, args, inner, outer = random_network(seed)

    def two_orders(fn):
        def first(*args):
            value, gradients = jax.value_and_grad(fn, inner)(*args)
            return value + sum((x**2).sum() for x in gradients), gradients

        return jax.value_and_grad(first, outer, has_aux=True)

    assert_finite_and_same(two_orders, fast(loss), loss, *args)


def test_a_window_that_is_clamped():
    def fn(w, xs):
        def step(h, t):
            return (jnp.tanh(h @ w + lax.dynamic_slice_in_dim(xs, t, 3).mean(0)),) * 2

        return lax.scan(step, H, jnp.arange(5))

    assert_same(jaxgru.accelerate(fn, strict=True, implementation="xla"), fn, W, XS)


def test_a_loop_under_a_condition_runs_only_where_it_holds():
    """The loop never ends for a scale of zero. So that a failure is no hang, the program is looked at first."""

    def fn(w, scales):
        def step(h, scale):
            doubled = partial(lax.while_loop, lambda m: m < 1, lambda m: 2 * m)
            return jnp.tanh(h @ w + lax.cond(scale > 0, doubled, lambda scale: scale, scale)), None

        return lax.scan(step, H, scales)[0]

    args = W, np.array([3.0, 0.2, 0.0])
    fast = jax.jit(jaxgru.accelerate(fn, strict=True, implementation="xla"))
    text = fast.lower(*args).as_text(debug_info=True)
    assert "jaxgru_derived" in text
    assert "stablehlo.case" in text
    assert_close(fast(*args), fn(*args), 1e-10)
