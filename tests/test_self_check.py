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
from jaxgru._cell import equations
from jaxgru._gpu import fingerprint, toolkit
from jaxgru._gpu.persistent.in_cluster import InCluster
from jaxgru._run import check_cases, self_check, verdicts
from jaxgru._transforms.primitive import BACKWARD, FORWARD, FORWARD_SAVING
from tests.problems import GRU, assert_close, draw, expected, pull_back, stack, tolerance
from tests.test_toolkit import fake_toolkit

ROOT = Path(__file__).parents[1]


@pytest.fixture
def unchecked(monkeypatch, tmp_path):
    monkeypatch.setattr(self_check, "_failures", {})
    monkeypatch.setattr(self_check, "TESTED", set())
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    check_cases._both.clear_cache()
    toolkit.prepare.cache_clear()
    yield
    check_cases._both.clear_cache()
    toolkit.prepare.cache_clear()


def install(monkeypatch, folder, ptxas="13.0.88", libdevice=True):
    """A CUDA toolkit, and no other on the machine."""
    fake_toolkit(folder, ptxas, libdevice)
    monkeypatch.setattr(toolkit, "roots", lambda: [folder])
    monkeypatch.setattr(toolkit, "_plugin_roots", list)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDA_ROOT", raising=False)
    toolkit.prepare.cache_clear()


def jax_card(capability="9.0", cuda="cuda 13000"):
    client = SimpleNamespace(platform_version=cuda)
    return SimpleNamespace(platform="gpu", compute_capability=capability, local_hardware_id=3, client=client)


@pytest.fixture
def card(launches, unchecked, monkeypatch, tmp_path):
    """The CPU passes for an untested card with stand-in kernels, and the check has two sequences and one step.

    A child process would not have the stand-ins, so the card is one that a second process cannot use.
    """
    cpu, errors = jax.devices("cpu")[0], check_cases.errors
    monkeypatch.setattr(_devices, "locate", lambda _: jax_card())
    monkeypatch.setattr(self_check, "_in_a_child", lambda _: None)
    monkeypatch.setattr(check_cases, "errors", lambda cases, _, implementation: errors(cases, cpu, implementation))
    monkeypatch.setattr(check_cases, "_SIZES", [(2, 2, 2, 2), (1, 2, 2, 2)])
    monkeypatch.setattr(check_cases, "_VARIANTS", [check_cases.Case(equations.GRU, 2, 3, 2, 2, exact=True)])
    install(monkeypatch, tmp_path)


def spoil(monkeypatch, a_pass, change):
    right = a_pass.kernel
    monkeypatch.setattr(a_pass, "kernel", lambda *args: jax.tree.map(change, right(*args)))


def refuse(*_):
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
    ("a_pass", "change", "cause"),
    [
        (BACKWARD, lambda x: x * 1.01, r"off by 1.0e-02 on a GRU with \(T, B, I, H\) = \(2,"),
        (BACKWARD, lambda x: x * 1.0001, r"off by 1.7e-04 on a GRU with .* at the highest precision"),
        (FORWARD, lambda x: x * float("nan"), r"off by nan on a GRU with \(T, B, I, H\) = \(1,"),
        (FORWARD_SAVING, refuse, "because the kernels raised RuntimeError: no such instruction"),
    ],
    ids=["gradient", "inexact", "nan", "raises"],
)
def test_a_kernel_made_wrong(card, monkeypatch, a_pass, change, cause):
    spoil(monkeypatch, a_pass, change)
    assert_takes_the_scan(cause)


def test_without_libdevice_nothing_is_launched(card, launches, monkeypatch, tmp_path):
    install(monkeypatch, tmp_path / "other", libdevice=False)
    assert_takes_the_scan("libdevice was not found")
    with pytest.raises(ValueError, match="libdevice was not found"):
        GRU.layer(*draw(GRU)[:3], implementation="pallas")
    assert not launches


