"""The grouped GEMM on tensors, and its custom op."""

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import (
    DTYPES,
    BadInputError,
    check_beside,
    check_floating,
    check_type,
)
from sgemm_bi.torch._core.custom_ops import quick_op
from sgemm_bi.torch._core.launch import dense, launch, tier
from sgemm_bi.torch._ops.dense import as_rows, operand


def _empty_product(
    a: Tensor, b: Tensor, offsets: Tensor, out_dtype: torch.dtype, tensor_cores: bool
) -> Tensor:
    check_floating("the first matrix", a)
    check_type("out_dtype", out_dtype)
    check_beside("the second matrix", b, a.dtype, "the first", a)
    check_beside("offs", offsets, torch.int32, "the first matrix", a)
    if (
        a.dim() != 2
        or b.dim() not in (2, 3)
        or offsets.dim() != 1
        or a.shape[1] != b.shape[-2]
        or (b.dim() == 3 and b.shape[0] != offsets.shape[0])
    ):
        raise BadInputError(
            f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied in groups "
            f"with offs of {list(offsets.shape)}"
        )
    groups = () if b.dim() == 3 else offsets.shape
    return a.new_empty((*groups, a.shape[0], b.shape[-1]), dtype=out_dtype)


def grouped_product(
    a: Tensor, b: Tensor, offsets: Tensor, out_dtype: torch.dtype, tensor_cores: bool
) -> Tensor:
    """With b[groups, K, N] the offsets share out a's rows, and with b[K, N] the terms."""
    out, offsets = _empty_product(a, b, offsets, out_dtype, tensor_cores), dense(offsets)
    if b.dim() == 3:
        operation, (m, k, n) = _c.FORWARD, (*a.shape, b.shape[2])
        first, lda = as_rows(a)
        second, ldb, transposed = operand(b if b.stride(0) else b.contiguous(), *b.shape[1:])
    else:
        operation, (k, m, n), transposed = _c.BACKWARD_DW, (*a.shape, b.shape[1]), False
        (first, lda), (second, ldb) = as_rows(b), as_rows(a.T)
    dtype = DTYPES[a.dtype]
    call = _c.grouped_product(
        out=out.data_ptr(),
        a=first.data_ptr(),
        b=second.data_ptr(),
        offsets=offsets.data_ptr(),
        m=m,
        k=k,
        n=n,
        groups=len(offsets),
        lda=lda,
        ldb=ldb,
        group_stride=second.stride(0) if b.dim() == 3 else 0,
        operation=operation,
        dtype=dtype,
        out_dtype=DTYPES[out_dtype],
        tier=tier(dtype, tensor_cores),
        transposed=transposed,
    )
    launch(out, call)
    return out


grouped_op = quick_op("grouped_product", grouped_product, _empty_product)
