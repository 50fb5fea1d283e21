"""Which inputs each output of a resize, a pool or a pad takes along one dimension, and how much.

Each function takes the outputs' places, the input's length and its own settings. It gives sources
and float64 weights as [outputs, taps]. A source outside the input is left out.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

Taps = tuple[Tensor, Tensor]


def _step(places: Tensor, length: int, corners: bool, scale: float | None) -> float:
    if corners:
        return (length - 1) / (len(places) - 1) if len(places) > 1 else 0
    return 1 / scale if scale and scale > 0 else length / len(places)


def _centres(places: Tensor, length: int, corners: bool, scale: float | None) -> Tensor:
    step = _step(places, length, corners, scale)
    return places.double() * step if corners else (places.double() + 0.5) * step - 0.5


def _copies(sources: Tensor) -> Taps:
    return sources[:, None], torch.ones_like(sources, dtype=torch.float64)[:, None]


def _from(first: Tensor, count: int) -> Tensor:
    return first.long()[:, None] + torch.arange(count, device=first.device)


def _cubic(distances: Tensor, a: float) -> Tensor:
    """The cubic convolution kernel of Keys."""
    near = ((a + 2) * distances - (a + 3)) * distances * distances + 1
    far = (((distances - 5) * distances + 8) * distances - 4) * a
    return torch.where(distances < 1, near, far * (distances < 2))


def nearest(places: Tensor, length: int, offset: float, scale: float | None) -> Taps:
    """In float32, as on CUDA."""
    centres = (places.float() + offset) * _step(places, length, False, scale)
    return _copies(centres.long().clamp(max=length - 1))


def linear(places: Tensor, length: int, corners: bool, scale: float | None) -> Taps:
    if len(places) == length:
        return _copies(places)
    centres = _centres(places, length, corners, scale).clamp(0, length - 1)
    share = centres - centres.floor()
    return _from(centres, 2).clamp(max=length - 1), torch.stack([1 - share, share], 1)


def cubic(places: Tensor, length: int, corners: bool, scale: float | None) -> Taps:
    centres = _centres(places, length, corners, scale)
    sources = _from(centres.floor().clamp(max=length - 1) - 1, 4)
    return sources.clamp(0, length - 1), _cubic((sources - centres[:, None]).abs(), -0.75)


def antialiased(
    places: Tensor, length: int, radius: int, corners: bool, scale: float | None
) -> Taps:
    """As in Pillow, the filter widens with the step. Its radius is 1 if linear and 2 if cubic."""
    if len(places) == length:
        return _copies(places)
    step = _step(places, length, corners, scale)
    centres, width = (places.double() + 0.5) * step, max(step, 1)
    sources = _from(
        (centres - radius * width + 0.5).clamp(min=0), 2 * math.ceil(radius * width) + 1
    )
    inside = sources < (centres + radius * width + 0.5).long().clamp(max=length)[:, None]
    distances = ((sources - centres[:, None] + 0.5) / width).abs()
    weights = inside * ((1 - distances).clamp(min=0) if radius == 1 else _cubic(distances, -0.5))
    totals = weights.sum(1, True)
    return torch.where(inside, sources, -1), weights / torch.where(totals == 0, 1, totals)


def _windows(first: Tensor, end: Tensor, most: int, counts: Tensor) -> Taps:
    sources = _from(first, most)
    weights = counts.double().reciprocal()[:, None].expand(sources.shape)
    return torch.where(sources < end[:, None], sources, -1), weights


def window(
    places: Tensor,
    length: int,
    size: int,
    stride: int,
    padding: int,
    counts_padding: bool,
    divisor: int | None,
) -> Taps:
    first = places * stride - padding
    end = (first + size).clamp(max=length + padding)
    counts = end - first if counts_padding else end.clamp(max=length) - first.clamp(min=0)
    return _windows(first, end, size, counts if divisor is None else torch.full_like(end, divisor))


def adaptive(places: Tensor, length: int) -> Taps:
    count = max(len(places), 1)
    first, end = places * length // count, ((places + 1) * length + count - 1) // count
    return _windows(first, end, -(-length // count) + (length % count > 0), end - first)


def reflection(places: Tensor, length: int, before: int) -> Taps:
    return _copies(length - 1 - (length - 1 - (places - before).abs()).abs())


def replication(places: Tensor, length: int, before: int) -> Taps:
    return _copies((places - before).clamp(0, length - 1))
