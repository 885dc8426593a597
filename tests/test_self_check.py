"""On a card or a jax that the GPU tests have not run on, faulty kernels give way to the scan."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

import jaxgru
from jaxgru import __main__ as program
from jaxgru import _devices
from jaxgru._cells import equations
from jaxgru._gpu import self_check, toolkit
from tests.problems import GRU, assert_close, draw, expected, pull_back, stack, tolerance

ROOT = Path(__file__).parents[1]
KERNELS = "jaxgru._gpu.kernels"


@pytest.fixture
def unchecked(monkeypatch):
    monkeypatch.setattr(self_check, "_failures", {})
    monkeypatch.setattr(self_check, "TESTED", set())
    self_check._both.clear_cache()
    yield
    self_check._both.clear_cache()


def install(monkeypatch, folder, *files):
    """A CUDA toolkit with only these files, and no other on the machine."""
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).touch()
    monkeypatch.setattr(toolkit, "roots", lambda: [folder])
    monkeypatch.setenv("PATH", "")


@pytest.fixture
def card(launches, unchecked, monkeypatch, tmp_path):
    """The CPU passes for an untested card with stand-in kernels, and the check has one sequence and one step."""
    cpu, errors = jax.devices("cpu")[0], self_check.errors
    monkeypatch.setattr(_devices, "locate", lambda _: SimpleNamespace(platform="gpu", compute_capability="9.0"))
    monkeypatch.setattr(self_check, "errors", lambda cases, _, implementation: errors(cases, cpu, implementation))
    monkeypatch.setattr(self_check, "_SIZES", [(2, 2, 2, 2), (1, 2, 2, 2)])
    monkeypatch.setattr(self_check, "_EXACT_SIZES", (2, 3, 2, 2))
    install(monkeypatch, tmp_path, "bin/ptxas", "nvvm/libdevice/libdevice.10.bc")


def spoil(monkeypatch, name, change):
    __import__(KERNELS)
    right = getattr(sys.modules[KERNELS], name)
    monkeypatch.setattr(sys.modules[KERNELS], name, lambda *args: jax.tree.map(change, right(*args)))


def refuse(_):
    raise RuntimeError("no such\ninstruction")


def assert_takes_the_scan(cause, limit=1e-5):
    """With one warning, right results, and the cause in `explain`."""
    problem = draw(GRU)
    with pytest.warns(RuntimeWarning, match=cause) as caught:
        got = jax.jit(partial(pull_back, GRU.layer))(problem)
    assert len(caught) == 1
    assert_close(got, expected(problem), limit)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        implementation, reason = jaxgru.explain(problem.params, problem.xs)
    assert (implementation, reason in str(caught[0].message)) == ("xla", True)


def test_right_kernels_are_checked_once_from_inside_any_transform(card, launches):
    problems = stack([draw(GRU, seed=seed) for seed in range(2)])
    with jax.default_matmul_precision("bfloat16"), jax.transfer_guard("disallow"), jax.checking_leaks():
        jax.jit(jax.vmap(partial(pull_back, GRU.layer))).lower(problems)
    check = [
        ("forward_saving", 1, 2),
        ("backward", 1, 2),
        ("forward", 1, 2),
        ("forward_saving", 1, 3),
        ("backward", 1, 3),
    ]
    assert launches == [*check, ("forward_saving", 2, 4), ("backward", 2, 4)]
    launches.clear()
    jax.jit(GRU.layer).lower(*draw(GRU)[:3])
    assert launches == [("forward", 1, 4)]


def test_threads_share_one_check(card, launches):
    params, _, xs, *_ = draw(GRU)
    with ThreadPoolExecutor(4) as pool:
        choices = list(pool.map(lambda _: jaxgru.explain(params, xs).implementation, range(4)))
    assert (choices, len(launches)) == (["pallas"] * 4, 5)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("backward", lambda x: x * 1.01, r"off by 1.0e-02 on a GRU with \(T, B, I, H\) = \(2,"),
        ("backward", lambda x: x * 1.0001, r"off by 1.8e-04 on a GRU with .* at the highest precision"),
        ("forward", lambda x: x * float("nan"), r"off by nan on a GRU with \(T, B, I, H\) = \(1,"),
        ("forward_saving", refuse, "because the kernels raised RuntimeError: no such instruction"),
    ],
    ids=["gradient", "inexact", "nan", "raises"],
)
def test_a_kernel_made_wrong(card, monkeypatch, name, change, cause):
    spoil(monkeypatch, name, change)
    assert_takes_the_scan(cause)


def test_without_libdevice_nothing_is_launched(card, launches, monkeypatch, tmp_path):
    install(monkeypatch, tmp_path / "other", "bin/ptxas")
    assert_takes_the_scan("libdevice was not found")
    with pytest.raises(ValueError, match="libdevice was not found"):
        GRU.layer(*draw(GRU)[:3], implementation="pallas")
    assert not launches


def test_the_first_folder_for_libdevice_decides(monkeypatch, tmp_path):
    (tmp_path / "nvvm/libdevice").mkdir(parents=True)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert f"is not in {tmp_path}" in toolkit.missing_libdevice()
    (tmp_path / "nvvm/libdevice/libdevice.10.bc").touch()
    assert toolkit.missing_libdevice() is None


@pytest.mark.parametrize(
    ("capability", "processors", "assembler", "checked"),
    [("9.0", 132, True, False), ("9.0", 132, False, True), ("9.0", 78, True, True), ("8.0", 132, True, True)],
)
def test_only_a_tested_card_with_its_compiler_skips_the_check(
    unchecked, monkeypatch, tmp_path, capability, processors, assembler, checked
):
    install(monkeypatch, tmp_path, "nvvm/libdevice/libdevice.10.bc", *["bin/ptxas"] * assembler)
    monkeypatch.setattr(self_check, "TESTED", {("9.0", 132, jax.__version__)})
    monkeypatch.setattr(self_check, "errors", lambda *_: refuse(None))
    device = _devices.Device("gpu", "a card", _devices.ARCHITECTURES["sm_80"], processors)
    with warnings.catch_warnings(record=True, action="always") as caught:
        cause = self_check.failure(SimpleNamespace(platform="gpu", compute_capability=capability), device)
    assert (cause is not None, len(caught)) == (checked, checked)
    assert ("ptxas was not found" in str(cause)) == (not assembler)


@pytest.mark.parametrize("architecture", _devices.ARCHITECTURES)
@pytest.mark.parametrize("cell", [equations.GRU, equations.LSTM], ids=["gru", "lstm"])
def test_the_cases_reach_every_kind_of_kernel(hopper, architecture, cell):
    def kinds(cases):
        return set().union(*(case.kinds(device) for case in cases))

    device, sizes = _devices.Device.typical(architecture), [2**n for n in range(2, 13)]
    many = [self_check.Case(cell, steps, rows, h, h) for steps in (1, 64, 512) for rows in sizes for h in sizes]
    assert kinds(self_check.cases(device, cell)) == kinds(many)
    names = {"warp", "cluster", "global", "PerStep", "FusedStep", "LargeStep", "skipping", "narrowing", "matmuls"}
    assert {kind.split()[0] for kind in kinds(many)} == names
    checked = [kernel for case in self_check.cases(device, cell) if not case.exact for kernel in case.kernels(device)]
    between_blocks = {kernel.exchange for kernel in checked if getattr(kernel, "blocks", 1) > 1}
    assert between_blocks == ({"warp", "cluster", "global"} if device.clusters else {"global"})


def run_program(monkeypatch, capsys, *args):
    monkeypatch.setattr(sys, "argv", ["jaxgru", *args])
    return program.main(), capsys.readouterr().out


def test_the_program_reports_checks_and_times(monkeypatch, capsys):
    monkeypatch.setitem(program.TIMED, "cpu", [(3, 2, 4)])
    status, output = run_program(monkeypatch, capsys)
    assert (status, output.count(" ok\n")) == (0, 4)
    for words in (f"jax {jax.__version__}", "Implementation: xla: the kernels need", "(3, 2, 4): jaxgru", "passed"):
        assert words in output


@pytest.mark.filterwarnings("ignore:jaxgru takes the scan")
def test_the_program_fails_with_a_wrong_kernel(card, monkeypatch, capsys):
    monkeypatch.setattr(self_check, "_SIZES", [(1, 2, 2, 2)])
    spoil(monkeypatch, "forward", lambda x: x * 1.01)
    status, output = run_program(monkeypatch, capsys)
    assert (status, output.count("1.0e-02 FAILED")) == (1, 2)
    assert "Implementation: xla: the kernels are off by" in output


def python(*args, **environment):
    return subprocess.run(
        [sys.executable, *args], env=os.environ | environment, cwd=ROOT, capture_output=True, text=True
    )


@pytest.mark.gpu
def test_the_check_passes_on_the_card(unchecked):
    problem = draw(GRU)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert "mosaic_gpu" in jax.jit(partial(pull_back, GRU.layer)).lower(problem).as_text()
    assert list(self_check._failures.values()) == [None]


@pytest.mark.gpu
def test_a_kernel_made_wrong_on_the_card(unchecked, monkeypatch):
    monkeypatch.setattr(self_check, "_SIZES", [(3, 3, 8, 40)])
    spoil(monkeypatch, "backward", lambda x: x * 1.01)
    jax.clear_caches()
    assert_takes_the_scan("off by", tolerance("pallas"))
    jax.clear_caches()


@pytest.mark.gpu
def test_libdevice_absent_on_the_card(tmp_path):
    """XLA finds its own copy by another route, so a program without the kernels still works."""
    (tmp_path / "nvvm/libdevice").mkdir(parents=True)
    code = "import jax, jaxgru; p = jaxgru.init_gru(jax.random.key(0), 4, 4)\n"
    code += "for t in 2, 3: print(jax.jit(jaxgru.gru)(p, None, jax.numpy.ones((t, 1, 4)))[1].shape)"
    root = next(root for root in toolkit.roots() if (root / "nvvm/libdevice").is_dir())
    result = python("-c", code, CUDA_HOME=str(tmp_path), CUDA_ROOT=str(root))
    assert (result.returncode, result.stdout) == (0, "(2, 1, 4)\n(3, 1, 4)\n"), result.stderr
    assert result.stderr.count("libdevice is not in") == 1


@pytest.mark.gpu
def test_the_program_passes_on_the_card():
    result = python("-m", "jaxgru", "--no-timing")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Implementation: pallas" in result.stdout
    assert "Errors of the kernels" in result.stdout
