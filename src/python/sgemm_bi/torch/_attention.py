"""Contract 1's attention on tensors, and its custom ops."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._launch import (
    DTYPES,
    UNALLOCATED,
    BadInputError,
    aligned,
    check_beside,
    check_floating,
    launch,
    tier,
)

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


def _backward_call(q: Tensor, k: Tensor, v: Tensor, tensor_cores: bool) -> list[_c.Call]:
    """Its kernels depend only on the type and head_dim, so one query and one key will do."""
    out, first, keys, values, dout, dq, dk, dv, statistics = map(_c.Heads, UNALLOCATED[:9])
    dtype = DTYPES[q.dtype]
    call = _c.attention_backward(
        out=out,
        q=first,
        k=keys,
        v=values,
        statistics=statistics.base,
        dout=dout,
        dq=dq,
        dk=dk,
        dv=dv,
        batch=1,
        heads=1,
        queries=1,
        keys=1,
        depth=q.shape[3],
        value_depth=v.shape[3],
        dtype=dtype,
        tier=tier(dtype, tensor_cores),
    )
    return [call] if q.requires_grad or k.requires_grad or v.requires_grad else []


def _launch(
    inputs: tuple[Tensor, Tensor, Tensor, Tensor],
    mask: Tensor | None,
    statistics: Tensor,
    gradients: tuple[Tensor, ...],
    causal: bool,
    scale: float,
    tensor_cores: bool,
) -> None:
    """`inputs` is out, q, k and v. `gradients` is those of the four, or empty in a forward pass."""
    out, q, k, v = map(rows_of, inputs)
    dout, dq, dk, dv = map(rows_of, gradients) if gradients else [None] * 4
    mask_kind, mask_dtype, dtype = _c.MASK_NONE, _c.F32, DTYPES[q.dtype]
    if mask is not None:
        mask_kind = _c.MASK_BOOLEAN if mask.dtype == torch.bool else _c.MASK_ADDITIVE
        mask_dtype = DTYPES.get(mask.dtype, _c.F32)
        mask = rows_of(mask.expand(*q.shape[:3], k.shape[2]))
    call = (_c.attention_backward if gradients else _c.attention)(
        out=heads_of(out),
        q=heads_of(q),
        k=heads_of(k),
        v=heads_of(v),
        mask=heads_of(mask),
        statistics=statistics.data_ptr(),
        dout=heads_of(dout),
        dq=heads_of(dq),
        dk=heads_of(dk),
        dv=heads_of(dv),
        batch=q.shape[0],
        heads=q.shape[1],
        key_heads=k.shape[1],
        queries=q.shape[2],
        keys=k.shape[2],
        depth=q.shape[3],
        value_depth=out.shape[3],
        causal=causal,
        mask_kind=mask_kind,
        mask_dtype=mask_dtype,
        dtype=dtype,
        tier=tier(dtype, tensor_cores),
        scale=scale,
    )
    launch(q, call, None if gradients else partial(_backward_call, *inputs[1:], tensor_cores))


def check_mask(mask: Tensor, q: Tensor, shape: tuple[int, ...]) -> None:
    check_beside(
        "the mask",
        mask,
        mask.dtype if mask.dtype in (torch.bool, torch.float32) else q.dtype,
        "q",
        q,
    )
    sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.dim() > len(shape) or any(mine != full and mine != 1 for mine, full in sizes):
        raise BadInputError(
            f"the mask is {list(mask.shape)}, which does not broadcast to {list(shape)}"
        )


def _empty_results(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    tensor_cores: bool,
    order: list[int] | None = None,
) -> tuple[Tensor, Tensor]:
    check_floating("q", q)
    check_beside("k", k, q.dtype, "q", q)
    check_beside("v", v, q.dtype, "q", q)
    if not (
        q.dim() == k.dim() == v.dim() == 4
        and k.shape[:3] == v.shape[:3]
        and (q.shape[0], q.shape[3]) == (k.shape[0], k.shape[3])
        and (q.shape[1] % k.shape[1] if k.shape[1] else q.shape[1]) == 0
    ):
        raise BadInputError(
            f"q, k and v are {list(q.shape)}, {list(k.shape)} and {list(v.shape)}, "
            "which do not fit together"
        )
    if mask is not None:
        check_mask(mask, q, (*q.shape[:3], k.shape[2]))
    out = empty_heads(q, (*q.shape[:3], v.shape[3]), order or BY_POSITION)
    return out, q.new_empty((*q.shape[:3], 2), dtype=torch.float32)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    tensor_cores: bool,
    order: list[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """For [batch, heads, positions, head_dim]. It also gives each query's largest score, and
    the reciprocal of its weights' sum, which the backward pass needs. `order` is the result's
    in memory."""
    out, statistics = _empty_results(q, k, v, mask, causal, scale, tensor_cores, order)
    if out.numel():
        _launch((out, q, k, v), mask, statistics, (), causal, scale, tensor_cores)
    return out, statistics


def _empty_gradients(
    grad: Tensor,
    out: Tensor,
    statistics: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    tensor_cores: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (empty_heads(q, item.shape, BY_POSITION) for item in (q, k, v))
    return dq, dk, dv


def _gradients(
    grad: Tensor,
    out: Tensor,
    statistics: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float,
    tensor_cores: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    settings = causal, scale, tensor_cores
    dq, dk, dv = _empty_gradients(grad, out, statistics, q, k, v, mask, *settings)
    if not out.numel():
        return dq.zero_(), dk.zero_(), dv.zero_()
    _launch((out, q, k, v), mask, statistics.contiguous(), (grad, dq, dk, dv), *settings)
    return dq, dk, dv


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.settings = inputs[4:7]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output, *inputs[:4])


def _backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    results = [None] * 3 if grad is None else _gradients_op(grad, *ctx.saved_tensors, *ctx.settings)
    return *results, *[None] * (len(ctx.needs_input_grad) - 3)


def refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError(
        "sgemm-bi's attention has no second derivative. Write attention as matmul and softmax, "
        'which have one in the mode: in transformers, attn_implementation="eager"'
    )


attention_op = torch.library.custom_op("sgemm_bi::attention", _attend, mutates_args=())
attention_op.register_fake(_empty_results)
attention_op.register_autograd(_backward, setup_context=_keep)
_gradients_op = torch.library.custom_op("sgemm_bi::attention_backward", _gradients, mutates_args=())
_gradients_op.register_fake(_empty_gradients)
_gradients_op.register_autograd(refuse_second_derivative)
