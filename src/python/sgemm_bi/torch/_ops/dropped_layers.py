"""A linear layer, any activation before it and the dropout after it, as one node of autograd."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.cached_calls import cached
from sgemm_bi.torch._core.custom_ops import gradients_of_many
from sgemm_bi.torch._ops.gated import gate_and_layer_gradients, quick_gate
from sgemm_bi.torch._ops.layers import Linear
from sgemm_bi.torch._ops.random import apply_mask, drop_out, dropout_scale

_masked = cached(apply_mask)


class _LayerAndDropout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        layer: Linear,
        activation: int | None,
        p: float,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        activated = x if activation is None else quick_gate(x, None, activation, False)
        y, mask = drop_out(layer.forward(activated, weight, bias), p)
        ctx.settings = layer, activation, dropout_scale(p)
        ctx.save_for_backward(mask, x, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (mask, x, weight, bias), (layer, activation, scale) = ctx.saved_tensors, ctx.settings
        wants_dx, _, wants_dbias = ctx.needs_input_grad[3:]
        makes_graph = torch.is_grad_enabled()  # where PyTorch rounds the scale too
        grad = grad * (mask.type_as(grad) * scale) if makes_graph else _masked(grad, mask, scale)
        if activation is not None:
            dx, _, dweight, dbias = gate_and_layer_gradients(
                layer, (activation, False), wants_dbias, grad, x, None, weight, bias
            )
        elif makes_graph:
            dx, dweight, dbias = gradients_of_many(
                lambda *given: [layer.as_operators(*given)], (x, weight, bias), [grad]
            )
        else:
            dx = layer.input_gradient(grad, weight) if wants_dx else None
            dweight = layer.weight_gradient(grad, x)
            dbias = layer.bias_gradient(grad) if wants_dbias else None
        return None, None, None, dx, dweight, dbias


# (layer, activation, p, x, weight, bias), for plain tensors, a trained weight and 0 < p < 1.
layer_and_dropout = private.plain_apply(_LayerAndDropout)
