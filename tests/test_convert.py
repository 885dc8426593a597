"""Weights in and out of Flax, Keras, ONNX and rl-tools, each run by the library itself where it can be."""

import itertools
import pickle

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx, serialization

import jaxgru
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
    exported = convert.to_flax(params, api="nnx", cell=name if name == "LSTMCell" else None)
    assert set(exported) == set(nnx.state(theirs, nnx.Param))
    nnx.update(theirs, jax.device_put(exported))
    check(nnx.RNN(theirs, time_major=True)(xs), params, xs)
    check(nnx.RNN(theirs, time_major=True)(xs), convert.from_flax(nnx.state(nnx.RNN(theirs))), xs)


def test_annotated_variables_of_an_rnn(cell):
    init, xs = nn.with_partitioning(nn.initializers.normal(0.5), (None, "model")), plain(cell)[1]
    rnn = nn.RNN(getattr(nn, f"{cell.name}Cell")(5, kernel_init=init), time_major=True)
    variables = random_like(jax.eval_shape(rnn.init, jax.random.key(0), xs))
    assert nn.get_partition_spec(variables)["params"]["cell"]["ir" if cell is GRU else "ii"]["kernel"][1] == "model"
    for tree in (variables, variables["params"], serialization.msgpack_restore(serialization.to_bytes(variables))):
        check(rnn.apply(variables, xs), convert.from_flax(tree), xs)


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


def test_keras_cudnn_layers(cell, features):
    """These layers hand each gate's block to cuDNN flattened, and it reads that as an (H, inputs) matrix."""
    params, _ = plain(cell, features)
    order = [1, 0, 2] if cell is GRU else [0, 1, 2, 3]
    w_ih, w_hh, b_ih, b_hh = ([np.split(x, cell.gates, -1)[i] for i in order] for x in params[:4])
    kernels = [np.hstack([w.T.ravel().reshape(w.shape) for w in gates]) for gates in (w_ih, w_hh)]
    assert_equal(convert.from_keras([*kernels, np.concatenate(b_ih + b_hh)]), params)


def run_onnx(cell, attributes, **inputs):
    """The node's Y, `(T, directions, B, H)`, from onnxruntime."""
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    names = ["X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c"][: cell.gates + 3]
    node = onnx.helper.make_node(cell.name, [name if name in inputs else "" for name in names], "Y", **attributes)
    *given, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in [*inputs, "Y"])
    graph, opsets = onnx.helper.make_graph([node], "rnn", given, [y]), [onnx.helper.make_opsetid("", 14)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
    read_back = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}  # Its strings are bytes.
    return runtime.InferenceSession(model.SerializeToString()).run(None, inputs)[0], read_back


def node_of(cell, **attributes):
    return {"hidden_size": 5} | ({"linear_before_reset": 1} if cell is GRU else {}) | attributes


def test_onnx(cell, features):
    attributes = node_of(cell, direction="bidirectional")
    (ahead, xs), (back, _) = plain(cell, features), plain(cell, features, seed=1)
    ours = convert.to_onnx(ahead, back)
    theirs = jax.device_get(random_like(ours))
    exported, imported = (run_onnx(cell, attributes, X=xs, **weights)[0] for weights in (ours, theirs))
    for reverse, params in ((False, ahead), (True, back)):
        check(exported[:, int(reverse)], params, xs, reverse=reverse)
        got = convert.from_onnx(**theirs, reverse=reverse, **attributes)
        check(imported[:, int(reverse)], got, xs, reverse=reverse)


def test_a_reversed_onnx_node_with_an_initial_state(cell):
    params, _, xs, *_ = draw(cell)
    states = {f"initial_{f[0]}": np.tile(x, (1, 4, 1)) for f, x in params._asdict().items() if f.endswith("0")}
    weights = convert.to_onnx(plain(cell)[0])
    ys, attributes = run_onnx(cell, node_of(cell, direction="reverse"), X=xs, **weights, **states)
    attributes |= {"output_sequence": 1, "sequence_lens": None}
    check(ys[:, 0], convert.from_onnx(**weights, **states, **attributes, reverse=True), xs, reverse=True)
    batch_first = {name: x.swapaxes(0, 1) for name, x in states.items()}
    assert_equal(convert.from_onnx(**weights, **batch_first, **attributes, layout=1, reverse=True), params)
    assert convert.from_onnx(**weights, **attributes, initial_h=np.zeros((1, 4, 5), "f"), reverse=True).h0 is None
    for stated in ({}, {"reverse": False}):
        with pytest.raises(ValueError, match="pass reverse=True both to from_onnx and to the layer"):
            convert.from_onnx(**weights, **attributes, **stated)


