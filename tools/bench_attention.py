#!/usr/bin/env python3
"""Times the mode's attention beside the faster of PyTorch's cuDNN and FlashAttention back ends.

Usage: bench_attention.py [forward] [training] [decoding] [window] [mma]
"""

from __future__ import annotations

import ctypes
import itertools
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from sgemm_bi import _c
from sgemm_bi.flash_attn import flash_attn_func, flash_attn_with_kvcache
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

Tensor = torch.Tensor
Work = Callable[[], object]
Row = tuple[str, float, float, float]  # the case, and the times of cuDNN, FlashAttention and ours

HEAD_DIMS, LENGTHS = (64, 128, 256), (1500, 4096, 8191, 32768)
BACKENDS = SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION
PAGE = 256


def seconds(work: Work) -> float:
    """The median of five replays of a graph that takes a millisecond or more."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def timed(run: Work) -> float:
        start.record()
        run()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    work()
    repeats, graph = max(1, min(50, int(4e-3 / timed(work)))), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            work()
    return statistics.median(timed(graph.replay) for _ in range(5)) / repeats


def stock(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    with sdpa_kernel(backend):
        q, k, v = (item.transpose(1, 2) for item in (q, k, v))
        return functional.scaled_dot_product_attention(
            q, k, v, is_causal=causal, enable_gqa=True
        ).transpose(1, 2)


def peers(time: Callable[[Callable[..., Tensor]], float]) -> list[float]:
    times = []
    for backend in BACKENDS:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                times.append(time(partial(stock, backend)))
        except RuntimeError as error:
            if "No available kernel" not in str(error):
                raise
            times.append(float("inf"))
    return times


def tensors(batch: int, queries: int, keys: int, head_dim: int, grad: bool = False) -> list[Tensor]:
    """A model of width 4096, with a KV head for every four heads."""
    heads = 4096 // head_dim
    shapes = (queries, heads), (keys, heads // 4), (keys, heads // 4)
    make = partial(torch.randn, device="cuda", dtype=torch.bfloat16, requires_grad=grad)
    return [make(batch, *shape, head_dim) for shape in shapes]


def time_pass(inputs: list[Tensor], causal: bool, attention: Callable[..., Tensor]) -> float:
    if not inputs[0].requires_grad:
        return seconds(lambda: attention(*inputs, causal=causal))
    grad = torch.randn_like(inputs[0])
    return seconds(lambda: torch.autograd.grad(attention(*inputs, causal=causal), inputs, grad))


def prefill(trains: bool) -> Iterator[Row]:
    for head_dim, causal, length in itertools.product(HEAD_DIMS, (False, True), LENGTHS):
        batch = max(1, 8192 // length)
        time = partial(time_pass, tensors(batch, length, length, head_dim, trains), causal)
        cudnn, flash = peers(time)
        yield (
            f"{batch} x {length}, head_dim {head_dim}{', causal' * causal}",
            cudnn,
            flash,
            time(flash_attn_func),
        )


def decoding() -> Iterator[Row]:
    for head_dim, (batch, keys) in itertools.product(
        HEAD_DIMS, ((1, 2000), (1, 64000), (8, 8191), (64, 2000), (64, 16000))
    ):
        q, k, v = inputs = tensors(batch, 1, keys, head_dim)
        cudnn, flash = peers(partial(time_pass, inputs, False))
        lengths = torch.full((batch,), keys, dtype=torch.int32, device="cuda")
        decode = partial(flash_attn_with_kvcache, q, cache_seqlens=lengths)
        case = f"{batch} x {keys} keys, head_dim {head_dim}"
        yield case, cudnn, flash, seconds(partial(decode, k, v))
        pages = -(-keys // PAGE)
        table = torch.randperm(batch * pages, device="cuda").int().view(batch, pages)
        pools = tensors(batch * pages, 0, PAGE, head_dim)[1:]
        yield f"{case}, paged", cudnn, flash, seconds(partial(decode, *pools, block_table=table))


def report(name: str, rows: Iterator[Row]) -> None:
    print(
        f"\n| {name} | cuDNN, µs | FlashAttention, µs | Ours, µs | Speed |\n|---|--:|--:|--:|--:|"
    )
    speeds: dict[str, list[tuple[float, float]]] = {}
    for case, *times in rows:
        cudnn, flash, ours = times
        speed = min(cudnn, flash) / ours
        speeds.setdefault(name + ", paged" * ("paged" in case), []).append((speed, flash / ours))
        print(
            f"| {case} |", *(f"{1e6 * each:.1f} |" for each in times), f"{speed:.2f} |", flush=True
        )
    for group, pairs in speeds.items():
        best, flash_alone = zip(*pairs, strict=True)
        print(
            f"{group}: {statistics.geometric_mean(best):.2f} of the faster one's speed, "
            f"worst {min(best):.2f}; "
            f"{statistics.geometric_mean(flash_alone):.2f} of FlashAttention's, "
            f"worst {min(flash_alone):.2f}"
        )


def window() -> None:
    for head_dim in HEAD_DIMS:
        q, k, v = tensors(1, 8192, 8192, head_dim)
        attend = partial(flash_attn_func, q, k, v, causal=True)
        share = seconds(partial(attend, window_size=(1023, 0))) / seconds(attend)
        print(
            f"A window of 1024 in 8192 tokens, head_dim {head_dim}: {share:.2f} of the causal time"
        )


def forced_mma() -> None:
    """The kernels of every GPU but Hopper."""
    name = ctypes.create_string_buffer(b"mma")
    forced: dict[str, Any] = {
        call: partial(getattr(_c, call), force=ctypes.addressof(name))
        for call in ("attention", "attention_backward")
    }
    with mock.patch.multiple(_c, **forced):
        report("Forward on mma.sync", prefill(False))
        report("Forward and backward on mma.sync", prefill(True))


SUITES: dict[str, Callable[[], None]] = {
    "forward": lambda: report("Forward", prefill(False)),
    "training": lambda: report("Forward and backward", prefill(True)),
    "decoding": lambda: report("Decoding", decoding()),
    "window": window,
    "mma": forced_mma,
}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(SUITES):
        sys.exit(__doc__)
    print(torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    torch.cuda.set_stream(
        torch.cuda.Stream()
    )  # a backward pass cannot be captured from the default one
    for suite in sys.argv[1:] or SUITES:
        SUITES[suite]()
