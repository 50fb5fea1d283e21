"""The mode's overrides of PyTorch's sums, means and softmaxes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._aten.overrides import Override, require_covered_type
from sgemm_bi.torch._core import private, private_dispatcher
from sgemm_bi.torch._core.checks import DTYPES, BadInputError, check_beside, fit_out
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._ops.rows import (
    quick_reduction,
    reduce_middle,
    reduce_op,
    softmax_last,
    softmax_op,
)


def reduce(
    operation: int,
    settings: Settings,
    x: Tensor,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    squared: bool = False,
) -> Tensor:
    """The reduced dimensions make one row, in row-major order. `squared` needs a `dtype`."""
    rank = x.ndim
    first = dim[0] + rank * (dim[0] < 0) if dim else 0
    adjacent = range(first, first + len(dim) if dim else rank)
    simple = not dim or len(dim) == 1 or list(dim) == list(adjacent)
    if simple and first >= 0 and adjacent.stop <= rank and not (dtype or settings.tracing):
        quick = quick_reduction(x, operation, first, adjacent.stop, keepdim)
        if quick is not None:
            return quick
    dtype = dtype or x.dtype
    require_covered_type(dtype)
    dims = sorted(private.canonicalize_dim(x.ndim, each) for each in dim or range(x.dim()))
    if len(set(dims)) != len(dims):
        raise BadInputError(f"dim is {dim}, which names a dimension twice")
    dims = dims if x.dim() else []
    kept = [each for each in range(x.dim()) if each not in dims]
    shape = [1 if i in dims else size for i, size in enumerate(x.shape) if keepdim or i in kept]
    if x.dtype != dtype and (dtype != torch.float32 or x.dtype not in DTYPES):
        x = x.to(dtype)
    before = [each for each in kept if not dims or each < dims[-1]]
    after = kept[len(before) :]
    sizes = [math.prod(x.shape[each] for each in part) for part in (before, dims, after)]
    run = reduce_op if settings.tracing else reduce_middle
    reduced = run(
        x.permute(before + dims + after).reshape(sizes),
        operation,
        dtype,
        squared,
    )
    # Autograd must not take the result for a view.
    return private.reshaped_result(reduced, shape)


def _along(
    operation: int, settings: Settings, x: Tensor, grad: Tensor | None, dim: int, dtype: torch.dtype
) -> Tensor:
    require_covered_type(x.dtype)
    run = softmax_op if settings.tracing else softmax_last
    if x.dim() and private.canonicalize_dim(x.dim(), dim) == x.dim() - 1:
        result: Tensor = run(x, grad, operation, dtype)
        return result
    rows, grads = (
        None if item is None else torch.atleast_1d(item).transpose(dim, -1) for item in (x, grad)
    )
    assert rows is not None
    result = run(rows, grads, operation, dtype)
    return result.transpose(dim, -1).reshape(x.shape).clone(memory_format=torch.contiguous_format)


def softmax(operation: int, settings: Settings, x: Tensor, dim: int, to_float: bool) -> Tensor:
    if not x.is_floating_point():
        raise NotCovered  # for PyTorch to refuse
    return _along(operation, settings, x, None, dim, torch.float32 if to_float else x.dtype)


def _softmax_backward(
    operation: int, settings: Settings, grad: Tensor, y: Tensor, dim: int, dtype: torch.dtype
) -> Tensor:
    return _along(operation, settings, y, grad, dim, dtype)


def _with_out(run: Callable[..., Tensor], name: str, takes_its_type: bool) -> Callable[..., Tensor]:
    def into(settings: Settings, first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        out: Tensor = kwargs.pop(name)
        if takes_its_type:
            kwargs["dtype"] = kwargs.get("dtype") or out.dtype
        result = run(settings, first, *args, **kwargs)
        check_beside(name, out, result.dtype, "the input", first)
        fit_out(out, result.shape)
        return out.copy_(result)

    return into


def overrides() -> Iterator[Override]:
    for name, out, operation in (
        ("sum.dim_IntList", "sum.IntList_out", _c.ROW_SUM),
        ("mean.dim", "mean.out", _c.ROW_MEAN),
    ):
        yield Override(name, partial(reduce, operation))
        yield Override(out, _with_out(partial(reduce, operation), "out", True))
    for name, out, operation in (
        (private_dispatcher.SOFTMAX, "grad_input", _c.ROW_SOFTMAX),
        (private_dispatcher.LOG_SOFTMAX, "out", _c.ROW_LOG_SOFTMAX),
    ):
        forward, backward = partial(softmax, operation), partial(_softmax_backward, operation)
        yield Override(name, forward, cached=True)
        yield Override(f"{name}.out", _with_out(forward, "out", False))
        yield Override(f"{name}_backward_data", backward, cached=True)
        yield Override(f"{name}_backward_data.out", _with_out(backward, out, False))
