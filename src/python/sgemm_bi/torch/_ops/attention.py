"""Attention on tensors of [batch, heads, positions, head_dim], and its custom ops.

Packed sequences are a batch of one, and a paged cache has a page for each entry of its batch.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.cached_calls import Function, cached
from sgemm_bi.torch._core.checks import (
    DTYPES,
    BadInputError,
    check_beside,
    check_floating,
    needs_gradient,
)
from sgemm_bi.torch._core.launch import address, dense, launch, tier
from sgemm_bi.torch._ops.heads import BY_POSITION, empty_heads, heads_of, rows_of
from sgemm_bi.torch._ops.rows import reduce_op


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    sinks: Tensor | None = None
    alibi_slopes: Tensor | None = None
    seed: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    key_lengths: Tensor | None = None
    key_starts: Tensor | None = None
    first_positions: Tensor | None = None
    block_table: Tensor | None = None
    new_k: Tensor | None = None
    new_v: Tensor | None = None


class Options(NamedTuple):
    """The fields of SgbAttention of the same names."""

    scale: float
    causal: bool = False
    end_aligned: bool = False
    lookahead: int = 0
    window: int = 0
    softcap: float = 0.0
    dropout: float = 0.0
    tensor_cores: bool = True
    most_queries: int = 0  # in a packed sequence
    most_keys: int = 0


_INPUTS = ", ".join(f"Tensor{'?' * (i > 2)} {name}" for i, name in enumerate(Inputs._fields))
_OPTIONS = (
    "float scale, bool causal, bool end_aligned, SymInt lookahead, SymInt window, float softcap, "
    "float dropout, bool tensor_cores, SymInt most_queries, SymInt most_keys"
)


def _split(args: tuple[Any, ...]) -> tuple[Inputs, Options, Any]:
    count = len(Inputs._fields)
    return Inputs(*args[:count]), Options(*args[count:-1]), args[-1]


def dropout_seed(beside: Tensor) -> Tensor:
    """From the CPU's generator, so that both devices drop alike. A graph needs the device's."""
    if beside.is_cuda and (
        torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing()
    ):
        return torch.randint(1 << 62, (), device=beside.device).view(1)
    return torch.randint(1 << 62, (), device="cpu").view(1).to(beside.device, non_blocking=True)


def _count_sequences(x: Inputs) -> int:
    return x.q.shape[0] if x.cu_seqlens_q is None else x.cu_seqlens_q.numel() - 1


def _check_array(
    name: str, array: Tensor | None, dtype: torch.dtype, q: Tensor, *shapes: Any
) -> None:
    if array is not None:
        check_beside(name, array, dtype, "q", q)
        if array.shape not in shapes:
            wanted = " or ".join(str(list(shape)) for shape in shapes)
            raise BadInputError(f"{name} is {list(array.shape)}, but must be {wanted}")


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


def _check(x: Inputs, options: Options) -> None:
    q, k, v = x.q, x.k, x.v
    check_floating("q", q)
    check_beside("k", k, q.dtype, "q", q)
    check_beside("v", v, q.dtype, "q", q)
    if not (
        q.dim() == k.dim() == v.dim() == 4
        and k.shape[:3] == v.shape[:3]
        and q.shape[3] == k.shape[3]
        and (x.block_table is not None or q.shape[0] == k.shape[0])
        and (q.shape[1] % k.shape[1] if k.shape[1] else q.shape[1]) == 0
        and (x.cu_seqlens_q is None or q.shape[0] == 1)
        and (x.cu_seqlens_q is None) == (x.cu_seqlens_k is None)
    ):
        raise BadInputError(
            f"as [batch, heads, positions, head_dim], q, k and v are {list(q.shape)}, "
            f"{list(k.shape)} and {list(v.shape)}, which do not fit together"
        )
    if min(q.shape[3], v.shape[3]) < 1 or max(q.shape[3], v.shape[3]) > _c.ATTENTION_MAX_DEPTH:
        raise BadInputError(
            f"head_dim is {q.shape[3]} and {v.shape[3]}, not 1 to {_c.ATTENTION_MAX_DEPTH}"
        )
    if x.mask is not None:
        check_mask(x.mask, q, (*q.shape[:3], k.shape[2]))
    batch, heads = max(_count_sequences(x), 0), q.shape[1]
    _check_array("sinks", x.sinks, torch.float32, q, (heads,))
    _check_array("alibi_slopes", x.alibi_slopes, torch.float32, q, (heads,), (batch, heads))
    _check_array("the seed", x.seed, torch.int64, q, (1,))
    _check_array("cu_seqlens_q", x.cu_seqlens_q, torch.int32, q, (batch + 1,))
    _check_array("cu_seqlens_k", x.cu_seqlens_k, torch.int32, q, (batch + 1,))
    _check_array("cache_seqlens", x.key_lengths, torch.int32, q, (batch,))
    _check_array("cache_leftpad", x.key_starts, torch.int32, q, (batch,))
    _check_array("first_positions", x.first_positions, torch.int32, q, (batch,))
    if x.block_table is not None:
        _check_array(
            "block_table", x.block_table, torch.int32, q, (batch, *x.block_table.shape[-1:])
        )
    for name, new, cache in (("the new keys", x.new_k, k), ("the new values", x.new_v, v)):
        count = x.new_k.shape[2:3] if x.new_k is not None else ()
        _check_array(name, new, q.dtype, q, (batch, k.shape[1], *count, cache.shape[3]))


def _launch(
    x: Inputs, options: Options, out: Tensor, statistics: Tensor | None, **results: Any
) -> None:
    """`results` are further fields of the descriptor. A `dout` makes it the backward pass."""
    q, k, v, out = map(rows_of, (x.q, x.k, x.v, out))
    if x.new_k is not None and (k is not x.k or v is not x.v):
        raise BadInputError(
            f"caches with strides {x.k.stride()} and {x.v.stride()} cannot be appended to: "
            "their rows must be contiguous and aligned"
        )
    new_k, new_v = (None if item is None else rows_of(item) for item in (x.new_k, x.new_v))
    arrays = {
        name: dense(item)
        for name, item in zip(x._fields[4:-2], x[4:-2], strict=True)
        if item is not None
    }
    fields: dict[str, Any] = {
        "dropout_seed" if name == "seed" else name: item.data_ptr() for name, item in arrays.items()
    }
    queries, keys, mask, dtype = q.shape[2], k.shape[2], x.mask, DTYPES[q.dtype]
    if mask is not None:
        mask = rows_of(mask.expand(*q.shape[:3], keys))
        kind = _c.MASK_BOOLEAN if mask.dtype == torch.bool else _c.MASK_ADDITIVE
        fields.update(
            mask=heads_of(mask), mask_kind=kind, mask_dtype=DTYPES.get(mask.dtype, _c.F32)
        )
    if x.block_table is not None:
        fields.update(pages=k.shape[0], page_size=keys, block_table_stride=x.block_table.shape[1])
        keys *= x.block_table.shape[1]
    if x.cu_seqlens_q is not None:
        fields.update(total_queries=queries, total_keys=keys if x.block_table is None else 0)
        queries, keys = min(queries, options.most_queries), min(keys, options.most_keys)
    if x.alibi_slopes is not None and x.alibi_slopes.dim() == 2:
        fields.update(alibi_stride=q.shape[1])
    if new_k is not None and new_k.shape[2]:
        fields.update(new_k=heads_of(new_k), new_v=heads_of(new_v), new_keys=new_k.shape[2])
    call = (_c.attention_backward if "dout" in results else _c.attention)(
        out=heads_of(out),
        q=heads_of(q),
        k=heads_of(k),
        v=heads_of(v),
        statistics=address(statistics),
        batch=_count_sequences(x),
        heads=q.shape[1],
        key_heads=k.shape[1],
        queries=queries,
        keys=keys,
        depth=q.shape[3],
        value_depth=v.shape[3],
        dtype=dtype,
        tier=tier(dtype, options.tensor_cores),
        scale=options.scale,
        causal=options.causal,
        end_aligned=options.end_aligned,
        lookahead=options.lookahead,
        window=options.window,
        softcap=options.softcap,
        dropout=options.dropout,
        **fields,
        **results,
    )
    launch(q, call)


def _empty_results(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, options, order = _split(args)
    _check(x, options)
    rows = x.q.shape[:3]
    out = empty_heads(x.q, (*rows, x.v.shape[3]), order)
    return (
        out,
        out.new_empty((*rows, 2), dtype=torch.float32),
        out.new_empty(rows, dtype=torch.float32),
    )


def _attend(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the result, in that `order` in memory, the statistics, and the log-sum-exp."""
    x, options, _ = _split(args)
    out, statistics, lse = results = _empty_results(*args)
    for result in results if x.cu_seqlens_q is not None else ():
        result.zero_()  # rows may lie outside every sequence
    _launch(x, options, out, statistics, lse=lse.data_ptr())
    return results


