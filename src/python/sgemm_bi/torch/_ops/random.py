"""Random numbers on tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Generator, Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.launch import address, is_aligned, launch
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.seeds import next_seed

_TYPES = {**DTYPES, torch.bool: _c.BOOL, torch.int64: _c.I64}

_positions: ContextVar[Tensor | None] = ContextVar("positions", default=None)


@contextlib.contextmanager
def drawing_at(positions: Tensor | None) -> Iterator[None]:
    """Makes draws those of a larger tensor, at these indices of its elements."""
    token = _positions.set(positions)
    try:
        yield
    finally:
        _positions.reset(token)


def fill(
    out: Tensor, dtype: torch.dtype, generator: Generator | None, **distribution: Any
) -> Tensor:
    """Draws values of that type for the elements of `out`, in their logical order."""
    positions = _positions.get()
    if positions is not None and (positions.shape, positions.device) != (out.shape, out.device):
        raise NotCovered("a draw of another shape than its DTensor's")
    direct = out.dtype == dtype and out.is_contiguous() and is_aligned(out)
    values = out if direct else out.new_empty(out.shape, dtype=dtype)
    seed = next_seed(out, generator)
    distribution |= {"seed": seed} if isinstance(seed, int) else {"seed_address": seed.data_ptr()}
    call = _c.random(
        out=values.data_ptr(),
        positions=address(positions),
        count=out.numel(),
        dtype=_TYPES[dtype],
        **distribution,
    )
    launch(out, call)
    return out if direct else out.copy_(values)
