"""The record of what the mode could not run."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections import Counter
from collections.abc import Collection, Iterator
from contextvars import ContextVar

# What `prepare_model` reports, by names that `allow` takes.
PADDING, RECURRENCE, LENGTH = MODEL_LIMITS = "model::padding", "model::recurrence", "model::length"
FLUSHING = "cpu::flush_denormal"  # likewise, of the mode

_counts: Counter[str] = Counter()
_counting = threading.Lock()
_reported = ContextVar("reported", default=False)


class UncoveredError(RuntimeError):
    """The strict mode met an operation that it does not cover."""


class UncoveredWarning(UserWarning):
    """The mode left an operation to PyTorch, so its bits may depend on the batch or device."""


class NotCovered(Exception):
    """An override declines a call. The message says why; with none, PyTorch's result is exact."""


@contextlib.contextmanager
def inside_report() -> Iterator[None]:
    """While PyTorch runs a call that has been reported, its parts are not reported again."""
    token = _reported.set(True)
    try:
        yield
    finally:
        _reported.reset(token)


def is_inside_report() -> bool:
    return _reported.get()


def _count(what: str, message: str) -> None:
    with _counting:
        _counts[what] += 1
        first = _counts[what] == 1
    if first:
        warnings.warn(message, UncoveredWarning, stacklevel=5)


def report(operation: str, why: NotCovered, strict: bool) -> None:
    what = f"{operation} ({why})"
    if strict:
        raise UncoveredError(
            f"sgemm-bi does not cover {what}, and the mode is strict. To let PyTorch run it, "
            f'give the mode allow=["{operation}"]'
        )
    _count(what, f"sgemm-bi does not cover {what}: PyTorch runs it, and it may depend on the batch")


def report_other_overrides(operators: Collection[str]) -> None:
    if operators:
        names = ", ".join(sorted(operators))
        _count(
            f"another library's kernels ({names})",
            f"sgemm-bi's mode conflicts with another library that overrides {names}, as vLLM does "
            "with VLLM_BATCH_INVARIANT=1. Calls that reach its kernels do not have the mode's "
            "bits, so use one of the two. Outside the mode its kernels are as it left them.",
        )


def uncovered_operations(reset: bool = False) -> dict[str, int]:
    """How often the mode has left each kind of call to PyTorch. After `reset` each warns again."""
    with _counting:
        counts = dict(_counts)
        if reset:
            _counts.clear()
    return counts
