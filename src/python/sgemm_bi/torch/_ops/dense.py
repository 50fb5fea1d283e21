"""The dense GEMM and the bias gradient on tensors of any strides, and their custom ops."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.cached_calls import do_not_cache
from sgemm_bi.torch._core.checks import (
    DTYPES,
    BadInputError,
    check_beside,
    check_floating,
    check_type,
)
from sgemm_bi.torch._core.compiling_ahead import UNALLOCATED, Later, likely_calls
from sgemm_bi.torch._core.custom_ops import quick_op
from sgemm_bi.torch._core.launch import address, aligned, launch, tier


def row_pitch(rows: int, columns: int, down: int, across: int) -> int | None:
    """The leading dimension of a matrix with these strides, if it is row-major."""
    if rows == 0 or columns == 0:
        return 0
    if columns > 1 and across != 1:
        return None
    return columns if rows == 1 else down if down >= columns else None


def as_rows(matrix: Tensor) -> tuple[Tensor, int]:
    """The matrix, or a copy if it is not row-major, and its leading dimension."""
    matrix = aligned(matrix)
    pitch = row_pitch(*matrix.shape, *matrix.stride())
    return (matrix.contiguous(), 0) if pitch is None else (matrix, pitch)


def as_matrix(x: Tensor) -> Tensor:
    """x[..., K] as [M, K]."""
    return x.unsqueeze(0) if x.dim() == 1 else x.flatten(0, -2)


def shaped_like(y: Tensor, x: Tensor) -> Tensor:
    """Gives y[M, N] the leading dimensions of x."""
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])


def operand(tensor: Tensor, rows: int, columns: int) -> tuple[Tensor, int, bool]:
    """The tensor or a copy, its leading dimension, and whether it is stored transposed."""
    tensor = aligned(tensor)
    down, across = tensor.stride()[-2:]
    if (pitch := row_pitch(rows, columns, down, across)) is not None:
        return tensor, pitch, False
    if (pitch := row_pitch(columns, rows, across, down)) is not None:
        return tensor, pitch, True
    return tensor.contiguous(), 0, False


def _addend(tensor: Tensor, out: Tensor) -> tuple[Tensor, int, int]:
    """The tensor or a copy, its SGB_ADDEND_ shape and its leading dimension."""
    tensor, (m, n) = aligned(tensor), out.shape[-2:]
    if tensor.shape == (n,) and tensor.is_contiguous():
        return tensor, _c.ADDEND_ROW, 0
    tensor = tensor.expand(out.shape)
    down, across = tensor.stride()[-2:]
    if (pitch := row_pitch(m, n, down, across)) is not None:
        return tensor, _c.ADDEND_MATRIX, pitch
    if down == 0 or m == 1:
        return tensor[..., :1, :].contiguous(), _c.ADDEND_ROW, 0
    if across == 0:
        return tensor[..., :1].contiguous(), _c.ADDEND_COLUMN, 0
    return tensor.contiguous(), _c.ADDEND_MATRIX, 0


def _batch_stride(tensor: Tensor | None) -> int:
    return tensor.stride(0) if tensor is not None and tensor.dim() == 3 else 0


def _later_calls(a: Tensor, b: Tensor, tensor_cores: bool) -> list[_c.Call]:
    if not torch.is_grad_enabled() or a.dim() != 2:
        return []
    return training_calls(a, b, tensor_cores, (a.requires_grad, b.requires_grad))


def training_calls(
    a: Tensor, b: Tensor, tensor_cores: bool, wanted: tuple[bool, bool]
) -> list[_c.Call]:
    """Those of a b's wanted gradients, and what a model with that layer will probably run.

    Autograd gives each gradient its operand's layout.
    """
    (m, k), n, dtype, (out, first, second) = a.shape, b.shape[1], DTYPES[a.dtype], UNALLOCATED[:3]
    gemm = partial(
        _c.product,
        out=out,
        a=first,
        b=second,
        dtype=dtype,
        out_dtype=dtype,
        tier=tier(dtype, tensor_cores),
    )
    if b.is_contiguous():
        calls = gemm(m=m, n=k, k=n, flags=_c.TRANSPOSE_B), gemm(m=k, n=n, k=m, flags=_c.TRANSPOSE_A)
    else:
        calls = gemm(m=m, n=k, k=n), gemm(m=n, n=k, k=m, flags=_c.TRANSPOSE_A)
    certain = [call for call, each in zip(calls, wanted, strict=True) if each]
    return [*likely_calls(m, k, dtype, tier(dtype, tensor_cores)), *certain] if certain else []


def product_into(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    addend: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    tensor_cores: bool = False,
    segment: int = 0,
    later: Later | None = None,
) -> Tensor:
    """out = beta addend + alpha a b, for checked matrices or batches and a contiguous `out`."""
    if out.numel() == 0:
        return out
    (m, n), k = out.shape[-2:], a.shape[-1]
    if 0 < segment < k and out.dtype != torch.float32:
        total = torch.empty_like(out, dtype=torch.float32)
        return round_into(
            out, product_into(total, a, b, addend, alpha, beta, tensor_cores, segment)
        )
    later = later or partial(_later_calls, a, b, tensor_cores)  # before any copy is made
    a, lda, transposes_a = operand(a, m, k)
    b, ldb, transposes_b = operand(b, k, n)
    if transposes_a and transposes_b:
        # The library would write this GEMM by columns, which is slower than copying an operand.
        if m < n:
            a, lda, transposes_a = a.contiguous(), 0, False
        else:
            b, ldb, transposes_b = b.contiguous(), 0, False
    c, c_shape, ldc = (
        (None, _c.ADDEND_MATRIX, 0) if addend is None or beta == 0 else _addend(addend, out)
    )
    dtype = DTYPES[a.dtype]
    call = _c.product(
        out=out.data_ptr(),
        a=a.data_ptr(),
        b=b.data_ptr(),
        c=address(c),
        m=m,
        n=n,
        k=k,
        lda=lda,
        ldb=ldb,
        ldc=ldc,
        batch=out.shape[0] if out.dim() == 3 else 1,
        out_stride=m * n,
        a_stride=_batch_stride(a),
        b_stride=_batch_stride(b),
        c_stride=_batch_stride(c),
        segment=segment,
        dtype=dtype,
        out_dtype=DTYPES[out.dtype],
        c_dtype=_c.F32 if c is None else DTYPES[c.dtype],
        c_shape=c_shape,
        tier=tier(dtype, tensor_cores),
        flags=transposes_a * _c.TRANSPOSE_A | transposes_b * _c.TRANSPOSE_B | _c.SCALED,
        alpha=alpha,
        beta=beta,
    )
    launch(out, call, later)
    return out


def quick_product(a: Tensor, b: Tensor, tensor_cores: bool) -> Tensor | None:
    """a b in the fewest steps, for the matrices that models mostly have. None for any others."""
    dtype, gpu = DTYPES.get(a.dtype), a.get_device()
    if dtype is None or a.dtype != b.dtype or gpu != b.get_device() or not a.ndim == b.ndim == 2:
        return None
    (m, k), (terms, n), first, second = a.shape, b.shape, a.data_ptr(), b.data_ptr()
    a_strides, b_strides = a.stride(), b.stride()
    transposes_a, transposes_b = a_strides != (k, 1), b_strides != (n, 1)
    if (
        k != terms
        or (first | second) % 4
        or (transposes_a and (transposes_b or a_strides != (1, m)))
        or (transposes_b and b_strides != (1, k))
    ):
        return None
    out = a.new_empty(m, n)
    call = _c.product(
        out=out.data_ptr(),
        a=first,
        b=second,
        m=m,
        n=n,
        k=k,
        dtype=dtype,
        out_dtype=dtype,
        tier=tier(dtype, tensor_cores),
        flags=transposes_a * _c.TRANSPOSE_A | transposes_b * _c.TRANSPOSE_B,
    )
    launch(out, call, partial(_later_calls, a, b, tensor_cores))
    return out


def continue_into(out: Tensor, grad: Tensor, x: Tensor, chains: Tensor, tensor_cores: bool) -> None:
    """Takes the f32 chains of grad^T x on through more rows. Those and x are contiguous."""
    dtype, (grad, pitch) = DTYPES[x.dtype], as_rows(grad)
    call = _c.product(
        out=out.data_ptr(),
        a=grad.data_ptr(),
        b=x.data_ptr(),
        c=chains.data_ptr(),
        m=grad.shape[1],
        n=x.shape[1],
        k=len(x),
        lda=pitch,
        dtype=dtype,
        out_dtype=DTYPES[out.dtype],
        tier=tier(dtype, tensor_cores),
        flags=_c.TRANSPOSE_A | _c.CONTINUED,
    )
    launch(out, call)


def round_into(out: Tensor, total: Tensor) -> Tensor:
    """Rounds f32 totals as a GEMM with no terms. PyTorch's cast writes another NaN on a CPU."""
    return product_into(out, out[..., :0], out[..., :0, :], total)


