"""Weighted sums of the slices that an index picks, on tensors."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.cached_calls import cached
from sgemm_bi.torch._core.checks import WIDE_DTYPES
from sgemm_bi.torch._core.launch import address, dense, launch

GATHERED_DTYPES = {**WIDE_DTYPES, torch.uint8: _c.U8}


class Terms(NamedTuple):
    """The contiguous arrays of SgbGather of the same names."""

    starts: Tensor
    sources: Tensor
    weights: Tensor | None = None


def terms_by_target(targets: Tensor, count: int) -> Terms:
    """Result i sums the places at which `targets` has i, in their order."""
    keys = torch.int32 if count < 2**31 - 1 else torch.int64  # which take twice as long to sort
    ordered, sources = targets.flatten().to(keys).contiguous().sort(stable=True)
    places = torch.arange(count + 1, dtype=keys, device=targets.device)
    return Terms(torch.searchsorted(ordered, places), sources)


@cached
def gather_sum(x: Tensor, dim: int, terms: Terms, dtype: torch.dtype) -> Tensor:
    """Along `dim`, which counts from 0."""
    x, count = dense(x), len(terms.starts) - 1
    out = x.new_empty((*x.shape[:dim], count, *x.shape[dim + 1 :]), dtype=dtype)
    if out.numel():
        call = _c.gather_sum(
            out=out.data_ptr(),
            x=x.data_ptr(),
            starts=terms.starts.data_ptr(),
            sources=terms.sources.data_ptr(),
            weights=address(terms.weights),
            rows=math.prod(x.shape[:dim]),
            length=x.shape[dim],
            out_length=count,
            terms=terms.sources.numel(),
            inner=math.prod(x.shape[dim + 1 :]),
            dtype=GATHERED_DTYPES[x.dtype],
            out_dtype=GATHERED_DTYPES[dtype],
        )
        launch(out, call)
    return out
