"""Running sums on tensors."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.launch import dense, launch


def running_sums(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    """`dim` counts from 0."""
    x = dense(x)
    out = x.new_empty(x.shape, dtype=dtype)
    if out.numel():
        call = _c.cumsum(
            out=out.data_ptr(),
            x=x.data_ptr(),
            rows=math.prod(x.shape[:dim]),
            length=x.shape[dim] if x.ndim else 1,
            inner=math.prod(x.shape[dim + 1 :]),
            dtype=DTYPES[x.dtype],
            out_dtype=DTYPES[dtype],
        )
        launch(out, call)
    return out
