"""What every implementation must do."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests import oracle
from tests.problems import assert_close, assert_equal, draw, expected, pull_back, solve, stepwise, tolerance

SCANS = ["reference", "custom_vjp", "xla", "gpu-scan"]


@pytest.fixture(params=[*SCANS, pytest.param("pallas", marks=pytest.mark.gpu)])
def implementation(request):
    """The shared fixture's, and `"custom_vjp"`, which is enough here, where every derivative is in reverse mode."""
    if request.param == "gpu-scan":
        request.getfixturevalue("hopper")
        return None
    return request.param


@pytest.fixture
def run(cell, implementation):
    return partial(solve, cell.layer, implementation=implementation)


@pytest.fixture
def check(run, implementation):
    def check(problem, remat=False, **options):
        got = run(problem, remat=remat, **options) if remat else run(problem, **options)
        assert_close(got, expected(problem, **options), tolerance(implementation, problem.xs.dtype))
        return got

    return check


@pytest.mark.parametrize(
    ("absent", "options"),
    [
        ((), {}),
        (("lengths",), {}),
        ((), {"reverse": True}),
        (("reset", "lengths", "carry", "b_ih", "b_hh", "c0", "h0"), {}),
        (("carry", "b_ih", "c0", "lengths"), {"reverse": True, "fast_activations": True}),
        (("w_ih", "b_hh", "h0"), {}),
        (("lengths",), {"remat": True, "reverse": True}),
    ],
    ids=["everything", "resets", "reverse", "bare", "fast", "projected", "remat"],
)
def test_values_and_gradients(cell, check, absent, options):
    problem = draw(cell, features=5 * cell.gates if "w_ih" in absent else 3).without(*absent)
    check(problem._replace(xs=3 * problem.xs) if "fast_activations" in options else problem, **options)


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_16_bits(cell, check, dtype):
    got = check(draw(cell, hidden=6, dtype=dtype))
    assert {x.dtype for x in jax.tree.leaves(got)} == {np.dtype(dtype)}


@pytest.mark.parametrize("implementation", SCANS, indirect=True)
@pytest.mark.parametrize(
    ("shape", "absent"), [((6, 4, 3, 5), ()), ((6, 4, 3, 5), ("lengths",)), ((3, 8, 4, 4), ()), ((2, 1, 1, 1), ())]
)
def test_float64(cell, check, shape, absent, x64):
    got = check(draw(cell, *shape, dtype=np.float64, seed=sum(shape)).without(*absent))
    assert {x.dtype for x in jax.tree.leaves(got)} == {np.dtype("float64")}


@pytest.mark.parametrize("steps", [[0], [5], range(6), []], ids=["first", "last", "all", "none"])
def test_resets_at_the_edges(cell, check, steps):
    reset = np.isin(np.arange(6), steps)[:, None].repeat(4, 1)
    check(draw(cell).without("lengths")._replace(reset=reset))


def test_steps_equal_one_call(cell, implementation):
    problem = draw(cell).without("lengths")
    got = solve(stepwise(cell), problem, implementation=implementation)
    assert_close(got, expected(problem), tolerance(implementation))


def test_two_chunks_equal_one_call(cell, implementation):
    def chunked(params, carry, xs, reset, lengths):
        carry, first = cell.layer(params, carry, xs[:3], reset[:3], implementation=implementation)
        carry, second = cell.layer(params, carry, xs[3:], reset[3:], implementation=implementation)
        return carry, jnp.concatenate([first, second])

    problem = draw(cell).without("lengths")
    assert_close(solve(chunked, problem), expected(problem), tolerance(implementation))


def test_a_reset_starts_a_fresh_run_and_stops_gradients(cell, run, implementation):
    problem = draw(cell, reset_rate=0).without("lengths")
    problem.reset[3], problem.cotangents[1][:3] = True, 0
    (carry, ys), (_, dcarry, dxs) = run(problem)
    assert_close((carry, ys[3:]), oracle.run(problem.params, None, problem.xs[3:]), tolerance(implementation))
    assert_equal(jax.tree.leaves(carry)[-1], ys[-1])
    assert not any(np.any(d) for d in (*jax.tree.leaves(dcarry), dxs[:3]))
    assert np.all(dxs[3:])


