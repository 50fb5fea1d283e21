"""A linear layer on FP8 activations and FP8 weights."""

from __future__ import annotations

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import BadInputError, check_beside
from sgemm_bi.torch._ops.fp8 import is_cast, multiply, working_type
from sgemm_bi.torch._ops.fp8_weights import Fp8Weights, quantized_by_blocks
from sgemm_bi.torch.quantized import QuantizedWeight

# "fp8_tensor" stores its scale once for each row.
FP8_FORMATS = {"fp8": _c.FORMAT_FP8, "fp8_tensor": _c.FORMAT_FP8, "fp8_block": _c.FORMAT_FP8_BLOCK}


def check_master(weight: Tensor, x: Tensor) -> torch.dtype:
    """Gives the type that the weight is quantised from, which is autocast's where that is on."""
    dtype = working_type(x)
    check_beside("weight", weight, weight.dtype if is_cast(weight) else dtype, "x", x)
    return dtype


def fp8_linear(x: Tensor, weight: Tensor | QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    """x[..., in] @ weight[out, in]^T + bias in FP8, with bits that depend on each row alone.

    x is bfloat16 or float16, and is quantised by blocks of 128 in a row. A tensor as `weight` has
    x's type, is quantised as "fp8_block" in every call, and gets a gradient. A `QuantizedWeight`
    has one of the FP8 formats. The bias is float32 or has x's type. Autocast casts all three.

    The backward pass is the 16-bit one, on the tensors as they were before quantising.
    """
    if isinstance(weight, QuantizedWeight):
        if weight.format not in FP8_FORMATS:
            raise BadInputError(f"the format is {weight.format!r}, not one of {list(FP8_FORMATS)}")
        return multiply(
            x, Fp8Weights(weight.codes, weight.scales, FP8_FORMATS[weight.format]), bias
        )
    if weight.dim() != 2:
        raise BadInputError(f"weight is {list(weight.shape)}, not [out, in]")
    weight = weight.to(check_master(weight, x))
    return multiply(x, quantized_by_blocks(weight), bias, master=weight)