def test_with_only_an_old_assembler_nothing_is_launched(card, launches, monkeypatch, tmp_path):
    install(monkeypatch, tmp_path / "other", ptxas="12.0.140")
    assert_takes_the_scan("sm_90 needs ptxas 12.1 or later, and Mosaic takes ptxas 12.0.140")
    with pytest.raises(ValueError, match=r"needs ptxas 12\.1"):
        GRU.layer(*draw(GRU)[:3], implementation="pallas")
    assert not launches


@pytest.mark.parametrize("case", check_cases._VARIANTS, ids=str)
def test_each_variant_passes_with_right_kernels_and_fails_with_wrong_ones(launches, monkeypatch, case):
    case, cpu = case._replace(rows=min(case.rows, 8), hidden=16), jax.devices("cpu")[0]
    ((_, error),) = check_cases.errors([case], cpu, "pallas")
    assert error <= case.tolerance
    spoil(monkeypatch, FORWARD if case.steps == 1 else BACKWARD, lambda x: x * 1.05)
    jax.clear_caches()
    ((_, error),) = check_cases.errors([case], cpu, "pallas")
    assert error > case.tolerance


class Machine:
    """Stands for a series of processes on one machine, whose check is the Python in `child`."""

    def __init__(self, monkeypatch, folder):
        self.monkeypatch, self.log = monkeypatch, folder / "log"
        self.log.touch()
        install(monkeypatch, folder)
        monkeypatch.setattr(self_check, "_in_a_thread", lambda *_: verdicts.Verdict("it ran in a thread"))

    def failure(self, child="started(); verdict(None)", card=None, sms=132, architecture="sm_80"):
        """What a new process finds."""
        preamble = f"""
import json, os, resource, sys
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
print(sys.argv[1], file=open({str(self.log)!r}, "a"), flush=True)
started = lambda: print({self_check._STARTED!r}, flush=True)
verdict = lambda failure: print({self_check._VERDICT!r} + json.dumps(failure))
say = lambda words: print(words, file=sys.stderr, flush=True)
"""
        self.monkeypatch.setattr(self_check, "_CHILD", preamble + child)
        self_check._failures.clear()
        device = _devices.Device("gpu", "a card", _devices.ARCHITECTURES[architecture], sms)
        with warnings.catch_warnings(record=True, action="always") as caught:
            cause = self_check.failure(card or jax_card(), device)
        assert len([warning for warning in caught if "takes the scan" in str(warning.message)]) == (cause is not None)
        return cause

    @property
    def checks(self):
        numbers = self.log.read_text().split()
        assert set(numbers) <= {str(jax_card().local_hardware_id)}
        return len(numbers)


@pytest.fixture
def machine(unchecked, monkeypatch, tmp_path):
    return Machine(monkeypatch, tmp_path)


@pytest.mark.parametrize(
    ("capability", "sms", "ptxas", "architecture", "checks"),
    [
        ("9.0", 132, "13.0.88", "sm_80", 0),
        ("9.0", 132, "13.1.80", "sm_80", 1),
        ("9.0", 132, None, "sm_80", 1),
        ("9.0", 78, "13.0.88", "sm_80", 1),
        ("8.0", 132, "13.0.88", "sm_80", 1),
        ("9.0", 132, "13.0.88", "sm_75", 0),
        ("7.5", 40, "13.0.88", "sm_75", 1),
    ],
)
def test_only_a_tested_card_with_its_compiler_skips_the_check(
    machine, monkeypatch, tmp_path, capability, sms, ptxas, architecture, checks
):
    install(monkeypatch, tmp_path / "other", ptxas)
    monkeypatch.setattr(self_check, "TESTED", {self_check.Machine("9.0", 132, jax.__version__, (13, 0))})
    assert machine.failure(card=jax_card(capability), sms=sms, architecture=architecture) is None
    assert machine.checks == checks


