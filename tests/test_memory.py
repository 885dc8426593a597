"""Memory grows no faster than the job. The figures are XLA's, for compiled functions that are never run."""

from functools import partial

import jax
import pytest
from jax import lax

from tests.problems import GRU, LSTM, draw


@pytest.fixture(autouse=True)
def _optimized(_compile_quickly):
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(params=["cpu", "stand-in", pytest.param("card", marks=pytest.mark.gpu)])
def anywhere(request):
    """The default implementation, in each of its forms."""
    if request.param == "stand-in":
        request.getfixturevalue("launches")


def mebibytes(function, *args, **options):
    """All that the call holds but its arguments."""
    analysis = jax.jit(partial(function, **options)).lower(*args).compile().memory_analysis()
    return (analysis.temp_size_in_bytes + analysis.output_size_in_bytes) / 2**20


def check_against_reference(function, *args):
    got, wanted = mebibytes(function, *args), mebibytes(function, *args, implementation="reference")
    assert got < 3 * wanted


@pytest.mark.slow
def test_remat_in_an_outer_scan_saves_no_weights(anywhere):
    params, carry, xs, *_ = draw(GRU, 1600, 2, 256, 256)

    def gradient(params, chunks, remat):
        def loss(params):
            return (lax.scan(partial(GRU.layer, params, remat=remat), carry, chunks)[1] ** 2).sum()

        return jax.grad(loss)(params)

    with_it, without = (mebibytes(gradient, params, xs.reshape(100, 16, 2, 256), remat=r) for r in (True, False))
    assert with_it < without


@pytest.mark.gpu
def test_remat_saves_memory_on_a_long_sequence():
    """A CPU's compiler drops the barriers that keep the chunks apart."""
    params, carry, xs, *_ = draw(GRU, 512, 256, 16, 128)

    def gradient(params, xs, remat):
        return jax.grad(lambda params: GRU.layer(params, carry, xs, remat=remat)[0].sum())(params)

    assert mebibytes(gradient, params, xs, remat=True) < 0.6 * mebibytes(gradient, params, xs, remat=False)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "ragged", "most"),
    [
        ((100, 1200, 128, 128), False, 4.7),
        ((300, 400, 256, 256), True, 5.5),
        ((30, 640, 1024, 1024), False, 5.8),
        ((31, 1501, 384, 384), False, 5.8),
    ],
    ids=["many rows", "packed", "per step, in float16", "rows that XLA would pad"],
)
def test_training_holds_little_but_the_residuals(device, shape, ragged, most):
    """`most` counts temporary arrays of T × B × H.

    A GRU saves five, and the copies in float16 add one. Unless the rows are packed, `dxs` takes the place of one.
    """
    params, xs = draw(GRU, 1, 1, *shape[2:]).params, jax.ShapeDtypeStruct(shape[:3], "float32")

    def train(params, xs, lengths, dys):
        ys, pullback = jax.vjp(lambda params, xs: GRU.layer(params, None, xs, lengths=lengths)[1], params, xs)
        return ys, pullback(dys)

    lengths = jax.ShapeDtypeStruct(shape[1:2], "int32") if ragged else None
    # XLA has no Triton matmuls for Turing. Under `JAXGRU_TARGET` it would take a newer card's, which pad operands.
    options = {"xla_gpu_enable_triton_gemm": False} if device.is_turing else {}
    analysis = jax.jit(train).lower(params, xs, lengths, xs).compile(options).memory_analysis()
    assert analysis.temp_size_in_bytes < most * 4 * xs.size


@pytest.mark.parametrize(("jacobian", "cell"), [(jax.jacrev, GRU), (jax.jacfwd, LSTM)], ids=["jacrev", "jacfwd"])
def test_a_jacobian_of_the_last_state_by_the_first(anywhere, jacobian, cell):
    def run(params, carry, xs, **options):
        return jacobian(lambda carry: cell.layer(params, carry, xs, **options)[0])(carry)

    check_against_reference(run, *draw(cell, 640, 1, 256, 256)[:3])


@pytest.mark.parametrize(("field", "result"), [("h0", 1), ("b_hh", 0)], ids=["h0-outputs", "bias-state"])
def test_vmap_over_one_vector_copies_no_matrix(anywhere, field, result):
    params, _, xs, reset, *_ = draw(GRU, 32, 2, 256, 256)

    def run(params, xs, many, **options):
        return jax.vmap(lambda one: GRU.layer(params._replace(**{field: one}), None, xs, reset, **options)[result])(
            many
        )

    check_against_reference(run, params, xs, getattr(params, field)[None].repeat(64, 0))


def test_an_ensemble_copies_no_wide_input(anywhere):
    params, carry, xs, *_ = draw(GRU, 32, 8, 2048, 16)

    def run(ensemble, xs, **options):
        return jax.vmap(lambda params: GRU.layer(params, carry, xs, **options))(ensemble)

    check_against_reference(run, jax.tree.map(lambda w: w[None].repeat(8, 0), params), xs)
