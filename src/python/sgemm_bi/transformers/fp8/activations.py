"""Lets a norm or a gate quantise its result for the FP8 layers that read it next.

Which norms those are shows only as the model runs. So a source learns it from its first result,
and the thread's latest result is remembered with its codes. No bit depends on any of this.
"""

from __future__ import annotations

import threading
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from sgemm_bi.torch._core import private
from sgemm_bi.torch._ops.decoding import MOST_ROWS
from sgemm_bi.torch._ops.dense import as_matrix
from sgemm_bi.torch._ops.fp8_activations import (
    Coded,
    encode,
    gated_with_codes,
    norm_can_encode,
    normalised_with_codes,
)
from sgemm_bi.torch._ops.gated import gated
from sgemm_bi.torch._ops.rows import rms_norm


class _Result(NamedTuple):
    tensor: weakref.ref[Tensor]
    version: int
    source: Source
    coded: Coded | None
    dtype: torch.dtype  # that the codes were made from


class _Thread(threading.local):
    latest: _Result | None = None


_thread = _Thread()


def _is_worth_sharing(x: Tensor) -> bool:
    """Few rows are quantised within their product, and an inference tensor counts no changes."""
    return (
        private.are_plain(x)
        and not private.is_transforming()
        and x.numel() > MOST_ROWS * x.shape[-1]
        and not torch.is_inference_mode_enabled()
    )


class Source:
    """One module's norm or gate."""

    is_watched = False  # until any FP8 layer has run

    def __init__(self) -> None:
        self.feeds_fp8 = False

    def _remembered(self, y: Tensor, *coded: Tensor) -> Tensor:
        own = Coded(*coded) if coded else None
        _thread.latest = _Result(weakref.ref(y), private.version_of(y), self, own, y.dtype)
        return y

    def norm(self, x: Tensor, weight: Tensor, epsilon: float, rounding: int) -> Tensor:
        if not (Source.is_watched and _is_worth_sharing(x)):
            return rms_norm(x, weight, epsilon, rounding)
        if not (self.feeds_fp8 and private.are_plain(weight) and norm_can_encode(x, weight)):
            return self._remembered(rms_norm(x, weight, epsilon, rounding))
        y, _, *coded = normalised_with_codes(x, weight, epsilon, rounding)
        return self._remembered(y, *coded)

    def gate(self, x: Tensor, up: Tensor | None, activation: int, halves: bool) -> Tensor:
        if Source.is_watched and self.feeds_fp8 and x.itemsize == 2 and _is_worth_sharing(x):
            return self._remembered(*gated_with_codes(x, up, activation, halves))
        y: Tensor = gated(x, up, activation, halves)
        return self._remembered(y) if Source.is_watched and _is_worth_sharing(y) else y


def codes_of(x: Tensor, cast: Tensor) -> Coded | None:
    """If x is the latest result, and unchanged. `cast` is x in the product's type."""
    if not _is_worth_sharing(x):
        return None
    Source.is_watched, latest = True, _thread.latest
    if latest is None or latest.tensor() is not x or latest.version != private.version_of(x):
        return None
    latest.source.feeds_fp8 = True
    if latest.coded is None or latest.dtype != cast.dtype:
        coded = Coded(*encode(as_matrix(cast.detach())))
        _thread.latest = latest = latest._replace(coded=coded, dtype=cast.dtype)
    return latest.coded
