"""Gives each row of PEFT's `adapter_names=` the bits that its adapter gives alone."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch.mode import current_settings
from sgemm_bi.transformers import _private

_BASE = "__base__"  # PEFT's name for no adapter


def _by_adapter(
    layer: Any, stock: Any, x: Tensor, *args: Any, adapter_names: list[str], **kwargs: Any
) -> Any:
    """PEFT's own rounds an adapter's term before it adds it, which its usual forward does not."""
    if current_settings() is None or not adapter_names or kwargs.get("alora_offsets") is not None:
        return stock(layer, x, *args, adapter_names=adapter_names, **kwargs)
    twin, parts, order = object.__new__(type(layer)), [], []
    for name in dict.fromkeys(adapter_names):
        rows = [row for row, each in enumerate(adapter_names) if each == name]
        vars(twin).update(vars(layer), **{_private.ACTIVE_ADAPTERS: [name] * (name != _BASE)})
        parts.append(type(layer).forward(twin, x[rows], *args, **kwargs))
        order += rows
    return torch.cat(parts)[sorted(range(len(order)), key=order.__getitem__)]


@functools.cache
def _adapt(layers: Any) -> None:
    for kind in layers.LoraLayer, layers.Embedding:
        stock = vars(kind)[_private.MIXED_FORWARD]
        setattr(kind, _private.MIXED_FORWARD, functools.partialmethod(_by_adapter, stock))


def adapt_peft() -> None:
    """Adapters may be added to a model at any time, so this changes their classes."""
    if layers := sys.modules.get("peft.tuners.lora.layer"):
        _adapt(layers)
