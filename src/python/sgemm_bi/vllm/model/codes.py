"""A served model's FP8 layers hold only codes and scales, which 16-bit weights become."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import FineGrainedFP8Config

from sgemm_bi.torch._ops.fp8_weights import quantized_by_blocks, scales_shape
from sgemm_bi.transformers import _private
from sgemm_bi.transformers.fp8 import choosing
from sgemm_bi.transformers.fp8.matrices import CODES, SCALES, Matrix, matrices_of
from sgemm_bi.transformers.quantizer import Fp8Quantizer


def _assign(module: nn.Module, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    setattr(module, name, nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), False))


def _make_room(matrix: Matrix, shape: tuple[int, ...]) -> None:
    _assign(*matrix, shape, CODES)
    _assign(matrix.module, matrix.name + SCALES, scales_shape(shape, matrix.parts), torch.float32)


def make_room_to_quantize(model: Any) -> None:
    for module in choosing.to_quantize(model):
        for matrix in matrices_of(module):
            _make_room(matrix, matrix.as_rows(getattr(*matrix)).shape)


def make_room_as_stored(model: Any, quantization: dict[str, Any], dtype: torch.dtype) -> None:
    """For an FP8 checkpoint with that configuration."""
    config = FineGrainedFP8Config.from_dict(quantization)
    _private.make_room_for_codes(Fp8Quantizer(config, pre_quantized=True), model)
    for module in choosing.with_codes(model):
        if (bias := getattr(module, "bias", None)) is not None:
            _assign(module, "bias", bias.shape, dtype)
        for matrix in matrices_of(module) if config.weight_block_size else ():
            _make_room(matrix, getattr(*matrix).shape)


def as_stored(
    matrix: Matrix, name: str, weight: Tensor, is_whole: bool
) -> Iterator[tuple[str, Tensor]]:
    """A 16-bit weight's codes and scales, with their names. Unless it is whole, it is one part."""
    own = quantized_by_blocks(matrix.as_rows(weight), matrix.parts if is_whole else 1)
    yield name, own.codes.view(CODES)
    yield name + SCALES, own.scales
