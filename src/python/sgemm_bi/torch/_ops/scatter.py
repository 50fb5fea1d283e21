"""Adds rows at an index, in a written order."""

from __future__ import annotations

import math

from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.launch import dense, launch, single


def add_rows(out: Tensor, leading: int, targets: Tensor, x: Tensor, alpha: float = 1) -> None:
    """Adds x's rows to those of `out`, whose first `leading` dimensions the targets count."""
    if not (x.numel() and out.numel()):
        return
    total, x = dense(out), dense(x)
    if x.untyped_storage().data_ptr() == total.untyped_storage().data_ptr():
        x = x.clone()
    targets, sources = targets.flatten().long().contiguous().sort(stable=True)
    call = _c.scatter_add(
        out=total.data_ptr(),
        x=x.data_ptr(),
        targets=targets.data_ptr(),
        sources=sources.data_ptr(),
        out_rows=math.prod(out.shape[:leading]),
        count=targets.numel(),
        width=math.prod(out.shape[leading:]),
        dtype=DTYPES[x.dtype],
        out_dtype=DTYPES[out.dtype],
        alpha=single(alpha),
    )
    launch(total, call)
    if total is not out:
        out.copy_(total)
