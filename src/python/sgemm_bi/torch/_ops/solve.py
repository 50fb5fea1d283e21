"""The GEMM, Cholesky and LU factors, and triangular solves, in float64, on tensors."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.launch import aligned, launch


def _stacked(x: Tensor, batch: torch.Size) -> Tensor:
    """As [matrices, rows, columns]."""
    shape = x.shape[-2:]
    return aligned(x.double().expand(*batch, *shape).reshape(math.prod(batch), *shape))


def _wide_copy(x: Tensor) -> Tensor:
    return x.to(torch.float64, memory_format=torch.contiguous_format, copy=True)


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """Of matrices with the same batch dimensions."""
    batch, (m, k), n = a.shape[:-2], a.shape[-2:], b.shape[-1]
    a, b = _stacked(a, batch), _stacked(b, batch)
    out = a.new_empty((*batch, m, n))
    first, second = (_c.Doubles(each.data_ptr(), *each.stride()) for each in (a, b))
    call = _c.wide_product(out=out.data_ptr(), a=first, b=second, batch=len(a), m=m, k=k, n=n)
    launch(out, call)
    return out


def factor(a: Tensor, pivoting: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Gives LU or Cholesky factors by columns, the pivots and LAPACK's `info`."""
    factors, batch, (m, n) = _wide_copy(a.mT).mT, a.shape[:-2], a.shape[-2:]
    pivots = a.new_empty((*batch, min(m, n) * pivoting), dtype=torch.int32)
    info = a.new_zeros(batch, dtype=torch.int32)
    if a.numel():
        call = _c.factor(
            a=factors.data_ptr(),
            pivots=pivots.data_ptr() * pivoting,
            info=info.data_ptr(),
            batch=info.numel(),
            m=m,
            n=n,
        )
        launch(a, call)
    return factors, pivots, info


def solve_triangular(a: Tensor, b: Tensor, upper: bool, unit: bool) -> Tensor:
    """The x for which a x = b. Their batch dimensions broadcast."""
    batch, (m, n) = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), b.shape[-2:]
    a, x = _stacked(a, batch), _wide_copy(b.expand(*batch, m, n))
    triangles = _c.Doubles(a.data_ptr(), *a.stride())
    call = _c.solve_triangular(
        b=x.data_ptr(), a=triangles, batch=len(a), m=m, n=n, upper=upper, unit=unit
    )
    launch(x, call)
    return x
