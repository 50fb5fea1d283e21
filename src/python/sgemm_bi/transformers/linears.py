"""Tells which linear layers a fused function may run in their place."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from sgemm_bi.torch._core import private
from sgemm_bi.torch._ops.layers import Linear
from sgemm_bi.torch.mode import current_settings
from sgemm_bi.transformers.recomputation import are_plain, has_hooks

_HALVES = torch.bfloat16, torch.float16
_LAYERS = [[Linear(cores, by_outputs) for by_outputs in (False, True)] for cores in (False, True)]


@functools.cache
def is_from(function: Callable[..., Any], module: str) -> bool:
    return (
        getattr(getattr(function, "__code__", None), "co_filename", "")
        == sys.modules[module].__file__
    )


def is_untouched(module: Any, *kinds: type[nn.Module]) -> bool:
    """Whether it is of one of those classes, and calling it runs just what their library wrote."""
    kind = type(module)
    return (
        kind in kinds
        and "forward" not in module.__dict__
        and not has_hooks(module)
        and is_from(kind.forward, kind.__module__)
        and not hasattr(functional.linear, "__code__")
    )


def is_trained_eagerly(x: Any) -> bool:
    """Whether x is a plain 16-bit tensor in the mode, whose type autocast would leave alone."""
    if not (torch.is_grad_enabled() and isinstance(x, Tensor) and are_plain(x)):
        return False
    device = "cuda" if x.is_cuda else "cpu"
    return (
        x.dtype in _HALVES
        and (x.is_cuda or x.is_cpu)
        and x.ndim > 1
        and x.numel() > 0
        and not private.is_transforming()
        and (not torch.is_autocast_enabled(device) or torch.get_autocast_dtype(device) == x.dtype)
        and current_settings() is not None
    )


def are_like(x: Tensor, *others: Tensor | None) -> bool:
    """Of its type and device, and as plain as it is."""
    dtype, gpu = x.dtype, x.get_device()
    for each in others:  # a generator would take twice as long
        if each is not None and (
            each.dtype is not dtype
            or each.get_device() != gpu
            or each.is_meta
            or not (type(each) is nn.Parameter or are_plain(each))
        ):
            return False
    return True


def linear_of(module: Any, x: Tensor, width: int) -> tuple[Linear, Tensor, Tensor | None] | None:
    """The layer, its weight and its bias, if it can be fused for an input like x of that width."""
    if not (is_untouched(module, nn.Linear, Conv1D) and (settings := current_settings())):
        return None
    weight, bias = private.parameter_of(module, "weight"), private.parameter_of(module, "bias")
    by_outputs, shape = type(module) is nn.Linear, weight.shape
    fits = len(shape) == 2 and shape[by_outputs] == width and (outputs := shape[not by_outputs])
    if not (fits and are_like(x, weight, bias) and (bias is None or bias.shape == (outputs,))):
        return None
    return _LAYERS[settings.tensor_cores][by_outputs], weight, bias
