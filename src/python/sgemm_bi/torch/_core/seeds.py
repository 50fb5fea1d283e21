"""The seed of each random call: drawn from a generator, or at each replay of a CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Generator, Tensor

from sgemm_bi.torch._core import private, private_dispatcher
from sgemm_bi.torch._core.cached_calls import Seed
from sgemm_bi.torch._core.reports import NotCovered

_OFFSET_STEP = 4  # the least that a CUDA generator can advance
_MOST_TWINS, _MOST_SKIPPED = 256, 1 << 20
_MOST_IN_GRAPH = 1 << 14

# CPU generators in the states of the CUDA generators that were used last, by seed and offset.
_twins: dict[tuple[int, int], Generator] = {}
_drawing = threading.Lock()

# PyTorch's own kernel, taken before the mode can have replaced it.
_stock_random = functools.partial(
    private_dispatcher.computed_kernel(torch.ops.aten.random_.default, "CPU").call_boxed,
    torch.DispatchKeySet(torch.DispatchKey.CPU),
)


class _Scratch(threading.local):
    def __init__(self) -> None:
        with private.without_modes():
            self.number = torch.empty((), dtype=torch.int64, device="cpu")


_scratch = _Scratch()


def _twin_of(seed: int, offset: int) -> Generator:
    if (seed, offset) in _twins:
        return _twins.pop((seed, offset))
    twin, draws = Generator().manual_seed(seed), offset // _OFFSET_STEP
    for done in range(0, draws, _MOST_SKIPPED):
        count = min(draws - done, _MOST_SKIPPED)
        _stock_random(torch.empty(count, dtype=torch.int64, device="cpu"), generator=twin)
    return twin


def _draw(generator: Generator | None) -> int:
    """PyTorch's own draw on a CPU. A CUDA generator gives what a CPU one with its seed would."""
    number = _scratch.number
    if generator is None:
        return int(_stock_random(number))
    if generator.device.type == "cpu":
        return int(_stock_random(number, generator=generator))
    with _drawing:
        seed, offset = generator.initial_seed(), generator.get_offset()
        twin = _twin_of(seed, offset)
        _stock_random(number, generator=twin)
        generator.set_offset(offset + _OFFSET_STEP)
        _twins[seed, offset + _OFFSET_STEP] = twin
        if len(_twins) > _MOST_TWINS:
            del _twins[next(iter(_twins))]
    return int(number)


class _GraphSeeds:
    """Takes the place of a graph's `replay`, and first draws the seeds that eager calls would."""

    def __init__(self, graph: Any) -> None:
        self.graph = weakref.ref(graph)
        self.generators: list[Generator | None] = []
        # Memory from inside the capture might be one that earlier kernels write at each replay.
        self.seeds = torch.empty(_MOST_IN_GRAPH, dtype=torch.int64, device="cuda")

    def add(self, generator: Generator | None) -> Tensor:
        if len(self.generators) == _MOST_IN_GRAPH:
            raise NotCovered(f"more than {_MOST_IN_GRAPH} draws in a CUDA graph")
        vars(self.graph())["replay"] = self
        self.generators.append(generator)
        return self.seeds[len(self.generators) - 1]

    def __call__(self) -> None:
        drawn = torch.tensor([_draw(each) for each in self.generators], device="cpu")
        with torch.inference_mode():
            self.seeds[: len(drawn)].copy_(drawn, non_blocking=True)
        graph: Any = self.graph()
        type(graph).replay(graph)


_capturing: dict[int, _GraphSeeds] = {}  # by GPU


@contextlib.contextmanager
def watching_captures() -> Iterator[None]:
    kind = torch.cuda.CUDAGraph
    begin, end = kind.capture_begin, kind.capture_end

    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        vars(graph).pop("replay", None)
        _capturing[torch.cuda.current_device()] = _GraphSeeds(graph)
        begin(graph, *args, **kwargs)

    def capture_end(graph: Any) -> None:
        _capturing.pop(torch.cuda.current_device(), None)
        end(graph)

    with private.replaced(kind, capture_begin=capture_begin, capture_end=capture_end):
        yield


def next_seed(beside: Tensor, generator: Generator | None) -> Seed | Tensor:
    """In a capture, it is a tensor that has no value until a replay."""
    if not (beside.is_cuda and torch.cuda.is_current_stream_capturing()):
        return Seed(_draw(generator))
    if beside.get_device() not in _capturing:
        raise NotCovered("a CUDA graph capture that began outside the mode")
    return _capturing[beside.get_device()].add(generator)
