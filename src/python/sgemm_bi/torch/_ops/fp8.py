"""The FP8 product on tensors, dense or grouped, and its backward pass in 16 bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import (
    DTYPES,
    BadInputError,
    check_beside,
    check_device,
    needs_gradient,
    refuse_tangents,
)
from sgemm_bi.torch._core.custom_ops import quick_op
from sgemm_bi.torch._core.launch import address, dense, launch
from sgemm_bi.torch._ops.decoding import Layer, Norm
from sgemm_bi.torch._ops.dense import as_matrix, as_rows, product, shaped_like
from sgemm_bi.torch._ops.fp8_activations import Coded, codes_of_gate, codes_of_norm, encode
from sgemm_bi.torch._ops.fp8_weights import Fp8Weights, dequantized, scales_shape
from sgemm_bi.torch._ops.grouped import grouped_op
from sgemm_bi.torch._ops.rows import reduce_op


def is_cast(x: Tensor) -> bool:
    """By autocast."""
    return x.dtype in DTYPES and not x.is_meta and torch.is_autocast_enabled(x.device.type)


def working_type(x: Tensor) -> torch.dtype:
    """That of the operands and the results."""
    check_device("x", x)
    dtype = torch.get_autocast_dtype(x.device.type) if is_cast(x) else x.dtype
    if dtype not in (torch.bfloat16, torch.float16):
        raise BadInputError(
            f"x is {x.dtype}, but FP8 products take bfloat16 or float16: cast it, or use autocast"
        )
    return dtype


def _check(x: Tensor, weights: Fp8Weights, bias: Tensor | None, offsets: Tensor | None) -> None:
    codes, scales, format, parts = weights
    check_beside("the weight", codes, torch.uint8, "x", x)
    check_beside("the weight's scales", scales, torch.float32, "x", x)
    groups = () if offsets is None else tuple(offsets.shape)
    if codes.dim() < 2 or codes.shape[:-2] != groups or x.shape[1:] != codes.shape[-1:]:
        raise BadInputError(f"x is {list(x.shape)}, but the weight is {list(codes.shape)}")
    wanted = {
        _c.FORMAT_FP8_BLOCK: scales_shape(codes.shape, parts),
        _c.FORMAT_FP8: codes.shape[:-1],
        _c.FORMAT_FP8_TENSOR: (*groups, parts),
    }[format]
    if scales.shape != wanted:
        raise BadInputError(
            f"the scales are {list(scales.shape)}, but a weight of {list(codes.shape)} "
            f"needs {list(wanted)}"
        )
    if offsets is not None:
        check_beside("offsets", offsets, torch.int32, "x", x)
    if bias is not None:
        check_beside("bias", bias, x.dtype if bias.itemsize == 2 else torch.float32, "x", x)
        if bias.shape != codes.shape[:-1]:
            raise BadInputError(
                f"bias is {list(bias.shape)}, but the weight is {list(codes.shape)}"
            )


def product_into(
    out: Tensor,
    x: Tensor | Coded,
    weights: Fp8Weights,
    bias: Tensor | None,
    offsets: Tensor | None = None,
) -> Tensor:
    """For checked tensors, and a contiguous `out`."""
    codes, scales = dense(weights.codes), dense(weights.scales)
    bias, offsets = (None if each is None else dense(each) for each in (bias, offsets))
    a, pitch = (x.codes, 0) if isinstance(x, Coded) else as_rows(x)
    call = _c.fp8_product(
        out=out.data_ptr(),
        a=a.data_ptr(),
        a_scales=x.scales.data_ptr() if isinstance(x, Coded) else 0,
        weights=codes.data_ptr(),
        weight_scales=scales.data_ptr(),
        bias=address(bias),
        offsets=address(offsets),
        m=len(a),
        k=codes.shape[-1],
        n=codes.shape[-2] // weights.parts,
        groups=0 if offsets is None else len(offsets),
        parts=weights.parts,
        lda=pitch,
        dtype=DTYPES.get(a.dtype, _c.E4M3),
        out_dtype=DTYPES[out.dtype],
        bias_dtype=_c.F32 if bias is None else DTYPES[bias.dtype],
        format=weights.format,
    )
    launch(out, call)
    return out


def _empty_product(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    format: int,
    parts: int,
    bias: Tensor | None,
    offsets: Tensor | None,
    *unused: Tensor | None,
) -> Tensor:
    _check(x, Fp8Weights(codes, scales, format, parts), bias, offsets)
    return x.new_empty((x.shape[0], codes.shape[-2]))


def _product(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    format: int,
    parts: int,
    bias: Tensor | None,
    offsets: Tensor | None,
    master: Tensor | None,
    x_codes: Tensor | None,
    x_scales: Tensor | None,
) -> Tensor:
    """Only the backward pass reads `master`, which the codes were made from."""
    weights = Fp8Weights(codes, scales, format, parts)
    given = x if x_codes is None or x_scales is None else Coded(x_codes, x_scales)
    return product_into(_empty_product(x, *weights, bias, offsets), given, weights, bias, offsets)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, codes, scales, ctx.format, ctx.parts, bias, offsets, master = inputs[:8]
    ctx.bias_dtype = None if bias is None else bias.dtype
    weights = (codes, scales) if master is None else (master if x.requires_grad else None,)
    ctx.save_for_backward(
        x if master is not None and master.requires_grad else None, offsets, *weights
    )


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """With the bits that the mode gives a 16-bit layer."""
    (x, offsets, *weights), wanted = ctx.saved_tensors, ctx.needs_input_grad

    def times(a: Tensor, b: Tensor) -> Any:
        if offsets is None:
            return product(a, b, None, 1.0, 1.0, grad.dtype, True, 0)
        return grouped_op(a, b, offsets, grad.dtype, True)

    dx = None
    if wanted[0] and len(weights) == 1:
        dx = times(grad, weights[0])
    elif wanted[0]:
        dx = times(
            grad, dequantized(Fp8Weights(weights[0], weights[1], ctx.format, ctx.parts), grad.dtype)
        )
    dbias = reduce_op(grad[None], _c.ROW_SUM, ctx.bias_dtype, False)[0] if wanted[5] else None
    dweight = times(grad.T, x) if wanted[7] else None
    return dx, None, None, None, None, dbias, None, dweight, None, None


_product_op = quick_op("fp8_product", _product, _empty_product, _save, _backward)


def multiply_each(
    x: Tensor, layers: Sequence[Layer], norm: Norm | None, gate: tuple[Any, ...] | None
) -> list[Tensor]:
    """Layers on x, on its norm, or on its gate with those further arguments. It has no gradient."""
    if gate:
        coded = codes_of_gate(x, *gate)
    else:
        coded = codes_of_norm(x, norm) if norm else encode(as_matrix(x))
    return [
        product_into(
            x.new_empty(len(coded[0]), len(each.weight)),
            Coded(*coded),
            Fp8Weights(each.weight, each.scales, each.format),
            each.bias,
        )
        for each in layers
    ]


def multiply(
    x: Tensor,
    weights: Fp8Weights,
    bias: Tensor | None = None,
    *,
    master: Tensor | None = None,
    offsets: Tensor | None = None,
    coded: Coded | None = None,
) -> Tensor:
    """x[..., k] times the weights, whose `master` gets their gradient. `coded` is x, quantised.

    Groups of rows, which end at the `offsets`, take no bias.
    """
    dtype = working_type(x)
    refuse_tangents(x, bias, master)
    if x.dim() == 0 or x.shape[-1:] != weights.codes.shape[-1:]:
        raise BadInputError(f"x is {list(x.shape)}, but the weight is {list(weights.codes.shape)}")
    if bias is not None and is_cast(bias):
        bias = bias.to(dtype)
    master = master.to(dtype) if master is not None and needs_gradient(x, master) else None
    y = _product_op(
        as_matrix(x.to(dtype)), *weights, bias, offsets, master, *(coded or (None, None))
    )
    return shaped_like(y, x)
