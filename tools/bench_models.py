#!/usr/bin/env python3
"""Times prepared Hugging Face models, and what they rest on, beside stock PyTorch on a GPU."""

from __future__ import annotations

import argparse
import contextlib
import copy
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import sgemm_bi
import torch
import transformers
from bench_torch import Work, gpu_seconds, host_seconds, random
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

ours = partial(sgemm_bi.set_batch_invariant_mode, strict=True)
# Stock attention gets the faster of its default and these.
without_cudnn = partial(sdpa_kernel, [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])


def decoder(
    kind: str, layers: int, width: int, inner: int, heads: int, vocabulary: int, **rest: Any
) -> Any:
    settings = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}
    return transformers.AutoConfig.for_model(
        kind,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        vocab_size=vocabulary,
        **settings | rest,
    )


def qwen(layers: int) -> Any:
    return decoder("qwen3", layers, 1024, 3072, 16, 151936, tie_word_embeddings=True)


def training(batch: int, lengths: list[int], model: Any, compiled: bool) -> Work:
    tokens = torch.randint(model.config.vocab_size, (batch, sum(lengths)), device="cuda")
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    if len(lengths) > 1:
        inputs["position_ids"] = torch.cat([torch.arange(each) for each in lengths])[None].cuda()
    run = torch.compile(model.train()) if compiled else model.train()

    def step() -> None:
        run(**inputs).loss.backward()
        model.zero_grad()

    return step


def generation(model: Any, compiled: bool) -> Work:
    """transformers compiles the steps of a static cache, into CUDA graphs."""
    tokens = torch.randint(model.config.vocab_size, (16, 200), device="cuda")
    mask = torch.arange(200, device="cuda") >= 6 * torch.arange(16, device="cuda")[:, None]
    return partial(
        model.eval().generate,
        tokens,
        attention_mask=mask.long(),
        max_new_tokens=32,
        min_new_tokens=32,
        do_sample=True,
        pad_token_id=0,
        cache_implementation="static" if compiled else None,
    )


class Workload(NamedTuple):
    title: str
    config: Any
    work: Callable[[Any, bool], Work]


_EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "num_key_value_heads": 4,
}
WORKLOADS = {
    "generate": Workload(
        "Qwen3-0.6B: sampling 32 tokens after 16 left-padded prompts of 200", qwen(28), generation
    ),
    "dense": Workload("Qwen3-0.6B: 8,192 tokens", qwen(28), partial(training, 1, [8192])),
    "packed": Workload(
        "The same at half depth, as six packed sequences",
        qwen(14),
        partial(training, 1, [3000, 2000, 1200, 1000, 700, 292]),
    ),
    "long": Workload(
        "Two layers of Llama-3-8B: 32,768 tokens",
        decoder("llama", 2, 4096, 14336, 32, 128256),
        partial(training, 1, [32768]),
    ),
    "experts": Workload(
        "Three layers of Qwen3-30B-A3B: 2 x 4,096 tokens",
        decoder("qwen3_moe", 3, 2048, 6144, 32, 151936, **_EXPERTS),
        partial(training, 2, [4096]),
    ),
    "window": Workload(
        "Two Mistral layers of width 2048, window 1,024: 8,192 tokens",
        decoder("mistral", 2, 2048, 7168, 16, 32000, sliding_window=1024),
        partial(training, 1, [8192]),
    ),
    "gpt2": Workload(
        "GPT-2 without dropout: 8 x 1,024 tokens",
        transformers.GPT2Config(attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0),
        partial(training, 8, [1024]),
    ),
    "dropout": Workload(
        "GPT-2 with dropout", transformers.GPT2Config(), partial(training, 8, [1024])
    ),
}


def build(workload: Workload) -> Any:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(workload.config), dtype=torch.bfloat16
        )


def measure(work: Work) -> tuple[float, float]:
    """The median seconds of three runs after two, and the GiB that they need beyond the weights."""
    times = []
    for run in range(5):
        if run == 2:
            torch.cuda.reset_peak_memory_stats()
        torch.cuda.synchronize()
        start = time.perf_counter()
        work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:]), (
        torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    ) / 2**30


def model_row(workload: Workload, compiles: bool) -> str:
    model = build(workload)
    work = workload.work(model, False)
    with without_cudnn():
        other = measure(work)
    stock, stock_memory = min(measure(work), other)
    compiled = f"{stock / measure(workload.work(build(workload), True))[0]:.2f}" if compiles else ""
    with ours():
        sgemm_bi.prepare_model(model)
        seconds, memory = measure(work)
    speeds = f"{stock * 1e3:.1f} | {stock / seconds:.2f} | {compiled}"
    return f"| {workload.title} | {speeds} | {stock_memory:.2f} | {memory:.2f} |"


