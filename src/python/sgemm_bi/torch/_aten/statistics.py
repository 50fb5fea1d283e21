"""The mode's overrides of what PyTorch builds on sums: moments, norms and running sums."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from sgemm_bi import _c
from sgemm_bi.torch._aten.forms import every_form
from sgemm_bi.torch._aten.overrides import (
    Override,
    require_covered_type,
    require_ordinary,
    require_real_type,
)
from sgemm_bi.torch._aten.rows import reduce
from sgemm_bi.torch._core import private, private_dispatcher
from sgemm_bi.torch._core.cached_calls import cached
from sgemm_bi.torch._core.checks import DTYPES, BadInputError
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._ops.rows import reduce_middle
from sgemm_bi.torch._ops.scan import running_sums

Dims = list[int] | None

_EAGER = Settings(strict=True, tensor_cores=False)
_MOST_DIFFERENCES = 1 << 24  # that cdist holds at a time


def sum_of_squares(x: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    return reduce(_c.ROW_SUM, _EAGER, x, dim, keepdim, dtype=torch.float32, squared=True)


def _moments(
    root: bool,
    x: Tensor,
    dim: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Tensor, Tensor]:
    """The second centring takes off the mean's rounding error, so a constant row gives 0."""
    require_real_type(x.dtype)
    wide = torch.promote_types(x.dtype, torch.float32)
    mean = x.mean(dim, True, dtype=wide)
    centred = x.to(wide) - mean
    centred -= (rest := centred.mean(dim, True))
    is_single = wide == torch.float32  # for which one kernel squares and adds
    total = (
        sum_of_squares(centred, dim, keepdim) if is_single else centred.square_().sum(dim, keepdim)
    )
    count = x.numel() // max(total.numel(), 1) - (1 if correction is None else correction)
    variance = total / max(count, 0)
    mean = torch.where(rest.isnan(), mean, mean + rest)
    spread = variance.sqrt() if root else variance
    return spread.to(x.dtype), private.reshaped_result(mean.to(x.dtype), list(total.shape))


