"""Random numbers on tensors, and the keys that they are drawn with."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch import Generator, Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.launch import is_aligned, launch
from sgemm_bi.torch._core.reports import NotCovered, inside_report

_TYPES = {**DTYPES, torch.bool: _c.BOOL, torch.int64: _c.I64}
_OFFSET_STEP = 4  # the least that a CUDA generator can advance
_MOST_TWINS, _MOST_SKIPPED = 256, 1 << 20

# CPU generators in the states of the CUDA generators that were used last, by seed and offset.
_twins: dict[tuple[int, int], Generator] = {}
_drawing = threading.Lock()


def _twin_of(seed: int, offset: int) -> Generator:
    if (seed, offset) in _twins:
        return _twins.pop((seed, offset))
    twin, draws = Generator().manual_seed(seed), offset // _OFFSET_STEP
    with inside_report():
        for done in range(0, draws, _MOST_SKIPPED):
            count = min(draws - done, _MOST_SKIPPED)
            torch.empty(count, dtype=torch.int64, device="cpu").random_(generator=twin)
    return twin


def draw_integer(beside: Tensor, generator: Generator | None) -> int:
    """PyTorch's own draw on a CPU. A CUDA generator gives what a CPU one with its seed would."""
    if beside.is_cuda and torch.cuda.is_current_stream_capturing():
        raise NotCovered("CUDA graph capture")
    number = torch.empty((), dtype=torch.int64, device="cpu")
    if generator is None or generator.device.type == "cpu":
        return int(number.random_(generator=generator))
    with _drawing:
        seed, offset = generator.initial_seed(), generator.get_offset()
        twin = _twin_of(seed, offset)
        number.random_(generator=twin)
        generator.set_offset(offset + _OFFSET_STEP)
        _twins[seed, offset + _OFFSET_STEP] = twin
        if len(_twins) > _MOST_TWINS:
            del _twins[next(iter(_twins))]
    return int(number)


def fill(
    out: Tensor, dtype: torch.dtype, generator: Generator | None, **distribution: Any
) -> Tensor:
    """Draws values of that type for the elements of `out`, in their logical order."""
    direct = out.dtype == dtype and out.is_contiguous() and is_aligned(out)
    values = out if direct else out.new_empty(out.shape, dtype=dtype)
    seed = draw_integer(out, generator)
    call = _c.random(
        out=values.data_ptr(), seed=seed, count=out.numel(), dtype=_TYPES[dtype], **distribution
    )
    launch(out, call)
    return out if direct else out.copy_(values)
