"""Quantises and dequantises weights, and multiplies by them.

A weight is given as its codes, its scales, its format, its columns and its group size.
"""

from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES, BadInputError, check_beside, check_layer, check_type
from sgemm_bi.torch._core.custom_ops import quick_op
from sgemm_bi.torch._core.launch import address, dense, launch
from sgemm_bi.torch._ops.dense import as_rows, bias_gradient


def describe_weights(
    codes: Tensor, scales: Tensor, format: int, columns: int, group: int
) -> _c.Quantized:
    """For dense tensors."""
    return _c.Quantized(
        codes=codes.data_ptr(),
        scales=scales.data_ptr(),
        codes_bytes=codes.nbytes,
        scales_bytes=scales.nbytes,
        rows=codes.shape[0],
        columns=columns,
        format=format,
        group_size=group,
        version=_c.QUANTIZED_VERSION,
    )


def quantize_into(weights: _c.Quantized, codes: Tensor, values: Tensor) -> None:
    """Values on a CPU are streamed to codes on a GPU."""
    dtype = DTYPES[values.dtype]
    if values.device == codes.device:
        values, pitch = as_rows(values)
        call = _c.quantize(weights=weights, values=values.data_ptr(), ldvalues=pitch, dtype=dtype)
    else:
        values = dense(values)
        call = _c.quantize_from_host(
            weights=weights,
            values=values.data_ptr(),
            values_bytes=values.nbytes,
            rows=values.shape[0],
            columns=values.shape[1],
            dtype=dtype,
        )
    launch(codes, call)


def _empty_values(
    codes: Tensor, scales: Tensor, format: int, columns: int, group: int, dtype: torch.dtype
) -> Tensor:
    check_type("dtype", dtype)
    check_beside("scales", scales, torch.float32, "codes", codes)
    return codes.new_empty((codes.shape[0], columns), dtype=dtype)


def _dequantize(
    codes: Tensor, scales: Tensor, format: int, columns: int, group: int, dtype: torch.dtype
) -> Tensor:
    out = _empty_values(codes, scales, format, columns, group, dtype)
    codes, scales = dense(codes), dense(scales)
    weights = describe_weights(codes, scales, format, columns, group)
    launch(out, _c.dequantize(weights=weights, values=out.data_ptr(), dtype=DTYPES[dtype]))
    return out


def _empty_product(
    a: Tensor,
    bias: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    format: int,
    columns: int,
    group: int,
    backward: bool,
) -> Tensor:
    coded = a.dtype == torch.float8_e4m3fn and format == _c.FORMAT_SIGN and not backward
    if not coded and a.dtype not in (torch.bfloat16, torch.float16):
        raise BadInputError(f"x is {a.dtype}, but this quantised GEMM takes bfloat16 or float16")
    check_beside("codes", codes, codes.dtype, "x", a)
    check_beside("scales", scales, torch.float32, "x", a)
    k, n = (codes.shape[0], columns) if backward else (columns, codes.shape[0])
    check_layer(a, (codes.shape[0], columns), k, n, bias)
    return a.new_empty((a.shape[0], n), dtype=torch.bfloat16 if coded else a.dtype)


def _product(
    a: Tensor,
    bias: Tensor | None,
    codes: Tensor,
    scales: Tensor,
    format: int,
    columns: int,
    group: int,
    backward: bool,
) -> Tensor:
    out = _empty_product(a, bias, codes, scales, format, columns, group, backward)
    (a, pitch), codes, scales = as_rows(a), dense(codes), dense(scales)
    bias = None if bias is None else dense(bias)
    call = _c.quantized_product(
        weights=describe_weights(codes, scales, format, columns, group),
        out=out.data_ptr(),
        a=a.data_ptr(),
        bias=address(bias),
        m=a.shape[0],
        lda=pitch,
        operation=_c.BACKWARD_DX if backward else _c.FORWARD,
        dtype=DTYPES.get(a.dtype, _c.E4M3),
        out_dtype=DTYPES[out.dtype],
    )
    launch(out, call)
    return out


def _save_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[2:4])
    *ctx.form, ctx.is_backward = inputs[4:]


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_a = None
    if ctx.needs_input_grad[0]:
        grad_a = quantized_product(grad, None, *ctx.saved_tensors, *ctx.form, not ctx.is_backward)
    return grad_a, bias_gradient(grad) if ctx.needs_input_grad[1] else None, *[None] * 6


dequantize = quick_op("dequantize", _dequantize, _empty_values)
quantized_product = quick_op(
    "quantized_product", _product, _empty_product, _save_weights, _product_backward
)
