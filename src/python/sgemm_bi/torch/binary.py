"""Sign bits, and the GEMM of two matrices of them."""

import torch
from torch import Tensor

from sgemm_bi.torch._core.checks import (
    BadInputError,
)
from sgemm_bi.torch._ops.binary import binary_product, check_bits, pack, unpack
from sgemm_bi.torch._ops.dense import as_matrix, shaped_like
from sgemm_bi.torch.quantized import QuantizedWeight


def pack_signs(x: Tensor) -> Tensor:
    """The sign bits of x[..., K], as int32 [..., ceil(K / 32)] from the most significant bit on."""
    bits: Tensor = pack(x.detach())
    return bits


def unpack_signs(bits: Tensor, k: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The first k bits of each row, as -1 for a set bit and +1 for a clear one."""
    values: Tensor = unpack(bits, k, dtype)
    return values


def binary_matmul(
    x_bits: Tensor,
    w_bits: Tensor,
    k: int,
    mode: str = "sign",
    *,
    row_scales: Tensor | None = None,
    column_scales: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.int32,
) -> Tensor:
    """[M, N] from packed [M, k] and [N, k]: the product of their signs, or their shared bits.

    An int32 result is exact. Any other is (sum * row scale) * column scale + bias in float32,
    rounded once.
    """
    check_bits("x_bits", x_bits, k)
    vectors = (row_scales, column_scales, bias)
    return shaped_like(
        binary_product(as_matrix(x_bits), w_bits, k, mode, *vectors, out_dtype), x_bits
    )


def sign_weight(weight: Tensor, scales: Tensor | None = None) -> QuantizedWeight:
    """The signs of an [out, in] matrix times float32 scales[out], for `quantized_linear`."""
    if weight.dim() != 2:
        raise BadInputError(f"weight is {list(weight.shape)}, not [out, in]")
    if scales is None:
        scales = weight.new_ones(weight.shape[0], dtype=torch.float32)
    return QuantizedWeight(pack_signs(weight), scales.detach(), "sign", weight.shape[1])
