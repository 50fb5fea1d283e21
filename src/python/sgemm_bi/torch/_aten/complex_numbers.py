"""The mode's overrides of complex arithmetic, in terms of the real and the imaginary parts."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._aten.forms import Function, every_form
from sgemm_bi.torch._aten.overrides import Override
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._ops.wide import complex_product

COMPLEX_DTYPES = torch.complex64, torch.complex128


def _parts(*operands: Any) -> list[tuple[Any, Any]]:
    """In the result's precision. What is real has None for its imaginary part."""
    dtype = private.promoted_type(*operands)
    if dtype not in COMPLEX_DTYPES:
        raise NotCovered(str(dtype))
    found: list[tuple[Any, Any]] = []
    for each in operands:
        if not isinstance(each, Tensor):
            found.append((each.real, each.imag if isinstance(each, complex) else None))
        elif each.is_complex():
            found.append((each.to(dtype).real, each.to(dtype).imag))
        else:
            found.append((each.to(dtype.to_real()), None))
    return found


def _mul(a: Any, b: Any) -> Tensor:
    """A real factor scales each part, so that an infinity makes no NaN."""
    if (
        all(isinstance(each, Tensor) and each.is_complex() for each in (a, b))
        and (dtype := torch.result_type(a, b)) in COMPLEX_DTYPES
    ):
        return complex_product(a, b, dtype)
    (p, q), (r, s) = _parts(a, b)
    if q is None or s is None:
        return torch.complex(p * r, p * s if q is None else q * r)
    (x, number), dtype = (a, b) if isinstance(a, Tensor) else (b, a), torch.result_type(a, b)
    return complex_product(x, x.new_full((), number, dtype=dtype), dtype)


def _add(sign: int, a: Any, b: Any, *, alpha: Any = 1) -> Tensor:
    scaled = b * alpha
    result: Tensor = a + scaled if sign > 0 else a - scaled
    return result


def _div(a: Any, b: Any, *, rounding_mode: str | None = None) -> Tensor:
    (p, q), (r, s) = _parts(a, b)
    if s is not None or rounding_mode:
        raise NotCovered("a complex divisor")
    return torch.complex(p / r, q / r)


def _abs(x: Tensor) -> Tensor:
    return torch.hypot(*_parts(x)[0])


def _sgn(x: Tensor) -> Tensor:
    return torch.where(x == 0, 0, _div(x, _abs(x)))


def _by_part(function: Function, x: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Tensor:
    ((real, imaginary),) = _parts(x.to(dtype or x.dtype))
    return torch.complex(function(real, *args), function(imaginary, *args))


def _polar(size: Tensor, angle: Tensor) -> Tensor:
    if size.dtype != angle.dtype or size.dtype not in (torch.float32, torch.float64):
        raise BadInputError(
            f"polar got {size.dtype} and {angle.dtype}, not two of float32 or float64"
        )
    return torch.complex(size * angle.cos(), size * angle.sin())


def _report(x: Tensor) -> Tensor:
    raise NotCovered(str(x.dtype))


def _if_complex(function: Function, x: Tensor) -> Any:
    if not x.is_complex():
        raise NotCovered
    return function(x)


def overrides() -> Iterator[Override]:
    yield from every_form("polar", _polar)
    for name, function in (
        ("abs", _abs),
        ("sgn", _sgn),
        ("neg", partial(_by_part, torch.neg)),
        ("reciprocal", _report),
    ):
        for each in every_form(name, partial(_if_complex, function)):
            yield dataclasses.replace(each, gated=True)


def second_overrides() -> Iterator[Override]:
    """For operators whose usual overrides take only real types."""
    functions: dict[str, Function] = {
        "mul": _mul,
        "div": _div,
        "add": partial(_add, 1),
        "sub": partial(_add, -1),
        "exp": lambda x: _polar(x.real.exp(), x.imag),
    }
    for name, function in functions.items():
        yield from every_form(name, function)
    for name in "sum", "mean", "cumsum":
        yield from every_form(name, partial(_by_part, getattr(Tensor, name)), takes_out_type=True)
