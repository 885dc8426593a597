"""Mosaic gets an assembler that suits the card, whatever other toolkits the machine has."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from jaxgru._devices import ARCHITECTURES
from jaxgru._gpu import toolkit
from tests.test_machine_code import needs_the_compiler


def fake_toolkit(folder, ptxas, libdevice=True):
    """Its `ptxas` says its version, and assembles nothing."""
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    if ptxas:
        script = f'#!/bin/sh\n[ "$1" = --version ] && echo "Cuda compilation tools, V{ptxas}"\n'
        (folder / "bin/ptxas").write_text(script)
        (folder / "bin/ptxas").chmod(0o755)
    if libdevice:
        (folder / "nvvm/libdevice").mkdir(parents=True, exist_ok=True)
        (folder / "nvvm/libdevice/libdevice.10.bc").touch()
    return folder


@pytest.fixture
def prepare(monkeypatch, tmp_path):
    """`prepare` on a machine with these versions of `ptxas`: on `PATH`, in `CUDA_HOME` and in jax's wheel."""

    def on(architecture, on_path, in_home, in_wheel, chosen=False):
        path = fake_toolkit(tmp_path / "path", on_path)
        home = fake_toolkit(tmp_path / "home", in_home)
        wheel = fake_toolkit(tmp_path / "nvidia/wheel", in_wheel)
        monkeypatch.setenv("PATH", str(path / "bin"))
        monkeypatch.delenv("CUDA_ROOT", raising=False)
        monkeypatch.setattr(toolkit, "roots", lambda: [tmp_path / "absent", home, wheel])
        monkeypatch.setattr(toolkit, "_plugin_roots", lambda: [wheel])
        monkeypatch.setattr(toolkit, "_mosaic_has_chosen", lambda: chosen)
        return toolkit.prepare.__wrapped__(ARCHITECTURES[architecture])

    return on


@pytest.mark.parametrize(
    ("architecture", "versions", "taken", "path_changes"),
    [
        ("sm_120", ("12.4.131", None, "13.0.88"), "wheel", True),
        ("sm_100", (None, "12.4.131", "12.9.86"), "wheel", True),
        ("sm_90", ("12.0.140", "12.6.85", None), "home", True),
        ("sm_90", ("13.0.88", None, "12.9.86"), "wheel", True),
        ("sm_80", ("12.4.131", None, "13.0.88"), "wheel", True),
        ("sm_90", ("12.8.93", None, "13.0.88"), "path", False),
        ("sm_80", ("12.0.140", "12.4.131", None), "path", False),
        ("sm_120", ("11.5.119", "12.3.103", "13.0.88"), "wheel", False),
    ],
    ids=["on PATH", "in CUDA_HOME", "no wheel", "too new", "miscompiles", "new enough", "none better", "passed over"],
)
def test_mosaic_is_led_to_an_assembler_that_suits(prepare, tmp_path, architecture, versions, taken, path_changes):
    assert prepare(architecture, *versions) is None
    assert toolkit.assembler().path.resolve().parts[-3:] == (taken, "bin", "ptxas")
    *added, last = os.get_exec_path()
    assert last == str(tmp_path / "path/bin")
    assert [os.listdir(folder) for folder in added] == [["ptxas"]] * path_changes


def test_no_assembler_suits(prepare):
    obstacle = prepare("sm_103", "12.4.131", None, "12.8.93")
    assert "sm_103 needs ptxas 12.9 or later" in obstacle
    assert "Mosaic takes ptxas 12.4.131" in obstacle


def test_another_librarys_kernel_has_fixed_the_choice(prepare, tmp_path):
    obstacle = prepare("sm_90", "12.0.140", None, "13.0.88", chosen=True)
    assert f"put {tmp_path}/nvidia/wheel/bin first on PATH" in obstacle


def test_the_first_folder_for_libdevice_decides(monkeypatch, tmp_path):
    (tmp_path / "nvvm/libdevice").mkdir(parents=True)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert f"is not in {tmp_path}" in toolkit.missing_libdevice()
    (tmp_path / "nvvm/libdevice/libdevice.10.bc").touch()
    assert toolkit.missing_libdevice() is None


def with_an_old_assembler(folder, code):
    path = os.pathsep.join([str(fake_toolkit(folder, "12.0.140") / "bin"), os.environ["PATH"]])
    code = f"import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n{code}"
    variables, root = os.environ | {"PATH": path}, Path(__file__).parents[1]
    return subprocess.run([sys.executable, "-c", code], env=variables, cwd=root, capture_output=True, text=True)


@needs_the_compiler
@pytest.mark.parametrize("prepared", [True, False], ids=["prepared", "left to Mosaic"])
def test_a_kernel_compiles_with_an_old_assembler_on_the_path(tmp_path, prepared):
    code = f"""
from jaxgru._gpu import toolkit
from tests.machine_code import call_for, kernels_of
if not {prepared}:
    toolkit.prepare = lambda _: None
assert not toolkit._mosaic_has_chosen()
print(len(kernels_of("sm_120", *call_for("gru,1,3,8,40,forward"))), toolkit._mosaic_has_chosen())
"""
    result = with_an_old_assembler(tmp_path, code)
    assert result.stdout == ("1 True\n" if prepared else ""), result.stderr
    assert (result.returncode == 0) == prepared


@pytest.mark.gpu
def test_a_default_call_on_the_card_with_an_old_assembler_on_the_path_and_a_cpu_as_the_default_device(tmp_path):
    """XLA is shown its own assembler, as jax's wheel would show it."""
    code = f"""
import os
os.environ["CUDA_ROOT"] = {str(toolkit.libdevice().parents[2])!r}
import jax, jaxgru
from tests.problems import GRU, assert_close, draw, in_float64
gpu = jax.devices()[0]
jax.config.update("jax_default_device", "cpu")
problem = draw(GRU, hidden=200)[:4]
on_the_card = jax.device_put(problem, gpu)
print(jaxgru.explain(on_the_card[0], on_the_card[2]).implementation)
assert_close(GRU.layer(*on_the_card), in_float64(GRU.layer, *problem), 2e-3)
"""
    result = with_an_old_assembler(tmp_path, code)
    assert (result.returncode, result.stdout) == (0, "pallas\n"), result.stderr
