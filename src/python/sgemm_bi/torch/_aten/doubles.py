"""What the mode runs for float64 where an operator's usual override takes only narrower types."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._aten.folds import fold, running
from sgemm_bi.torch._aten.forms import Function, every_form
from sgemm_bi.torch._aten.overrides import Override
from sgemm_bi.torch._aten.products import RANKS
from sgemm_bi.torch._core import private, private_dispatcher
from sgemm_bi.torch._core.checks import BadInputError, check_beside
from sgemm_bi.torch._ops.elementwise import Operand
from sgemm_bi.torch._ops.solve import wide_product
from sgemm_bi.torch._ops.wide import wide_map

Dims = list[int] | None

_FUNCTIONS = "sqrt exp expm1 log log2 log10 log1p sin cos tan tanh sigmoid"


def _map(function: int, *operands: Operand) -> Tensor:
    return wide_map(function, torch.float64, *operands)


def _wide(*tensors: Tensor) -> Iterator[Tensor]:
    return (each.double() for each in tensors)


def _add(sign: int, a: Operand, b: Operand, *, alpha: float = 1) -> Tensor:
    return _map(_c.WIDE_FMA, sign * alpha, b, a)


def _pow(a: Operand, b: Operand) -> Tensor:
    if isinstance(a, Tensor) and not isinstance(b, Tensor) and b in (2, 0.5):
        return a * a if b == 2 else a.sqrt()
    return _map(_c.WIDE_POW, a, b)


def _lerp(a: Tensor, b: Tensor, weight: Any) -> Tensor:
    near = torch.as_tensor(abs(weight) < 0.5, device=a.device)
    from_a, from_b = _map(_c.WIDE_FMA, weight, b - a, a), _map(_c.WIDE_FMA, weight - 1, b - a, b)
    return torch.where(near, from_a, from_b)


def _add_result(combine: Function, a: Tensor, b: Tensor, c: Tensor, *, value: float = 1) -> Tensor:
    return _map(_c.WIDE_FMA, value, combine(*_wide(b, c)), a)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    return torch.where(x * beta > threshold, x, _map(_c.WIDE_LOGADDEXP, x * beta, 0) / beta)


def _softplus_backward(grad: Tensor, x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(x * beta > threshold, grad, grad * (x * beta).sigmoid())


def _mean(x: Tensor, dim: Dims = None, keepdim: bool = False, **dtype: Any) -> Tensor:
    total = fold(False, x, dim, keepdim, **dtype)
    return total / (x.numel() // max(total.numel(), 1))


def _vector_norm(
    x: Tensor, p: float | None = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    sizes, p = x.double().abs(), 2 if p is None else p
    if math.isinf(p):
        return (torch.amax if p > 0 else torch.amin)(sizes, dim or (), keepdim)
    if p in (0, 1):
        return (sizes if p else sizes != 0).sum(dim, keepdim, dtype=torch.float64)
    return sizes.pow(p).sum(dim, keepdim).pow(1 / p).to(dtype or x.dtype)


def _softmax(logarithm: bool, x: Tensor, dim: int, to_float: bool) -> Tensor:
    shifted = (x - x.amax(dim, True) if x.numel() else x).contiguous()
    total = (powers := shifted.exp()).sum(dim, True)
    return shifted - total.log() if logarithm else powers / total


def _softmax_backward(logarithm: bool, grad: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    if logarithm:
        return (grad - y.exp() * grad.sum(dim, True)).contiguous()
    return (y * (grad - (grad * y).sum(dim, True))).contiguous()


def _multiply(name: str, *tensors: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    *addend, a, b = tensors
    for each in *addend, b:
        check_beside("an operand", each, a.dtype, "the first matrix", a)
    terms = b.shape[-min(b.ndim, 2) :][:1]
    if (a.ndim, b.ndim) != RANKS[name] or a.shape[-1:] != terms or a.shape[:-2] != b.shape[:-2]:
        raise BadInputError(f"{name} cannot multiply {list(a.shape)} by {list(b.shape)}")
    if name == "addbmm":
        a, b = a.transpose(0, 1).flatten(1), b.flatten(0, 1)
    if b.ndim == 1:
        column = wide_product(torch.atleast_2d(a), b[:, None])
        result = private.reshaped_result(column, list(a.shape[:-1]))
    else:
        result = wide_product(a, b)
    result = result if alpha == 1 else result * alpha
    if not addend or beta == 0:
        return result
    return _map(_c.WIDE_FMA, beta, addend[0].expand(result.shape), result).contiguous()


def overrides() -> Iterator[Override]:
    functions: dict[str, Function] = {
        name: partial(_map, getattr(_c, f"WIDE_{name.upper()}")) for name in _FUNCTIONS.split()
    }
    functions |= {name: partial(_multiply, name) for name in RANKS}
    functions |= {
        "add": partial(_add, 1),
        "sub": partial(_add, -1),
        "rsqrt": lambda x: x.sqrt().reciprocal(),
        "pow": _pow,
        "exp2": partial(_map, _c.WIDE_POW, 2),
        "xlogy": lambda x, y: torch.where(
            torch.as_tensor((x == 0) & (y == y)),
            0,
            x * _map(_c.WIDE_LOG, torch.as_tensor(y, dtype=torch.float64)),
        ),
        "lerp": _lerp,
        "addcmul": partial(_add_result, torch.mul),
        "addcdiv": partial(_add_result, torch.div),
        "tanh_backward": lambda grad, y: grad * _map(_c.WIDE_FMA, -y, y, 1),
        "sigmoid_backward": lambda grad, y: grad * (1 - y) * y,
        "softplus": _softplus,
        "softplus_backward": _softplus_backward,
        "linalg_vector_norm": _vector_norm,
        "norm": _vector_norm,
        "trace": lambda x: x.diagonal().sum(),
    }
    for name, log in (private_dispatcher.SOFTMAX, False), (private_dispatcher.LOG_SOFTMAX, True):
        functions[name] = partial(_softmax, log)
        functions[f"{name}_backward_data"] = partial(_softmax_backward, log)
    for name, function in functions.items():
        yield from every_form(name, function)
    sums: dict[str, Function] = {
        "sum": partial(fold, False),
        "mean": _mean,
        "nansum": lambda x, *args, **dtype: fold(False, x.masked_fill(x != x, 0), *args, **dtype),
        "cumsum": partial(running, False),
    }
    for name, function in sums.items():
        yield from every_form(name, function, takes_out_type=True)
