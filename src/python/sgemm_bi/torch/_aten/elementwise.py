"""The mode's overrides of PyTorch's element-wise functions, activations and ranges."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._aten.forms import Function, each_overload, every_form
from sgemm_bi.torch._aten.overrides import Override, require_covered_type
from sgemm_bi.torch._aten.special import of_floats
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import DTYPES, BadInputError, fit_out
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._ops.elementwise import Formula, Operand

_OF_ANY_NUMBER = "rsqrt exp expm1 log log2 log10 log1p sin cos tan erf erfinv tanh sigmoid"
_OF_FLOATS = "silu silu_backward tanh_backward sigmoid_backward"
_ROOTS = {3: _c.FUNCTION_CUBE, 0.5: _c.FUNCTION_SQRT, -0.5: _c.FUNCTION_RSQRT}


def _promoted(*operands: Operand) -> torch.dtype:
    first = operands[0]
    if isinstance(first, Tensor) and first.is_floating_point():
        dtype = first.dtype
        for each in operands[1:]:
            if each.dtype != dtype if isinstance(each, Tensor) else isinstance(each, complex):
                break
        else:
            return dtype
    return private.promoted_type(*operands)


def _is_integral(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def formula(function: int, *operands: Operand, p: float = 1, q: float = 0, r: float = 0) -> Formula:
    """Integers are left to PyTorch, which computes them exactly or refuses them."""
    dtype = _promoted(*operands)
    require_covered_type(dtype)
    return Formula(function, operands, dtype, p, q, r)


def _of_any_number(function: int, *operands: Operand) -> Formula:
    dtype = _promoted(*operands)
    dtype = torch.get_default_dtype() if _is_integral(dtype) else dtype
    require_covered_type(dtype)
    return Formula(function, operands, dtype)


def _as_on_cuda(function: int, a: Operand, b: Operand, p: float) -> Formula:
    """There a number stays in float32, tensors take the result's type, and `alpha` is fused."""
    dtype = _promoted(a, b)
    if _is_integral(dtype):
        raise NotCovered
    if abs(p) == 1 and not (dtype.is_complex and function == _c.FUNCTION_MUL):
        alike = isinstance(a, Tensor) and isinstance(b, Tensor) and a.dtype == b.dtype
        if alike or dtype == torch.float32 or dtype not in DTYPES:
            raise NotCovered
    require_covered_type(dtype)
    operands = (each.to(dtype) if isinstance(each, Tensor) else each for each in (a, b))
    return Formula(function, tuple(operands), dtype, p)


def _add(sign: int, a: Operand, b: Operand, *, alpha: float = 1) -> Formula:
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        a = torch.tensor(a)
    return _as_on_cuda(_c.FUNCTION_ADD, a, b, sign * alpha)


def _with_rounded_threshold(operator: Function, place: int, *args: Any) -> Tensor:
    """CUDA compares in the tensor's type, and the CPU in float32."""
    dtype, given = args[place - 1].dtype, args[place:]  # the threshold, and perhaps a value
    if dtype not in (torch.bfloat16, torch.float16):
        raise NotCovered
    rounded = torch.tensor(given, dtype=torch.float32, device="cpu").to(dtype).tolist()
    if not any(a != b and not math.isnan(a) for a, b in zip(rounded, given, strict=True)):
        raise NotCovered
    result: Tensor = operator(*args[:place], *rounded)
    return result


