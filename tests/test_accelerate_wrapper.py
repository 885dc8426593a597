"""The wrapper stands in for its function: in Python's side effects, and as an object."""

import copy
import pickle
from functools import partial

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax import lax

import jaxgru
from jaxgru._accelerate import run
from tests.problems import assert_close
from tests.same_function import randomised

fast = partial(jaxgru.accelerate, strict=True, implementation="xla")
W, XS = randomised((np.zeros((4, 4), "f"), np.zeros((3, 5, 4), "f")))
KEY = jax.random.key(0)


def as_it_is(fn):
    return fn


def recurrence(w, xs):
    return lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1]


@pytest.fixture(autouse=True)
def rewrites(monkeypatch):
    """The cells that have gone to the drivers."""
    seen, run_cell = [], run.run_cell
    monkeypatch.setattr(run, "run_cell", lambda *args, **options: seen.append(args[0]) or run_cell(*args, **options))
    return seen


def test_the_function_runs_once_on_its_own_objects(rewrites):
    log, token = [], object()

    def fn(w, xs, token):
        ys = recurrence(w, xs)
        log.append(np.asarray(ys))
        return token if ys.sum() != 0 else None

    assert fast(fn)(W, XS, token) is token
    assert_close(log, [recurrence(W, XS)], 1e-5)
    assert rewrites


def test_a_jitted_function_that_is_already_compiled_is_seen(rewrites):
    traces = []
    jitted = jax.jit(lambda w, xs: traces.append(1) or recurrence(w, xs))
    wanted = [jitted(W, XS) for _ in range(2)]
    assert_close([fast(jitted)(W, XS) for _ in range(2)], wanted, 1e-5)
    assert rewrites
    assert len(traces) == 1


def test_an_exception_leaves_no_trace_behind(rewrites):
    with pytest.raises(ZeroDivisionError):
        fast(lambda: 1 / 0)()
    recurrence(W, XS)
    assert not rewrites


def test_with_jit_disabled_a_step_sees_its_values():
    def fn(w, xs):
        return lax.scan(lambda h, x: (h @ w if x.sum() > 0 else x, None), xs[0], xs)[0]

    with jax.disable_jit():
        assert_close(jaxgru.accelerate(fn)(W, XS), fn(W, XS), 0)


def test_a_wrapper_inside_a_wrapper(rewrites):
    assert_close(jax.jit(fast(fast(recurrence)))(W, XS), recurrence(W, XS), 1e-5)
    assert len(rewrites) == 1


class Agent(nnx.Module):
    def __init__(self, seed):
        self.rnn = nnx.RNN(nnx.GRUCell(4, 4, rngs=nnx.Rngs(seed)))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(seed))
        self.carry = nnx.Variable(jnp.ones((3, 4)))
        self.first_carry = nnx.Variable(jnp.zeros((3, 4)))
        self.calls = 0

    def __call__(self, xs):
        nnx.update(self, {"first_carry": self.carry[...]})
        ys = self.rnn(xs, initial_carry=self.carry[...])
        nnx.update(self, {"carry": ys[:, -1]})
        return self.dropout(ys)


def numbers(*modules):
    return jax.tree.leaves(nnx.state(modules, nnx.Not(nnx.RngKey)))


@pytest.mark.parametrize("around", [as_it_is, nnx.jit], ids=["eager", "jit"])
def test_nnx_modules_change_as_in_the_plain_call(rewrites, around):
    def outcome(wrap):
        def update(online, target):
            def closure():
                nnx.update(target, nnx.state(online, nnx.Param))
                target.eval()
                target.calls += 1
                target.cache = nnx.Cache(online(XS))
                return target(XS)

            return wrap(closure)()

        online, target = Agent(0), Agent(1)
        return around(update)(online, target), numbers(online, target), target.calls, target.dropout.deterministic

    got, wanted = outcome(fast), outcome(as_it_is)
    assert got[2:] == wanted[2:] == (1, True)
    assert_close(got[:2], wanted[:2], 1e-5)
    assert len(rewrites) == 2


@pytest.mark.skipif(
    flax.__version__.startswith("0.10."), reason="this Flax's optimiser takes only a module's own gradients"
)
def test_an_nnx_model_that_is_replaced_by_its_wrapper_trains(rewrites):
    def trained(wrap):
        agent = Agent(0)
        model = wrap(agent)
        optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            grads = nnx.grad(lambda model: (model(XS) ** 2).sum())(model)
            optimizer.update(model, grads)

        for _ in range(2):
            step(model, optimizer)
        return numbers(agent)

    assert_close(trained(fast), trained(as_it_is), 1e-4)
    assert rewrites


