"""Random steps, rewritten, against the same steps under JAX's own derivatives."""

from functools import partial

import jax
import pytest

import jaxgru
from tests import random_steps
from tests.problems import assert_close
from tests.same_function import assert_same, of_floats, pulled_back, randomised, values_and_gradients


def test_every_cell_is_rewritten_and_no_near_miss(x64):
    rewritten = squares = 0
    for run, args, miss, square in map(random_steps.draw, range(100, 140)):
        (explanation,) = jaxgru.accelerate(run, implementation="xla").explain(*args)
        assert (miss or "is rewritten") in explanation.reason
        rewritten += explanation.implementation == "xla"
        squares += square and not miss
    assert rewritten == 30
    assert squares >= 10


def to_second_order(fn, args):
    """The values and the gradients, and the `jvp` of both."""
    function, floats = of_floats(fn, *args)
    return jax.jit(partial(jax.jvp, partial(pulled_back, function)))((floats,), (randomised(floats, seed=2),))


def under_vmap(fn, args):
    function, floats = of_floats(fn, *args)
    return values_and_gradients(jax.vmap(function), random_steps.stacked(floats, 2, seed=2))


def to_first_order(fn, args):
    return values_and_gradients(fn, *args)


@pytest.mark.parametrize(
    ("seed", "transform", "implementation"),
    [
        *((seed, to_first_order, "custom_vjp") for seed in (0, 1, 2)),
        *((seed, to_first_order, "xla") for seed in (4, 5, 6, 8)),
        (9, under_vmap, "xla"),
        (10, under_vmap, None),
        (12, to_second_order, "xla"),
        (13, to_second_order, None),
        (14, to_second_order, "reference"),
    ],
)
def test_values_and_derivatives(request, x64, seed, transform, implementation):
    """`None` is the scan that a GPU takes in float64."""
    if implementation is None:
        request.getfixturevalue("hopper")
    run, args, _, _ = random_steps.draw(seed, smooth=transform is to_second_order)  # `custom_vjp` has no `jvp`.
    fast = jaxgru.accelerate(run, strict=True, implementation=implementation)
    assert "is rewritten" in fast.explain(*args)[0].reason
    if implementation is None and transform is to_second_order and not jaxgru._compat.OWN_PRIMITIVES:
        pytest.skip("this jax drops the step's `custom_jvp` rule from the GPU's scan, as from the user's")
    if transform is to_second_order:
        # Before jax 0.12, a scan there drops a `custom_jvp` rule, which a Python loop keeps.
        run = jax.disable_jit()(run)
    assert_close(transform(fast, args), transform(run, args), 1e-10)


@pytest.mark.parametrize("seed", [3, 19])
def test_a_near_miss_computes_the_same(x64, seed):
    run, args, miss, _ = random_steps.draw(seed)
    with pytest.warns(UserWarning, match=miss):
        assert_same(jaxgru.accelerate(run, implementation="xla"), run, *args, limit=0)
