"""PyTorch's GRU and LSTM, which are cuDNN's on a GPU. They have no resets and no vmap, so seeds run in turn."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from benchmarks.problems import Data, Shape
from benchmarks.timing import Measurement, median_ms, relative_error

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


def _work(shape: Shape, data: Data, mode: str, dtype: torch.dtype) -> Callable[[], list[Any]]:
    def tensor(x: Any) -> torch.Tensor:
        return torch.from_numpy(np.array(x, np.float32)).to(DEVICE, dtype)

    runs = []
    for seed in range(shape.seeds or 1):
        params, xs, _, dys = jax.tree.map(lambda x: np.asarray(x)[seed], data) if shape.seeds else data  # noqa: B023
        layer = getattr(torch.nn, shape.cell.upper())(shape.hidden, shape.hidden, device=DEVICE, dtype=dtype)
        with torch.no_grad():
            for target, source in zip(layer.parameters(), params[:4], strict=True):
                target.copy_(tensor(np.asarray(source).T))
        runs.append((layer, tensor(xs).requires_grad_(mode == "train"), tensor(dys)))

    def one(layer: Any, xs: torch.Tensor, dys: torch.Tensor) -> tuple[Any, ...]:
        with torch.set_grad_enabled(mode == "train"):
            ys = layer(xs)[0]
        return (ys.detach(), *torch.autograd.grad(ys, [*layer.parameters(), xs], dys)) if mode == "train" else (ys,)

    return lambda: [one(*run) for run in runs]


def _graphed(call: Callable[[], Any]) -> Callable[[], None]:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def measure(shape: Shape, data: Data, mode: str, exact: Any) -> Measurement:
    """The fastest of eager and CUDA-graph replay and, in 16 bits, of both formats. `exact` is without resets."""
    found = []
    for dtype in [torch.float32] if data.xs.dtype == np.float32 else [torch.float16, torch.bfloat16]:
        call = _work(shape, data, mode, dtype)
        parts = [[x.float().cpu().numpy() for x in run] for run in call()]
        stacked = [np.stack(p if i in (0, 5) else [x.T for x in p]) for i, p in enumerate(zip(*parts, strict=True))]
        error = relative_error([x if shape.seeds else x[0] for x in stacked], exact)
        calls, wait = ([call, _graphed(call)], torch.cuda.synchronize) if DEVICE == "cuda" else ([call], lambda: None)
        found.append(Measurement(min(median_ms(c, lambda _: wait()) for c in calls), error))  # noqa: B023
    if DEVICE == "cuda":
        torch.cuda.empty_cache()
    return min(found)
