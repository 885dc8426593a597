"""Steps at the edge of what can be split. Each must compute what the plain scan does, whether it is split or not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgru
from tests.random_networks import DELAY, LOOP, SCAN, elman, gated, rearrangement, words_of_a_key
from tests.same_function import randomised
from tests.test_accelerate_networks import assert_same_results, parts_of, values_and_gradients

pytestmark = pytest.mark.usefixtures("x64")

N = 4  # The steps, the rows and the units.
W, H, XS = randomised((np.zeros((3, 1, N, N)), np.zeros((N, N)), np.zeros((N, N, N))))
NUMBERS = np.arange(N * N, dtype=np.int32).reshape(N, N)
POSITIONS = np.array([-1, 7, 1, -9], np.int32)


def beside_a_layer(update, **options):
    """`update(state, h, w, position)` gives a passenger's new state."""

    def network(w, h, state, xs):
        def step(carry, now):
            h = elman(w[0], carry[0], now[0])
            return (h, update(carry[1], h, w, now[1])), carry

        results = lax.scan(step, (h, state), (xs, POSITIONS[: len(xs)]), **options)
        return jax.tree.map(words_of_a_key, results)

    return network


def assert_same(fn, *args, parts, limit=1e-10):
    fast = jaxgru.accelerate(fn, implementation="xla")
    assert_same_results(values_and_gradients(fast, args), values_and_gradients(fn, args), limit)
    assert parts_of(fast, *args) == sorted(parts)


def keys(*shape):
    return jax.random.split(jax.random.key(0), shape)


def folded(keys, data):
    return jax.vmap(jax.vmap(jax.random.fold_in))(keys, data)


def with_a_key_of_its_own(count, *_):
    return jax.random.randint(jax.random.fold_in(jax.random.key(0), count), (), 0, 99, count.dtype)


def drawn_from_a_key(state, *_):
    key, now = jax.random.split(state[0])
    return key, jax.random.normal(now, H.shape)


def written_at(buffer, h, w, position):
    return lax.dynamic_update_slice_in_dim(buffer, h[None], position, 0)


