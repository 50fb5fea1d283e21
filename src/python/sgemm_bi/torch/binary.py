"""Sign bits, and the GEMM of two matrices of them."""

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.launch import (
    DTYPES,
    BadInputError,
    address,
    check_beside,
    check_device,
    check_floating,
    check_type,
    dense,
    launch,
)
from sgemm_bi.torch._ops.dense import as_rows
from sgemm_bi.torch.linear import as_matrix, shaped_like
from sgemm_bi.torch.quantized import QuantizedWeight

_MODES = {"sign": _c.BINARY_SIGN, "and": _c.BINARY_AND}
_MOST_BITS = 2**31 - 1


def _check_bits(name: str, bits: Tensor, k: int) -> None:
    check_device(name, bits)
    if bits.dtype not in (torch.int32, torch.uint32):
        raise BadInputError(f"{name} is {bits.dtype}, not int32 or uint32")
    if k < 0 or bits.dim() == 0 or bits.shape[-1] != (k + 31) // 32:
        raise BadInputError(
            f"{name} is {list(bits.shape)}, but k = {k} needs [..., {(k + 31) // 32}]"
        )


def _empty_bits(x: Tensor) -> Tensor:
    check_floating("x", x)
    if x.dim() == 0:
        raise BadInputError("x is [], not [..., K]")
    return x.new_empty((*x.shape[:-1], (x.shape[-1] + 31) // 32), dtype=torch.int32)


def _pack(x: Tensor) -> Tensor:
    bits = _empty_bits(x)
    x, pitch = as_rows(as_matrix(x))
    call = _c.pack_signs(
        bits=bits.data_ptr(),
        values=x.data_ptr(),
        rows=x.shape[0],
        columns=x.shape[1],
        ldvalues=pitch,
        dtype=DTYPES[x.dtype],
    )
    launch(x, call)
    return bits


def _empty_values(bits: Tensor, k: int, dtype: torch.dtype) -> Tensor:
    _check_bits("bits", bits, k)
    check_type("dtype", dtype)
    return bits.new_empty((*bits.shape[:-1], k), dtype=dtype)


def _unpack(bits: Tensor, k: int, dtype: torch.dtype) -> Tensor:
    values = _empty_values(bits, k, dtype)
    bits, pitch = as_rows(as_matrix(bits))
    call = _c.unpack_signs(
        bits=bits.data_ptr(),
        values=values.data_ptr(),
        rows=len(bits),
        columns=k,
        ldbits=pitch,
        dtype=DTYPES[dtype],
    )
    launch(bits, call)
    return values


def _empty_product(
    x: Tensor,
    w: Tensor,
    k: int,
    mode: str,
    row_scales: Tensor | None,
    column_scales: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    if k > _MOST_BITS:
        raise BadInputError(f"k is {k}, but an int32 sum holds at most {_MOST_BITS}")
    _check_bits("x_bits", x, k)
    _check_bits("w_bits", w, k)
    check_beside("w_bits", w, w.dtype, "x_bits", x)
    if x.dim() != 2 or w.dim() != 2:
        raise BadInputError(f"the bits are {list(x.shape)} and {list(w.shape)}, not matrices")
    if mode not in _MODES:
        raise BadInputError(f"mode is {mode!r}, not 'sign' or 'and'")
    m, n = x.shape[0], w.shape[0]
    for name, vector, size in (
        ("row_scales", row_scales, m),
        ("column_scales", column_scales, n),
        ("bias", bias, n),
    ):
        if vector is not None:
            check_type(f"with {name}, out_dtype", out_dtype)
            check_beside(name, vector, torch.float32, "x_bits", x)
            if vector.shape != (size,):
                raise BadInputError(f"{name} is {list(vector.shape)}, not [{size}]")
    if out_dtype != torch.int32:
        check_type("out_dtype", out_dtype)
    return x.new_empty((m, n), dtype=out_dtype)


def _product(
    x: Tensor,
    w: Tensor,
    k: int,
    mode: str,
    row_scales: Tensor | None,
    column_scales: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    out = _empty_product(x, w, k, mode, row_scales, column_scales, bias, out_dtype)
    (x, ldx), (w, ldw) = as_rows(x), as_rows(w)
    row_scales, column_scales, bias = (
        None if v is None else dense(v) for v in (row_scales, column_scales, bias)
    )
    call = _c.binary_product(
        out=out.data_ptr(),
        x=x.data_ptr(),
        w=w.data_ptr(),
        row_scales=address(row_scales),
        column_scales=address(column_scales),
        bias=address(bias),
        m=len(x),
        n=len(w),
        k=k,
        ldx=ldx,
        ldw=ldw,
        mode=_MODES[mode],
        out_dtype=DTYPES.get(out_dtype, _c.I32),
    )
    launch(out, call)
    return out


_pack_op = torch.library.custom_op("sgemm_bi::pack_signs", _pack, mutates_args=())
_pack_op.register_fake(_empty_bits)
_unpack_op = torch.library.custom_op("sgemm_bi::unpack_signs", _unpack, mutates_args=())
_unpack_op.register_fake(_empty_values)
_product_op = torch.library.custom_op("sgemm_bi::binary_product", _product, mutates_args=())
_product_op.register_fake(_empty_product)


def pack_signs(x: Tensor) -> Tensor:
    """The sign bits of x[..., K], as int32 [..., ceil(K / 32)] from the most significant bit on."""
    bits: Tensor = _pack_op(x.detach())
    return bits


def unpack_signs(bits: Tensor, k: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The first k bits of each row, as -1 for a set bit and +1 for a clear one."""
    values: Tensor = _unpack_op(bits, k, dtype)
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
    _check_bits("x_bits", x_bits, k)
    vectors = (row_scales, column_scales, bias)
    return shaped_like(_product_op(as_matrix(x_bits), w_bits, k, mode, *vectors, out_dtype), x_bits)


def sign_weight(weight: Tensor, scales: Tensor | None = None) -> QuantizedWeight:
    """The signs of an [out, in] matrix times float32 scales[out], for `quantized_linear`."""
    if weight.dim() != 2:
        raise BadInputError(f"weight is {list(weight.shape)}, not [out, in]")
    if scales is None:
        scales = weight.new_ones(weight.shape[0], dtype=torch.float32)
    return QuantizedWeight(pack_signs(weight), scales.detach(), "sign", weight.shape[1])
