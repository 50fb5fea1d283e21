"""Holds the codes of master weights through a rollout. Otherwise each product makes them anew.

PyTorch counts no change through `.data`, so codes never outlive the `generate` that made them.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sgemm_bi._progress import logger
from sgemm_bi.torch._core import private
from sgemm_bi.torch._ops.fp8_weights import Fp8Weights, quantize_blocks_into, scales_shape
from sgemm_bi.transformers.decoding.capturing import set_apart
from sgemm_bi.transformers.fp8.matrices import Matrix

_ALIGNMENT = 256


@dataclass(eq=False)
class _Slot:
    weight: Tensor
    codes: Fp8Weights
    dtype: torch.dtype | None = None  # that the weight was cast to
    stamp: Any = None


def _stamp_of(weight: Tensor) -> tuple[int, int]:
    return weight.data_ptr(), 0 if weight.is_inference() else private.version_of(weight)


def _parameter(matrix: Matrix) -> Any:
    return private.parameter_of(matrix.module, matrix.name)


class Held:
    """The codes of the matrices that lie whole on the device, in one piece of memory."""

    def __init__(self, matrices: list[Matrix], device: torch.device) -> None:
        weights = {
            each: weight
            for each in matrices
            if type(weight := _parameter(each)) is nn.Parameter and weight.device == device
        }
        shapes = [
            (shape := each.as_rows(weight).shape, scales_shape(shape, each.parts))
            for each, weight in weights.items()
        ]
        sizes = [size for a, b in shapes for size in (math.prod(a), 4 * math.prod(b))]
        starts = [0, *itertools.accumulate(each + -each % _ALIGNMENT for each in sizes)]
        memory = set_apart(starts[-1], device)
        pieces = (memory[start : start + size] for start, size in zip(starts, sizes, strict=False))
        self.address, self._slots = memory.data_ptr(), dict[Matrix, _Slot]()
        for (matrix, weight), (of_codes, of_scales) in zip(weights.items(), shapes, strict=True):
            codes, scales = next(pieces).view(of_codes), next(pieces).view(torch.float32)
            own = Fp8Weights(codes, scales.view(of_scales), parts=matrix.parts)
            self._slots[matrix] = _Slot(weight, own)
        self._dtype: torch.dtype | None = None  # the latest that a layer has asked for

    def _encode(self, matrix: Matrix, slot: _Slot, dtype: torch.dtype) -> None:
        with private.without_modes():  # so that no graph repeats it
            values = matrix.as_rows(slot.weight.detach()).to(dtype)
            quantize_blocks_into(*slot.codes[:2], values, slot.codes.parts)
        slot.dtype, slot.stamp = dtype, _stamp_of(slot.weight)

    def codes_of(self, matrix: Matrix, dtype: torch.dtype) -> Fp8Weights | None:
        slot, self._dtype = self._slots.get(matrix), dtype
        if slot is None or slot.weight is not _parameter(matrix):
            return None
        if slot.dtype != dtype or slot.stamp != _stamp_of(slot.weight):
            self._encode(matrix, slot, dtype)
        return slot.codes

    def refresh(self, always: bool = False) -> None:
        """Before a graph reads the codes."""
        for matrix, slot in self._slots.items():
            dtype = slot.dtype or self._dtype
            if dtype and (always or slot.stamp != _stamp_of(slot.weight)):
                self._encode(matrix, slot, dtype)


current: ContextVar[Held | None] = ContextVar("held", default=None)


def room_for(matrices: list[Matrix], device: torch.device) -> Held | None:
    try:
        return Held(matrices, device) if matrices else None
    except torch.OutOfMemoryError:
        logger.warning("there is no room to hold the FP8 codes, so each step makes them again")
        return None


@contextlib.contextmanager
def holding(held: Held | None) -> Iterator[None]:
    token = current.set(held)
    try:
        yield
    finally:
        current.reset(token)
