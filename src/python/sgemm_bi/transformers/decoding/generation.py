"""Fits `generate` and `generate_batch` to a prepared model."""

from __future__ import annotations

from typing import Any

from transformers import PreTrainedModel

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch.tokens import Sampler
from sgemm_bi.transformers import _private
from sgemm_bi.transformers.decoding import batching, loop
from sgemm_bi.transformers.hybrids.kinds import is_hybrid
from sgemm_bi.transformers.inputs import first_position
from sgemm_bi.transformers.patching import replace
from sgemm_bi.transformers.routing import ADDITIVE, KERNELS, NAMES


def _keep_attention(model: PreTrainedModel, attn_implementation: Any, *_: Any, **__: Any) -> None:
    if KERNELS not in str(attn_implementation):
        raise BadInputError(
            f"a prepared model cannot change its attention to {attn_implementation!r}"
        )


def _eager_call(model: PreTrainedModel, compile_config: Any = None) -> Any:
    """Compiling would fuse nothing in the mode, and would break its graph at each layer."""
    return model.__call__


def _refuse_batching(model: PreTrainedModel, *_: Any, **__: Any) -> None:
    raise BadInputError(
        "transformers' continuous batching keeps no recurrent states: use generate, or vLLM"
    )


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
    if is_hybrid(model):
        setattr(model, _private.IS_STATEFUL, False)  # its cache can take back a draft's tokens
        replace(model, "init_continuous_batching", _refuse_batching)
        replace(model, "generate_batch", _refuse_batching)
    elif name in (KERNELS, ADDITIVE) and hasattr(model, "init_continuous_batching"):
        replace(model, "init_continuous_batching", batching.init_continuous_batching)
        replace(model, "generate_batch", batching.generate_batch)
    if hasattr(model, _private.DRAFTER):
        replace(model, _private.DRAFTER, _drafter)
    if hasattr(model, _private.FIRST_POSITIONS) and (first := first_position(model)):
        replace(model, _private.FIRST_POSITIONS, _shifted_positions, first)


loop.take_over()
