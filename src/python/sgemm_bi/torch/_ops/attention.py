"""Attention on tensors of [batch, heads, positions, head_dim], and its custom ops.

Packed sequences are a batch of one, and a paged cache has a page for each entry of its batch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.cached_calls import cached, do_not_cache
from sgemm_bi.torch._core.checks import (
    DTYPES,
    BadInputError,
    check_beside,
    check_floating,
    needs_gradient,
)
from sgemm_bi.torch._core.compiling_ahead import UNALLOCATED
from sgemm_bi.torch._core.custom_ops import quick_op
from sgemm_bi.torch._core.launch import dense, launch, launch_checked, tier
from sgemm_bi.torch._ops.dense import as_rows
from sgemm_bi.torch._ops.heads import BY_POSITION, empty_heads, heads_of, rows_of
from sgemm_bi.torch._ops.random import draw_integer
from sgemm_bi.torch._ops.rows import reduce_op

_SEEDS = 1 << 62


class Arrays(NamedTuple):
    """The fields of SgbAttention of the same names. None of them has a gradient."""

    alibi_slopes: Tensor | None = None
    dropout_seed: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    key_lengths: Tensor | None = None
    key_starts: Tensor | None = None
    first_positions: Tensor | None = None
    block_table: Tensor | None = None


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    sinks: Tensor | None = None
    new_k: Tensor | None = None
    new_v: Tensor | None = None
    arrays: Arrays = Arrays()

    def with_arrays(self, **arrays: Tensor | None) -> Inputs:
        return self._replace(arrays=self.arrays._replace(**arrays))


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
    checked: bool = False


# A custom op takes no named tuples, so its arguments are their fields, and then one of its own.
_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, Tensor? new_k, Tensor? new_v, "
    "Tensor?[] arrays, float scale, bool causal, bool end_aligned, SymInt lookahead, "
    "SymInt window, float softcap, float dropout, bool tensor_cores, SymInt most_queries, "
    "SymInt most_keys, bool checked"
)


def _joined(x: Inputs, options: Options, last: object) -> tuple[Any, ...]:
    return *x[:-1], list(x.arrays), *options, last


def split_arguments(args: tuple[Any, ...]) -> tuple[Inputs, Options, Any]:
    *tensors, arrays = args[: len(Inputs._fields)]
    x = Inputs._make((*tensors, Arrays(*arrays)))
    return x, Options(*args[len(x) : -1]), args[-1]


def dropout_seed(beside: Tensor) -> Tensor:
    """From the CPU's generator, so that both devices drop alike. A graph needs the device's."""
    if beside.is_cuda and (
        torch.compiler.is_compiling() or torch.cuda.is_current_stream_capturing()
    ):
        return torch.randint(_SEEDS, (), device=beside.device).view(1)
    return torch.randint(_SEEDS, (), device="cpu").view(1).to(beside.device, non_blocking=True)


def modes_dropout_seed(beside: Tensor) -> Tensor:
    """What that gives in the mode, in a fraction of the host's time if the tensor is plain."""
    return draw_integer(beside, _SEEDS) if private.are_plain(beside) else dropout_seed(beside)


def _count_sequences(x: Inputs) -> int:
    return x.q.shape[0] if x.arrays.cu_seqlens_q is None else x.arrays.cu_seqlens_q.numel() - 1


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


