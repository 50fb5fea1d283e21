"""FlashAttention 2.8's functions, with the mode's bits, on CUDA and CPU tensors.

Tensors are [batch, positions, heads, head_dim], or [positions, heads, head_dim] when packed. Causal
masks and windows line the last query up with the last key. `sinks` holds a logit for each head.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import BadInputError, check_beside, needs_gradient, refuse_tangents
from sgemm_bi.torch._ops.attention import Arrays, Inputs, Options, attend
from sgemm_bi.torch.mode import current_settings

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def _by_head(name: str, tensor: Tensor, packed: bool = False) -> Tensor:
    if tensor.dim() != 4 - packed:
        shape = "[positions, heads, head_dim]" if packed else "[batch, positions, heads, head_dim]"
        raise BadInputError(f"{name} is {list(tensor.shape)}, not {shape}")
    refuse_tangents(tensor)
    return (tensor[None] if packed else tensor).transpose(1, 2)


def _options(
    q: Tensor,
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    dropout: float = 0.0,
) -> Options:
    left, right = window_size
    settings = current_settings()
    return Options(
        scale=1 / math.sqrt(max(q.shape[-1], 1)) if scale is None else scale,
        causal=causal or right >= 0,
        end_aligned=True,
        lookahead=0 if causal else max(right, 0),
        window=max(left + 1, 0),
        softcap=max(softcap, 0.0),
        dropout=dropout,
        tensor_cores=settings is None or settings.tensor_cores,
        checked=True,
    )


def _widened(sinks: Tensor | None) -> Tensor | None:
    return sinks.float() if sinks is not None and sinks.is_floating_point() else sinks


def _no_gradient(why: str, *tensors: Tensor | None) -> None:
    if needs_gradient(*tensors):
        raise BadInputError(f"an input needs a gradient, but {why} has no backward pass")


def _rotated(
    x: Tensor, starts: Tensor, advances: bool, cos: Tensor, sin: Tensor, interleaved: bool
) -> Tensor:
    """x is [batch, heads, positions, head_dim]. Unless it `advances`, it stays at `starts`.

    Products of 16-bit numbers are exact in f32, so no device or compiler can change the result.
    """
    check_beside("rotary_cos", cos, x.dtype, "q", x)
    check_beside("rotary_sin", sin, x.dtype, "q", x)
    check_beside("cache_seqlens", starts, torch.int32, "q", x)
    if (
        cos.dim() != 2
        or cos.shape != sin.shape
        or not cos.numel()
        or 2 * cos.shape[1] > x.shape[3]
        or starts.shape != x.shape[:1]
    ):
        raise BadInputError(
            f"rotary_cos, rotary_sin and cache_seqlens are {list(cos.shape)}, {list(sin.shape)} "
            f"and {list(starts.shape)}, not [positions, at most {x.shape[3] // 2}] and [{len(x)}]"
        )
    steps = torch.arange(x.shape[2] if advances else 1, device=x.device)
    positions, half = starts[:, None, None] + steps, cos.shape[1]
    inside = ((positions >= 0) & (positions < len(cos))).all()
    private.require(inside, "a position lies beyond the rows of rotary_cos")
    cos, sin, wide = cos[positions].float(), sin[positions].float(), x[..., : 2 * half].float()
    first, second = (wide[..., ::2], wide[..., 1::2]) if interleaved else wide.chunk(2, -1)
    pair = first * cos - second * sin, first * sin + second * cos
    turned = torch.stack(pair, -1 if interleaved else -2).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., 2 * half :]], -1)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """It is always deterministic. `return_attn_probs` gives (out, log-sum-exp, None)."""
    queries, keys, values = map(_by_head, "qkv", (q, k, v))
    x = Inputs(
        queries, keys, values, sinks=_widened(sinks), arrays=Arrays(alibi_slopes=alibi_slopes)
    )
    out, lse = attend(
        x,
        _options(q, softmax_scale, causal, window_size, softcap, dropout_p),
        None,
        return_attn_probs,
    )
    return (out.transpose(1, 2), lse, None) if return_attn_probs else out.transpose(1, 2)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """With a `block_table`, k and v are [pages, page size, heads, head_dim]."""
    if min(max_seqlen_q, max_seqlen_k) < 0:
        raise BadInputError(
            f"max_seqlen_q and max_seqlen_k are {max_seqlen_q} and {max_seqlen_k}, below 0"
        )
    if block_table is not None:
        _no_gradient("a paged cache", q, k, v, sinks)
    x = Inputs(
        _by_head("q", q, True),
        _by_head("k", k, block_table is None),
        _by_head("v", v, block_table is None),
        sinks=_widened(sinks),
        arrays=Arrays(
            alibi_slopes=alibi_slopes,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            block_table=block_table,
        ),
    )
    options = _options(q, softmax_scale, causal, window_size, softcap, dropout_p)
    options = options._replace(most_queries=max_seqlen_q, most_keys=max_seqlen_k)
    out, lse = attend(x, options, None, return_attn_probs)
    out = out.squeeze(0).transpose(0, 1)
    return (out, lse[0], None) if return_attn_probs and lse is not None else out


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
) -> Any:
    """Writes k and v to the cache at `cache_seqlens`, and attends to it. It has no gradient.

    Pages may have any size. `num_splits` is ignored, since it could change no bit.
    """
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise BadInputError("k needs v, and rotary_cos needs rotary_sin: give both or neither")
    if (k is not None and cache_seqlens is None) or (rotary_cos is not None and k is None):
        raise BadInputError("rotary_cos needs k and v, and those need cache_seqlens")
    queries, keys, values = map(_by_head, ("q", "k_cache", "v_cache"), (q, k_cache, v_cache))
    new_k, new_v = (None, None) if k is None or v is None else map(_by_head, "kv", (k, v))
    if not isinstance(cache_seqlens, Tensor | None):
        cache_seqlens = q.new_full(q.shape[:1], cache_seqlens, dtype=torch.int32)
    if cache_batch_idx is not None:
        if block_table is not None:
            raise BadInputError("cache_batch_idx cannot go with a block_table")
        check_beside("cache_batch_idx", cache_batch_idx, torch.int32, "q", q)
        block_table = cache_batch_idx[..., None]  # a page for each sequence
    elif block_table is None and len(keys) > len(q):
        keys, values = keys[: len(q)], values[: len(q)]
    options = _options(q, softmax_scale, causal, window_size, softcap)
    if rotary_cos is not None and rotary_sin is not None:
        assert new_k is not None and cache_seqlens is not None
        tables = rotary_cos, rotary_sin, rotary_interleaved
        queries = _rotated(queries, cache_seqlens, options.causal or options.window > 0, *tables)
        new_k = _rotated(new_k, cache_seqlens, True, *tables)
    x = Inputs(
        queries,
        keys,
        values,
        sinks=_widened(sinks),
        new_k=new_k,
        new_v=new_v,
        arrays=Arrays(
            alibi_slopes=alibi_slopes,
            key_lengths=cache_seqlens,
            key_starts=cache_leftpad,
            block_table=block_table,
        ),
    )
    out, lse = attend(x, options, None, return_softmax_lse)
    return (out.transpose(1, 2), lse) if return_softmax_lse else out.transpose(1, 2)
