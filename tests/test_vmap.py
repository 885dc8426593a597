"""`vmap` gives the right values, and never turns a kernel into a loop of launches."""

import itertools
from functools import partial

import jax
import numpy as np
import pytest

from tests.problems import GRU, Problem, assert_close, draw, in_float64, pull_back, stack, stepwise, tolerance

FIELDS = Problem._fields[:5]


def mapped(cell, fields, size=3, seed=0):
    """A problem with a leading axis on these fields, and its `in_axes`."""
    one, many = draw(cell, seed=seed), stack([draw(cell, seed=seed + i) for i in range(size)])
    axes = Problem(*(0 if field in fields else None for field in Problem._fields))
    return Problem(*(m if axis == 0 else o for o, m, axis in zip(one, many, axes, strict=True))), axes


def check(function, problem, fast):
    got = jax.jit(partial(function, implementation=fast))(problem)
    assert_close(got, in_float64(function, problem), tolerance(fast))


@pytest.mark.parametrize(
    "fields", [("params",), ("xs", "lengths"), ("lengths",), ("carry", "reset", "cotangents")], ids="-".join
)
def test_vmap_of_grad(cell, fast, fields):
    problem, axes = mapped(cell, fields)
    check(lambda p, **o: jax.vmap(partial(pull_back, cell.layer, **o), (axes,))(p), problem, fast)


def test_every_subset_takes_one_launch_each_way(launches):
    for fields in itertools.chain.from_iterable(itertools.combinations(FIELDS, n) for n in range(1, 6)):
        problem, axes = mapped(GRU, fields)
        launches.clear()
        jax.jit(jax.vmap(partial(pull_back, GRU.layer), (axes,))).lower(problem)
        shape = (3, 4) if "params" in fields else (1, 12)
        assert launches == [("forward_saving", *shape), ("backward", *shape)], fields


@pytest.mark.parametrize("steps", [False, True], ids=["sequence", "steps"])
def test_grad_of_nested_vmaps(cell, fast, steps):
    """Agents that share weights, inside seeds that do not, inside evaluations that share them again."""
    layer = stepwise(cell) if steps else cell.layer

    def gradients(problem, **options):
        def loss(params, xs):
            run = lambda params, xs: layer(params, problem.carry, xs, problem.reset, **options)[1]  # noqa: E731
            ys = jax.vmap(jax.vmap(jax.vmap(run, (None, 2))), (None, 0))(params, xs)
            return (ys * problem.cotangents[1][None, None, None]).sum(), ys

        return jax.grad(loss, (0, 1), has_aux=True)(problem.params, problem.xs)

    xs = np.random.default_rng(0).standard_normal((2, 3, 6, 4, 2, 3), np.float32)
    check(gradients, mapped(cell, ["params"])[0]._replace(xs=xs), fast)


def test_vmap_over_one_weight(cell, fast):
    def run(problem, **options):
        def one(b_hh):
            return pull_back(cell.layer, problem._replace(params=problem.params._replace(b_hh=b_hh)), **options)

        return jax.vmap(one)(jax.numpy.stack([problem.params.b_hh, problem.params.b_ih]))

    check(run, draw(cell), fast)


def test_unbatched_calls_fold_into_one_batch(cell, launches):
    params, carry, xs, reset, *_ = draw(cell)
    got = jax.jit(jax.vmap(partial(cell.layer, params), (0, 1, 1), (0, 1)))(carry, xs, reset)
    assert launches == [("forward", 1, 4)]
    assert_close(got, in_float64(cell.layer, params, carry, xs, reset), 1e-5)


def test_vmap_over_nothing(fast):
    params, _, xs, *_ = draw(GRU)
    ys = jax.vmap(lambda xs: GRU.layer(params, None, xs, implementation=fast)[1])(xs[None][:0])
    assert ys.shape == (0, 6, 4, 5)


def test_large_problems_keep_the_kernels_where_copies_are_cheap(launches):
    params, carry, xs, reset, _, cotangents = draw(GRU, 64, 16, 64, 64)
    eight = partial(jax.tree.map, lambda x: x[None].repeat(8, 0))

    def last_state(xs):  # The initial state is shared, and the outputs go unread.
        return GRU.layer(params._replace(w_ih=None), None, xs, reset)[0]

    def by_the_weights(cotangents):
        return jax.vjp(lambda params: GRU.layer(params, carry, xs), params)[1](cotangents)

    jax.jit(jax.vmap(last_state)).lower(eight(np.tile(xs, 3)))
    jax.jit(jax.vmap(by_the_weights)).lower(eight(cotangents))
    jax.jit(jax.vmap(lambda params: GRU.layer(params, carry, xs)[0])).lower(eight(params))
    assert launches == [("forward", 1, 128), ("forward_saving", 1, 16), ("backward", 1, 128), ("forward", 8, 16)]


def test_a_large_jacobian_takes_the_scan_and_is_right(launches):
    def jacobian(problem, **options):
        params, carry, xs, *_ = problem
        return jax.jacrev(lambda carry: GRU.layer(params, carry, xs, **options)[0])(carry)

    check(jacobian, draw(GRU, 8, 2, 3, 64), "pallas")
    assert launches == [("forward_saving", 1, 2)]


def test_an_ensemble_projects_wide_shared_inputs_first(fast):
    problem = draw(GRU, features=16)._replace(params=stack([draw(GRU, features=16, seed=s).params for s in range(3)]))
    axes = Problem(0, *[None] * 5)
    check(lambda p, **o: jax.vmap(partial(pull_back, GRU.layer, **o), (axes,))(p), problem, fast)
