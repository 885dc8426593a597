"""How parameters start, and that they and rollout states survive a checkpoint under names that stay fixed."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxgru
from tests.problems import assert_equal, draw

KEY = jax.random.key(0)


def test_the_flax_scheme(cell):
    params = cell.init(KEY, 400, 32, learn_initial_state=True)
    gates = np.split(np.asarray(params.w_hh), cell.gates, axis=1)
    np.testing.assert_allclose([w.T @ w for w in gates], [np.eye(32)] * cell.gates, atol=1e-5)
    assert not np.allclose(gates[0], gates[1])
    assert float(params.w_ih.std()) == pytest.approx(400**-0.5, rel=0.02)
    assert not any(x.any() for x in params[2:])


@pytest.mark.parametrize(("scheme", "fans"), [("torch", [64] * 4), ("rltools", [400, 64] * 2)])
def test_the_uniform_schemes(cell, scheme, fans):
    params = cell.init(KEY, 400, 64, scheme=scheme)
    for x, fan in zip(params[:4], fans, strict=True):
        assert -1.0001 <= x.min() * fan**0.5 < -0.9
        assert 0.9 < x.max() * fan**0.5 <= 1.0001
    assert not np.allclose(params.b_ih, params.b_hh)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float64])
def test_dtypes_and_absent_fields(cell, dtype, x64):
    (w_hh,) = jax.tree.leaves(cell.init(KEY, None, 4, use_bias=False, dtype=dtype))
    assert (w_hh.shape, w_hh.dtype) == ((4, 4 * cell.gates), dtype)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"scheme": "keras"}, "scheme must be one of"),
        ({"hidden_features": 0}, "hidden_features must be at least 1"),
        ({"in_features": 2.0}, "in_features must be an integer"),
        ({"dtype": jnp.int32}, "dtype must be float16"),
    ],
)
def test_errors(wrong, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxgru.init_gru(KEY, **{"in_features": 3, "hidden_features": 5} | wrong)


def names_and_shapes(tree):
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): x.shape for path, x in jax.tree.leaves_with_path(tree)
    }


# Saved checkpoints depend on these. A change to one needs a migration.
SAVED = {
    "GRU": {"w_ih": (3, 15), "w_hh": (5, 15), "b_ih": (15,), "b_hh": (15,), "h0": (5,)},
    "LSTM": {"w_ih": (3, 20), "w_hh": (5, 20), "b_ih": (20,), "b_hh": (20,), "c0": (5,), "h0": (5,)},
}
SAVED_STATE = {"GRU": {"carry": (4, 5), "steps": (4,)}, "LSTM": {"carry/0": (4, 5), "carry/1": (4, 5), "steps": (4,)}}


def test_orbax(cell, tmp_path):
    params, carry, _, _, steps, _ = jax.device_put(draw(cell))
    template = cell.init(KEY, 3, 5, learn_initial_state=True)
    for name, tree, like, saved in [
        ("params", params, template, SAVED),
        ("state", jaxgru.RolloutState(carry, steps), jaxgru.init_rollout(template, 4), SAVED_STATE),
    ]:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / name, tree)
            checkpointer.wait_until_finished()
            assert_equal(checkpointer.restore(tmp_path / name, like), tree)
            assert names_and_shapes(checkpointer.restore(tmp_path / name)) == saved[cell.name]


def test_the_names_in_modules(cell):
    options = {"num_layers": 2, "bidirectional": True, "learn_initial_state": True}
    first = SAVED[cell.name]
    second = first | {"w_ih": (10, 5 * cell.gates)}
    layers = {"layer_0": first, "layer_0_reverse": first, "layer_1": second, "layer_1_reverse": second}
    wanted = {f"{layer}/{field}": shape for layer, fields in layers.items() for field, shape in fields.items()}
    module = getattr(jaxgru.nnx, cell.name)(3, 5, **options, rngs=nnx.Rngs(0))
    variables = jax.eval_shape(getattr(jaxgru.linen, cell.name)(5, **options).init, KEY, None, draw(cell).xs)
    assert names_and_shapes(nnx.to_pure_dict(nnx.state(module))) == wanted
    assert names_and_shapes(variables["params"]) == wanted
