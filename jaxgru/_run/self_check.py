"""Decides whether default calls may take the kernels, on a machine that the GPU tests have not run on.

The check compares the kernels with the plain scan. It runs in a child process, because a kernel that a compiler or a
card cannot take may end its process, or spoil the card's context for all later work. The verdict is stored on disk.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import jaxlib

from jaxgru import _devices
from jaxgru._devices import Device
from jaxgru._gpu import toolkit
from jaxgru._gpu.fingerprint import fingerprint
from jaxgru._run import check_cases, verdicts
from jaxgru._run.verdicts import Verdict


class Machine(NamedTuple):
    """A card and its compilers."""

    capability: str
    sms: int
    jax: str
    ptxas: toolkit.Version | None


# Those on which the GPU tests have run.
TESTED = {Machine("9.0", 132, "0.11.2", (13, 0))}

_CHILD = "from jaxgru._run import self_check; self_check.report_to_parent()"
_CHILD_SECONDS = 600
# The lines that the child prints, once plain JAX has run on the card and at its end.
_STARTED = "jaxgru: started"
_VERDICT = "jaxgru: verdict "
_CRASHES = signal.SIGABRT, signal.SIGSEGV, signal.SIGILL, signal.SIGFPE

_lock = threading.Lock()
_failures: dict[Device, str | None] = {}


def failure(jax_device: jax.Device, device: Device) -> str | None:
    """Why default calls must not take the kernels on this device, if so. It looks and warns once."""
    with _lock:
        if device in _failures:
            return _failures[device]
        cause = _failures[device] = _cause(jax_device, device)
    if cause is not None:
        advice = "Run `python -m jaxgru` to check again, or set JAXGRU_IMPLEMENTATION=xla to skip this check."
        warnings.warn(f"jaxgru takes the scan on {device}, because {cause}. {advice}", RuntimeWarning, stacklevel=2)
    return cause


def _cause(jax_device: jax.Device, device: Device) -> str | None:
    if obstacle := toolkit.prepare(_devices.compiled_for(jax_device, device)):
        return obstacle
    assembler = toolkit.assembler()
    ptxas = None if assembler is None else assembler.version[:2]
    machine = Machine(jax_device.compute_capability, device.sms, jax.__version__, ptxas)
    if machine in TESTED:
        return None
    key = _key(jax_device, device)
    if stored := verdicts.load(key):
        return stored.failure
    try:
        verdict = _in_a_child(jax_device) or _in_a_thread(jax_device, device)
    except _Inconclusive as reason:
        return str(reason)
    verdicts.store(key, verdict)
    return verdict.failure


class _Inconclusive(Exception):
    """The check did not end, for a reason that need not lie in the kernels. The next process tries again."""


def _key(jax_device: jax.Device, device: Device) -> str:
    """A hash of all that the verdict depends on."""
    assembler = toolkit.assembler()
    libdevice = toolkit.libdevice()
    driver = ""
    with contextlib.suppress(OSError):
        driver = Path("/proc/driver/nvidia/version").read_text()
    return fingerprint(
        repr(device),
        jax_device.compute_capability,
        driver,
        jax.__version__,
        jaxlib.__version__,
        jax_device.client.platform_version,
        repr(assembler and assembler.version),
        f"{libdevice} of {libdevice.stat().st_size} bytes",
        os.environ.get("XLA_FLAGS", ""),
    )


def _in_a_child(jax_device: jax.Device) -> Verdict | None:
    """`None` if a second process cannot use the card, as when the card is exclusive or its memory is taken."""
    if not sys.executable or getattr(sys, "frozen", False):  # A frozen program would start itself again.
        return None
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", _CHILD, str(jax_device.local_hardware_id)],
            env=_childs_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_CHILD_SECONDS,
        )
    except OSError:
        return None
    except subprocess.TimeoutExpired:
        raise _Inconclusive(f"the check of the kernels did not end within {_CHILD_SECONDS} s") from None
    lines = child.stdout.splitlines()
    for line in lines:
        if line.startswith(_VERDICT):
            return Verdict(json.loads(line.removeprefix(_VERDICT)))
    if _STARTED not in lines or _lacks_memory(child.stderr):
        return None
    last_words = _shortened(child.stderr[-400:])
    if -child.returncode in _CRASHES:
        return Verdict(f"the kernels crashed the check with {signal.Signals(-child.returncode).name}: {last_words}")
    raise _Inconclusive(f"the check of the kernels ended with status {child.returncode}: {last_words}")


def _childs_environment() -> dict[str, str]:
    """This process's modules, with JAX's default settings, and no more of the card's memory than is needed."""
    settings = "JAX_", "XLA_PYTHON_CLIENT_", "XLA_CLIENT_"
    variables = {name: value for name, value in os.environ.items() if not name.startswith(settings)}
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    variables["JAX_PLATFORMS"] = "cuda"
    variables["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # This process has passed it, or was told to skip it.
    variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return variables


def report_to_parent() -> None:
    """The child's program. Its argument is CUDA's number for the card."""
    jax.config.update("jax_cuda_visible_devices", sys.argv[1])
    jax_device = jax.local_devices()[0]
    jnp.tanh(jnp.ones(8)).block_until_ready()
    print(_STARTED, flush=True)
    verdict = _compare(jax_device, _devices.describe(jax_device))
    print(_VERDICT + json.dumps(verdict.failure), flush=True)


def _in_a_thread(jax_device: jax.Device, device: Device) -> Verdict:
    """A new thread is outside the caller's traces, meshes and settings."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_compare, jax_device, device).result()


def _compare(jax_device: jax.Device, device: Device) -> Verdict:
    try:
        found = check_cases.errors(check_cases.default_cases(device), jax_device, "pallas")
    except Exception as error:
        words = f"the kernels raised {type(error).__name__}: {_shortened(str(error))}"
        if toolkit.assembler() is None:
            words = f"ptxas was not found, and {words}"
        if _lacks_memory(str(error)):
            raise _Inconclusive(words) from error
        return Verdict(words)
    for case, distance in found:
        if not distance <= case.tolerance:
            return Verdict(f"the kernels are off by {distance:.1e} on a {case}")
    return Verdict(None)


def _lacks_memory(message: str) -> bool:
    """In the words of XLA, the driver or cuBLAS."""
    signs = "RESOURCE_EXHAUSTED", "OUT_OF_MEMORY", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "BLAS support"
    return any(sign in message for sign in signs)


def _shortened(message: str) -> str:
    return " ".join(message.split())[:400]
