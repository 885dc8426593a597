"""How time and error are measured."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

ROUNDS, ROUND_SECONDS = 7, 0.03


class Measurement(NamedTuple):
    ms: float
    error: float
    temporary_mib: float | None = None
    compile_s: float | None = None


def median_ms(call: Callable[[], Any], wait: Callable[[Any], Any] = jax.block_until_ready) -> float:
    """The median, over rounds of calls back to back, of the wall time for one call."""

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    seconds(2)
    calls = max(3, round(ROUND_SECONDS / seconds(2)))
    return 1e3 * statistics.median(seconds(calls) for _ in range(ROUNDS))


def relative_error(got: Any, exact: Any) -> float:
    """The largest ‖got − exact‖ / ‖exact‖ among the arrays. NaN counts as largest."""
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(exact), strict=True)
    return float(np.max([np.linalg.norm(np.asarray(a).astype(np.float64) - b) / np.linalg.norm(b) for a, b in pairs]))
