"""Exact sums of the gradients of one of FSDP2's groups. Each rank sums its own shards.

A unit's gradients are taken before FSDP2 would reduce them, and an all-to-all brings each rank
its shards of them. They are added when the next group is ready, so the backward pass goes on.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core import private_distributed
from sgemm_bi.torch._core.checks import DTYPES, BadInputError
from sgemm_bi.torch._ops.accumulate import Words


class Exchange:
    """What the groups of one accumulator share."""

    def __init__(self) -> None:
        self.is_idle = False  # this rank's pass only keeps the others company
        self.under_way: list[tuple[ShardedSums, _Delivery]] = []

    def settle(self) -> None:
        while self.under_way:
            sums, delivery = self.under_way.pop()
            sums.receive(delivery)


class _Place(NamedTuple):
    """Of a parameter's shard, in a tensor with a row from each rank."""

    rows: Tensor
    column: int


class _Delivery(NamedTuple):
    works: list[Any]
    places: dict[int, _Place]  # by the parameter's place in the group
    sent: list[Tensor]


class ShardedSums:
    """`members` are FSDP2's records of the parameters."""

    def __init__(
        self, group: Any, members: Sequence[Any], resolution: float, exchange: Exchange
    ) -> None:
        self.members, self.exchange = members, exchange
        self.peers = group.mesh_info.shard_process_group
        self.replicas = getattr(group.mesh_info, "replicate_process_group", None)
        shards = [private_distributed.local_part(each.sharded_param) for each in members]
        self.device, most = shards[0].device, _c.ACCUMULATE_TENSORS
        self.batches = {
            first: Words(
                [each.numel() for each in shards[first : first + most]], self.device, resolution
            )
            for first in range(0, len(shards), most)
        }
        self.has_sent = False  # since the last add()
        # For each pass: what the ranks' shards add to the bounds, and which gradients this had.
        self._rounds: list[tuple[Tensor, list[bool]]] = []
        private_distributed.before_reducing(group, self._send)

    def _as_rows(self, index: int, grad: Tensor | None, dtype: torch.dtype) -> Tensor:
        """With the ranks' shards below each other."""
        member = self.members[index]
        if grad is None:
            whole = private_distributed.gathered_parameter(member)
            grad = whole.new_zeros(whole.shape)
        dim = member.fsdp_placement.dim
        return (torch.cat(grad.chunk(self.peers.size(), dim)) if dim else grad).to(dtype)

    @torch.no_grad()
    def _send(self) -> None:
        wholes = [private_distributed.gathered_parameter(each) for each in self.members]
        grads = [None if each is None else each.grad for each in wholes]
        if all(each is None for each in grads):
            return
        if self.has_sent:
            raise BadInputError(
                "a layer got gradients twice since the last add(). Under FSDP2, call add() after "
                "each backward pass, and checkpoint a shared layer with use_reentrant=False. "
                "To train without the GradientAccumulator, delete it"
            )
        self.exchange.settle()
        by_type: dict[torch.dtype, list[int]] = {}
        for index, each in enumerate(wholes):
            each.grad = None
            by_type.setdefault(each.grad_dtype or each.dtype, []).append(index)
        grads = [None] * len(grads) if self.exchange.is_idle else grads
        ranks, delivery = self.peers.size(), _Delivery([], {}, [])
        for dtype, indices in by_type.items():
            parts = [self._as_rows(index, grads[index], dtype) for index in indices]
            sent = private_distributed.chunks_side_by_side(parts, ranks)
            rows = torch.empty_like(sent) if ranks > 1 else sent
            if ranks > 1:
                delivery.works.append(
                    dist.all_to_all_single(rows, sent, group=self.peers, async_op=True)
                )
                delivery.sent.append(sent)
            widths = (-(-len(each) // ranks) * math.prod(each.shape[1:]) for each in parts)
            for index, column in zip(
                indices, itertools.accumulate(widths, initial=0), strict=False
            ):
                delivery.places[index] = _Place(rows, column)
        bounds = torch.zeros(ranks, len(grads), 2, dtype=torch.int64, device=self.device)
        self._rounds.append((bounds, [each is not None for each in grads]))
        self.exchange.under_way.append((self, delivery))
        self.has_sent = True

    def receive(self, delivery: _Delivery) -> None:
        for work in delivery.works:
            work.wait()
        # Parameters that are offloaded have their sums on the CPU too.
        moved = {
            rows: rows.to(self.device) for rows in {each.rows for each in delivery.places.values()}
        }
        bounds = self._rounds[-1][0]
        for first, words in self.batches.items():
            places = [delivery.places[first + i] for i in range(len(words.counts))]
            dtypes = [DTYPES[rows.dtype] for rows, _ in places]
            for rank in range(len(bounds)):
                addresses = [
                    moved[rows].data_ptr() + (rank * rows.shape[1] + column) * rows.itemsize
                    for rows, column in places
                ]
                words.run(_c.accumulate, addresses, dtypes, bounds[rank, first:].data_ptr())

    def _whole_bounds(self) -> Tensor:
        """As one rank would find them: a gradient's largest magnitude is that of one shard."""
        if not self._rounds:
            return torch.zeros(len(self.members), dtype=torch.int64, device=self.device)
        added = torch.stack([bounds[..., 0] for bounds, _ in self._rounds])
        had = torch.zeros_like(added)
        had[:, self.peers.rank()] = torch.tensor([each for _, each in self._rounds])
        both = torch.stack([added, had])
        dist.all_reduce(both, dist.ReduceOp.MAX, self.peers)
        return (both[0] * both[1]).sum((0, 1))

    def finish(self) -> None:
        bounds = self._whole_bounds()
        used_all = (
            all(map(any, zip(*(had for _, had in self._rounds), strict=True))) and self._rounds
        )
        self._rounds = []
        for first, words in self.batches.items():
            members = self.members[first : first + len(words.counts)]
            words.bounds.copy_(bounds[first : first + len(members)])
            if self.replicas is not None:
                dist.all_reduce(words.words, group=self.replicas)
            used = [True] * len(members) if used_all else words.bounds.tolist()
            grads = [
                torch.empty_like(private_distributed.local_part(each.sharded_param))
                if wanted
                else None
                for each, wanted in zip(members, used, strict=True)
            ]
            words.run_on(_c.accumulate_finish, grads)
            for each, grad in zip(members, grads, strict=True):
                each.sharded_param.grad = None if grad is None else each.to_sharded_dtensor(grad)