@pytest.mark.parametrize(
    ("child", "cause", "stored"),
    [
        ("started(); verdict(None)", None, True),
        ("started(); verdict('they are wrong')", "they are wrong", True),
        ("started(); say('LLVM ERROR'); os.abort()", "the kernels crashed the check with SIGABRT: LLVM ERROR", True),
        ("started(); os.kill(os.getpid(), 9)", "the check of the kernels ended with status -9: ", False),
        ("sys.exit('the card is busy')", "it ran in a thread", True),
        ("started(); sys.exit('RESOURCE_EXHAUSTED')", "it ran in a thread", True),
    ],
    ids=["passes", "fails", "crashes", "is killed", "cannot start", "has no memory"],
)
def test_what_a_child_can_do_and_what_a_later_process_makes_of_it(machine, child, cause, stored):
    assert [machine.failure(child), machine.failure(child)] == [cause, cause]
    assert machine.checks == (1 if stored else 2)


def test_a_child_that_hangs(machine, monkeypatch):
    monkeypatch.setattr(self_check, "_CHILD_SECONDS", 0.2)
    assert "did not end within" in machine.failure("import signal; signal.pause()")
    assert not list(verdicts.folder().glob("*"))


def test_whatever_changes_is_checked_again(machine, monkeypatch, tmp_path):
    changes = [
        lambda: monkeypatch.setattr(jax, "__version__", "99.0"),
        lambda: monkeypatch.setattr(self_check.jaxlib, "__version__", "99.0"),
        lambda: monkeypatch.setattr(fingerprint, "_source_hash", lambda: "another jaxgru"),
        lambda: monkeypatch.setenv("XLA_FLAGS", "--another"),
        lambda: toolkit.libdevice().write_text("another"),
        lambda: monkeypatch.setenv("PATH", str(fake_toolkit(tmp_path / "other", "13.2.51") / "bin")),
    ]
    monkeypatch.setattr(toolkit, "roots", lambda: [tmp_path / "absent", tmp_path])
    machine.failure()
    for count, change in enumerate(changes, 2):
        change()
        machine.failure()
        assert machine.checks == count
    for options in ({"sms": 78}, {"card": jax_card("8.0")}, {"card": jax_card(cuda="cuda 12090")}, {}):
        machine.failure(**options)
    assert machine.checks == len(changes) + 4


@pytest.mark.parametrize("content", [b"", b"\xff\x00", b"[]", b'{"failure": null}', b'{"key": "x", "failure": null}'])
def test_a_corrupt_verdict_is_replaced(machine, content):
    machine.failure()
    (file,) = verdicts.folder().iterdir()
    file.write_bytes(content)
    assert [machine.failure("started(); verdict('wrong')"), machine.failure()] == ["wrong", "wrong"]
    assert machine.checks == 2


def test_a_store_that_cannot_be_written(machine, tmp_path):
    (tmp_path / "cache").write_text("a file in the place of the folder")
    verdicts.forget_failures()
    assert (machine.failure(), machine.failure(), machine.checks) == (None, None, 2)


def test_only_failures_are_forgotten(machine):
    machine.failure(sms=78)
    machine.failure("started(); verdict('wrong')")
    verdicts.forget_failures()
    assert (machine.failure(sms=78), machine.failure(), machine.checks) == (None, None, 3)


