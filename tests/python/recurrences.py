"""The gated delta rule and Mamba-2's scan token by token, in f64."""

import torch
from torch.nn import functional


def recurrence(q, k, v, g, beta, scale, is_delta=True):
    q, k, v, g, beta = (each.double() for each in (q, k, v, g, beta))
    q, k = (each.repeat_interleave(v.shape[2] // k.shape[2], 2) for each in (q, k))
    state, outs = v.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]), []
    for query, key, value, decay, rate in zip(
        *(each.unbind(1) for each in (q, k, v, g.exp(), beta)), strict=True
    ):
        state = state * decay[..., None, None]
        new = value[:, :, None] - (key[:, :, None] @ state if is_delta else 0)
        state = state + key[..., None] * (rate[..., None, None] * new)
        outs.append((query[:, :, None] @ state)[:, :, 0] * scale)
    return torch.stack(outs, 1)


def layer_inputs(batch, length, dtype, heads=(2, 4), dims=(32, 24), likeness=0.0):
    """Decays run from none to total, head by head. `likeness` points the keys one way."""
    q, k = (
        functional.normalize(torch.randn(batch, length, heads[0], dims[0]) + likeness, dim=-1)
        for _ in range(2)
    )
    gates, rates = torch.randn(2, batch, length, heads[1]), torch.logspace(-4, 2, heads[1])
    rates[0] = 0
    v = torch.randn(batch, length, heads[1], dims[1])
    return [
        q.to(dtype),
        k.to(dtype),
        v.to(dtype),
        -rates * functional.softplus(gates[0]),
        gates[1].sigmoid(),
    ]


def error(actual, expected):
    return ((actual.double().cpu() - expected.cpu()).norm() / expected.norm().cpu()).item()
