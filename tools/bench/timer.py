"""What a benchmark case is, and the one timer that measures it."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

import sgemm_bi
import torch

Work = Callable[[], object]

# graph: replays of a CUDA graph. gpu: eager calls, between events. wall: eager calls, until the
# device has finished. host: eager calls, without waiting for the device.
Clock = Literal["graph", "gpu", "wall", "host"]

# Of one timing, which repeats a shorter call. Eager calls need longer for the host to get ahead.
_LEAST_SECONDS: dict[Clock, float] = {"graph": 4e-3, "host": 4e-3, "gpu": 2e-2, "wall": 2e-2}
_MOST_CALLS = 300

mode = partial(sgemm_bi.set_batch_invariant_mode, strict=True, contract=2)


class Contender(NamedTuple):
    work: Work
    context: Callable[[], AbstractContextManager[Any]] = nullcontext


@dataclass
class Case:
    """A baseline's name starts with its kind, as in "eager" and "eager, without cuDNN"."""

    name: str
    clock: Clock
    ours: Contender | float  # or the seconds that it has taken already
    baselines: Mapping[str, Contender | float] = field(default_factory=dict)
    facts: dict[str, float] = field(default_factory=dict)  # more for the record
    rounds: int = 5


class Timing(NamedTuple):
    seconds: float  # of one call
    peak_bytes: int  # on a GPU, beyond what stays allocated


class Options(NamedTuple):
    device: str
    wants: Callable[[str], bool]  # takes a case's name, before anything costly is made for it
    baselines: bool


Suite = Callable[[Options], Iterator[Case]]


def beside_stock(name: str, clock: Clock, work: Work) -> Case:
    """The same call, in the mode and out of it."""
    return Case(name, clock, Contender(work, mode), {"stock": Contender(work)})


def random(
    *shape: int, dtype: torch.dtype = torch.bfloat16, device: str = "cuda", grad: bool = False
) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=grad)


def _repeat(work: Work, calls: int) -> None:
    for _ in range(calls):
        work()


def _seconds(work: Work, clock: Clock, device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    if clock in ("graph", "gpu"):
        first, last = (torch.Event(device, enable_timing=True) for _ in range(2))
        first.record()
        work()
        last.record()
        last.synchronize()
        return first.elapsed_time(last) / 1000
    synchronize()
    start = time.perf_counter()
    work()
    if clock == "wall":
        synchronize()
    return time.perf_counter() - start


class _Runner:
    """A contender that is warm, with as many calls as one timing needs."""

    def __init__(self, contender: Contender, clock: Clock, device: str) -> None:
        self.clock, self.device, self.peak_bytes = clock, device, 0
        self.warm_up, self.context = contender
        with self.context():
            contender.work()
            contender.work()  # compilers finish in the second call
            if device == "cuda":
                torch.cuda.reset_peak_memory_stats()
            once = _seconds(contender.work, "wall", device)
            if device == "cuda":
                self.peak_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            self.calls = max(min(int(_LEAST_SECONDS[clock] / once), _MOST_CALLS), 1)
            self.run: Work = partial(_repeat, contender.work, self.calls)
            if clock == "graph":
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
                    self.run()
                self.run, self.warm_up, self.context = graph.replay, graph.replay, nullcontext

    def time(self) -> float:
        with self.context():
            self.warm_up()  # entering the mode forgets its cached calls
            return _seconds(self.run, self.clock, self.device) / self.calls


def race(
    contenders: dict[str, Contender], clock: Clock, device: str, rounds: int
) -> dict[str, Timing]:
    """The median of each. They take turns, since a GPU's clock follows what it has just done."""
    runners = {name: _Runner(each, clock, device) for name, each in contenders.items()}
    turns = [{name: runner.time() for name, runner in runners.items()} for _ in range(rounds)]
    return {
        name: Timing(statistics.median(turn[name] for turn in turns), runner.peak_bytes)
        for name, runner in runners.items()
    }


def in_turns(works: Mapping[str, Work], rounds: int) -> dict[str, float]:
    """The median seconds of calls that are too long for `race`, after a round that warms up."""
    turns = [
        {name: _seconds(each, "wall", "cuda") for name, each in works.items()}
        for _ in range(rounds + 1)
    ]
    return {name: statistics.median(turn[name] for turn in turns[1:]) for name in works}
