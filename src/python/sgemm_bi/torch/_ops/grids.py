"""Sampling at a grid's points, on tensors. Callers check devices, types and shapes."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import WIDE_DTYPES
from sgemm_bi.torch._core.launch import address, dense, launch
from sgemm_bi.torch._ops.gather import Terms, gather_sum, terms_by_target

Options = tuple[int, int, bool]  # SgbGridSample's interpolation, outside and align_corners

_TAP_BITS = {_c.SAMPLE_NEAREST: 0, _c.SAMPLE_LINEAR: 1, _c.SAMPLE_CUBIC: 2}  # along a dimension


def _fields(x: Tensor, grid: Tensor, options: Options) -> dict[str, Any]:
    return {
        "x": x.data_ptr(),
        "grid": grid.data_ptr(),
        "batch": len(x),
        "channels": x.shape[1],
        "points": math.prod(grid.shape[1:-1]),
        "dtype": WIDE_DTYPES[x.dtype],
        **dict(zip(("width", "height", "depth"), reversed(x.shape[2:]), strict=False)),
        **dict(zip(("interpolation", "outside", "align_corners"), options, strict=True)),
    }


def grid_sample(x: Tensor, grid: Tensor, options: Options) -> Tensor:
    out, x, grid = x.new_empty((*x.shape[:2], *grid.shape[1:-1])), dense(x), dense(grid)
    launch(out, _c.grid_sample(out=out.data_ptr(), **_fields(x, grid, options)))
    return out


def grid_gradients(
    grad: Tensor, x: Tensor, grid: Tensor, options: Options, wants_dx: bool
) -> tuple[Tensor | None, Tensor]:
    grad, x, grid, dgrid = dense(grad), dense(x), dense(grid), grid.new_empty(grid.shape)
    bits, points = _TAP_BITS[options[0]] * grid.shape[-1], math.prod(grid.shape[:-1])
    targets, weights = (
        x.new_empty(points << bits, dtype=each) if wants_dx else None
        for each in (torch.int64, torch.float64)
    )
    call = _c.grid_sample_backward(
        grad=grad.data_ptr(),
        dgrid=dgrid.data_ptr(),
        targets=address(targets),
        weights=address(weights),
        **_fields(x, grid, options),
    )
    launch(x, call)
    if targets is None or weights is None:
        return None, dgrid
    starts, taps, _ = terms_by_target(targets, len(x) * math.prod(x.shape[2:]))
    terms = Terms(starts, taps >> bits, weights[taps])
    by_channel = gather_sum(grad.transpose(0, 1).reshape(x.shape[1], points), 1, terms, x.dtype)
    return by_channel.view(x.transpose(0, 1).shape).transpose(0, 1).contiguous(), dgrid
