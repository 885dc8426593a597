"""The float64 results that errors are measured against, from PyTorch's autograd on a plain loop."""

from typing import Any

import jax
import numpy as np
import torch

from benchmarks.problems import Data

DEVICE = "cuda" if jax.default_backend() == "gpu" else "cpu"


def tensor(x: Any, dtype: torch.dtype = torch.float64) -> torch.Tensor:
    return (x if torch.is_tensor(x) else torch.from_numpy(np.array(x, np.float32))).to(DEVICE).to(dtype)


def results(data: Data, train: bool, resets: bool = True) -> list[torch.Tensor]:
    """The outputs and, in training, the gradients of the four parameters and of the inputs."""
    w_ih, w_hh, b_ih, b_hh, xs = leaves = [tensor(x).requires_grad_(train) for x in (*data.params[:4], data.xs)]
    keep = 1 - resets * tensor(data.reset)[..., None]
    h = c = torch.zeros_like(xs[..., 0, :, :])
    ys = []
    for x, kept in zip(xs.unbind(-3), keep.unbind(-3), strict=True):
        h, c = h * kept, c * kept
        gi, gh = x @ w_ih + b_ih[..., None, :], h @ w_hh + b_hh[..., None, :]
        if w_hh.shape[-1] == 3 * w_hh.shape[-2]:
            (i_r, i_z, i_n), (h_r, h_z, h_n) = gi.chunk(3, -1), gh.chunk(3, -1)
            h = torch.lerp(torch.tanh(i_n + torch.sigmoid(i_r + h_r) * h_n), h, torch.sigmoid(i_z + h_z))
        else:
            i, f, g, o = (gi + gh).chunk(4, -1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
        ys.append(h)
    outputs = torch.stack(ys, -3)
    return [outputs.detach(), *(torch.autograd.grad(outputs, leaves, tensor(data.dys)) if train else ())]


def error(got: list[Any], exact: list[torch.Tensor]) -> float:
    """The largest ‖got − exact‖ / ‖exact‖ among the arrays. NaN counts as largest."""
    return float(
        np.max([float((tensor(a) - b).norm() / b.norm().clamp(min=1e-300)) for a, b in zip(got, exact, strict=True)])
    )
