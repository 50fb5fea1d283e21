"""The mode's overrides of PyTorch's losses. Cross-entropy is made of log-softmax and NLL."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._aten.elementwise import formula, in_float32
from sgemm_bi.torch._aten.forms import every_form
from sgemm_bi.torch._aten.overrides import Override, require_covered_type
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import BadInputError, needs_gradient
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._ops.elementwise import evaluate

_NONE, _MEAN = 0, 1  # reductions


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


def _shared(grad: Tensor, slopes: Tensor, reduction: int) -> Tensor:
    return slopes * (grad / slopes.numel() if reduction == _MEAN else grad)


def _classes(
    x: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> tuple[int, Tensor, Tensor, Tensor]:
    """The classes' dimension, and in x's rank: the targets, which of them count, and how much."""
    require_covered_type(x.dtype)
    dim = int(x.ndim > 1)
    target = target.squeeze(0) if x.ndim == 1 else target
    if not x.ndim or target.shape != x.shape[:dim] + x.shape[dim + 1 :]:
        raise BadInputError(f"the input is {list(x.shape)}, but the target is {list(target.shape)}")
    if target.dtype not in (torch.int64, torch.uint8):
        raise BadInputError(f"the target is {target.dtype}, not torch.int64")
    if weight is not None and weight.shape != (x.shape[dim],):
        raise BadInputError(f"weight is {list(weight.shape)}, but there are {x.shape[dim]} classes")
    target = target.long().unsqueeze(dim)
    kept = target != ignore_index
    index = target * kept
    if weight is None:
        return dim, index, kept, kept.float()
    weights = weight.float().index_select(0, index.flatten()).view(index.shape)
    return dim, index, kept, torch.where(kept, weights, 0)


def _nll(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int
) -> tuple[Tensor, Tensor]:
    dim, index, kept, weights = _classes(x, target, weight, ignore_index)
    losses = torch.where(kept, x.gather(dim, index).neg_().float() * weights, 0)
    if reduction == _NONE:
        return losses.squeeze(dim).to(x.dtype, copy=True), x.new_zeros(())
    loss, total = losses.sum(), weights.sum()
    return (loss / total if reduction == _MEAN else loss).to(x.dtype), total.to(x.dtype)


def _nll_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    total: Tensor,
) -> Tensor:
    dim, index, kept, weights = _classes(x, target, weight, ignore_index)
    grad = grad.float().reshape(index.shape if reduction == _NONE else ())
    if reduction == _MEAN:
        grad = grad / (total if total.dtype == torch.float32 else weights.sum())
    return x.new_zeros(x.shape).scatter_(
        dim, index, torch.where(kept, -grad * weights, 0).to(x.dtype)
    )


def _mse(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    difference = x - target
    return _reduced(difference * difference, reduction)


def _huber(x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1) -> Tensor:
    if delta <= 0:
        raise BadInputError(f"delta is {delta}, which is not positive")
    size = (x - target).abs()
    return _reduced(
        torch.where(size < delta, 0.5 * size * size, delta * (size - delta / 2)), reduction
    )


def _smooth_l1(x: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1) -> Tensor:
    if beta < 0:
        raise BadInputError(f"beta is {beta}, which is negative")
    size = (x - target).abs()
    return _reduced(torch.where(size < beta, 0.5 * size * size / beta, size - beta / 2), reduction)


def _smooth_l1_backward(
    grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float
) -> Tensor:
    difference = x - target
    return _shared(grad, (difference / beta).clamp(-1, 1) if beta else difference.sign(), reduction)


def _bce(x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN) -> Tensor:
    for values in x, target:
        private.require(((values >= 0) & (values <= 1)).all(), "probabilities must lie from 0 to 1")
    losses = evaluate(formula(_c.FUNCTION_BCE, x, target))
    return _reduced(losses if weight is None else losses * weight, reduction)


def _bce_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    slopes = evaluate(formula(_c.FUNCTION_BCE_BACKWARD, 1 if weight is None else weight, x, target))
    return _shared(grad, slopes, reduction)


def _poisson(
    settings: Settings,
    x: Tensor,
    target: Tensor,
    of_logs: bool,
    full: bool,
    eps: float,
    reduction: int,
) -> Tensor:
    """PyTorch's C++ leaves the order of Stirling's terms to the compiler, and the target's gradient
    adds them in that order. This is the one that it has on x86."""
    if not (full and needs_gradient(target)):
        raise NotCovered
    losses = torch.poisson_nll_loss(x, target, of_logs, False, eps, _NONE)
    last = 0.5 * (2 * math.pi * target).log()
    losses += (target * target.log() - target + last).masked_fill(target <= 1, 0)
    return _reduced(losses, reduction)


def overrides() -> Iterator[Override]:
    yield Override("poisson_nll_loss", _poisson, composite=True)
    for name in "nll_loss", "nll_loss2d":
        yield from every_form(f"{name}_forward", _nll)
        yield from every_form(f"{name}_backward", _nll_backward)
    for name, forward, backward in (
        ("mse_loss", _mse, lambda grad, x, y, reduction: _shared(grad, 2 * (x - y), reduction)),
        (
            "huber_loss",
            _huber,
            lambda grad, x, y, reduction, delta: _shared(
                grad, (x - y).clamp(-delta, delta), reduction
            ),
        ),
        ("smooth_l1_loss", _smooth_l1, _smooth_l1_backward),
        ("binary_cross_entropy", _bce, _bce_backward),
    ):
        yield from every_form(name, in_float32(forward))
        yield from every_form(f"{name}_backward", in_float32(backward))
