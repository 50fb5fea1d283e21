"""A module's matrices: 16-bit master weights, or codes and scales as checkpoints store them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._ops.fp8_weights import Fp8Weights, scales_shape
from sgemm_bi.torch.fp8 import FP8_FORMATS
from sgemm_bi.torch.quantized_modules import QuantizedLinear

CODES, SCALES = torch.float8_e4m3fn, "_scale_inv"  # the second ends the name of their scales
GATE_UP = "gate_up_proj"
OF_EXPERTS = GATE_UP, "up_proj", "down_proj"


class Matrix(NamedTuple):
    """That of a linear layer, or one of each expert."""

    module: Any
    name: str

    @property
    def is_transposed(self) -> bool:
        """Whether its master weights are stored as [in, out]."""
        return isinstance(self.module, Conv1D) or vars(self.module).get("is_transposed", False)

    @property
    def parts(self) -> int:
        """Checkpoints store the gate and `up` apart, so each has blocks of its own."""
        is_split = self.name == GATE_UP and getattr(self.module, "is_concatenated", True)
        return 2 if is_split and not self.is_transposed else 1

    @property
    def has_codes(self) -> bool:
        module, name = self
        return isinstance(module, QuantizedLinear) or hasattr(module, name + SCALES)

    def as_rows(self, weight: Tensor) -> Tensor:
        """Master weights as [..., out, in]."""
        return weight.mT if self.is_transposed else weight

    def codes(self) -> Fp8Weights:
        module, name = self
        if isinstance(module, QuantizedLinear):
            return Fp8Weights(module.codes, module.scales, FP8_FORMATS[module.format])
        weight, scales = getattr(module, name), getattr(module, name + SCALES)
        if (weight.dtype, scales.dtype) != (CODES, torch.float32):
            raise BadInputError(
                f"an FP8 checkpoint's codes and scales have been cast to {weight.dtype} and "
                f"{scales.dtype}. Give the type to from_pretrained, and do not cast the model"
            )
        codes, scales = weight.detach().view(torch.uint8), scales.detach()
        if getattr(module, "block_size", True) is None:
            scales = scales.view(*codes.shape[:-2], -1)
            return Fp8Weights(codes, scales, _c.FORMAT_FP8_TENSOR, scales.shape[-1])
        if scales.ndim < codes.ndim:  # transformers 5.17 saves experts without dimensions of 1
            scales = scales.view(scales_shape(codes.shape, self.parts))
        is_split = name == GATE_UP and scales.shape == scales_shape(codes.shape, 2)
        return Fp8Weights(codes, scales, parts=self.parts if is_split else 1)


def are_experts(module: nn.Module) -> bool:
    """Of the kind whose implementation transformers can choose."""
    return {"is_transposed", "has_gate"} <= vars(module).keys()


def matrices_of(module: Any) -> list[Matrix]:
    if not are_experts(module):
        return [Matrix(module, "weight")]
    return [Matrix(module, GATE_UP if module.has_gate else "up_proj"), Matrix(module, "down_proj")]
