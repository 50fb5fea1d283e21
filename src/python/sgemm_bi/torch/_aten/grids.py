"""The mode's overrides of `grid_sample` and its gradients."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._aten.forms import every_form
from sgemm_bi.torch._aten.overrides import Override, require_real_type
from sgemm_bi.torch._core.checks import BadInputError, check_beside
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._ops.grids import grid_gradients, grid_sample


def _check(rank: int, x: Tensor, grid: Tensor, interpolation: int) -> None:
    if rank == 3 and interpolation == _c.SAMPLE_CUBIC:
        raise NotCovered("cubic weights in a volume")
    require_real_type(x.dtype)
    check_beside("the grid", grid, x.dtype, "the input", x)
    fits = x.ndim == grid.ndim == rank + 2 and (len(x), rank) == (len(grid), grid.shape[-1])
    if not (fits and all(x.shape[2:])):
        raise BadInputError(f"a grid of {list(grid.shape)} cannot sample {list(x.shape)}")


def _forward(rank: int, x: Tensor, grid: Tensor, *options: Any) -> Tensor:
    _check(rank, x, grid, options[0])
    return grid_sample(x, grid, options)


def _backward(rank: int, grad: Tensor, x: Tensor, grid: Tensor, *args: Any) -> Any:
    _check(rank, x, grid, args[0])
    check_beside("the gradient", grad, x.dtype, "the input", x)
    if grad.shape != (*x.shape[:2], *grid.shape[1:-1]):
        raise BadInputError(f"the gradient is {list(grad.shape)}, unlike the result")
    return grid_gradients(grad, x, grid, args[:3], args[3][0])


def _without_cudnn(settings: Settings, x: Tensor, *args: Any) -> Tensor:
    if x.ndim != 4:
        raise NotCovered
    return torch.grid_sampler_2d(x, *args)


def overrides() -> Iterator[Override]:
    yield Override("grid_sampler", _without_cudnn, composite=True)
    for rank in 2, 3:
        yield from every_form(f"grid_sampler_{rank}d", partial(_forward, rank), cached=True)
        yield from every_form(f"grid_sampler_{rank}d_backward", partial(_backward, rank))
