"""The gated RMS norm on tensors of [batch, length, channels], whose groups have `width` channels.

Callers check devices, types and shapes. A weight of one group's width serves every group.
"""

from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.custom_ops import quick_op
from sgemm_bi.torch._core.launch import dense, launch, single
from sgemm_bi.torch._ops.rows import sum_of_rows
from sgemm_bi.torch._ops.sequences import by_token


def _launch(call: Any, arguments: tuple[Any, ...], **more: int) -> None:
    x, gate, weight, width, epsilon, gate_first = arguments
    x, (gate, pitch), weight = dense(x), by_token(gate), dense(weight)
    described = call(
        x=x.data_ptr(),
        gate=gate.data_ptr(),
        weight=weight.data_ptr(),
        rows=len(x) * x.shape[1],
        groups=x.shape[2] // width,
        width=width,
        ld_gate=pitch,
        epsilon=single(epsilon),
        gate_first=gate_first,
        shared_weight=len(weight) == width,
        dtype=DTYPES[x.dtype],
        parameter_dtype=DTYPES[weight.dtype],
        **more,
    )
    launch(x, described)


def _empty_result(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


def _gated_norm(*arguments: Any) -> Tensor:
    out = _empty_result(*arguments)
    _launch(_c.gated_norm, arguments, out=out.data_ptr())
    return out


def _empty_gradients(grad: Tensor, x: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    pieces = -(-len(x) * x.shape[1] // _c.GATED_NORM_PIECE)
    shares = x.new_empty((pieces, x.shape[2]), dtype=torch.float32)
    return x.new_empty(x.shape), x.new_empty(x.shape), shares


def _gradients(grad: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    grad, results = dense(grad), _empty_gradients(grad, *arguments)
    dx, dgate, shares = (each.data_ptr() for each in results)
    _launch(
        _c.gated_norm_backward, arguments, dout=grad.data_ptr(), dx=dx, dgate=dgate, shares=shares
    )
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = inputs[3:]
    ctx.save_for_backward(*inputs[:3])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, gate, weight = ctx.saved_tensors
    dx, dgate, shares = _gradients_op(grad, x, gate, weight, *ctx.options)
    return dx, dgate, sum_of_rows(shares, weight.shape, weight.dtype), None, None, None


_SCHEMA = "Tensor x, Tensor gate, Tensor weight, int width, float epsilon, bool gate_first"
_gradients_op = quick_op(
    "gated_norm_backward",
    _gradients,
    _empty_gradients,
    schema=f"(Tensor grad, {_SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
gated_norm = quick_op(
    "gated_norm", _gated_norm, _empty_result, _save, _backward, schema=f"({_SCHEMA}) -> Tensor"
)
