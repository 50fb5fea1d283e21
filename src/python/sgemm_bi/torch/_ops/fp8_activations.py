"""Quantises activations for FP8 products: alone, or in the kernel of their norm or their gate.

Callers check devices, types and shapes.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.custom_ops import quick_op
from sgemm_bi.torch._core.launch import address, dense, launch
from sgemm_bi.torch._ops.decoding import Norm, describe_norm
from sgemm_bi.torch._ops.dense import as_rows
from sgemm_bi.torch._ops.gated import gate_backward, save_for_gate
from sgemm_bi.torch._ops.rows import rms_backward, save_for_rms_norm

BLOCK = 128


class Coded(NamedTuple):
    """Laid out as the C calls have them."""

    codes: Tensor
    scales: Tensor


def blocks_in(count: int) -> int:
    return (count + BLOCK - 1) // BLOCK


def _room_for(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    rows = math.prod(x.shape[:-1])
    codes = x.new_empty((rows, (k + 15) // 16 * 16), dtype=torch.uint8)
    return codes, x.new_empty((blocks_in(k), rows), dtype=torch.float32)


def _encode_into(coded: tuple[Tensor, Tensor], x: Tensor, k: int, **fields: Any) -> None:
    codes, scales = coded
    call = _c.fp8_encode(
        codes=codes.data_ptr(),
        scales=scales.data_ptr(),
        x=x.data_ptr(),
        rows=len(codes),
        k=k,
        dtype=DTYPES[x.dtype],
        **fields,
    )
    launch(codes, call)


def _empty_codes(x: Tensor) -> tuple[Tensor, Tensor]:
    return _room_for(x, x.shape[1])


def _encode(x: Tensor) -> tuple[Tensor, Tensor]:
    coded, (x, pitch) = _empty_codes(x), as_rows(x)
    _encode_into(coded, x, x.shape[1], ldx=pitch)
    return coded


def norm_can_encode(x: Tensor, weight: Tensor) -> bool:
    return (
        x.itemsize == 2
        and x.shape[-1] % 8 == 0
        and x.shape[-1] <= _c.MAX_NORMALIZED
        and x.is_contiguous()
        and weight.is_contiguous()
        and (x.data_ptr() | weight.data_ptr()) % 16 == 0
    )


def codes_of_norm(x: Tensor, norm: Norm, **kept: int) -> tuple[Tensor, Tensor]:
    coded = _room_for(x, x.shape[-1])
    _encode_into(coded, x, x.shape[-1], norm=describe_norm(norm), **kept)
    return coded


def _empty_normalised(
    x: Tensor, weight: Tensor, epsilon: float, rounding: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    rstd = x.new_empty(x.shape[:-1], dtype=torch.float32)
    return x.new_empty(x.shape), rstd, *_room_for(x, x.shape[-1])


def _normalised(
    x: Tensor, weight: Tensor, epsilon: float, rounding: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The results of `rms_norm_op`, and then the codes."""
    out, rstd = x.new_empty(x.shape), x.new_empty(x.shape[:-1], dtype=torch.float32)
    norm = Norm(weight, epsilon, rounding)
    return out, rstd, *codes_of_norm(x, norm, values=out.data_ptr(), rstd=rstd.data_ptr())


def codes_of_gate(
    x: Tensor, up: Tensor | None, activation: int, halves: bool, values: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """It takes the arguments of `gated`."""
    x, up, k = dense(x), None if up is None else dense(up), x.shape[-1] // (1 + halves)
    coded = _room_for(x, k)
    _encode_into(
        coded,
        x,
        k,
        up=x.data_ptr() + k * x.itemsize if halves else address(up),
        values=address(values),
        ldx=x.shape[-1],
        gated=1,
        activation=activation,
    )
    return coded


def _empty_gated(
    x: Tensor, up: Tensor | None, activation: int, halves: bool
) -> tuple[Tensor, Tensor, Tensor]:
    k = x.shape[-1] // (1 + halves)
    return x.new_empty((*x.shape[:-1], k)), *_room_for(x, k)


def _gated(
    x: Tensor, up: Tensor | None, activation: int, halves: bool
) -> tuple[Tensor, Tensor, Tensor]:
    out = x.new_empty((*x.shape[:-1], x.shape[-1] // (1 + halves)))
    return out, *codes_of_gate(x, up, activation, halves, out)


def _save_for_gate(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    save_for_gate(ctx, inputs, output)


def _gate_backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    return (None,) * 4 if grad is None else gate_backward(ctx, grad)


encode = quick_op("fp8_encode", _encode, _empty_codes)  # of a matrix that needs no gradient
normalised_with_codes = quick_op(
    "fp8_rms_norm", _normalised, _empty_normalised, save_for_rms_norm, rms_backward
)
gated_with_codes = quick_op("fp8_gated", _gated, _empty_gated, _save_for_gate, _gate_backward)
