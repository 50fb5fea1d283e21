"""The mode's overrides of short Fourier transforms, such as those of `stft`, as GEMMs."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sgemm_bi.torch._aten.forms import every_form
from sgemm_bi.torch._aten.overrides import Override
from sgemm_bi.torch._aten.tables import table_cache
from sgemm_bi.torch._core import private_dispatcher
from sgemm_bi.torch._core.reports import NotCovered

_LONGEST = 2048  # points


def _waves(points: int, bins: int, device: torch.device) -> Tensor:
    """The cosines and sines of a forward transform, as [points, bins, 2]."""
    steps = torch.arange(points, device=device)
    angles = steps.double() * (-2 * math.pi / points)
    circle = torch.stack([angles.cos(), angles.sin()], 1)
    circle = torch.where((4 * steps % points == 0)[:, None], circle.round(), circle)
    return circle[steps[:, None] * steps[:bins] % points]


@table_cache(8)
def _matrix(kind: str, points: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A complex number's two parts are adjacent, in the rows as in the columns."""
    halved = kind in ("from real", "to real")
    waves = _waves(points, points // 2 + 1 if halved else points, device)
    if kind == "from real":
        return waves.flatten(1).to(dtype)
    if kind == "to real":  # each bin stands for its mirror image too
        bins = torch.arange(waves.shape[1], device=device)
        return (waves * (1 + (2 * bins % points != 0))[:, None]).flatten(1).T.to(dtype)
    cosines, sines = waves[..., 0], waves[..., 1] * (1 if kind == "forward" else -1)
    rows = torch.stack([cosines, sines], 2), torch.stack([-sines, cosines], 2)
    return torch.stack(rows, 1).flatten(2).flatten(0, 1).to(dtype)


def _along(kind: str, x: Tensor, dim: int, points: int) -> Tensor:
    if x.dtype.to_real() not in (torch.float32, torch.float64):
        raise NotCovered(str(x.dtype))
    if points > _LONGEST:
        raise NotCovered(f"more than {_LONGEST} points")
    rows = x.movedim(dim, -1)
    rows = torch.view_as_real(rows.resolve_conj()).flatten(-2) if x.is_complex() else rows
    matrix = _matrix(kind, points, rows.dtype, x.device)
    result = rows.reshape(-1, len(matrix)).mm(matrix).view(*rows.shape[:-1], matrix.shape[1])
    if kind != "to real":
        result = torch.view_as_complex(result.unflatten(-1, (matrix.shape[1] // 2, 2)))
    return result.movedim(-1, dim)


def _scaled(x: Tensor, points: int, normalization: int) -> Tensor:
    """A new tensor, as autograd wants of a result."""
    return x / (1, math.sqrt(points), points)[normalization]


def _complex(x: Tensor, dims: list[int], forward: bool) -> Tensor:
    for dim in reversed(dims):
        x = _along("forward" if forward else "backward", x, dim, x.shape[dim])
    return x


def _complex_to_complex(x: Tensor, dims: list[int], normalization: int, forward: bool) -> Tensor:
    return _scaled(_complex(x, dims, forward), math.prod(x.shape[i] for i in dims), normalization)


def _real_to_complex(x: Tensor, dims: list[int], normalization: int, onesided: bool) -> Tensor:
    if not onesided:
        return _complex_to_complex(x.to(x.dtype.to_complex()), dims, normalization, True)
    result = _complex(_along("from real", x, dims[-1], x.shape[dims[-1]]), dims[:-1], True)
    return _scaled(result, math.prod(x.shape[i] for i in dims), normalization)


def _complex_to_real(x: Tensor, dims: list[int], normalization: int, points: int) -> Tensor:
    bins = _complex(x.narrow(dims[-1], 0, points // 2 + 1), dims[:-1], False)
    result = _along("to real", bins, dims[-1], points)
    return _scaled(result, math.prod(result.shape[i] for i in dims), normalization)


def overrides() -> Iterator[Override]:
    functions = _complex_to_complex, _real_to_complex, _complex_to_real
    for name, function in zip(private_dispatcher.FOURIER, functions, strict=True):
        yield from every_form(name, function)
