"""With a sharded batch, JAX's persistent compilation cache finds the same call again, and never a different one."""

import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import AxisType

import jaxgru
from jaxgru._transforms import lowering
from tests.problems import GRU, assert_close, draw, expected, pull_back
from tests.test_sharding import RESULT_SPECS, SPECS, mesh_of, place, shares

FLAG = "jax_remove_custom_partitioning_ptr_from_cache_key"


@pytest.fixture
def configure():
    """`configure(name, value)` sets one of JAX's options until the test ends."""
    before = {}

    def update(name, value):
        before.setdefault(name, jax.config.values[name])
        jax.config.update(name, value)

    yield update
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.fixture
def entries(launches, configure, tmp_path):
    """Turns the cache on. `entries()` counts the compiled programs in it that are named `program`."""
    configure("jax_compilation_cache_dir", str(tmp_path))
    configure("jax_persistent_cache_min_compile_time_secs", 0)
    compilation_cache.reset_cache()
    yield lambda: len(list(tmp_path.glob("jit_program-*-cache")))
    compilation_cache.reset_cache()


def layer(problem, **options):
    return GRU.layer(*problem[:4], **options)


def leaky(problem, *, leak, scan=jaxgru.scan):
    """A derived cell, whose program holds `leak` as a constant."""
    w_ih, w_hh = problem.params.w_ih[:, :5], problem.params.w_hh[:, :5]

    def step(h, x):
        h = leak * h + jnp.tanh(x @ w_ih + h @ w_hh)
        return h, h

    return scan(step, problem.carry, problem.xs)


# Each call, and the same in a plain scan.
LAYER_OPTIONS = [
    {},
    {"reverse": True},
    {"fast_activations": True},
    {"activation_fn": jnp.sin},
    {"activation_fn": jax.nn.soft_sign},
    {"precision": "highest"},
]
CALLS = [
    *((partial(layer, **options), partial(layer, **options, implementation="reference")) for options in LAYER_OPTIONS),
    *((partial(leaky, leak=leak), partial(leaky, leak=leak, scan=lax.scan)) for leak in (0.5, 0.50001)),
]


def jitted(call):
    """Under one name, as the name is part of the key."""

    def program(problem):
        return call(problem)

    return jax.jit(program)


def sharded_problem(kind=AxisType.Auto):
    return place(draw(GRU, rows=8), SPECS, mesh_of(jax.devices("cpu"), kind))


def test_with_the_flag_each_call_has_one_entry_of_its_own(entries, launches, configure):
    configure(FLAG, True)
    wanted = [jax.jit(plain)(draw(GRU, rows=8)) for _, plain in CALLS]
    for count, (call, _) in enumerate(CALLS):
        assert_close(jitted(call)(sharded_problem()), wanted[count], 1e-5)
        assert entries() == count + 1
    assert launches == [("forward", 1, 2)] * len(CALLS)

    jax.clear_caches()
    launches.clear()
    for (call, _), result in zip(CALLS, wanted, strict=True):
        assert_close(jitted(call)(sharded_problem()), result, 1e-5)
    assert entries() == len(CALLS)
    assert not launches  # XLA asks for a device's launch only when it compiles.


def test_without_their_labels_two_calls_would_share_an_entry(entries, configure, monkeypatch):
    configure(FLAG, True)
    monkeypatch.setattr(lowering, "_identity", lambda *_: "the same")
    for reverse in (False, True):
        jitted(partial(layer, reverse=reverse))(sharded_problem())
    assert entries() == 1


@pytest.mark.parametrize("form", ["explicit", "shard_map"])
def test_these_forms_need_no_flag(entries, launches, form):
    run, problem = partial(pull_back, GRU.layer), sharded_problem(AxisType.Explicit)
    if form == "shard_map":
        mesh = mesh_of(jax.devices("cpu"), AxisType.Auto)
        run, problem = jax.shard_map(run, mesh=mesh, in_specs=(SPECS,), out_specs=RESULT_SPECS), sharded_problem()
    for _ in range(2):
        jax.clear_caches()
        assert "CustomSPMDPartitioning" not in jitted(run).lower(problem).as_text()
        assert_close(jitted(run)(problem), expected(draw(GRU, rows=8)), 1e-5)
    assert (entries(), shares(launches)) == (1, {(1, 2)})


def labels():
    """Those of the forward and backward passes, of a layer with a user's activation and of a derived cell."""

    def loss(params, problem):
        problem = problem._replace(params=params)
        return layer(problem, activation_fn=jax.nn.soft_sign)[1].sum() + leaky(problem, leak=0.5)[1].sum()

    problem = sharded_problem()
    lowered = jax.jit(jax.grad(loss)).trace(problem.params, problem).lower(lowering_platforms=("cuda",))
    return sorted(set(re.findall(r'jaxgru_call = "(\w+)"', lowered.as_text())))


def test_another_process_gives_the_same_labels(launches, monkeypatch):
    monkeypatch.setattr(lowering, "KERNEL_PLATFORM", "cuda")
    code = """
import jax, jaxgru._dispatch, tests.test_compilation_cache as test
jax.config.update("jax_num_cpu_devices", 4)
jaxgru._dispatch.OLDEST_KERNEL_JAX = (0,)
print(*test.labels())
"""
    variables = os.environ | {"JAXGRU_TARGET": "sm_90", "JAX_PLATFORMS": "cpu", "PYTHONHASHSEED": "7"}
    result = subprocess.run(
        [sys.executable, "-c", code], env=variables, cwd=Path(__file__).parents[1], capture_output=True, text=True
    )
    assert len(labels()) == 4
    assert result.stdout.split() == labels(), result.stderr