def _attend_alone(x: Inputs, options: Options, order: list[int]) -> Tensor:
    """With no statistics."""
    _check(x, options)
    out = empty_heads(x.q, (*x.q.shape[:3], x.v.shape[3]), order)
    _launch(x, options, out if x.cu_seqlens_q is None else out.zero_(), None)
    return out


def _empty_gradients(grad: Tensor, out: Tensor, statistics: Tensor, *args: Any) -> list[Tensor]:
    x, _, wants_dmask = _split(args)
    rows = x.q.shape[:3]
    return [
        *(empty_heads(x.q, item.shape, BY_POSITION) for item in (x.q, x.k, x.v)),
        statistics.new_empty((*rows, x.k.shape[2]) if wants_dmask else 0),
        statistics.new_empty(0 if x.sinks is None else rows),
    ]


def _gradients(grad: Tensor, out: Tensor, statistics: Tensor, *args: Any) -> list[Tensor]:
    """Those of the mask and of the sinks have a term for every query."""
    x, options, _ = _split(args)
    if not options.dropout:  # without which the origin only groups the terms
        x = x._replace(first_positions=None)
    dq, dk, dv, dmask, dsinks = results = _empty_gradients(grad, out, statistics, *args)
    for result in results if x.cu_seqlens_q is not None or not out.numel() else ():
        result.zero_()
    if out.numel():
        grad = rows_of(grad)
        views = {
            "dout": grad,
            "dq": dq,
            "dk": dk,
            "dv": dv,
            "dmask": dmask if dmask.numel() else None,
        }
        fields = {name: heads_of(item) for name, item in views.items()}
        _launch(x, options, out, dense(statistics), dsinks=address(dsinks), **fields)
    return results


