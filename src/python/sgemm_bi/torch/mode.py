"""The switch that makes an unchanged model batch-invariant."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from sgemm_bi.torch import _aten_products, _aten_rows, _attention
from sgemm_bi.torch._overrides import Settings, installed
from sgemm_bi.torch._versions import require_torch

_OVERRIDES = (*_aten_products.OVERRIDES, *_aten_rows.OVERRIDES, *_attention.OVERRIDES)

# One state for the process, because backward passes run on threads of their own.
_settings: Settings | None = None
_installed = contextlib.ExitStack()
_switching = threading.Lock()


def current_settings() -> Settings | None:
    return _settings


def _switch(settings: Settings | None) -> Settings | None:
    """Gives the settings from before."""
    global _settings
    if settings is not None:
        require_torch(2, 9, "the batch-invariant mode")
    with _switching:
        before = _settings
        if settings != before:
            _settings = None
            _installed.close()
            if settings is not None:
                _installed.enter_context(installed(_OVERRIDES, settings))
            _settings = settings
    return before


def enable_batch_invariant_mode(*, strict: bool = False, tensor_cores: bool = True) -> None:
    """Turns the mode on until it is turned off. See `set_batch_invariant_mode`."""
    _switch(Settings(strict, tensor_cores))


def disable_batch_invariant_mode() -> None:
    """Gives PyTorch its own kernels back."""
    _switch(None)


def is_batch_invariant_mode_enabled() -> bool:
    return _settings is not None


@contextlib.contextmanager
def set_batch_invariant_mode(
    enabled: bool = True, *, strict: bool = False, tensor_cores: bool = True
) -> Iterator[None]:
    """Runs GEMMs, attention, norms, softmaxes and sums here, on every thread, for a block.

    What is not covered raises `UncoveredError` if `strict`. Otherwise PyTorch runs it, it warns
    once, and `uncovered_operations` counts it. Without `tensor_cores`, 16-bit products use the
    scalar tier, which gives the same bits on every GPU. float32 always does.
    """
    before = _switch(Settings(strict, tensor_cores) if enabled else None)
    try:
        yield
    finally:
        _switch(before)
