"""In whole programs, XLA fuses no slice into any launch.

A fused slice hands the kernel a pointer into a larger buffer, which Mosaic refuses unless it is aligned to 256 bytes.
XLA fuses only slices whose size is a multiple of 256 bytes, so the sizes here are. Their offsets are not.
"""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree

import jaxgru
from tests.test_machine_code import needs_the_compiler

pytestmark = needs_the_compiler

OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def weights(features, hidden):
    return jax.eval_shape(partial(jaxgru.init_gru, jax.random.key(0), features, hidden))


def from_a_flat_vector(features, hidden):
    """The shape of a vector that holds three numbers and then a GRU's parameters, and the function that finds these."""
    zeros = jax.tree.map(jnp.zeros_like, weights(features, hidden))
    flat, unravel = ravel_pytree((jnp.zeros(3), zeros))
    return floats(flat.size), lambda flat: unravel(flat)[1]


def recomputed_on_later_steps():
    def loss(params, xs):
        return jnp.sum(jaxgru.gru(params, None, xs[1:], remat=True)[1] ** 2)

    return jax.grad(loss), weights(100, 128), floats(31, 8, 100)


def sliced_carry_and_outputs_in_a_buffer():
    def program(params, carries, xs, buffer):
        ys = jaxgru.gru(params, carries[1:17], xs)[1]
        return lax.dynamic_update_slice(buffer, ys, (1, 0, 0))

    return program, weights(8, 20), floats(18, 20), floats(16, 16, 8), floats(17, 16, 20)


def steps_in_an_outer_scan(rows, width):
    vector, unravel = from_a_flat_vector(width, width)

    def program(flat, carry, xs):
        step = partial(jaxgru.gru_step, unravel(flat))
        carry, _ = step(carry, xs[1])
        return lax.scan(step, carry, xs)

    return program, vector, floats(rows, width), floats(5, rows, width)


def wide_layer_from_a_flat_vector():
    vector, unravel = from_a_flat_vector(256, 1024)
    return (lambda flat, xs: jaxgru.gru(unravel(flat), None, xs[1:])), vector, floats(3, 4096, 256)


# Each program, and the kernels that it launches.
PROGRAMS = {
    "remat": (recomputed_on_later_steps, {"forward", "backward", "projection", "gradients"}),
    "buffer": (sliced_carry_and_outputs_in_a_buffer, {"forward"}),
    "steps": (partial(steps_in_an_outer_scan, 4, 64), {"step"}),
    "large steps": (partial(steps_in_an_outer_scan, 1024, 512), {"large_step"}),
    "wide": (wide_layer_from_a_flat_vector, {"narrow", "per_step_forward"}),
}


def launches(name):
    """The kernels that a program launches, and the fusions that XLA has put any of them in."""
    from tests.machine_code import compiled_for

    program, *args = PROGRAMS[name][0]()
    text = compiled_for("sm_80", program, args, OPTIONS).as_text()
    kernels = set(re.findall(r"jaxgru_gru_(\w+?)_mosaic_gpu", text))
    callers = [part.split("(")[0] for part in text.split("\n\n") if 'custom_call_target="mosaic_gpu_v2"' in part]
    return kernels, [caller for caller in callers if "fusion" in caller]


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_slice_is_fused_into_a_launch(name):
    assert launches(name) == (PROGRAMS[name][1], [])


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name != "remat"])
def test_without_the_barriers_a_slice_is_fused(monkeypatch, request, name):
    monkeypatch.setattr("jaxgru._gpu.lib.threads._in_own_buffers", lambda arrays: arrays)
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    _, fusions = launches(name)
    assert fusions
