"""Checks the kernels against the plain scan, on a card or a jax that the GPU tests have not run on."""

import itertools
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from jaxgru import _api, _dispatch
from jaxgru._cells.equations import GRU, LSTM, Equations
from jaxgru._cells.masking import MaskedCell
from jaxgru._cells.problem import Implementation, Problem
from jaxgru._devices import Device
from jaxgru._gpu import toolkit, tuning
from jaxgru._gpu.configs import Kernel, Persistent
from jaxgru._params import GRUParams, LSTMParams

TESTED = {("9.0", 132, "0.11.2")}  # The compute capability, processors and jax on which the GPU tests have run.
_FLOAT32 = np.dtype("float32")
_QUICKLY: dict[str, Any] = {"xla_gpu_autotune_level": 0}

# (T, B, I, H), the cheapest first. Among them they reach every kind of kernel on every architecture.
_SIZES = sorted(
    [*itertools.product((1, 3), (3, 384, 1536), (8, 256), (40, 100, 200, 600, 1100, 2304)), (1024, 3, 8, 40)],
    key=lambda size: (size[0] * size[1] + size[3]) * (size[2] + size[3]),
)
_EXACT_SIZES = 4, 8, 8, 200

_lock = threading.Lock()
_failures: dict[Device, str | None] = {}


class Case(NamedTuple):
    cell: Equations
    steps: int
    rows: int
    features: int
    hidden: int
    exact: bool = False

    def __str__(self) -> str:
        return f"{self.cell.name} with (T, B, I, H) = {self.sizes}{' at the highest precision' * self.exact}"

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        return self.steps, self.rows, self.features, self.hidden

    @property
    def precision(self) -> lax.Precision:
        return lax.Precision.HIGHEST if self.exact else lax.Precision.DEFAULT

    @property
    def tolerance(self) -> float:
        """The accuracy of float32, or else of TF32."""
        return 1e-5 if self.exact else 2e-3

    @property
    def problem(self) -> Problem:
        """A long case has ragged rows."""
        return Problem(MaskedCell(self.cell), *self.sizes, _FLOAT32, _FLOAT32, self.precision, ragged=self.steps > 100)

    def kernels(self, device: Device) -> list[Kernel | None]:
        """Of the forward pass and, unless it is a single step, of the backward pass."""
        passes = (False, True) if self.steps > 1 else (False,)
        return [_dispatch.choose(self.problem, device, None, backward).kernel for backward in passes]

    def kinds(self, device: Device) -> set[str]:
        """The kinds of kernel that it takes. Those of one kind run the same code with other sizes."""
        found = set()
        for direction, kernel in zip(("forward", "backward"), self.kernels(device), strict=False):
            if isinstance(kernel, Persistent):
                # Only a group of several blocks waits at a cluster's barriers, or at counters.
                exchange = f"{kernel.exchange} {'between blocks' if kernel.blocks > 1 else 'in one block'}"
                found |= {f"{exchange} {direction}", *["skipping"] * kernel.skips}
            elif kernel is not None:
                found.add(f"{type(kernel).__name__} {direction}")
        around = {"narrowing": tuning.float16_pays, "matmuls": tuning.tf32_projection_pays}
        return found | {kind for kind, pays in around.items() if found and pays(self.problem)}


def failure(jax_device: jax.Device, device: Device) -> str | None:
    """Why default calls must not take the kernels on this device, if so. It looks once, and warns once."""
    with _lock:
        if device in _failures:
            return _failures[device]
        # A new thread is outside the caller's traces, meshes and settings.
        with ThreadPoolExecutor(1) as thread:
            cause = _failures[device] = thread.submit(_cause, jax_device, device).result()
    if cause is not None:
        advice = "Run `python -m jaxgru` for a report, or set JAXGRU_IMPLEMENTATION=xla to skip this check."
        warnings.warn(f"jaxgru takes the scan on {device}, because {cause}. {advice}", RuntimeWarning, stacklevel=2)
    return cause


