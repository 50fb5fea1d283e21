"""Packs and unpacks sign bits, and multiplies matrices of them."""

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import (
    DTYPES,
    BadInputError,
    check_beside,
    check_device,
    check_floating,
    check_type,
)
from sgemm_bi.torch._core.custom_ops import quick_op
from sgemm_bi.torch._core.launch import address, dense, launch
from sgemm_bi.torch._ops.dense import as_matrix, as_rows

_MODES = {"sign": _c.BINARY_SIGN, "and": _c.BINARY_AND}

_MOST_BITS = 2**31 - 1


def check_bits(name: str, bits: Tensor, k: int) -> None:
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
    check_bits("bits", bits, k)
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
    check_bits("x_bits", x, k)
    check_bits("w_bits", w, k)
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


pack = quick_op("pack_signs", _pack, _empty_bits)
unpack = quick_op("unpack_signs", _unpack, _empty_values)
binary_product = quick_op("binary_product", _product, _empty_product)
