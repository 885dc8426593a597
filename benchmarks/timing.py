"""How time is measured."""

import re
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

ROUNDS = 7
ROUND_SECONDS = 0.015
WARM_UP_SECONDS = 0.1

# The host's speed drifts. So a call on a CPU, or one that is shorter than `SHORT_MS`, is timed `TURNS` times.
SHORT_MS = 0.5
TURNS = 3

Figures = dict[str, Any]  # What the JSON holds for one contender, such as "ms", "error" and "kernels".


class Prepared(NamedTuple):
    """A contender that is compiled and checked. `time()` gives its milliseconds."""

    time: Callable[[], float]
    figures: Figures


def compile_call(function: Callable[..., object], *args: object) -> tuple[jax.stages.Compiled, Figures]:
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
    """The names of jaxgru's kernels in a lowered program's text, each once."""
    names = re.findall(r"jaxgru_(\w+)_mosaic_gpu\b", program)
    return list(dict.fromkeys(names))


def median_ms(call: Callable[[], Any], wait: Callable[[Any], Any] = jax.block_until_ready) -> float:
    """The median, over rounds of calls back to back, of the wall time for one call."""

    def seconds_per_call(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    # The host dispatches a program's first calls more slowly, so those are not timed.
    seconds_per_call(1)
    warm_up_calls = max(1, int(WARM_UP_SECONDS / seconds_per_call(2)))
    seconds_per_call(warm_up_calls)
    calls_per_round = max(2, round(ROUND_SECONDS / seconds_per_call(2)))
    return 1e3 * statistics.median(seconds_per_call(calls_per_round) for _ in range(ROUNDS))
