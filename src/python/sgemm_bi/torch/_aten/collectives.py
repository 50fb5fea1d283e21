"""All-reduces and reduce-scatters of floats, which combine the ranks' values in rank order.

The backend only moves bytes: an all-to-all brings each rank its share of every tensor.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sgemm_bi.torch._aten.overrides import ALL_DEVICES, Override, is_ordinary, require_real_type
from sgemm_bi.torch._core import private_distributed
from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.settings import Settings

_COMBINE: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
}

_own_stream = functools.cache(torch.cuda.Stream)


class _Reduction:
    def __init__(self, tensors: Sequence[Tensor], group: Any, operation: Any) -> None:
        for each in tensors:
            require_real_type(each.dtype)
            if not is_ordinary(each):
                raise NotCovered if each.is_meta else NotCovered("a sparse or other special tensor")
        self.group = dist.ProcessGroup.unbox(group)
        self.name = dist.ReduceOp.RedOpType(operation.op()).name
        self.ranks, self.tensors = self.group.size(), tensors
        if self.name not in _COMBINE:
            raise NotCovered(f"ReduceOp.{self.name}")
        if self.group in private_distributed.coalescing:
            raise NotCovered("a backend that is coalescing its collectives")

    def share_of(self, whole: Tensor) -> Tensor:
        """This rank's, of a tensor with equal shares."""
        parts = whole.new_empty(self.ranks, whole.numel() // self.ranks)
        dist.all_to_all_single(parts, whole.contiguous().view_as(parts), group=self.group)
        first = parts[0].to(torch.promote_types(whole.dtype, torch.float32))
        total = functools.reduce(_COMBINE[self.name], parts[1:], first)
        return (total / self.ranks if self.name == "AVG" else total).to(whole.dtype)

    def scatter(self, out: Tensor, whole: Tensor) -> None:
        if (whole.numel(), whole.dtype) != (self.ranks * out.numel(), out.dtype):
            raise BadInputError(
                f"a reduce-scatter of {whole.numel()} x {whole.dtype} over {self.ranks} ranks "
                f"cannot give {out.numel()} x {out.dtype}"
            )
        out.copy_(self.share_of(whole).view_as(out))

    def everywhere(self, tensor: Tensor) -> Tensor:
        flat, padding = tensor.flatten(), -tensor.numel() % self.ranks
        flat = torch.nn.functional.pad(flat, (0, padding)) if padding else flat
        gathered = flat.new_empty(len(flat))
        dist.all_gather_into_tensor(gathered, self.share_of(flat), self.group)
        return gathered[: tensor.numel()].view_as(tensor)

    @contextlib.contextmanager
    def running(self, results: Any, async_op: bool = True, *unused: Any) -> Iterator[Any]:
        """Gives the handle of the block's work, which on a GPU may overlap with the caller's."""
        device = self.tensors[0].device
        overlaps = async_op and device.type == "cuda"
        future: torch.futures.Future[Any] = torch.futures.Future(devices=[device] * overlaps)
        with torch.no_grad(), contextlib.ExitStack() as stack:
            if overlaps:
                stream = _own_stream(device)
                stream.wait_stream(torch.cuda.current_stream(device))
                for each in self.tensors:
                    each.record_stream(stream)
                stack.enter_context(torch.cuda.stream(stream))
            yield private_distributed.work_of(future)
            future.set_result(results)


def _check_single(tensors: Sequence[Any]) -> None:
    if len(tensors) != 1 and any(each.is_floating_point() for each in tensors):
        raise NotCovered("several tensors from one rank")


def _all_reduce_each(
    settings: Settings, tensors: list[Tensor], group: Any, operation: Any, *rest: Any
) -> Any:
    reduction = _Reduction(tensors, group, operation)
    with reduction.running(tensors, *rest) as work:
        for each in tensors:
            each.copy_(reduction.everywhere(each))
    return work


def _all_reduce(
    settings: Settings, tensors: list[Tensor], group: Any, operation: Any, indices: Any, *rest: Any
) -> Any:
    _check_single(tensors)
    return tensors, _all_reduce_each(settings, tensors, group, operation, *rest)


def _reduce(
    settings: Settings, tensors: list[Tensor], group: Any, operation: Any, root: int, *rest: Any
) -> Any:
    _check_single(tensors)
    reduction = _Reduction(tensors, group, operation)
    with reduction.running(tensors, *rest[1:]) as work:
        total = reduction.everywhere(tensors[0])
        if reduction.group.rank() == root:
            tensors[0].copy_(total)
    return work


def _scatter_each(
    settings: Settings,
    outs: list[Tensor],
    wholes: list[Tensor],
    group: Any,
    operation: Any,
    *rest: Any,
) -> Any:
    reduction = _Reduction([*outs, *wholes], group, operation)
    with reduction.running(outs, *rest) as work:
        for out, whole in zip(outs, wholes, strict=True):
            reduction.scatter(out, whole)
    return work


def _scatter_tensor(settings: Settings, out: Tensor, whole: Tensor, *rest: Any) -> Any:
    return out, _scatter_each(settings, [out], [whole], *rest)


def _scatter_list(
    settings: Settings,
    outs: list[Tensor],
    lists: list[list[Tensor]],
    group: Any,
    operation: Any,
    *rest: Any,
) -> Any:
    """The parts may differ in size."""
    _check_single(outs)
    out, parts = outs[0], lists[0]
    reduction = _Reduction([out, *parts], group, operation)
    if len(parts) != reduction.ranks or parts[reduction.group.rank()].numel() != out.numel():
        raise BadInputError("a reduce-scatter needs a tensor for each rank, of its output's size")
    with reduction.running(outs, *rest) as work:
        whole = torch.nn.utils.rnn.pad_sequence([each.flatten() for each in parts], True)
        out.copy_(reduction.share_of(whole)[: out.numel()].view_as(out))
    return outs, work


def overrides() -> Iterator[Override]:
    runs: dict[str, Callable[..., Any]] = {
        "allreduce_": _all_reduce,
        "allreduce_coalesced_": _all_reduce_each,
        "reduce_": _reduce,
        "reduce_scatter_": _scatter_list,
        "reduce_scatter_tensor_coalesced_": _scatter_each,
        private_distributed.REDUCE_SCATTER: _scatter_tensor,
    }
    # Not at the devices' keys: a backend's threads need the GIL, and it may wait for them.
    for name, run in runs.items():
        yield Override(f"c10d::{name}", run, keys=(ALL_DEVICES,), traced=False)
