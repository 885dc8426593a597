"""Whether a scan gains by a rewrite on a CPU.

A rewrite gains by taking the input's matmul and the weights' gradients a chunk of time at once. These rules admit the
kinds and sizes of cell at which that was measured to pay, on one, two and eight cores.
"""

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxgru import _compat
from jaxgru._accelerate import memory
from jaxgru._accelerate.labels import size_of
from jaxgru._accelerate.match import Match
from jaxgru._accelerate.memory import Chunks, Derivative

FEWEST_STEPS = 32

# The values in one state, over all rows. XLA runs a smaller step at less cost than the drivers' step. In a larger step,
# the user's own matmuls already keep the cores busy.
FEWEST_VALUES = 64
MOST_VALUES = 2**14

# All that a rewritten step holds, in states. More would be work around the cell, which the loop keeps in cache.
MOST_STATES_HELD = 12


def why_no_gain(match: Match | None, scan: JaxprEqn) -> str | None:
    """Why the scan is better left as it is, if it is. Without a `match`, it is no single cell."""
    if match is None or not _is_like_a_gru(match):
        return "it is no float32 cell with gates, one dense recurrent matmul and no norm"
    examples = _compat.examples_under_vmap()
    if memory.has_symbolic_sizes(scan) or jax.export.is_symbolic_dim(examples):
        return "its sizes are symbolic"
    if scan.params["length"] < FEWEST_STEPS or scan.params["unroll"] != 1:
        return f"it is unrolled or has fewer than {FEWEST_STEPS} steps"
    values = size_of(match.gates.sets + match.rows) * match.cell.widest
    if not FEWEST_VALUES <= examples * values <= MOST_VALUES:
        return f"its state has {examples * values} values, and only {FEWEST_VALUES} to {MOST_VALUES} gain"
    if memory.bytes_per_step(match) > MOST_STATES_HELD * values * match.dtype.itemsize:
        return "its inputs, or the work around its cell, are large beside its state"
    return None


def why_no_gain_under(derivative: Derivative | None, chunks: Chunks | None) -> str | None:
    """Why a scan that `why_no_gain` admits is better left as it is under this derivative, if it is."""
    if derivative is not None and derivative.is_forward:  # The user's loop takes its tangents along.
        return "it is differentiated in forward mode"
    if chunks is not None and chunks.recomputed:
        return "its gradient would have to run the loop again to stay within the memory"
    return None


def _is_like_a_gru(match: Match) -> bool:
    cell = match.cell
    has_one_gated_stage = len(cell.stages) == 1 and cell.stages[0].gates > 1
    return has_one_gated_stage and not cell.has_blocks and not cell.has_reductions and match.dtype == np.float32
