"""Runs the mode's composite operators on the local shards of DTensors."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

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
