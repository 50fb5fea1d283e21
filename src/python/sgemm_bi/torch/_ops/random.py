"""Random numbers and dropout on tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Generator, Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.cached_calls import cached
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.compiling_ahead import elementwise_call
from sgemm_bi.torch._core.launch import address, is_aligned, launch
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.seeds import next_seed
from sgemm_bi.torch._ops.elementwise import Formula, evaluate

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


def _field_of(seed: int | Tensor) -> dict[str, Any]:
    return {"seed": seed} if isinstance(seed, int) else {"seed_address": seed.data_ptr()}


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
    call = _c.random(
        out=values.data_ptr(),
        positions=address(positions),
        count=out.numel(),
        dtype=_TYPES[dtype],
        **_field_of(seed),
        **distribution,
    )
    launch(out, call)
    return out if direct else out.copy_(values)


@cached
def _integer(gpu: int, seed: int | Tensor, most: int) -> Tensor:
    out = torch.empty(1, dtype=torch.int64, device=gpu if gpu >= 0 else "cpu")
    kind = {"distribution": _c.RANDOM_INTEGERS, "dtype": _c.I64, "most": most}
    launch(out, _c.random(out=out.data_ptr(), count=1, **kind, **_field_of(seed)))
    return out


def draw_integer(beside: Tensor, end: int) -> Tensor:
    """The mode's `torch.randint(end, (1,))` on the device of a plain tensor, but sooner."""
    return _integer(beside.get_device(), next_seed(beside, None), end - 1)


@cached
def _dropped_out(x: Tensor, seed: int | Tensor, keep: float, scale: float) -> tuple[Tensor, Tensor]:
    out, mask = torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)
    call = _c.dropout(
        out=out.data_ptr(),
        x=x.data_ptr(),
        mask=mask.data_ptr(),
        count=x.numel(),
        keep=keep,
        scale=scale,
        dtype=DTYPES[x.dtype],
        **_field_of(seed),
    )
    launch(x, call, lambda: [elementwise_call(_c.FUNCTION_MUL)])
    return out, mask


def dropout_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0


def suits_dropout(x: Tensor) -> bool:
    return x.dtype in DTYPES and x.is_contiguous() and is_aligned(x) and _positions.get() is None


def drop_out(x: Tensor, p: float) -> tuple[Tensor, Tensor]:
    """The result and the mask from one kernel, if that `suits_dropout`."""
    return _dropped_out(x, next_seed(x, None), 1 - p, dropout_scale(p))


def apply_mask(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    if x.dtype not in DTYPES:
        return x * mask * scale
    return evaluate(Formula(_c.FUNCTION_MUL, (x, mask), x.dtype, scale))
