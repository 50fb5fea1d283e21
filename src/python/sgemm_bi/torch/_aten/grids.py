"""The mode's overrides of `grid_sample` and `affine_grid`, made of differentiable operators."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sgemm_bi.torch._aten.overrides import Override, is_ordinary, require_real_type
from sgemm_bi.torch._core.checks import BadInputError, check_beside
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.settings import Settings

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _brought_inside(places: Tensor, length: int, padding: int, corners: bool) -> Tensor:
    if padding == _REFLECTION and length > corners:
        edge, span = 0.5 * (not corners), length - corners
        folded = (places + edge).abs() % (2 * span)
        places = torch.where(folded < span, folded, 2 * span - folded) - edge
    if padding == _ZEROS:
        return places
    inside = (places > 0) & (places < length - 1)  # on the edge there is no gradient
    return torch.where(inside, places, places.detach().nan_to_num(0).clamp(0, length - 1))


def _taps(
    grid: Tensor, length: int, mode: int, padding: int, corners: bool
) -> list[tuple[Tensor, Tensor]]:
    """Along one dimension: each tap's place, as a float, and its weight."""
    places = (grid + 1) * ((length - corners) / 2) - 0.5 * (not corners)
    if mode == _CUBIC:
        first = places.detach().floor()
        t, u = places - first, 1 - (places - first)
        weights = (
            -0.75 * t * u * u,
            (1.25 * t - 2.25) * t * t + 1,
            (1.25 * u - 2.25) * u * u + 1,
            -0.75 * u * t * t,
        )
        return [
            (_brought_inside(first + i, length, padding, corners), each)
            for i, each in enumerate(weights, -1)
        ]
    places = _brought_inside(places, length, padding, corners)
    if mode == _NEAREST:
        return [(places.detach().round(), places.nan_to_num(0).clamp(0, 1) * 0 + 1)]
    first = places.detach().floor()
    return [(first, 1 - (places - first)), (first + 1, places - first)]


def _grid_sample(
    settings: Settings, x: Tensor, grid: Tensor, mode: int, padding: int, corners: bool
) -> Tensor:
    if not is_ordinary(x, grid):
        raise NotCovered
    require_real_type(x.dtype)
    check_beside("the grid", grid, x.dtype, "the input", x)
    sizes = x.shape[2:]
    if not (x.ndim == grid.ndim in (4, 5 - (mode == _CUBIC)) and all(sizes)) or (
        len(x),
        len(sizes),
    ) != (len(grid), grid.shape[-1]):
        raise BadInputError(f"a grid of {list(grid.shape)} cannot sample {list(x.shape)} that way")
    wide = torch.promote_types(x.dtype, torch.float32)
    coordinates = grid.to(wide).flatten(1, -2)[:, None].unbind(-1)[::-1]
    along, pixels = [], x.to(wide).flatten(2)
    for i, length in enumerate(sizes):
        found = []
        for place, weight in _taps(coordinates[i], length, mode, padding, corners):
            inside = (place >= 0) & (place < length)
            offset = torch.where(inside, place, -1).long() * math.prod(sizes[i + 1 :])
            found.append(
                (torch.where(inside, offset, -pixels.shape[2]), torch.where(inside, weight, 0))
            )
        along.append(found)
    # A tap outside the image has a negative offset, and takes the zero before it.
    pixels, total = torch.nn.functional.pad(pixels, (1, 0)), None
    for corner in itertools.product(*along):
        index, weight = corner[0]
        for offset, share in corner[1:]:
            index, weight = index + offset, weight * share
        values = pixels.gather(2, (index + 1).clamp_(min=0).expand(-1, x.shape[1], -1))
        total = values * weight if total is None else total.addcmul(values, weight)
    assert total is not None
    return total.to(x.dtype).view(*x.shape[:2], *grid.shape[1:-1])


def overrides() -> Iterator[Override]:
    yield Override("grid_sampler", _grid_sample, composite=True)