@pytest.mark.parametrize(("model", "name"), [(nn.Dense(1), "apply"), (nnx.Dropout(0.5), "eval")])
def test_a_models_other_methods_say_what_to_do(model, name):
    with pytest.raises(AttributeError, match=f"no attribute '{name}'. Keep the model, and wrap what you call"):
        getattr(fast(model), name)


def linen_networks(wrap):
    class AroundASubmodule(nn.Module):
        @nn.compact
        def __call__(self, xs):
            return wrap(nn.RNN(nn.GRUCell(4)))(xs)

    class UnderCompact(nn.Module):
        @nn.compact
        @wrap
        def __call__(self, xs):
            return nn.BatchNorm(False)(nn.RNN(nn.GRUCell(4))(xs))

    class OverCompact(nn.Module):
        @wrap
        @nn.compact
        def __call__(self, xs):
            return nn.RNN(nn.GRUCell(4))(xs)

    return AroundASubmodule(), UnderCompact(), OverCompact()


@pytest.mark.parametrize("index", range(3))
def test_inside_a_linen_module(rewrites, index):
    def outcome(wrap):
        network = linen_networks(wrap)[index]
        variables = network.init(KEY, XS)
        return variables, jax.jit(partial(network.apply, mutable=True))(variables, XS)

    assert_close(outcome(fast), outcome(as_it_is), 1e-4)
    assert rewrites


def test_inside_a_haiku_module(rewrites):
    hk = pytest.importorskip("haiku")

    def outcome(wrap):
        def unroll(xs):
            core = hk.LSTM(4)
            ys, _ = hk.dynamic_unroll(core, xs, core.initial_state(5))
            hk.set_state("last", ys[-1])
            return hk.dropout(hk.next_rng_key(), 0.5, ys)

        network = hk.transform_with_state(lambda xs: wrap(unroll)(xs))
        params, state = network.init(KEY, XS)
        return params, network.apply(params, state, KEY, XS)

    assert_close(outcome(fast), outcome(as_it_is), 1e-5)
    assert rewrites


def test_a_stateful_keras_model(rewrites):
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((5, 4), batch_size=3), keras.layers.GRU(8, stateful=True)])
    wanted = [model(XS) for _ in range(2)]
    model.layers[0].reset_state()
    assert [each.implementation for each in fast(model).explain(XS)] == ["xla"]
    assert_close([fast(model)(XS), model(XS)], wanted, 1e-5)
    assert rewrites


def test_explain_takes_shapes_and_changes_no_module():
    shapes = jax.eval_shape(lambda: (W, XS))
    assert [each.implementation for each in fast(recurrence).explain(*shapes)] == ["xla"]
    agent = Agent(0)
    for fn, args in ((agent, ()), (agent.__call__, ()), (Agent.__call__, (agent,))):
        assert [each.implementation for each in fast(fn).explain(*args, shapes[1])] == ["xla"]
    assert_close(numbers(agent), numbers(Agent(0)), 0)


@fast
def decorated(w, xs):
    return recurrence(w, xs)


class Network:
    @fast
    def decorated(self, w, xs):
        return recurrence(w, xs)

    def plain(self, w, xs):
        return recurrence(w, xs)


@pytest.mark.parametrize(
    "wrapper",
    [fast(recurrence), fast(partial(recurrence)), decorated, Network().decorated, fast(Network().plain)],
    ids=["function", "partial", "decorator", "decorated method", "bound method"],
)
def test_a_wrapper_pickles(rewrites, wrapper):
    for again in (pickle.loads(pickle.dumps(wrapper)), copy.deepcopy(wrapper)):
        assert not isinstance(again.__wrapped__, type(wrapper))
        assert_close(again(W, XS), recurrence(W, XS), 1e-5)
    assert len(rewrites) == 2


def test_wrappers_of_equal_functions_are_equal():
    network, module, tx = Network(), nn.Dense(1), optax.sgd(0.1)
    assert len({network.decorated, network.decorated, fast(network.plain), fast(network.plain)}) == 2
    assert len({fast(recurrence), fast(recurrence, strict=False), jaxgru.accelerate(recurrence, strict=True)}) == 3
    first, second = (TrainState.create(apply_fn=fast(module.apply), params={"w": W}, tx=tx) for _ in range(2))
    assert jax.tree.structure(first) == jax.tree.structure(second)
