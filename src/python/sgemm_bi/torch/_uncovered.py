"""The record of what the mode could not run."""

from __future__ import annotations

import threading
import warnings
from collections import Counter

_counts: Counter[str] = Counter()
_counting = threading.Lock()


class UncoveredError(RuntimeError):
    """The strict mode met an operation that it cannot make batch-invariant."""


class UncoveredWarning(UserWarning):
    """The mode left an operation to PyTorch, so its result may depend on the batch."""


class NotCovered(Exception):
    """An override declines a call. The message says why; with none, PyTorch's result is exact."""


def report(operation: str, reason: str, strict: bool) -> None:
    what = f"{operation} ({reason})"
    if strict:
        raise UncoveredError(f"sgemm-bi does not cover {what}, and the mode is strict")
    with _counting:
        _counts[what] += 1
        first = _counts[what] == 1
    if first:
        warnings.warn(
            f"sgemm-bi does not cover {what}: PyTorch runs it, and it may depend on the batch",
            UncoveredWarning,
            stacklevel=5,
        )


def uncovered_operations(reset: bool = False) -> dict[str, int]:
    """How often the mode has left each kind of call to PyTorch. After `reset` each warns again."""
    with _counting:
        counts = dict(_counts)
        if reset:
            _counts.clear()
    return counts
