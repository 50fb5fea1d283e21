#!/usr/bin/env python3
"""Trains a three-layer MLP on handwritten digits three ways, and prints accuracy and time for each.

The data is scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak).
"""

from __future__ import annotations

import argparse
import itertools
import time
from collections.abc import Callable, Sequence

import sgemm_bi
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional

# A pixel, from 0 to 16, becomes its sign against each of these.
LEVELS = (1.5, 4.5, 7.5, 10.5, 13.5)
WIDTHS = (64 * len(LEVELS), 512, 512, 10)
BATCH, HELD_OUT = 128, 360


def sign(x: Tensor) -> Tensor:
    """With the clipped straight-through gradient."""
    soft = x.clamp(-1, 1)
    return torch.where(x.signbit(), -1, 1).to(x.dtype) + (soft - soft.detach())


class Emulated(nn.Linear):
    """What BinaryLinear computes, from f16 GEMMs of +1 and -1."""

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(sign(x), sign(self.weight).half())


class Plain(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight.half())


# Every way keeps f32 weights for the optimiser, and f16 activations.
WAYS: dict[str, Callable[[int, int], nn.Module]] = {
    "1-bit": lambda inputs, outputs: sgemm_bi.BinaryLinear(inputs, outputs, False, clip=1.0),
    "emulated": lambda inputs, outputs: Emulated(inputs, outputs, False),
    "f16": lambda inputs, outputs: Plain(inputs, outputs, False),
}


def build(way: str) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(WIDTHS):
        # Taking signs is a binary layer's own non-linearity.
        layers += [nn.ReLU()] if layers and way == "f16" else []
        layers += [WAYS[way](inputs, outputs), nn.LayerNorm(outputs, elementwise_affine=False)]
    return nn.Sequential(*layers)


def train(way: str, x: Tensor, labels: Tensor, epochs: int) -> nn.Module:
    torch.manual_seed(0)
    model = build(way).to(x.device)
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for epoch in range(epochs):
        optimiser.param_groups[0]["lr"] = 2e-3 * (1 - epoch / epochs)
        for rows in torch.randperm(len(x)).to(x.device).split(BATCH):
            optimiser.zero_grad()
            functional.cross_entropy(2 * model(x[rows]).float(), labels[rows]).backward()
            optimiser.step()
    return model


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--only", choices=WAYS)
    options = parser.parse_args(arguments)
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("there is no GPU: add --device cpu")

    digits = load_digits()
    order = torch.randperm(len(digits.data), generator=torch.Generator().manual_seed(0))
    pixels = torch.tensor(digits.data)[order]
    x = (pixels[:, :, None] - torch.tensor(LEVELS)).sign().flatten(1).to(options.device, torch.half)
    labels = torch.tensor(digits.target)[order].to(options.device)

    print(f"{'network':9} {'held out':>8} {'training':>9}  digest")
    for way in [options.only] if options.only else WAYS:
        train(way, x[:BATCH], labels[:BATCH], 1)  # compiles and loads the kernels
        start = time.perf_counter()
        model = train(way, x[HELD_OUT:], labels[HELD_OUT:], options.epochs)
        right = float((model(x[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean())
        seconds = time.perf_counter() - start
        print(f"{way:9} {right:8.1%} {seconds:7.2f} s  {sgemm_bi.digest(model.state_dict())[:16]}")


if __name__ == "__main__":
    main()
