"""Gives each model the attention and the masks of ours that its code can take."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from sgemm_bi.transformers import _private, alibi
from sgemm_bi.transformers.attention import attention
from sgemm_bi.transformers.hybrids.kinds import has_only_mixers
from sgemm_bi.transformers.limits import makes_masks
from sgemm_bi.transformers.masks import lazy_mask
from sgemm_bi.transformers.patching import code_of, globals_of

# Implementations of attention. A model that knows no boolean masks gets one of the last two.
KERNELS, ADDITIVE, BY_HAND = NAMES = "sgemm_bi", "sgemm_bi_additive", "sgemm_bi_eager"


def _constants(model: PreTrainedModel) -> Iterator[object]:
    for module in model.modules():
        if getattr(module, "config", None) is model.config:
            for each in code_of(type(module).forward).co_consts:
                yield from each if isinstance(each, tuple | frozenset) else [each]


def _implementation_for(model: PreTrainedModel) -> str | None:
    if alibi.route(model) or has_only_mixers(model):
        return KERNELS
    texts = {each for each in _constants(model) if isinstance(each, str)}
    calls_function, takes_sdpa, takes_others = _private.attention_support(model)
    if calls_function and "sdpa" in texts:  # it would drop what other functions cannot take
        return None
    if calls_function and takes_sdpa:
        return KERNELS
    if calls_function and takes_others:
        return ADDITIVE
    return BY_HAND if makes_masks(model) and "eager" not in texts else None


def route(model: PreTrainedModel) -> None:
    if name := _implementation_for(model):
        _private.set_attention(model, name)


def _models_own(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return globals_of(type(module))["eager_attention_forward"](module, *args, **kwargs)


for _name in NAMES:
    AttentionInterface.register(_name, _models_own if _name == BY_HAND else attention)
    AttentionMaskInterface.register(_name, partial(lazy_mask, _name != KERNELS, _name != BY_HAND))
