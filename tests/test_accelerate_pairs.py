"""Two independent cells in one scan share their launches, and still give what the plain scan gives."""

from functools import partial
from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgru
from jaxgru._accelerate import one_launch
from tests.problems import assert_close, stack
from tests.same_function import assert_same, randomised

T, B, H = 7, 8, 5


def gated(w, h, x):
    z = jax.nn.sigmoid(h @ w[0] + x @ w[1])
    return z * h + (1 - z) * jnp.tanh(h @ w[2] + x @ w[3])


def steep(w, h, x):
    """Its slope is infinite where `h` and `x` are zero."""
    return jnp.sqrt(jnp.abs(h @ w[0] + x @ w[1]))


def two_networks(cell, weights, carry, xs, done, reverse=False):
    """Each network has its own weights, carry and inputs."""

    def step(carry, now):
        xs, done = now
        new = tuple(cell(w, jnp.where(done[:, None], 0, h), x) for w, h, x in zip(weights, carry, xs, strict=True))
        return new, (new[0][:, :2], new[1].sum(-1))

    return lax.scan(step, carry, (xs, done), reverse=reverse)


def arguments(steps=T, rows=B, width=H, seed=0):
    def two(*shape):
        return np.zeros(shape, np.float32), np.zeros(shape, np.float32)

    done = np.random.default_rng(seed).random((steps, rows)) < 0.2
    weights = randomised(two(4, width, width), seed, scale=width**-0.5)
    return weights, *randomised((two(rows, width), two(steps, rows, width)), seed + 1), done


def sets_of(launches):
    return {sets for _, sets, _ in launches}


def both_ways(function, *args):
    """`function(network, *args)`, for the accelerated network and for the plain one."""
    network = partial(two_networks, gated)
    return (jax.jit(partial(function, each))(*args) for each in (jaxgru.accelerate(network, strict=True), network))


@pytest.mark.parametrize("reverse", [False, True])
def test_values_and_gradients(launches, reverse):
    network = partial(two_networks, gated, reverse=reverse)
    assert_same(jaxgru.accelerate(network, strict=True), network, *arguments(), limit=1e-5)
    assert launches == [("forward_saving", 2, B), ("backward", 2, B)]


class Tower(nn.Module):
    cell: type
    outputs: int

    @nn.compact
    def __call__(self, carry, x):
        x = nn.Dense(H)(x)
        below, x = self.cell(H)(carry[0], x)
        above, x = self.cell(H)(carry[1], nn.LayerNorm()(x))
        return (below, above), nn.Dense(self.outputs)(x)


def towers(cell, steps=T, rows=B):
    """An actor and a critic of two layers each, with inputs and heads of different widths, and their arguments."""
    modules = Tower(cell, 4), Tower(cell, 1)
    carry = [(cell(H).initialize_carry(jax.random.key(0), (rows, H)),) * 2] * 2
    xs = [np.zeros((steps, rows, features), np.float32) for features in (3, 6)]
    each = zip(modules, carry, xs, strict=True)
    variables = [jax.eval_shape(module.init, jax.random.key(0), first, x[0]) for module, first, x in each]

    def network(variables, carry, xs):
        def step(carry, xs):
            new, outputs = zip(*map(nn.Module.apply, modules, variables, carry, xs), strict=True)
            return list(new), outputs

        return lax.scan(step, carry, xs)

    return network, randomised((variables, carry, xs))


@pytest.mark.parametrize("cell", [nn.GRUCell, nn.OptimizedLSTMCell])
def test_the_layers_of_two_towers_pair_up(launches, cell):
    network, args = towers(cell)
    fast = jaxgru.accelerate(network, strict=True)
    assert_same(fast, network, *args, limit=1e-4)
    assert sets_of(launches) == {2}
    assert ["shares its launches" in each.reason for each in fast.explain(*args)] == [True] * 4


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.checkpoint, jax.vmap], ids=lambda f: f.__name__)
def test_a_network_that_the_loss_does_not_use_gets_no_nan(launches, transform):
    weights, carry, xs, done = arguments()
    args = weights, (carry[0], 0 * carry[1]), (xs[0], 0 * xs[1]), done
    if transform is jax.vmap:
        args = stack([args] * 2)

    def gradients(network):
        loss = transform(lambda *args: network(*args)[1][0].sum())
        return jax.jit(jax.grad(lambda *args: loss(*args).sum(), (0, 1, 2)))(*args)

    network = partial(two_networks, steep)
    got = gradients(jaxgru.accelerate(network, strict=True))
    assert_close(got, gradients(network), 1e-3)
    assert not any(np.any(of_both[1]) for of_both in got)
    assert sets_of(launches) == {4 if transform is jax.vmap else 2}


