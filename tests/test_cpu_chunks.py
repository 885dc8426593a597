"""A CPU's scans in several chunks of time, and when `accelerate` uses them. Other tests' problems fit in one chunk."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgru
from jaxgru._xla.cpu import chunks, matmul, stages
from tests import peephole
from tests.problems import GRU, LSTM, assert_close, draw, expected, pull_back
from tests.same_function import randomised
from tests.test_derivatives import check, grad_of_grad, jvp


@pytest.fixture
def in_chunks_of(monkeypatch):
    """`in_chunks_of(length)` sets the chunks' length, and returns a list that takes each scan's steps and length."""
    seen = []
    scan = chunks.scan

    def watched(chunk, carry, xs, length, reverse):
        seen.append((len(xs[0]), length))
        return scan(chunk, carry, xs, length, reverse)

    def use(length):
        monkeypatch.setattr(chunks, "length_for", lambda steps, rows: length)
        monkeypatch.setattr(chunks, "scan", watched)
        jax.clear_caches()
        return seen

    yield use
    jax.clear_caches()


@pytest.mark.parametrize(
    ("cell", "steps", "length", "reverse", "scans"),
    [
        (GRU, 8, 3, True, {(6, 3), (2, 2)}),
        (LSTM, 7, 2, False, {(4, 2), (3, 3)}),
        (GRU, 3, 1, True, {(3, 1)}),
    ],
    ids=["a remainder", "one step over", "single steps"],
)
def test_values_and_gradients(in_chunks_of, cell, steps, length, reverse, scans):
    seen = in_chunks_of(length)
    problem = draw(cell, steps, rows=3, hidden=3)
    got = jax.jit(partial(pull_back, cell.layer, reverse=reverse))(problem.nan_padded())
    assert_close(got, expected(problem, reverse=reverse), 1e-5)
    assert set(seen) == scans


@pytest.fixture
def by_gate(monkeypatch):
    """Every dense stage counts as wide."""
    monkeypatch.setattr(stages, "WIDE", 0)


def test_a_wide_stage_has_a_matmul_for_each_gate(in_chunks_of, by_gate, cell):
    in_chunks_of(2)
    problem = draw(cell, 4, rows=3, features=2, hidden=5)
    lowered = jax.jit(partial(pull_back, cell.layer)).lower(problem.nan_padded())
    products = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    assert not [line for line in products if "x10x" in line or f"x{cell.gates * 5}x" in line]
    assert_close(lowered.compile()(problem.nan_padded()), expected(problem), 1e-5)


def test_three_wide_stages_of_two_widths(in_chunks_of, by_gate):
    in_chunks_of(2)
    problem = peephole.draw(4, 3, 6, stages=3)
    assert_close(jax.jit(partial(peephole.pull_back, implementation="xla"))(problem), peephole.expected(problem), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("derivative", "wide"), [(jvp, stages.WIDE), (grad_of_grad, stages.WIDE), (grad_of_grad, 0)])
def test_other_derivatives(in_chunks_of, monkeypatch, derivative, wide):
    monkeypatch.setattr(stages, "WIDE", wide)
    seen = in_chunks_of(2)
    check(derivative, GRU, GRU.layer, "xla", absent=["lengths"])
    assert set(seen) == {(6, 2)}


def test_a_chunk_has_about_a_thousand_rows_and_divides_the_steps_if_it_can():
    lengths = {(128, 32): 32, (129, 32): 43, (127, 32): 32, (63, 32): 63, (1000, 1): 250, (16, 5000): 1, (9, 0): 9}
    assert {sizes: chunks.length_for(*sizes) for sizes in lengths} == lengths


def test_the_rows_of_vmap_count(monkeypatch):
    seen = []
    monkeypatch.setattr(chunks, "length_for", lambda steps, rows: seen.append(rows) or steps)
    jax.clear_caches()
    params, _, xs, *_ = draw(GRU, rows=4)
    jax.eval_shape(partial(GRU.layer, params, None), xs)
    jax.eval_shape(jax.vmap(partial(GRU.layer, params, None)), np.stack([xs] * 3))
    assert seen == [4, 12]


@pytest.mark.parametrize("axes", [(2, None), (None, 1), (1, 2)], ids=["x", "w", "both"])
def test_the_matmul_under_vmap_and_differentiation(axes):
    def gradients(times, x, w):
        return jax.grad(lambda *args: jnp.sin(jax.vmap(times, axes)(*args)).sum(), (0, 1))(x, w)

    shapes = [
        shape if axis is None else np.insert(shape, axis, 6)
        for shape, axis in zip([(2, 3, 4), (4, 5)], axes, strict=True)
    ]
    args = randomised([np.zeros(shape, np.float32) for shape in shapes])
    run = jax.jit(gradients, static_argnums=0)
    assert_close(run(partial(matmul.times, precision=None), *args), run(jnp.matmul, *args), 1e-5)


def gated(w, h, x):
    z, n = jnp.split(x @ w["x"] + h @ w["h"], 2, -1)
    return h + jax.nn.sigmoid(z) * (jnp.tanh(n) - h)


def scanned(cell=gated, unroll=1):
    return lambda w, h, xs: lax.scan(lambda h, x: (cell(w, h, x),) * 2, h, xs, unroll=unroll)[1]


def arguments(steps=32, rows=8, features=3, hidden=8):
    zeros = partial(np.zeros, dtype=np.float32)
    w = {"x": zeros((features, 2 * hidden)), "h": zeros((hidden, 2 * hidden))}
    return randomised((w, zeros((rows, hidden)), zeros((steps, rows, features))))


def is_rewritten(function, *args):
    return "jaxgru_derived" in jax.jit(function).lower(*args).as_text(debug_info=True)


def test_accelerate_rewrites_a_gated_cell_by_default():
    def train(scan, *args):
        return jax.value_and_grad(lambda *args: (scan(*args) ** 2).sum(), (0, 1, 2))(*args)

    fast = jaxgru.accelerate(scanned())
    assert is_rewritten(partial(train, fast), *arguments())
    run = jax.jit(train, static_argnums=0)
    assert_close(run(fast, *arguments()), run(scanned(), *arguments()), 1e-5)


def test_accelerate_leaves_forward_mode_alone():
    fast = jaxgru.accelerate(scanned())
    assert is_rewritten(fast, *arguments())
    assert not is_rewritten(lambda *args: jax.jvp(fast, args, args), *arguments())


def test_accelerate_leaves_a_scan_alone_whose_gradient_would_run_it_again():
    fast = jaxgru.accelerate(scanned(jax.checkpoint(gated)))
    assert is_rewritten(fast, *arguments())
    assert not is_rewritten(jax.grad(lambda *args: fast(*args).sum()), *arguments())


@pytest.mark.parametrize(
    ("scan", "sizes", "reason"),
    [
        (scanned(lambda w, h, x: jnp.tanh(h @ w["h"][:, :8] + x @ w["x"][:, :8])), {}, "no float32 cell with gates"),
        (scanned(), {"steps": 31}, "fewer than 32 steps"),
        (scanned(unroll=2), {}, "unrolled"),
        (scanned(), {"rows": 7}, "has 56 values"),
        (scanned(), {"rows": 2049}, "has 16392 values"),
        (scanned(), {"features": 200}, "large beside its state"),
    ],
    ids=["no gates", "short", "unrolled", "small", "large", "wide inputs"],
)
def test_accelerate_says_why_a_scan_would_not_gain(scan, sizes, reason):
    (explanation,) = jaxgru.accelerate(scan).explain(*arguments(**sizes))
    assert reason in explanation.reason
