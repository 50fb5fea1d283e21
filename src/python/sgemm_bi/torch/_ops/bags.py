"""Bags of embeddings on tensors, and their custom op. Callers check devices, types and shapes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import WIDE_DTYPES
from sgemm_bi.torch._core.custom_ops import quick_op
from sgemm_bi.torch._core.launch import address, dense, launch_checked


def _empty_bags(
    table: Tensor, index: Tensor, offsets: Tensor, weights: Tensor | None, *options: Any
) -> tuple[Tensor, Tensor]:
    reduction, has_last_offset, *_ = options
    shape = offsets.shape[0] - has_last_offset, table.shape[1]
    return table.new_empty(shape), index.new_empty(shape if reduction == _c.BAG_MAX else 0)


def _bags(
    table: Tensor,
    index: Tensor,
    offsets: Tensor,
    weights: Tensor | None,
    reduction: int,
    has_last_offset: bool,
    padding: int,
    by_frequency: bool,
    sparse: bool,
) -> tuple[Tensor, Tensor]:
    """Gives the result, and the terms that won. Integers are int64, and -1 is no padding."""
    out, winners = _empty_bags(table, index, offsets, weights, reduction, has_last_offset)
    table, index, offsets = map(dense, (table, index, offsets))
    weights = None if weights is None else dense(weights)
    call = _c.embedding_bag(
        out=out.data_ptr(),
        winners=winners.data_ptr() if winners.numel() else 0,
        table=table.data_ptr(),
        index=index.data_ptr(),
        offsets=offsets.data_ptr(),
        weights=address(weights),
        bags=len(out),
        terms=len(index),
        rows=len(table),
        width=table.shape[1],
        padding=max(padding, 0),
        has_padding=padding >= 0,
        has_last_offset=has_last_offset,
        reduction=reduction,
        dtype=WIDE_DTYPES[table.dtype],
    )
    launch_checked(out, call)
    return out, winners


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    table, index, offsets, weights, ctx.reduction, _, *ctx.options = inputs
    ctx.rows = table.shape[0]
    weighs_table = weights is not None and weights.requires_grad
    ctx.save_for_backward(table if weighs_table else None, index, offsets, weights, output[1])


def _backward(ctx: Any, grad: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    """Padding, and whatever follows the last offset, is in a further bag without a gradient."""
    table, index, offsets, weights, winners = ctx.saved_tensors
    count, padding = grad.shape[0], ctx.options[0]
    terms = torch.arange(index.shape[0], device=index.device)
    bags = torch.bucketize(terms, offsets[1:], right=True).masked_fill(index == padding, count)
    grad = functional.pad(grad, (0, 0, 0, 1))
    if ctx.reduction == _c.BAG_MEAN:
        sizes = bags.new_zeros(count + 1).index_add(0, bags, torch.ones_like(bags))
        wide = torch.promote_types(grad.dtype, torch.float32)
        grad = (grad.to(wide) / sizes.clamp(min=1)[:, None]).to(grad.dtype)
    each, dtable, dweights = grad.index_select(0, bags), None, None
    if ctx.reduction == _c.BAG_MAX:
        won = functional.pad(winners, (0, 0, 0, 1)).index_select(0, bags) == terms[:, None]
        each = torch.where(won, each, 0)
    if table is not None:
        products = each[:, None] @ table.index_select(0, index)[:, :, None]
        dweights = products.flatten().masked_fill(bags == count, 0)
    if ctx.needs_input_grad[0]:
        each = each if weights is None else each * weights[:, None]
        dtable = torch.ops.aten.embedding_backward(each, index, ctx.rows, *ctx.options)
    return dtable, None, None, dweights, *[None] * 5


embedding_bags = quick_op("embedding_bags", _bags, _empty_bags, _save, _backward)
