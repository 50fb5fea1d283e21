"""Lets a norm or a gate quantise its result for the FP8 layers that read it next.

Which norms those are shows only as the model runs. So a source learns it from its first result,
and the latest result is remembered with its codes. No bit depends on any of this.
"""

from __future__ import annotations

import weakref
from contextvars import ContextVar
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


class Results:
    """Of one forward pass. A norm of q's heads must not displace the codes that k and v need."""

    latest: _Result | None = None
    latest_with_codes: _Result | None = None

    def add(self, result: _Result) -> None:
        self.latest = result
        if result.coded is not None:
            self.latest_with_codes = result

    def find(self, x: Tensor) -> _Result | None:
        for each in self.latest_with_codes, self.latest:
            if each and each.tensor() is x and each.version == private.version_of(x):
                return each
        return None


current: ContextVar[Results] = ContextVar("results")  # unset where nothing may be shared


def _is_worth_sharing(x: Tensor) -> bool:
    """Few rows are quantised within their product, and an inference tensor counts no changes."""
    return (
        not torch.compiler.is_compiling()
        and current.get(None) is not None
        and private.are_plain(x)
        and not private.is_transforming()
        and x.numel() > MOST_ROWS * x.shape[-1]
        and not torch.is_inference_mode_enabled()
    )


class Source:
    """One module's norm or gate."""

    def __init__(self) -> None:
        self.feeds_fp8 = False

    def _remembered(self, y: Tensor, *coded: Tensor) -> Tensor:
        own = Coded(*coded) if coded else None
        current.get().add(_Result(weakref.ref(y), private.version_of(y), self, own, y.dtype))
        return y

    def norm(self, x: Tensor, weight: Tensor, epsilon: float, rounding: int) -> Tensor:
        if not _is_worth_sharing(x):
            return rms_norm(x, weight, epsilon, rounding)
        if not (self.feeds_fp8 and private.are_plain(weight) and norm_can_encode(x, weight)):
            return self._remembered(rms_norm(x, weight, epsilon, rounding))
        y, _, *coded = normalised_with_codes(x, weight, epsilon, rounding)
        return self._remembered(y, *coded)

    def gate(self, x: Tensor, up: Tensor | None, activation: int, halves: bool) -> Tensor:
        if self.feeds_fp8 and x.itemsize == 2 and _is_worth_sharing(x):
            return self._remembered(*gated_with_codes(x, up, activation, halves))
        y: Tensor = gated(x, up, activation, halves)
        return self._remembered(y) if _is_worth_sharing(y) else y


def codes_of(x: Tensor, cast: Tensor) -> Coded | None:
    """If x is a recent result, and unchanged. `cast` is x in the product's type."""
    if not _is_worth_sharing(x) or not (found := current.get().find(x)):
        return None
    found.source.feeds_fp8 = True
    if found.coded is None or found.dtype != cast.dtype:
        found = found._replace(coded=Coded(*encode(as_matrix(cast.detach()))), dtype=cast.dtype)
        current.get().add(found)
    return found.coded
