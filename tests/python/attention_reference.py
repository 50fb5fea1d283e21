"""Attention in f64 from its definition, on [batch, positions, heads, head_dim]."""

import math

import torch


def exact_attention(q, k, v, causal=False, window_size=(-1, -1), softcap=0.0, **more):
    q, k, v = (item.double().transpose(1, 2) for item in (q, k, v))
    k, v = (item.repeat_interleave(q.shape[1] // k.shape[1], 1) for item in (k, v))
    scale = more.get("softmax_scale", 1 / math.sqrt(q.shape[-1]))
    scores = q @ k.mT * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    queries, keys = scores.shape[-2:]
    ahead = torch.arange(keys) - torch.arange(keys - queries, keys)[:, None]
    ahead, (left, right) = ahead.to(q.device), window_size
    if "alibi_slopes" in more:
        scores = scores - more["alibi_slopes"].double()[..., None, None] * ahead.abs()
    if "bias" in more:
        scores = scores + more["bias"].double()
    right = 0 if causal else right
    hidden = ((ahead > right) & (right >= 0)) | ((ahead < -left) & (left >= 0))
    scores = scores.masked_fill(hidden, -math.inf)
    # A sink that is too low to count keeps a query with no keys finite.
    sinks = more.get("sinks", q.new_full(q.shape[1:2], -1e300)).double()
    sinks = sinks[:, None, None].expand(*scores.shape[:-1], 1)
    weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    return (weights * more.get("kept", 1) @ v).transpose(1, 2)


def error(actual, exact):
    """Relative, over the whole tensor."""
    return ((actual.double() - exact).norm() / exact.norm().clamp(min=1e-30)).item()


def assert_near(actual, exact, dtype, slack=1):
    limit = slack * (2e-6 if dtype == torch.float32 else torch.finfo(dtype).eps)
    for mine, theirs in zip(actual, exact, strict=True):
        assert mine.shape == theirs.shape
        assert error(mine, theirs) < limit or (mine - theirs).abs().max() < limit
