"""A stack whose layers overlap: each starts as soon as the one below has finished its first chunk of time.

A small layer leaves most of a card idle, so several take little longer than one if they share a launch. Each such call
is a *tick*, in which every layer is a set of weights under `vmap`. Three layers take four chunks in six ticks:

    tick       0   1   2   3   4   5
    layer 2    .   .   0   1   2   3
    layer 1    .   0   1   2   3   .
    layer 0    0   1   2   3   .   .

A dot is an *idle slot*: the layer runs on zeros, and its results are dropped. So all ticks have the same shapes, and
one set of kernels is compiled for them.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxgru import _compat, _dispatch, _patches
from jaxgru._api import layout
from jaxgru._api.calls import CheckedCall
from jaxgru._api.layout import Arguments, LayerPlan, Masked
from jaxgru._cell.problem import Arrays, floats_as
from jaxgru._dispatch import Explanation
from jaxgru._gpu import overlap_costs
from jaxgru._params import Params
from jaxgru._run import meshes

_Scales = Sequence[Array | None]


def chunks_for(calls: Sequence[CheckedCall]) -> int | None:
    """In how many chunks these layers should overlap, or `None` if they should not.

    An idle slot adds zero to each gradient only if the cell's slopes are finite, which the caller must see to.
    """
    if len(calls) < 2:
        return None
    spec = calls[-1].plan.spec
    if spec.implementation != "pallas" or spec.remat or spec.problem.steps <= 1 or spec.problem.rows == 0:
        return None
    examples = _compat.examples_under_vmap()
    if jax.export.is_symbolic_dim(examples) or examples == 0:
        return None
    if not all(_can_share_a_launch(call, calls[-1]) for call in calls):
        return None
    return overlap_costs.chunks_for(replace(spec.problem, sets=examples), len(calls), spec.device)


def _can_share_a_launch(call: CheckedCall, top: CheckedCall) -> bool:
    """Whether a layer is like the top one, once any narrower inputs are padded."""
    problem = call.plan.spec.problem
    features = top.plan.spec.problem.features
    if problem.features is None or features is None or problem.features > features:
        return False
    padded = replace(call.plan.spec, problem=replace(problem, features=features))
    return padded == top.plan.spec and _has_each_field(call.arguments.params) == _has_each_field(top.arguments.params)


def _has_each_field(params: Params) -> list[bool]:
    return [x is not None for x in params]


def explanation(calls: Sequence[CheckedCall], chunks: int) -> Explanation:
    """That of each of these layers, which names the kernel of a tick."""
    spec = calls[-1].plan.spec
    tick = replace(spec.problem, sets=len(calls), steps=spec.problem.steps // chunks)
    reason = _dispatch.decide(tick, spec.device, "pallas").reason
    return Explanation("pallas", f"{reason}; {len(calls)} layers overlap, in chunks of {tick.steps} steps")


@_patches.jit(static_argnums=(0, 1))
def run(plan: LayerPlan, chunks: int, layers: list[Arguments], input_scales: _Scales) -> tuple[list[Arrays], Array]:
    """Each layer's last state, and the top layer's outputs.

    Args:
        plan: That of the top layer.
        layers: Each layer's arguments. All have the stack's `xs`, which only the first layer reads.
        input_scales: For each layer, any factors of dropout for its inputs.
    """

    def specs() -> tuple[Any, Any]:
        of_arguments, (of_rows, of_steps) = layout.partition_specs(plan, layers[0].xs)
        return ([of_arguments] * len(layers), of_steps), (of_rows, of_steps)

    with layout.named_scope(plan):
        return meshes.over_explicit_axes(functools.partial(_in_ticks, plan, chunks), (layers, input_scales), specs)


def _in_ticks(
    plan: LayerPlan, chunks: int, layers: list[Arguments], input_scales: _Scales
) -> tuple[list[Arrays], Array]:
    problem = plan.spec.problem
    time_axis = plan.time_axis
    assert time_axis is not None
    order = -1 if plan.spec.reverse else 1

    def in_chunks(x: Array | None) -> list[Any]:
        """The chunks in the order in which they are run."""
        return [None] * chunks if x is None else jnp.split(x, chunks, time_axis)[::order]

    bottom = layout.masked(plan, layers[0])
    resets = in_chunks(bottom.reset)
    valids = in_chunks(bottom.valid)
    scales = list(map(in_chunks, input_scales))
    # The gradients add up over the ticks in the state's dtype, and the states pass from tick to tick in it.
    params = _stacked([floats_as(_with_padded_w_ih(plan, layer), problem.state_dtype) for layer in layers])
    states = [_first_state(plan, layer, bottom.xs) for layer in layers]
    # The chunks that are ready for each layer, and last those of the stack's outputs.
    ready = [in_chunks(_padded(plan, bottom.xs.astype(problem.dtype), axis=-1)), *([] for _ in layers)]

    def slot(layer: int, chunk: int) -> Masked:
        """A layer's arguments for one chunk, except its parameters."""
        xs = ready[layer][chunk]
        if (scale := scales[layer][chunk]) is not None:
            xs = (xs.astype(scale.dtype) * scale).astype(xs.dtype)
        return Masked(None, states[layer], xs, resets[chunk], valids[chunk], layers[layer].dropout_scale)  # type: ignore[arg-type]

    idle = jax.tree.map(jnp.zeros_like, slot(0, 0))
    for tick in range(chunks + len(layers) - 1):
        busy = [layer for layer in range(len(layers)) if 0 <= tick - layer < chunks]
        slots = [slot(layer, tick - layer) if layer in busy else idle for layer in range(len(layers))]
        last, ys = _tick(plan, _stacked(slots)._replace(params=params))
        last_of_each = list(zip(*map(jnp.unstack, last), strict=True))
        ys_of_each = jnp.unstack(ys)
        for layer in busy:
            states[layer] = last_of_each[layer]
            ready[layer + 1].append(ys_of_each[layer])

    final = [_in_the_carrys_dtypes(state, layer) for state, layer in zip(states, layers, strict=True)]
    return final, jnp.concatenate(ready[-1][::order], time_axis)


@_patches.jit(static_argnums=(0,))
def _tick(plan: LayerPlan, slots: Masked) -> layout.Result:
    """This function is jitted so that JAX traces and lowers it once for all ticks."""
    return jax.vmap(functools.partial(layout.run, plan))(slots)


def _stacked(trees: Sequence[Any]) -> Any:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)


def _padded(plan: LayerPlan, x: Array, axis: int) -> Array:
    """`x` with zeros along its axis of features, up to the width of the top layer's inputs."""
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, (plan.spec.problem.features or 0) - x.shape[axis])
    return jnp.pad(x, padding)


def _with_padded_w_ih(plan: LayerPlan, layer: Arguments) -> Params:
    assert layer.params.w_ih is not None
    return layer.params._replace(w_ih=_padded(plan, layer.params.w_ih, axis=0))


def _first_state(plan: LayerPlan, layer: Arguments, xs: Array) -> Arrays:
    """The layer's carry, or else its initial state for each row of `xs`."""
    batch = [size for axis, size in enumerate(xs.shape[:-1]) if axis != plan.time_axis]
    state = layout.initial_state(plan, layer.params) if layer.carry is None else layer.carry
    return tuple(jnp.broadcast_to(x.astype(plan.spec.problem.state_dtype), (*batch, x.shape[-1])) for x in state)


def _in_the_carrys_dtypes(state: Arrays, layer: Arguments) -> Arrays:
    if layer.carry is None:
        return state
    return tuple(x.astype(given.dtype) for x, given in zip(state, layer.carry, strict=True))