def _vector_norm(
    x: Tensor,
    p: float | None = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    dtype = dtype or x.dtype
    require_covered_type(x.dtype)
    require_covered_type(dtype)
    if p is None or p == 2:
        return sum_of_squares(x, dim, keepdim).sqrt().to(dtype)
    if math.isinf(p):
        return (torch.amax if p > 0 else torch.amin)(x.abs(), dim or (), keepdim).to(dtype)
    if p == 0:
        return (x != 0).sum(dim, keepdim).to(dtype)
    if p == 1:
        return x.abs().sum(dim, keepdim, dtype=torch.float32).to(dtype)
    return x.float().abs().pow(p).sum(dim, keepdim).pow(1 / p).to(dtype)


def _nansum(
    x: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    require_covered_type(dtype or x.dtype)
    return x.masked_fill(x.isnan(), 0).sum(dim, keepdim, dtype=dtype or x.dtype)


def _trace(x: Tensor) -> Tensor:
    if x.ndim != 2:
        raise NotCovered  # for PyTorch to refuse
    require_covered_type(x.dtype)
    return x.diagonal().sum(dtype=x.dtype)


def _cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or x.dtype
    require_covered_type(dtype)
    dim = private.canonicalize_dim(x.ndim, dim)
    x = x if dtype == torch.float32 and x.dtype in DTYPES else x.to(dtype)
    return running_sums(x, dim, dtype)


def _histc(x: Tensor, bins: int = 100, least: float = 0, most: float = 0) -> Tensor:
    values = x.flatten().double()
    if least == most and x.numel():
        least, most = values.min().item(), values.max().item()
    if least == most:
        least, most = least - 1, most + 1
    if bins < 1 or not 0 < most - least < math.inf:
        raise BadInputError(f"histc cannot part the range from {least} to {most} into {bins} bins")
    inside = (values >= least) & (values <= most)
    index = (torch.where(inside, values - least, 0) * bins / (most - least)).long()
    counts = index.new_zeros(bins).index_add_(0, index.clamp_(max=bins - 1), inside.long())
    return counts.to(x.dtype)


def _differences(a: Tensor, b: Tensor) -> Iterator[Tensor]:
    """Of each of a's rows from each of b's, for some rows of a at a time."""
    require_covered_type(a.dtype)
    each = math.prod(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])) * math.prod(b.shape[-2:])
    for rows in a.split(max(_MOST_DIFFERENCES // max(each, 1), 1), -2):
        yield rows.float().unsqueeze(-2) - b.float().unsqueeze(-3)


def _distances(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    if min(a.ndim, b.ndim) < 2 or a.shape[-1] != b.shape[-1] or p < 0 or a.dtype != b.dtype:
        raise BadInputError(
            f"cdist cannot take {a.dtype} {list(a.shape)} and {b.dtype} {list(b.shape)} with p={p}"
        )
    order = p if a.shape[-1] else 1
    parts = [_vector_norm(each, order, [-1]) for each in _differences(a, b)]
    return torch.cat(parts, -2).to(a.dtype)


def _distances_backward(grad: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    parts, start = [], 0
    for difference in _differences(a, b):
        count = difference.shape[-3]
        weight, distance = (
            each.narrow(-2, start, count).float()[..., None] for each in (grad, distances)
        )
        ratio = difference.abs() / distance
        slope = ratio >= 1 if math.isinf(p) else ratio.pow(p - 1) * (p != 0)
        parts.append(torch.where(difference == 0, 0, weight * slope * difference.sign()).sum(-2))
        start += count
    return torch.cat(parts, -2).to(a.dtype)


def _cdist(
    settings: Settings, a: Tensor, b: Tensor, p: float = 2, compute_mode: int | None = None
) -> Tensor:
    """PyTorch's own changes its formula with the number of rows."""
    require_ordinary(a, b)
    return private.cdist_by_differences(a, b, p)


def _by_channel(name: str, values: Tensor, x: Tensor) -> Tensor:
    if values.numel() != x.shape[1]:
        raise BadInputError(f"{name} is {list(values.shape)}, but x is {list(x.shape)}")
    return values.float().reshape(x.shape[1], *[1] * (x.ndim - 2))


def _scale_channels(unit: Tensor, weight: Tensor | None, bias: Tensor | None, x: Tensor) -> Tensor:
    if weight is not None:
        unit = unit * _by_channel("weight", weight, x)
    if bias is not None:
        unit = unit + _by_channel("bias", bias, x)
    return unit.to(x.dtype).contiguous(memory_format=private.suggested_memory_format(x))


def _group_norm(
    settings: Settings,
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    require_ordinary(x, weight, bias)
    if x.ndim < 2 or groups < 1 or x.shape[1] % groups:
        raise BadInputError(f"the channels of {list(x.shape)} do not make {groups} groups")
    rows = x.float().reshape(x.shape[0], groups, math.prod(x.shape[1:]) // groups)
    unit = functional.layer_norm(rows, rows.shape[-1:], eps=eps)
    return _scale_channels(unit.view(x.shape), weight, bias, x)


def _batch_norm(
    settings: Settings,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    require_ordinary(x, weight, bias, mean, variance)
    if x.ndim < 2 or (not training and (mean is None or variance is None)):
        raise BadInputError("batch_norm needs channels, and running statistics unless it trains")
    kept = [
        None if each is None else _by_channel("a running statistic", each, x)
        for each in (variance, mean)
    ]
    if not training:
        assert kept[0] is not None and kept[1] is not None
        return _scale_channels((x.float() - kept[1]) * (kept[0] + eps).rsqrt(), weight, bias, x)
    channels = x.transpose(0, 1).float()
    rows = channels.flatten(1)
    unit = functional.layer_norm(rows, rows.shape[-1:], eps=eps).view(channels.shape)
    result = _scale_channels(unit.transpose(0, 1), weight, bias, x)
    if x.numel() and not (mean is None and variance is None):
        with torch.no_grad():
            for running, new in zip((variance, mean), torch.var_mean(rows, 1), strict=True):
                if running is not None:
                    running.copy_(running.float().lerp(new, momentum))
    return result


def _around(v: Tensor, dim: int) -> tuple[int, int, int]:
    """[rows, length, inner], where each norm runs along the length."""
    require_real_type(v.dtype)
    if dim not in (0, v.ndim - 1):
        raise BadInputError(f"dim is {dim}, neither the first nor the last of {list(v.shape)}")
    return (1, math.prod(v.shape[:-1]), v.shape[-1]) if dim else (len(v), math.prod(v.shape[1:]), 1)


_sums_along = cached(reduce_middle)


def _dot_along(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == torch.float64:
        return (a * b).sum(1, True)
    terms = a if a is b else a.float() * b
    return _sums_along(terms, _c.ROW_SUM, torch.float32, a is b).unsqueeze(1)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    rows = v.reshape(_around(v, dim))
    norms = _dot_along(rows, rows).sqrt()
    weight = (rows * (g.view_as(norms) / norms)).to(v.dtype)
    return private.reshaped_result(weight, list(v.shape)), private.reshaped_result(
        norms, list(g.shape)
    )


def _weight_norm_backward(
    grad: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    rows = v.reshape(_around(v, dim))
    slope = grad.reshape(rows.shape)
    sums = _dot_along(slope, rows)
    norms = norms.view_as(sums)
    along = sums / norms
    dv = slope.addcmul(rows, along / norms, value=-1) * (g.view_as(sums) / norms)
    return (
        private.reshaped_result(dv.to(v.dtype), list(v.shape)),
        private.reshaped_result(along.to(g.dtype), list(g.shape)),
    )


def overrides() -> Iterator[Override]:
    yield from every_form(private_dispatcher.WEIGHT_NORM, _weight_norm)
    yield from every_form(f"{private_dispatcher.WEIGHT_NORM}_backward", _weight_norm_backward)
    for name, root in ("var", False), ("std", True):
        moments = partial(_moments, root)
        yield from every_form(f"{name}_mean", moments)
        yield from every_form(name, lambda *args, run=moments, **kwargs: run(*args, **kwargs)[0])
    yield from every_form("linalg_vector_norm", _vector_norm)
    yield from every_form("norm", _vector_norm)
    yield from every_form("nansum", _nansum, takes_out_type=True)
    yield from every_form("trace", _trace)
    yield from every_form("cumsum", _cumsum, takes_out_type=True)
    yield from every_form("histc", _histc)
    yield from every_form(private_dispatcher.CDIST, _distances)
    yield from every_form(private_dispatcher.CDIST_BACKWARD, _distances_backward)
    yield Override("cdist", _cdist, composite=True)
    yield Override("group_norm", _group_norm, composite=True)
    yield Override("batch_norm", _batch_norm, composite=True)
