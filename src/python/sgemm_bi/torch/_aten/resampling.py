"""The mode's overrides of resizing, average pooling and the gradients of padding.

Each works along one dimension at a time, from the last. Its gradient applies the same taps the
other way round.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._aten import taps
from sgemm_bi.torch._aten.forms import every_form
from sgemm_bi.torch._aten.overrides import Override, find_operator, require_real_type
from sgemm_bi.torch._aten.tables import table_cache
from sgemm_bi.torch._core import private, private_dispatcher
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._ops.gather import Terms, gather_sum, terms_by_target

Filter = tuple[Any, ...]  # a function of taps.py, and its settings
# Takes the rank, and the operator's arguments after the input. Gives a filter for each dimension.
Filters = Callable[..., list[Filter]]


def _as_fixed_point(weights: Tensor) -> Tensor:
    """The 16-bit weights with which PyTorch resizes bytes."""
    largest = float(weights.max())
    bits = next((i for i in range(22) if int(0.5 + largest * 2 ** (i + 1)) >= 2**15), 22)
    scale = float(1 << bits)
    return (weights.abs() * scale + 0.5).floor().copysign(weights) / scale


@table_cache(256)
def _terms(way: str, kind: Filter, length: int, count: int, device: torch.device) -> Terms:
    sources, weights = kind[0](torch.arange(count, device=device), length, *kind[1:])
    width, weights = sources.shape[1], _as_fixed_point(weights) if way == "bytes" else weights
    if way != "backward":
        starts = torch.arange(count + 1, device=device) * width
        return Terms(starts, sources.contiguous(), weights.contiguous())
    starts, order, _ = terms_by_target(sources, length)
    return Terms(starts, order // max(width, 1), weights.flatten()[order])


def _frozen(args: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(tuple(each) if isinstance(each, list) else each for each in args)


@functools.lru_cache(maxsize=1024)
def _hollow_result(
    name: str, shape: torch.Size, strides: tuple[int, ...], args: tuple[Any, ...]
) -> Tensor:
    """PyTorch checks the arguments too."""
    x = torch.empty_strided(shape, strides, dtype=torch.float32, device="meta")
    result: Tensor = find_operator(f"aten::{name}")(x, *args)
    return result


def _laid_out_as(result: Tensor, hollow: Tensor) -> Tensor:
    """Compiled code counts on those strides."""
    return result.contiguous(memory_format=private.suggested_memory_format(hollow))


def _resample(way: str, x: Tensor, shape: Sequence[int], filters: list[Filter]) -> Tensor:
    """In the order of x's memory. Results between the dimensions have at least float32."""
    layout, dtype = private.suggested_memory_format(x), x.dtype
    order = list(range(x.ndim))
    order = order if layout == torch.contiguous_format else [0, *order[2:], 1]
    between = dtype if way == "bytes" else torch.promote_types(dtype, torch.float32)
    first, x = x.ndim - len(filters), x.permute(order)
    for dim in reversed(range(first, x.ndim)):
        sizes = x.shape[order.index(dim)], shape[dim]
        length, count = reversed(sizes) if way == "backward" else sizes
        terms = _terms(way, filters[dim - first], length, count, x.device)
        if way == "copies":
            x = x.index_select(order.index(dim), terms.sources.flatten())
        else:
            x = gather_sum(x, order.index(dim), terms, dtype if dim == first else between)
    return x.permute([order.index(dim) for dim in range(x.ndim)]).detach()


def _forward(name: str, rank: int, filters_of: Filters, x: Tensor, *args: Any) -> Tensor:
    filters = filters_of(rank, *args)
    of_bytes = x.dtype == torch.uint8 and "upsample" in name
    way = "copies" if filters[0][0] is taps.nearest else "bytes" if of_bytes else "forward"
    if way == "forward":
        require_real_type(x.dtype)
    shape = (hollow := _hollow_result(name, x.shape, x.stride(), _frozen(args))).shape
    if way == "copies" and all(
        math.frexp(count / length)[0] == 0.5 and kind[-1] in (None, count / length)
        for kind, length, count in zip(filters, x.shape[-rank:], shape[-rank:], strict=True)
    ):
        raise NotCovered  # by a power of two, PyTorch's devices agree
    return _laid_out_as(_resample(way, x, shape, filters), hollow)


