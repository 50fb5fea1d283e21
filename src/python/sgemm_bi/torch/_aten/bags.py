"""The mode's overrides of `embedding_bag` and of `bincount` with weights."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from sgemm_bi.torch._aten.forms import every_form
from sgemm_bi.torch._aten.overrides import Override, is_ordinary, require_real_type
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import BadInputError, check_beside
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._ops.gather import gather_sum, terms_by_target

_SUM, _MEAN, _MAX = range(3)


def _embedding_bag(
    settings: Settings,
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int | None = None,
) -> tuple[Tensor, ...]:
    """Padding, and whatever follows the last offset, goes to a further bag that is dropped."""
    if not is_ordinary(table, index, offsets):
        raise NotCovered
    require_real_type(table.dtype)
    if index.ndim != 1 or offsets.ndim != 1 or len(offsets) < has_last_offset:
        raise BadInputError(f"the index is {list(index.shape)} and offsets {list(offsets.shape)}")
    ends = functional.pad(offsets, (0, 1), value=len(index))
    in_order = (ends.diff() >= 0).all() & (offsets[:1] == 0).all()
    private.require(in_order, "offsets must ascend from 0, within the index")
    count = len(offsets) - has_last_offset
    bags = torch.bucketize(torch.arange(len(index), device=index.device), ends[1:], right=True)
    if padding is not None:
        bags = bags.masked_fill(index == padding % len(table), count)
    rows = functional.embedding(
        index, table, padding, scale_grad_by_freq=by_frequency, sparse=sparse
    )
    rows = rows.to(torch.promote_types(table.dtype, torch.float32))
    if weights is not None:
        check_beside("per_sample_weights", weights, table.dtype, "the table", table)
        rows = rows * weights[:, None]
    sizes = bags.new_zeros(count + 1).index_add_(0, bags, torch.ones_like(bags))
    out = rows.new_zeros(count + 1, table.shape[1])
    if mode == _MAX:  # the gradient goes to the first of the largest
        spread, places = (
            bags[:, None].expand(rows.shape),
            torch.arange(len(rows), device=rows.device),
        )
        largest = out.scatter_reduce(0, spread, rows.detach(), "amax", include_self=False)
        winners = torch.where((rows == largest[bags]) | rows.isnan(), places[:, None], len(rows))
        firsts = torch.full_like(out, len(rows), dtype=torch.int64)
        out = functional.pad(rows, (0, 0, 0, 1)).gather(
            0, firsts.scatter_reduce_(0, spread, winners, "amin")
        )
    else:
        out = out.index_add(0, bags, rows)
        out = out / sizes.clamp(min=1)[:, None] if mode == _MEAN else out
    return out[:count].to(table.dtype, copy=True), bags, sizes[:count], bags.new_empty(0)


def _bincount(index: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if weights is None:
        raise NotCovered
    dtype = torch.float32 if weights.dtype == torch.float32 else torch.float64
    check_beside("weights", weights, weights.dtype, "the input", index)
    if weights.shape != index.shape:
        raise BadInputError(
            f"the input is {list(index.shape)}, but weights is {list(weights.shape)}"
        )
    count = len(index.bincount(minlength=minlength))  # which checks the index too
    return gather_sum(weights.to(dtype), 0, terms_by_target(index, count), dtype)


def overrides() -> Iterator[Override]:
    for name in "embedding_bag", "embedding_bag.padding_idx":
        yield Override(name, _embedding_bag, composite=True)
    yield from every_form("bincount", _bincount)
