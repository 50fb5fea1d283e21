"""The mode's overrides of sorts, `topk` and medians, in which equal values keep their order."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._aten.forms import every_form
from sgemm_bi.torch._aten.overrides import Override
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import DTYPES, BadInputError
from sgemm_bi.torch._core.reports import NotCovered, inside_report, is_inside_report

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


def _distinct_keys(x: Tensor, places: Tensor) -> Tensor:
    """Integers in the order of the values, and among equal ones in that of `places`."""
    keys = x.new_empty((*x.shape, 2), dtype=torch.int32)
    low, high = keys.unbind(-1)
    high.view(torch.float32).copy_(x).nan_to_num_(math.nan, math.inf, -math.inf).add_(0.0)
    high ^= torch.bitwise_right_shift(high, 31, out=low).bitwise_and_(0x7FFFFFFF)
    low.copy_(places)
    return keys.view(torch.int64).squeeze(-1)


def _first_of_long_rows(x: Tensor, k: int, largest: bool) -> Tensor:
    """Keys are twice as wide as float32, so half of the rows have theirs at a time."""
    length = x.shape[-1]
    order = (length - 1, -1, -1) if largest else (0, length, 1)
    places, found = torch.arange(*order, dtype=torch.int32, device=x.device), []
    for rows in torch.atleast_2d(x).chunk(2):
        keys = _distinct_keys(rows, places)
        with inside_report():
            found.append(keys.topk(k, -1, largest).indices)
        del keys
    return torch.cat(found).view(*x.shape[:-1], k)


def _topk(
    x: Tensor, k: int, dim: int = -1, largest: bool = True, in_order: bool = True
) -> tuple[Tensor, ...]:
    if is_inside_report():
        raise NotCovered
    if not 0 <= k <= (length := x.size(dim) if x.ndim else 1):
        raise BadInputError(f"k is {k}, outside dimension {dim} of {list(x.shape)}")
    if x.is_cpu and 0 < 8 * k < length:
        indices = _first_few(x.movedim(dim, -1), k, largest).movedim(-1, dim)
        indices = indices.clone(memory_format=torch.contiguous_format)
        return x.gather(dim, indices), indices
    return _first_by_keys(x, k, dim, largest)


def _first_few(x: Tensor, k: int, largest: bool) -> Tensor:
    """PyTorch's own choice is the only one in a row whose first k + 1 values all differ."""
    with inside_report():
        values, indices = x.topk(k + 1, -1, largest)
    earlier, later = values[..., :-1], values[..., 1:]
    tied, indices = ~(earlier > later if largest else earlier < later).all(-1), indices[..., :k]
    if tied.any():
        indices[tied] = _first_by_keys(x[tied], k, -1, largest)[1]
    return indices


def _first_by_keys(x: Tensor, k: int, dim: int, largest: bool) -> tuple[Tensor, ...]:
    length = x.size(dim) if x.ndim else 1
    if x.dtype in DTYPES and _LONGEST_SORTED < length < 2**31:
        indices = _first_of_long_rows(x.movedim(dim, -1), k, largest).movedim(-1, dim)
        indices = indices.clone(memory_format=torch.contiguous_format)
        return x.gather(dim, indices), indices
    return tuple(
        (each.narrow(dim, 0, k) if x.ndim else each).clone(memory_format=torch.contiguous_format)
        for each in _sort(x, stable=False, dim=dim, descending=largest)
    )


def _selected(select: Any, x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    """PyTorch's own selection finds the right value, of which this takes the first."""
    if is_inside_report():
        raise NotCovered
    rows = torch.atleast_1d(x)
    with inside_report():
        value = select(rows)
    matches = (rows == value).logical_or_(rows.isnan().logical_and_(value.isnan()))
    indices = matches.view(torch.uint8).argmax(dim, True)
    first, second = (
        each if keepdim and x.ndim else private.reshaped_result(each, list(each.squeeze(dim).shape))
        for each in (rows.gather(dim, indices), indices)
    )
    return first, second


def _by_sorting(skips_nan: bool, dim: int, rows: Tensor) -> Tensor:
    numbers = (rows == rows).sum(dim, True)
    middle = (numbers - 1).clamp(min=0) // 2
    ranks = middle if skips_nan else torch.where(numbers < rows.size(dim), numbers, middle)
    return rows.nan_to_num(math.nan, math.inf, -math.inf).sort(dim).values.gather(dim, ranks)


def _kthvalue(x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return _selected(lambda rows: rows.kthvalue(k, dim, True).values, x, dim, keepdim)


def _median(skips_nan: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The lower of two. Unless NaNs are skipped, it is the first of them."""
    stock = torch.nanmedian if skips_nan else torch.median
    if dim is None:
        if not x.numel():
            raise NotCovered
        return _selected(stock, x.flatten(), 0, False)[0]
    if x.numel() and torch.are_deterministic_algorithms_enabled():  # which refuses CUDA's
        return _selected(partial(_by_sorting, skips_nan, dim), x, dim, keepdim)
    return _selected(lambda rows: stock(rows, dim, True).values, x, dim, keepdim)


def overrides() -> Iterator[Override]:
    yield from every_form("kthvalue", _kthvalue)
    yield from every_form("median", partial(_median, False))
    yield from every_form("nanmedian", partial(_median, True))
    yield from every_form("sort", _sort)
    yield from every_form("topk", _topk)
