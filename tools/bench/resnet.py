"""ResNet-50's convolutions beside cuDNN's fastest algorithms, in both memory formats."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from .timer import Case, Options, Suite, beside_stock, random

_BATCH = 64


def layers() -> list[tuple[int, int, int, int, int]]:
    """Each distinct one's side, channels, filters, taps and stride."""
    found, side, channels = [(224, 3, 64, 7, 2)], 56, 64
    for width, stride in (64, 1), (128, 2), (256, 2), (512, 2):
        found += [
            (side, channels, width, 1, 1),
            (side, width, width, 3, stride),
            (side, channels, 4 * width, 1, stride),
        ]
        side, channels = side // stride, 4 * width
        found += [
            (side, width, channels, 1, 1),
            (side, channels, width, 1, 1),
            (side, width, width, 3, 1),
        ]
    return list(dict.fromkeys(found))


def _both_passes(forward: Callable[[], Tensor], leaves: list[Tensor], grad: Tensor) -> None:
    torch.autograd.grad(forward(), leaves, grad)


def resnet(layout: torch.memory_format, options: Options) -> Iterator[Case]:
    """Both passes. The network's own input gets no gradient."""
    for side, channels, filters, taps, stride in layers():
        x, weight, grad = (
            random(*shape).contiguous(memory_format=layout)
            for shape in (
                (_BATCH, channels, side, side),
                (filters, channels, taps, taps),
                (_BATCH, filters, side // stride, side // stride),
            )
        )
        leaves = [each.requires_grad_() for each in (weight, x)[: 1 + (channels > 3)]]
        forward = partial(functional.conv2d, x, weight, stride=stride, padding=taps // 2)
        name = f"{taps} x {taps}, {channels} to {filters} on {side} x {side}, stride {stride}"
        yield beside_stock(name, "graph", partial(_both_passes, forward, leaves, grad))


SUITES: dict[str, Suite] = {
    "resnet": partial(resnet, torch.contiguous_format),
    "resnet-channels-last": partial(resnet, torch.channels_last),
}
