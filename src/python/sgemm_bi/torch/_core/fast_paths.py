"""The switch for what rests on PyTorch's memory layout, and the warning when that is not as known.

No result depends on a fast path. Without them a small call takes about ten times as long.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable

import torch

from sgemm_bi.torch._core import private

_SETTING = os.environ.get("SGB_FAST_PATHS") or "1"
if _SETTING not in ("0", "1", "check"):
    raise ValueError(f"SGB_FAST_PATHS is {_SETTING!r}, not 0, 1 or check")

CHECKED = _SETTING == "check"  # every cached call is also computed afresh, and compared


class LayoutError(OSError):
    """PyTorch's memory is not laid out as a fast path expects."""


def expect(condition: bool, otherwise: str) -> None:
    if not condition:
        raise LayoutError(otherwise)


def warn_off(path: str, why: Exception) -> None:
    warnings.warn(
        f"sgemm-bi cannot {path} on PyTorch {torch.__version__}: {why}. Results are the same, but "
        "small calls take up to ten times as long. SGB_FAST_PATHS=0 accepts that silently.",
        RuntimeWarning,
        stacklevel=2,
    )


def may_use(path: str, test: Callable[[], None]) -> bool:
    """Whether the switch allows it and its test passes. `path` ends the words "sgemm-bi cannot"."""
    if _SETTING == "0":
        return False
    try:
        with private.without_modes():
            test()
    except Exception as why:  # a private name may be gone too
        warn_off(path, why)
        return False
    return True
