"""Reductions and block-diagonal weights in the kernels, in the emulator and on a card, against the plain scan."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxgru
from jaxgru._gpu.persistent import groups
from jaxgru._gpu.persistent.in_cluster import InCluster
from jaxgru._gpu.persistent.through_global_memory import ThroughGlobalMemory
from jaxgru._gpu.steps.per_step import PerStep
from tests.normed_networks import NETWORKS, block_diagonal, by_group, flat
from tests.problems import assert_close, assert_equal, assert_repeats, tolerance
from tests.same_function import of_floats, pulled_back
from tests.test_accelerate_kernels import assert_as_accurate_as_tf32, in_float64, in_the_kernels, training
from tests.test_emulated import CLUSTER, GLOBAL, PER_STEP, kinds

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="the kernels need jax 0.11.2")

ONE_WARP = InCluster(1, 128, 8, 2, 8, 4)
TWO_BLOCKS = InCluster(2, 64, 8, 2, 12, 4)
EIGHT_BLOCKS = ThroughGlobalMemory(8, 16, 8, 8, 8, 3)


def emulated(function):
    return jax.disable_jit()(function)


@pytest.mark.parametrize(
    ("name", "hidden", "kernel", "launched"),
    [
        ("layer-norm GRU", 21, None, CLUSTER),
        ("layer-norm LSTM", 70, TWO_BLOCKS, CLUSTER),
        ("ties", 100, EIGHT_BLOCKS, GLOBAL),
        ("softmax", 131, PerStep(), PER_STEP),
        ("Flax's group norm", 48, ONE_WARP, CLUSTER),
        ("winner takes all", 96, TWO_BLOCKS, CLUSTER),
        ("heads", 256, ThroughGlobalMemory(8, 32, 8, 8, 8, 2), GLOBAL),
        ("heads", 80, None, CLUSTER),
        ("heads", 256, InCluster(4, 64, 8, 2, 12, 2), CLUSTER),
        ("world model", 256, InCluster(4, 64, 8, 3, 32, 2), CLUSTER),
        ("world model", 96, EIGHT_BLOCKS, GLOBAL),
        ("world model", 96, PerStep(), PER_STEP),
    ],
    ids=lambda x: type(x).__name__ if not isinstance(x, str | int) else x,
)
def test_in_the_emulator(emulator, force, name, hidden, kernel, launched):
    network = NETWORKS[name]
    args = network.arguments(2, 3, hidden, np.float32)
    force(kernel)
    got = in_the_kernels(emulated, network, args)
    assert kinds(emulator) == launched
    assert_close(got, in_float64(network, args), tolerance("pallas"))


def test_sections_with_a_set_of_weights_for_each_example_in_the_emulator(emulator, force):
    force(InCluster(2, 64, 8, 2, 12, 2, sections=2))
    network = NETWORKS["heads"]
    w, *rest = network.arguments(2, 3, 144, np.float32)
    args = jax.tree.map(lambda x: np.stack([x, x[::-1]]), w), *rest
    run = jax.vmap(network, (0, None, None, None, None))
    got = in_the_kernels(emulated, run, args)
    assert kinds(emulator) == CLUSTER
    assert_close(got, in_float64(run, args), tolerance("pallas"))


def test_a_block_alone_takes_each_member_through_each_reduction_in_the_emulator(emulator, force):
    force(ThroughGlobalMemory(2, 64, 8, 8, 8, 3))
    network = NETWORKS["Flax's RMS norm"]
    run = partial(emulated(jaxgru.accelerate(network, implementation="pallas")), *network.arguments(2, 3, 100, "f"))
    together, signals = run(), emulator.signals
    emulator.impatient = True
    assert_equal(run(), together)
    assert emulator.signals - signals == 3 * signals > 0


def assert_special_values_are_reduced_as_in_jax(wrap):
    """Each row has ties, infinities or NaN in two of its four groups of 24 units. The rest of it is all one number."""

    def run(w, xs):
        def step(h, x):
            scores = by_group(h @ w + x)
            position, largest = scores.argmax(-1), scores.max(-1)
            is_chosen = (position[..., None] == np.arange(24)) & (largest[..., None] > 0)
            return flat(is_chosen).astype(h.dtype), (position, largest)

        return lax.scan(step, jnp.zeros_like(xs[0]), xs)

    xs = np.full((2, 5, 96), -3, "f")
    for row, value in enumerate([1, np.inf, -np.inf, np.nan]):
        xs[:, row, [13, 22, 70, 71]] = value
    xs[:, 4] = -np.inf
    args = np.zeros((96, 96), "f"), xs
    got = wrap(jaxgru.accelerate(run, strict=True, implementation="pallas"))(*args)
    jax.tree.map(np.testing.assert_array_equal, got, run(*args))


def test_special_values_in_the_emulator(emulator):
    assert_special_values_are_reduced_as_in_jax(emulated)
    assert emulator.launched == ["forward"]


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", [None, PerStep(), ThroughGlobalMemory(8, 16, 8, 8, 32, 3)], ids=repr)
def test_special_values_on_a_card(force, kernel):
    force(kernel)
    assert_special_values_are_reduced_as_in_jax(jax.jit)


def assert_right_on_a_card(name, *sizes):
    """Rounding may move a kink or a maximum, so only float32's full precision can be held to a tight limit."""
    network = NETWORKS[name]
    args = network.arguments(*sizes, np.float32)
    wanted = in_float64(network, args)
    with jax.default_matmul_precision("highest"):
        assert_close(in_the_kernels(jax.jit, network, args), wanted, 1e-4)
    if name not in ("range", "mean of groups' maxima", "ties"):
        assert_as_accurate_as_tf32(in_the_kernels(jax.jit, network, args), wanted, network, args)


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [96, 384])
@pytest.mark.parametrize("name", NETWORKS)
def test_on_a_card(name, hidden):
    assert_right_on_a_card(name, 7, 11, hidden)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("layer-norm GRU", (9, 1100, 37)),
        ("layer-norm GRU", (5, 9, 2500)),
        ("layer-norm LSTM", (9, 64, 250)),
        ("heads", (9, 32, 768)),
        ("heads", (9, 5, 1360)),
        ("heads", (9, 16, 3072)),
        ("heads", (5, 300, 2000)),
        ("world model", (1, 5, 128)),
        ("world model", (6, 16, 1024)),
        ("world model", (4, 16, 3072)),
    ],
    ids=str,
)
def test_other_sizes_on_a_card(name, sizes):
    assert_right_on_a_card(name, *sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("hidden", [128, 256, 1024])
def test_repeats_give_the_same_bits(hidden):
    network = NETWORKS["world model"]
    function, floats = training(network, network.arguments(20, 21, hidden, np.float32))
    assert_repeats(partial(jax.jit(function), jax.device_put(floats)))


@pytest.mark.gpu
def test_working_alone_gives_the_same_bits(force, monkeypatch):
    kernel = ThroughGlobalMemory(8, 32, 8, 8, 32, 3)
    network = NETWORKS["world model"]
    args = network.arguments(4, 11, 224, np.float32)
    force(kernel)
    together, asked = jax.device_get(in_the_kernels(jax.jit, network, args)), []
    monkeypatch.setattr(groups, "patience", lambda *args: asked.append(args) or 0)
    force(kernel)
    assert_equal(in_the_kernels(jax.jit, network, args), together)
    assert asked


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["xla", "reference"])
def test_each_block_gets_its_own_bias_from_the_scans_without_xlas_own_matmuls(implementation):
    """DreamerV3 sets this option. With it, XLA can fuse a bias into a batched matmul wrongly."""

    def run(w, bias, xs):
        def step(h, x):
            h = jnp.tanh(block_diagonal(h, w) + x + bias)
            return h, h

        return lax.scan(step, jnp.zeros_like(xs[0]), xs)[1]

    rng = np.random.default_rng(0)
    args = rng.standard_normal((4, 52, 52), "f") / 8, *(rng.standard_normal(s, "f") for s in (208, (3, 3, 208)))
    function, floats = of_floats(jaxgru.accelerate(run, strict=True, implementation=implementation), *args)
    compiled = jax.jit(partial(pulled_back, function)).lower(floats).compile({"xla_gpu_enable_triton_gemm": False})
    assert_close(compiled(floats), in_float64(run, args), tolerance("pallas"))
