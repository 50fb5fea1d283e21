"""Captures work in a CUDA graph, once a trial has shown that it can be."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._core import private
from sgemm_bi.transformers.pages import Unsuited

_aten = torch.ops.aten
_TO_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def _needs_the_host(operator: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> bool:
    if operator.overloadpacket in (_aten.index, _aten.index_put, _aten.index_put_):
        return any(each is not None and each.dtype == torch.bool for each in args[1])
    if operator is _aten.lift_fresh.default:  # a tensor of Python's numbers
        return tensors[0].is_cuda
    return kwargs.get("output_size") is None and not _TO_THE_HOST.isdisjoint(operator.tags)


class Trial(private.TorchDispatchMode):
    """Raises `Unsuited` at an operator that would fail a capture, or that a replay would miss."""

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in private.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if torch.Tag.nondeterministic_seeded in operator.tags:
            raise Unsuited(f"it draws random numbers, in {operator}")
        if _needs_the_host(operator, args, kwargs, tensors):
            raise Unsuited(f"it needs the host, in {operator}")
        result = operator(*args, **kwargs)
        results = [each for each in private.tree_leaves(result) if isinstance(each, Tensor)]
        copies = operator.overloadpacket in (_aten.copy_, _aten.index_put_)
        places = {each.device for each in tensors if each.ndim or copies or len(tensors) == 1}
        if len(places.union(each.device for each in results)) > 1:
            raise Unsuited(f"it moves a tensor between devices, in {operator}")
        return result


@contextlib.contextmanager
def without_kept_casts() -> Iterator[None]:
    """Autocast frees the weights that it has cast, and they would miss an optimiser's step.

    Turning its cache off would not do, since a trainer's wrapper of `forward` turns it on again.
    """
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()


_own_stream = functools.cache(torch.cuda.Stream)


def set_apart(size: int, device: torch.device) -> Tensor:
    """PyTorch keeps each stream's free blocks apart, until it runs out of memory.

    So the address that a graph holds comes back, unless training has needed the room meanwhile.
    """
    if device.type != "cuda":
        return torch.empty(size, dtype=torch.uint8, device=device)
    own, current = _own_stream(device), torch.cuda.current_stream(device)
    with torch.cuda.stream(own):
        memory = torch.empty(size, dtype=torch.uint8, device=device)
    current.wait_stream(own)
    memory.record_stream(current)
    return memory


def _record(graph: Any, work: Callable[[], Tensor]) -> Tensor:
    graph.capture_begin(capture_error_mode="thread_local")
    try:
        return work()
    finally:
        graph.capture_end()


def capture(work: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Gives a function that replays the work, whose result is the same tensor each time.

    `torch.cuda.graph` would also wait for the GPU, and empty the allocator's cache.
    """
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream(device)):
        try:
            result = _record(graph, work)
        except RuntimeError as error:
            # PyTorch's generator stays in a capture that has failed, until another one ends.
            _record(torch.cuda.CUDAGraph(), lambda: torch.zeros((), device=device))
            raise Unsuited(f"its capture failed: {error.__context__ or error}") from None

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay
