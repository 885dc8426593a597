"""Planning a call while it is traced: what dispatch decides, if this machine is fit for it."""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from jaxgru import _compat, _devices, _dispatch, _patches
from jaxgru._cell.cell import Cell
from jaxgru._cell.problem import Implementation, Inputs, Outputs, Problem, Spec, Weights, promoted
from jaxgru._devices import Device
from jaxgru._dispatch import Decision, Explanation
from jaxgru._gpu import toolkit
from jaxgru._run import self_check
from jaxgru._run.solve import solve


def plan(
    problem: Problem, xs: object, implementation: Implementation | None, reverse: bool, remat: bool = False
) -> tuple[Spec, Decision]:
    """The static part of a call on `xs`, for `solve`, and the decision behind it."""
    requested = _dispatch.resolve_implementation(implementation)
    jax_device = _devices.locate(xs)
    device = _devices.describe(jax_device)
    decision = _dispatch.decide(problem, device, requested)
    if decision.forward is not None and (obstacle := _machines_obstacle(jax_device, device, requested)):
        decision = _dispatch.decide(problem, replace(device, obstacle=obstacle), requested)
    if implementation is None and requested not in (None, "pallas"):
        decision = decision._replace(reason="JAXGRU_IMPLEMENTATION asks for it")
    examples = _compat.examples_under_vmap() if device.platform == "cpu" else 1
    named = requested is not None
    return Spec(problem, decision.implementation, device, reverse, remat, named, examples=examples), decision


def _machines_obstacle(jax_device: jax.Device, device: Device, requested: Implementation | None) -> str | None:
    """What on this machine keeps a call from its kernel, if anything. A call that names the kernels is not checked."""
    on_a_card = jax_device.platform == "gpu"
    if on_a_card and requested is None:
        return self_check.failure(jax_device, device)
    if on_a_card or toolkit.plugin_is_loaded():
        return toolkit.prepare(_devices.compiled_for(jax_device, device))
    return None


def run_cell(
    cell: Cell,
    weights: Weights,
    inputs: Inputs,
    *,
    reverse: bool = False,
    precision: PrecisionLike = None,
    implementation: Implementation | None = None,
    sequence_dtype: DTypeLike,
) -> tuple[Outputs, Explanation]:
    """`plan` and `solve`, for arrays that have time first and one axis of rows."""
    steps, rows, features = inputs.xs.shape
    dtype = jnp.dtype(sequence_dtype)
    problem = Problem(
        cell=cell,
        steps=steps,
        rows=rows,
        features=None if weights.w_ih is None else features,
        dtype=dtype,
        state_dtype=promoted(dtype, inputs.carry, jnp.dtype("float32")),
        precision=_dispatch.resolve_precision(precision),
    )
    spec, decision = plan(problem, inputs.xs, implementation, reverse)
    return _solve_in_scope(spec, weights, inputs), decision.explanation


@_patches.jit(static_argnums=(0,))
def _solve_in_scope(spec: Spec, weights: Weights, inputs: Inputs) -> Outputs:
    with jax.named_scope(f"jaxgru_{spec.cell.name.lower()}"):
        return solve(spec, weights, inputs)
