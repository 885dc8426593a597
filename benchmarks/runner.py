"""Compiles, checks and times the cases. With several processes, all compile first and then time one after another."""

import math
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from multiprocessing.connection import Connection
from multiprocessing.queues import SimpleQueue
from operator import itemgetter
from typing import Any

import jax
import torch

import jaxgru
from benchmarks import cudnn, exact, layers
from benchmarks.contenders import Contender, contenders, step_contenders, work
from benchmarks.problems import Data, Shape, Step, StepData, draw, draw_step
from benchmarks.recurrences import RECURRENCES
from benchmarks.sections import Case, target, without_target
from benchmarks.timing import SHORT_MS, TURNS, Figures, Prepared, compile_call, median_ms

# Compiles and checks the contender of a given name, and returns its candidates, of which the fastest counts.
Preparer = Callable[[str], list[Prepared]]


def _prepare_one(case: Case, contender: Contender, data: Data | StepData, wanted: list[torch.Tensor]) -> Prepared:
    """Compiles a JAX contender, and measures its error against the exact results."""

    def as_gradient_of_params(params: object, dweights: object) -> object:
        _, pullback = jax.vjp(contender.weights, params)
        return pullback(dweights)

    weights = jax.jit(contender.weights)(data.params)
    args = (weights, data.xs, data.reset, data.dys)
    compiled, figures = compile_call(work(contender.layer, case.mode, case.shape.seeds), *args)
    got = compiled(*args)
    if case.mode == "train":
        ys, dweights, dxs = got
        got = (ys, jax.jit(as_gradient_of_params)(data.params, dweights), dxs)
    figures["error"] = exact.error(jax.tree.leaves(got), wanted)
    return Prepared(lambda: median_ms(lambda: compiled(*args)), figures)


def _step_preparer(case: Case, step: Step) -> Preparer:
    data = draw_step(case.shape, step, case.dtype, case.reset_rate)
    known = step_contenders(RECURRENCES[case.shape.cell])
    wanted = exact.in_float64(work(known["written"].layer, case.mode, case.shape.seeds), data)
    return lambda name: [_prepare_one(case, known[name], data, wanted)]


def _suite_preparer(case: Case) -> Preparer:
    data = draw(case.shape, case.dtype, case.reset_rate, case.long_memory, case.cotangent)
    train = case.mode == "train"
    wanted = exact.results(data, train)
    known = contenders(case.mode)

    def prepare(name: str) -> list[Prepared]:
        if name == "torch":
            return cudnn.prepare(case.shape, data, train)
        return [_prepare_one(case, known[name], data, wanted)]

    return prepare


def _preparer(case: Case) -> Preparer:
    if case.mode == "ppo":
        from benchmarks import ppo  # Only this section needs gymnax.

        return lambda name: [ppo.prepare(case.shape, name)]
    if case.layer:
        return layers.preparer(case.shape, case.layer)
    if case.step:
        return _step_preparer(case, case.step)
    return _suite_preparer(case)


@contextmanager
def _sparing_the_rest(what: str) -> Iterator[None]:
    """Prints an exception and goes on, so that one failure does not lose the rest of a long run."""
    try:
        yield
    except Exception:
        print(f"{what} failed:", traceback.format_exc(), sep="\n", file=sys.stderr)


@contextmanager
def _limited_to(architecture: str | None) -> Iterator[None]:
    """Sets `JAXGRU_TARGET`. Only that variable is restored, because Mosaic sets others when it is first imported."""
    before = os.environ.get("JAXGRU_TARGET", "")
    os.environ["JAXGRU_TARGET"] = architecture or before
    try:
        yield
    finally:
        os.environ["JAXGRU_TARGET"] = before


def _say(doing: str, case: Case) -> None:
    print(time.strftime("%X"), doing, case.mode, case.dtype, case.shape, file=sys.stderr)


def _prepare(case: Case, deadline: float = math.inf) -> dict[str, list[Prepared]]:
    """The candidates of each contender that did not fail, and that was begun before the deadline."""
    prepared = {}
    with _sparing_the_rest(str(case.shape)):
        prepare = _preparer(case)
        for contender in case.contenders:
            if time.time() >= deadline:
                break
            _say(f"compiling {contender}:", case)
            with _sparing_the_rest(f"On {case.shape}, {contender}"), _limited_to(target(contender)):
                prepared[contender] = prepare(without_target(contender))
        torch.cuda.empty_cache()
    return prepared


