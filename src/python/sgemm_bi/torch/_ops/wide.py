"""Functions, sums and products that are computed in float64, on tensors."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.cached_calls import cached
from sgemm_bi.torch._core.checks import WIDE_DTYPES, BadInputError
from sgemm_bi.torch._core.launch import aligned, dense, launch
from sgemm_bi.torch._ops.elementwise import Operand, result_layout


def _empty_result(dtype: torch.dtype, *tensors: Tensor) -> Tensor:
    beside = next((each for each in tensors if each.is_cuda), tensors[0])
    for each in tensors:
        if each.device != beside.device and (each.ndim or not each.is_cpu):
            raise BadInputError(f"the operands are on {beside.device} and on {each.device}")
    shape, strides = result_layout(*[(each.shape, each.stride()) for each in tensors])
    return beside.new_empty_strided(shape, strides, dtype=dtype)


def _laid_out_as(x: Tensor, out: Tensor, dtype: torch.dtype) -> Tensor:
    """It, or a copy."""
    if (x.shape, x.stride(), x.dtype, x.device) == (out.shape, out.stride(), dtype, out.device):
        return aligned(x)
    return torch.empty_like(out, dtype=dtype).copy_(x)


@cached
def wide_map(function: int, dtype: torch.dtype, *operands: Operand) -> Tensor:
    """One of the library's `WIDE_` functions. Operands broadcast, and may have any real type."""
    out = _empty_result(dtype, *(each for each in operands if isinstance(each, Tensor)))
    described, copies = {}, []
    for name, each in zip("abc", operands, strict=False):
        if not isinstance(each, Tensor) or each.device != out.device:
            described[name] = _c.WideOperand(
                value=each.item() if isinstance(each, Tensor) else each
            )
            continue
        kind, repeats = (
            each.dtype if each.dtype in WIDE_DTYPES else torch.float64,
            each.numel() == 1,
        )
        copies.append(aligned(each.to(kind)) if repeats else _laid_out_as(each, out, kind))
        described[name] = _c.WideOperand(copies[-1].data_ptr(), 0, WIDE_DTYPES[kind], repeats)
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


@cached
def complex_product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    out = _empty_result(dtype, a, b)
    a, b = (_laid_out_as(each, out, dtype) for each in (a, b))
    call = _c.complex_product(
        out=out.data_ptr(),
        a=a.data_ptr(),
        b=b.data_ptr(),
        count=out.numel(),
        dtype=WIDE_DTYPES[dtype.to_real()],
    )
    launch(out, call)
    return out


@cached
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
