"""Steps with reductions over the units and with block-diagonal weights, against the same steps in the plain scan."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgru
from tests import random_norms
from tests.normed_networks import FEATURES, NETWORKS, flat, with_activation
from tests.problems import assert_close
from tests.same_function import assert_same, driver_calls, is_float, of_floats, pulled_back, values_and_gradients
from tests.test_accelerate_random import to_first_order, to_second_order, under_vmap


def fast(fn, implementation="xla"):
    return jaxgru.accelerate(fn, strict=True, implementation=implementation)


@pytest.mark.parametrize("name", NETWORKS)
def test_the_named_networks(x64, name):
    network = NETWORKS[name]
    args = network.arguments(steps=4, rows=4, hidden=16)
    (call,) = driver_calls(fast(network), *args)
    assert tuple(stage.groups for stage in call.cell.stages) == network.groups
    assert_same(fast(network), network, *args)


@pytest.mark.parametrize(
    ("name", "transform", "implementation"),
    [
        ("heads", to_first_order, "custom_vjp"),
        ("heads", under_vmap, None),
        ("layer-norm GRU", to_second_order, None),
        ("range", to_second_order, "xla"),
        ("winner takes all", under_vmap, "reference"),
    ],
)
def test_transforms_and_implementations(request, x64, name, transform, implementation):
    """`None` is the scan that a GPU takes in float64."""
    if implementation is None:
        request.getfixturevalue("hopper")
    network = NETWORKS[name]
    args = network.arguments(steps=3, rows=2, hidden=8)
    assert "is rewritten" in fast(network, implementation).explain(*args)[0].reason
    assert_close(transform(fast(network, implementation), args), transform(network, args), 1e-10)


def test_every_random_cell_is_rewritten():
    drawn = [random_norms.draw(seed) for seed in range(20, 36)]
    cells = [call.cell for run, args, _ in drawn for call in driver_calls(fast(run), *args)]
    assert len(cells) == len(drawn)
    assert sum(step.is_square for *_, step in drawn) >= 5
    assert sum(cell.has_blocks for cell in cells) >= 5
    kinds = {(op.name, op.param.are_whole_rows) for cell in cells for op in cell.forward.program.reductions}
    assert len(kinds) == 6


@pytest.mark.skipif(jax.__version_info__ < (0, 10), reason="the oracle needs an option of a later XLA")
@pytest.mark.parametrize("seed", [3, 5, 10, 24])
def test_random_cells_compute_the_same(x64, seed):
    """A shift before a norm has a gradient that cancels to nothing, so all the arrays are compared as one."""
    run, args, _ = random_norms.draw(seed)
    got = values_and_gradients(fast(run, ["xla", "custom_vjp"][seed % 2]), *args)
    # Fused, the plain scan may compute a maximum's operand twice with other roundings, and then has NaN for a gradient.
    function, floats = of_floats(run, *args)
    wanted = jax.jit(partial(pulled_back, function), compiler_options={"xla_disable_hlo_passes": "fusion"})(floats)
    assert_close(*(np.concatenate([np.ravel(x) for x in jax.tree.leaves(each)]) for each in (got, wanted)), 1e-11)


@pytest.mark.parametrize("words", random_norms.NEAR_MISSES)
def test_a_near_miss_is_no_cell(words):
    run, args, _ = random_norms.draw(1, words)
    with pytest.raises(ValueError, match="its step has") as error:
        jax.eval_shape(fast(run), *args)
    assert words in str(error.value)


def test_a_large_mean_does_not_ruin_a_variance():
    """In float32, the mean of the squares less the square of the mean would be off by more than the variance."""
    network = with_activation(lambda a, *_: (a - a.mean(-1, keepdims=True)) / a.std(-1, keepdims=True))
    w, *rest = network.arguments(steps=3, rows=2, hidden=16, dtype=np.float32)
    args = w | {"b": w["b"] + 3000}, *rest
    with jax.enable_x64(True):
        wanted = values_and_gradients(network, *jax.tree.map(lambda x: x.astype(float) if is_float(x) else x, args))
    assert_close(values_and_gradients(fast(network, "custom_vjp"), *args), wanted, 2e-3)


def test_a_16_bit_network_with_float32_norms_keeps_its_16_bits():
    network = NETWORKS["world model"]
    args = network.arguments(steps=3, rows=2, hidden=32, dtype=jnp.bfloat16)
    (call,) = driver_calls(fast(network), *args)
    assert {w.dtype for w in call.weights.w_hh} == {np.dtype(jnp.bfloat16)}
    got, wanted = fast(network, "custom_vjp")(*args), network(*args)
    np.testing.assert_array_equal(got[1][0], wanted[1][0])
    assert_close(got, wanted, 2e-2)


def test_a_16_bit_network_samples_among_more_classes_than_16_bits_can_count():
    def run(w, xs):
        def step(h, x):
            chosen = jnp.argmax(h @ w + x, -1)
            return jax.nn.one_hot(chosen, 300, dtype=h.dtype), chosen

        return lax.scan(step, jnp.zeros_like(xs[0]), xs)[1]

    wanted = np.array([[257, 299], [3, 271]])
    args = jnp.full((300, 300), 0.25, jnp.bfloat16), jax.nn.one_hot(wanted, 300, dtype=jnp.bfloat16)
    np.testing.assert_array_equal(jax.jit(fast(run))(*args), wanted)


def test_noise_from_keys_gives_the_samples_of_the_plain_scan(x64):
    def run(w, first, keys):
        def step(carry, key):
            z, h = carry
            h = jnp.tanh(flat(z) @ w[0] + h @ w[1])
            sample = jax.random.categorical(key, (h @ w[2]).reshape(z.shape))
            return (jax.nn.one_hot(sample, 3), h), sample

        return lax.scan(step, first, keys)

    rng = np.random.default_rng(0)
    args = rng.normal(size=(3, 9, 9)), (rng.normal(size=(3, 3, 3)), rng.normal(size=(3, 9)))
    keys = jax.random.split(jax.random.key(0), 20)
    assert len(driver_calls(fast(run), *args, keys)) == 1
    assert_close(jax.jit(fast(run))(*args, keys), run(*args, keys), 1e-12)


def in_haiku(make):
    def apply(a, gain, _):
        hk = pytest.importorskip("haiku")
        norm = hk.without_apply_rng(hk.transform(lambda a: make(hk)(a)))
        shapes = jax.eval_shape(norm.init, jax.random.key(0), a)
        return norm.apply(jax.tree.map(lambda like: gain.reshape(like.shape), shapes), a)

    return apply


def in_equinox(make):
    return lambda a, gain, _: jax.vmap(jax.tree.map(lambda _: gain, make(len(gain))))(a)


LIBRARIES = {
    "Haiku's layer norm": in_haiku(lambda hk: hk.LayerNorm(-1, create_scale=True, create_offset=True)),
    "Haiku's RMS norm": in_haiku(lambda hk: hk.RMSNorm(-1)),
    "Haiku's group norm": in_haiku(lambda hk: hk.GroupNorm(4)),
    "Equinox's layer norm": in_equinox(eqx.nn.LayerNorm),
    "Equinox's RMS norm": in_equinox(eqx.nn.RMSNorm),
    "Equinox's group norm": in_equinox(partial(eqx.nn.GroupNorm, 4)),
}


@pytest.mark.parametrize("name", LIBRARIES)
def test_the_norms_of_other_libraries(name):
    network = with_activation(LIBRARIES[name])
    assert_same(fast(network), network, *network.arguments(steps=4, rows=4, hidden=16, dtype=np.float32), limit=1e-5)


@pytest.mark.skipif(not hasattr(jax, "set_mesh"), reason="needs meshes with explicit axes")
def test_a_world_model_on_a_batch_that_is_sharded_explicitly(x64):
    network = NETWORKS["world model"]
    w, first, *sequences = network.arguments(steps=3, rows=4, hidden=16)
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))):
        args = w, jax.device_put(first, jax.P("rows")), *jax.device_put(sequences, jax.P(None, "rows"))
        assert_close(jax.jit(fast(network))(*args), network(*args), 1e-10)


@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2")
@pytest.mark.parametrize(
    ("rows", "hidden", "implementation", "words"),
    [
        (16, 512, "pallas", "persistent"),
        (16, 4096, "pallas", "per-step"),
        (4096, 512, "lax.scan", "the per-step kernel would be no faster"),
        (8192, 8192, "lax.scan", "each step is so large"),
    ],
)
def test_by_default_a_world_model_is_rewritten_only_where_it_gains(hopper, rows, hidden, implementation, words):
    network = NETWORKS["world model"]
    weights, states = network.shapes(hidden)
    floats = partial(jax.ShapeDtypeStruct, dtype=np.float32)
    args = (
        {name: floats(shape) for name, shape in weights.items()},
        tuple(floats((rows, *shape)) for shape in states),
        floats((64, rows, FEATURES)),
        floats((64, rows, hidden)),
        jax.ShapeDtypeStruct((64, rows), bool),
    )
    (explanation,) = jaxgru.accelerate(network, strict=True).explain(*args)
    assert explanation.implementation == implementation, explanation
    assert words in explanation.reason
