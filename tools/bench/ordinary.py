"""Operators of ordinary programs at ordinary sizes, beside PyTorch's own, in eager mode."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from .operators import F32, leaf, passes
from .timer import Case, Options, Suite, Work, beside_stock, random


def images(options: Options) -> Iterator[Case]:
    batch = 32 if options.device == "cuda" else 1
    features = leaf(options, batch, 64, 56, 56, dtype=F32)
    picture = leaf(options, batch, 3, 375, 500, dtype=F32)
    grid = random(batch, 224, 224, 2, dtype=F32, device=options.device).tanh()
    resize = partial(functional.interpolate, size=224, mode="bicubic", antialias=True)
    yield from passes(
        "bilinear", partial(functional.interpolate, scale_factor=2, mode="bilinear"), features
    )
    yield from passes("antialiased bicubic", resize, picture)
    yield from passes("avg_pool2d", partial(functional.avg_pool2d, kernel_size=2), features)
    yield from passes(
        "adaptive_avg_pool2d", partial(functional.adaptive_avg_pool2d, output_size=7), features
    )
    yield passes("reflection", partial(functional.pad, pad=(1,) * 4, mode="reflect"), features)[1]
    yield from passes(
        "grid_sample", partial(functional.grid_sample, grid=grid, align_corners=False), picture
    )


def _outputs(layer: nn.Module, x: Tensor, *parameters: Tensor) -> Tensor:
    y: Tensor = layer(x)[0]
    return y


def ordinary(options: Options) -> Iterator[Case]:
    device = options.device
    x, wide = (random(1024, 1024, dtype=each, device=device) for each in (F32, torch.float64))
    definite = x[:512] @ x[:512].T
    waves, window = x.view(16, -1), torch.hann_window(400, device=device)
    counted = torch.randint(1024, (x.numel(),), device=device)
    turns = torch.view_as_complex(x.view(1024, -1, 2))
    calls: dict[str, Work] = {
        "sum, f64": wide.sum,
        "exp, f64": wide.exp,
        "cumprod": partial(x.cumprod, 1),
        "atan2": partial(x.atan2, x),
        "lgamma": x.lgamma,
        "remainder": partial(x.remainder, 0.3),
        "median": partial(x.median, 1),
        "complex mul": partial(turns.mul, turns),
        "Cholesky, 512": partial(torch.linalg.cholesky, definite),
        "solve, 512": partial(torch.linalg.solve, definite, definite[:, :8]),
        "solve_triangular, 512": partial(
            torch.linalg.solve_triangular, definite, definite, upper=True
        ),
        "mm, f64": partial(wide.mm, wide),
        "weighted bincount": partial(counted.bincount, x.flatten()),
        "stft": partial(torch.stft, waves, 400, 160, window=window, return_complex=True),
    }
    for name, work in calls.items():
        yield beside_stock(name, "wall", work)
    index = torch.randint(1024, (1024, 32), device=device)
    yield from passes(
        "embedding_bag",
        partial(functional.embedding_bag, index),
        leaf(options, 1024, 128, dtype=F32),
    )
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(1024, 1024, device=device))
    yield from passes("weight_norm", lambda *_: normed.weight, *list(normed.parameters())[:0:-1])
    for kind in nn.LSTM, nn.GRU:
        layer, steps = kind(128, 256, device=device), leaf(options, 64, 32, 128, dtype=F32)
        yield from passes(kind.__name__, partial(_outputs, layer), steps, *layer.parameters())


SUITES: dict[str, Suite] = {each.__name__: each for each in (images, ordinary)}
