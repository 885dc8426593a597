"""Before jax 0.10.2, an accelerator calls the scans directly. On a later jax, these tests pretend that it is as old."""

from functools import partial
from importlib import import_module

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgru
from jaxgru import _compat, _devices
from tests.problems import GRU, assert_close, draw, expected, in_float64, pull_back, stack

shard_map = (jax if hasattr(jax, "shard_map") else import_module("jax.experimental.shard_map")).shard_map


@pytest.fixture(autouse=True)
def _older(monkeypatch):
    monkeypatch.setattr(_compat, "OWN_PRIMITIVES", False)
    monkeypatch.setattr(_devices, "describe", lambda _: _devices.Device.typical("sm_80"))
    jax.clear_caches()
    yield
    jax.clear_caches()


def test_explain_says_which_jax_brings_the_kernels():
    params, _, xs, *_ = draw(GRU)
    choice = jaxgru.explain(params, xs)
    assert choice.implementation == "xla"
    assert f"jax 0.11.2 or later, and this is {jax.__version__}" in choice.reason
    with pytest.raises(ValueError, match=r"jax 0\.11\.2 or later"):
        jaxgru.gru(params, None, xs, implementation="pallas")


@pytest.mark.parametrize("transform", [jax.vmap, jax.pmap])
def test_the_functions(cell, transform):
    problems = [draw(cell, seed=seed) for seed in range(4)]
    text = str(jax.make_jaxpr(cell.layer)(*problems[0][:4]))
    assert "unroll=8" in text
    assert "jaxgru_forward" not in text
    got = transform(partial(pull_back, cell.layer, remat=cell is GRU))(stack(problems))
    assert_close(got, stack(list(map(expected, problems))), 1e-5)


@pytest.mark.parametrize("how", ["jit", "shard_map"])
@pytest.mark.parametrize("implementation", [None, "xla"])
def test_rows_split_over_devices(how, implementation):
    problem, mesh = draw(GRU, rows=8).without("carry"), Mesh(jax.devices("cpu"), ("data",))
    rows, steps = P("data"), P(None, "data")
    specs = P(), rows, steps, steps, rows

    def run(*args):
        return GRU.layer(*args[:4], lengths=args[4], remat=True, implementation=implementation)

    if how == "jit":
        run = jax.jit(run, in_shardings=tuple(NamedSharding(mesh, spec) for spec in specs))
    else:
        run = shard_map(run, mesh=mesh, in_specs=specs, out_specs=(rows, steps))
    got = jax.jit(partial(pull_back, lambda *args, reset, lengths: run(*args, reset, lengths)))(problem)
    assert_close(got, expected(problem), 1e-5)


def test_forward_mode():
    def run(problem, implementation):
        layer = partial(GRU.layer, reset=problem.reset, implementation=implementation)
        return jax.jvp(layer, problem[:3], problem[:3])

    assert_close(run(draw(GRU), None), in_float64(run, draw(GRU)), 1e-5)


def gradients_on_each_device(apply, variables, xs):
    gradient = jax.jit(jax.grad(lambda variables, xs: (apply(variables, xs) ** 2).sum()))
    return jax.pmap(jax.vmap(gradient, (None, 0)), in_axes=(None, 0))(variables, xs)


XS = np.random.default_rng(0).standard_normal((4, 2, 3, 6, 3), np.float32)


def test_a_flax_class_accelerated():
    rnn = nn.RNN(nn.GRUCell(5, bias_init=nn.initializers.normal(0.5)))
    variables, apply = rnn.init(jax.random.key(0), XS[0, 0]), jaxgru.accelerate(rnn.apply, strict=True)
    assert [choice.implementation for choice in apply.explain(variables, XS[0, 0])] == ["xla"]
    got, wanted = (gradients_on_each_device(f, variables, XS) for f in (apply, rnn.apply))
    assert_close(got, wanted, 1e-5)


@pytest.mark.parametrize("framework", ["linen", "nnx"])
def test_the_modules(framework):
    def gradients(**options):
        options["bias_init"] = nn.initializers.normal(0.5)
        if framework == "linen":
            layer = jaxgru.linen.LSTM(5, **options)
            variables = layer.init(jax.random.key(0), None, XS[0, 0])
            return gradients_on_each_device(lambda v, xs: layer.apply(v, None, xs)[1], variables, XS)
        graph, state = nnx.split(jaxgru.nnx.LSTM(3, 5, rngs=nnx.Rngs(0), **options))
        return gradients_on_each_device(lambda s, xs: nnx.merge(graph, s)(None, xs)[1], state, XS)

    assert_close(gradients(), gradients(implementation="reference"), 1e-5)
