"""Fits `generate` and `generate_batch` to a prepared model."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from transformers import PreTrainedModel

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch.tokens import Sampler
from sgemm_bi.transformers import _private
from sgemm_bi.transformers.decoding import loop
from sgemm_bi.transformers.inputs import first_position
from sgemm_bi.transformers.patching import replace
from sgemm_bi.transformers.routing import ADDITIVE, KERNELS, NAMES

# Continuous batching gives lengths in place of masks only to a name with "flash" in it.
_WHILE_BATCHING = f"{KERNELS}_flash"


def _keep_attention(model: PreTrainedModel, attn_implementation: Any, *_: Any, **__: Any) -> None:
    if KERNELS not in str(attn_implementation):
        raise BadInputError(
            f"a prepared model cannot change its attention to {attn_implementation!r}"
        )


def _settled_processor(manager: weakref.ref[Any], device: torch.device) -> Any:
    """transformers 5.17 clears its buffers on one stream, and uses them on others at once."""
    processor = getattr(type(manager()), _private.MAKE_PROCESSOR)(manager())
    torch.cuda.synchronize(device)
    return processor


def _init_continuous_batching(model: Any, *args: Any, **kwargs: Any) -> Any:
    name = _private.attention_of(model)
    _private.set_attention(model, _WHILE_BATCHING)
    try:
        manager = type(model).init_continuous_batching(model, *args, **kwargs)
    finally:
        _private.set_attention(model, name)
    if model.device.type == "cuda" and hasattr(manager, _private.MAKE_PROCESSOR):
        settled = functools.partial(_settled_processor, weakref.ref(manager), model.device)
        setattr(manager, _private.MAKE_PROCESSOR, settled)
    return manager


def _eager_call(model: PreTrainedModel, compile_config: Any = None) -> Any:
    """Compiling would fuse nothing in the mode, and would break its graph at each layer."""
    return model.__call__


def _shifted_positions(model: Any, first: int, *args: Any, **kwargs: Any) -> Any:
    return getattr(type(model), _private.FIRST_POSITIONS)(model, *args, **kwargs) + first


def _drafter(model: Any, *, logits_processor: Any, **given: Any) -> Any:
    """A `Sampler` would count another tokeniser's positions, and veto the tokens of a lookup."""
    same_tokens = (
        given.get("assistant_model") is not None and given.get("assistant_tokenizer") is None
    )
    kept = (each for each in logits_processor if same_tokens or not isinstance(each, Sampler))
    make = getattr(type(model), _private.DRAFTER)
    return make(model, logits_processor=type(logits_processor)(kept), **given)


def adapt(model: PreTrainedModel) -> None:
    name = _private.attention_of(model)
    if name in NAMES:
        replace(model, "get_compiled_call", _eager_call)
        replace(model, "set_attn_implementation", _keep_attention)
    if name in (KERNELS, ADDITIVE) and hasattr(model, "init_continuous_batching"):
        replace(model, "init_continuous_batching", _init_continuous_batching)
    if hasattr(model, _private.DRAFTER):
        replace(model, _private.DRAFTER, _drafter)
    if hasattr(model, _private.FIRST_POSITIONS) and (first := first_position(model)):
        replace(model, _private.FIRST_POSITIONS, _shifted_positions, first)


loop.take_over()
