"""Single layers and small calls beside stock PyTorch, on a GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import sgemm_bi
import torch
from torch import Tensor, nn
from torch.nn import functional

from .timer import Case, Contender, Options, Suite, Work, beside_stock, random


def mlp(options: Options) -> Iterator[Case]:
    up, down = nn.Linear(4096, 14336), nn.Linear(14336, 4096)
    stock = nn.Sequential(up, nn.GELU(), down).to("cuda", torch.bfloat16)
    ours = nn.Sequential(
        sgemm_bi.Linear.from_torch(up, True), nn.GELU(), sgemm_bi.Linear.from_torch(down, True)
    )
    x, dy = random(4096, 4096, grad=True), random(4096, 4096)

    def step(model: nn.Module) -> Work:
        return lambda: torch.autograd.grad(model(x), (x, *model.parameters()), dy)

    yield beside_stock("in the mode", "gpu", step(stock))
    yield Case("with Linear", "gpu", Contender(step(ours)), {"stock": Contender(step(stock))})


def host(options: Options) -> Iterator[Case]:
    x, w, bias, q = random(16, 256), random(256, 256), random(256), random(1, 8, 1, 64)
    keys, trained = random(1, 8, 128, 64), random(256, 256, grad=True)
    calls: dict[str, Work] = {
        "linear": lambda: functional.linear(x, w),
        "linear with a bias, recorded by autograd": lambda: functional.linear(x, trained, bias),
        "softmax": lambda: x.softmax(-1),
        "silu": lambda: functional.silu(x),
        "scaled_dot_product_attention": lambda: functional.scaled_dot_product_attention(
            q, keys, keys
        ),
    }
    for name, work in calls.items():
        yield beside_stock(name, "host", work)
    ours = Contender(partial(sgemm_bi.deterministic_linear, x, w, bias.float(), True))
    yield Case(
        "deterministic_linear",
        "host",
        ours,
        {"stock": Contender(partial(functional.linear, x, w, bias))},
    )


def qr(options: Options) -> Iterator[Case]:
    batches = (1024, 32, 32), (256, 64, 64), (64, 128, 128), (16, 512, 512), (64, 1024, 32)
    for size in *batches, (1, 4096, 4096), (1, 100000, 8):
        a = random(*size, dtype=torch.float32)
        ours, stock = (
            Contender(partial(each, a)) for each in (sgemm_bi.linalg.qr, torch.linalg.qr)
        )
        yield Case("{} of {} x {}".format(*size), "gpu", ours, {"stock": stock})


def tiny(options: Options) -> Iterator[Case]:
    for name, dtype in {"f32": torch.float32, "bf16": torch.bfloat16}.items():
        a, b = random(2, 1_000_000, 3, 3, dtype=dtype)
        yield beside_stock(f"bmm, a million of 3 x 3, {name}", "gpu", partial(torch.bmm, a, b))


def with_backward(forward: Callable[..., Tensor], *inputs: Tensor) -> Work:
    grad = torch.randn_like(forward(*inputs))

    def work() -> object:
        leaves = [item.detach().requires_grad_() for item in inputs]
        return torch.autograd.grad(forward(*leaves), leaves, grad)

    return work


def causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return functional.scaled_dot_product_attention(
        q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True
    )


def heads(batch: int, queries: int, keys: int) -> tuple[Tensor, ...]:
    return random(batch, 32, queries, 128), random(batch, 8, keys, 128), random(batch, 8, keys, 128)


def graphed(options: Options) -> Iterator[Case]:
    x, w, logits = random(2048, 4096), random(4096), random(2048, 32000).float()
    yield beside_stock("Sum, 2048 x 4096", "graph", partial(x.sum, -1))
    yield beside_stock("Mean, 2048 x 4096 f32", "graph", partial(x.float().mean, -1))
    cases: dict[str, tuple[Callable[..., Tensor], tuple[Tensor, ...]]] = {
        "RMS norm, 2048 x 4096": (lambda x, w: functional.rms_norm(x, (4096,), w), (x, w)),
        "Layer norm, 2048 x 4096": (
            lambda x, w, b: functional.layer_norm(x, (4096,), w, b),
            (x, w, w),
        ),
        "Softmax, 2048 x 4096": (lambda x: x.softmax(-1), (x,)),
        "Log-softmax, 2048 x 32000 f32": (lambda x: x.log_softmax(-1), (logits,)),
        "Causal attention, 2048 tokens": (causal, heads(1, 2048, 2048)),
    }
    for name, (forward, inputs) in cases.items():
        yield beside_stock(name, "graph", partial(forward, *inputs))
        yield beside_stock(f"{name}, with backward", "graph", with_backward(forward, *inputs))
    for batch in 1, 32:
        work = partial(causal, *heads(batch, 1, 2048))
        yield beside_stock(f"Attention, {batch} x 1 query on 2048 keys", "graph", work)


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


def grouped(trains: bool, options: Options) -> Iterator[Case]:
    """Each row goes to an expert at random."""
    for experts, rows, inputs, outputs in EXPERTS:
        x, w = random(rows, inputs, grad=True), random(experts, outputs, inputs, grad=True)
        ends = torch.randint(experts, (rows,)).bincount(minlength=experts).cumsum(0).int().cuda()
        forward, grad = partial(functional.grouped_mm, x, w.mT, offs=ends), random(rows, outputs)
        both = partial(lambda run, *rest: torch.autograd.grad(run(), *rest), forward, (x, w), grad)
        name = f"{experts} experts, {rows} rows, {inputs} to {outputs}"
        yield beside_stock(name, "gpu", both if trains else forward)


SUITES: dict[str, Suite] = {
    **{each.__name__: each for each in (mlp, host, qr, tiny, graphed)},
    "grouped-forward": partial(grouped, False),
    "grouped-training": partial(grouped, True),
}