def _backward(rank: int, filters_of: Filters, grad: Tensor, x: Tensor, *args: Any) -> Tensor:
    require_real_type(grad.dtype)
    return _laid_out_as(_resample("backward", grad, x.shape, filters_of(rank, *(args or [()]))), x)


def _resize_backward(
    name: str,
    rank: int,
    filters_of: Filters,
    grad: Tensor,
    size: list[int],
    shape: list[int],
    *args: Any,
) -> Tensor:
    require_real_type(grad.dtype)
    hollow = _hollow_result(
        f"{name}_backward", grad.shape, grad.stride(), _frozen((size, shape, *args))
    )
    return _laid_out_as(_resample("backward", grad, shape, filters_of(rank, size, *args)), hollow)


def _resizing(kind: Filter, settings: int, rank: int, size: Any, *args: Any) -> list[Filter]:
    """After that many settings come the scales, which may be left out."""
    scales = (*args[settings:], *[None] * rank)[:rank]
    return [(*kind, *args[:settings], scale) for scale in scales]


def _pooling(
    rank: int,
    size: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> list[Filter]:
    spread = ((list(each) * rank)[:rank] for each in (size, stride or size, padding))
    return [
        (taps.window, *each, counts_padding, divisor and (1 if i else divisor))
        for i, each in enumerate(zip(*spread, strict=True))
    ]


def _padding(function: Any, rank: int, widths: list[int]) -> list[Filter]:
    return [(function, before) for before in reversed(widths[::2])]


def _resizes() -> Iterator[tuple[str, int, Filters]]:
    for rank, name in enumerate(("linear1d", "bilinear2d", "trilinear3d"), 1):
        yield f"upsample_{name}", rank, partial(_resizing, (taps.linear,), 1)
        yield f"upsample_nearest{rank}d", rank, partial(_resizing, (taps.nearest, 0), 0)
        exact = f"{private_dispatcher.RESIZE}_nearest_exact{rank}d"
        yield exact, rank, partial(_resizing, (taps.nearest, 0.5), 0)
    yield "upsample_bicubic2d", 2, partial(_resizing, (taps.cubic,), 1)
    for radius, name in enumerate(("bilinear", "bicubic"), 1):
        smoothed = f"{private_dispatcher.RESIZE}_{name}2d_aa"
        yield smoothed, 2, partial(_resizing, (taps.antialiased, radius), 1)


def _by_size_or_factors(operator: Any, x: Tensor, size: Any, *args: Any) -> Any:
    *settings, factors = args
    size = size or [torch.sym_int(each * by) for each, by in zip(x.shape[2:], factors, strict=True)]
    return operator(x, size, *settings, *factors or ())


def decompositions() -> Iterator[tuple[Any, Any]]:
    """PyTorch's own would trace a resize as other operators, which round otherwise."""
    for name, _, _ in _resizes():
        operator = find_operator(f"aten::{name}")
        yield operator, None
        yield find_operator(f"aten::{name}.vec"), partial(_by_size_or_factors, operator)


def overrides() -> Iterator[Override]:
    for name, rank, filters in _resizes():
        yield from every_form(name, partial(_forward, name, rank, filters))
        yield from every_form(f"{name}_backward", partial(_resize_backward, name, rank, filters))
    for rank in 2, 3:
        pools: dict[str, Filters] = {f"avg_pool{rank}d": _pooling}
        for prefix in "", "_":
            pools[f"{prefix}adaptive_avg_pool{rank}d"] = lambda rank, _: [(taps.adaptive,)] * rank
        for name, filters in pools.items():
            yield from every_form(name, partial(_forward, name, rank, filters))
            yield from every_form(f"{name}_backward", partial(_backward, rank, filters))
    for rank in 1, 2, 3:
        for function in taps.reflection, taps.replication:
            name = f"{function.__name__}_pad{rank}d_backward"
            yield from every_form(name, partial(_backward, rank, partial(_padding, function)))
