"""Edits of float32 logits for which vLLM's own kernels round otherwise on a GPU than on a CPU."""

from __future__ import annotations

import functools
import math
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from torch import Tensor


def on_device(values: Any, like: Tensor) -> Tensor:
    """It does not wait for the GPU."""
    tensor = torch.from_numpy(np.asarray(values))
    return tensor.pin_memory().to(like.device, non_blocking=True) if like.is_cuda else tensor


def _with_bits(words: Tensor, count: int) -> Tensor:
    bits = torch.ones(8, dtype=torch.uint8, device=words.device) << torch.arange(
        8, dtype=torch.uint8, device=words.device
    )
    return (words.view(torch.uint8)[..., None] & bits).flatten(1)[:, :count].bool()


def follow_grammars(logits: Tensor, rows: Any, allowed: Any) -> None:
    """`allowed` has a bit for each token, for each of those rows."""
    rows, kept = on_device(rows, logits), _with_bits(on_device(allowed, logits), logits.shape[1])
    logits[rows] = logits[rows].where(kept, -math.inf)


def penalize(
    logits: Tensor, state: Any, owners: Any, tokens: Tensor, places: Tensor, drafts: int
) -> None:
    """`state` has vLLM's counts. A row follows so many `places` of a draft, which count too.

    The repetition penalty has the bits of transformers' own.
    """
    if not len(own := np.flatnonzero(state.use_penalty[owners])):
        return
    requests = owners[own]
    repetition, frequency, presence = (
        on_device(getattr(state, f"{name}_penalty").np[requests], logits)[:, None]
        for name in ("repetition", "frequency", "presence")
    )
    rows, requests = on_device(own, logits), on_device(requests, logits)
    x, counts = logits[rows], state.output_bin_counts[requests]
    for back in range(drafts):
        drafted, is_drafted = tokens.roll(back)[rows, None].long(), places[rows, None] > back
        counts.scatter_(1, drafted, counts.gather(1, drafted) + is_drafted)
    is_drawn = counts > 0
    is_seen = is_drawn | _with_bits(state.prompt_bin_mask[requests], x.shape[1])
    x = torch.where(x < 0, x * repetition, x / repetition).where(is_seen, x)
    logits[rows] = x - frequency * counts - presence * is_drawn


@functools.lru_cache(1024)
def _logarithm(share: float) -> float:
    """It is the same with any C library."""
    return float(Decimal(share).ln())


def above_min_p(logits: Tensor, shares: Any, temperatures: Any) -> Tensor:
    """Keeps the tokens that have at least that share of the likeliest one's probability."""
    gaps = [
        _logarithm(share) * temperature if share else -math.inf
        for share, temperature in zip(shares.tolist(), temperatures.tolist(), strict=True)
    ]
    least = logits.amax(1).float() + on_device(np.array(gaps, np.float32), logits)
    return logits.masked_fill(logits < least[:, None], -math.inf)
