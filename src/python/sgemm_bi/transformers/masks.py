"""The mask that a prepared model passes to its layers, and attention that they compute by hand."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.reports import LENGTH, PADDING
from sgemm_bi.transformers import packing
from sgemm_bi.transformers.limits import report_limit
from sgemm_bi.transformers.patching import uncompiled
from sgemm_bi.transformers.patterns import Pattern

DESCRIBING = {
    *("shape", "size", "dim", "ndim", "numel", "len", "dtype", "device", "layout", "is_cuda"),
    *("is_cpu", "is_meta", "is_floating_point", "is_complex", "is_nested", "is_sparse"),
    *("requires_grad", "grad_fn", "is_leaf"),
}
_ELEMENTWISE = {
    *("add", "add_", "mul", "mul_", "div", "div_", "max", "maximum", "clamp", "dropout"),
    *("to", "float", "type", "type_as", "view", "reshape", "contiguous"),
}
_DEFAULTS = {
    "q_offset": 0,
    "kv_offset": 0,
    "mask_function": masking_utils.causal_mask_function,
    "attention_mask": None,
    "device": "cpu",
}


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", "")
    return (
        function.__self__.__name__
        if name == "__get__"
        else name.removeprefix("__").removesuffix("__")
    )


@dataclass
class _Keys:
    order: Tensor  # [batch, keys], with the real ones first
    weighed: bool = False  # the values have been, after which nothing matters

    def gather(self, x: Tensor, order: Tensor, width: int) -> Tensor:
        """Of [batch, ..., keys] with a width of 1, or else of [batch, ..., keys, width]."""
        rows = x.reshape(len(order), -1, order.shape[1], width)
        return rows.gather(2, order[:, None, :, None].expand(rows.shape)).view(x.shape)


class _Scores(Tensor):
    """Masked scores, whose softmax and product with the values take the real keys first.

    Padding then adds only zeros at the end of each sum, which change no bit.
    """

    keys: _Keys

    @classmethod
    def of(cls, tensor: Tensor, keys: _Keys) -> _Scores:
        scores = tensor.as_subclass(cls)
        scores.keys = keys
        return scores

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        own = next(each for each in private.tree_leaves((args, kwargs)) if isinstance(each, cls))
        keys, first = own.keys, bool(args) and args[0] is own
        with private.no_subclass_functions():
            if keys.weighed or name in DESCRIBING:
                return function(*args, **kwargs)
            if first and name in ("matmul", "bmm") and args[1].shape[0] == own.shape[0]:
                keys.weighed = True
                return function(
                    keys.gather(own, keys.order, 1),
                    keys.gather(args[1], keys.order, args[1].shape[-1]),
                )
            if first and name == "softmax" and (*args, kwargs.get("dim"))[1] in (-1, own.dim() - 1):
                weights = function(keys.gather(own, keys.order, 1), *args[1:], **kwargs)
                return cls.of(keys.gather(weights, keys.order.argsort(), 1), keys)
            result = function(*args, **kwargs)
            alike = isinstance(result, Tensor) and (result.numel(), result.shape[-1:]) == (
                own.numel(),
                own.shape[-1:],
            )
            if alike and name in _ELEMENTWISE:
                return cls.of(result, keys)
        report_limit(PADDING, f"padding before a token, where attention is made with {name}")
        return result


def made_dense(pattern: Pattern, for_kernels: bool) -> Tensor:
    """The kernels skip padding before a sequence even then."""
    if for_kernels and pattern.has_gaps:
        report_limit(PADDING, "padding inside a sequence, where attention needs a dense mask")
    if for_kernels and pattern.altered_window:
        report_limit(LENGTH, "a sequence beyond its window, to which the model adds a mask")
    if not for_kernels and pattern.real_first is not None:
        report_limit(PADDING, "padding before a token, where the model changes its mask")
    return pattern.dense


class LazyMask(Tensor):
    """Stands for [batch, 1, queries, keys], and is filled in if a model computes with it."""

    pattern: Pattern
    for_kernels: bool

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        with private.no_subclass_functions():
            if name in ("contiguous", "detach"):
                return args[0]
            moves = name == "to" and isinstance(args[0], cls)
            if name in DESCRIBING or (moves and function(*args, **kwargs) is args[0]):
                return function(*args, **kwargs)
            if (
                name in ("add", "add_")
                and isinstance(mask := args[-1], cls)
                and not mask.for_kernels
            ):
                scores, order = (
                    function(args[0], mask.pattern.dense, **kwargs),
                    mask.pattern.real_first,
                )
                return scores if order is None else _Scores.of(scores, _Keys(order))
            args, kwargs = private.tree_map_only(
                cls, lambda each: made_dense(each.pattern, each.for_kernels), (args, kwargs)
            )
            return function(*args, **kwargs)


@uncompiled
def lazy_mask(additive: bool, for_kernels: bool, **given: Any) -> Tensor:
    dtype = given.get("dtype", torch.float32) if additive else torch.bool
    pattern = Pattern(_DEFAULTS | given, dtype, packing.current.get())
    hollow = torch.empty((), dtype=pattern.dtype, device=pattern.device)
    mask = hollow.expand(pattern.batch, 1, pattern.queries, pattern.keys).as_subclass(LazyMask)
    mask.pattern, mask.for_kernels = pattern, for_kernels
    return mask


private.hide_subclass_from_dynamo(LazyMask)
private.hide_subclass_from_dynamo(_Scores)