def check_product(a: Tensor, b: Tensor, addend: Tensor | None) -> tuple[int, ...]:
    """Checks all but the addend's type, and gives the result's shape."""
    check_floating("the first matrix", a)
    check_beside("the second matrix", b, a.dtype, "the first", a)
    if not (
        a.dim() == b.dim()
        and a.dim() in (2, 3)
        and a.shape[-1] == b.shape[-2]
        and a.shape[:-2] == b.shape[:-2]
    ):
        raise BadInputError(f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    shape = (*a.shape[:-1], b.shape[-1])
    if addend is not None:
        check_beside("the addend", addend, addend.dtype, "the first matrix", a)
        sizes = zip(reversed(addend.shape), reversed(shape), strict=False)
        if addend.dim() > len(shape) or any(mine != full and mine != 1 for mine, full in sizes):
            raise BadInputError(
                f"the addend is {list(addend.shape)}, which does not broadcast to {list(shape)}"
            )
    return shape


def _empty_product(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None,
    alpha: float,
    beta: float,
    out_dtype: torch.dtype,
    tensor_cores: bool,
    segment: int,
) -> Tensor:
    shape = check_product(a, b, addend)
    check_type("out_dtype", out_dtype)
    if addend is not None and addend.dtype != torch.float32:
        check_beside("the addend", addend, a.dtype, "the first matrix", a)
    return a.new_empty(shape, dtype=out_dtype)


def _product(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None,
    alpha: float,
    beta: float,
    out_dtype: torch.dtype,
    tensor_cores: bool,
    segment: int,
) -> Tensor:
    out = _empty_product(a, b, addend, alpha, beta, out_dtype, tensor_cores, segment)
    return product_into(out, a, b, addend, alpha, beta, tensor_cores, segment)


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, addend, ctx.alpha, ctx.beta, _, ctx.tensor_cores, _ = inputs
    ctx.dtype = a.dtype
    ctx.addend_shape = None if addend is None else addend.shape
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)


