"""Functions, sums and products that are computed in float64, on tensors."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import WIDE_DTYPES, BadInputError
from sgemm_bi.torch._core.launch import dense, launch
from sgemm_bi.torch._ops.elementwise import Operand, result_layout


def wide_map(function: int, dtype: torch.dtype, *operands: Operand) -> Tensor:
    """One of the library's `WIDE_` functions. Operands broadcast, and may have any real type."""
    tensors = [each for each in operands if isinstance(each, Tensor)]
    beside = next((each for each in tensors if each.is_cuda), tensors[0])
    shape, strides = result_layout(*[(each.shape, each.stride()) for each in tensors])
    out = beside.new_empty_strided(shape, strides, dtype=dtype)
    described, copies = {}, []
    for name, each in zip("abc", operands, strict=False):
        if isinstance(each, Tensor) and each.device != out.device:
            if each.ndim or not each.is_cpu:
                raise BadInputError(f"the operands are on {out.device} and on {each.device}")
            each = each.item()
        if not isinstance(each, Tensor):
            described[name] = _c.WideOperand(value=each)
            continue
        each = each if each.dtype in WIDE_DTYPES else each.double()
        if each.numel() > 1 and (each.shape, each.stride()) != (shape, strides):
            each = torch.empty_like(out, dtype=each.dtype).copy_(each)
        copies.append(each.clone() if each.data_ptr() % each.itemsize else each)
        repeats = each.numel() == 1
        described[name] = _c.WideOperand(copies[-1].data_ptr(), 0, WIDE_DTYPES[each.dtype], repeats)
    if out.numel():
        call = _c.wide_map(
            out=out.data_ptr(),
            count=out.numel(),
            function=function,
            out_dtype=WIDE_DTYPES[dtype],
            **described,
        )
        launch(out, call)
    return out


def wide_fold(x: Tensor, dim: int, dtype: torch.dtype, multiplies: bool, running: bool) -> Tensor:
    """Along `dim`, which counts from 0, and which is dropped unless the values are `running`."""
    x = dense(x if x.dtype in WIDE_DTYPES else x.double())
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    out = x.new_empty(x.shape if running else before + after, dtype=dtype)
    if out.numel():
        call = _c.wide_fold(
            out=out.data_ptr(),
            x=x.data_ptr(),
            rows=math.prod(before),
            length=x.shape[dim] if x.ndim else 1,
            inner=math.prod(after),
            dtype=WIDE_DTYPES[x.dtype],
            out_dtype=WIDE_DTYPES[dtype],
            multiplies=multiplies,
            running=running,
        )
        launch(out, call)
    return out
