"""From a layer's arrays in the caller's layout to the canonical problem, and back."""

import functools
import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jaxgru import _patches
from jaxgru._cell.cell import Extras
from jaxgru._cell.problem import Arrays, Inputs, Spec
from jaxgru._params import Params, initial_states, weights_of
from jaxgru._run import meshes
from jaxgru._run.solve import solve


class Arguments(NamedTuple):
    """A call's arrays, checked, in the caller's layout.

    Attributes:
        dropout_scale: Recurrent dropout's factor for each row and each unit of `h`.
    """

    params: Params
    carry: Arrays | None
    xs: Array
    reset: Array | None
    lengths: Array | None
    mask: Array | None
    dropout_scale: Array | None


class LayerPlan(NamedTuple):
    """A call's static part.

    Attributes:
        time_axis: That of `xs`, or `None` for a single step, which has none.
        reads_in_place, pairs: As in `Decision`.
    """

    spec: Spec
    time_axis: int | None
    reads_in_place: bool
    pairs: bool


class Masked(NamedTuple):
    """`Arguments`, with one mask of the valid steps in place of `lengths` and `mask`."""

    params: Params
    carry: Arrays | None
    xs: Array
    reset: Array | None
    valid: Array | None
    dropout_scale: Array | None


Result = tuple[Arrays, Array]  # the last state and the outputs


@_patches.jit(static_argnums=(0,))
def recurrence(plan: LayerPlan, arguments: Arguments) -> Result:
    return _on_each_device(plan, lambda one: [run(plan, masked(plan, one))], arguments)[0]


def each_direction(*calls: tuple[LayerPlan, Arguments]) -> list[Result]:
    """`recurrence` of a layer's one or two directions."""
    plan, forward = calls[0]
    reverse_plan, reverse = calls[-1]
    alike = plan.pairs and len(calls) == 2 and reverse_plan == plan._replace(spec=replace(plan.spec, reverse=True))
    if alike and jax.tree.map(jax.typeof, forward) == jax.tree.map(jax.typeof, reverse):
        return _in_one_launch(plan, forward, reverse)
    return [recurrence(*call) for call in calls]


@_patches.jit(static_argnums=(0,))
def _in_one_launch(plan: LayerPlan, forward: Arguments, reverse: Arguments) -> list[Result]:
    """The reverse direction is a second set of weights, which runs forward over the flipped sequences."""
    flip = functools.partial(jax.tree.map, lambda x: jnp.flip(x, plan.time_axis))

    def both(forward: Arguments, reverse: Arguments) -> list[Result]:
        first = masked(plan, forward)
        second = masked(plan, reverse)
        second = second._replace(xs=flip(second.xs), reset=flip(second.reset), valid=flip(second.valid))
        states, ys = jax.vmap(functools.partial(run, plan))(jax.tree.map(lambda *x: jnp.stack(x), first, second))
        return [(tuple(s[0] for s in states), ys[0]), (tuple(s[1] for s in states), flip(ys[1]))]

    return _on_each_device(plan, both, forward, reverse)


def _on_each_device(plan: LayerPlan, function: Callable[..., list[Result]], *calls: Arguments) -> list[Result]:
    def specs() -> tuple[Any, Any]:
        of_arguments, of_result = partition_specs(plan, calls[0].xs)
        return (of_arguments,) * len(calls), [of_result] * len(calls)

    with named_scope(plan):
        return meshes.over_explicit_axes(function, calls, specs)


def partition_specs(plan: LayerPlan, xs: Array) -> tuple[meshes.Specs, meshes.Specs]:
    """Those of a call's `Arguments` and of its `Result`. Only the batch axes stay split, as they are in `xs`."""
    split = [None if axis == plan.time_axis else s for axis, s in enumerate(jax.typeof(xs).sharding.spec[:-1])]
    steps = P(*split)
    rows = P(*(s for axis, s in enumerate(split) if axis != plan.time_axis))
    return Arguments(P(), rows, steps, steps, rows, steps, rows), (rows, steps)  # type: ignore[arg-type]


def named_scope(plan: LayerPlan) -> AbstractContextManager[Any]:
    return jax.named_scope(f"jaxgru_{plan.spec.cell.name.lower()}")


def masked(plan: LayerPlan, arguments: Arguments) -> Masked:
    """A padded step has no reset."""
    params, carry, xs, reset, lengths, mask, dropout_scale = arguments
    reset = None if reset is None else reset.astype(bool)
    valid = None if mask is None else mask.astype(bool)
    if lengths is not None and plan.time_axis is not None:
        with jax.numpy_dtype_promotion("standard"):
            steps = lax.broadcasted_iota(jnp.int32, xs.shape[:-1], plan.time_axis)
            within_length = steps < jnp.expand_dims(lengths, plan.time_axis)
        valid = within_length if valid is None else valid & within_length
    if reset is not None and valid is not None:
        reset = reset & valid
    return Masked(params, carry, xs, reset, valid, dropout_scale)


def initial_state(plan: LayerPlan, params: Params) -> Arrays:
    """One row's state where no carry is given: the learned one, or else zeros."""
    problem = plan.spec.problem
    pairs = zip(initial_states(params), problem.cell.states, strict=True)
    return tuple(jnp.zeros(width, problem.state_dtype) if state is None else state for state, width in pairs)


def run(plan: LayerPlan, arguments: Masked) -> Result:
    """One layer on one device."""
    axis = plan.time_axis
    if plan.reads_in_place and axis:  # The kernels take the axes of `vmap` where they lie.
        for_one_row = functools.partial(run, plan._replace(time_axis=axis - 1))
        return jax.vmap(for_one_row, [Masked(None, 0, 0, 0, 0, 0)])(arguments)  # type: ignore[arg-type]
    params, carry, xs, reset, valid, dropout_scale = arguments
    problem = plan.spec.problem

    def time_first(x: Array) -> Array:
        return x[None] if axis is None else jnp.moveaxis(x, axis, 0)

    steps, *batch, features = time_first(xs).shape
    rows = math.prod(batch)
    xs = time_first(xs).astype(problem.dtype).reshape(steps, rows, features)
    flags = tuple(time_first(mask).reshape(steps, rows, 1) for mask in (reset, valid) if mask is not None)
    constants = tuple(state for state in initial_states(params) if state is not None and reset is not None)
    if dropout_scale is not None:
        constants += (dropout_scale.reshape(rows, dropout_scale.shape[-1]),)
    if carry is None:
        start = initial_state(plan, params)
    else:
        start = tuple(state.reshape(rows, state.shape[-1]) for state in carry)

    last, (ys,) = solve(plan.spec, weights_of(params), Inputs(start, xs, Extras(flags, constants)))

    dtypes = [problem.state_dtype] * len(last) if carry is None else [state.dtype for state in carry]
    last = tuple(x.astype(dtype).reshape(*batch, x.shape[-1]) for x, dtype in zip(last, dtypes, strict=True))
    ys = ys.reshape(steps, *batch, ys.shape[-1])
    return last, ys[0] if axis is None else jnp.moveaxis(ys, 0, axis)