PASSENGERS = {
    "states that swap": (lambda pair, *_: pair[::-1], (H, -H), [LOOP]),
    "counters that swap": (lambda pair, *_: (pair[1], pair[0] + pair[1]), (np.int32(1), np.int32(2**30)), [LOOP]),
    "keys that swap": (lambda pair, *_: pair[::-1], tuple(keys(2)), [SCAN]),
    "a floor division": (lambda n, h, w, position: (n * position - 5) // 3, NUMBERS - 8, [LOOP]),
    "crossed bounds": (lambda n, h, w, position: lax.clamp(position, n + 1, np.int32(2)), NUMBERS, [LOOP]),
    "a weak counter": (lambda n, *_: n + 1, 0, [SCAN]),
    "a weak sum": (lambda total, *_: total + 0.5, 0.0, [LOOP]),
    "a buffer without slots": (lambda buffer, h, *_: jnp.concatenate([buffer, h[None]])[1:], XS[:0], []),
    "a constant": (lambda *_: np.int32(3), np.int32(1), [DELAY]),
    "transposed keys": (lambda key, *_: folded(key.T, NUMBERS).T, keys(N, N), [SCAN]),
    "one key for all rows": (
        lambda key, *_: jax.vmap(jax.random.fold_in, (None, 0))(key[0], NUMBERS[0]),
        keys(N),
        [SCAN],
    ),
    "a key for each unit": (lambda key, *_: folded(key, NUMBERS), keys(N, N), [LOOP]),
    "numbers from an rbg key": (drawn_from_a_key, (jax.random.key(0, impl="rbg"), H), [SCAN, SCAN]),
    "a counter that seeds a key": (with_a_key_of_its_own, np.int32(1), [SCAN]),
    "a function of one slot": (lambda n, *_: n.at[1].apply(jnp.negative), NUMBERS, [SCAN]),
    "a write that is dropped": (lambda buffer, h, w, position: buffer.at[position].set(h), XS, [LOOP]),
    "a write that is clipped": (lambda buffer, h, w, position: buffer.at[position].set(h, mode="clip"), XS, [SCAN]),
    "a write that is clamped": (written_at, XS, [LOOP]),
    "a buffer of keys": (
        lambda buffer, *_: jnp.stack([buffer[1], jax.random.split(buffer[1])[0]]),
        keys(2),
        [DELAY, LOOP],
    ),
    "a bfloat16 average": (
        lambda mean, h, *_: lax.stop_gradient(jnp.maximum(mean, h.astype(mean.dtype))),
        H.astype(jnp.bfloat16),
        [LOOP],
    ),
}


@pytest.mark.parametrize("name", PASSENGERS)
def test_passengers(name):
    update, first, parts = PASSENGERS[name]
    assert_same(beside_a_layer(update), W, H, first, XS, parts=[LOOP, *parts])


@pytest.mark.parametrize(("steps", "reverse"), [(1, False), (1, True), (2, True)])
def test_fewer_steps_than_slots(steps, reverse):
    network = beside_a_layer(lambda buffer, h, *_: jnp.concatenate([buffer[1:], h[None]]), reverse=reverse)
    assert_same(network, W, H, XS, XS[:steps], parts=[LOOP, *[DELAY] * N])


@pytest.mark.parametrize("seed", range(6))
def test_a_buffer_that_is_rearranged_at_random(seed):
    network = beside_a_layer(lambda buffer, h, *_: rearrangement(seed)(buffer, h))
    fast = jaxgru.accelerate(network, implementation="xla")
    args = W, H, XS, XS
    assert len(parts_of(fast, *args)) > 1
    assert_same_results(jax.jit(fast)(*args), jax.jit(network)(*args), 1e-10)


def test_no_steps():
    network = beside_a_layer(lambda last, h, *_: h)
    assert_same(network, W, H, H, XS[:0], parts=[])


def test_an_empty_state_hides_no_obstacle():
    def network(w, h, empty, xs):
        return lax.scan(lambda carry, x: ((jnp.sort(elman(w[0], carry[0], x)), 2 * carry[1]), None), (h, empty), xs)

    with pytest.raises(ValueError, match="a sort"):
        jaxgru.accelerate(network, strict=True)(W, H, H[:, :0], XS)


def test_no_inputs():
    def network(w, h):
        def step(carry, _):
            below = elman(w[0], carry[0], carry[2].astype(h.dtype))
            return (below, elman(w[1], carry[1], below), carry[2] + 1), None

        return lax.scan(step, (h, h, np.int32(0)), length=5)[0]

    assert_same(network, W, H, parts=[LOOP] * 3)


def test_a_layer_that_adds_a_joined_array_is_not_cut():
    def network(w, h, xs):
        def step(carry, x):
            below = elman(w[0], carry[0], x)
            return (below, elman(w[1], carry[1], jnp.roll(below, 1, 1))), None

        return lax.scan(step, (h, h), xs)[0]

    assert_same(network, W, H, XS, parts=[LOOP] * 2)


@jax.custom_vjp
def with_a_clipped_gradient(x):
    return x


with_a_clipped_gradient.defvjp(lambda x: (x, None), lambda _, gradient: (jnp.clip(gradient, -0.01, 0.01),))


@pytest.mark.parametrize("clipped", ["weights", "inputs", "state"])
def test_a_gradient_that_is_clipped_once_for_two_layers(clipped):
    def network(w, h, xs):
        def step(carry, x):
            lowest = elman(w[0], carry[0], x)
            shared = with_a_clipped_gradient({"weights": w[1, 0], "inputs": x, "state": lowest}[clipped])
            return (lowest, elman(w[1], carry[1], shared), elman(w[2], carry[2], shared)), None

        return lax.scan(step, (h, h, h), xs)[0]

    if clipped == "weights":
        with pytest.warns(UserWarning, match="a `custom_vjp` of the weights alone"):
            assert_same(network, W, H, XS, parts=[])
    else:
        assert_same(network, W, H, XS, parts=[LOOP] * 3)


@pytest.mark.parametrize(("layers", "implementation"), [(1, "xla"), (2, "xla"), (2, "custom_vjp")])
@pytest.mark.parametrize(("examples", "is_traced_before"), [(1, False), (2, False), (2, True)])
def test_the_gradient_of_a_vmap_of_a_custom_vjp(layers, implementation, examples, is_traced_before):
    def network(xs):
        def step(states, x):
            new = []
            for w, h in zip(W, states, strict=False):
                x = elman(w, h, with_a_clipped_gradient(x))
                new.append(x)
            return new, x

        return lax.scan(step, [H] * layers, xs)

    fast = jaxgru.accelerate(network, strict=True, implementation=implementation)
    args = [np.stack([XS, -XS])[:examples]]
    assert parts_of(fast, XS) == [LOOP] * layers
    if is_traced_before:
        fast = jax.jit(fast)
        fast(XS)
    assert_same_results(
        values_and_gradients(jax.vmap(fast), args), values_and_gradients(jax.vmap(network), args), 1e-10
    )


def two_layers(between, dtype=np.float64):
    def network(w, h, xs):
        w, h, xs = (x.astype(dtype) for x in (w, h, xs))

        def step(carry, x):
            below = elman(w[0], carry[0], x)
            return (below, elman(w[1], carry[1], between(below))), below

        return lax.scan(step, (h, h), xs)

    return network


@pytest.mark.skipif(jax.__version_info__ < (0, 9), reason="the plain scan's gradients are NaN too")
def test_an_unused_layer_that_is_nan_leaves_the_gradients_finite():
    def below(*args):
        return two_layers(lambda h: jnp.sqrt(h - 2))(*args)[1]

    assert_same(below, W, H, XS, parts=[LOOP] * 2)


def test_a_checkpoint_around_the_scan():
    assert_same(jax.checkpoint(two_layers(jnp.sin)), W, H, XS, parts=[LOOP] * 2)


def test_layers_in_bfloat16():
    assert_same(two_layers(jnp.sin, jnp.bfloat16), W, H, XS, parts=[LOOP] * 2, limit=2e-2)


def test_a_side_effect_between_the_layers_happens_once_for_each_step():
    seen = []
    network = two_layers(lambda h: jax.debug.callback(seen.append, h[0, 0], ordered=True) or h)
    with pytest.warns(UserWarning, match="side effect"):
        _, ys = jaxgru.accelerate(network, implementation="xla")(W, H, XS)
    jax.effects_barrier()
    np.testing.assert_array_equal(seen, ys[:, 0, 0])


@pytest.mark.skipif(not hasattr(jax, "new_ref"), reason="this jax has no public `Ref`")
def test_a_ref_between_the_layers():
    def network(*args):
        total = jax.new_ref(jnp.zeros_like(H))

        def added_up(h):
            total[...] += h
            return total[...]

        return two_layers(added_up)(*args), total[...]

    with pytest.warns(UserWarning, match="side effect"):
        got = jax.jit(jaxgru.accelerate(network, implementation="xla"))(W, H, XS)
    assert_same_results(got, jax.jit(network)(W, H, XS), 0)


def test_weak_types_stay_weak():
    def network(w, h, xs):
        def step(carry, x):
            h, total, last, count = carry
            return (elman(w[0], h, x), total + 0.5, total * 2, count + 1), (total, last, count)

        return lax.scan(step, (h, 0.0, 1.0, 0), xs)

    fast = jaxgru.accelerate(network, implementation="xla")
    assert len(parts_of(fast, W, H, XS)) == 4
    assert jax.make_jaxpr(fast)(W, H, XS).out_avals == jax.make_jaxpr(network)(W, H, XS).out_avals


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_over_layers_that_feed_a_buffer(reverse):
    def network(w, layers, xs):
        def step(carry, x):
            def layer(x, own):
                h = gated(*own, x)
                return h + x, h

            y, layers = lax.scan(layer, x + carry[1], (w, carry[0]), reverse=reverse)
            return (layers, x), y

        return lax.scan(step, (layers, layers[0]), xs)

    assert_same(network, np.tile(W, (1, 3, 1, 1)), XS[:3], XS, parts=[DELAY, *[LOOP] * 3])


def with_passengers(w, h, xs):
    def step(carry, x):
        layers, buffer, count, lengths, key, total = carry
        layers = jnp.where(x[:, :1] > 0.5, 0, layers)
        key, now = jax.random.split(key)
        below = elman(w[0], layers[0], x + jax.random.uniform(now, (), x.dtype) + lengths[:, None].astype(x.dtype))
        above = elman(w[1], layers[1], below + buffer[0])
        buffer = lax.dynamic_update_slice_in_dim(buffer, x[None], count % 2, 0)
        lengths = jnp.where(x[:, 0] > 0, 0, lengths + 1)
        return (layers.at[0].set(below).at[1].set(above), buffer, count + 1, lengths, key, total + x.sum()), above

    layers = jnp.stack([h, -h])
    first = layers, layers, np.int32(0), h[:, 0].astype(np.int32), jax.random.key(0), h.sum()
    return lax.scan(step, first, xs)[1]


def two_devices(axis_type):
    if jax.device_count() < 2 or jax.__version_info__ < (0, 8):
        pytest.skip("this needs two devices and a jax with typed meshes")
    return jax.make_mesh((2,), ("rows",), (getattr(jax.sharding.AxisType, axis_type),))


@pytest.mark.parametrize("check_vma", [True, False])
def test_inside_shard_map(check_vma):
    mesh = two_devices("Auto")
    specs = P(), P("rows"), P(None, "rows")
    network = jax.shard_map(with_passengers, mesh=mesh, in_specs=specs, out_specs=specs[2], check_vma=check_vma)
    assert_same(network, W, H, XS, parts=[LOOP] * 7)


def joined_along_the_rows(w, h, xs):
    def step(carry, x):
        h = elman(w[0], carry[0], x)
        return (h, jnp.concatenate([h[:2], -h[2:]]), carry[2] + 1), carry[1]

    return lax.scan(step, (h, h, np.int32(0)), xs)[1]


@pytest.mark.parametrize(
    ("network", "parts"), [(with_passengers, [LOOP] * 7), (joined_along_the_rows, [LOOP, LOOP, DELAY])]
)
def test_on_a_mesh_with_explicit_axes(network, parts):
    mesh = two_devices("Explicit")
    specs = P(), P("rows"), P(None, "rows")
    args = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip((W, H, XS), specs, strict=True)]

    def value_and_gradients(fn):
        return jax.jit(jax.value_and_grad(lambda *args: jnp.sin(fn(*args)).sum(), (0, 1, 2)))(*args)

    with jax.set_mesh(mesh):
        fast = jaxgru.accelerate(network, implementation="xla")
        assert_same_results(value_and_gradients(fast), value_and_gradients(network), 1e-10)
        assert parts_of(fast, *args) == sorted(parts)
