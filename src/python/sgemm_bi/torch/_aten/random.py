"""The mode's overrides of PyTorch's random numbers, dropout and sampling."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from sgemm_bi import _c
from sgemm_bi.torch._aten.elementwise import narrowed
from sgemm_bi.torch._aten.forms import each_overload, every_form
from sgemm_bi.torch._aten.overrides import Override, is_ordinary, require_real_type
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import BadInputError, fit_out
from sgemm_bi.torch._core.launch import LARGEST_SINGLE, single
from sgemm_bi.torch._core.reports import NotCovered, is_inside_report
from sgemm_bi.torch._core.seeds import next_seed
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._ops.elementwise import Formula, Operand
from sgemm_bi.torch._ops.random import apply_mask, drop_out, dropout_scale, fill, suits_dropout

_INT64 = torch.iinfo(torch.int64)


def _open_unit(x: Tensor, generator: Generator | None) -> Tensor:
    """In float64, between 0 and 1, and never either."""
    return (_bits(x, x.shape, 52, generator).double() + 0.5) * 2**-52


def _uniform(
    x: Tensor, least: float = 0, most: float = 1, *, generator: Generator | None = None
) -> Tensor:
    require_real_type(x.dtype)
    limit = torch.finfo(x.dtype).max
    if not (-limit <= least <= most <= limit and most - least <= limit):
        raise BadInputError(f"{x.dtype} has no range from {least} to {most}")
    if x.dtype == torch.float64:
        values = _open_unit(x, generator) * (most - least) + least
        return x.copy_(values.masked_fill_(values >= most, least))
    return fill(x, x.dtype, generator, distribution=_c.RANDOM_UNIFORM, p=least, q=most)


def _normal(
    x: Tensor, mean: float = 0, std: float = 1, *, generator: Generator | None = None
) -> Tensor:
    require_real_type(x.dtype)
    if x.dtype == torch.float64 and std >= 0:
        radii = (_open_unit(x, generator).log() * -2).sqrt()
        return x.copy_(radii * (_open_unit(x, generator) * (2 * math.pi)).cos() * std + mean)
    if not (0 <= std < LARGEST_SINGLE and abs(mean) < LARGEST_SINGLE):
        raise BadInputError(f"no normal distribution in float32 has mean={mean} and std={std}")
    return fill(x, x.dtype, generator, distribution=_c.RANDOM_NORMAL, p=mean, q=std)


def _normal_about(
    mean: Operand, std: Operand = 1, *, generator: Generator | None = None
) -> Formula | Tensor:
    tensors = [each for each in (mean, std) if isinstance(each, Tensor)]
    require_real_type(tensors[0].dtype)
    private.require((torch.as_tensor(std) >= 0).all(), "std must not be negative")
    shape = torch.broadcast_shapes(*(each.shape for each in tensors))
    if tensors[0].dtype == torch.float64:
        return _normal(tensors[0].new_empty(shape), generator=generator) * std + mean
    unit = _normal(tensors[0].new_empty(shape, dtype=torch.float32), generator=generator)
    return Formula(_c.FUNCTION_ADDCMUL, (mean, unit, std), tensors[0].dtype)


def _bernoulli(x: Tensor, p: Operand = 0.5, *, generator: Generator | None = None) -> Tensor:
    if isinstance(p, Tensor):
        private.require(((p >= 0) & (p <= 1)).all(), "probabilities must lie from 0 to 1")
        unit = _uniform(x.new_empty(x.shape, dtype=torch.float32), generator=generator)
        return x.copy_(unit < p.to(x.device, torch.float32))
    if not 0 <= p <= 1:
        raise BadInputError(f"p is {p}, outside 0 to 1")
    return fill(x, torch.bool, generator, distribution=_c.RANDOM_BERNOULLI, p=p)


def _bernoulli_out(p: Tensor, *, generator: Generator | None = None, out: Tensor) -> Tensor:
    fit_out(out, p.shape)
    return _bernoulli(out, p, generator=generator)


def _whole_numbers(dtype: torch.dtype) -> tuple[int, int]:
    """The first and the last of those that the type holds without a gap."""
    if dtype.is_floating_point:
        most = round(2 / torch.finfo(dtype).eps)
        return -most, most
    return (
        (0, 1)
        if dtype == torch.bool
        else (torch.iinfo(dtype).min, min(torch.iinfo(dtype).max, _INT64.max))
    )


def _integers(x: Tensor, *bounds: Any, generator: Generator | None = None) -> Tensor:
    """One unbounded int64 comes straight from the generator, as keys and seeds are drawn."""
    if x.is_complex() or is_inside_report():
        raise NotCovered
    if not bounds and not x.ndim and x.dtype == torch.int64:
        if x.is_cpu:
            raise NotCovered
        return x.fill_(next_seed(x, generator))
    first, last = _whole_numbers(x.dtype)
    least, end = (0, *bounds)[-2:] if bounds else (0, None)
    most = last if end is None else end - 1
    if x.is_floating_point():
        first, last = math.ceil(torch.finfo(x.dtype).min), math.floor(torch.finfo(x.dtype).max)
    if not first <= least <= most <= last:
        raise BadInputError(f"{x.dtype} has no whole numbers from {least} to {most}")
    fill(x, torch.int64, generator, distribution=_c.RANDOM_INTEGERS, least=least, most=most)
    if x.is_floating_point() and max(-least, most) > _whole_numbers(x.dtype)[1]:
        x.clamp_(-_rounded_down(-least, x.dtype), _rounded_down(most, x.dtype))
    return x


def _rounded_down(number: int, dtype: torch.dtype) -> float:
    spacing = 1 << max(abs(number).bit_length() + 1 - _whole_numbers(dtype)[1].bit_length(), 0)
    return float(number // spacing * spacing)


def _bits(
    beside: Tensor, shape: tuple[int, ...], count: int, generator: Generator | None
) -> Tensor:
    out = beside.new_empty(shape, dtype=torch.int64)
    return fill(out, torch.int64, generator, distribution=_c.RANDOM_INTEGERS, most=2**count - 1)


def _permutation(n: int, *, generator: Generator | None, out: Tensor) -> Tensor:
    if not 0 <= n <= _whole_numbers(out.dtype)[1] + 1:
        raise BadInputError(f"{out.dtype} cannot hold a permutation of {n} numbers")
    order = _bits(out, (n,), 63, generator).argsort(stable=True)
    return out.resize_(n).copy_(order)


def _exponential(x: Tensor, rate: float = 1, *, generator: Generator | None = None) -> Tensor:
    require_real_type(x.dtype)
    if x.dtype == torch.float64 and rate > 0:
        return _positive(x.copy_(_open_unit(x, generator).log() / -rate))
    if not rate >= 2**-149:
        raise BadInputError(f"lambd is {rate}, which is not positive in float32")
    fill(x, x.dtype, generator, distribution=_c.RANDOM_EXPONENTIAL, p=single(rate))
    return _positive(x) if x.dtype == torch.float16 or not 2**-60 < rate < 2**60 else x


def _positive(x: Tensor) -> Tensor:
    """Rounding must not take a draw to 0 or to infinity."""
    limits = torch.finfo(x.dtype)
    return x.clamp_(limits.tiny * limits.eps, limits.max)


def _log_normal(
    x: Tensor, mean: float = 1, std: float = 2, *, generator: Generator | None = None
) -> Tensor:
    require_real_type(x.dtype)
    wide = torch.empty_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
    return _positive(x.copy_(_normal(wide, mean, std, generator=generator).exp_()))


def _cauchy(
    x: Tensor, median: float = 0, sigma: float = 1, *, generator: Generator | None = None
) -> Tensor:
    require_real_type(x.dtype)
    if not sigma > 0:
        raise BadInputError(f"sigma is {sigma}, not above 0")
    values = ((_open_unit(x, generator) - 0.5) * math.pi).tan() * sigma + median
    return x.copy_(
        narrowed(values.clamp_(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max), x.dtype)
    )


def _geometric(x: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    if not 0 < p < 1:
        raise BadInputError(f"p is {p}, not between 0 and 1")
    failure = x.new_full((), -p, dtype=torch.float64).log1p()
    most = (
        torch.finfo(x.dtype).max
        if x.is_floating_point()
        else min(_whole_numbers(x.dtype)[1], 2**62)
    )
    return x.copy_(
        narrowed((_open_unit(x, generator).log() / failure).ceil().clamp_(1, most), x.dtype)
    )


def _multinomial(
    weights: Tensor, count: int, replacement: bool = False, *, generator: Generator | None = None
) -> Tensor:
    if not weights.is_floating_point() or weights.ndim not in (1, 2) or count < 1:
        raise NotCovered  # for PyTorch to refuse
    classes = weights.shape[-1]
    if classes < (1 if replacement else count):
        raise BadInputError(f"{count} samples cannot be drawn from {classes} categories")
    least, most = weights.aminmax(dim=-1, keepdim=True)
    valid = (least >= 0) & (most > 0) & (most < math.inf)
    private.require(valid.all(), "probabilities must be finite, not negative, and not all 0")
    wide = torch.promote_types(weights.dtype, torch.float32)
    if replacement:  # sums of integers never step back, nor over a weight of 0
        shares = weights.to(wide) / most
        ends = (shares * 2.0 ** (52 - classes.bit_length())).long().cumsum(-1)
        unit = _bits(weights, (*weights.shape[:-1], count), 52, generator).double() * 2**-52
        return torch.searchsorted(ends.contiguous(), (unit * ends[..., -1:]).long(), right=True)
    # In place, and scaled so that a row's largest weight stays in range.
    times = weights.new_empty(weights.shape, dtype=torch.float32)
    times = (
        _exponential(times, generator=generator).mul_(most.float().clamp(2**-60, 2**60)).to(wide)
    )
    if count == 1:
        return torch.div(weights, times, out=times).argmax(-1, True)
    scores = weights / times
    # Where that underflows, its logarithm keeps the order, and stays above that of a weight of 0.
    logarithms = weights.to(wide).log().sub_(times.log_())
    return torch.where(scores < torch.finfo(wide).tiny, logarithms, scores).topk(count).indices


def _dropout_and_mask(x: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    if train is False:
        raise NotCovered
    if 0 <= p <= 1 and suits_dropout(x):
        return drop_out(x, p)
    mask = _bernoulli(torch.empty_like(x, dtype=torch.bool), 1 - p)
    return apply_mask(x, mask, dropout_scale(p)), mask


def _dropout(settings: Settings, x: Tensor, p: float, train: bool) -> Tensor:
    """The one operator that PyTorch picks on a GPU."""
    if not (train and 0 < p < 1 and is_ordinary(x) and x.is_floating_point() and x.numel()):
        raise NotCovered
    return torch.native_dropout(x, p, True)[0]


def overrides() -> Iterator[Override]:
    yield from each_overload("uniform_", _uniform)
    yield from every_form("normal", _normal_about)
    yield from each_overload("normal_", _normal)
    yield from each_overload("bernoulli", _bernoulli_out)
    yield from each_overload("bernoulli_", _bernoulli)
    yield from each_overload("random_", _integers)
    yield from each_overload("randperm", _permutation)
    yield from each_overload("exponential_", _exponential)
    yield from each_overload("log_normal_", _log_normal)
    yield from each_overload("cauchy_", _cauchy)
    yield from each_overload("geometric_", _geometric)
    yield from every_form("multinomial", _multinomial)
    yield from every_form("native_dropout", _dropout_and_mask)
    yield from every_form("native_dropout_backward", apply_mask, cached=True)
    yield Override("dropout", _dropout, composite=True)
