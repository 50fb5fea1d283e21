"""Tensors of [batch, heads, positions, head_dim], as attention and RoPE take them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._core.launch import aligned

# The order in memory of [batch, heads, positions, head_dim] that a projection gives and takes.
BY_POSITION = [0, 2, 1, 3]


def empty_heads(
    q: Tensor, shape: Sequence[int], order: list[int], dtype: torch.dtype | None = None
) -> Tensor:
    if sorted(order) != [0, 1, 2, 3] or order[3] != 3:
        raise BadInputError(f"order is {order}, not 0, 1 and 2 in some order and then 3")
    strides, step = [0] * 4, 1
    for dim in reversed(order):
        strides[dim], step = step, step * shape[dim]
    return q.new_empty_strided(shape, strides, dtype=dtype)


def rows_of(tensor: Tensor) -> Tensor:
    """The tensor, or a copy whose rows are contiguous. What is broadcast stays so."""
    if tensor.stride(3) == 1 or tensor.shape[3] == 1:
        return aligned(tensor)
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride()[:3])]
    return distinct.contiguous().expand(tensor.shape)


def heads_of(tensor: Tensor | None) -> _c.Heads:
    return _c.Heads() if tensor is None else _c.Heads(tensor.data_ptr(), *tensor.stride()[:3])
