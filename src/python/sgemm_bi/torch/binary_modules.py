"""A linear layer on the signs of its inputs and weights, for training and for inference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import (
    BadInputError,
    check_beside,
    check_floating,
    check_layer,
    check_type,
)
from sgemm_bi.torch._ops.dense import as_matrix, bias_gradient, product, shaped_like
from sgemm_bi.torch.binary import binary_matmul, pack_signs, sign_weight, unpack_signs
from sgemm_bi.torch.linear import KeepsTypes, copied
from sgemm_bi.torch.quantized_modules import Device, PackedLayer


def _mean_sizes(matrix: Tensor) -> Tensor:
    """Of each row, from a scalar chain, so that no other row and no device changes it."""
    k = matrix.shape[1]
    sizes = matrix.detach().abs()
    sums: Tensor = product(sizes, sizes.new_ones(k, 1), None, 1.0, 1.0, torch.float32, False, 0)
    return sums[:, 0] * (1 / max(k, 1))


def _signs(bits: Tensor, k: int, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    signs = unpack_signs(bits, k, dtype)
    return signs if scales is None else signs * scales.to(dtype)[:, None]


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        x_scales: Tensor | None,
        w_scales: Tensor | None,
        clip: float | None,
    ) -> Tensor:
        x_bits, w_bits, ctx.k = pack_signs(x), pack_signs(weight), x.shape[1]
        clipped = [None if clip is None else values.abs() > clip for values in (x, weight)]
        ctx.save_for_backward(x_bits, w_bits, x_scales, w_scales, *clipped)
        ctx.weight_dtype = weight.dtype
        return binary_matmul(
            x_bits,
            w_bits,
            ctx.k,
            row_scales=x_scales,
            column_scales=w_scales,
            bias=bias,
            out_dtype=x.dtype,
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_bits, w_bits, x_scales, w_scales, x_clipped, w_clipped = ctx.saved_tensors
        dx = dw = None
        if ctx.needs_input_grad[0]:
            signs = _signs(w_bits, ctx.k, w_scales, grad.dtype)
            dx = product(grad, signs, None, 1.0, 1.0, grad.dtype, True, 0)
            dx = dx if x_clipped is None else dx.masked_fill(x_clipped, 0)
        if ctx.needs_input_grad[1]:
            signs = _signs(x_bits, ctx.k, x_scales, grad.dtype)
            dw = product(grad.T, signs, None, 1.0, 1.0, ctx.weight_dtype, True, _c.GRADIENT_SEGMENT)
            dw = dw if w_clipped is None else dw.masked_fill(w_clipped, 0)
        return dx, dw, bias_gradient(grad) if ctx.needs_input_grad[2] else None, None, None, None


_straight_through: Callable[..., Tensor] = _StraightThrough.apply


class BinaryLinear(KeepsTypes):
    """sign(x) @ sign(weight)^T + float32 bias, trained with the straight-through estimator.

    `weight` is [out, in], in any floating type, and the result has x's. `scale_weights` and
    `scale_inputs` multiply each row's signs by its mean magnitude, which the gradients take as a
    constant. With `clip`, inputs and weights of a larger magnitude get no gradient.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype = torch.float32,
        *,
        scale_weights: bool = False,
        scale_inputs: bool = False,
        clip: float | None = None,
    ) -> None:
        super().__init__()
        check_type("dtype", dtype)
        if min(in_features, out_features) < 0 or not (clip is None or clip >= 0):
            raise BadInputError(
                f"the features are {in_features} and {out_features} and clip is {clip}, "
                "but none may be below 0"
            )
        self.in_features, self.out_features = in_features, out_features
        self.scale_weights, self.scale_inputs, self.clip = scale_weights, scale_inputs, clip
        drawn = nn.Linear(in_features, out_features, bias, device, dtype)
        self.weight = drawn.weight
        self.register_parameter("bias", copied(drawn.bias, torch.float32, True) if bias else None)

    def forward(self, x: Tensor) -> Tensor:
        check_floating("x", x)
        check_layer(x, self.weight.shape, self.in_features, self.out_features, self.bias)
        check_beside("weight", self.weight, self.weight.dtype, "x", x)
        rows = as_matrix(x)
        x_scales = _mean_sizes(rows) if self.scale_inputs else None
        y = _straight_through(rows, self.weight, self.bias, x_scales, self._scales(), self.clip)
        return shaped_like(y, x)

    def _scales(self) -> Tensor | None:
        return _mean_sizes(self.weight) if self.scale_weights else None

    def export(self) -> PackedBinaryLinear:
        """A layer for inference that holds one bit for each weight, and gives the same results."""
        layer = PackedBinaryLinear(
            self.in_features,
            self.out_features,
            self.bias is not None,
            "meta",
            scale_inputs=self.scale_inputs,
        )
        layer._adopt(sign_weight(self.weight, self._scales()), self.bias)
        return layer.requires_grad_(False)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, scale_weights={self.scale_weights}, "
            f"scale_inputs={self.scale_inputs}, clip={self.clip}"
        )


class PackedBinaryLinear(PackedLayer):
    """What `BinaryLinear.export` gives. Build one with the same sizes to load its state_dict."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        *,
        scale_inputs: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, "sign")
        self.scale_inputs = scale_inputs

    def _layout(self) -> list[int]:
        return [*super()._layout()[:3], 2 if self.scale_inputs else 1]

    def forward(self, x: Tensor) -> Tensor:
        check_floating("x", x)
        check_layer(x, self.quantized.shape, self.in_features, self.out_features, self.bias)
        rows = as_matrix(x)
        y = binary_matmul(
            pack_signs(rows),
            self.codes,
            self.in_features,
            row_scales=_mean_sizes(rows) if self.scale_inputs else None,
            column_scales=self.scales,
            bias=None if self.bias is None else self.bias.detach(),
            out_dtype=x.dtype,
        )
        return shaped_like(y, x)
