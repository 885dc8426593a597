"""A batch that is split over four host devices stays split: the only collectives sum the parameters' gradients."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.problems import GRU, Problem, assert_close, draw, expected, in_float64, pull_back, stack, stepwise, tolerance

pytestmark = pytest.mark.skipif(jax.__version_info__ < (0, 9), reason="written for the meshes of jax 0.9")

ROWS, STEPS = P("data"), P(None, "data")
SPECS = Problem(P(), ROWS, STEPS, STEPS, ROWS, (ROWS, STEPS))
RESULT_SPECS = (ROWS, STEPS), (P(), ROWS, STEPS)


@pytest.fixture(params=["reference", "xla", "stand-in", pytest.param("pallas", marks=pytest.mark.gpu)])
def split(request):
    """An implementation, the devices, and a check of what each launch saw. A GPU is a mesh of one."""
    seen = request.getfixturevalue("launches") if request.param == "stand-in" else None

    def saw(sets, rows):
        assert seen is None or shares(seen) == {(sets, rows)}

    devices = jax.devices()[:1] if request.param == "pallas" else jax.devices("cpu")
    return request.param.replace("stand-in", "pallas"), devices, saw


def shares(launches):
    return {launch[1:] for launch in launches}


def mesh_of(devices, kind):
    return jax.make_mesh((len(devices),), ("data",), (kind,), devices=devices)


def place(tree, specs, mesh):
    return jax.tree.map(lambda spec, part: jax.device_put(part, NamedSharding(mesh, spec)), specs, tree)


def run_compiled(function, problem, shared_rows=1):
    """The results, once it is checked that no collective carries an array with a time or batch axis.

    What `vmap` shares between the devices may be summed over them before it is summed over its `shared_rows`.
    """
    compiled = jax.jit(function).lower(problem).compile()
    text = compiled.as_text()
    assert not re.search("all-gather|all-to-all|collective-permute|reduce-scatter", text)
    for result in re.findall(r"= (.*?) all-reduce(?:-start)?\(", text):
        sizes = {int(n) for shape in re.findall(r"\[(.*?)\]", result) for n in shape.split(",") if n}
        assert all(n in (1, 3, shared_rows) or n % 5 == 0 for n in sizes), result
    return compiled(problem)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_jit(cell, split, kind):
    (implementation, devices, saw), problem = split, draw(cell, rows=8)
    mesh = mesh_of(devices, kind)
    got = run_compiled(partial(pull_back, cell.layer, implementation=implementation), place(problem, SPECS, mesh))
    assert_close(got, expected(problem), tolerance(implementation))
    assert got[0][1].sharding.is_equivalent_to(NamedSharding(mesh, STEPS), 3)
    saw(1, 2)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("variant", ["steps", "remat"])
def test_jit_under_set_mesh(split, kind, variant):
    implementation, devices, saw = split
    problem = draw(GRU, rows=8).without("lengths", *["carry"] * (variant == "remat"))
    layer, mesh = stepwise(GRU) if variant == "steps" else partial(GRU.layer, remat=True), mesh_of(devices, kind)
    with jax.set_mesh(mesh):
        got = run_compiled(partial(pull_back, layer, implementation=implementation), place(problem, SPECS, mesh))
    assert_close(got, expected(problem), tolerance(implementation))
    saw(1, 2)


@pytest.mark.parametrize("kinds", [(AxisType.Auto,) * 2, (AxisType.Explicit,) * 2, (AxisType.Explicit, AxisType.Auto)])
def test_a_mesh_with_a_second_axis(launches, kinds):
    problem, mesh = draw(GRU, rows=8), jax.make_mesh((2, 2), ("data", "model"), kinds, devices=jax.devices("cpu"))
    got = run_compiled(partial(pull_back, GRU.layer), place(problem, SPECS, mesh))
    assert_close(got, expected(problem), 1e-5)
    assert shares(launches) == ({(1, 4)} if len(set(kinds)) == 1 else set())


def test_a_batch_that_is_split_inside_jit(launches):
    problem, mesh = (
        draw(GRU, rows=8),
        jax.make_mesh((2, 2), ("model", "data"), (AxisType.Auto,) * 2, devices=jax.devices("cpu")),
    )
    shardings = jax.tree.map(partial(NamedSharding, mesh), SPECS)
    got = run_compiled(lambda problem: pull_back(GRU.layer, lax.with_sharding_constraint(problem, shardings)), problem)
    assert_close(got, expected(problem), 1e-5)
    assert shares(launches) == {(1, 4)}


def test_split_weights_are_gathered_for_the_kernels(launches):
    problem, mesh = draw(GRU, rows=8, hidden=4), mesh_of(jax.devices("cpu"), AxisType.Auto)
    specs = SPECS._replace(params=GRU.params(P(None, "data"), P("data"), P("data"), P(), P()))
    assert_close(jax.jit(partial(pull_back, GRU.layer))(place(problem, specs, mesh)), expected(problem), 1e-5)
    assert launches


@pytest.mark.parametrize("steps", [False, True], ids=["sequence", "steps"])
def test_shard_map(cell, split, steps):
    (implementation, devices, saw), problem = split, draw(cell, rows=8).without(*["lengths"] * steps)
    mesh = mesh_of(devices, AxisType.Auto)
    run = partial(pull_back, stepwise(cell) if steps else cell.layer, implementation=implementation)
    run = jax.shard_map(run, mesh=mesh, in_specs=(SPECS,), out_specs=RESULT_SPECS, check_vma=True)
    assert_close(run_compiled(run, place(problem, SPECS, mesh)), expected(problem), tolerance(implementation))
    saw(1, 2)


def test_pmap(cell, split):
    implementation, devices, saw = split
    problems = [draw(cell, seed=seed)._replace(params=draw(cell).params) for seed in range(len(devices))]

    def gradient(problem):
        return lax.psum(pull_back(cell.layer, problem, implementation=implementation)[1][0], "data")

    got = jax.pmap(gradient, "data", devices=devices)(stack(problems))
    wanted = jax.tree.map(lambda *ds: np.stack([sum(ds)] * len(ds)), *(expected(p)[1][0] for p in problems))
    assert_close(got, wanted, tolerance(implementation))
    saw(1, 4)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def test_vmapped_seeds_split_over_devices(split, kind):
    implementation, devices, saw = split
    problems, mesh = [draw(GRU, seed=seed) for seed in range(8)], mesh_of(devices, kind)
    run = jax.vmap(partial(pull_back, GRU.layer, implementation=implementation))
    with jax.set_mesh(mesh):
        got = run_compiled(run, place(stack(problems), ROWS, mesh))
    assert_close(got, stack([expected(problem) for problem in problems]), tolerance(implementation))
    saw(2, 4)


@pytest.mark.parametrize("order", ["vmap-of-grad", "grad-of-vmap"])
@pytest.mark.parametrize("field", ["params", "xs"])
def test_a_gradient_and_vmap_over_an_explicit_axis(split, order, field):
    """Only one argument is mapped, so the others have no such axis to be split along."""
    (implementation, devices, saw), problem = split, draw(GRU)
    many = stack([getattr(draw(GRU, seed=seed), field) for seed in range(8)])

    def gradients(many, params, implementation):
        def loss(one, params):
            p = problem._replace(params=params)._replace(**{field: one})
            return (GRU.layer(*p[:4], implementation=implementation)[1] * p.cotangents[1]).sum()

        if order == "vmap-of-grad":
            return jax.vmap(jax.grad(loss, (0, 1)), (0, None))(many, params)
        return jax.grad(lambda *args: jax.vmap(loss, (0, None))(*args).sum(), (0, 1))(many, params)

    mesh = mesh_of(devices, AxisType.Explicit)
    with jax.set_mesh(mesh):
        run = partial(gradients, implementation=implementation)
        got = run_compiled(lambda args: run(*args), place((many, problem.params), (ROWS, P()), mesh), shared_rows=4)
    assert_close(got, in_float64(gradients, many, problem.params), tolerance(implementation))
    saw(*((2, 4) if field == "params" else (1, 8)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("form", ["cpu", "hopper", "launches"])
def test_grad_through_a_shard_map_over_one_of_two_axes(request, form, kind):
    seen = None if form == "cpu" else request.getfixturevalue(form)
    problem, mesh = (
        draw(GRU, rows=8),
        jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=jax.devices("cpu")),
    )
    rows, steps = P(("data", "model")), P(None, ("data", "model"))

    def layer(params, carry, xs, reset, lengths):
        def run(*args):
            return GRU.layer(*args[:4], lengths=args[4])

        mapped = jax.shard_map(run, in_specs=tuple(SPECS[:5]), out_specs=(ROWS, STEPS), axis_names={"data"})
        return mapped(params, carry, xs, reset, lengths)

    with jax.set_mesh(mesh):
        placed = place(problem, Problem(P(), rows, steps, steps, rows, (rows, steps)), mesh)
        if kind == AxisType.Explicit and jax.__version_info__ < (0, 11):  # This `shard_map` gathers, whatever it maps.
            got = jax.jit(partial(pull_back, layer))(placed)
        else:
            got = run_compiled(partial(pull_back, layer), placed, shared_rows=2)
    assert_close(got, expected(problem), 1e-5)
    if form == "launches":
        assert shares(seen) == ({(1, 2)} if kind == AxisType.Explicit else set())


def test_without_shardy_the_default_takes_the_scan(launches, request):
    jax.config.update("jax_use_shardy_partitioner", False)
    request.addfinalizer(partial(jax.config.update, "jax_use_shardy_partitioner", True))
    problem, mesh = draw(GRU, rows=8), mesh_of(jax.devices("cpu"), AxisType.Auto)
    assert_close(jax.jit(partial(pull_back, GRU.layer))(place(problem, SPECS, mesh)), expected(problem), 1e-5)
    assert not launches
    with pytest.raises(ValueError, match="jax_use_shardy_partitioner is off"):
        jax.jit(partial(pull_back, GRU.layer, implementation="pallas"))(place(problem, SPECS, mesh))


def test_more_devices_than_the_default_backend_has(launches, monkeypatch):
    """As when GPUs hold the arrays, and the CPU is the default backend."""
    cpus = jax.devices("cpu")
    monkeypatch.setattr(jax, "devices", lambda: cpus[:1])
    problem = draw(GRU, rows=8)
    got = run_compiled(partial(pull_back, GRU.layer), place(problem, SPECS, mesh_of(cpus, AxisType.Auto)))
    assert_close(got, expected(problem), 1e-5)
    assert shares(launches) == {(1, 2)}
