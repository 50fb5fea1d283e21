"""Adds rows at an index, in a written order."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.launch import dense, launch, single
from sgemm_bi.torch._ops.gather import Terms, gather_sum, terms_by_target


def _add_to_copies(out: Tensor, leading: int, targets: Tensor, x: Tensor, alpha: float) -> None:
    """Works on just the rows that are named. Each has a copy for every time that it is."""
    targets, order = targets.sort(stable=True)
    firsts = torch.searchsorted(targets, targets)
    skipped, out = targets < 0, out if leading else out[None]
    x = x.reshape(len(order), *out.shape[max(leading, 1) :])
    if out.dtype == torch.float64 and skipped.any():  # padding, which only embeddings have
        _add_to_copies(out, max(leading, 1), targets[~skipped], x[order[~skipped]], alpha)
        return
    sizes = out.shape[: max(leading, 1)]
    places = tuple(targets // math.prod(sizes[i + 1 :]) % size for i, size in enumerate(sizes))
    copies = out[places].contiguous()
    if out.dtype == torch.float64:
        terms = Terms(terms_by_target(firsts, len(order)).starts, order)
        copies = copies.add(gather_sum(x, 0, terms, out.dtype), alpha=alpha)
    else:
        add_rows(copies, 1, firsts, x[order], alpha)
    out[places] = copies[firsts]


def add_rows(out: Tensor, leading: int, targets: Tensor, x: Tensor, alpha: float = 1) -> None:
    """Adds x's rows to those of `out`, whose first `leading` dimensions the targets count."""
    if not (x.numel() and out.numel()):
        return
    rows = out.shape[:leading]
    if out.dtype == torch.float64 or (
        not out.is_contiguous() and 4 * targets.numel() < math.prod(rows)
    ):
        _add_to_copies(out, leading, targets.flatten().long(), x, alpha)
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
