#!/usr/bin/env python3
"""Times the installed sgemm_bi package beside stock PyTorch on a GPU, as a Markdown table."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import sgemm_bi
import torch
from torch import nn
from torch.nn import functional

Work = Callable[[], object]
# Some work, and whether it runs under the mode.
Contender = tuple[Work, bool]


def gpu_seconds(work: Work, repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000 / repeats


def host_seconds(work: Work, repeats: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - start) / repeats


def race(
    contenders: Mapping[str, Contender],
    repeats: int,
    clock: Callable[[Work, int], float] = gpu_seconds,
) -> dict[str, float]:
    """Medians of nine rounds, after one to warm up. The contenders take turns."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(10):
        for name, (work, under_mode) in contenders.items():
            with sgemm_bi.set_batch_invariant_mode(under_mode, strict=True):
                work()
                times[name].append(clock(work, repeats))
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def rows(case: str, times: dict[str, float]) -> Iterator[str]:
    for name, seconds in times.items():
        yield f"| {case} | {name} | {seconds * 1e6:.1f} | {times['stock'] / seconds:.2f} |"


def random(*shape: int, grad: bool = False) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=grad)


def mlp() -> Iterator[str]:
    up, down = nn.Linear(4096, 14336), nn.Linear(14336, 4096)
    stock = nn.Sequential(up, nn.GELU(), down).to("cuda", torch.bfloat16)
    ours = nn.Sequential(
        sgemm_bi.Linear.from_torch(up, True), nn.GELU(), sgemm_bi.Linear.from_torch(down, True)
    )
    x, dy = random(4096, 4096, grad=True), random(4096, 4096)

    def step(model: nn.Module) -> Work:
        return lambda: torch.autograd.grad(model(x), (x, *model.parameters()), dy)

    contenders = {
        "stock": (step(stock), False),
        "mode": (step(stock), True),
        "`Linear`": (step(ours), False),
    }
    return rows("MLP block, forward and backward", race(contenders, 10))


@torch.no_grad()
def host() -> Iterator[str]:
    x, w, bias = random(16, 256), random(256, 256), random(256)
    wide_bias = bias.float()
    contenders = {
        "stock": (lambda: functional.linear(x, w, bias), False),
        "mode": (lambda: functional.linear(x, w, bias), True),
        "`deterministic_linear`": (
            lambda: sgemm_bi.deterministic_linear(x, w, wide_bias, True),
            False,
        ),
    }
    return rows("Host time of one small call", race(contenders, 300, host_seconds))


def qr() -> Iterator[str]:
    sizes = [
        (1024, 32, 32),
        (256, 64, 64),
        (64, 128, 128),
        (16, 512, 512),
        (64, 1024, 32),
        (1, 4096, 4096),
        (1, 100000, 8),
    ]
    for size in sizes:
        a = torch.randn(size, device="cuda")
        contenders = {
            "stock": (partial(torch.linalg.qr, a), False),
            "`linalg.qr`": (partial(sgemm_bi.linalg.qr, a), False),
        }
        yield from rows("QR, {} of {} x {}".format(*size), race(contenders, 1))


SUITES: dict[str, Callable[[], Iterator[str]]] = {"mlp": mlp, "host": host, "qr": qr}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", action="append", choices=SUITES, help="by default all")
    names = parser.parse_args().suite or SUITES
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| Case | Run by | µs | Speed |\n|---|---|--:|--:|")
    for name in names:
        torch.manual_seed(0)
        for row in SUITES[name]():
            print(row, flush=True)


if __name__ == "__main__":
    main()
