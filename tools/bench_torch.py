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


def graphed(work: Work, under_mode: bool) -> Contender:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with sgemm_bi.set_batch_invariant_mode(under_mode, strict=True), torch.cuda.stream(stream):
        work()
        with torch.cuda.graph(graph, stream=stream):
            work()
    torch.cuda.synchronize()
    return graph.replay, False


def eager_race(work: Work, repeats: int) -> dict[str, float]:
    return race({"stock": (work, False), "mode": (work, True)}, repeats)


def graph_race(work: Work, calls: int) -> dict[str, float]:
    def several() -> None:
        for _ in range(calls):
            work()

    times = race({"stock": graphed(several, False), "mode": graphed(several, True)}, 2)
    return {name: seconds / calls for name, seconds in times.items()}


def tiny() -> Iterator[str]:
    for name, dtype in {"f32": torch.float32, "bf16": torch.bfloat16}.items():
        a, b = torch.randn(2, 1_000_000, 3, 3, dtype=dtype, device="cuda")
        yield from rows(
            f"`bmm`, a million of 3 x 3, {name}", eager_race(partial(torch.bmm, a, b), 10)
        )


def with_backward(forward: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> Work:
    grad = torch.randn_like(forward(*inputs))

    def work() -> object:
        leaves = [item.detach().requires_grad_() for item in inputs]
        return torch.autograd.grad(forward(*leaves), leaves, grad)

    return work


def causal(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return functional.scaled_dot_product_attention(
        q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True
    )


def heads(batch: int, queries: int, keys: int) -> tuple[torch.Tensor, ...]:
    return random(batch, 32, queries, 128), random(batch, 8, keys, 128), random(batch, 8, keys, 128)


def operations() -> Iterator[str]:
    x, w, logits = random(2048, 4096), random(4096), random(2048, 32000).float()
    cases: dict[str, tuple[Callable[..., torch.Tensor], tuple[torch.Tensor, ...]]] = {
        "Sum, 2048 x 4096": (lambda x: x.sum(-1), (x,)),
        "Mean, 2048 x 4096 f32": (lambda x: x.mean(-1), (x.float(),)),
        "RMS norm, 2048 x 4096": (lambda x, w: functional.rms_norm(x, (4096,), w), (x, w)),
        "Layer norm, 2048 x 4096": (
            lambda x, w, b: functional.layer_norm(x, (4096,), w, b),
            (x, w, w),
        ),
        "Softmax, 2048 x 4096": (lambda x: x.softmax(-1), (x,)),
        "Log-softmax, 2048 x 32000 f32": (lambda x: x.log_softmax(-1), (logits,)),
        "Causal attention, 2048 tokens": (causal, heads(1, 2048, 2048)),
    }
    for case, (forward, inputs) in cases.items():
        yield from rows(case, graph_race(partial(forward, *inputs), 5))
        if not case.startswith(("Sum", "Mean")):
            yield from rows(
                f"{case}, with backward", graph_race(with_backward(forward, *inputs), 5)
            )
    for batch in (1, 32):
        work = partial(causal, *heads(batch, 1, 2048))
        yield from rows(f"Attention, {batch} x 1 query on 2048 keys", graph_race(work, 5))


def memory() -> Iterator[str]:
    for length in (2048, 20480):
        work = with_backward(causal, *heads(1, length, length))
        for name in ("stock", "mode"):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            with sgemm_bi.set_batch_invariant_mode(name == "mode", strict=True):
                work()
            peak = (torch.cuda.max_memory_allocated() - before) / 2**20
            yield f"| Attention's peak memory, {length} tokens | {name} | {peak:.0f} MiB | |"


def llama() -> Iterator[str]:
    import transformers

    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 8}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=4096
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokens = torch.randint(32000, (1, 2048), device="cuda")

    def train() -> None:
        model.zero_grad()
        model(tokens, labels=tokens, use_cache=False).loss.backward()

    yield from rows("Llama, training step", eager_race(train, 2))
    model.eval().zero_grad()
    with torch.no_grad():
        yield from rows("Llama, prefill", eager_race(lambda: model(tokens), 3))
        for batch in (1, 16):
            # Every replay appends a token, so the cache has room for them all.
            cache = transformers.StaticCache(config, max_cache_len=2048 + 128)
            model(tokens.expand(batch, -1), past_key_values=cache, logits_to_keep=1)
            token, position = (
                tokens[:, :1].repeat(batch, 1),
                torch.full((batch, 1), 2048, device="cuda"),
            )
            mask = (torch.arange(2048 + 128, device="cuda") <= 2048).expand(batch, 1, 1, -1)
            step = partial(
                model, token, attention_mask=mask, position_ids=position, past_key_values=cache
            )
            yield from rows(f"Llama, decoding {batch} under a graph", graph_race(step, 1))


SUITES: dict[str, Callable[[], Iterator[str]]] = {
    "mlp": mlp,
    "host": host,
    "qr": qr,
    "tiny": tiny,
    "operations": operations,
    "memory": memory,
    "llama": llama,
}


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
