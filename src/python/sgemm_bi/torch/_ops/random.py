"""Random numbers and dropout on tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Generator, Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.compiling_ahead import elementwise_call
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


def _seed_fields(beside: Tensor, generator: Generator | None) -> tuple[int, int]:
    seed = next_seed(beside, generator)
    return (seed, 0) if isinstance(seed, int) else (0, seed.data_ptr())


def fill(
    out: Tensor, dtype: torch.dtype, generator: Generator | None, **distribution: Any
) -> Tensor:
    """Draws values of that type for the elements of `out`, in their logical order."""
    positions = _positions.get()
    if positions is not None and (positions.shape, positions.device) != (out.shape, out.device):
        raise NotCovered("a draw of another shape than its DTensor's")
    direct = out.dtype == dtype and out.is_contiguous() and is_aligned(out)
    values = out if direct else out.new_empty(out.shape, dtype=dtype)
    seed, seed_address = _seed_fields(out, generator)
    call = _c.random(
        out=values.data_ptr(),
        positions=address(positions),
        count=out.numel(),
        dtype=_TYPES[dtype],
        seed=seed,
        seed_address=seed_address,
        **distribution,
    )
    launch(out, call)
    return out if direct else out.copy_(values)


def _dropout_gradient_calls() -> list[_c.Call]:
    return [elementwise_call(_c.FUNCTION_MUL)]


def drop_out(x: Tensor, keep: float, scale: float) -> tuple[Tensor, Tensor] | None:
    """The result and the mask, or None unless one kernel can make both."""
    if not (x.dtype in DTYPES and x.is_contiguous() and is_aligned(x) and _positions.get() is None):
        return None
    out, mask = torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)
    seed, seed_address = _seed_fields(x, None)
    call = _c.dropout(
        out=out.data_ptr(),
        x=x.data_ptr(),
        mask=mask.data_ptr(),
        seed=seed,
        seed_address=seed_address,
        count=x.numel(),
        keep=keep,
        scale=scale,
        dtype=DTYPES[x.dtype],
    )
    launch(x, call, _dropout_gradient_calls)
    return out, mask