_CACHED: dict[Any, Any] = {each: cached(each) for each in (_attend, _attend_alone, _gradients)}


def _quick(function: Function, x: Inputs) -> Function:
    """The results of packed sequences start as zeros, so those calls cannot be cached."""
    quick: Function = _CACHED[function] if x.cu_seqlens_q is None else function
    return quick


def _sum_to(terms: Tensor, shape: tuple[int, ...]) -> Tensor:
    """In an order that is the same on both devices, in the mode or out of it."""
    for dim, size in enumerate(shape):
        if size != terms.shape[dim]:
            rows = terms.reshape(
                math.prod(terms.shape[:dim]), terms.shape[dim], math.prod(terms.shape[dim + 1 :])
            )
            terms = reduce_op(rows, _c.ROW_SUM, torch.float32).view(
                *terms.shape[:dim], 1, *terms.shape[dim + 1 :]
            )
    return terms


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    x, ctx.options, _ = _split(inputs)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[:2], *x)


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if grad is not None:
        saved, wants_dmask = ctx.saved_tensors, ctx.needs_input_grad[3]
        x = Inputs(*saved[2:])
        direct = not torch.is_grad_enabled() and private.are_plain(grad, *saved)
        run = _quick(_gradients, x) if direct else _gradients_op
        *results[:3], dmask, dsinks = run(grad, *saved, *ctx.options, wants_dmask)
        if wants_dmask and x.mask is not None:
            results[3] = (
                _sum_to(dmask, (1, 1, 1, 1, *x.mask.shape)[-4:])
                .reshape(x.mask.shape)
                .to(x.mask.dtype)
            )
        if ctx.needs_input_grad[4]:
            results[4] = _sum_to(dsinks, (1, dsinks.shape[1], 1)).flatten()
    return tuple(results)


def refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError(
        "sgemm-bi's attention has no second derivative. Write attention as matmul and softmax, "
        'which have one in the mode: in transformers, attn_implementation="eager"'
    )


class _EagerAttention(torch.autograd.Function):
    """Dispatching the custom op takes longer than the rest of the call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        output = _quick(_attend, _split(inputs)[0])(*inputs)
        _save(ctx, inputs, output)
        return output

    backward = staticmethod(_backward)


_RESULTS = "int[] order) -> (Tensor, Tensor, Tensor)"
_attend_op = torch.library.custom_op(
    "sgemm_bi::attention",
    _attend,
    mutates_args=(),
    schema=f"({_INPUTS}, {_OPTIONS}, {_RESULTS}",
)
_attend_op.register_fake(_empty_results)
_attend_op.register_autograd(_backward, setup_context=_save)
_WRITTEN = _INPUTS.replace("Tensor k,", "Tensor(a!) k,").replace("Tensor v,", "Tensor(b!) v,")
_append_op = torch.library.custom_op(
    "sgemm_bi::append_and_attend",
    _attend,
    mutates_args=("k", "v"),
    schema=f"({_WRITTEN}, {_OPTIONS}, {_RESULTS}",
)
_append_op.register_fake(_empty_results)
_gradients_op = torch.library.custom_op(
    "sgemm_bi::attention_backward",
    _gradients,
    mutates_args=(),
    schema=f"(Tensor grad, Tensor out, Tensor statistics, {_INPUTS}, {_OPTIONS}, "
    "bool wants_dmask) -> Tensor[]",
)
_gradients_op.register_fake(_empty_gradients)
_gradients_op.register_autograd(lambda ctx, grads: refuse_second_derivative(ctx))


def attend(
    x: Inputs, options: Options, order: list[int] | None = None, wants_lse: bool = True
) -> tuple[Tensor, Tensor | None]:
    """Gives the result and the log-sum-exp. New keys and values are first written to the cache."""
    if not 0 <= options.dropout <= 1:
        raise BadInputError(f"dropout_p is {options.dropout}, outside 0 to 1")
    if options.dropout:
        x = x._replace(seed=dropout_seed(x.q))
    plain = private.are_plain(*x)
    if plain and not (wants_lse or needs_gradient(*x[:6])):
        return _quick(_attend_alone, x)(x, options, order or BY_POSITION), None
    eager: Any = _EagerAttention
    direct = plain and not private.in_func_transform()
    run = _append_op if x.new_k is not None else eager.apply if direct else _attend_op
    out, _, lse = run(*x, *options, order or BY_POSITION)
    return out, lse
