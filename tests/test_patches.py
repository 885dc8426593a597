"""Results do not depend on what ran while another library had replaced JAX's functions, as Qwix and jax2onnx do."""

import contextlib
import functools
from types import FunctionType
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgru
from jaxgru._api import calls, layout
from jaxgru._cell.cell import Extras
from jaxgru._cell.problem import Inputs
from jaxgru._params import weights_of
from jaxgru._run.run import run_cell
from tests import oracle
from tests.problems import GRU, assert_close, draw


def scaled(original, scale):
    @functools.wraps(original)
    def matmul(x, w, *args, **kwargs):
        return original(x, scale * w, *args, **kwargs)

    return matmul


def by_attribute(scale):
    """As jax2onnx patches."""
    return mock.patch.object(jnp, "dot", scaled(jnp.dot, scale))


@contextlib.contextmanager
def by_code(scale):
    """As Qwix patches: the function stays the same object, so JAX's own callers get the replacement too."""
    function, code = lax.dot_general, lax.dot_general.__code__
    original = FunctionType(code, function.__globals__, argdefs=function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__
    with mock.patch.dict(function.__globals__, replacement=scaled(original, scale)):
        function.__code__ = (lambda *args, **kwargs: replacement(*args, **kwargs)).__code__
        try:
            yield
        finally:
            function.__code__ = code


def with_scaled_weights(params, scale):
    return params._replace(w_ih=scale * params.w_ih, w_hh=scale * params.w_hh)


def sequence(params, carry, xs):
    return jaxgru.gru(params, carry, xs)[1]


def rollout(params, carry, xs):
    return jaxgru.rollout_step(params, jaxgru.RolloutState(carry, np.zeros(len(carry), np.int32)), xs[0])[1][None]


def in_one_launch(params, carry, xs):
    plan, arguments, _ = calls.prepare(None, params, carry, xs, None)
    return layout._in_one_launch(plan, arguments, arguments)[0][1]


def any_cell(params, carry, xs):
    """What `accelerate` and `scan` call."""
    cell = calls.prepare(None, params, carry, xs, None).plan.spec.cell
    inputs = Inputs((carry,), xs, Extras())
    (_, (ys,)), _ = run_cell(cell, weights_of(params), inputs, sequence_dtype=xs.dtype)
    return ys


@pytest.mark.parametrize(
    ("patch", "layer", "hidden"),
    [
        (by_attribute, sequence, 11),
        (by_code, sequence, 12),
        (by_code, rollout, 13),
        (by_attribute, in_one_launch, 14),
        (by_code, any_cell, 15),
    ],
)
def test_a_replaced_matmul_holds_for_its_own_calls_only(patch, layer, hidden):
    """Each case has sizes of its own, so that its first call is the first with them."""
    params, carry, xs, *_ = draw(GRU, hidden=hidden)
    for scale in (0.5, 1, 2):
        with contextlib.nullcontext() if scale == 1 else patch(scale):
            ys = layer(params, carry, xs)
        assert_close(ys, oracle.run(with_scaled_weights(params, scale), carry, xs)[1][: len(ys)], 1e-5)


def test_gradients_go_through_a_replaced_matmul(hopper):
    """The patch has ended before the gradient is taken. No kernel or hand-written rule may stand in for the matmul."""
    params, carry, xs, _, _, (_, dys) = draw(GRU)

    @jax.jit
    def loss(params):
        with by_attribute(0.5):
            assert str(jaxgru.explain(params, xs)) == "reference: another library has replaced `jax.numpy.dot`"
            assert jaxgru.explain(params, xs, implementation="xla").implementation == "xla"
            return (sequence(params, carry, xs) * dys).sum()

    def wanted(params, carry, xs):
        return oracle.run(with_scaled_weights(params, 0.5), carry, xs)[1]

    assert jaxgru.explain(params, xs).implementation != "reference"
    assert_close(jax.grad(loss)(params), oracle.gradients(wanted, (params, carry, xs), dys)[0], 1e-5)


def test_an_exporters_own_operations_may_be_in_an_activation():
    params, carry, xs, *_ = draw(GRU)

    def foreign_tanh(x):
        return jax.pure_callback(np.tanh, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    with by_attribute(1):
        assert_close(jaxgru.gru(params, carry, xs, activation_fn=foreign_tanh), oracle.run(params, carry, xs), 1e-5)


def test_another_replaced_function_gets_traces_of_its_own_which_are_kept():
    """Such a patch may stay for the whole process, so it must not cost a trace for each call."""
    params, carry, xs, *_ = draw(GRU, hidden=16)
    moveaxis, wanted = jnp.moveaxis, oracle.run(params, carry, xs)[1]
    negating = mock.Mock(side_effect=lambda *args: -moveaxis(*args))  # The layer moves its inputs' and outputs' axes.
    with mock.patch.object(layout, "run", wraps=layout.run) as traced:
        for _ in range(2):
            with mock.patch.object(jnp, "moveaxis", negating):
                assert_close(sequence(params, carry, xs), -oracle.run(params, carry, -xs)[1], 1e-5)
            assert_close(sequence(params, carry, xs), wanted, 1e-5)
    assert traced.call_count == 2


@pytest.mark.parametrize("patch", [by_attribute, by_code])
def test_accelerate_leaves_a_patched_step_as_it_is(patch):
    _, h, xs, *_ = draw(GRU, features=4, hidden=4)

    def run(h, xs):
        return lax.scan(lambda h, x: (jnp.tanh(jnp.dot(h, xs[0, :1].repeat(4, 0)) + x), None), h, xs)[0]

    fast = jaxgru.accelerate(run, strict=True, implementation="xla")
    with patch(0.5):
        assert "another library has replaced" in fast.explain(h, xs)[0].reason
        assert_close(fast(h, xs), run(h, xs), 0)
    assert fast.explain(h, xs)[0].implementation == "xla"
    assert_close(fast(h, xs), run(h, xs), 1e-5)
