"""Clips gradients by a norm that FSDP2's shards can compute without gathering them."""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from sgemm_bi.torch._aten.statistics import sum_of_squares
from sgemm_bi.torch._core import private_distributed
from sgemm_bi.torch._core.cached_calls import cached
from sgemm_bi.torch._core.sharded import first_row, is_sharded, row_group


@cached
def _squares_by_row(x: Tensor) -> Tensor:
    return sum_of_squares(x.flatten(1) if x.ndim > 1 else x.reshape(-1, 1), [1])


def _norm(grads: list[Tensor], device: torch.device) -> Tensor:
    """The squares are summed in each row of each gradient, and then all those sums, in float32."""
    group = next((row_group(each) for each in grads if is_sharded(each)), None)
    parts = []
    for grad in grads:
        local = private_distributed.local_part(grad)
        sums = _squares_by_row(local).to(device)
        if is_sharded(grad):
            first = first_row(grad)
            sums = torch.nn.functional.pad(sums, (first, len(grad) - first - len(sums)))
        elif group is not None and group.rank():
            sums.zero_()
        parts.append(sums)
    whole = torch.cat(parts)
    if group is not None:  # one rank has each
        dist.all_reduce(whole.view(torch.int32), group=group)
    return whole.sum().sqrt()


@torch.no_grad()
def clip(parameters: Iterable[Tensor], most: float, device: torch.device) -> Tensor:
    """Gives the norm that they had."""
    grads = [each.grad for each in parameters if each.grad is not None]
    if not grads:
        return torch.zeros((), device=device)
    norm = _norm(grads, device)
    if most < float("inf"):
        factor = (most / (norm + 1e-6)).clamp(max=1)
        alike: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for each in map(private_distributed.local_part, grads):
            alike.setdefault((each.device, each.dtype), []).append(each)
        for (place, dtype), tensors in alike.items():
            private_distributed.scale_all(tensors, factor.to(place, dtype))
    return norm
