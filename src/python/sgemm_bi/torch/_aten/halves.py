"""Makes a CPU round float64 to float16 by way of float32, as GPUs do.

PyTorch rounds it at once on aarch64, and its newest versions do on x86 too. Elsewhere there
are no overrides here.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._aten.forms import DEVICES
from sgemm_bi.torch._aten.overrides import Override, find_operator
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.launch import single
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.settings import Settings

_SINGLES = {torch.float64: torch.float32, torch.complex128: torch.complex64}
_HALVES = torch.float16, torch.complex32
# By the devices for which the host converts their operands, and the mode has no other override.
_OPERATORS = {
    ("CPU",): "copy_",
    ("CUDA",): "threshold threshold_ threshold.out threshold_backward",
    DEVICES: "fill_.Scalar fill_.Tensor masked_fill_.Scalar index_fill_.int_Scalar scalar_tensor "
    "nan_to_num.out scatter.value scatter_.value scatter.value_out",
}


def rounds_at_once() -> bool:
    above_a_tie = 1 + 2**-11 + 2**-40  # which is a tie in float32
    with private.without_modes():
        return torch.tensor(above_a_tie, dtype=torch.float16, device="cpu").item() != 1


def _as_single(given: Any) -> Any:
    """It itself, if that would change nothing."""
    if isinstance(given, Tensor):
        return given.to(_SINGLES[given.dtype]) if given.dtype in _SINGLES else given
    if not isinstance(given, float) or not math.isfinite(single(given)):
        return given
    rounded = ctypes.c_float(given).value
    return given if rounded == given else rounded


def _by_way_of_singles(operator: Any, settings: Settings, *args: Any, **kwargs: Any) -> Any:
    if getattr(args[0], "dtype", kwargs.get("dtype")) not in _HALVES:
        raise NotCovered
    narrowed = [_as_single(each) for each in args]
    if all(each is given for each, given in zip(narrowed, args, strict=True)):
        raise NotCovered
    return operator(*narrowed, **kwargs)


def overrides() -> Iterator[Override]:
    for keys, names in _OPERATORS.items() if rounds_at_once() else ():
        for name in names.split():
            run = partial(_by_way_of_singles, find_operator(f"aten::{name}"))
            yield Override(name, run, keys=keys, traced=False, cached=name == "copy_")
