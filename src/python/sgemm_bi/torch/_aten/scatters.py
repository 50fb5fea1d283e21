"""The mode's overrides of the operators that add values at an index."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._aten.extremes import with_positive_zeros
from sgemm_bi.torch._aten.forms import each_overload, every_form, from_in_place
from sgemm_bi.torch._aten.overrides import Override, require_real_type
from sgemm_bi.torch._core import private, private_dispatcher
from sgemm_bi.torch._core.checks import BadInputError, check_beside
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._ops.scatter import add_rows


def _places(x: Tensor, dim: int) -> Tensor:
    return torch.arange(x.shape[dim], device=x.device)


def _checked(index: Tensor, x: Tensor, size: int, wraps: bool) -> Tensor:
    """As int64 on x's device. PyTorch checks it, on a stand-in that takes no memory."""
    hollow = x.new_empty((), dtype=torch.bool).expand(size)
    if not wraps:
        hollow.gather(0, index.flatten())
        return index.long()
    hollow[index.flatten()]
    return index.to(x.device, torch.int64) % max(size, 1)


def _check_source(x: Tensor, source: Tensor) -> None:
    require_real_type(x.dtype)
    check_beside("the source", source, x.dtype, "self", x)


def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    _check_source(x, source)
    out, terms = (torch.atleast_1d(each).movedim(dim, 0) for each in (x, source))
    if terms.shape != (index.numel(), *out.shape[1:]):
        raise BadInputError(
            f"self is {list(x.shape)}, the index {list(index.shape)} and the source "
            f"{list(source.shape)}, which do not match along dimension {dim}"
        )
    add_rows(out, 1, _checked(index, out, len(out), False), terms, alpha)
    return x


def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    _check_source(x, source)
    out, index, source = (torch.atleast_1d(each) for each in (x, index, source))
    dim = private.canonicalize_dim(out.ndim, dim)
    if not index.numel():
        return x
    if source.ndim != index.ndim or any(
        a > b for a, b in zip(index.shape, source.shape, strict=True)
    ):
        raise BadInputError(
            f"the index is {list(index.shape)}, but the source is {list(source.shape)}"
        )
    terms = source[tuple(map(slice, index.shape))]
    # Trailing dimensions along which the index repeats make rows.
    rank = out.ndim
    while (
        index.ndim == out.ndim
        and rank > dim + 1
        and index.shape[rank - 1] == out.shape[rank - 1]
        and not index.stride(rank - 1)
    ):
        rank -= 1
    for _ in range(rank, out.ndim):
        index = index[..., 0]
    out.new_empty((), dtype=torch.bool).expand(out.shape[:rank]).gather(dim, index)  # checks it
    targets = index.long() * math.prod(out.shape[dim + 1 : rank])
    for i in set(range(rank)) - {dim}:
        offsets = _places(index, i) * math.prod(out.shape[i + 1 : rank])
        targets += offsets.view(-1, *[1] * (rank - i - 1))
    add_rows(out, rank, targets, terms)
    return x


def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce in ("amax", "amin"):
        arguments = x, dim, index, source, reduce
        with_positive_zeros(Tensor.scatter_reduce_, *arguments, include_self=include_self)
        return x
    _check_source(x, source)
    if reduce != "sum":
        raise NotCovered(f"reduce={reduce!r}")
    return _scatter_add(x if include_self else x.scatter_(dim, index, 0), dim, index, source)


def _index_put(
    x: Tensor,
    indices: Sequence[Tensor | None],
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Tensor:
    if not accumulate:
        raise NotCovered
    values = values.to(x.device) if values.numel() == 1 else values
    _check_source(x, values)
    by_dim: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            if index.shape != x.shape[len(by_dim) :][: index.ndim]:
                raise IndexError(f"the mask is {list(index.shape)}, but self is {list(x.shape)}")
            by_dim += index.nonzero().unbind(1)
        else:
            by_dim.append(index)
    dims = [dim for dim, index in enumerate(by_dim) if index is not None]
    if not dims or len(by_dim) > x.ndim:
        raise IndexError(f"{len(dims)} of {len(by_dim)} indices are given for {list(x.shape)}")
    targets, *later = (
        _checked(index, x, x.shape[dim], True)
        for dim, index in enumerate(by_dim)
        if index is not None
    )
    for dim, index in zip(dims[1:], later, strict=True):
        targets = targets * x.shape[dim] + index
    out = x.movedim(dims, list(range(len(dims))))
    # Adjacent indices keep their place in the values, and others come first.
    rest, first = out.shape[len(dims) :], dims[0] if dims[-1] - dims[0] < len(dims) else 0
    terms = values.expand(rest[:first] + targets.shape + rest[first:])
    moved = list(range(targets.ndim))
    add_rows(out, len(dims), targets, terms.movedim([first + i for i in moved], moved))
    return x


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    if not accumulate:
        raise NotCovered
    _check_source(x, source)
    if index.numel() != source.numel():
        raise IndexError(
            f"the index is {list(index.shape)}, but the source is {list(source.shape)}"
        )
    add_rows(x, x.ndim, _checked(index, x, x.numel(), True), source)
    return x


def _embedding_backward(
    grad: Tensor, index: Tensor, rows: int, padding: int, by_frequency: bool
) -> Tensor:
    require_real_type(grad.dtype)
    out = grad.new_zeros(rows, grad.shape[-1])
    check_beside("the index", index, index.dtype, "the gradient", grad)
    if grad.numel() != index.numel() * grad.shape[-1]:
        raise BadInputError(
            f"the gradient is {list(grad.shape)}, but the index is {list(index.shape)}"
        )
    if by_frequency:
        counts = index.flatten().bincount()[index]
        grad = grad.to(torch.promote_types(grad.dtype, torch.float32)) / counts.view(
            *grad.shape[:-1], 1
        )
    add_rows(out, 1, index if padding < 0 else index.masked_fill(index == padding, -1), grad)
    return out


def _unfold_backward(grad: Tensor, shape: Sequence[int], dim: int, size: int, step: int) -> Tensor:
    require_real_type(grad.dtype)
    out = grad.new_zeros(shape)
    if not out.ndim:
        return out.add_(grad.sum(dtype=grad.dtype))
    dim = private.canonicalize_dim(out.ndim, dim)
    windows = _places(out, dim).unfold(0, size, step)
    return _index_add(out, dim, windows.flatten(), grad.movedim(-1, dim + 1).flatten(dim, dim + 1))


def _max_pool_backward(rank: int, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    require_real_type(grad.dtype)
    out = grad.new_zeros(x.shape)
    _scatter_add(out.flatten(-rank), -1, rest[-1].flatten(-rank), grad.flatten(-rank))
    return out.contiguous(memory_format=private.suggested_memory_format(x))


def overrides() -> Iterator[Override]:
    yield from from_in_place("index_add", _index_add)
    yield from from_in_place("scatter_add", _scatter_add)
    yield from from_in_place("scatter_reduce", _scatter_reduce)
    yield from each_overload(private_dispatcher.INDEX_PUT, _index_put)
    yield from each_overload("put_", _put)
    yield from every_form("embedding_dense_backward", _embedding_backward)
    yield from every_form("unfold_backward", _unfold_backward)
    for rank in 2, 3:
        for name in f"max_pool{rank}d_with_indices", f"adaptive_max_pool{rank}d":
            yield from every_form(f"{name}_backward", partial(_max_pool_backward, rank))
