"""A linear layer and the dropout after it, as one node of autograd, which spares the host."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.cached_calls import cached
from sgemm_bi.torch._core.custom_ops import gradients_of_many
from sgemm_bi.torch._ops.layers import Linear
from sgemm_bi.torch._ops.random import apply_mask, drop_out, dropout_scale

_masked = cached(apply_mask)


class _LayerAndDropout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layer: Linear, p: float, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        y, mask = drop_out(layer.forward(x, weight, bias), p)
        ctx.layer, ctx.p = layer, p
        ctx.save_for_backward(mask, x, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (mask, x, weight, bias), layer, needs = ctx.saved_tensors, ctx.layer, ctx.needs_input_grad
        scale = dropout_scale(ctx.p)
        if torch.is_grad_enabled():  # where PyTorch rounds the scale too
            grad = grad * (mask.type_as(grad) * scale)
            return (
                None,
                None,
                *gradients_of_many(
                    lambda *given: [layer.as_operators(*given)], (x, weight, bias), [grad]
                ),
            )
        grad = _masked(grad, mask, scale)
        return (
            None,
            None,
            layer.input_gradient(grad, weight) if needs[2] else None,
            layer.weight_gradient(grad, x),
            layer.bias_gradient(grad) if needs[4] else None,
        )


# (layer, p, x, weight, bias), for plain tensors, a trained weight and p between 0 and 1.
layer_and_dropout = private.plain_apply(_LayerAndDropout)
