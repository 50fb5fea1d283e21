"""The weights of FP8 products: one matrix [n, k], or one for each expert."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sgemm_bi import _c
from sgemm_bi.torch._core.cached_calls import do_not_cache
from sgemm_bi.torch._core.custom_ops import quick_op
from sgemm_bi.torch._ops.fp8_activations import BLOCK, blocks_in
from sgemm_bi.torch._ops.quantized import dequantize, describe_weights, quantize_into


class Fp8Weights(NamedTuple):
    """A matrix may be `parts` that lie below each other, each with scales of its own."""

    codes: Tensor  # uint8
    scales: Tensor
    format: int = _c.FORMAT_FP8_BLOCK
    parts: int = 1


def scales_shape(shape: tuple[int, ...], parts: int) -> tuple[int, ...]:
    """Of weights of that shape, by blocks."""
    return (*shape[:-2], parts * blocks_in(shape[-2] // parts), blocks_in(shape[-1]))


def _by_part(weight: Tensor, parts: int) -> Tensor:
    *experts, n, k = weight.shape
    return weight.reshape(math.prod(experts) * parts, n // parts, k)


def _one_below_another(parts: Tensor) -> Tensor:
    """Rows of zeros fill up each one's last blocks."""
    missing = -parts.shape[1] % BLOCK if len(parts) > 1 else 0
    return (functional.pad(parts, (0, 0, 0, missing)) if missing else parts).flatten(0, 1)


def quantize_blocks_into(codes: Tensor, scales: Tensor, weight: Tensor, parts: int) -> None:
    """The first two are contiguous."""
    values, own = _one_below_another(_by_part(weight, parts)), _by_part(codes, parts)
    is_padded = values.numel() > codes.numel()
    tall = codes.new_empty(values.shape) if is_padded else own.flatten(0, 1)
    described = describe_weights(tall, scales, _c.FORMAT_FP8_BLOCK, values.shape[1], BLOCK)
    quantize_into(described, tall, values)
    if is_padded:
        do_not_cache()
        own.copy_(tall.unflatten(0, (len(own), -1))[:, : own.shape[1]])


def _empty_blocks(weight: Tensor, parts: int) -> tuple[Tensor, Tensor]:
    scales = weight.new_empty(scales_shape(weight.shape, parts), dtype=torch.float32)
    return weight.new_empty(weight.shape, dtype=torch.uint8), scales


def _quantize_blocks(weight: Tensor, parts: int) -> tuple[Tensor, Tensor]:
    codes, scales = _empty_blocks(weight, parts)
    quantize_blocks_into(codes, scales, weight, parts)
    return codes, scales


_quantize_op = quick_op("fp8_quantize", _quantize_blocks, _empty_blocks)


def quantized_by_blocks(weight: Tensor, parts: int = 1) -> Fp8Weights:
    codes, scales = _quantize_op(weight.detach(), parts)
    return Fp8Weights(codes, scales, parts=parts)


def dequantized(weights: Fp8Weights, dtype: torch.dtype) -> Tensor:
    parts, scales = _by_part(weights.codes, weights.parts), weights.scales
    count, n, k = parts.shape
    if weights.format == _c.FORMAT_FP8_BLOCK:
        values = dequantize(_one_below_another(parts), scales, weights.format, k, BLOCK, dtype)
        values = values.view(count, len(values) // count, k)[:, :n]
    else:
        by_row = scales.reshape(count, scales.numel() // count).expand(count, n).flatten()
        values = dequantize(parts.flatten(0, 1), by_row, _c.FORMAT_FP8, k, BLOCK, dtype)
    shaped: Tensor = values.reshape(weights.codes.shape)
    return shaped
