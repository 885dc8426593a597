"""The parts of the CUDA toolkit that Mosaic compiles the kernels with: the assembler, `ptxas`, and libdevice.

XLA prefers the toolkit that came with jax. Mosaic prefers any other that the machine has, and can end the process if
that one is too old or incomplete. So a machine on which plain JAX works may still need `prepare`.
"""

import atexit
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from jaxgru._devices import Architecture

# Mosaic passes over these versions of `ptxas`.
_OLDEST_ACCEPTED = 11, 8, 0
_REJECTED = 12, 3, 103
# XLA warns that earlier versions miscompile some cases of clamping.
_OLDEST_PREFERRED = 12, 6, 3

_lock = threading.Lock()


class Assembler(NamedTuple):
    path: Path
    version: tuple[int, ...]

    def __str__(self) -> str:
        return f"ptxas {_dotted(self.version)} at {self.path}"


@cache
def prepare(architecture: Architecture) -> str | None:
    """Makes Mosaic find an assembler for this architecture. Returns why the kernels cannot be compiled, if so."""
    with _lock:
        return missing_libdevice() or _choose_assembler(architecture)


def plugin_is_loaded() -> bool:
    """Whether this process can compile for a card, be it one that is absent."""
    return bool(_plugin_roots())


def _plugin_roots() -> list[Path]:
    """The places beside jax's CUDA plugin where a toolkit may be."""
    found = []
    for version, wheel in ((13, "nvidia/cu13"), (12, "nvidia/cuda_nvcc")):
        for plugin in getattr(sys.modules.get(f"jax_plugins.xla_cuda{version}"), "__path__", ()):
            places = f"../{wheel}", f"../../{wheel}", "cuda", "../../../..", "../../../../.."
            found += [Path(plugin, place).resolve() for place in places]
    return found


def roots() -> list[Path]:
    """Where Mosaic looks, in its order. It heeds neither `CUDA_ROOT` nor `--xla_gpu_cuda_data_dir`."""
    machines = "cuda_sdk_lib", os.environ.get("CUDA_HOME"), "/usr/local/cuda", "/opt/cuda"
    return [*map(Path, filter(None, machines)), *_plugin_roots()]


def libdevice() -> Path:
    """The file that Mosaic links, whether or not it exists. The first folder for libdevice decides."""
    folders = (root / "nvvm/libdevice" for root in roots())
    return next(filter(os.path.isdir, folders), Path()) / "libdevice.10.bc"


def missing_libdevice() -> str | None:
    """What is wrong, if anything. Mosaic ends the process if it cannot read libdevice."""
    file = libdevice()
    if os.access(file, os.R_OK):
        return None
    where = "was not found" if file.parent == Path() else f"is not in {file.parent}"
    return f"CUDA's libdevice {where} (install jaxgru[cuda], or set CUDA_HOME to a CUDA toolkit)"


def assembler() -> Assembler | None:
    """The one that Mosaic takes."""
    return next(iter(_assemblers(_mosaics_folders())), None)


def _mosaics_folders() -> list[Path]:
    preferred, *others = (root / "bin" for root in roots())
    return [preferred, *map(Path, os.get_exec_path()), *others]


def _xlas_folders() -> list[Path]:
    """Where XLA looks first: in `CUDA_ROOT`, or else in NVIDIA's wheel."""
    if named := os.environ.get("CUDA_ROOT"):
        return [Path(named, "bin")]
    return [root / "bin" for root in _plugin_roots() if root.parent.name == "nvidia"]


def _assemblers(folders: Iterable[Path]) -> list[Assembler]:
    found = []
    for folder in folders:
        version = _version(folder / "ptxas")
        if version is not None and version >= _OLDEST_ACCEPTED and version != _REJECTED:
            found.append(Assembler(folder / "ptxas", version))
    return found


@cache
def _version(path: Path) -> tuple[int, ...] | None:
    try:
        output = subprocess.run([path.absolute(), "--version"], capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None
    match = re.search(rb"\bV(\d+)\.(\d+)\.(\d+)\b", output)
    return tuple(map(int, match.groups())) if match else None


def _choose_assembler(architecture: Architecture) -> str | None:
    """Keeps Mosaic's own choice if that is as good as any, and else puts a better one ahead of it."""
    mosaics = _assemblers(_mosaics_folders())
    xlas = _assemblers(_xlas_folders())
    if not mosaics and not xlas:
        return None  # nvJitLink may serve. If it does not, Mosaic raises, and the self-check finds that out.

    def suits(candidate: Assembler) -> bool:
        # A driver that serves XLA's CUDA 12 need not load machine code from CUDA 13.
        loadable = not xlas or candidate.version[0] <= xlas[0].version[0]
        return loadable and candidate.version >= architecture.oldest_ptxas

    suitable = list(filter(suits, [*mosaics[:1], *xlas, *mosaics[1:]]))
    preferred = [candidate for candidate in suitable if candidate.version >= _OLDEST_PREFERRED]
    best = next(iter(preferred + suitable), None)
    if best is not None and best != assembler() and not _mosaic_has_chosen():
        _put_first_on_path(best)

    taken = assembler()
    if taken is not None and suits(taken):
        return None
    needs = f"{architecture.name} needs ptxas {_dotted(architecture.oldest_ptxas)} or later"
    if xlas:
        needs += f", of at most CUDA {xlas[0].version[0]}"
    if best is None:
        advice = "install jaxgru[cuda], or put such a ptxas first on PATH"
    else:
        advice = f"put {best.path.parent} first on PATH before the program starts"
    return f"{needs}, and Mosaic takes {taken or 'none'} ({advice})"


def _mosaic_has_chosen() -> bool:
    """It keeps the assembler of the process's first kernel, which may be another library's."""
    core = sys.modules.get("jax.experimental.mosaic.gpu.core")
    return core is not None and bool(core.KNOWN_KERNELS)


def _put_first_on_path(chosen: Assembler) -> None:
    """Through a folder that holds nothing else, so that child processes still find their own `nvcc`."""
    folder = tempfile.mkdtemp(prefix="jaxgru-ptxas-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    Path(folder, "ptxas").symlink_to(chosen.path.absolute())
    os.environ["PATH"] = os.pathsep.join([folder, *os.get_exec_path()])


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))
