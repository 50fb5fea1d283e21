"""The mode's overrides of PyTorch's layer norm and RMS norm."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from sgemm_bi.torch import _private, _rows
from sgemm_bi.torch._launch import DTYPES, BadInputError
from sgemm_bi.torch._overrides import Override, Settings, require_ordinary
from sgemm_bi.torch._sharded import is_sharded, on_shards
from sgemm_bi.torch._uncovered import Escape, NotCovered, is_inside_report


def _check_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None
) -> None:
    shapes = [x.shape[-len(shape) :], *(item.shape for item in (weight, bias) if item is not None)]
    if not shape or any(list(each) != list(shape) for each in shapes):
        raise BadInputError(
            f"normalized_shape is {list(shape)}, but x is {list(x.shape)} and the parameters are "
            f"{[list(each) for each in shapes[1:]]}"
        )


def _flat_norm(
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    centred: bool,
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    weight, bias = (None if item is None else item.flatten() for item in (weight, bias))
    y, statistics = _rows.norm_op(x.flatten(-len(shape)), weight, bias, centred, epsilon)
    return y, statistics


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
    y = _flat_norm(x, shape, weight, bias, centred, epsilon)[0]
    return y if len(shape) == 1 else y.view(x.shape)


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
        x, shape, weight, None, False, torch.finfo(torch.float32).eps if eps is None else eps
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
        raise Escape(str(x.dtype))
    require_ordinary(x, weight, bias)
    _check_norm(x, shape, weight, bias)
    y, statistics = _flat_norm(x, shape, weight, bias, True, eps)
    # PyTorch's backward pass takes them in these types.
    dtype = next(item.dtype for item in (weight, bias, x) if item is not None)
    sizes = *x.shape[: -len(shape)], *[1] * len(shape)
    mean, rstd = (
        row.view(sizes).to(dtype if x.is_cpu else row.dtype, copy=True) for row in statistics
    )
    return _private.reshaped_result(y, list(x.shape)), mean, rstd


OVERRIDES = (
    Override("layer_norm", _layer_norm, composite=True),
    Override("rms_norm", _rms_norm, composite=True),
    Override("native_layer_norm", _native_layer_norm),
)
