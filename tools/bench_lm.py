#!/usr/bin/env python3
"""Times training in docs/examples/lm.c beside the same model in stock PyTorch, on a GPU."""

from __future__ import annotations

import argparse
import itertools
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

ROOT = Path(__file__).parents[1]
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


def stock_speed(sizes: Sizes, steps: int, wrap: Callable[[Any], Any]) -> float:
    """The batches are on the GPU beforehand, and ten steps warm it up."""
    model = Llama(sizes).cuda()
    run, optimizer = wrap(model), model.optimizer()
    drawn = itertools.islice(batches((ROOT / "LICENSE").read_bytes(), sizes), 10 + steps)
    for step, windows in enumerate([each.cuda() for each in drawn]):
        if step == 10:
            torch.cuda.synchronize()
            start = time.perf_counter()
        run(windows).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
    return steps * sizes.batch * sizes.context / (time.perf_counter() - start)


def example_speed(program: Path, sizes: Sizes, steps: int) -> float:
    options = sizes._asdict() | {"steps": steps + 1, "samples": 0}
    with tempfile.TemporaryDirectory() as folder:
        words = [word for name, each in options.items() for word in (f"--{name}", str(each))]
        command = [str(program), str(ROOT / "LICENSE"), "--save", f"{folder}/lm.bin", *words]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return float(re.findall(r"trained at (\d+)", report)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=ROOT / "build/docs/examples/lm")
    parser.add_argument("--compile", action="store_true", help="also time stock with torch.compile")
    arguments = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, in tokens a second\n")
    print("| Layers | Width | Batch | C | Stock | Speed | Compiled stock | Speed |")
    print("|--:" * 8 + "|")
    for sizes, steps in (Sizes(2, 128, 64, 16), 300), (Sizes(12, 768, 1024, 16), 40):
        ours = example_speed(arguments.program, sizes, steps)
        cells = f"{sizes.layers} | {sizes.width} | {sizes.batch} x {sizes.context} | {ours:,.0f}"
        wraps: list[Any] = [lambda model: model]
        if arguments.compile:
            wraps.append(lambda model: torch.compile(model, mode="reduce-overhead", dynamic=False))
        for wrap in wraps:
            stock = stock_speed(sizes, steps, wrap)
            cells += f" | {stock:,.0f} | {ours / stock:.2f}"
        print(f"| {cells} |", flush=True)


if __name__ == "__main__":
    main()
