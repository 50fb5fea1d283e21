"""Gives a DTensor the norm of the whole tensor, so that clipping does not depend on the shards."""

from __future__ import annotations

import contextlib
import math
from contextlib import AbstractContextManager
from functools import partial, reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sgemm_bi.torch._core import private_distributed
from sgemm_bi.torch._core.sharded import is_sharded, on_shards, row_counts, row_group


def _on_one_rank(x: Any, group: Any, turn: int, norm: Any) -> Tensor:
    """A sum's branches interleave, so no shard holds one. The ranks take turns to gather."""
    local, ranks = private_distributed.local_part(x).flatten(), group.size()
    owner, row = turn % ranks, math.prod(x.shape[1:])
    is_mine = group.rank() == owner
    whole = local.new_empty(x.numel() * is_mine)
    coming = [rows * row * is_mine for rows in row_counts(len(x), ranks)]
    going = [len(local) * (rank == owner) for rank in range(ranks)]
    dist.all_to_all_single(whole, local, coming, going, group)
    result: Tensor = norm(whole if is_mine else whole.new_ones(1))
    dist.broadcast(result, group=group, group_src=owner)
    return result


def _norm(
    x: Any,
    order: float = 2,
    dim: Any = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
    turn: int = 0,
) -> Any:
    from torch.distributed.tensor import DTensor, Replicate

    norm = partial(torch.linalg.vector_norm, ord=order, dtype=dtype)
    if not is_sharded(x):
        return norm(x)
    dims = [each % x.ndim - x.ndim for each in dim or range(x.ndim)] if x.ndim else []
    if len(dims) == x.ndim and (group := row_group(x)) is not None:
        whole = _on_one_rank(x, group, turn, norm).view([1] * x.ndim * keepdim)
        return DTensor.from_local(whole, x.device_mesh, [Replicate()] * x.device_mesh.ndim)
    kept = set(range(-x.ndim, 0)) - set(dims)
    result = on_shards(partial(norm, dim=dim, keepdim=True), [x], kept)
    return result if keepdim else reduce(Tensor.squeeze, sorted(dims), result)


def _one(operator: Any, args: Any, kwargs: Any) -> Any:
    return _norm(args[0].detach(), *args[1:], **kwargs)


def _norms(tensors: list[Any], order: float = 2, dtype: Any = None) -> list[Any]:
    return [_norm(x.detach(), order, dtype=dtype, turn=turn) for turn, x in enumerate(tensors)]


def _each(operator: Any, args: Any, kwargs: Any) -> Any:
    return _norms(*args, **kwargs)


def norms_of_whole_tensors() -> AbstractContextManager[Any]:
    if not dist.is_available():
        return contextlib.nullcontext()
    each = getattr(torch.ops.aten, private_distributed.FOREACH_NORM).Scalar
    handlers = {torch.ops.aten.linalg_vector_norm.default: _one, each: _each}
    return private_distributed.handling_dtensors(handlers)