@pytest.mark.parametrize(
    ("cell", "activations", "more"),
    [
        (GRU, "Sigmoid Tanh Sigmoid Tanh", {"linear_before_reset": 0}),
        (GRU, "Sigmoid Relu HardSigmoid Softsign", {"linear_before_reset": 0}),
        (GRU, "Sigmoid LeakyRelu Sigmoid Elu", {}),
        (GRU, "Affine Softplus Sigmoid ThresholdedRelu", {"activation_alpha": [0.1, 0.3], "activation_beta": [0.4]}),
        (
            LSTM,
            "HardSigmoid Tanh Tanh Sigmoid ScaledTanh ScaledTanh",
            {"activation_alpha": [0.3, 1.7, 1.7], "activation_beta": [0.4, 0.6, 0.6]},
        ),
    ],
)
def test_onnx_variants(cell, activations, more):
    (ahead, xs), (back, _) = plain(cell), plain(cell, seed=1)
    node = node_of(cell, direction="bidirectional", activations=activations.split(), **more)
    weights = convert.to_onnx(ahead, back)
    ys, attributes = run_onnx(cell, node, X=xs, **weights)
    for reverse in (False, True):
        functions = convert.onnx_activations(**attributes, reverse=reverse)
        params = convert.from_onnx(**weights, **attributes, **functions, reverse=reverse)
        assert_close(cell.layer(params, None, xs, reverse=reverse, **functions)[1], ys[:, int(reverse)], 1e-5)
        assert functions == convert.onnx_activations(**attributes, reverse=reverse)


def test_stated_activations_need_only_be_the_same_function():
    node = {"activations": ["HardSigmoid", "Tanh", "Tanh"]}
    assert_equal(convert.from_onnx(**convert.to_onnx(L), **node, gate_fn=convert.keras2_hard_sigmoid), L)
    gate_fn = convert.onnx_activations(**node)["gate_fn"]
    assert pickle.loads(pickle.dumps(gate_fn)) == gate_fn


@pytest.mark.parametrize("order", "CF")
def test_exported_arrays_are_contiguous_copies(cell, order):
    """Safetensors writes an array's memory as it lies."""
    params = jax.tree.map(lambda x: np.array(x, order=order), plain(cell)[0]._replace(b_hh=None))
    trees = [export(params) for export in (convert.to_torch, convert.to_flax, convert.to_keras, convert.to_onnx)]
    trees += [convert.to_flax(params, api="nnx"), convert.to_rltools(params) if cell is GRU else None]
    arrays = jax.tree.leaves(trees)
    assert all(x.flags.c_contiguous and x.flags.owndata and x.flags.writeable for x in arrays)
    assert len({*map(id, arrays + jax.tree.leaves(params))}) == len(arrays) + 3


def test_a_torch_stack_is_not_cut_in_silence():
    def weights(layer, reverse):
        return plain(GRU, seed=2 * layer + reverse)[0]

    def state_dict(layers, directions):
        entries = {}
        for layer, reverse in itertools.product(range(layers), (False, True)[:directions]):
            entries |= convert.to_torch(weights(layer, reverse), layer=layer, reverse=reverse)
        return entries

    for sizes, chosen, advice in [
        ((3, 1), {}, "with layer=,"),
        ((1, 2), {}, "with reverse=,"),
        ((2, 2), {}, "with layer= and reverse=,"),
        ((2, 2), {"layer": 0}, "with reverse=,"),
        ((2, 2), {"reverse": False}, "with layer=,"),
    ]:
        with pytest.raises(ValueError, match=f"from_torch takes one. Choose it {advice}"):
            convert.from_torch(state_dict(*sizes), **chosen)
    for sizes, chosen, wanted in [
        ((1, 1), {}, weights(0, False)),
        ((3, 1), {"layer": 0}, weights(0, False)),
        ((1, 2), {"reverse": False}, weights(0, False)),
        ((2, 2), {"layer": 1, "reverse": True}, weights(1, True)),
    ]:
        assert_equal(convert.from_torch(state_dict(*sizes), **chosen), wanted)


@pytest.mark.parametrize("keeps_dropped_copy", [False, True])
@pytest.mark.parametrize("holder", ["rnn.module.", "rnn."], ids=["awd-lstm", "fastai"])
def test_weight_drop_gives_the_raw_weights(cell, holder, keeps_dropped_copy):
    params, _ = plain(cell)
    saved = {f"rnn.module.{name}": x for name, x in convert.to_torch(params).items()}
    raw = saved[f"{holder}weight_hh_l0_raw"] = saved.pop("rnn.module.weight_hh_l0")
    if keeps_dropped_copy:
        saved["rnn.module.weight_hh_l0"] = 2 * raw * (np.arange(raw.size).reshape(raw.shape) % 2)
    assert_equal(convert.from_torch(saved, prefix="rnn.module."), params)
    with pytest.raises(ValueError, match=r"Pass prefix='rnn\.module\.'\.$"):
        convert.from_torch(saved, prefix="rnn.")