def _cause(jax_device: jax.Device, device: Device) -> str | None:
    if missing := toolkit.missing_libdevice():
        return missing
    # Without ptxas, nvJitLink may serve. If not, Mosaic raises, so the check finds out.
    assembler = toolkit.has_assembler()
    card = jax_device.compute_capability, device.processors, jax.__version__
    if assembler and card in TESTED:
        return None
    try:
        for case, error in errors(cases(device, GRU), jax_device, "pallas"):
            if not error <= case.tolerance:
                return f"the kernels are off by {error:.1e} on a {case}"
    except Exception as error:
        words = " ".join(str(error).split())[:400]
        return f"{'' if assembler else 'ptxas was not found, and '}the kernels raised {type(error).__name__}: {words}"
    return None


def cases(device: Device, cell: Equations) -> list[Case]:
    """A small problem for each kind of kernel that the device can take, forward and backward, and an exact one."""
    reached = {case: case.kinds(device) for case in (Case(cell, *sizes) for sizes in _SIZES)}
    for case in reversed(list(reached)):  # The dearest are the first to be left out.
        if reached[case] <= set().union(*(kinds for other, kinds in reached.items() if other != case)):
            del reached[case]
    return [*reached, Case(cell, *_EXACT_SIZES, exact=True)]


def errors(
    cases: Sequence[Case], jax_device: jax.Device, implementation: Implementation | None
) -> list[tuple[Case, float]]:
    """Each case's largest ‖result − reference‖ / ‖reference‖, among its outputs and gradients."""
    with jax.default_device(jax_device), jax.disable_jit(False), jax.transfer_guard("allow"):
        operands = [jax.device_put(_draw(case), jax_device) for case in cases]
        with ThreadPoolExecutor() as pool:  # Each compiles while the next is traced.
            lowered = (_both.lower(x, case.precision, implementation) for case, x in zip(cases, operands, strict=True))
            programs = [pool.submit(program.compile, _QUICKLY) for program in lowered]
        results = [jax.device_get(program.result()(x)) for program, x in zip(programs, operands, strict=True)]
    return [(case, _largest_error(*pair)) for case, pair in zip(cases, results, strict=True)]


def _largest_error(got: object, wanted: object) -> float:
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True)
    return float(np.max([np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]))


def _draw(case: Case) -> tuple[Any, ...]:
    """Parameters, a carry, inputs, resets, any lengths, and the cotangent of the outputs."""
    rng, cell, (steps, rows, features, hidden) = np.random.default_rng(0), case.cell, case.sizes

    def normal(*shape: int, variance: float = 0.25) -> Any:
        return rng.standard_normal(shape, np.float32) * np.float32(variance**0.5)

    weights = (normal(depth, cell.gates * hidden, variance=1 / depth) for depth in (features, hidden))
    vectors = normal(cell.gates * hidden), normal(cell.gates * hidden), *(normal(hidden) for _ in cell.states)
    params = (LSTMParams if cell is LSTM else GRUParams)(*weights, *vectors)
    carry = (normal(rows, hidden), normal(rows, hidden)) if cell is LSTM else normal(rows, hidden)
    reset = np.arange(steps * rows).reshape(steps, rows) % 4 == 1
    lengths = np.arange(rows, dtype=np.int32) * 7 % 5 * steps // 4 if case.problem.ragged else None
    return params, carry, normal(steps, rows, features), reset, lengths, normal(steps, rows, hidden)


@partial(jax.jit, static_argnums=(1, 2))
def _both(operands: tuple[Any, ...], precision: lax.Precision, implementation: Implementation | None) -> Any:
    params, carry, xs, reset, lengths, dys = operands
    layer: Any = _api.lstm if isinstance(params, LSTMParams) else _api.gru

    def run(**options: Any) -> Any:
        if len(xs) == 1:
            return layer(params, carry, xs, reset, **options)

        def whole(params: Any, carry: Any, xs: Any) -> Any:
            if precision != lax.Precision.HIGHEST:
                return layer(params, carry, xs, reset, lengths=lengths, **options)
            # In an outer scan, XLA has the most freedom with the buffers that the kernels update.
            halves = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), (xs, reset))
            carry, ys = lax.scan(lambda carry, half: layer(params, carry, *half, **options), carry, halves)
            return carry, ys.reshape(dys.shape)

        outputs, pullback = jax.vjp(whole, params, carry, xs)
        return outputs, pullback((carry, dys))

    return run(implementation=implementation, precision=precision), run(implementation="reference", precision="highest")
