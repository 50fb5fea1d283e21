"""The mode's overrides of PyTorch's GEMMs. Every one is a single segment."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sgemm_bi.torch._aten.overrides import Override, is_ordinary, require_covered_type
from sgemm_bi.torch._core import private, private_dispatcher
from sgemm_bi.torch._core.checks import DTYPES, BadInputError, check_beside, fit_out, needs_gradient
from sgemm_bi.torch._core.launch import LARGEST_SINGLE, is_aligned
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._ops.dense import (
    as_matrix,
    check_product,
    product,
    product_into,
    quick_product,
    shaped_like,
)
from sgemm_bi.torch._ops.grouped import grouped_op, grouped_product

# By the operator's name: the dimensions of its two factors.
RANKS = {
    "mm": (2, 2),
    "bmm": (3, 3),
    "mv": (2, 1),
    "dot": (1, 1),
    "vdot": (1, 1),
    "addmm": (2, 2),
    "baddbmm": (3, 3),
    "addbmm": (3, 3),
    "addmv": (2, 1),
}
# The tests confirm when its linear adds the bias in the GEMM.
_STOCK_IS_KNOWN = torch.__version__ < "2.17.dev0"


def _can_write(out: Tensor, a: Tensor, b: Tensor, addend: Tensor | None) -> bool:
    """Whether the library can write straight into `out`, which may be the addend itself."""
    inputs = (a, b) if addend is None or addend is out else (a, b, addend)
    storage = out.untyped_storage().data_ptr()
    shared = any(item.untyped_storage().data_ptr() == storage for item in inputs)
    return out.is_contiguous() and is_aligned(out) and not shared


def _as_matrices(
    name: str, a: Tensor, b: Tensor, addend: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    if name == "addbmm":  # one chain over the terms of every matrix
        check_product(a, b, None)
        return a.transpose(0, 1).flatten(1), b.flatten(0, 1), addend
    if b.dim() == 1:  # as one row, which the thin kernels are made for
        if a.shape[-1] != b.shape[0] or (addend is not None and addend.dim() > 1):
            shapes = [list(item.shape) for item in (addend, a, b) if item is not None]
            raise BadInputError(f"{name} cannot take the shapes {', '.join(map(str, shapes))}")
        return b.unsqueeze(0), a.unsqueeze(1) if a.dim() == 1 else a.T, addend
    return a, b, addend


def _scale(name: str, value: complex) -> float:
    if not isinstance(value, int | float | complex):  # a symbol
        return float(value)
    if value.imag or LARGEST_SINGLE <= abs(value.real) < math.inf:
        raise BadInputError(f"{name} is {value}, which float32 cannot hold")
    return float(value.real)


def _multiply(
    name: str,
    settings: Settings,
    addend: Tensor | None,
    first: Tensor,
    second: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor | None = None,
    in_place: bool = False,
) -> Tensor:
    require_covered_type(first.dtype)
    if (first.dim(), second.dim()) != RANKS[name]:
        raise BadInputError(
            f"{name} got {list(first.shape)} and {list(second.shape)}, but takes "
            f"{RANKS[name][0]} and {RANKS[name][1]} dimensions"
        )
    if name == "addmv" and addend is not None and not in_place:  # only this one casts
        addend = addend.to(first.dtype)
    a, b, c = _as_matrices(name, first, second, addend)
    matrix_shape = check_product(a, b, c)
    shape = first.shape[:-1] if second.dim() == 1 else matrix_shape
    dtype = out_dtype or a.dtype
    if dtype not in (a.dtype, torch.float32):
        raise BadInputError(f"out_dtype is {dtype}, neither torch.float32 nor {a.dtype}")
    if c is not None and c.dtype != a.dtype:
        check_beside("the addend", c, dtype, "the first matrix", a)
    alpha, beta, cores = _scale("alpha", alpha), _scale("beta", beta), settings.tensor_cores
    if settings.tracing:
        result: Tensor = product(a, b, c, alpha, beta, dtype, cores, 0)
        return result.view(shape)
    if out is not None:
        check_beside("out", out, dtype, "the first matrix", a)
        if in_place and out.shape != shape:
            raise BadInputError(f"the result is {list(shape)}, but self is {list(out.shape)}")
        if out is c and out.shape != shape:
            c = c.clone()
        fit_out(out, shape)
        if out is c and beta == 1 and (alpha == 0 or a.shape[-1] == 0):
            return out  # untouched as the contract says, whatever its strides
        if _can_write(out, a, b, c):
            matrix = out.view(matrix_shape)
            product_into(matrix, a, b, matrix if c is out else c, alpha, beta, cores)
            return out
    result = a.new_empty(shape, dtype=dtype)
    matrix = result.view(matrix_shape) if second.dim() == 1 else result
    product_into(matrix, a, b, c, alpha, beta, cores)
    return result if out is None else out.copy_(result)


def _mm(settings: Settings, a: Tensor, b: Tensor) -> Tensor:
    quick = None if settings.tracing else quick_product(a, b, settings.tensor_cores)
    return _multiply("mm", settings, None, a, b) if quick is None else quick


def _product_overrides(name: str) -> Iterator[Override]:
    def plain(settings: Settings, *args: Any, **kwargs: Any) -> Tensor:
        return _multiply(name, settings, None, *args, **kwargs)

    def in_place(settings: Settings, addend: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _multiply(name, settings, addend, *args, **kwargs, out=addend, in_place=True)

    run: Callable[..., Tensor] = functools.partial(_multiply, name) if "add" in name else plain
    for overload in ("", ".out", ".dtype", ".dtype_out"):
        yield Override(
            name + overload, _mm if name + overload == "mm" else run, cached=not overload
        )
    if "add" in name:
        yield Override(f"{name}_", in_place)


def _inferred(settings: Settings, x: Tensor, weight: Tensor) -> Tensor | None:
    """Where no derivative is wanted, one launch that C can repeat spares four operators."""
    if not (
        private.are_plain(x, weight)
        and is_ordinary(x, weight)
        and not (needs_gradient(x, weight) or private.is_transforming())
        and x.ndim > 1
        and weight.ndim == 2
        and x.is_contiguous()
    ):
        return None
    y = quick_product(as_matrix(x), weight.t(), settings.tensor_cores)
    return None if y is None else private.reshaped_result(y, [*x.shape[:-1], len(weight)])


def _linear(settings: Settings, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """PyTorch's own adds the bias after rounding, unless x is contiguous."""
    if bias is None and (y := _inferred(settings, x, weight)) is not None:
        return y
    if bias is None or not (
        is_ordinary(x, weight, bias)
        and x.dtype in DTYPES
        and x.dim() > 0
        and weight.dim() in (1, 2)
    ):
        raise NotCovered  # it comes back as mm, bmm, mv or dot
    fuses = _STOCK_IS_KNOWN and private.are_plain(x, weight, bias) and bias.dim() == 1
    if fuses and min(x.dim(), weight.dim()) > 1 and x.is_contiguous() and bias.is_contiguous():
        raise NotCovered  # it comes back as addmm
    if bias.dim() >= weight.dim():
        shape = (*(x.shape[:-1] or (1,)), *weight.shape[:-1])
        bias = bias.expand(shape).reshape(as_matrix(x).shape[0], *weight.shape[:-1])
    if weight.dim() == 1:
        return torch.addmv(bias, as_matrix(x), weight).view(x.shape[:-1])
    return shaped_like(torch.addmm(bias, as_matrix(x), weight.t()), x)


