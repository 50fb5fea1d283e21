"""Spares a fused layer's `nn.Dropout` the Python that leads to the mode's operator."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sgemm_bi.torch._aten.random import takes_native_dropout
from sgemm_bi.transformers.linears import is_from, is_untouched


def call_child(child: Any, x: Any) -> Any:
    """`child(x)`, in the mode."""
    if (
        is_untouched(child, nn.Dropout)
        and is_from(functional.dropout, functional.__name__)
        and type(x) is Tensor
        and not child.inplace
        and takes_native_dropout(x, child.p, child.training)
    ):
        return torch.native_dropout(x, child.p, True)[0]
    return child(x)
