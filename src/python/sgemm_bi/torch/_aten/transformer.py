"""The mode's overrides of the fast paths of `nn.MultiheadAttention` and `nn.TransformerEncoder`.

They take the steps that those modules take in training, and so give the same bits.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from sgemm_bi import _c
from sgemm_bi.torch._aten.overrides import Override
from sgemm_bi.torch._core import private_dispatcher
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.settings import Settings

_PADDING_MASK = 1  # a mask_type


def _require_covered(x: Tensor, embed_dim: int, num_heads: int) -> None:
    if x.dtype not in DTYPES:
        raise NotCovered(str(x.dtype))
    if embed_dim > num_heads * _c.ATTENTION_MAX_DEPTH:
        raise NotCovered(f"a head_dim above {_c.ATTENTION_MAX_DEPTH}")


def _multi_head_attention(
    settings: Settings,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    _require_covered(query, embed_dim, num_heads)
    if query.numel() == 0:
        return torch.empty_like(query), None
    if mask is not None and not mask.is_floating_point():
        mask = mask.bool()
    padding, mask = (mask, None) if mask_type == _PADDING_MASK else (None, mask)
    if mask is not None and mask.dim() == 4:
        mask = mask.expand(query.shape[0], num_heads, -1, -1).flatten(0, 1)
    # One tensor that is given three times is projected by one GEMM.
    by_position = {id(item): item.transpose(0, 1) for item in (query, key, value)}
    out, weights = functional.multi_head_attention_forward(
        by_position[id(query)],
        by_position[id(key)],
        by_position[id(value)],
        embed_dim,
        num_heads,
        qkv_weight,
        qkv_bias,
        bias_k=None,
        bias_v=None,
        add_zero_attn=False,
        dropout_p=0.0,
        out_proj_weight=out_weight,
        out_proj_bias=out_bias,
        training=False,
        key_padding_mask=padding,
        need_weights=need_weights,
        attn_mask=mask,
        average_attn_weights=average_weights,
    )
    return out.transpose(0, 1).contiguous(), weights


def _encoder_layer(
    settings: Settings,
    x: Tensor,
    embed_dim: int,
    num_heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    first_norm_weight: Tensor,
    first_norm_bias: Tensor,
    second_norm_weight: Tensor,
    second_norm_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        layer = embed_dim, num_heads, qkv_weight, qkv_bias, out_weight, out_bias
        return _multi_head_attention(settings, x, x, x, *layer, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        hidden = functional.linear(x, up_weight, up_bias)
        hidden = functional.gelu(hidden) if use_gelu else hidden.relu()
        return functional.linear(hidden, down_weight, down_bias)

    _require_covered(x, embed_dim, num_heads)
    for block, weight, bias in (
        (attend, first_norm_weight, first_norm_bias),
        (feed_forward, second_norm_weight, second_norm_bias),
    ):
        if norm_first:
            x = x + block(functional.layer_norm(x, (embed_dim,), weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), (embed_dim,), weight, bias, eps)
    return x.contiguous()


def _keep_padded(settings: Settings, x: Tensor, mask: Tensor) -> bool:
    """`nn.TransformerEncoder` asks this before it turns a padded batch into a nested tensor."""
    return False


def overrides() -> Iterator[Override]:
    yield Override(private_dispatcher.MULTI_HEAD_ATTENTION, _multi_head_attention)
    yield Override(private_dispatcher.ENCODER_LAYER, _encoder_layer)
    yield Override(private_dispatcher.MAY_NEST, _keep_padded)