def _product_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    narrow, rest = grad.to(ctx.dtype), (None, ctx.alpha, 1.0, ctx.dtype, ctx.tensor_cores)
    grad_a = product(narrow, b.mT, *rest, 0) if ctx.needs_input_grad[0] else None
    grad_b = product(a.mT, narrow, *rest, _c.GRADIENT_SEGMENT) if ctx.needs_input_grad[1] else None
    grad_addend = None
    if ctx.needs_input_grad[2]:
        if ctx.addend_shape == grad.shape[-1:]:
            grad_addend = bias_gradient(grad.flatten(0, -2))
        else:
            grad_addend = grad.sum_to_size(ctx.addend_shape)
        grad_addend = grad_addend if ctx.beta == 1 else grad_addend * ctx.beta
    return grad_a, grad_b, grad_addend, None, None, None, None, None


def _empty_bias_gradient(grad: Tensor) -> Tensor:
    check_floating("the gradient", grad)
    if grad.dim() != 2:
        raise BadInputError(f"the gradient is {list(grad.shape)}, but must have 2 dimensions")
    return grad.new_empty(grad.shape[1], dtype=torch.float32)


def _bias_gradient(grad: Tensor) -> Tensor:
    out = _empty_bias_gradient(grad).zero_()
    do_not_cache()
    grad, pitch = as_rows(grad)
    (m, n), dtype = grad.shape, DTYPES[grad.dtype]
    launch(
        out,
        _c.bias_gradient(db=out.data_ptr(), dy=grad.data_ptr(), m=m, n=n, lddy=pitch, dtype=dtype),
    )
    return out


def _save_shape(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
    ctx.shape = inputs[0].shape


product = quick_op("product", _product, _empty_product, _save_operands, _product_backward)
bias_gradient = quick_op(
    "bias_gradient",
    _bias_gradient,
    _empty_bias_gradient,
    _save_shape,
    lambda ctx, grad: grad.expand(ctx.shape),
)
