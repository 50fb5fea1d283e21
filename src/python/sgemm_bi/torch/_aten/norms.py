"""The mode's overrides of PyTorch's layer norm and RMS norm."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._aten.forms import every_form
from sgemm_bi.torch._aten.overrides import Override, require_covered_type, require_ordinary
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import DTYPES, BadInputError, check_beside
from sgemm_bi.torch._core.reports import NotCovered, is_inside_report
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._core.sharded import is_sharded, on_shards
from sgemm_bi.torch._ops.rows import norm_gradients, norm_op, normalise


def _check_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None
) -> None:
    shapes = [x.shape[-len(shape) :]] + [item.shape for item in (weight, bias) if item is not None]
    if not shape or shapes != [tuple(shape)] * len(shapes):
        raise BadInputError(
            f"normalized_shape is {list(shape)}, but x is {list(x.shape)} and the parameters are "
            f"{[list(each) for each in shapes[1:]]}"
        )


def _flat(shape: Sequence[int], x: Tensor, *parameters: Tensor | None) -> list[Any]:
    return [
        x.flatten(-len(shape)),
        *(None if each is None else each.flatten() for each in parameters),
    ]


def _last_dimension(*arguments: Any) -> Tensor:
    y: Tensor = norm_op(*arguments)[0]
    return y


def _norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    centred: bool,
    epsilon: float,
) -> Tensor:
    require_ordinary(x, weight, bias)
    _check_norm(x, shape, weight, bias)
    if is_sharded(x, weight, bias):
        return on_shards(
            lambda x, weight, bias: _norm(x, shape, weight, bias, centred, epsilon),
            (x, weight, bias),
            range(-x.ndim, -len(shape)),
        )
    if len(shape) == 1:
        return _last_dimension(x, weight, bias, centred, epsilon)
    rows, weight, bias = _flat(shape, x, weight, bias)
    return _last_dimension(rows, weight, bias, centred, epsilon).view(x.shape)


def _layer_norm(
    settings: Settings,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return _norm(x, shape, weight, bias, True, eps)


def _rms_norm(
    settings: Settings,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    return _norm(
        x,
        shape,
        weight,
        None,
        False,
        torch.finfo(torch.float32).eps if eps is None else eps,
    )


def _native_layer_norm(
    settings: Settings,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """For direct calls, and for a layer_norm of PyTorch's that began before the mode did."""
    if is_inside_report():
        raise NotCovered
    if x.dtype not in DTYPES:
        raise NotCovered(str(x.dtype))
    require_ordinary(x, weight, bias)
    _check_norm(x, shape, weight, bias)
    rows, weight, bias = _flat(shape, x, weight, bias)
    run = norm_op if settings.tracing else normalise
    y, statistics = run(rows, weight, bias, True, eps)
    sizes = *x.shape[: -len(shape)], *[1] * len(shape)
    mean, rstd = (row.view(sizes).clone() for row in statistics)
    return private.reshaped_result(y, list(x.shape)), mean, rstd


def _native_layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    require_covered_type(x.dtype)
    _check_norm(x, shape, weight, bias)
    check_beside("the gradient", grad, x.dtype, "x", x)
    if weight is not None:
        check_beside("the weight", weight, weight.dtype, "x", x)
    rows, flat_weight = _flat(shape, x, weight)
    if grad.shape != x.shape or {mean.numel(), rstd.numel()} != {rows.shape[:-1].numel()}:
        raise BadInputError(f"the gradient, mean or rstd does not suit x, which is {list(x.shape)}")
    statistics = torch.stack([each.flatten().to(x.device, torch.float32) for each in (mean, rstd)])
    dtype = next(item.dtype for item in (weight, bias, x) if item is not None)
    results = norm_gradients(grad, rows, statistics, flat_weight, dtype, True, list(wanted))
    return tuple(
        private.reshaped_result(result, list(sizes)) if each else None
        for result, sizes, each in zip(results, (x.shape, shape, shape), wanted, strict=True)
    )


def overrides() -> Iterator[Override]:
    yield Override("layer_norm", _layer_norm, composite=True)
    yield Override("rms_norm", _rms_norm, composite=True)
    yield Override("native_layer_norm", _native_layer_norm)
    yield from every_form("native_layer_norm_backward", _native_layer_norm_backward)
