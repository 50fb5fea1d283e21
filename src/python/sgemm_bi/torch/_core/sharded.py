"""Runs the mode's composite operators on the local shards of DTensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._core import private_distributed
from sgemm_bi.torch._core.checks import BadInputError


def is_sharded(*tensors: Tensor | None) -> bool:
    # There is no DTensor before that import ends, which another thread may have begun.
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return any(isinstance(item, kind) for item in tensors)


def sharded_dims(tensor: Any) -> set[int]:
    """Counted from the end, as broadcasting does."""
    return {each.dim - tensor.ndim for each in tensor.placements if each.is_shard()}


def on_shards(
    run: Callable[..., Tensor], tensors: Sequence[Any], independent: Collection[int]
) -> Tensor:
    """The first tensor keeps its shards along `independent`, which counts from the end.

    The others follow it there, unless they are broadcast, and all else is gathered. The result
    must have the first tensor's sizes along those dimensions.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not all(item is None or isinstance(item, DTensor) for item in tensors):
        raise BadInputError("DTensors and plain tensors are mixed")
    first, mesh = tensors[0], tensors[0].device_mesh
    dims = [each.dim - first.ndim if type(each) is Shard else 0 for each in first.placements]
    dims = [dim if dim in independent else 0 for dim in dims]

    def placements(tensor: Tensor, if_broadcast: Any) -> list[Any]:
        def along(dim: int) -> Any:
            spans = -dim <= tensor.ndim and (tensor.shape[dim] > 1 or first.shape[dim] == 1)
            return Shard(dim + tensor.ndim) if spans else if_broadcast

        return [along(dim) if dim else Replicate() for dim in dims]

    def local(tensor: Any) -> Any:
        moved = tensor.redistribute(mesh, placements(tensor, Replicate()))
        return moved.to_local(grad_placements=placements(tensor, Partial()))

    result = run(*(None if item is None else local(item) for item in tensors))
    shape = [
        first.shape[dim] if dim in dims else result.shape[dim] for dim in range(-result.ndim, 0)
    ]
    whole = torch.empty_permuted(shape, result.dim_order(), device="meta")
    return DTensor.from_local(
        result, mesh, placements(whole, Replicate()), shape=whole.shape, stride=whole.stride()
    )


def row_counts(rows: int, ranks: int) -> list[int]:
    """Of each rank's shard, as `torch.chunk` cuts them."""
    most = -(-rows // ranks)
    return [max(min(most, rows - rank * most), 0) for rank in range(ranks)]


def row_group(tensor: Any) -> Any:
    """The ranks that share out a DTensor's rows, if it is sharded only so, as by FSDP2."""
    from torch.distributed.tensor import Shard

    placements = getattr(tensor, "placements", ())
    cut = [(i, each) for i, each in enumerate(placements) if not each.is_replicate()]
    if len(cut) != 1 or type(cut[0][1]) is not Shard or cut[0][1].dim:
        return None
    mesh = tensor.device_mesh
    return None if mesh.get_coordinate() is None else mesh.get_group(cut[0][0])


def first_row(tensor: Tensor) -> int:
    """Of this rank's shard of a plain tensor, or of one with a `row_group`."""
    group = row_group(tensor) if is_sharded(tensor) else None
    return 0 if group is None else sum(row_counts(len(tensor), group.size())[: group.rank()])


def whole(tensor: Any) -> Tensor:
    """Of a DTensor. Every rank must call it. Unlike `full_tensor`, it suits gloo on a GPU."""
    if (group := row_group(tensor)) is None:
        everything: Tensor = tensor.full_tensor()
        return everything
    local = private_distributed.local_part(tensor).detach().to(tensor.device_mesh.device_type)
    padded = local.new_zeros(row_counts(len(tensor), group.size())[0], *tensor.shape[1:])
    padded[: len(local)] = local
    gathered = padded.new_empty(group.size() * len(padded), *tensor.shape[1:])
    torch.distributed.all_gather_into_tensor(gathered, padded, group)
    return gathered[: len(tensor)]