@pytest.mark.parametrize("dtype", [np.int8, jax.numpy.float8_e4m3fn])
def test_quantised_weights_are_not_to_be_cast(dtype):
    def quantised(tree):
        return jax.tree.map(lambda x: (20 * x).astype(dtype), tree)

    xs, variables = plain(GRU)[1], {"params": {"layer_0": without(quantised(G)._asdict(), "h0")}}
    for call in (
        lambda: convert.from_torch(quantised(convert.to_torch(G))),
        lambda: convert.from_flax(quantised(convert.to_flax(G))),
        lambda: convert.from_keras(quantised(convert.to_keras(G))),
        lambda: convert.from_onnx(**quantised(convert.to_onnx(L))),
        lambda: convert.from_rltools(quantised(convert.to_rltools(G))),
        lambda: jaxgru.gru(quantised(G), None, xs),
        lambda: jaxgru.linen.GRU(5, dtype="float32").apply(variables, None, xs),
    ):
        with pytest.raises(TypeError, match="dequantise them first") as error:
            call()
        assert "astype" not in str(error.value)


def test_rltools(features, tmp_path):
    h5py, params = pytest.importorskip("h5py"), draw(GRU, features=features).params
    names = "weights_input", "weights_hidden", "biases_input", "biases_hidden", "initial_hidden_state"
    layer = {name: x.T for name, x in zip(names, params, strict=True)}
    assert_equal(convert.to_rltools(params), layer)
    assert_equal(convert.from_rltools(layer), params)
    with h5py.File(tmp_path / "checkpoint.h5", "w") as file:
        for name, x in layer.items():
            file[f"actor/{name}/parameters"], file[f"actor/{name}/gradient"] = x, 0 * x
        for name in ("post_activation", "n_pre_pre_activation", "output"):
            file[f"actor/{name}"] = np.ones((6, 4, 5))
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


MODEL = {f"body.rnn.{name}": x for name, x in convert.to_torch(G).items()} | {"head.weight": np.ones((1, 5))}


def onnx(**attributes):
    return convert.from_onnx(**convert.to_onnx(L), **attributes)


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
        (lambda: onnx(linear_before_reset=1), "linear_before_reset has no counterpart"),
        (lambda: onnx(direction="bidirectional"), "first axis of R must be 2, but got 1"),
        (
            lambda: convert.from_onnx(**convert.to_onnx(L, L), direction=b"forward", reverse=False),
            "must be 1, but got 2",
        ),
        (lambda: onnx(direction="backward"), "direction must be one of"),
        (lambda: onnx(reverse=True), "R has one direction, which is forward"),
        (lambda: onnx(layout=2), "layout must be 0 or 1"),
        (lambda: onnx(sequence_lens=np.array([2, 3])), "sequence_lens is no weight.* as lengths"),
        (lambda: onnx(initial_c=np.eye(2, 5)[None]), r"initial_c differs from row to row.*`initial_c\[0\]`"),
        (lambda: onnx(initial_h=np.ones((2, 5))), r"initial_h must have shape \(1, any, 5\)"),
        (lambda: onnx(peepholes=np.ones(3)), "peepholes has no counterpart"),
        (lambda: onnx(activations=["Sigmoid", "Relu", "Relu"]), "another activation_fn.*onnx_activations"),
        (lambda: onnx(activations=["HardSigmoid", "Tanh", "Tanh"], gate_fn=jax.nn.hard_sigmoid), "another gate_fn"),
        (lambda: onnx(activations=["Sigmoid", "Relu", "Tanh"]), "one function for an LSTM's candidate and its output"),
        (lambda: onnx(activations=["Sigmoid", "Tanh"]), "must name 3 functions"),
        (lambda: convert.onnx_activations(activations=["Affine", "Tanh"]), "activation_alpha must hold a value"),
        (lambda: convert.onnx_activations(activations=["Gelu", "Tanh"]), "activations must be among"),
        (
            lambda: convert.onnx_activations(activations=["Relu", "Tanh", "Tanh", "Relu"], direction="bidirectional"),
            "two directions differ",
        ),
        (lambda: convert.from_torch(MODEL, prefix="gru."), r"No key .* prefix='gru.'. Pass prefix='body.rnn.'"),
        (lambda: convert.from_torch(MODEL, prefix="body.rnn"), "would be dropped. Pass prefix='body.rnn.'"),
        (lambda: convert.from_torch(MODEL), "would be dropped. Pass prefix='body.rnn.'"),
        (lambda: convert.from_torch(convert.to_torch(G) | {"scale": 1}), "'scale'.* Leave it out"),
        (lambda: convert.from_torch({"model": MODEL, "epoch": 3}), "pass its entry for the model"),
        (lambda: convert.from_flax({"forward_rnn": {}, "backward_rnn": {}}), "each by itself"),
        (lambda: convert.to_flax(G, cell="LSTMCell"), "cell must be 'GRUCell' for GRUParams"),
        (lambda: convert.from_keras(convert.to_keras(G), reset_after=False), r"\(2, 15\) is from a Keras GRU"),
        (
            lambda: convert.from_keras([L.w_ih, L.w_hh, np.ones((2, 20))]),
            r"\(20,\) .* or \(40,\) from a Keras CuDNNLSTM",
        ),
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
