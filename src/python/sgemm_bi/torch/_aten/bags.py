"""The mode's overrides of `embedding_bag` and of `bincount` with weights."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._aten.forms import every_form
from sgemm_bi.torch._aten.overrides import Override, is_ordinary, require_real_type
from sgemm_bi.torch._core.checks import BadInputError, check_beside
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._ops.bags import embedding_bags
from sgemm_bi.torch._ops.gather import gather_sum, terms_by_target


def _embedding_bag(
    settings: Settings,
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = _c.BAG_SUM,
    sparse: bool = False,
    weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int | None = None,
) -> tuple[Tensor, ...]:
    """The other results serve only PyTorch's own backward pass."""
    if not is_ordinary(table, index, offsets, weights):
        raise NotCovered
    require_real_type(table.dtype)
    if (table.ndim, index.ndim, offsets.ndim) != (2, 1, 1) or offsets.shape[0] < has_last_offset:
        shapes = (list(each.shape) for each in (table, index, offsets))
        raise BadInputError("the table is {}, the index {} and offsets {}".format(*shapes))
    for name, each in ("the index", index), ("offsets", offsets):
        dtype = torch.int32 if each.dtype == torch.int32 else torch.int64
        check_beside(name, each, dtype, "the table", table)
    if weights is not None:
        check_beside("per_sample_weights", weights, table.dtype, "the table", table)
        if weights.shape != index.shape:
            raise BadInputError(f"per_sample_weights is {list(weights.shape)}, unlike the index")
    rows = table.shape[0]
    if padding is not None and not -rows <= padding < rows:
        raise BadInputError(f"padding_idx is {padding}, outside a table of {rows} rows")
    options = mode, has_last_offset, -1 if padding is None else padding % rows, by_frequency, sparse
    out, _ = embedding_bags(table, index.long(), offsets.long(), weights, *options)
    return out, *[index.new_empty(0)] * 3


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
