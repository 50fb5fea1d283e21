"""Gives each shard of a DTensor its part of what the whole tensor would draw."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._aten.overrides import find_operator
from sgemm_bi.torch._core import private, private_dispatcher, private_distributed
from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._core.sharded import is_sharded
from sgemm_bi.torch._ops.random import drawing_at

# Each draws for every element of its first tensor.
_PACKETS = (
    "uniform_ normal_ normal bernoulli bernoulli_ random_ exponential_ cauchy_ log_normal_ "
    "geometric_ rand_like randn_like randint_like native_dropout"
)


def _positions(shape: tuple[int, ...], mesh: Any, placements: Any) -> Tensor | None:
    """Of this rank's elements in the whole tensor. None if it has them all."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    dims = [getattr(each, "dim", None) for each in placements]
    if all(dim is None or mesh.size(i) == 1 for i, dim in enumerate(dims)):
        return None
    found = torch.zeros((), dtype=torch.int64, device=mesh.device_type)
    for dim, size in enumerate(shape):
        places = torch.arange(size, device=found.device) * math.prod(shape[dim + 1 :])
        places = places.view([size if i == dim else 1 for i in range(len(shape))])
        along = [
            each if own == dim else Replicate() for each, own in zip(placements, dims, strict=True)
        ]
        found = found + distribute_tensor(places, mesh, along, src_data_rank=None).to_local()
    return found.contiguous()


def _draw(operator: Any, args: Any, kwargs: Any) -> Any:
    from torch.distributed.tensor import DTensor, Replicate

    tensors = [each for each in args if is_sharded(each)]
    whole = tensors[0]
    shape, mesh = torch.broadcast_shapes(*(each.shape for each in tensors)), whole.device_mesh
    in_place = private_dispatcher.is_mutable(operator)
    placements = [Replicate() if each.is_partial() else each for each in whole.placements]
    if in_place and tuple(placements) != whole.placements:
        raise BadInputError(f"{operator} cannot draw into a DTensor of partial sums")
    placements = placements if whole.shape == shape else [Replicate()] * mesh.ndim

    def local(each: Any) -> Any:
        if not is_sharded(each):
            return each
        each = each if each.shape == shape else each.expand(shape)
        return (
            each if each.placements == tuple(placements) else each.redistribute(mesh, placements)
        ).to_local()

    with torch.no_grad():
        parts = [local(each) for each in args]
        has_values = mesh.get_coordinate() is not None and not whole.to_local().is_meta
    with drawing_at(_positions(shape, mesh, placements) if has_values else None):
        results = operator(*parts, **kwargs)
    if in_place:
        return whole

    def joined(part: Tensor) -> Any:
        stride = torch.empty_permuted(shape, part.dim_order(), device="meta").stride()
        return DTensor.from_local(part, mesh, placements, shape=shape, stride=stride)

    return private.tree_map_only(Tensor, joined, results)


def _region(spec: Any, generator: object = None) -> AbstractContextManager[None]:
    return drawing_at(_positions(spec.shape, spec.mesh, spec.placements))


@contextlib.contextmanager
def drawing_by_global_position() -> Iterator[None]:
    """PyTorch's own way moves a CUDA generator's offset, which the mode's draws never read."""
    if not torch.distributed.is_available():
        yield
        return
    names = (name for each in _PACKETS.split() for name in private_dispatcher.overloads_of(each))
    operators = (
        each
        for each in map(find_operator, names)
        if each and not private_dispatcher.out_arguments(each)
    )
    with (
        private_distributed.handling_dtensors(dict.fromkeys(operators, _draw)),
        private_distributed.drawing_dtensors_in(_region),
    ):
        yield
