"""The mode's overrides of the element-wise functions that it computes in float64 for every type."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._aten.forms import Function, every_form
from sgemm_bi.torch._aten.overrides import Override, require_real_type
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._ops.elementwise import Operand
from sgemm_bi.torch._ops.wide import wide_map

_OF_ANY_NUMBER = "sinh cosh asinh acosh atanh asin acos atan2 lgamma digamma"
_DIVISIONS = "fmod remainder floor_divide"


def _in_type(operand: Operand, dtype: torch.dtype, numbers: torch.dtype) -> Operand:
    if isinstance(operand, Tensor):
        return operand.to(dtype)
    if numbers == torch.float64:
        return operand
    return torch.tensor(operand, dtype=torch.float64, device="cpu").float().to(numbers).item()


def of_floats(function: int, *operands: Operand) -> Tensor:
    """Integers are left to PyTorch. Only floor division keeps a number finer than the tensors."""
    dtype = private.promoted_type(*operands)
    require_real_type(dtype)
    fine = torch.promote_types(dtype, torch.float32)
    numbers = fine if function == _c.WIDE_FLOOR_DIVIDE else dtype
    if not any(isinstance(each, Tensor) for each in operands):
        operands = torch.tensor(operands[0], dtype=dtype), *operands[1:]
    return wide_map(function, dtype, *(_in_type(each, dtype, numbers) for each in operands))


def of_any_number(function: int, *operands: Operand) -> Tensor:
    dtype = private.promoted_type(*operands)
    dtype = dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()
    require_real_type(dtype)
    return wide_map(function, dtype, *operands)


def _widened(x: Tensor) -> Tensor:
    require_real_type(x.dtype)
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    if eps is None or eps < 0:
        return of_any_number(_c.WIDE_LOGIT, x)
    x = x if x.is_floating_point() or x.is_complex() else x.to(torch.get_default_dtype())
    wide = _widened(x)
    clamped = torch.where(wide < eps, eps, torch.where(wide > 1 - eps, 1 - eps, wide))
    return wide_map(_c.WIDE_LOGIT, x.dtype, clamped)


def _logit_backward(grad: Tensor, x: Tensor, eps: float | None = None) -> Tensor:
    wide, limit = _widened(x), 0 if eps is None else max(eps, 0)
    beyond = math.nan if eps is None or eps < 0 else 0
    slope = _widened(grad) / (wide * (1 - wide))
    return torch.where((wide < limit) | (wide > 1 - limit), beyond, slope).to(x.dtype)


def _polygamma(order: int, x: Tensor) -> Tensor:
    if order not in (0, 1):
        raise NotCovered(f"the order {order}")
    return of_any_number(_c.WIDE_TRIGAMMA if order else _c.WIDE_DIGAMMA, x)


def _round(x: Tensor, *, decimals: int | None = None) -> Tensor:
    wide, scale = _widened(x), float(f"1e{abs(decimals or 0)}")
    rounded = (
        (wide / scale).round() * scale if (decimals or 0) < 0 else (wide * scale).round() / scale
    )
    return rounded.to(x.dtype)


def overrides() -> Iterator[Override]:
    functions: dict[str, Function] = {
        name: partial(make, getattr(_c, f"WIDE_{name.upper()}"))
        for names, make in (
            (_OF_ANY_NUMBER, of_any_number),
            (f"{_DIVISIONS} logaddexp hypot", of_floats),
        )
        for name in names.split()
    }
    functions |= {
        "atan": lambda x: of_any_number(_c.WIDE_ATAN2, x, 1),
        "logit": _logit,
        "logit_backward": _logit_backward,
        "polygamma": _polygamma,
    }
    for name, function in functions.items():
        yield from every_form(name, function, cached=name != "logit_backward")
    yield from (each for each in every_form("round", _round) if "decimals" in each.name)