def _check(x: Inputs) -> None:
    q, k, v, arrays = x.q, x.k, x.v, x.arrays
    check_floating("q", q)
    check_beside("k", k, q.dtype, "q", q)
    check_beside("v", v, q.dtype, "q", q)
    if not (
        q.dim() == k.dim() == v.dim() == 4
        and k.shape[:3] == v.shape[:3]
        and q.shape[3] == k.shape[3]
        and (arrays.block_table is not None or q.shape[0] == k.shape[0])
        and (q.shape[1] % k.shape[1] if k.shape[1] else q.shape[1]) == 0
        and (arrays.cu_seqlens_q is None or q.shape[0] == 1)
        and (arrays.cu_seqlens_q is None) == (arrays.cu_seqlens_k is None)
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
    _check_array("alibi_slopes", arrays.alibi_slopes, torch.float32, q, (heads,), (batch, heads))
    _check_array("the seed", arrays.dropout_seed, torch.int64, q, (1,))
    _check_array("cu_seqlens_q", arrays.cu_seqlens_q, torch.int32, q, (batch + 1,))
    _check_array("cu_seqlens_k", arrays.cu_seqlens_k, torch.int32, q, (batch + 1,))
    _check_array("cache_seqlens", arrays.key_lengths, torch.int32, q, (batch,))
    _check_array("cache_leftpad", arrays.key_starts, torch.int32, q, (batch,))
    _check_array("first_positions", arrays.first_positions, torch.int32, q, (batch,))
    if arrays.block_table is not None:
        _check_array(
            "block_table",
            arrays.block_table,
            torch.int32,
            q,
            (batch, *arrays.block_table.shape[-1:]),
        )
    for name, new, cache in (("the new keys", x.new_k, k), ("the new values", x.new_v, v)):
        count = x.new_k.shape[2:3] if x.new_k is not None else ()
        _check_array(name, new, q.dtype, q, (batch, k.shape[1], *count, cache.shape[3]))


def _fields(x: Inputs, options: Options) -> tuple[dict[str, Any], list[object]]:
    """Those of SgbAttention that describe the inputs, and the copies that they may point to."""
    q, k, v = map(rows_of, (x.q, x.k, x.v))
    if x.new_k is not None and (k is not x.k or v is not x.v):
        raise BadInputError(
            f"caches with strides {x.k.stride()} and {x.v.stride()} cannot be appended to: "
            "their rows must be contiguous and aligned"
        )
    new_k, new_v = (None if item is None else rows_of(item) for item in (x.new_k, x.new_v))
    given = x.arrays._asdict() | {"sinks": x.sinks}
    arrays = {
        name: as_rows(item)[0] if name == "block_table" else dense(item)
        for name, item in given.items()
        if item is not None
    }
    fields: dict[str, Any] = {name: item.data_ptr() for name, item in arrays.items()}
    queries, keys, mask, dtype = q.shape[2], k.shape[2], x.mask, DTYPES[q.dtype]
    if mask is not None:
        mask = rows_of(mask.expand(*q.shape[:3], keys))
        kind = _c.MASK_BOOLEAN if mask.dtype == torch.bool else _c.MASK_ADDITIVE
        fields.update(
            mask=heads_of(mask), mask_kind=kind, mask_dtype=DTYPES.get(mask.dtype, _c.F32)
        )
    if (table := arrays.get("block_table")) is not None:
        fields.update(pages=k.shape[0], page_size=keys, block_table_stride=as_rows(table)[1])
        keys *= table.shape[1]
    if x.arrays.cu_seqlens_q is not None:
        fields.update(total_queries=queries, total_keys=keys if table is None else 0)
        queries, keys = min(queries, max(options.most_queries, 1)), min(keys, options.most_keys)
    if x.arrays.alibi_slopes is not None and x.arrays.alibi_slopes.dim() == 2:
        fields.update(alibi_stride=q.shape[1])
    if new_k is not None and new_k.shape[2]:
        fields.update(new_k=heads_of(new_k), new_v=heads_of(new_v), new_keys=new_k.shape[2])
    fields.update(
        q=heads_of(q),
        k=heads_of(k),
        v=heads_of(v),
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
        checked=options.checked,
    )
    return fields, [q, k, v, new_k, new_v, mask, arrays]


def _start_results(x: Inputs, *results: Tensor) -> None:
    """Packed rows may lie outside every sequence, where the kernels write nothing."""
    if x.arrays.cu_seqlens_q is not None:
        do_not_cache()
        for result in results:
            result.zero_()


def _empty_results(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, _, order = split_arguments(args)
    _check(x)
    rows = x.q.shape[:3]
    out = empty_heads(x.q, (*rows, x.v.shape[3]), order)
    return (
        out,
        out.new_empty((*rows, 2), dtype=torch.float32),
        out.new_empty(rows, dtype=torch.float32),
    )


def _backward_calls(x: Inputs, fields: dict[str, Any]) -> list[_c.Call]:
    if not (x.q.requires_grad or x.k.requires_grad or x.v.requires_grad):
        return []
    gradients = {"dout": fields["out"]._replace(base=UNALLOCATED[3])}
    for name, start, each in zip(("dq", "dk", "dv"), UNALLOCATED, x[:3], strict=False):
        _, heads, positions, width = each.shape
        gradients[name] = _c.Heads(start, positions * heads * width, width, heads * width)
    return [_c.attention_backward(**fields | gradients)]


def _attend(*args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the result, in that `order` in memory, the statistics, and the log-sum-exp."""
    x, options, _ = split_arguments(args)
    out, statistics, lse = results = _empty_results(*args)
    _start_results(x, *results)
    fields, _copies = _fields(x, options)
    fields.update(out=heads_of(out), statistics=statistics.data_ptr())
    later = partial(_backward_calls, x, fields)
    launch_checked(out, _c.attention(**fields, lse=lse.data_ptr()), later)
    return results


def attend_into(out: Tensor, x: Inputs, options: Options) -> None:
    """For checked inputs that need no gradient. Packed rows outside every sequence stay."""
    fields, _copies = _fields(x, options)
    launch_checked(out, _c.attention(**fields, out=heads_of(out)))


@cached
def _attend_alone(x: Inputs, options: Options, order: list[int]) -> Tensor:
    """With no statistics."""
    _check(x)
    out = empty_heads(x.q, (*x.q.shape[:3], x.v.shape[3]), order)
    _start_results(x, out)
    attend_into(out, x, options)
    return out


def _empty_gradients(
    grad: Tensor, out: Tensor, statistics: Tensor, *args: Any
) -> tuple[Tensor, ...]:
    x, _, wants_dmask = split_arguments(args)
    rows = x.q.shape[:3]
    return (
        *(empty_heads(x.q, item.shape, BY_POSITION) for item in (x.q, x.k, x.v)),
        statistics.new_empty((*rows, x.k.shape[2]) if wants_dmask else 0),
        statistics.new_empty(0 if x.sinks is None else rows),
    )


def _gradients(grad: Tensor, out: Tensor, statistics: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """Those of the mask and of the sinks have a term for every query."""
    x, options, _ = split_arguments(args)
    options = options._replace(checked=False)  # as the forward pass was
    if not options.dropout:  # without which the origin only groups the terms
        x = x.with_arrays(first_positions=None)
    dq, dk, dv, dmask, dsinks = results = _empty_gradients(grad, out, statistics, *args)
    if not out.numel():
        return tuple(each.zero_() for each in results)
    _start_results(x, *results)
    grad, out, statistics = rows_of(grad), rows_of(out), dense(statistics)
    fields, _copies = _fields(x, options)
    call = _c.attention_backward(
        **fields,
        out=heads_of(out),
        statistics=statistics.data_ptr(),
        dout=heads_of(grad),
        dq=heads_of(dq),
        dk=heads_of(dk),
        dv=heads_of(dv),
        dmask=heads_of(dmask if dmask.numel() else None),
        dsinks=dsinks.data_ptr(),
    )
    launch(out, call)
    return results


def _sum_to(terms: Tensor, shape: tuple[int, ...]) -> Tensor:
    """In the order of the mode's sums, in the mode or out of it."""
    for dim, size in enumerate(shape):
        if size != terms.shape[dim]:
            before, after = terms.shape[:dim], terms.shape[dim + 1 :]
            rows = terms.reshape(math.prod(before), terms.shape[dim], math.prod(after))
            terms = reduce_op(rows, _c.ROW_SUM, torch.float32, False).view(*before, 1, *after)
    return terms


def _keep(ctx: Any, x: Inputs, options: Options, out: Tensor, statistics: Tensor) -> None:
    ctx.options = options
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(out, statistics, *x[:5], *x.arrays)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    x, options, _ = split_arguments(inputs)
    ctx.mark_non_differentiable(*output[1:])
    _keep(ctx, x, options, output[0], output[1])


def _backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    wants_dmask, wants_dsinks, *others = ctx.needs_input_grad[3:]
    if grad is None:
        return (None,) * len(ctx.needs_input_grad)
    out, statistics, q, k, v, mask, sinks, *arrays = ctx.saved_tensors
    arguments = _joined(
        Inputs(q, k, v, mask, sinks, arrays=Arrays(*arrays)), ctx.options, wants_dmask
    )
    dq, dk, dv, dmask, dsinks = _gradients_op(grad, out, statistics, *arguments)
    if wants_dmask:
        dmask = _sum_to(dmask, (1, 1, 1, 1, *mask.shape)[-4:]).reshape(mask.shape).to(mask.dtype)
    if wants_dsinks:
        dsinks = _sum_to(dsinks, (1, dsinks.shape[1], 1)).flatten()
    optional = dmask if wants_dmask else None, dsinks if wants_dsinks else None
    return dq, dk, dv, *optional, *[None] * len(others)


@cached
def _attend_with_statistics(x: Inputs, options: Options, order: list[int]) -> tuple[Tensor, ...]:
    return _attend(*_joined(x, options, order))


class _Attention(torch.autograd.Function):
    """For plain tensors. With one result and few arguments, it spares the host."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        """It takes the five tensors of `x` that can have gradients, `x`, options and an order."""
        x, options, order = args[5:]
        out, statistics, _ = _attend_with_statistics(x, options, order)
        _keep(ctx, x, options, out, statistics)
        return out

    backward = staticmethod(_backward)


_attend_and_save = private.plain_apply(_Attention)


def _refuse_second_derivative(ctx: Any, *grads: Tensor) -> None:
    raise NotImplementedError(
        "sgemm-bi's attention has no second derivative. Write attention as matmul and softmax, "
        'which have one in the mode: in transformers, attn_implementation="eager"'
    )


_FORWARD = f"({_SCHEMA}, int[] order) -> (Tensor, Tensor, Tensor)"
_attend_op = quick_op("attention", _attend, _empty_results, _save, _backward, schema=_FORWARD)
_append_op = quick_op(
    "append_and_attend",
    _attend,
    _empty_results,
    schema=_FORWARD.replace("Tensor k, Tensor v", "Tensor(a!) k, Tensor(b!) v"),
    mutates=("k", "v"),
)
_gradients_op = quick_op(
    "attention_backward",
    _gradients,
    _empty_gradients,
    backward=_refuse_second_derivative,
    schema=f"(Tensor grad, Tensor out, Tensor statistics, {_SCHEMA}, bool wants_dmask) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)


def attend(
    x: Inputs,
    options: Options,
    order: list[int] | None = None,
    wants_lse: bool = True,
    draw_seed: Callable[[Tensor], Tensor] = dropout_seed,
) -> tuple[Tensor, Tensor | None]:
    """Gives the result and the log-sum-exp. New keys and values are first written to the cache."""
    if not 0 <= options.dropout <= 1:
        raise BadInputError(f"dropout_p is {options.dropout}, outside 0 to 1")
    if options.dropout:
        x = x.with_arrays(dropout_seed=draw_seed(x.q))
    order = order or BY_POSITION
    if not wants_lse and private.are_plain(*x[:-1], *x.arrays):
        if not needs_gradient(*x[:5]):
            return _attend_alone(x, options, order), None
        if x.new_k is None and not private.is_transforming():
            return _attend_and_save(*x[:5], x, options, order), None
    run = _attend_op if x.new_k is None else _append_op
    out, _, lse = run(*_joined(x, options, order))
    return out, lse