def race(work: Work, clock: Callable[[Work], float]) -> tuple[float, float]:
    """Stock's seconds and ours, as medians of five turns."""
    times: list[float] = []
    for context in (contextlib.nullcontext, ours) * 6:
        with context():
            work()
            times.append(clock(work))
    return statistics.median(times[2::2]), statistics.median(times[3::2])


def host() -> Iterator[str]:
    x, w, bias, q = random(16, 256), random(256, 256), random(256), random(1, 8, 1, 64)
    keys, trained = random(1, 8, 128, 64), random(256, 256, grad=True)
    calls: dict[str, Work] = {
        "`linear`": lambda: functional.linear(x, w),
        "`linear` with a bias, recorded by autograd": lambda: functional.linear(x, trained, bias),
        "`softmax`": lambda: x.softmax(-1),
        "`silu`": lambda: functional.silu(x),
        "`scaled_dot_product_attention`": lambda: functional.scaled_dot_product_attention(
            q, keys, keys
        ),
    }
    yield "| Call | Stock, µs | Ours, µs |\n|---|--:|--:|"
    for name, work in calls.items():
        stock, seconds = race(work, partial(host_seconds, repeats=300))
        yield f"| {name} | {stock * 1e6:.1f} | {seconds * 1e6:.1f} |"


# Experts, rows in all, inputs and outputs.
EXPERTS = [
    (8, 4096, 4096, 4096),
    (8, 16384, 4096, 14336),
    (64, 16384, 2048, 768),
    (128, 65536, 2048, 1536),
    (128, 65536, 768, 2048),
    (32, 32768, 2880, 2880),
    (128, 1024, 2048, 1536),
]


def expert_passes(experts: int, rows: int, inputs: int, outputs: int) -> tuple[Work, Work]:
    """Each row goes to an expert at random."""
    x, w = random(rows, inputs, grad=True), random(experts, outputs, inputs, grad=True)
    ends = torch.randint(experts, (rows,)).bincount(minlength=experts).cumsum(0).int().cuda()
    grad, forward = random(rows, outputs), partial(functional.grouped_mm, x, w.mT, offs=ends)
    return forward, lambda: torch.autograd.grad(forward(), (x, w), grad)


def grouped() -> Iterator[str]:
    yield "| Experts | Rows | Inputs | Outputs | Forward | Both passes |\n|--:|--:|--:|--:|--:|--:|"
    for sizes in EXPERTS:
        times = (race(each, partial(gpu_seconds, repeats=5)) for each in expert_passes(*sizes))
        cells = *map(str, sizes), *(f"{stock / seconds:.2f}" for stock, seconds in times)
        yield f"| {' | '.join(cells)} |"


def accumulator_row(name: str) -> str:
    """`add()` reads a gradient, and reads and writes eight bytes, for each element."""
    model = build(WORKLOADS[name])
    parameters = list(model.parameters())
    accumulator = sgemm_bi.GradientAccumulator(parameters)
    grads = [torch.randn_like(each) for each in parameters]
    moved = sum(each.nbytes + 16 * each.numel() for each in grads)
    source, target = torch.zeros(2, moved // 32 * 16, dtype=torch.uint8, device="cuda")

    def add() -> None:
        for each, grad in zip(parameters, grads, strict=True):
            each.grad = grad
        accumulator.add()

    copying, adding = (
        statistics.median(gpu_seconds(work, 5) for _ in range(7))
        for work in (partial(target.copy_, source), add)
    )
    sizes = f"{len(grads)} | {sum(each.numel() for each in grads) / 1e6:.0f}"
    return f"| {model.config.model_type} | {sizes} | {adding * 1e3:.2f} | {copying / adding:.2f} |"


def accumulate() -> Iterator[str]:
    yield "| Model | Tensors | Million elements | `add()`, ms | Of a copy's bandwidth |"
    yield "|---|--:|--:|--:|--:|"
    yield from map(accumulator_row, ("gpt2", "dense", "long"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--suite", action="append", choices=["host", "grouped", "accumulate", *WORKLOADS]
    )
    parser.add_argument("--compile", action="store_true", help="also time stock with torch.compile")
    arguments = parser.parse_args()
    names = arguments.suite or ["host", "grouped", "accumulate", *WORKLOADS]
    print(
        f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, "
        f"transformers {transformers.__version__}"
    )
    for suite in host, grouped, accumulate:
        if suite.__name__ in names:
            torch.manual_seed(0)
            print("", *suite(), sep="\n", flush=True)
    print("\n| Workload | Stock, ms | Ours | Compiled stock | Stock, GiB | Ours, GiB |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in filter(WORKLOADS.__contains__, names):
        print(model_row(WORKLOADS[name], arguments.compile), flush=True)


if __name__ == "__main__":
    main()
