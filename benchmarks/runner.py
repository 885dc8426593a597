"""Compiles, checks and times the cases. With several processes, all compile first and then time one after another."""

import json
import multiprocessing
import sys
import time
from collections import ChainMap
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import torch

import jaxgru
from benchmarks import cudnn, exact
from benchmarks.contenders import Contender, contenders, work
from benchmarks.problems import Data, Shape, draw
from benchmarks.sections import Case
from benchmarks.timing import Prepared, median_ms


def _prepare_one(case: Case, contender: Contender, data: Data, wanted: list[Any]) -> Prepared:
    args = jax.jit(contender.weights)(data.params), *data[1:]
    start = time.perf_counter()
    compiled = jax.jit(work(contender.layer, case.mode, case.shape.seeds)).lower(*args).compile()
    figures = {"compile_s": time.perf_counter() - start}
    figures["temporary_mib"] = compiled.memory_analysis().temp_size_in_bytes / 2**20  # type: ignore[union-attr]
    got = list(compiled(*args))
    if case.mode == "train":
        got[1] = jax.jit(lambda params, grads: jax.vjp(contender.weights, params)[1](grads))(data.params, got[1])
    figures["error"] = exact.error(jax.tree.leaves(got), wanted)
    return Prepared(lambda: median_ms(lambda: compiled(*args)), figures)


def _prepare(case: Case) -> dict[str, list[Prepared]]:
    print(time.strftime("%X"), "preparing", case.mode, case.dtype, case.shape, file=sys.stderr)
    if case.mode == "ppo":
        from benchmarks import ppo  # Only this section needs gymnax.

        return {name: [ppo.prepare(case.shape, name)] for name in case.contenders}
    data, train = draw(case.shape, case.dtype, case.reset_rate, case.long_memory, case.cotangent), case.mode == "train"
    wanted, known = exact.results(data, train), contenders(case.mode)
    prepared = {
        name: cudnn.prepare(case.shape, data, train)
        if name == "torch"
        else [_prepare_one(case, known[name], data, wanted)]
        for name in case.contenders
    }
    torch.cuda.empty_cache()
    return prepared


def _share(queue: Any, barrier: Any, lock: Any) -> dict[int, dict[str, Any]]:
    """Prepares cases from the queue until it gives `None`. When all processes are ready, they take turns to time."""
    try:
        _prepare(Case(Shape("gru", 2, 2, 2), ("jaxgru", "flax")))  # No contender pays for loading the compilers.
        prepared = {index: _prepare(case) for index, case in iter(queue.get, None)}
    finally:
        barrier.wait()
    with lock:
        return {index: _time(index, contenders) for index, contenders in prepared.items()}


def _time(index: int, contenders: dict[str, list[Prepared]]) -> dict[str, Any]:
    """The figures of each contender's fastest candidate. They are logged at once, in case the run is cut short."""
    figures = {
        name: min(({"ms": p.time()} | p.figures for p in candidates), key=lambda found: found["ms"])
        for name, candidates in contenders.items()
    }
    print(time.strftime("%X"), "timed case", index, json.dumps(figures), file=sys.stderr)
    return figures


def measure(cases: list[Case], jobs: int) -> list[dict[str, Any]]:
    """The figures of each contender in each case. All the contenders of a case run in the same process."""
    context, jobs = multiprocessing.get_context("spawn"), min(jobs, len(cases))
    with context.Manager() as manager, ProcessPoolExecutor(jobs, context) as pool:
        queue, barrier, lock = manager.Queue(), manager.Barrier(jobs), manager.Lock()
        for item in (*enumerate(cases), *[None] * jobs):
            queue.put(item)
        shares = [pool.submit(_share, queue, barrier, lock) for _ in range(jobs)]
        figures = ChainMap(*(share.result() for share in shares))
    return [figures[index] for index in range(len(cases))]


def environment() -> dict[str, Any]:
    versions = {"jaxgru": jaxgru.__version__, "jax": jax.__version__, "torch": str(torch.__version__)}
    return {"device": jax.devices()[0].device_kind, **versions, "cudnn": torch.backends.cudnn.version()}