@pytest.mark.parametrize("architecture", _devices.ARCHITECTURES)
@pytest.mark.parametrize("cell", [equations.GRU, equations.LSTM], ids=["gru", "lstm"])
def test_the_cases_reach_every_kind_of_kernel(hopper, architecture, cell):
    def kinds(cases):
        return set().union(*(case.kinds(device) for case in cases))

    def largest_cluster(kernels):
        return max(kernel.blocks for kernel in kernels if isinstance(kernel, InCluster))

    device, sizes = _devices.Device.typical(architecture), [2**n for n in range(2, 13)]
    many = [check_cases.Case(cell, steps, rows, h, h) for steps in (1, 64, 512) for rows in sizes for h in sizes]
    cases = check_cases.each_kind(device, cell)
    assert kinds(cases) == kinds(many)
    exchanges = {"BetweenWarps", "InCluster", "ThroughGlobalMemory"}
    names = {*exchanges, "PerStep", "LargeStep", "skipping", "float16"}
    if not device.is_turing:
        names |= {"FusedStep", "TF32"}
    assert {kind.split()[0] for kind in kinds(many)} - {"largest"} == names
    checked = [kernel for case in cases for kernel in case.kernels(device)]
    reachable = [kernel for case in many for kernel in case.kernels(device)]
    assert largest_cluster(checked) == largest_cluster(reachable)
    between_blocks = {type(kernel).__name__ for kernel in checked if getattr(kernel, "blocks", 1) > 1}
    assert between_blocks == (exchanges if device.clusters else {"ThroughGlobalMemory"})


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
    monkeypatch.setattr(check_cases, "_SIZES", [(1, 2, 2, 2)])
    spoil(monkeypatch, FORWARD, lambda x: x * 1.01)
    status, output = run_program(monkeypatch, capsys)
    assert (status, output.count("1.0e-02 FAILED")) == (1, 2)
    assert "Implementation: xla: the kernels are off by" in output


def python(*args, **environment):
    return subprocess.run(
        [sys.executable, *args], env=os.environ | environment, cwd=ROOT, capture_output=True, text=True
    )


@pytest.mark.gpu
def test_the_check_passes_on_the_card_in_a_child_and_is_stored(unchecked, monkeypatch):
    monkeypatch.setattr(self_check, "_in_a_thread", refuse)
    for _ in range(2):
        self_check._failures.clear()
        jax.clear_caches()
        with warnings.catch_warnings(action="error", category=RuntimeWarning):
            assert "mosaic_gpu" in jax.jit(partial(pull_back, GRU.layer)).lower(draw(GRU)).as_text()
        assert list(self_check._failures.values()) == [None]
        monkeypatch.setattr(self_check, "_in_a_child", refuse)


# No card has clusters of 32 blocks.
TOO_LARGE_A_CLUSTER = """
from jaxgru._gpu.lib import threads
launch = threads.launch
threads.launch = lambda *args, **grid: launch(*args, **grid | {"blocks": 32})
"""
# Mosaic ends its process if `CUDA_HOME` has an empty folder for libdevice. XLA reads `CUDA_ROOT`.
UNNOTICED_EMPTY_TOOLKIT = """
import os
from jaxgru._gpu import toolkit
os.environ["CUDA_HOME"] = os.environ["EMPTY_TOOLKIT"]
toolkit.prepare = lambda _: None
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (TOO_LARGE_A_CLUSTER, "because the kernels (raised|crashed)"),
        (UNNOTICED_EMPTY_TOOLKIT, "because the kernels crashed the check with SIGABRT"),
    ],
    ids=["launch", "compiler"],
)
def test_this_process_outlives_a_fault_in_the_child_on_the_card(unchecked, monkeypatch, tmp_path, fault, cause):
    (tmp_path / "nvvm/libdevice").mkdir(parents=True)
    monkeypatch.setenv("EMPTY_TOOLKIT", str(tmp_path))
    monkeypatch.setenv("CUDA_ROOT", str(toolkit.libdevice().parents[2]))
    one_step = """
import resource
from jaxgru._run import check_cases
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
check_cases.default_cases = lambda _: [check_cases.Case(check_cases.GRU, 1, 3, 8, 40)]
"""
    monkeypatch.setattr(self_check, "_CHILD", one_step + fault + self_check._CHILD)
    jax.clear_caches()
    assert_takes_the_scan(cause, tolerance("pallas"))
    jax.clear_caches()


@pytest.mark.gpu
def test_a_kernel_made_wrong_on_the_card(unchecked, monkeypatch):
    monkeypatch.setattr(self_check, "_in_a_child", lambda _: None)
    monkeypatch.setattr(check_cases, "_SIZES", [(3, 3, 8, 40)])
    monkeypatch.setattr(check_cases, "_VARIANTS", ())
    spoil(monkeypatch, BACKWARD, lambda x: x * 1.01)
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
