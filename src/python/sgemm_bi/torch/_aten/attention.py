"""The mode's override of `scaled_dot_product_attention`."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend

from sgemm_bi import _c
from sgemm_bi.torch._aten.overrides import Override, require_ordinary
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._core.sharded import is_sharded, on_shards, sharded_dims
from sgemm_bi.torch._ops.attention import Inputs, Options, attend, check_mask, modes_dropout_seed


def _holds(condition: Any) -> bool:
    """Of sizes that may be symbolic, without making the compiled code depend on it."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def _require_covered(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    require_ordinary(q, k, v, mask)
    if min(q.dim(), k.dim(), v.dim()) < 2:
        raise NotCovered  # for PyTorch to refuse
    if q.shape[-1] == 0 or max(q.shape[-1], v.shape[-1]) > _c.ATTENTION_MAX_DEPTH:
        raise NotCovered(f"a head_dim outside 1 to {_c.ATTENTION_MAX_DEPTH}")


def _order_of_stock(q: Tensor, *args: Any, **kwargs: Any) -> list[int] | None:
    """How the kernel that PyTorch would pick lays out its result, on which views of it rely."""
    strides = (0, *q.stride())[-4:]
    # Decoding has no time to ask, and no need.
    if _holds(q.shape[-2] == 1) and _holds(strides[0] >= strides[1]):
        return None
    try:
        backend = private.attention_backend(q, *args, **kwargs)
    except RuntimeError:  # the user has turned off every kernel that could run
        return None
    if backend == SDPBackend.MATH.value:
        return [0, 1, 2, 3]
    if backend == SDPBackend.EFFICIENT_ATTENTION.value:
        return None
    order = [0, 1, 2]  # that of q
    for i in (0, 1, 0):
        outer, inner = strides[order[i]], strides[order[i + 1]]
        if 0 < outer < inner:
            order[i : i + 2] = order[i + 1], order[i]
    return [*order, 3]


def _on_shards(
    run: Callable[..., Tensor], q: Any, k: Tensor, v: Tensor, mask: Tensor | None
) -> Tensor:
    if any(is_sharded(item) and -2 in sharded_dims(item) for item in (k, v)):
        raise NotCovered("keys that are sharded by position")  # perhaps out of order
    independent = set(range(-q.ndim, -3))
    if min(q.ndim, k.ndim, v.ndim) > 2 and is_sharded(q):
        ways = math.prod(
            q.device_mesh.size(i)
            for i, each in enumerate(q.placements)
            if each.is_shard(q.ndim - 3)
        )
        heads = {item.shape[-3] for item in (q, k, v)}
        independent |= {-3} if len(heads) == 1 or not any(each % ways for each in heads) else set()
    return on_shards(run, (q, k, v, mask), {dim for dim in independent if q.shape[dim] > 1})


def _sdpa(
    settings: Settings,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    _require_covered(q, k, v, mask)
    if is_sharded(q, k, v, mask):
        run = partial(
            _sdpa, settings, dropout=dropout, causal=causal, scale=scale, enable_gqa=enable_gqa
        )
        # Dropout counts sequences and heads from 0, so each rank must have them all.
        return on_shards(run, (q, k, v, mask), ()) if dropout else _on_shards(run, q, k, v, mask)
    factor = 1 / math.sqrt(q.shape[-1]) if scale is None else scale

    def run_op(
        q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, order: list[int] | None
    ) -> Tensor:
        if not v.shape[3]:  # the kernels need a column, which is then cut off
            return run_op(q, k, functional.pad(v, (0, 1)), mask, order)[..., :0]
        options = Options(factor, causal, dropout=dropout, tensor_cores=settings.tensor_cores)
        return attend(Inputs(q, k, v, mask), options, order, False, modes_dropout_seed)[0]

    if (
        q.dim() == k.dim() == v.dim() == 4
        and q.shape[0] == k.shape[0]
        and k.shape[:2] == v.shape[:2]
        and (enable_gqa or q.shape[1] == k.shape[1])
    ):
        order = _order_of_stock(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)
        return run_op(q, k, v, mask, order)

    # Any other rank, and dimensions that broadcast.
    order = [0, 1, 2, 3]
    if q.dim() == k.dim() == v.dim() == 3:  # for which a newer PyTorch has fused kernels
        order = _order_of_stock(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)
    rank, given = max(q.dim(), k.dim(), v.dim()), [list(item.shape) for item in (q, k, v)]
    q, k, v = (item[(None,) * (max(rank, 3) - item.dim())] for item in (q, k, v))
    if enable_gqa and min(k.shape[-3], v.shape[-3]) > 1 and k.shape[-3] != v.shape[-3]:
        common = math.lcm(k.shape[-3], v.shape[-3])
        k, v = (item.repeat_interleave(common // item.shape[-3], -3) for item in (k, v))
    try:
        batch = torch.broadcast_shapes(*(item.shape[:-3] for item in (q, k, v)))
        (num_kv_heads,) = torch.broadcast_shapes(k.shape[-3:-2], v.shape[-3:-2])
        (heads,) = (
            q.shape[-3:-2] if enable_gqa else torch.broadcast_shapes(q.shape[-3:-2], [num_kv_heads])
        )
    except RuntimeError:
        raise BadInputError(
            f"q, k and v are {given}, whose batches or heads do not match "
            f"with enable_gqa={enable_gqa}"
        ) from None

    def flat(item: Tensor, *shape: int) -> Tensor:
        return item.expand(*batch, *shape).reshape(math.prod(batch), *shape)

    if mask is not None:
        scores = heads, q.shape[-2], k.shape[-2]
        check_mask(mask, q, (*batch, *scores))
        mask = flat(mask, *(1, 1, 1, *mask.shape)[-3:])
    keys, values = (flat(item, num_kv_heads, *item.shape[-2:]) for item in (k, v))
    out = run_op(flat(q, heads, *q.shape[-2:]), keys, values, mask, order)
    return out.reshape((*batch, *out.shape[1:])[-rank:])


def overrides() -> Iterator[Override]:
    yield Override("scaled_dot_product_attention", _sdpa, composite=True, cached=True)
