"""Weights in 8, 4 or 1 bits, and their GEMMs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import (
    DTYPES,
    BadInputError,
    check_beside,
    check_device,
    check_floating,
    check_layer,
)
from sgemm_bi.torch._ops.dense import as_matrix, shaped_like
from sgemm_bi.torch._ops.fp8_weights import scales_shape
from sgemm_bi.torch._ops.quantized import (
    dequantize,
    describe_weights,
    quantize_into,
    quantized_product,
)

FORMAT_VERSION = _c.QUANTIZED_VERSION
FORMATS = {
    "fp8": _c.FORMAT_FP8,
    "fp8_tensor": _c.FORMAT_FP8_TENSOR,
    "fp4": _c.FORMAT_FP4,
    "sign": _c.FORMAT_SIGN,
    "fp8_block": _c.FORMAT_FP8_BLOCK,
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
    if format == "fp8_block":
        return torch.uint8, (rows, columns), scales_shape((rows, columns), 1)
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
        values: Tensor = dequantize(*_parts(self), dtype)
        return values


torch.serialization.add_safe_globals([QuantizedWeight])


def _parts(q: QuantizedWeight) -> tuple[Tensor, Tensor, int, int, int]:
    return q.codes, q.scales, FORMATS[q.format], q.in_features, q.group_size


def quantize(
    weight: Tensor,
    format: str,
    group_size: int = 128,
    *,
    device: torch.device | str | int | None = None,
) -> QuantizedWeight:
    """Quantises an [out, in] matrix as "fp8", "fp8_tensor", "fp8_block" or "fp4".

    The FP8 formats have a scale for each row, for the matrix, and for each block of 128 x 128.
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
    if not weight.is_meta:
        quantize_into(describe_weights(*_parts(q)), codes, weight.detach())
    return q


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
    return shaped_like(quantized_product(as_matrix(x), bias, *_parts(q), False), x)
