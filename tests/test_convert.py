"""Weights in and out of Flax, Keras, ONNX and rl-tools, each run by the library itself where it can be."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

from jaxgru import convert
from tests import oracle
from tests.problems import GRU, LSTM, assert_close, assert_equal, draw
from tests.test_modules import random_like


@pytest.fixture(params=[3, 5], ids=["I<H", "I=H"])
def features(request):
    return request.param


def plain(cell, features=3, seed=0):
    params, _, xs, *_ = draw(cell, features=features, seed=seed).without("c0", "h0")
    return params, xs


def check(ys, params, xs, **options):
    assert_close(np.asarray(ys), oracle.run(params, None, xs, **options)[1], 1e-5)


@pytest.mark.parametrize("name", ["GRUCell", "LSTMCell", "OptimizedLSTMCell"])
def test_linen(name, features):
    rnn = nn.RNN(getattr(nn, name)(5), time_major=True)
    params, xs = plain(GRU if name == "GRUCell" else LSTM, features)
    theirs = random_like(jax.eval_shape(rnn.init, jax.random.key(0), xs))
    check(rnn.apply(theirs, xs), convert.from_flax(theirs["params"]["cell"]), xs)
    exported = {"params": {"cell": convert.to_flax(params)}}
    assert jax.tree.structure(exported) == jax.tree.structure(theirs)
    check(rnn.apply(exported, xs), params, xs)


@pytest.mark.parametrize("name", ["GRUCell", "LSTMCell", "OptimizedLSTMCell"])
def test_nnx(name, features):
    theirs = getattr(nnx, name)(features, 5, rngs=nnx.Rngs(0))
    params, xs = plain(GRU if name == "GRUCell" else LSTM, features)
    nnx.update(theirs, random_like(nnx.state(theirs, nnx.Param)))
    check(nnx.RNN(theirs, time_major=True)(xs), convert.from_flax(nnx.state(theirs, nnx.Param)), xs)
    if name == "GRUCell":
        with pytest.raises(ValueError, match="no b_hn"):
            convert.to_flax(params, api="nnx")
        params.b_hh[10:] = 0
    if name != "LSTMCell":
        nnx.update(theirs, jax.device_put(convert.to_flax(params, api="nnx")))
        check(nnx.RNN(theirs, time_major=True)(xs), params, xs)


@pytest.mark.parametrize("use_bias", [True, False])
def test_keras(cell, features, use_bias):
    keras = pytest.importorskip("keras")
    params, xs = plain(cell, features)
    params = params if use_bias else params._replace(b_ih=None, b_hh=None)
    theirs = getattr(keras.layers, cell.name)(5, return_sequences=True, use_bias=use_bias)
    theirs.build((4, 6, features))
    theirs.set_weights(jax.device_get(random_like(theirs.get_weights())))
    check(theirs(xs.swapaxes(0, 1)).swapaxes(0, 1), convert.from_keras(theirs.get_weights()), xs)
    theirs.set_weights(convert.to_keras(params))
    check(theirs(xs.swapaxes(0, 1)).swapaxes(0, 1), params, xs)


def test_the_other_keras_gru():
    theirs = pytest.importorskip("keras").layers.GRU(5, reset_after=False)
    theirs.build((4, 6, 3))
    with pytest.raises(ValueError, match="reset_after=False"):
        convert.from_keras(theirs.get_weights())


def test_onnx(cell, features):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    attributes = {"hidden_size": 5, "direction": "bidirectional"} | ({"linear_before_reset": 1} if cell is GRU else {})
    (ahead, xs), (back, _) = plain(cell, features), plain(cell, features, seed=1)

    def run(weights):
        *inputs, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "XWRBY")
        graph = onnx.helper.make_graph(
            [onnx.helper.make_node(cell.name, "XWRB", "Y", **attributes)], "rnn", inputs, [y]
        )
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 14)], ir_version=8)
        return runtime.InferenceSession(model.SerializeToString()).run(None, {"X": xs} | weights)[0]

    ours = convert.to_onnx(ahead, back)
    theirs = jax.device_get(random_like(ours))
    for reverse, params in ((False, ahead), (True, back)):
        check(run(ours)[:, int(reverse)], params, xs, reverse=reverse)
        imported = convert.from_onnx(**theirs, reverse=reverse, **attributes)
        check(run(theirs)[:, int(reverse)], imported, xs, reverse=reverse)


def test_rltools(features, tmp_path):
    h5py, params = pytest.importorskip("h5py"), draw(GRU, features=features).params
    names = "weights_input", "weights_hidden", "biases_input", "biases_hidden", "initial_hidden_state"
    layer = {name: x.T for name, x in zip(names, params, strict=True)}
    assert_equal(convert.to_rltools(params), layer)
    assert_equal(convert.from_rltools(layer), params)
    with h5py.File(tmp_path / "checkpoint.h5", "w") as file:
        for name, x in layer.items():
            file[f"actor/{name}/parameters"], file[f"actor/{name}/gradient"] = x, 0 * x
        assert_equal(convert.from_rltools(file["actor"]), params)


@pytest.mark.parametrize("export", [convert.to_torch, convert.to_flax, convert.to_keras, convert.to_onnx])
def test_a_learned_state_is_not_dropped(cell, export):
    with pytest.raises(ValueError, match="no place for the learned initial state"):
        export(draw(cell).params)


def test_a_lone_bias_is_not_dropped(cell):
    params, xs = plain(cell)
    params = params._replace(b_ih=None)
    for back in (convert.from_torch(convert.to_torch(params)), convert.from_keras(convert.to_keras(params))):
        check(oracle.run(back, None, xs)[1], params, xs)


G, L = plain(GRU)[0], plain(LSTM)[0]


def without(mapping, key):
    return {name: value for name, value in mapping.items() if name != key}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: convert.from_torch(without(convert.to_torch(G), "bias_hh_l0")), r"missing \['bias_hh_l0'\]"),
        (lambda: convert.from_torch(convert.to_torch(G), layer=1), "missing weight_ih_l1"),
        (
            lambda: convert.from_torch(convert.to_torch(G) | {"weight_ih_l0": G.w_ih}),
            r"weight_ih_l0 must have shape \(15,",
        ),
        (lambda: convert.from_flax(without(convert.to_flax(G), "hz")), r"missing \['hz'\]"),
        (lambda: convert.from_flax(convert.to_flax(G) | {"norm": {}}), r"\['norm'\], which would be dropped"),
        (lambda: convert.from_keras(convert.to_keras(G) * 2), "each half of a Bidirectional"),
        (lambda: convert.from_onnx(**convert.to_onnx(G)), "linear_before_reset=0"),
        (lambda: convert.from_onnx(**convert.to_onnx(G), linear_before_reset=0), "linear_before_reset=0"),
        (lambda: convert.from_onnx(**convert.to_onnx(L), P=np.ones((1, 15))), "no peepholes"),
        (lambda: convert.from_onnx(**convert.to_onnx(L), clip=3.0), "clip must be None"),
        (lambda: convert.from_onnx(**convert.to_onnx(L, L)), "R has 2 directions"),
        (lambda: convert.from_rltools(without(convert.to_rltools(G), "initial_hidden_state")), "missing"),
        (lambda: convert.to_rltools(L), "must be GRUParams, but got LSTMParams"),
        (lambda: convert.to_keras(G._replace(w_ih=None)), "w_ih is None"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
