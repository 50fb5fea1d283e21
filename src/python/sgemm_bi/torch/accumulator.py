"""Sums of gradients that do not depend on their order, or on the ranks that made them."""

from __future__ import annotations

import contextlib
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch import _ddp
from sgemm_bi.torch._core import private_distributed
from sgemm_bi.torch._core.checks import BadInputError, check_floating
from sgemm_bi.torch._core.sharded import is_sharded
from sgemm_bi.torch._ops.accumulate import Sums
from sgemm_bi.torch._ops.sharded_sums import Exchange, ShardedSums

_BUCKET = 1 << 24  # words in one all-reduce


def _batches(numbered: list[tuple[int, Tensor]], resolution: float) -> Iterator[Sums]:
    for _, run in itertools.groupby(numbered, lambda each: each[1].device):
        while batch := list(itertools.islice(run, _c.ACCUMULATE_TENSORS)):
            yield Sums(batch, resolution)


def _fsdp_members(parameters: Iterable[Tensor]) -> dict[int, tuple[Any, Any]]:
    """FSDP2's group and record of each that it shards, by id. It may be gathered just now."""
    wanted = set(map(id, parameters))
    return {
        id(form): (group, member)
        for group in private_distributed.fsdp_groups()
        for member in group.fsdp_params
        for form in (member.sharded_param, private_distributed.gathered_parameter(member))
        if id(form) in wanted and not member.is_dtensor
    }


class GradientAccumulator:
    """Sums gradients exactly, so the result is the same on any number of ranks and in any order.

    A unit is one backward pass. Call `add()` after each, and `finish()` on every rank before the
    optimiser's step. Gradients are rounded to multiples of `resolution`, a power of two, and
    added as int64, which takes 8 bytes for each element that requires a gradient.

    A parameter's gradient is NaN on every rank if a unit's was not finite, or if the units'
    largest magnitudes add up to `2**63 * resolution`. It is None if no unit had one.

    Under FSDP2 each rank sums its own shards, and all ranks run as many passes: see `idle()`.
    """

    def __init__(
        self,
        parameters: Tensor | Iterable[Tensor],
        group: dist.ProcessGroup | None = None,
        resolution: float = 2**-44,
    ) -> None:
        if not 2.0**-126 <= resolution <= 2.0**64 or math.frexp(resolution)[0] != 0.5:
            raise BadInputError(
                f"resolution is {resolution}, not a power of two from 2**-126 to 2**64"
            )
        distinct: dict[int, tuple[int, Tensor]] = {}
        for number, each in enumerate(
            [parameters] if isinstance(parameters, Tensor) else parameters
        ):
            if not isinstance(each, Tensor):
                raise TypeError(f"parameter {number} is a {type(each).__name__}, not a tensor")
            distinct.setdefault(id(each), (number, each))
        trained = [each for each in distinct.values() if each[1].requires_grad]
        if not trained:
            raise BadInputError("no parameter requires a gradient")
        members = _fsdp_members(each for _, each in trained)
        for number, each in trained:
            check_floating(f"parameter {number}", each)
            if (is_sharded(each) and id(each) not in members) or each.is_meta or not each.is_leaf:
                raise BadInputError(
                    f"parameter {number} is sharded by other means than FSDP2 alone, on the meta "
                    "device, or not a leaf"
                )
        self.group, self.resolution = group, resolution
        self._frozen = [each for each in distinct.values() if not each[1].requires_grad]
        whole = [each for each in trained if id(each[1]) not in members]
        self._batches, self._exchange = list(_batches(whole, resolution)), Exchange()
        groups: dict[Any, list[Any]] = {}
        for fsdp_group, member in members.values():
            groups.setdefault(fsdp_group, []).append(member)
        self._sharded = [ShardedSums(*each, resolution, self._exchange) for each in groups.items()]
        self._ranks_agree = False
        self._hold_back_ddp()

    def _hold_back_ddp(self) -> None:
        _ddp.leave_to(self, [each for batch in self._batches for each in batch.parameters])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._hold_back_ddp()

    def add(self) -> None:
        """Takes one unit's gradients from the parameters, and sets them to None."""
        for number, each in self._frozen:
            if each.requires_grad:
                raise BadInputError(f"parameter {number} was frozen when the accumulator was made")
        for batch, grads in [(each, each.gradients()) for each in self._batches]:
            batch.add(grads)
        self._end_pass()

    def _end_pass(self) -> None:
        self._exchange.settle()
        for each in self._sharded:
            each.has_sent = False

    @contextlib.contextmanager
    def idle(self) -> Iterator[None]:
        """A backward pass inside the block counts for nothing, and needs no `add()`.

        FSDP2 gathers weights in every pass. So a rank that has run out of units runs any input
        in here, for as long as other ranks have theirs.
        """
        self._exchange.is_idle = True
        try:
            yield
        finally:
            self._exchange.is_idle = False
        for batch in self._batches:
            for each in batch.parameters:
                each.grad = None
        self._end_pass()

    def finish(self) -> None:
        """Writes the sum over all ranks' units to `.grad`, and starts again from zero."""
        for batch in self._batches:
            batch.check_finishing()
        if any(each.has_sent for each in self._sharded):
            raise BadInputError("a backward pass has run since the last add(): call add() first")
        alone = not (dist.is_available() and dist.is_initialized())
        if self._batches and not alone:
            self._check_ranks()
        pending = [
            [dist.all_reduce(bucket, group=self.group, async_op=True) for bucket in buckets]
            for buckets in (() if alone else each.words.split(_BUCKET) for each in self._batches)
        ]
        with torch.no_grad():
            for batch, works in zip(self._batches, pending, strict=True):
                for work in works:
                    work.wait()
                batch.finish(alone)
            for each in self._sharded:
                each.finish()

    def _check_ranks(self) -> None:
        """Collectives of different sizes would hang or crash."""
        if self._ranks_agree:
            return
        if dist.get_rank(self.group) < 0:
            raise BadInputError("this rank is not in the accumulator's group")
        shapes = [[tuple(each.shape) for each in batch.parameters] for batch in self._batches]
        mark = zlib.crc32(repr((float(self.resolution), shapes)).encode())
        extremes = self._batches[0].words.new_tensor([mark, -mark])
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        if extremes.tolist() != [mark, -mark]:
            raise BadInputError("the ranks have different parameters or resolutions")
        self._ranks_agree = True
