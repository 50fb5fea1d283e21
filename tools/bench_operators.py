#!/usr/bin/env python3
"""Times the mode's operators beside PyTorch's own, in eager mode.

The first time includes the host's. The second, on a GPU, is of calls that were queued beforehand.

Usage: bench_operators.py [cuda | cpu] [GROUP]...
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import sgemm_bi
import torch
from torch.nn import functional

Tensor = torch.Tensor
Work = Callable[[], object]
Cases = Iterator[tuple[str, Work]]

DEVICE = sys.argv[1] if len(sys.argv) > 1 else "cuda"
SHRINK = 1 if DEVICE == "cuda" else 64  # a CPU gets that many times fewer rows
CALLS = 10
BF16, F32 = torch.bfloat16, torch.float32


def wall_seconds(work: Work) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        work()
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter() - start


def gpu_seconds(work: Work) -> float:
    start, end = (torch.Event(DEVICE, enable_timing=True) for _ in range(2))
    torch.cuda._sleep(40_000_000)  # cycles, in which the host gets ahead
    start.record()
    for _ in range(CALLS):
        work()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3


CLOCKS = [wall_seconds, gpu_seconds] if DEVICE == "cuda" else [wall_seconds]


def seconds(work: Work) -> list[float]:
    """Of one call by each clock, in the best of five runs."""
    return [min(clock(work) for _ in range(5)) / CALLS for clock in CLOCKS]


def randn(*shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=True)


def passes(name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Cases:
    grad = torch.randn_like(function(*inputs))
    label = f"{name} {list(inputs[0].shape)} {str(inputs[0].dtype)[6:]}"
    yield f"{label}, forward", lambda: function(*inputs)
    yield f"{label}, both", lambda: torch.autograd.grad(function(*inputs), inputs, grad)


def norms() -> Cases:
    for rows, width, dtype in (131072, 768, BF16), (32768, 4096, BF16), (16384, 4096, F32):
        x, weight, bias = (
            randn(*shape, dtype=dtype) for shape in ((rows // SHRINK, width), [width], [width])
        )
        yield from passes("rms_norm", lambda x, w: functional.rms_norm(x, w.shape, w), x, weight)
        yield from passes(
            "layer_norm", lambda x, w, b: functional.layer_norm(x, w.shape, w, b), x, weight, bias
        )
        yield from passes("softmax", lambda x: x.softmax(-1), x)
    for width, dtype in (50257, F32), (128256, BF16):
        yield from passes(
            "log_softmax", lambda x: x.log_softmax(-1), randn(2048 // SHRINK, width, dtype=dtype)
        )


def steps() -> Cases:
    x, tokens = randn(8192 // SHRINK, 14336), 8192 // SHRINK
    yield from passes("silu", functional.silu, x)
    yield from passes("gelu", functional.gelu, x)
    yield from passes("gelu (tanh)", partial(functional.gelu, approximate="tanh"), x)
    table = randn(131072 // SHRINK, 4096)
    index = torch.randint(len(table), (tokens,), device=DEVICE)
    for name, each in ("embedding", index), ("embedding, half padding", index * (index % 2)):
        yield list(passes(name, partial(functional.embedding, each), table))[1]
    labels = torch.randint(32000, (tokens,), device=DEVICE)
    yield from passes(
        "cross_entropy",
        partial(functional.cross_entropy, target=labels),
        randn(tokens, 32000, dtype=F32),
    )
    weights = [randn(4096 // SHRINK, 4096, dtype=F32) for _ in range(16)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    yield "AdamW", torch.optim.AdamW(weights).step
    yield "AdamW, fused", torch.optim.AdamW(weights, fused=True).step


def cliffs() -> Cases:
    x = torch.randn((1 << 24) // SHRINK, 4, device=DEVICE)
    yield f"sum {list(x.shape)}", x.sum
    yield f"sum(0) {list(x.shape)}", partial(x.sum, 0)
    yield f"softmax {list(x.shape)}", partial(x.softmax, -1)


def convolutions() -> Cases:
    images = 64 // SHRINK
    yield from passes(
        "patches",
        partial(functional.conv2d, stride=16),
        randn(images, 3, 224, 224),
        randn(768, 3, 16, 16),
    )
    yield from passes(
        "3 x 3",
        partial(functional.conv2d, padding=1),
        randn(images, 128, 56, 56),
        randn(128, 128, 3, 3),
    )
    yield from passes(
        "depthwise",
        partial(functional.conv1d, padding=3, groups=4096),
        randn(4, 4096, 2048 // SHRINK),
        randn(4096, 1, 4),
    )


def gemms() -> Cases:
    side = 4096 if DEVICE == "cuda" else 1024
    x, weight = randn(side, side).detach(), randn(side, side).detach()
    yield f"linear {side} x {side} x {side}", partial(functional.linear, x, weight)
    infinite = x.clone()
    infinite[:, ::100] = torch.inf
    yield "the same, with infinities in every row", partial(functional.linear, infinite, weight)


def main() -> None:
    torch.backends.cudnn.benchmark = True
    print(sgemm_bi.fingerprint(DEVICE))
    for group in norms, steps, cliffs, convolutions, gemms:
        if sys.argv[2:] and group.__name__ not in sys.argv:
            continue
        ratios = []
        for name, work in group():
            stock = seconds(work)
            with sgemm_bi.set_batch_invariant_mode(strict=True):
                ours = seconds(work)
            pairs = list(zip(stock, ours, strict=True))
            ratios.append([a / b for a, b in pairs])
            columns = (
                f"stock {a * 1e6:6.0f} µs, ours {b * 1e6:6.0f}: {a / b:.2f}" for a, b in pairs
            )
            print(f"{name:55}", " | ".join(columns))
        means = (
            f"{statistics.geometric_mean(each):.2f} ({min(each):.2f})"
            for each in zip(*ratios, strict=True)
        )
        print(f"{group.__name__}, speed as a geometric mean (worst):", " | ".join(means), "\n")


if __name__ == "__main__":
    main()
