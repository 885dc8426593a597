"""How time is measured."""

import re
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

ROUNDS, ROUND_SECONDS, WARM_UP_SECONDS = 7, 0.015, 0.1
TURNS, SHORT_MS = 3, 0.5  # Calls shorter than this are bound by the host, and are timed so many times.


class Prepared(NamedTuple):
    """A contender that is compiled and checked. `time()` gives its milliseconds."""

    time: Callable[[], float]
    figures: dict[str, Any]


def compile_call(function: Callable[..., Any], *args: Any) -> tuple[jax.stages.Compiled, dict[str, Any]]:
    """The compiled call, and its compile time, its temporary memory and the names of jaxgru's kernels in it."""
    start = time.perf_counter()
    lowered = jax.jit(function).lower(*args)
    compiled = lowered.compile()
    return compiled, {
        "compile_s": time.perf_counter() - start,
        "temporary_mib": compiled.memory_analysis().temp_size_in_bytes / 2**20,  # type: ignore[union-attr]
        "kernels": kernels_in(lowered.as_text()),
    }


def kernels_in(program: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"jaxgru_(\w+)_mosaic_gpu\b", program)))


def median_ms(call: Callable[[], Any], wait: Callable[[Any], Any] = jax.block_until_ready) -> float:
    """The median, over rounds of calls back to back, of the wall time for one call."""

    def seconds(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    seconds(1)
    seconds(int(WARM_UP_SECONDS / seconds(2)) or 1)  # The host dispatches a program's first calls more slowly.
    calls = max(2, round(ROUND_SECONDS / seconds(2)))
    return 1e3 * statistics.median(seconds(calls) for _ in range(ROUNDS))
