"""Weights in 8, 4 or 1 bits, and their GEMMs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.launch import (
    DTYPES,
    BadInputError,
    address,
    check_beside,
    check_device,
    check_floating,
    check_type,
    dense,
    launch,
)
from sgemm_bi.torch._ops.dense import as_rows, bias_gradient
from sgemm_bi.torch.linear import as_matrix, check_layer, shaped_like

FORMAT_VERSION = _c.QUANTIZED_VERSION
FORMATS = {
    "fp8": _c.FORMAT_FP8,
    "fp8_tensor": _c.FORMAT_FP8_TENSOR,
    "fp4": _c.FORMAT_FP4,
    "sign": _c.FORMAT_SIGN,
}

Shape = tuple[int, ...]


def stored_form(
    format: str, rows: int, columns: int, group_size: int
) -> tuple[torch.dtype, Shape, Shape]:
    """The codes' type and shape, and the scales' shape."""
    if format not in FORMATS:
        raise BadInputError(f"the format is {format!r}, not one of {list(FORMATS)}")
    if group_size not in (64, 128):
        raise BadInputError(f"group_size is {group_size}, not 64 or 128")
    if format == "sign":
        return torch.int32, (rows, (columns + 31) // 32), (rows,)
    if format != "fp4":
        return torch.uint8, (rows, columns), (rows,)
    if columns % group_size:
        raise BadInputError(
            f"the weight has {columns} columns, not a multiple of the group size, {group_size}"
        )
    return torch.uint8, (rows, columns // 2), (rows, columns // group_size)


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """An [out, in] matrix as codes and float32 scales. `quantize` and `sign_weight` make one."""

    codes: Tensor
    scales: Tensor
    format: str
    in_features: int
    group_size: int = 128

    def __post_init__(self) -> None:
        check_device("codes", self.codes)
        rows = self.codes.shape[0] if self.codes.dim() else 0
        dtype, *shapes = stored_form(self.format, rows, self.in_features, self.group_size)
        parts = (("codes", self.codes, dtype), ("scales", self.scales, torch.float32))
        for (name, tensor, wanted), shape in zip(parts, shapes, strict=True):
            if tensor is None or tensor.shape != shape or tensor.dtype != wanted:
                given = "missing" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
                raise BadInputError(
                    f"{name} is {given}, but {self.format} weights of [{rows}, {self.in_features}] "
                    f"have {wanted} {list(shape)}"
                )
        check_beside("scales", self.scales, torch.float32, "codes", self.codes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[0], self.in_features

    def to(self, device: torch.device | str | int) -> QuantizedWeight:
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device))

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """Each code times its scale, in float32, rounded to `dtype`."""
        values: Tensor = _dequantize_op(*_parts(self), dtype)
        return values


torch.serialization.add_safe_globals([QuantizedWeight])


def _parts(q: QuantizedWeight) -> tuple[Tensor, Tensor, int, int, int]:
    return q.codes, q.scales, FORMATS[q.format], q.in_features, q.group_size


def _weights(codes: Tensor, scales: Tensor, format: int, columns: int, group: int) -> _c.Quantized:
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
        version=FORMAT_VERSION,
    )


def quantize(
    weight: Tensor,
    format: str,
    group_size: int = 128,
    *,
    device: torch.device | str | int | None = None,
) -> QuantizedWeight:
    """Quantises an [out, in] matrix as "fp8" (a scale for each row), "fp8_tensor" or "fp4".

    With a GPU as `device`, a CPU tensor is streamed there through at most 32 MiB, and only the
    codes and scales stay.
    """
    check_floating("weight", weight)
    if weight.dim() != 2:
        raise BadInputError(f"weight is {list(weight.shape)}, not [out, in]")
    if format == "sign":
        raise BadInputError("the format is 'sign', whose weights come from sign_weight()")
    rows, columns = weight.shape
    dtype, *shapes = stored_form(format, rows, columns, group_size)
    place = weight.device if device is None else torch.empty(0, device=device).device
    if place != weight.device and not (weight.is_cpu and place.type == "cuda"):
        return quantize(weight, format, group_size).to(place)
    codes = torch.empty(shapes[0], dtype=dtype, device=place)
    scales = torch.empty(shapes[1], dtype=torch.float32, device=place)
    q = QuantizedWeight(codes, scales, format, columns, group_size)
    weights, kind = _weights(*_parts(q)), DTYPES[weight.dtype]
    if place != weight.device:
        values = dense(weight.detach())
        call = _c.quantize_from_host(
            weights=weights,
            values=values.data_ptr(),
            values_bytes=values.nbytes,
            rows=rows,
            columns=columns,
            dtype=kind,
        )
        launch(codes, call)
    elif not weight.is_meta:
        values, pitch = as_rows(weight.detach())
        call = _c.quantize(weights=weights, values=values.data_ptr(), ldvalues=pitch, dtype=kind)
        launch(codes, call)
    return q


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
    weights = _weights(codes, scales, format, columns, group)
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
    coded = a.dtype == torch.float8_e4m3fn and format == FORMATS["sign"] and not backward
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
        weights=_weights(codes, scales, format, columns, group),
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


def _keep_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[2:4])
    *ctx.form, ctx.is_backward = inputs[4:]


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_a = None
    if ctx.needs_input_grad[0]:
        grad_a = _product_op(grad, None, *ctx.saved_tensors, *ctx.form, not ctx.is_backward)
    return grad_a, bias_gradient(grad) if ctx.needs_input_grad[1] else None, *[None] * 6


_PARTS = "Tensor codes, Tensor scales, int format, SymInt columns, int group"
_dequantize_op = torch.library.custom_op(
    "sgemm_bi::dequantize",
    _dequantize,
    mutates_args=(),
    schema=f"({_PARTS}, ScalarType dtype) -> Tensor",
)
_dequantize_op.register_fake(_empty_values)
_product_op = torch.library.custom_op(
    "sgemm_bi::quantized_product",
    _product,
    mutates_args=(),
    schema=f"(Tensor a, Tensor? bias, {_PARTS}, bool backward) -> Tensor",
)
_product_op.register_fake(_empty_product)
_product_op.register_autograd(_product_backward, setup_context=_keep_weights)


def quantized_linear(x: Tensor, q: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """x[..., in] @ q^T + bias, with the bits of the tensor-core GEMM on `q.dequantize(x.dtype)`.

    x is bfloat16 or float16; sign weights also take float8_e4m3fn, and then give bfloat16. The bias
    is float32 or has x's type. Gradients flow to x and the bias. Autocast casts x.
    """
    check_device("x", x)
    bias = bias.float() if bias is not None and bias.dtype == x.dtype else bias
    if x.dtype in DTYPES and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        x = x.to(torch.get_autocast_dtype(x.device.type))
    check_layer(x, q.shape, q.in_features, q.shape[0], bias)
    return shaped_like(_product_op(as_matrix(x), bias, *_parts(q), False), x)
