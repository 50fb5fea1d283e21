"""The part of a mixer in which tokens meet: its convolution, and then its recurrence."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._ops import delta, short_conv
from sgemm_bi.torch._ops.sequences import Sequences

NO_RULE = -1


class Mixing(NamedTuple):
    """x is [batch, length, channels], and a and b are the raw gates of `SgbDelta`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    a: Tensor | None = None
    b: Tensor | None = None
    a_log: Tensor | None = None
    dt_bias: Tensor | None = None
    skip: Tensor | None = None  # Mamba-2's D
    rule: int = NO_RULE
    key_heads: int = 0
    key_dim: int = 0
    heads: int = 0
    value_dim: int = 0
    tensor_cores: bool = True
    least_dt: float = 0.0
    most_dt: float = 0.0

    def convolution_bytes(self) -> int:
        """The recurrence's state follows, on a cache line."""
        size = short_conv.state_bytes(self.x.dtype, self.x.shape[2], self.weight.shape[2])
        return -(-size // 128) * 128

    def state_bytes(self) -> int:
        """Of one sequence."""
        sizes = self.rule, self.x.dtype, self.heads, self.key_dim, self.value_dim
        return self.convolution_bytes() + (self.rule != NO_RULE and delta.state_bytes(*sizes))

    def empty_result(self) -> Tensor:
        return self.x.new_empty((*self.x.shape[:2], self.heads * self.value_dim or self.x.shape[2]))


def _part(sequences: Sequences, columns: slice) -> Sequences:
    states = sequences.states
    return sequences if states is None else sequences._replace(states=states[:, columns])


def mix(m: Mixing, sequences: Sequences) -> Tensor:
    cut, is_delta = m.convolution_bytes(), m.rule == _c.RULE_DELTA
    bias = None if m.bias is None else m.bias.to(m.weight.dtype)
    inputs = short_conv.Inputs(
        m.x, m.weight, bias, m.rule != NO_RULE, 2 * m.key_heads * is_delta, m.key_dim
    )
    y = short_conv.short_conv(*inputs, sequences=_part(sequences, slice(cut)))
    if m.a is None or m.a_log is None or m.dt_bias is None:
        return y
    order = 1 if is_delta else -1  # Mamba-2 has x, B and C
    widths = [m.key_heads * m.key_dim] * 2 + [m.heads * m.value_dim]
    parts = zip(
        y.split(widths[::order], 2)[::order], (m.key_dim, m.key_dim, m.value_dim), strict=True
    )
    q, k, v = (each.unflatten(2, (-1, dim)) for each, dim in parts)
    dtype = torch.promote_types(m.a_log.dtype, m.dt_bias.dtype)
    gates = m.a, m.b, m.a_log.to(dtype), m.dt_bias.to(dtype)
    settings = m.rule, m.key_dim**-0.5 if is_delta else 1.0, m.tensor_cores, m.least_dt, m.most_dt
    out = delta.delta(q, k, v, *gates, *settings, sequences=_part(sequences, slice(cut, None)))
    if m.skip is not None:
        out = torch.addcmul(out, v, m.skip[:, None]).to(out.dtype)
    return out.flatten(2)