def test_one_reset_changes_one_row(cell, run):
    problem = draw(cell, reset_rate=0).without("lengths")
    reset = problem.reset.copy()
    reset[2, 1] = True
    changed = np.any(run(problem)[0][1] != run(problem._replace(reset=reset))[0][1], axis=-1)
    assert changed.tolist() == (reset.cumsum(0) > 0).tolist()


def test_a_nan_carry_behind_a_reset_changes_nothing(cell, run):
    problem = draw(cell).without("lengths")
    problem.reset[0] = True
    assert_equal(run(problem._replace(carry=jax.tree.map(lambda s: s * np.nan, problem.carry))), run(problem))


@pytest.mark.parametrize("hidden", [5, 200, 522])
def test_nan_stays_in_its_row_and_episode(cell, run, hidden):
    problem = draw(cell, hidden=hidden, reset_rate=0).without("lengths")
    problem.xs[1, 2], problem.reset[4, 2] = np.nan, True
    (carry, ys), (_, _, dxs) = run(problem)
    assert np.argwhere(np.isnan(ys).any(-1)).tolist() == [[1, 2], [2, 2], [3, 2]]
    assert np.argwhere(np.isnan(dxs).any(-1)).tolist() == [[0, 2], [1, 2], [2, 2], [3, 2]]
    assert np.isfinite(carry).all()

    problem.xs[1, 2], problem.cotangents[1][5, 2] = 0, np.nan
    assert np.argwhere(np.isnan(run(problem)[1][2]).any(-1)).tolist() == [[4, 2], [5, 2]]


@pytest.mark.parametrize("options", [{}, {"reverse": True}])
def test_the_padding_is_never_read(cell, run, options):
    problem = draw(cell)._replace(lengths=np.array([6, 0, 3, 1], np.int32))
    padding = np.arange(6)[:, None] >= problem.lengths
    poisoned = problem.nan_padded()._replace(reset=problem.reset | padding)
    (carry, ys), grads = got = run(poisoned, **options)
    assert_equal(got, run(problem, **options))
    assert not np.asarray(ys)[padding].any()
    empty_row = partial(jax.tree.map, lambda s: s[1])
    assert_equal(empty_row((carry, grads[1])), empty_row((problem.carry, problem.cotangents[0])))


def test_traced_lengths_are_clipped(cell, run):
    wild, tame = (draw(cell)._replace(lengths=np.array(n, np.int32)) for n in ([99, -2, 3, 7], [6, 0, 3, 6]))
    assert_equal(run(wild), run(tame))


def test_no_carry_is_the_initial_state(cell, implementation):
    params, carry, xs, *_ = draw(cell).without("c0", "h0")
    layer = partial(cell.layer, params, xs=xs, implementation=implementation)
    assert_close(layer(None), layer(jax.tree.map(np.zeros_like, carry)), 1e-6)


def test_masks_of_numbers(cell, implementation):
    params, carry, xs, reset, *_ = draw(cell)
    layer = partial(cell.layer, params, carry, xs, implementation=implementation)
    assert_equal(layer(reset * np.float32(-0.25)), layer(reset))
    assert_equal(layer(reset * np.int32(256)), layer(reset))


@pytest.mark.parametrize(("batch", "time_major"), [((), True), ((2, 3), True), ((2, 3), False)])
def test_batch_axes_and_layouts(cell, implementation, batch, time_major):
    rows = int(np.prod(batch))

    def arranged(params, carry, xs, reset, lengths):
        axis = 0 if time_major else len(batch)
        xs, reset = (jnp.moveaxis(x.reshape(6, *batch, *x.shape[2:]), 0, axis) for x in (xs, reset))
        carry = jax.tree.map(lambda s: s.reshape(*batch, 5), carry)
        options = {"reverse": True, "time_major": time_major, "implementation": implementation}
        carry, ys = cell.layer(params, carry, xs, reset, lengths=lengths.reshape(batch), **options)
        assert ys.shape == (*xs.shape[:-1], 5)
        return jax.tree.map(lambda s: s.reshape(rows, 5), carry), jnp.moveaxis(ys, axis, 0).reshape(6, rows, 5)

    problem = draw(cell, rows=rows)
    assert_close(solve(arranged, problem), expected(problem, reverse=True), tolerance(implementation))


