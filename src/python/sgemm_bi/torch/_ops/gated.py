"""Gated activations on tensors, such as SwiGLU. Callers check devices, types and shapes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sgemm_bi import _c
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.cached_calls import cached
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.custom_ops import gradients_by, gradients_of_many, quick_op
from sgemm_bi.torch._core.launch import address, dense, launch
from sgemm_bi.torch._ops.layers import Linear


def _empty_gated(x: Tensor, up: Tensor | None, activation: int, halves: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // (1 + halves)))


def _gate_fields(x: Tensor, up: Tensor | None, activation: int, halves: bool) -> dict[str, Any]:
    width = x.shape[-1]
    length = width // (1 + halves)
    return {
        "gate": x.data_ptr(),
        "up": x.data_ptr() + length * x.itemsize if halves else address(up),
        "rows": x.numel() // width,
        "length": length,
        "ld": width,
        "activation": activation,
        "dtype": DTYPES[x.dtype],
    }


def _gated(x: Tensor, up: Tensor | None, activation: int, halves: bool) -> Tensor:
    """With `halves`, each row of x has the gate and then `up`."""
    x, up = dense(x), None if up is None else dense(up)
    out = _empty_gated(x, up, activation, halves)
    launch(out, _c.gated(out=out.data_ptr(), **_gate_fields(x, up, activation, halves)))
    return out


def _empty_gate_gradients(
    grad: Tensor, x: Tensor, up: Tensor | None, activation: int, halves: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(0 if up is None else x.shape)


def _gradients_beside(
    activated: Tensor | None,
    grad: Tensor,
    x: Tensor,
    up: Tensor | None,
    activation: int,
    halves: bool,
) -> tuple[Tensor, Tensor]:
    grad, x, up = dense(grad), dense(x), None if up is None else dense(up)
    dx, dup = _empty_gate_gradients(grad, x, up, activation, halves)
    fields = _gate_fields(x, up, activation, halves)
    second = dx.data_ptr() + fields["length"] * x.itemsize if halves else dup.data_ptr()
    fields |= {"grad": grad.data_ptr(), "dgate": dx.data_ptr(), "dup": second}
    launch(dx, _c.gated_backward(activated=address(activated), **fields))
    return dx, dup


def _gate_gradients(
    grad: Tensor, x: Tensor, up: Tensor | None, activation: int, halves: bool
) -> tuple[Tensor, Tensor]:
    return _gradients_beside(None, grad, x, up, activation, halves)


@cached
def _result_and_gradients(
    grad: Tensor, x: Tensor, up: Tensor | None, activation: int, halves: bool
) -> tuple[Tensor, Tensor, Tensor]:
    activated = _empty_gated(x, up, activation, halves)
    return activated, *_gradients_beside(activated, grad, x, up, activation, halves)


def save_for_gate(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.options = inputs[2:]
    ctx.save_for_backward(*inputs[:2])


def _as_operators(activation: int, halves: bool, *inputs: Tensor) -> Tensor:
    gate, *up = inputs[0].chunk(2, -1) if halves else inputs
    formula = "none" if activation == _c.ACTIVATION_GELU else "tanh"
    is_silu = activation == _c.ACTIVATION_SILU
    y = functional.silu(gate) if is_silu else functional.gelu(gate, approximate=formula)
    return y * up[0] if up else y


def gate_backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    x, up = ctx.saved_tensors
    if torch.is_grad_enabled():
        given = (x,) if up is None else (x, up)
        return (*gradients_by(partial(_as_operators, *ctx.options), given, grad), None, None, None)[
            :4
        ]
    dx, dup = _gate_gradients_op(grad, x, up, *ctx.options)
    return dx, None if up is None else dup, None, None


gated = quick_op("gated", _gated, _empty_gated, save_for_gate, gate_backward)

_gate_gradients_op = quick_op("gated_backward", _gate_gradients, _empty_gate_gradients)


quick_gate = cached(_gated)  # for plain tensors, without autograd


def gate_and_layer_gradients(
    layer: Linear, options: tuple[int, bool], wants_dbias: bool, grad: Tensor, *inputs: Any
) -> Sequence[Tensor | None]:
    """Of the inputs, which are x, up, the weight and the bias.

    The gate's result is not needed: its backward kernel writes that again, for the layer's dW.
    """
    x, up, weight, _ = inputs
    if torch.is_grad_enabled():

        def formula(x: Tensor, up: Tensor | None, *parameters: Any) -> list[Tensor]:
            return [layer.as_operators(gated(x, up, *options), *parameters)]

        return gradients_of_many(formula, inputs, [grad])
    y, dx, dup = _result_and_gradients(layer.input_gradient(grad, weight), x, up, *options)
    dbias = layer.bias_gradient(grad) if wants_dbias else None
    return dx, None if up is None else dup, layer.weight_gradient(grad, y), dbias


class _GateAndLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        layer: Linear,
        options: tuple[int, bool],
        x: Tensor,
        up: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        ctx.layer, ctx.options = layer, options
        ctx.save_for_backward(x, up, weight, bias)
        return layer.forward(quick_gate(x, up, *options), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        settings = ctx.layer, ctx.options, ctx.needs_input_grad[5]
        return None, None, *gate_and_layer_gradients(*settings, grad, *ctx.saved_tensors)


# (layer, (activation, halves), x, up, weight, bias), for plain tensors and a trained weight.
gate_and_layer = private.plain_apply(_GateAndLayer)
