"""The mode's overrides of products, and the sums that float64 needs."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from sgemm_bi.torch._aten.forms import every_form
from sgemm_bi.torch._aten.overrides import Override, require_real_type
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.cached_calls import cached
from sgemm_bi.torch._core.checks import BadInputError, needs_gradient
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._ops.wide import wide_fold


def fold(
    multiplies: bool,
    x: Tensor,
    dim: Sequence[int] | int | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """The reduced dimensions make one row, in row-major order."""
    require_real_type(dtype or x.dtype)
    return _fold(multiplies, x, dim, keepdim, dtype or x.dtype)


@cached
def _fold(
    multiplies: bool, x: Tensor, dim: Sequence[int] | int | None, keepdim: bool, dtype: torch.dtype
) -> Tensor:
    given = [dim] if isinstance(dim, int) else dim or range(x.ndim)
    dims = sorted(private.canonicalize_dim(x.ndim, each) for each in given)
    if len(set(dims)) != len(dims):
        raise BadInputError(f"dim is {dim}, which names a dimension twice")
    dims = dims if x.ndim else []
    kept = [each for each in range(x.ndim) if each not in dims]
    before = [each for each in kept if not dims or each < dims[-1]]
    parts = before, dims, kept[len(before) :]
    sizes = [math.prod(x.shape[each] for each in part) for part in parts]
    rows = x.to(dtype).permute([each for part in parts for each in part]).reshape(sizes)
    shape = [1 if i in dims else size for i, size in enumerate(x.shape) if keepdim or i in kept]
    return private.reshaped_result(wide_fold(rows, 1, dtype, multiplies, False), shape)


def running(multiplies: bool, x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or x.dtype
    require_real_type(dtype)
    return wide_fold(x.to(dtype), private.canonicalize_dim(x.ndim, dim), dtype, multiplies, True)


def _report_tracing(settings: Settings, x: Tensor, *args: object, **kwargs: object) -> None:
    """While it traces, PyTorch differentiates a product by another formula."""
    if needs_gradient(x) and private.is_being_traced(x):
        raise NotCovered("a gradient in compiled code")
    raise NotCovered


def overrides() -> Iterator[Override]:
    for name in "prod", "prod.dim_int", "cumprod":
        yield Override(name, _report_tracing, keys=("AutogradCPU", "AutogradCUDA"), traced=False)
    yield from every_form("prod", partial(fold, True), takes_out_type=True)
    yield from every_form("cumprod", partial(running, True), takes_out_type=True)