def _linear_out(
    settings: Settings, x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor
) -> Tensor:
    check_beside("out", out, x.dtype, "the input", x)
    with torch.autocast(x.device.type, enabled=False):
        result = functional.linear(x, weight, bias)
    fit_out(out, result.shape)
    return out.copy_(result)


def _addmm_activation(
    settings: Settings,
    *args: Tensor,
    use_gelu: bool = False,
    out: Tensor | None = None,
    beta: float = 1,
    alpha: float = 1,
) -> Tensor:
    addend, a, b = args
    result = _multiply("addmm", settings, addend, a, b, beta=beta, alpha=alpha, out=out)
    # PyTorch's fused GELU is the tanh approximation on a GPU.
    gelu = functools.partial(functional.gelu, approximate="tanh" if a.is_cuda else "none")
    activated: Tensor = gelu(result) if use_gelu else result.relu()
    return activated if out is None else out.copy_(activated)


def _grouped_mm(
    settings: Settings,
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    require_covered_type(a.dtype)
    if bias is not None:
        raise NotCovered("a bias")
    if offs is None:
        return _multiply("bmm", settings, None, a, b, out_dtype)
    run = grouped_op if settings.tracing else grouped_product
    rest = (offs, out_dtype or a.dtype, settings.tensor_cores)
    # Groups of columns are groups of the transpose's rows.
    result: Tensor = (
        run(b.mT, a.mT, *rest).mT.clone(memory_format=torch.contiguous_format)
        if (a.dim(), b.dim()) == (3, 2)
        else run(a, b, *rest)
    )
    return result


def overrides() -> Iterator[Override]:
    for name in RANKS:
        yield from _product_overrides(name)
    yield Override("linear", _linear, composite=True, cached=True)
    yield Override(private_dispatcher.GROUPED_MM, _grouped_mm, cached=True)
    yield Override("linear.out", _linear_out)
    yield Override(private_dispatcher.ADDMM_ACTIVATION, _addmm_activation)
    yield Override(f"{private_dispatcher.ADDMM_ACTIVATION}.out", _addmm_activation)
