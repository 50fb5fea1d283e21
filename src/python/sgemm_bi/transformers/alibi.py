"""The attention layers that add ALiBi by themselves, and so never call an attention function."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.transformers.attention import attention
from sgemm_bi.transformers.masks import LazyMask
from sgemm_bi.transformers.patching import globals_of, is_replaced, replace


def _attend(module: Any, heads: Any, cache: Any, mask: Tensor | None, **options: Any) -> Tensor:
    q, k, v = (each.transpose(1, 2) for each in heads)
    if cache is not None:
        k, v = cache.update(k, v, module.layer_idx)
    return attention(module, q, k, v, mask, **options)[0].flatten(2)


@functools.cache
def _bloom_slopes(build: Any, heads: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a later call may save them for its backward pass
        slopes: Tensor = build(torch.ones(1, 2, device=device), heads, torch.float32)[:, 0, 1]
        return slopes.contiguous()


def _bloom(
    module: Any,
    hidden_states: Tensor,
    residual: Tensor,
    alibi: Tensor,
    attention_mask: Tensor | None,
    layer_past: Any = None,
    output_attentions: bool = False,
    **unused: Any,
) -> tuple[Tensor, None]:
    kind: Any = type(module)
    heads = module.query_key_value(hidden_states).unflatten(2, (module.num_heads, 3, -1)).unbind(3)
    out = _attend(
        module,
        heads,
        layer_past,
        attention_mask,
        dropout=module.attention_dropout.p * module.training,
        scaling=module.inv_norm_factor,
        alibi_slopes=_bloom_slopes(
            globals_of(kind)["build_alibi_tensor"], module.num_heads, hidden_states.device
        ),
        output_attentions=output_attentions,
    )
    return residual + functional.dropout(
        module.dense(out), module.hidden_dropout, module.training
    ), None


def _mpt(
    module: Any,
    hidden_states: Tensor,
    position_bias: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    **given: Any,
) -> tuple[Tensor, None]:
    mixed = module.Wqkv(hidden_states)
    if module.clip_qkv:
        mixed = mixed.clamp(-module.clip_qkv, module.clip_qkv)
    if attention_mask is not None and not isinstance(attention_mask, LazyMask):
        attention_mask = ~attention_mask  # this model marks what is hidden
    out = _attend(
        module,
        mixed.unflatten(2, (3, module.n_heads, -1)).unbind(2),
        given.get("past_key_values", cache),
        attention_mask,
        dropout=module.attn_dropout_p * module.training,
        scaling=module.softmax_scale,
        alibi_slopes=-position_bias[:, 0, -2].float(),
    )
    return module.out_proj(out), None


_FORWARDS: dict[str, Any] = {"BloomAttention": _bloom, "MptAttention": _mpt}


def _forward_for(module: nn.Module) -> Any:
    kind = type(module)
    return kind.__module__.startswith("transformers.") and _FORWARDS.get(kind.__name__)


def _forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Ours stands only for the code that transformers has, with its usual dropout."""
    kind, dropout = type(module), getattr(module, "attention_dropout", None)
    plain = dropout is None or type(dropout) is nn.Dropout
    if not (plain and kind.forward.__module__ == kind.__module__ and is_routed(module)):
        raise BadInputError(f"{kind.__name__} has been changed, so a prepared model cannot run it")
    return _forward_for(module)(module, *args, **kwargs)


def is_routed(module: nn.Module) -> bool:
    return bool(_forward_for(module))


def route(model: nn.Module) -> bool:
    """Whether the model has such layers."""
    layers = [each for each in model.modules() if is_routed(each)]
    for layer in layers:
        if not is_replaced(layer):
            replace(layer, "forward", _forward)
    return bool(layers)
