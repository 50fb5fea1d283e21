"""Runs a linear layer together with the dropout that follows it."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn
from torch.nn import functional

from sgemm_bi.torch._ops.dropped_layers import layer_and_dropout
from sgemm_bi.transformers.linears import is_from, is_trained_eagerly, is_untouched, linear_of


class Postponed(NamedTuple):
    """Stands for `layer(x)` until its dropout is called."""

    layer: nn.Module
    x: Any


def after_layer(dropout: Any, postponed: Postponed) -> Any:
    layer, x = postponed.layer, postponed.x
    if not (is_untouched(dropout, nn.Dropout) and is_from(functional.dropout, functional.__name__)):
        return dropout(layer(x))
    if dropout.p == 0:
        return layer(x)
    if dropout.training and 0 < dropout.p < 1 and not dropout.inplace and is_trained_eagerly(x):
        linear = linear_of(layer, x, x.shape[-1])
        if linear and linear[1].requires_grad:
            return layer_and_dropout(linear[0], dropout.p, x, *linear[1:])
    return dropout(layer(x))
