"""Whether a scan gains by a rewrite. One that would not stays as it is, unless an implementation is named."""

import jax
from jax.extend.core import JaxprEqn

from jaxgru import _compat, _dispatch, _patches
from jaxgru._accelerate import cpu_gain, hoisting, memory
from jaxgru._accelerate.match import Match
from jaxgru._accelerate.moved.costs import FEWEST_TURNS, MOST_BYTES_PER_STEP, Setting
from jaxgru._accelerate.verdict import SplitScan, Verdict
from jaxgru._cell.problem import Implementation
from jaxgru._devices import Device
from jaxgru._gpu.persistent.config import Persistent

FEW_STAGES = 4  # As many as an LSTM has with an operand for each gate.
SCANS_FOR_A_LAYER = 4  # A layer on the kernels saves more time than the turns of so many further loops take.


def why_no_gain(verdict: Verdict, scan: JaxprEqn, device: Device, requested: Implementation | None) -> str | None:
    """Why a scan that can be rewritten is better left as it is, if it is."""
    if scan.params["length"] == 0:
        return "it has no steps"
    if matmul := _patches.replaced_matmul():
        return f"another library has replaced {matmul}, and would change the drivers' matmuls too"
    if verdict.plan is not None:
        return Setting(scan, device, requested, _compat.examples_under_vmap()).why_no_gain(verdict.plan)
    if requested is not None:
        return None
    if device.platform == "cpu":
        return _why_no_gain_on_a_cpu(verdict.match, scan)
    if device.platform != "gpu":
        return f"only a GPU or a CPU gains by a rewrite, and the device is {device}"
    if memory.has_symbolic_sizes(scan):
        return "its sizes are symbolic, so the kernels cannot serve it, and its memory has no bound"
    if scan.params["length"] == 1:
        return "it has no more than one step"
    if verdict.split is not None:
        return _why_no_gain_from_parts(verdict.split, scan, device)
    assert verdict.match is not None
    if not verdict.match.cell.stages and (reason := _why_no_gain_without_stages(verdict.match, scan, device)):
        return f"it has no recurrent matmul, and {reason}"
    if len(verdict.match.cell.stages) > FEW_STAGES:
        return _why_no_gain_with_many_stages(verdict.match, scan, device)
    return None


def _why_no_gain_with_many_stages(match: Match, scan: JaxprEqn, device: Device) -> str | None:
    """Unless one launch takes all its steps, such a cell gains mostly by taking its weights' gradients out."""
    examples = _compat.examples_under_vmap()
    if jax.export.is_symbolic_dim(examples):
        return None
    kernel = _dispatch.decide(match.problem(scan.params["length"]), device, None).forward
    if isinstance(kernel, Persistent):
        return None
    weights = match.cell.weight_count(features=None) * match.dtype.itemsize
    arrays = examples * memory.bytes_per_step(match)
    if kernel is not None and arrays > weights:
        return "it has so many rows and matmuls that the per-step kernel would be no faster"
    if arrays > max(MOST_BYTES_PER_STEP, weights):
        return "each step is so large that the loop around it costs little"
    operands = (x for operation in match.body.path() if operation.name == "dot_general" for x in operation.operands)
    if kernel is None and all(x.aval.dtype.itemsize < match.dtype.itemsize for x in operands):
        return f"no kernel serves it, and jaxgru's scan would widen its matmuls to {match.dtype}"
    return None


def _why_no_gain_on_a_cpu(match: Match | None, scan: JaxprEqn) -> str | None:
    if reason := cpu_gain.why_no_gain(match, scan):
        return f"the device is a CPU, and {reason}"
    assert match is not None
    slow = _slow_outside_the_loop(match)
    return slow and f"the device is a CPU, and its `{slow}` may be slower for all steps at once"


def _why_no_gain_from_parts(split: SplitScan, scan: JaxprEqn, device: Device) -> str | None:
    if split.has_a_stage:
        scans = sum(part.means is None for part in split.parts)
        layers = sum(part.is_a_layer for part in split.parts)
        return f"{scans} of its parts would each need a scan" if scans > SCANS_FOR_A_LAYER * layers else None
    for part in split.parts:
        if isinstance(part.means, Match) and (reason := _why_no_gain_without_stages(part.means, scan, device)):
            return f"it has no recurrent matmul, and {reason}"
    return None


def _why_no_gain_without_stages(match: Match, scan: JaxprEqn, device: Device) -> str | None:
    """Such a cell gains only the few microseconds that each turn of the user's loop costs."""
    unroll = scan.params["unroll"]  # Zero unrolls the whole loop.
    if unroll == 0 or scan.params["length"] < FEWEST_TURNS * unroll:
        return f"its loop has fewer than {FEWEST_TURNS} turns"
    if slow := _slow_outside_the_loop(match):
        return f"its `{slow}` may be slower for all steps at once"
    examples = _compat.examples_under_vmap()
    if jax.export.is_symbolic_dim(examples) or examples * memory.bytes_per_step(match) > MOST_BYTES_PER_STEP:
        return "each step is so large that the loop around it costs little"
    decision = _dispatch.decide(match.problem(scan.params["length"]), device, None)
    if decision.forward is None:
        return f"only a kernel would be faster: {decision.reason}"
    return None


def _slow_outside_the_loop(match: Match) -> str | None:
    """The name of a hoisted operation that `vmap` over the steps may slow down, if there is one."""
    hoisted = hoisting.hoisted_operations(match.body)
    return next((op.name for op in hoisted if not op.is_fixed and hoisting.may_be_slower(op)), None)
