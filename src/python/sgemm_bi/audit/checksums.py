"""Checksums of weights and data, computed where they lie. Shards give that of the whole tensor."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sgemm_bi.torch._core import private_distributed
from sgemm_bi.torch._core.sharded import first_row, is_sharded, row_group
from sgemm_bi.torch._ops.checksums import checksums

# vLLM adds this to a unit, and `generate` does not.
_UNCHECKED = "sampling_per_token_logps"


def _in_hex(sums: Tensor) -> list[str]:
    return [f"{each % 2**64:016x}" for each in sums.tolist()]


class Checksums:
    """Of tensors that change in place. With DTensors, every rank must call it."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = tensors
        sharded = [each for each in tensors if is_sharded(each)]
        self._group = row_group(sharded[0]) if sharded else None
        self._device = sharded[0].device_mesh.device_type if sharded else None  # type: ignore[attr-defined]
        self._firsts = [
            first_row(each) * math.prod(each.shape[1:]) * each.itemsize for each in tensors
        ]
        self._places: dict[torch.device, list[int]] = {}
        for place, each in enumerate(tensors):
            if is_sharded(each) or self._group is None or not self._group.rank():
                self._places.setdefault(private_distributed.local_part(each).device, []).append(
                    place
                )

    def start(self) -> list[Tensor]:
        """Does not wait for a GPU."""
        return [
            checksums(
                [private_distributed.local_part(self._tensors[each]) for each in places],
                [self._firsts[each] for each in places],
            )
            for places in self._places.values()
        ]

    def read(self, started: list[Tensor] | None = None) -> list[str]:
        sums = torch.zeros(len(self._tensors), dtype=torch.int64)
        for places, found in zip(self._places.values(), started or self.start(), strict=True):
            sums[places] = found.cpu()
        if self._group is not None:
            sums = sums.to(self._device)
            dist.all_reduce(sums, group=self._group)
        return _in_hex(sums)


def checksums_of(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    return dict(zip(tensors, Checksums(list(tensors.values())).read(), strict=True))


class DataChecksums:
    """Of a unit's tensors and their shapes."""

    def __init__(self, inputs: Mapping[str, Any]) -> None:
        tensors = {name: each for name, each in inputs.items() if isinstance(each, Tensor)}
        tensors.pop(_UNCHECKED, None)
        self._forms = {name: f"{each.dtype}{list(each.shape)}" for name, each in tensors.items()}
        self._checksums = Checksums(list(tensors.values()))
        self._started = self._checksums.start()

    def read(self) -> dict[str, str]:
        sums = self._checksums.read(self._started)
        return {
            name: hashlib.sha256(f"{form}{each}".encode()).hexdigest()[:16]
            for (name, form), each in zip(self._forms.items(), sums, strict=True)
        }
