"""The rotary embedding of q and k. Callers check devices, types and shapes."""

from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.custom_ops import quick_op
from sgemm_bi.torch._core.launch import dense, launch
from sgemm_bi.torch._ops.heads import BY_POSITION, empty_heads, heads_of, rows_of


def _empty_rotated(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, *options: int
) -> tuple[Tensor, Tensor]:
    return empty_heads(q, q.shape, BY_POSITION, dtype), empty_heads(k, k.shape, BY_POSITION, dtype)


def _rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, backward: bool
) -> tuple[Tensor, Tensor]:
    return _styled_rope(q, k, cos, sin, dtype, backward, 0, 0)


def _styled_rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    dtype: torch.dtype,
    backward: bool,
    style: int,
    reverse: int,
) -> tuple[Tensor, Tensor]:
    """The tables are [batch or 1, positions, rotary_dim]. `reverse` is the other pass's style."""
    q_out, k_out = _empty_rotated(q, k, cos, sin, dtype, backward)
    q, k, cos, sin = rows_of(q), rows_of(k), dense(cos), dense(sin)
    (batch, heads, positions, head_dim), (tables, _, width) = q.shape, cos.shape
    strides = (tables > 1) * positions * width, 0, width
    call = (_c.rope_backward if backward else _c.rope)(
        q_out=heads_of(q_out),
        q=heads_of(q),
        k_out=heads_of(k_out),
        k=heads_of(k),
        cos=_c.Heads(cos.data_ptr(), *strides),
        sin=_c.Heads(sin.data_ptr(), *strides),
        batch=batch,
        heads=heads,
        num_kv_heads=k.shape[1],
        positions=positions,
        head_dim=head_dim,
        rotary_dim=width,
        dtype=DTYPES[q.dtype],
        out_dtype=DTYPES[dtype],
        table_dtype=DTYPES[cos.dtype],
        style=style,
    )
    launch(q, call)
    return q_out, k_out


def _save_for_rope(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.dtype, ctx.is_backward, ctx.styles = inputs[0].dtype, inputs[5], inputs[6:]
    ctx.save_for_backward(*inputs[2:4])


def _rope_backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
    arguments = dq, dk, *ctx.saved_tensors, ctx.dtype, not ctx.is_backward, *reversed(ctx.styles)
    return *(styled_rope if ctx.styles else rope)(*arguments), *[None] * (len(arguments) - 2)


rope = quick_op("rope", _rope, _empty_rotated, _save_for_rope, _rope_backward)
styled_rope = quick_op("styled_rope", _styled_rope, _empty_rotated, _save_for_rope, _rope_backward)
