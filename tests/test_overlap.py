"""A stack's layers overlap in time, and give what they give in turn."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxgru
from jaxgru._api import overlap
from jaxgru._gpu import overlap_costs
from tests import oracle
from tests.problems import GRU, LSTM, assert_close, draw, in_float64, stack, tolerance

KERNELS = pytest.mark.parametrize("fast", ["stand-in", pytest.param("pallas", marks=pytest.mark.gpu)], indirect=True)
HIDDEN = 5


@pytest.fixture
def overlapped(monkeypatch):
    """Lists each stack that overlaps, as its number of layers and of chunks."""
    seen = []
    run = overlap.run

    def noting(plan, chunks, layers, input_scales):
        seen.append((len(layers), chunks))
        return run(plan, chunks, layers, input_scales)

    monkeypatch.setattr(overlap, "run", noting)
    return seen


@pytest.fixture
def in_two_chunks(overlapped, monkeypatch):
    """Layers that can overlap do so, however short their sequences."""
    monkeypatch.setattr(overlap_costs, "chunks_for", lambda *_: 2)
    return overlapped


def draw_stack(cell, layers=3, steps=6, rows=4, features=3, hidden=HIDDEN, **options):
    """A problem whose parameters are a list, and whose carries have a leading axis of layers."""
    each = [
        draw(cell, steps, rows, hidden if layer else features, hidden, seed=layer, **options) for layer in range(layers)
    ]
    dcarry = stack([problem.cotangents[0] for problem in each])
    return each[0]._replace(
        params=[problem.params for problem in each],
        carry=stack([problem.carry for problem in each]),
        cotangents=(dcarry, each[0].cotangents[1]),
    )


def module_of(cell, params, **options):
    return getattr(jaxgru.nnx, cell.name).from_params(params, **options)


def pull_back(cell, problem, mask=None, **options):
    """`(carry, ys)` and the gradients of `(params, carry, xs)`."""

    def call(params, carry, xs):
        module = module_of(cell, params, rngs=nnx.Rngs(0), **options)
        return module(carry, xs, problem.reset, lengths=problem.lengths, mask=mask)

    outputs, pullback = jax.vjp(call, *problem[:3])
    return outputs, pullback(jax.tree.map(lambda d, y: d.astype(y.dtype), problem.cotangents, outputs))


def solve(cell, problem, mask=None, **options):
    return jax.jit(partial(pull_back, cell, **options))(problem, mask)


def check(cell, problem, fast, mask=None, **options):
    got = solve(cell, problem, mask, implementation=fast, **options)
    wanted = in_float64(partial(solve, cell), problem, mask, **options)
    assert_close(got, wanted, tolerance(fast, problem.xs.dtype))
    return got


@KERNELS
@pytest.mark.parametrize("reverse", [False, True])
def test_against_the_oracle(fast, in_two_chunks, cell, reverse):
    problem = draw_stack(cell, steps=4, rows=3)

    def by_the_oracle(params, carry, xs):
        last = []
        for layer, weights in enumerate(params):
            first = jax.tree.map(lambda x, layer=layer: x[..., layer, :, :], carry)
            state, xs = oracle.run(weights, first, xs, problem.reset, problem.lengths, reverse)
            last.append(state)
        return jax.tree.map(lambda *states: np.stack(states, -3), *last), xs

    wanted = by_the_oracle(*problem[:3]), oracle.gradients(by_the_oracle, problem[:3], problem.cotangents)
    assert_close(solve(cell, problem.nan_padded(), implementation=fast, reverse=reverse), wanted, tolerance(fast))
    assert in_two_chunks == [(3, 2)]


@KERNELS
@pytest.mark.parametrize(("features", "overlapping"), [(HIDDEN, 3), (9, 2), (None, 2)])
def test_a_first_layer_with_wider_or_projected_inputs_runs_alone(fast, in_two_chunks, features, overlapping):
    problem = draw_stack(GRU, features=features or 3 * HIDDEN)._replace(carry=None, lengths=None)
    if features is None:
        problem.params[0] = problem.params[0]._replace(w_ih=None)
    check(GRU, problem, fast)
    assert in_two_chunks == [(overlapping, 2)]


@KERNELS
def test_batch_first_with_two_batch_axes_and_a_mask(fast, in_two_chunks, cell):
    def sequence(x):
        return np.moveaxis(x, 0, 1).reshape(2, 2, len(x), *x.shape[2:])

    rows = partial(jax.tree.map, lambda x: x.reshape(3, 2, 2, HIDDEN))
    params, carry, xs, reset, _, (dcarry, dys) = problem = draw_stack(cell)
    problem = type(problem)(params, rows(carry), sequence(xs), sequence(reset), None, (rows(dcarry), sequence(dys)))
    check(cell, problem, fast, mask=np.random.default_rng(0).random((2, 2, 6)) < 0.7, time_major=False)
    assert in_two_chunks == [(3, 2)]


@KERNELS
@pytest.mark.parametrize("features", [3, 9])
def test_dropout_is_that_of_the_layers_in_turn(fast, in_two_chunks, features):
    problem, rates = draw_stack(LSTM, features=features), {"dropout": 0.4, "recurrent_dropout": 0.3}
    got = solve(LSTM, problem, implementation=fast, **rates)
    assert_close(got, solve(LSTM, problem, implementation="reference", precision="highest", **rates), tolerance(fast))
    assert len(in_two_chunks) == 1


@KERNELS
def test_a_nan_carry_that_is_reset_stays_out_of_the_idle_slots(fast, in_two_chunks):
    problem = draw_stack(GRU)
    problem.carry[:, 0] = np.nan
    problem.reset[0, 0] = True
    check(GRU, problem, fast)
    assert in_two_chunks == [(3, 2)]


@KERNELS
def test_bfloat16(fast, in_two_chunks, cell):
    (carry, ys), gradients = check(cell, draw_stack(cell, rows=16, hidden=16, dtype=jnp.bfloat16), fast)
    assert {x.dtype for x in jax.tree.leaves((carry, ys, gradients))} == {np.dtype(jnp.bfloat16)}
    assert in_two_chunks == [(3, 2)]


@KERNELS
@pytest.mark.parametrize(("name", "variant"), [("GRU", {"reset_after": False}), ("LSTM", {"projection_features": 4})])
def test_the_variants_in_linen(fast, in_two_chunks, name, variant):
    problem = draw(GRU)
    module = partial(getattr(jaxgru.linen, name), 6, 2, bias_init=jax.nn.initializers.normal(0.5), **variant)
    variables = module(implementation="reference").init(jax.random.key(0), None, problem.xs)

    def results(variables, xs, implementation):
        apply = partial(module(implementation=implementation).apply, reset=problem.reset)
        outputs, pullback = jax.vjp(lambda variables, xs: apply(variables, None, xs), variables, xs)
        return outputs, pullback(jax.tree.map(jnp.sin, outputs))

    run = jax.jit(results, static_argnames="implementation")
    assert_close(run(variables, problem.xs, fast), in_float64(run, variables, problem.xs), tolerance(fast))
    assert in_two_chunks == [(2, 2)]


def test_forward_mode_over_reverse_mode_under_vmap(launches, in_two_chunks):
    def curvature(problem, implementation):
        def gradients(params):
            return pull_back(GRU, problem._replace(params=params), implementation=implementation)[1]

        return jax.jvp(gradients, (problem.params,), (problem.params,))

    def for_each(problems, implementation):
        return jax.jit(jax.vmap(partial(curvature, implementation=implementation)))(problems)

    problems = stack([draw_stack(GRU, layers=2, reset_rate=rate) for rate in (0.1, 0.5)])
    assert_close(for_each(problems, None), in_float64(for_each, problems), 1e-5)
    assert in_two_chunks == [(2, 2)]


def under_strict_promotion(function, problem):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        return function(problem)


def under_checkify(function, problem):
    error, results = jax.jit(checkify.checkify(function, errors=checkify.float_checks))(problem)
    error.throw()
    return results


def with_x64(function, problem):
    with jax.enable_x64(True):
        return jax.jit(function)(problem)


def in_an_outer_scan_with_checkpoints(function, problem):
    def update(_, problem):
        return None, jax.checkpoint(function)(problem)

    _, results = jax.lax.scan(update, None, stack([problem] * 2))
    return jax.tree.map(lambda x: x[1], results)


@pytest.mark.parametrize("run", [under_strict_promotion, under_checkify, with_x64, in_an_outer_scan_with_checkpoints])
def test_inside_a_program(launches, in_two_chunks, run):
    problem = draw_stack(LSTM)
    train = partial(pull_back, LSTM, dropout=0.3)
    assert_close(run(train, problem), run(partial(train, implementation="reference"), problem), 1e-5)
    assert set(in_two_chunks) == {(3, 2)}


def test_a_sequence_without_a_batch_axis_in_mixed_dtypes(launches, in_two_chunks):
    problem = draw_stack(GRU)
    xs = problem.xs[:, 0].astype(jnp.bfloat16)
    carry, ys = module_of(GRU, problem.params)(problem.carry[:, 0], xs)
    wanted = module_of(GRU, problem.params, implementation="reference")(problem.carry[:, 0], xs)
    assert_close((carry, ys), wanted, 1e-5)
    assert ys.dtype == jnp.float32
    assert in_two_chunks == [(3, 2)]


@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_a_sharded_batch(launches, in_two_chunks, kind):
    problem = draw_stack(GRU, rows=8)
    rows, steps = P("data"), P(None, "data")
    specs = type(problem)(P(), steps, steps, steps, rows, (steps, steps))
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("data",), (axis_type,), devices=jax.devices("cpu"))
    function = partial(pull_back, GRU)
    if kind == "shard_map":
        function = jax.shard_map(
            function, mesh=mesh, in_specs=(specs,), out_specs=((steps, steps), (P(), steps, steps))
        )
    placed = jax.tree.map(lambda spec, part: jax.device_put(part, NamedSharding(mesh, spec)), specs, problem)
    assert_close(jax.jit(function)(placed), in_float64(partial(solve, GRU), problem), 1e-5)
    assert {launch[1:] for launch in launches} == {(3, 2)}


def test_dropout_on_a_mesh_with_explicit_axes(launches, in_two_chunks):
    problem = draw_stack(GRU, rows=8)._replace(carry=None, reset=None, lengths=None)
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu"))

    def outputs(xs, implementation):
        module = module_of(GRU, problem.params, dropout=0.3, rngs=nnx.Rngs(0), implementation=implementation)
        return module(None, xs)

    wanted = outputs(problem.xs, "reference")
    with jax.set_mesh(mesh):
        got = jax.jit(partial(outputs, implementation=None))(jax.device_put(problem.xs, P(None, "data")))
    assert_close(got, wanted, 1e-5)
    assert {launch[1:] for launch in launches} == {(3, 2)}


@pytest.mark.parametrize(
    "options",
    [{"remat": True}, {"activation_fn": jnp.sin}, {"implementation": "xla"}, {"bidirectional": True}],
    ids=lambda options: next(iter(options)),
)
def test_stacks_that_never_overlap(launches, in_two_chunks, options):
    jax.eval_shape(jaxgru.nnx.GRU(3, HIDDEN, num_layers=3, rngs=nnx.Rngs(0), **options), None, draw(GRU).xs)
    assert in_two_chunks == []


@pytest.mark.parametrize(
    ("steps", "rows", "hidden", "seeds", "chunks"),
    [
        (256, 32, 128, 1, 4),
        (1000, 32, 128, 1, 8),
        (64, 32, 128, 1, None),  # The ticks' launches would take longer than the steps that they save.
        (257, 32, 128, 1, None),  # No number of chunks divides the steps.
        (256, 192, 128, 1, None),  # One layer uses much of the card.
        (256, 32, 128, 6, None),  # So do the seeds.
        (4000, 32, 128, 1, None),  # The idle slots would take much memory.
        (4096, 1, 1024, 1, None),  # So would the ticks' gradients of the weights.
    ],
)
def test_layers_overlap_while_the_card_has_room(launches, overlapped, steps, rows, hidden, seeds, chunks):
    module = jaxgru.linen.GRU(hidden, 3)
    xs = jax.ShapeDtypeStruct((seeds, steps, rows, 16), jnp.float32)
    jax.eval_shape(jax.vmap(partial(module.init_with_output, jax.random.key(0), None)), xs)
    assert overlapped == ([(3, chunks)] if chunks else [])


def test_explain_says_which_layers_overlap(launches):
    module = jaxgru.nnx.GRU(300, 128, num_layers=4, rngs=nnx.Rngs(0))
    reason = jaxgru.explain(module, jax.ShapeDtypeStruct((256, 32, 300), jnp.float32)).reason
    says_so = [each.endswith("3 layers overlap, in chunks of 64 steps") for each in reason.split("; layer_")]
    assert says_so == [False, True, True, True]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cell", "layers", "steps", "rows", "features", "hidden"),
    [(GRU, 3, 256, 8, 128, 128), (LSTM, 4, 420, 5, 17, 70), (LSTM, 2, 1000, 7, 200, 256)],
    ids=["GRU", "narrow LSTM", "wide LSTM"],
)
def test_by_default_on_a_card(overlapped, cell, layers, steps, rows, features, hidden):
    problem = draw_stack(cell, layers, steps, rows, features, hidden, reset_rate=0.02)
    got = solve(cell, problem.nan_padded())
    assert_close(got, in_float64(partial(solve, cell), problem), tolerance("pallas"))
    assert [count for count, _ in overlapped] == [layers]