@pytest.mark.parametrize(("steps", "rows"), [(0, 4), (6, 0), (1, 4)])
def test_hardly_any_work(cell, check, steps, rows):
    check(draw(cell, steps, rows))


@pytest.mark.parametrize("narrow", range(8))
def test_any_mix_of_dtypes_feeds_back(cell, implementation, narrow):
    dtypes = [jnp.bfloat16 if narrow >> i & 1 else jnp.float32 for i in range(3)]
    params, carry, xs = (jax.tree.map(lambda x, d=d: x.astype(d), t) for t, d in zip(draw(cell), dtypes, strict=False))

    def outer(carry):
        return lax.scan(partial(cell.layer, params, implementation=implementation), carry, xs.reshape(2, 3, 4, 3))

    final, ys = jax.eval_shape(outer, carry)
    assert {s.dtype for s in jax.tree.leaves(final)} == {np.dtype(dtypes[1])}
    assert ys.dtype == jnp.promote_types(dtypes[0], dtypes[2])
    if narrow in (3, 5):
        final, ys = outer(carry)
        assert_close((final, ys.reshape(6, 4, 5)), oracle.run(params, carry, xs), 2e-2)


def test_the_running_state_is_wider_than_16_bits(cell, implementation):
    """A state that moves by a thousandth of itself in each step would stand still in bfloat16."""
    problem = draw(cell, 200, 2, 2, 2, dtype=jnp.bfloat16).without("b_hh")
    problem.params.b_ih[:2], problem.params.b_ih[2:4], problem.params.w_ih[:] = -7, 7, 0
    assert_close(cell.layer(*problem[:3], implementation=implementation), oracle.run(*problem[:3]), 1e-2)


@pytest.mark.parametrize("implementation", SCANS[1:], indirect=True)
def test_an_unwanted_gradient_costs_no_matmul(cell, implementation):
    def operations(*wanted):
        def loss(params, xs, chosen):
            given = params._asdict() | {"xs": xs} | chosen
            params = cell.params(*map(given.get, params._fields))
            return cell.layer(params, None, given["xs"], implementation=implementation)[1].sum()

        params, _, xs, *_ = draw(cell)
        chosen = {name: (params._asdict() | {"xs": xs})[name] for name in wanted}
        return jax.jit(jax.grad(loss, 2)).lower(params, xs, chosen).as_text().count("dot_general")

    each = 2 if implementation == "xla" and cell.name == "GRU" else 1  # A CPU takes the gate n apart from the others.
    assert operations("xs") == operations("w_ih") == operations("h0") + each == operations("xs", "w_ih") - each
    assert operations("w_hh") > operations("b_hh") == operations("h0")


@pytest.mark.parametrize("implementation", ["custom_vjp"], indirect=True)
def test_custom_vjp_is_literal_and_needs_no_primitive_of_ours(cell, implementation):
    problem = draw(cell)
    assert "custom_vjp_call" in str(jax.make_jaxpr(partial(cell.layer, implementation=implementation))(*problem[:4]))
    both_passes = str(jax.make_jaxpr(partial(pull_back, cell.layer, implementation=implementation))(problem))
    assert (both_passes.count(" scan["), re.findall(r"= jaxgru\w*", both_passes)) == (2, [])


def test_calls_outside_jit(cell, implementation):
    problem = draw(cell)
    assert_close(
        pull_back(cell.layer, problem, implementation=implementation), expected(problem), tolerance(implementation)
    )
