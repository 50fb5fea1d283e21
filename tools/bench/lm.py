"""A step of docs/examples/lm.c, which tools/lm builds, beside the same model in PyTorch."""

from __future__ import annotations

import itertools
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from .timer import Case, Contender, Options, Suite

ROOT = Path(__file__).parents[2]
HEAD_DIM = 64


class Sizes(NamedTuple):
    layers: int
    width: int
    context: int
    batch: int


class Llama(nn.Module):
    """Its parameters are in the order of a saved model."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, inner = sizes.width, (8 * sizes.width // 3 + 63) // 64 * 64
        layer = [(3 * width, width), (width, width), (2 * inner, width), (width, inner)]
        shapes = [(256, width)] * 2 + layer * sizes.layers
        self.matrices = nn.ParameterList(0.02 * torch.randn(each) for each in shapes)
        self.norms = nn.ParameterList(torch.ones(width) for _ in range(2 * sizes.layers + 1))
        rates = 10000 ** -(torch.arange(HEAD_DIM) * 2 % HEAD_DIM / HEAD_DIM)
        angles = torch.arange(sizes.context)[:, None, None] * rates
        self.cos, self.sin = nn.Buffer(angles.cos().bfloat16()), nn.Buffer(angles.sin().bfloat16())

    def rotated(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return (x * self.cos + torch.cat([-second, first], -1) * self.sin).transpose(1, 2)

    def forward(self, windows: Tensor) -> Tensor:
        """The loss of predicting each byte from those before it."""
        matrices, norms = iter(self.matrices), iter(self.norms)
        x, head = functional.embedding(windows[:, :-1], next(matrices)), next(matrices)

        def linear(x: Tensor) -> Tensor:
            return functional.linear(x, next(matrices))

        def normed(x: Tensor) -> Tensor:
            return functional.rms_norm(x, x.shape[-1:], next(norms), 1e-5)

        with torch.autocast(x.device.type, torch.bfloat16, cache_enabled=False):
            for _ in range(len(self.norms) // 2):
                q, k, v = linear(normed(x)).unflatten(2, (3, -1, HEAD_DIM)).unbind(2)
                attended = functional.scaled_dot_product_attention(
                    self.rotated(q), self.rotated(k), v.transpose(1, 2), is_causal=True
                )
                x = x + linear(attended.transpose(1, 2).flatten(2))
                gate, up = linear(normed(x)).chunk(2, -1)
                x = x + linear(functional.silu(gate) * up)
            logits = functional.linear(normed(x), head)
            return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())

    def optimizer(self) -> torch.optim.AdamW:
        groups: Any = [{"params": self.matrices}, {"params": self.norms, "weight_decay": 0.0}]
        return torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.1, fused=True)


def batches(text: bytes, sizes: Sizes) -> Iterator[Tensor]:
    """Those that the example draws with its default seed."""
    windows = torch.tensor(list(text)).unfold(0, sizes.context + 1, 1)
    state = 1
    while True:
        starts = []
        for _ in range(sizes.batch):
            state = (state * 6364136223846793005 + 1442695040888963407) % 2**64
            starts.append((state >> 32) % len(windows))
        yield windows[starts]


def stock_step(sizes: Sizes, wrap: Callable[[Any], Any]) -> Contender:
    """The batches are on the GPU beforehand."""
    model = Llama(sizes).cuda()
    run, optimizer = wrap(model), model.optimizer()
    drawn = itertools.islice(batches((ROOT / "LICENSE").read_bytes(), sizes), 16)
    windows = itertools.cycle([each.cuda() for each in drawn])

    def step() -> None:
        run(next(windows)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return Contender(step)


def example_seconds(sizes: Sizes, steps: int) -> float:
    """Of a step, by the program's own clock."""
    options = sizes._asdict() | {"steps": steps + 1, "samples": 0}
    with tempfile.TemporaryDirectory() as folder:
        words = [word for name, each in options.items() for word in (f"--{name}", str(each))]
        command = [
            str(ROOT / "build/docs/examples/lm"),
            str(ROOT / "LICENSE"),
            "--save",
            f"{folder}/lm.bin",
            *words,
        ]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return sizes.batch * sizes.context / float(re.findall(r"trained at (\d+)", report)[0])


def lm(options: Options) -> Iterator[Case]:
    for sizes, steps in (Sizes(2, 128, 64, 16), 300), (Sizes(12, 768, 1024, 16), 40):
        name = (
            f"{sizes.layers} layers of width {sizes.width}, {sizes.batch} x {sizes.context} tokens"
        )
        if options.wants(name):
            baselines = {
                "eager": stock_step(sizes, lambda model: model),
                "compiled": stock_step(
                    sizes, partial(torch.compile, mode="reduce-overhead", dynamic=False)
                ),
            }
            yield Case(name, "gpu", example_seconds(sizes, steps), baselines)


SUITES: dict[str, Suite] = {"lm": lm}
