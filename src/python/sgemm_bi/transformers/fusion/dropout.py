"""Runs a linear layer together with the dropout that follows it, and the activation before it."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import nn
from torch.nn import functional

from sgemm_bi.torch._ops.dropped_layers import layer_and_dropout
from sgemm_bi.torch._ops.gated import gate_and_layer
from sgemm_bi.transformers.fusion.mlps import fused_activation_of
from sgemm_bi.transformers.linears import is_from, is_trained_eagerly, is_untouched, linear_of


class Postponed(NamedTuple):
    """Stands for `module(x)` until the dropout is called. x may be postponed too."""

    module: nn.Module
    x: Any


def _computed(x: Any) -> Any:
    return x.module(_computed(x.x)) if isinstance(x, Postponed) else x


def _fused(postponed: Postponed, p: float) -> Any:
    """The result after a dropout of p, or None if the modules must run one by one."""
    (layer, x), activation = postponed, None
    if isinstance(x, Postponed):
        activation, x = x
    elif p == 0:
        return layer(x)
    linear = is_trained_eagerly(x) and linear_of(layer, x, x.shape[-1])
    if not (linear and linear[1].requires_grad):
        return None
    kind = None
    if activation is not None and (kind := fused_activation_of(activation, x)) is None:
        return None
    if p == 0:
        return gate_and_layer(linear[0], (kind, False), x, None, *linear[1:])
    return layer_and_dropout(linear[0], kind, p, x, *linear[1:])


def after_layer(dropout: Any, postponed: Postponed) -> Any:
    if is_untouched(dropout, nn.Dropout) and is_from(functional.dropout, functional.__name__):
        p = dropout.p if dropout.training else 0
        if 0 <= dropout.p < 1 and not dropout.inplace and (y := _fused(postponed, p)) is not None:
            return y
    return dropout(_computed(postponed))