def _div(a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Formula | Tensor:
    """A true division, where CUDA's would multiply by a number's reciprocal."""
    dtype = _promoted(a, b)
    if rounding_mode == "floor":
        return of_floats(_c.WIDE_FLOOR_DIVIDE, a, b)
    if rounding_mode:
        if rounding_mode != "trunc" or not dtype.is_floating_point:
            raise NotCovered
        wide = torch.promote_types(dtype, torch.float32)
        a, b = (each.to(dtype).to(wide) if isinstance(each, Tensor) else each for each in (a, b))
        return torch.div(a, b).trunc().to(dtype)
    if dtype == torch.float64:
        if isinstance(a, Tensor) and a.is_cuda and not (isinstance(b, Tensor) and b.is_cuda):
            return a / a.new_full((), float(b), dtype=dtype)
        raise NotCovered
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        a = torch.tensor(a)
    return _of_any_number(_c.FUNCTION_DIV, a, b)


def _pow(a: Operand, b: Operand) -> Formula:
    power = formula(_c.FUNCTION_POW, a, b)
    if isinstance(b, Tensor):
        return power
    if b in _ROOTS:
        return Formula(_ROOTS[b], (a,), power.dtype)
    if b == 2:
        return Formula(_c.FUNCTION_MUL, (a, a), power.dtype)
    return Formula(_c.FUNCTION_DIV, (1, a), power.dtype) if b == -1 else power


def _with_value(function: int, a: Tensor, b: Tensor, c: Tensor, *, value: float = 1) -> Formula:
    return formula(function, a, b, c, p=value)


def _gelu(exact: int, by_tanh: int, *operands: Tensor, approximate: str = "none") -> Formula:
    if approximate not in ("none", "tanh"):
        raise BadInputError(f"approximate is {approximate!r}, not 'none' or 'tanh'")
    return formula(exact if approximate == "none" else by_tanh, *operands)


def _elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Formula:
    return formula(_c.FUNCTION_ELU, x, p=alpha, q=scale, r=input_scale)


def _elu_backward(
    grad: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Formula:
    if not is_result:
        return formula(_c.FUNCTION_ELU_BACKWARD, grad, x, p=alpha, q=scale, r=input_scale)
    slope = torch.where(x > 0, scale, (x.float() + alpha * scale) * input_scale)
    return formula(_c.FUNCTION_MUL, grad, x)._replace(operands=(grad, slope))


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Formula:
    return formula(_c.FUNCTION_SOFTPLUS, x, p=beta, q=threshold)


def _softplus_backward(grad: Tensor, x: Tensor, beta: float, threshold: float) -> Formula:
    return formula(_c.FUNCTION_SOFTPLUS_BACKWARD, grad, x, p=beta, q=threshold)


def _log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    require_covered_type(x.dtype)
    y = torch.nn.functional.softplus(x.float(), -1, math.inf).to(x.dtype).contiguous()
    return y, torch.zeros_like(y) if x.is_cpu else x.new_empty(0)  # a buffer for PyTorch's own


def in_float32(function: Callable[..., Tensor]) -> Function:
    """For a function made of other operators, whose result is rounded once. float64 stays."""

    def run(*args: Any) -> Tensor:
        dtype = _promoted(*(each for each in args if isinstance(each, Tensor)))
        if dtype == torch.float64:
            return function(*args)
        require_covered_type(dtype)
        wide = (each.float() if isinstance(each, Tensor) else each for each in args)
        return function(*wide).to(dtype)

    return run


def _hard_gate(x: Tensor) -> Tensor:
    return (x + 3).clamp(0, 6) / 6


def _mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    gate = torch.nn.functional.softplus(x).tanh()
    return grad * (gate + x * x.sigmoid() * (1 - gate * gate))


def _halves(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    if not x.ndim or x.size(dim) % 2:
        raise BadInputError(f"glu cannot halve dimension {dim} of {list(x.shape)}")
    first, second = x.tensor_split(2, dim)
    return first, second.sigmoid()


def _glu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    value, gate = _halves(x, dim)
    return torch.cat([grad * gate, grad * value * gate * (1 - gate)], dim)


_COMPOSED: dict[str, Callable[..., Tensor]] = {
    "hardsigmoid": _hard_gate,
    "hardsigmoid_backward": lambda grad, x: torch.where(x.abs() < 3, grad / 6, 0),
    "hardswish": lambda x: x * _hard_gate(x),
    "hardswish_backward": lambda grad, x: torch.where(
        x <= -3, 0, torch.where(x < 3, grad * (x / 3 + 0.5), grad)
    ),
    "mish": lambda x: x * torch.nn.functional.softplus(x).tanh(),
    "mish_backward": _mish_backward,
    "glu": lambda x, dim=-1: torch.mul(*_halves(x, dim)),
    "glu_backward": _glu_backward,
}


def _xlogy(x: Operand, y: Operand) -> Tensor:
    dtype = _of_any_number(_c.FUNCTION_LOG, x, y).dtype
    x, y = (torch.as_tensor(each).float() for each in (x, y))
    return torch.where((x == 0) & ~y.isnan(), 0, x * y.log()).to(dtype)


def _counting(count: int, out: Tensor) -> Tensor:
    return torch.arange(count, device=out.device).double()


def _arange(start: float, end: float, step: float = 1, *, out: Tensor) -> Tensor:
    if _is_integral(out.dtype):
        raise NotCovered
    if not (step and 0 <= (end - start) / step < math.inf):
        raise BadInputError(f"no range goes from {start} to {end} in steps of {step}")
    return _filled(out, _counting(math.ceil((end - start) / step), out) * step + start)


def _linspace(start: float, end: float, steps: int, *, out: Tensor) -> Tensor:
    if steps < 0 or out.is_complex() or isinstance(start + end, complex):
        raise NotCovered() if steps < 0 else NotCovered(str(out.dtype))
    if _is_integral(out.dtype):
        start, end = int(start), int(end)
    index, step = _counting(steps, out), (end - start) / max(steps - 1, 1)
    from_end = (index - (steps - 1)) * step + end
    return _filled(out, torch.where(2 * index < steps, index * step + start, from_end))


def narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """PyTorch rounds float64 to float16 at once on aarch64, and by way of float32 elsewhere."""
    return values.float() if dtype == torch.float16 else values


def _filled(out: Tensor, values: Tensor) -> Tensor:
    if out.numel() != values.numel():
        fit_out(out, values.shape)
    return out.copy_(narrowed(values, out.dtype).view(out.shape))


def overrides() -> Iterator[Override]:
    # CUDA's kernels for these are exact, apart from the few calls that pass a gate.
    exact: dict[str, Function] = {
        "add": partial(_add, 1),
        "sub": partial(_add, -1),
        "mul": lambda a, b: _as_on_cuda(_c.FUNCTION_MUL, a, b, 1),
        "sqrt": partial(_of_any_number, _c.FUNCTION_SQRT),
    }
    for name, function in exact.items():
        yield from every_form(name, function, ("CPU",), cached=True)
        for each in every_form(name, function, ("CUDA",)):
            yield dataclasses.replace(each, gated=True)
    for name, place in ("threshold", 1), ("threshold_backward", 2):
        yield from every_form(
            name, partial(_with_rounded_threshold, getattr(torch.ops.aten, name), place), ("CPU",)
        )
    functions: dict[str, Function] = {
        name: partial(make, getattr(_c, f"FUNCTION_{name.upper()}"))
        for names, make in ((_OF_ANY_NUMBER, _of_any_number), (_OF_FLOATS, formula))
        for name in names.split()
    }
    functions |= {name: in_float32(function) for name, function in _COMPOSED.items()}
    functions |= {
        "div": _div,
        "pow": _pow,
        "exp2": partial(_of_any_number, _c.FUNCTION_POW, 2),
        "xlogy": _xlogy,
        "lerp": partial(formula, _c.FUNCTION_LERP),
        "addcmul": partial(_with_value, _c.FUNCTION_ADDCMUL),
        "addcdiv": partial(_with_value, _c.FUNCTION_ADDCDIV),
        "gelu": partial(_gelu, _c.FUNCTION_GELU, _c.FUNCTION_GELU_TANH),
        "gelu_backward": partial(_gelu, _c.FUNCTION_GELU_BACKWARD, _c.FUNCTION_GELU_TANH_BACKWARD),
        "elu": _elu,
        "elu_backward": _elu_backward,
        "softplus": _softplus,
        "softplus_backward": _softplus_backward,
        "log_sigmoid_forward": _log_sigmoid,
        "log_sigmoid_backward": lambda grad, x, _: _softplus_backward(grad, x, -1, math.inf),
    }
    for name, function in functions.items():
        yield from every_form(name, function, cached=name not in {*_COMPOSED, "xlogy"})
    yield from each_overload("arange", _arange)
    yield from each_overload("linspace", _linspace)
