"""The rotary embedding of `flash_attn_with_kvcache`."""

from __future__ import annotations

import torch
from torch import Tensor

from sgemm_bi.torch._core.launch import BadInputError, check_beside


def rotated(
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
    positions, half = (starts[:, None, None] + steps).clamp(0, len(cos) - 1), cos.shape[1]
    cos, sin, wide = cos[positions].float(), sin[positions].float(), x[..., : 2 * half].float()
    first, second = (wide[..., ::2], wide[..., 1::2]) if interleaved else wide.chunk(2, -1)
    pair = first * cos - second * sin, first * sin + second * cos
    turned = torch.stack(pair, -1 if interleaved else -2).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., 2 * half :]], -1)
