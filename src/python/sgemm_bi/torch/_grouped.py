"""The grouped product on tensors, and its custom op."""

import torch
from torch import Tensor

from sgemm_bi.torch._dense import as_rows, operand
from sgemm_bi.torch._launch import (
    DTYPES,
    BadInputError,
    Operation,
    check_beside,
    check_floating,
    check_type,
    dense,
)

_PRODUCT = Operation("grouped_product", "4Q 9q 5i 4x")
_FORWARD, _BACKWARD_DW = 0, 1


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
        operation, sizes = _FORWARD, (*a.shape, b.shape[2])
        first, lda = as_rows(a)
        second, ldb, transposed = operand(b if b.stride(0) else b.contiguous(), *b.shape[1:])
    else:
        operation, sizes, transposed = _BACKWARD_DW, (a.shape[1], a.shape[0], b.shape[1]), False
        (first, lda), (second, ldb) = as_rows(b), as_rows(a.T)
    dtype = DTYPES[a.dtype]
    # fmt: off
    _PRODUCT(
        out.device, out.data_ptr(), first.data_ptr(), second.data_ptr(), offsets.data_ptr(),
        *sizes, len(offsets), 0, lda, ldb, second.stride(0) if b.dim() == 3 else 0, 0,
        operation, dtype, DTYPES[out_dtype], bool(tensor_cores and dtype), transposed,
    )
    # fmt: on
    return out


grouped_op = torch.library.custom_op("sgemm_bi::grouped_product", grouped_product, mutates_args=())
grouped_op.register_fake(_empty_product)
