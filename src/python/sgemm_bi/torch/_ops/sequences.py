"""What the ops that keep a state share. Their tensors are [batch, length, ...]."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import needs_gradient
from sgemm_bi.torch._core.launch import address, dense, is_aligned


class Sequences(NamedTuple):
    """As in `SgbSequences`. Without `cu_seqlens`, each row of the batch is a sequence."""

    cu_seqlens: Tensor | None = None
    states: Tensor | None = None  # uint8 [slots, bytes]
    slots: Tensor | None = None
    positions: Tensor | None = None
    is_fresh: bool = False  # every position is known to be 0

    def batch(self, x: Tensor) -> int:
        return len(x) if self.cu_seqlens is None else len(self.cu_seqlens) - 1

    def described(self, x: Tensor) -> _c.Sequences:
        """Its arrays must be contiguous int32."""
        states = self.states
        room = (0, 0) if states is None else (len(states), states.stride(0))
        arrays = self.cu_seqlens, states, self.slots, self.positions
        return _c.Sequences._make(
            (*map(address, arrays), self.batch(x), len(x) * x.shape[1], *room)
        )


def by_token(x: Tensor) -> tuple[Tensor, int]:
    """The tensor, or a copy, in which each token is dense and a pitch from the last one."""
    (batch, length), width = x.shape[:2], math.prod(x.shape[2:])
    pitch = x.stride(1) if length > 1 else x.stride(0) if batch > 1 else width
    inner = all(
        size == 1 or x.stride(dim) == math.prod(x.shape[dim + 1 :])
        for dim, size in enumerate(x.shape[2:], 2)
    )
    is_even = pitch >= width and (batch == 1 or x.stride(0) == length * pitch)
    return (x, pitch) if inner and is_even and is_aligned(x) else (dense(x), width)


class _FromStates(torch.autograd.Function):
    """From empty states, the gradients are those of a call that has none."""

    @staticmethod
    def forward(ctx: Any, op: Stateful, sequences: Sequences, *arguments: Any) -> Tensor:
        ctx.op, ctx.is_fresh = op, sequences.is_fresh
        op.save(ctx, (*arguments, sequences.cu_seqlens), None)
        return op.resumed(*arguments, *sequences[:4])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.is_fresh:
            raise NotImplementedError(
                "sgemm-bi has no gradient through a state that holds earlier tokens. "
                "Run the whole sequence in one call"
            )
        return None, None, *ctx.op.backward(ctx, grad)[:-1]


class Stateful(NamedTuple):
    """An op's two forms, whose arguments end with `cu_seqlens` and with the four arrays."""

    whole: Callable[..., Tensor]
    resumed: Callable[..., Tensor]
    save: Callable[..., None]
    backward: Callable[..., tuple[Tensor | None, ...]]

    def __call__(self, *arguments: Any, sequences: Sequences) -> Tensor:
        if sequences.states is None:
            return self.whole(*arguments, sequences.cu_seqlens)
        if needs_gradient(*(each for each in arguments if isinstance(each, Tensor))):
            function: Any = _FromStates
            out: Tensor = function.apply(self, sequences, *arguments)
            return out
        return self.resumed(*arguments, *sequences[:4])
