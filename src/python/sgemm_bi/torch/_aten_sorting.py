"""Contract 2's overrides of `sort` and `topk`, in which equal values keep their order."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sgemm_bi.torch._forms import every_form
from sgemm_bi.torch._launch import DTYPES, BadInputError
from sgemm_bi.torch._overrides import Override
from sgemm_bi.torch._uncovered import NotCovered, inside_report, is_inside_report

_LONGEST_SORTED = 4096  # beyond it, sorting a row for `topk` takes far more time and memory


def _sort(
    x: Tensor, *, stable: bool | None, dim: int = -1, descending: bool = False
) -> tuple[Tensor, Tensor]:
    if x.is_cuda and x.is_floating_point() and not is_inside_report():
        # Its radix sorts tell zeros and NaNs apart by their signs.
        keys = x.nan_to_num(math.nan, math.inf, -math.inf).add_(0.0)
        with inside_report():
            indices = keys.argsort(stable=True, dim=dim, descending=descending)
        return x.gather(dim, indices), indices
    if stable:
        raise NotCovered
    values, indices = x.sort(stable=True, dim=dim, descending=descending)
    return values, indices


def _distinct_keys(x: Tensor, largest: bool) -> Tensor:
    """Integers in the order of the last dimension's stable sort."""
    bits = x.float().nan_to_num(math.nan, math.inf, -math.inf).add_(0.0).view(torch.int32)
    bits ^= (bits >> 31).bitwise_and_(0x7FFFFFFF)
    places = torch.arange(x.shape[-1], device=x.device)
    return (places.neg_() if largest else places).add(bits, alpha=2**32)


def _topk(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, in_order: bool = True
) -> tuple[Tensor, ...]:
    if is_inside_report():
        raise NotCovered
    if not 0 <= k <= (length := x.size(dim) if x.ndim else 1):
        raise BadInputError(f"k is {k}, outside dimension {dim} of {list(x.shape)}")
    if x.dtype in DTYPES and _LONGEST_SORTED < length < 2**32:
        keys = _distinct_keys(x.movedim(dim, -1), largest).movedim(-1, dim)
        with inside_report():
            indices = keys.topk(k, dim, largest).indices
        return x.gather(dim, indices), indices
    return tuple(
        (each.narrow(dim, 0, k) if x.ndim else each).clone(memory_format=torch.contiguous_format)
        for each in _sort(x, stable=False, dim=dim, descending=largest)
    )


def overrides() -> Iterator[Override]:
    yield from every_form("sort", _sort)
    yield from every_form("topk", _topk)