def test_a_network_without_tangents_gets_no_nan(launches):
    weights, carry, xs, done = arguments()
    carry, xs = (carry[0], 0 * carry[1]), (xs[0], 0 * xs[1])

    def tangents(network):
        return jax.jvp(lambda w: network((w, weights[1]), carry, xs, done), weights[:1], weights[1:])[1]

    network = partial(two_networks, steep)
    assert_close(jax.jit(lambda: tangents(jaxgru.accelerate(network, strict=True)))(), tangents(network), 1e-3)
    assert sets_of(launches) == {1}


def test_higher_derivatives_under_vmap(launches):
    def curvatures(network, *args):
        def along_the_weights(weights, *rest):
            def loss(weights):
                return sum(jnp.sin(x).sum() for x in jax.tree.leaves(network(weights, *rest)))

            def slope(weights):
                return jax.jvp(loss, (weights,), (weights,))[1]

            return jax.jvp(jax.grad(loss), (weights,), (weights,)), jax.grad(slope)(weights)

        return jax.vmap(along_the_weights)(*args)

    with mock.patch.object(one_launch, "on_both", wraps=one_launch.on_both) as on_both:
        assert_close(*both_ways(curvatures, *stack([arguments(seed=seed) for seed in (0, 2)])), 1e-4)
    assert on_both.called  # Higher derivatives run through scans, so there are no launches to count.


@pytest.mark.parametrize("mode", ["no jit", "checkify", "outer scan"])
def test_inside_a_program(launches, mode):
    def train(network, weights, *rest):
        return jax.grad(lambda weights: sum(jnp.sin(y).sum() for y in network(weights, *rest)[1]))(weights)

    def program(network, weights, *rest):
        if mode == "checkify":
            error, results = jax.jit(checkify.checkify(partial(train, network), checkify.float_checks))(weights, *rest)
            error.throw()
            return results
        if mode == "outer scan":  # The gradient passes through the carries, from one chunk to the one before.
            first, *sequences = rest

            def chunks(weights, *_):
                return lax.scan(lambda carry, now: network(weights, carry, *now), first, stack([sequences] * 2))

            return train(chunks, weights)
        return train(network, weights, *rest)

    network = partial(two_networks, gated)
    assert_close(program(jaxgru.accelerate(network, strict=True), *arguments()), program(network, *arguments()), 1e-5)
    assert sets_of(launches) == {2}


@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_a_sharded_batch(launches, kind):
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    rows, steps = P("data"), P(None, "data")
    specs = P(), rows, steps, steps

    def gradients(network, *args):
        if kind == "shard_map":
            network = jax.shard_map(network, in_specs=specs, out_specs=(rows, steps))
        return jax.grad(lambda *args: sum(jnp.sin(y).sum() for y in network(*args)[1]), (0, 1, 2))(*args)

    args = jax.tree.map(lambda spec, part: jax.device_put(part, NamedSharding(mesh, spec)), specs, arguments())
    with jax.set_mesh(mesh):
        assert_close(*both_ways(gradients, *args), 1e-5)
    assert {launch[1:] for launch in launches} == {(2, 2)}


def test_cells_with_different_arrays_run_in_turn(launches):
    def with_one_bias(weights, carry, xs, done):
        def step(carry, xs):
            first, second = (h @ w[0] + x @ w[1] for w, h, x in zip(weights, carry, xs, strict=True))
            return (jnp.tanh(first), jnp.tanh(second + weights[1][2, 0])), None

        return lax.scan(step, carry, xs)

    assert_same(jaxgru.accelerate(with_one_bias, strict=True), with_one_bias, *arguments(), limit=1e-5)
    assert sets_of(launches) == {1}


@pytest.mark.parametrize(
    ("steps", "rows", "sets"),
    [
        (128, 32, 2),
        (4, 4000, 1),  # One network fills the card.
        (4000, 32, 1),  # The stacked copies would take too much memory.
    ],
)
def test_cells_pair_up_while_there_is_room(launches, steps, rows, sets):
    jax.jit(jaxgru.accelerate(partial(two_networks, gated), strict=True)).lower(*arguments(steps, rows, 128))
    assert sets_of(launches) == {sets}


@pytest.mark.gpu
@pytest.mark.parametrize("cell", [nn.GRUCell, nn.OptimizedLSTMCell])
def test_on_a_card(cell):
    network, args = towers(cell, steps=21, rows=37)
    fast = jaxgru.accelerate(network, strict=True)
    with jax.default_matmul_precision("highest"):
        assert all("shares its launches" in each.reason for each in fast.explain(*args))
        assert_same(fast, network, *args, limit=1e-4)
