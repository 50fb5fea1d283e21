"""Maxima, minima and clamps, where PyTorch's devices differ in the sign of a zero."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._aten.forms import Function, every_form, with_own_kernels
from sgemm_bi.torch._aten.overrides import Override, find_operator
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.reports import NotCovered, inside_report, is_inside_report
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._ops.elementwise import Formula, Operand


def _larger(a: Tensor, b: Tensor) -> Tensor:
    return torch.where((a > b) | a.isnan() | ((a == b) & b.signbit()), a, b)


def _clamp(
    x: Tensor, least: Operand | None = None, most: Operand | None = None
) -> Formula | Tensor:
    """As on CUDA, where -0 is less than +0."""
    given = [each for each in (least, most) if each is not None]
    dtype = private.promoted_type(x, *given) if given else torch.bool
    least, most = -math.inf if least is None else least, math.inf if most is None else most
    if dtype in DTYPES:
        return Formula(_c.FUNCTION_CLAMP, (x, least, most), dtype)
    if dtype != torch.float64:
        raise NotCovered
    x, least, most = (torch.as_tensor(each, dtype=dtype, device="cpu") for each in (x, least, most))
    return -_larger(-_larger(x, least), -most)


def _clamp_max(x: Tensor, most: Operand) -> Formula | Tensor:
    return _clamp(x, None, most)


def _relu(x: Tensor) -> Formula | Tensor:
    return _clamp(x, 0)


def _ignoring_nan(choose: Function, a: Tensor, b: Tensor) -> Any:
    return choose(torch.where(a.isnan(), b, a), torch.where(b.isnan(), a, b))


def with_positive_zeros(operator: Function, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Which zero PyTorch's reduction gives depends on its order."""
    if not x.is_floating_point() or is_inside_report():
        raise NotCovered
    with inside_report():
        results = operator(x, *args, **kwargs)
    for each in private.tree_leaves(results):
        each.add_(0.0)
    return results


def _reduce(operator: Function, settings: Settings, *args: Any, **kwargs: Any) -> Any:
    return with_positive_zeros(operator, *args, **kwargs)


def _with_cudas_gradient(reduce: Function, settings: Settings, x: Tensor) -> Any:
    """There the gradient is multiplied by a mask, which leaves zeros of its sign."""
    wanted = torch.is_grad_enabled() and x.requires_grad and x.numel()
    if not wanted or type(x) not in (Tensor, torch.nn.Parameter) or x.isnan().any():
        raise NotCovered
    return reduce(x)


class _SharedGradient(torch.autograd.Function):
    """That of a value which some of the elements have, likewise as on CUDA."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, choose: Function) -> Tensor:
        value: Tensor = choose(x)
        ctx.save_for_backward((x == value) | (x.isnan() & value.isnan()))
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (mask,) = ctx.saved_tensors
        return mask * (grad / mask.sum()), None


def _with_shared_gradient(choose: Function, settings: Settings, x: Tensor) -> Any:
    if (
        not (torch.is_grad_enabled() and x.requires_grad)
        or private.in_func_transform()
        or private.in_forward_ad()
    ):
        raise NotCovered
    function: Any = _SharedGradient
    return function.apply(x, choose)


def _hardtanh_backward(grad: Tensor, x: Tensor, least: float, most: float) -> Tensor:
    """As on CUDA, a NaN lets the gradient through."""
    if not x.is_floating_point():
        raise NotCovered
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return torch.where((wide <= least) | (wide >= most), 0, grad)


def _unique_slices(operator: Function, settings: Settings, x: Tensor, *args: Any) -> Any:
    """Which of two zeros is kept, and where a NaN goes, depends on the sort."""
    if not x.is_floating_point() or is_inside_report():
        raise NotCovered
    if x.isnan().any():
        raise NotCovered("a NaN")
    positive_zeros = x + 0.0
    with inside_report():
        return operator(positive_zeros, *args)


def overrides() -> Iterator[Override]:
    unique = partial(_unique_slices, torch.ops.aten.unique_dim.default)
    yield Override("unique_dim", unique, traced=False)
    for name, choose in ("median", torch.median), ("nanmedian", torch.nanmedian):
        yield Override(
            name, partial(_with_shared_gradient, choose), keys=("AutogradCPU",), traced=False
        )
    on_cpu: dict[str, Function] = {
        "clamp": _clamp,
        "clamp_min": _clamp,
        "clamp_max": _clamp_max,
        "maximum": _clamp,
        "minimum": _clamp_max,
        "fmax": partial(_ignoring_nan, _clamp),
        "fmin": partial(_ignoring_nan, _clamp_max),
        "relu": _relu,
        "hardtanh_backward": _hardtanh_backward,
    }
    for packet, function in on_cpu.items():
        yield from every_form(packet, function, ("CPU",))
    for packet in "amax", "amin", "aminmax", "max", "min":
        for name in with_own_kernels(packet):
            if ".dim" not in name:  # those give the element at the first index
                yield Override(name, partial(_reduce, find_operator(name)), traced=False)
    for name, reduce in ("max", torch.amax), ("min", torch.amin):
        yield Override(
            name, partial(_with_cudas_gradient, reduce), keys=("AutogradCPU",), traced=False
        )
