"""The mode's operators beside PyTorch's own, in eager mode, with the host's time included."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from .timer import Case, Options, Suite, beside_stock, random

BF16, F32 = torch.bfloat16, torch.float32


def rows_on(options: Options, rows: int) -> int:
    """A CPU gets 64 times fewer."""
    return rows if options.device == "cuda" else rows // 64


def leaf(options: Options, *shape: int, dtype: torch.dtype = BF16) -> Tensor:
    return random(*shape, dtype=dtype, device=options.device, grad=True)


def passes(name: str, function: Callable[..., Tensor], *inputs: Tensor) -> list[Case]:
    grad = torch.randn_like(function(*inputs))
    label = f"{name} {list(inputs[0].shape)} {str(inputs[0].dtype).removeprefix('torch.')}"
    return [
        beside_stock(f"{label}, forward", "wall", lambda: function(*inputs)),
        beside_stock(
            f"{label}, both", "wall", lambda: torch.autograd.grad(function(*inputs), inputs, grad)
        ),
    ]


def norms(options: Options) -> Iterator[Case]:
    for rows, width, dtype in (131072, 768, BF16), (32768, 4096, BF16), (16384, 4096, F32):
        x = leaf(options, rows_on(options, rows), width, dtype=dtype)
        weight, bias = (leaf(options, width, dtype=dtype) for _ in range(2))
        yield from passes("rms_norm", lambda x, w: functional.rms_norm(x, w.shape, w), x, weight)
        yield from passes(
            "layer_norm", lambda x, w, b: functional.layer_norm(x, w.shape, w, b), x, weight, bias
        )
        yield from passes("softmax", lambda x: x.softmax(-1), x)
    for width, dtype in (50257, F32), (128256, BF16):
        x = leaf(options, rows_on(options, 2048), width, dtype=dtype)
        yield from passes("log_softmax", lambda x: x.log_softmax(-1), x)


def steps(options: Options) -> Iterator[Case]:
    tokens = rows_on(options, 8192)
    x = leaf(options, tokens, 14336)
    yield from passes("silu", functional.silu, x)
    yield from passes("gelu", functional.gelu, x)
    yield from passes("gelu (tanh)", partial(functional.gelu, approximate="tanh"), x)
    table = leaf(options, rows_on(options, 131072), 4096)
    index = torch.randint(len(table), (tokens,), device=options.device)
    for name, each in ("embedding", index), ("embedding, half padding", index * (index % 2)):
        yield passes(name, partial(functional.embedding, each), table)[1]
    labels = torch.randint(32000, (tokens,), device=options.device)
    logits = leaf(options, tokens, 32000, dtype=F32)
    yield from passes("cross_entropy", partial(functional.cross_entropy, target=labels), logits)
    weights = [leaf(options, rows_on(options, 4096), 4096, dtype=F32) for _ in range(16)]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    yield beside_stock("AdamW", "wall", torch.optim.AdamW(weights).step)
    yield beside_stock("AdamW, fused", "wall", torch.optim.AdamW(weights, fused=True).step)


def cliffs(options: Options) -> Iterator[Case]:
    x = random(rows_on(options, 1 << 24), 4, dtype=F32, device=options.device)
    yield beside_stock(f"sum {list(x.shape)}", "wall", x.sum)
    yield beside_stock(f"sum(0) {list(x.shape)}", "wall", partial(x.sum, 0))
    yield beside_stock(f"softmax {list(x.shape)}", "wall", partial(x.softmax, -1))


def convolutions(options: Options) -> Iterator[Case]:
    images, length = rows_on(options, 64), rows_on(options, 2048)
    for name, function, *shapes in (
        ("patches", partial(functional.conv2d, stride=16), (images, 3, 224, 224), (768, 3, 16, 16)),
        ("3 x 3", partial(functional.conv2d, padding=1), (images, 128, 56, 56), (128, 128, 3, 3)),
        (
            "depthwise",
            partial(functional.conv1d, padding=3, groups=4096),
            (4, 4096, length),
            (4096, 1, 4),
        ),
    ):
        yield from passes(name, function, *(leaf(options, *shape) for shape in shapes))


def gemms(options: Options) -> Iterator[Case]:
    side = 4096 if options.device == "cuda" else 1024
    x, weight = random(2, side, side, device=options.device)
    infinite = x.clone()
    infinite[:, ::100] = torch.inf
    for name, each in (
        (f"linear {side} x {side} x {side}", x),
        ("the same, with infinities in every row", infinite),
    ):
        yield beside_stock(name, "wall", partial(functional.linear, each, weight))


SUITES: dict[str, Suite] = {
    each.__name__: each for each in (norms, steps, cliffs, convolutions, gemms)
}
