"""Values and gradients against PyTorch itself, in float64."""

from functools import partial

import jax
import pytest
from flax import nnx

import jaxgru
from jaxgru import convert
from tests.problems import LSTM, assert_close, assert_equal, draw

torch = pytest.importorskip("torch")


@pytest.mark.parametrize("implementation", ["reference", "xla"])
@pytest.mark.parametrize(
    ("features", "options", "packed"),
    [(3, {}, False), (5, {"bias": False, "num_layers": 3}, False), (5, {"num_layers": 2, "bidirectional": True}, True)],
    ids=["plain", "stacked", "bidirectional-packed"],
)
def test_values_and_gradients(cell, implementation, features, options, packed, x64):
    compare(cell, implementation, features, options, packed)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("options", [{"bias": False}, {"num_layers": 2, "bidirectional": True}], ids=["one", "stack"])
def test_projections(options, x64):
    compare(LSTM, None, 3, options | {"proj_size": 2}, packed=True)


def compare(cell, implementation, features, options, packed):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, cell.name)(features, 5, **options, dtype=torch.float64)
    count, lengths = theirs.num_layers * (1 + theirs.bidirectional), [4, 6, 1, 3] if packed else None
    shapes = [(6, 4, features)] + [(count, 4, width) for width in (5, theirs.proj_size or 5)[: cell.gates - 2]]
    xs, *states = inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    sequence = torch.nn.utils.rnn.pack_padded_sequence(xs, lengths, enforce_sorted=False) if packed else xs
    ys, finals = theirs(sequence, states[0] if len(states) == 1 else states[::-1])  # PyTorch's order is (h, c).
    ys = torch.nn.utils.rnn.pad_packed_sequence(ys)[0] if packed else ys
    outputs = [*(finals[::-1] if len(states) == 2 else [finals]), ys]
    cotangents = [torch.randn_like(y) for y in outputs]
    grads = torch.autograd.grad(outputs, [*theirs.parameters(), *inputs], cotangents)
    inputs, outputs, cotangents, grads = (
        [x.detach().numpy() for x in xs] for xs in (inputs, outputs, cotangents, grads)
    )

    def run(module, xs, *states):
        states = tuple(s[0] if count == 1 else s for s in states)
        carry, ys = module(states[0] if len(states) == 1 else states, xs, lengths=lengths)
        return [*(s.reshape(count, 4, -1) for s in jax.tree.leaves(carry)), ys]

    ours = getattr(jaxgru.nnx, cell.name).from_torch(theirs.state_dict(), implementation=implementation)
    got, pullback = jax.vjp(jax.jit(run), ours, *inputs)
    dmodule, *dinputs = pullback(cotangents)
    dweights = [d for layer in dmodule.get_params() for d in convert.to_torch(layer).values()]
    assert_close((got, dweights + dinputs), (outputs, grads), 1e-10)


def test_out_to_a_layer_and_a_cell(cell):
    params, _, xs, *_ = draw(cell).without("c0", "h0")
    layer, step = getattr(torch.nn, cell.name)(3, 5), getattr(torch.nn, f"{cell.name}Cell")(3, 5)
    for module, index in ((layer, 0), (step, None)):
        module.load_state_dict(jax.tree.map(torch.from_numpy, convert.to_torch(params, layer=index)))
        assert_equal(convert.from_torch(module.state_dict()), params)
    assert_close(cell.layer(params, None, xs)[1], layer(torch.from_numpy(xs))[0].detach().numpy(), 1e-5)


def test_one_layer_of_a_model_in_bfloat16():
    rnn = torch.nn.GRU(3, 5, 2, bidirectional=True, dtype=torch.bfloat16)
    model = torch.nn.ModuleDict({"rnn": rnn, "head": torch.nn.Linear(5, 1)})
    params = convert.from_torch(model.state_dict(), layer=1, reverse=True, prefix="rnn.")
    assert params.w_ih.dtype == jax.numpy.bfloat16
    assert_equal(params.w_ih, rnn.weight_ih_l1_reverse.detach().float().numpy().T)
    with pytest.raises(ValueError, match="would be dropped"):
        convert.from_torch(model.state_dict())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        torch.nn.utils.weight_norm,
        partial(torch.nn.utils.weight_norm, dim=None),
        torch.nn.utils.parametrizations.weight_norm,
        partial(torch.nn.utils.parametrizations.weight_norm, dim=1),
        partial(pytest.importorskip("torch.nn.utils.prune").random_unstructured, amount=0.5),
    ],
    ids=["weight_norm", "whole", "parametrization", "columns", "pruned"],
)
def test_weights_that_are_stored_in_parts(cell, wrap):
    torch.manual_seed(0)
    theirs, xs = getattr(torch.nn, cell.name)(3, 5), draw(cell).xs
    for name in ("weight_ih_l0", "weight_hh_l0", "bias_hh_l0")[: 2 if "dim" in getattr(wrap, "keywords", ()) else 3]:
        wrap(theirs, name)
    for parameter in theirs.parameters():
        torch.nn.init.uniform_(parameter, -1, 1)
    params = convert.from_torch(torch.nn.ModuleDict({"rnn": theirs}).state_dict(), prefix="rnn.")
    assert_close(cell.layer(params, None, xs)[1], theirs(torch.from_numpy(xs))[0].detach().numpy(), 1e-5)


@pytest.mark.filterwarnings("ignore:.*quantize")
def test_quantised_tensors():
    state_dict = torch.nn.GRU(3, 5).state_dict()
    state_dict["weight_hh_l0"] = torch.quantize_per_tensor(state_dict["weight_hh_l0"], 0.01, 0, torch.qint8)
    with pytest.raises(TypeError, match=r"weight_hh_l0 must be .* but got torch.qint8.* dequantise them first"):
        convert.from_torch(state_dict)


def test_what_has_no_counterpart():
    with pytest.raises(ValueError, match="not those of weight_norm, pruning or weight drop"):
        convert.from_torch(torch.nn.utils.spectral_norm(torch.nn.GRU(3, 5), "weight_hh_l0").state_dict())
    with pytest.raises(TypeError, match="must be GRUParams, but got LSTMParams"):
        jaxgru.nnx.GRU.from_torch(torch.nn.LSTM(3, 5).state_dict())
    with pytest.raises(ValueError, match="3H gate units for a GRU or 4H"):
        convert.from_torch(torch.nn.RNN(3, 5).state_dict())
    state_dict = {name: x for name, x in torch.nn.GRU(3, 5, 3).state_dict().items() if "l1" not in name}
    with pytest.raises(ValueError, match="missing weight_ih_l1"):
        jaxgru.nnx.GRU.from_torch(state_dict, rngs=nnx.Rngs(0))