def _fastest(candidates: list[Prepared]) -> Figures:
    timed = [{"ms": candidate.time()} | candidate.figures for candidate in candidates]
    return min(timed, key=itemgetter("ms"))


def _median(turns: list[Figures]) -> Figures:
    return sorted(turns, key=itemgetter("ms"))[len(turns) // 2]


def _time(case: Case, prepared: dict[str, list[Prepared]]) -> dict[str, Figures]:
    """The figures of each contender's fastest candidate. The host's speed drifts, so calls bound by it take turns."""
    _say("timing", case)
    is_on_cpu = jax.default_backend() == "cpu"
    turns: dict[str, list[Figures]] = {name: [] for name in prepared}
    for turn in range(TURNS):
        for name, candidates in prepared.items():
            is_short = bool(turns[name]) and turns[name][0]["ms"] < SHORT_MS
            if turn == 0 or is_short or is_on_cpu:
                with _sparing_the_rest(f"On {case.shape}, timing {name}"):
                    turns[name].append(_fastest(candidates))
    return {name: _median(timed) for name, timed in turns.items() if timed}


def _work(
    cases: list[Case], queue: "SimpleQueue[int | None]", parent: Connection, jobs: int, warm_up: bool, deadline: float
) -> None:
    """A worker process, which compiles some cases and then times them.

    The worker takes indices of cases from the queue until it gets `None`, and sends its parent the list of those that
    it has prepared. When the parent answers, the worker sends each case's index and figures, and finally `None`.
    """
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // jobs))  # PyTorch's threads spin, and crawl when they outnumber the cores.
    if warm_up:
        _prepare(Case(Shape("gru", 2, 2, 2), ("jaxgru", "flax")))
    prepared = {}
    for index in iter(queue.get, None):
        if time.time() < deadline:
            prepared[index] = _prepare(cases[index], deadline)
    torch.set_num_threads(threads)
    parent.send(list(prepared))
    parent.recv()
    for index, ready in prepared.items():
        parent.send((index, _time(cases[index], ready)))
        torch.cuda.empty_cache()  # Each CUDA graph has a pool of its own, and the next process may need that memory.
    parent.send(None)
    with suppress(EOFError):
        parent.recv()  # Freeing the GPU now would disturb the next process's timings.


def measure(cases: list[Case], jobs: int, warm_up: bool, seconds: float) -> Iterator[tuple[int, dict[str, Figures]]]:
    """Each case's index and the figures of its contenders, which all run in one process.

    A process that dies loses only its own cases. No contender is begun after `seconds`. With `warm_up`, no compile
    time includes loading the compilers.
    """
    context = multiprocessing.get_context("spawn")
    jobs = min(jobs, len(cases))
    deadline = time.time() + seconds
    queue: SimpleQueue[int | None] = context.SimpleQueue()
    for index in range(len(cases)):
        queue.put(index)
    for _ in range(jobs):
        queue.put(None)

    workers = []
    for _ in range(jobs):
        worker, parent = context.Pipe()
        context.Process(target=_work, args=(cases, queue, parent, jobs, warm_up, deadline), daemon=True).start()
        parent.close()
        workers.append(worker)

    prepared_indices = {}
    for worker in workers:
        with suppress(EOFError, ConnectionError):
            prepared_indices[worker] = worker.recv()
    for worker in sorted(prepared_indices, key=lambda worker: prepared_indices[worker]):
        with suppress(EOFError, ConnectionError):
            worker.send("time")
            yield from iter(worker.recv, None)


def environment() -> dict[str, Any]:
    """What the JSON says about the machine and the libraries of a run."""
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "device": jax.devices()[0].device_kind,
        "cores": len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
        "jaxgru": jaxgru.__version__,
        "jax": jax.__version__,
        "torch": str(torch.__version__),
        "cudnn": torch.backends.cudnn.version(),
        "variables": {name: os.environ[name] for name in sorted(os.environ) if name.startswith("JAXGRU_")},
    }
