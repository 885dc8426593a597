"""The scan that takes tangents through time. Its transpose is the backward scan."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxgru import _compat, _patches
from jaxgru._cell.cell import Extra, Extras
from jaxgru._cell.problem import Arrays, Gradients, Inputs, Linearized, Outputs, Residuals, Spec, Weights, floats_as
from jaxgru._xla import scans
from jaxgru._xla.cpu import chunks, gates, stages
from jaxgru._xla.cpu.stored import Stored, residuals_from, storing_activations


# This function and the next are jitted because `checkify` fails on an index that stands bare in a `jax.checkpoint`.
@_patches.jit(static_argnums=())
def _at_step(stored: Stored, t: Array) -> Stored:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, t, keepdims=False), stored)


@_patches.jit(static_argnums=(0,))
def _entering(reverse: bool, first: Array, all_leaving: Array, leaving: Array, times: Array) -> Array:
    """A state as it enters each step of a chunk, from that state as it leaves those steps, and as it leaves all."""
    steps = all_leaving.shape[0]
    if leaving.shape[0] != steps:
        start, end = (times[-1], steps - 1) if reverse else (times[0], 0)
        before = jnp.where(start == end, start, start + 1 if reverse else start - 1)
        first = jnp.where(start == end, first, all_leaving[before])
    return jnp.concatenate([leaving[1:], first[None]] if reverse else [first[None], leaving[:-1]])


def _whole_tile(tangent: Array | None, extra: Extra) -> Array | None:
    """The gradient of a flag is a whole tile, so its tangent must be one too."""
    return None if tangent is None else jnp.broadcast_to(tangent, (tangent.shape[0], extra.width))


def run(
    spec: Spec, length: int, weights: Weights, inputs: Inputs, stored: Stored, dweights: Weights, dinputs: Inputs
) -> Outputs:
    """The outputs' tangents, in chunks of `length` steps. Among those of the weights and inputs, `None` is zero."""
    storing = storing_activations(spec.cell)
    spec = spec.with_cell(storing.cell)
    cell = spec.cell
    multiply = stages.multiplying_by(spec, weights.w_hh, backward=True)
    groups = gates.groups_of(cell, weights, dweights)

    def residuals_at(state: Arrays, stored_now: Stored, per_step: Arrays) -> Residuals:
        return residuals_from(storing, state, stored_now, Extras(per_step, inputs.extras.constants))

    @functools.partial(jax.checkpoint, prevent_cse=False)  # Or a scan of its own would store the slopes first.
    def step(dstate: Arrays, now: tuple[Any, ...]) -> tuple[Arrays, Arrays]:
        t, state, per_step, dper_step, dgroups = now
        stored_now = _at_step(stored._replace(state=()), t)  # As inputs of this scan, they would be copied first.
        dextras = Extras(tuple(map(_whole_tile, dper_step, cell.extras.per_step)), dinputs.extras.constants)
        at = Linearized(
            residuals=residuals_at(state, stored_now, per_step),
            extras=Extras(per_step, inputs.extras.constants),
            linear=Gradients(dstate, dextras, None, gates.as_gates(cell, groups, dgroups, state[0])),
        )
        results = scans.tangent_step(spec, weights.w_hh, at, multiply)
        return results.carry, floats_as(results.ys, inputs.xs.dtype)

    @functools.partial(jax.checkpoint, prevent_cse=False)  # Or the operands would be stored for all of time.
    def chunk(dstate: Arrays, sequences: tuple[Any, ...]) -> tuple[Arrays, Arrays]:
        times, xs, dxs, per_step, dper_step, stored_here = floats_as(sequences, inputs.carry[0].dtype)
        each_state = zip(inputs.carry, stored.state, stored_here.state, strict=True)
        states = tuple(_entering(spec.reverse, *of_one_state, times) for of_one_state in each_state)
        operands = jax.vmap(residuals_at)(states, stored_here, per_step).operands
        dgroups = [gates.tangent(spec, group, xs, dxs, operands) for group in groups]
        return lax.scan(step, dstate, (times, states, per_step, dper_step, dgroups), reverse=spec.reverse)

    dfirst = tuple(_compat.zeros_like(x) if d is None else d for x, d in zip(inputs.carry, dinputs.carry, strict=True))
    sequences = chunks.times(inputs), inputs.xs, dinputs.xs, inputs.extras.per_step, dinputs.extras.per_step, stored
    return Outputs(*chunks.scan(chunk, dfirst, sequences, length, spec.reverse))
