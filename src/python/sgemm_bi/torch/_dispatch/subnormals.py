"""Reports a CPU that flushes subnormal numbers to zero, as PyTorch's own kernels then do."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import torch

from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.reports import FLUSHING, NotCovered, report
from sgemm_bi.torch._core.settings import Settings


def _report(settings: Settings) -> None:
    why = NotCovered("the CPU flushes subnormal numbers to zero")
    report(FLUSHING, why, settings.strict and FLUSHING not in settings.allow)


def check_subnormals(settings: Settings) -> None:
    """Of this thread. `set_flush_denormal` flushes, and so can loading a -ffast-math library."""
    least = math.ulp(0.0)
    if not least + least:
        _report(settings)


@contextlib.contextmanager
def watching_subnormals(settings: Settings) -> Iterator[None]:
    stock = torch.set_flush_denormal

    def set_flush_denormal(mode: bool) -> bool:
        if mode:
            _report(settings)
        return stock(mode)

    with private.replaced(torch, set_flush_denormal=set_flush_denormal):
        yield
