"""All of the mode's overrides."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from sgemm_bi.torch import (
    _aten_convolution,
    _aten_elementwise,
    _aten_extremes,
    _aten_losses,
    _aten_norms,
    _aten_optimizers,
    _aten_products,
    _aten_random,
    _aten_rows,
    _aten_scatters,
    _aten_sorting,
    _aten_statistics,
    _aten_transformer,
    _autocast,
    _closed_world,
    _escapes,
    _sdpa,
)
from sgemm_bi.torch._overrides import Override

_MODULES = (
    _aten_convolution,
    _aten_elementwise,
    _aten_extremes,
    _aten_losses,
    _aten_norms,
    _aten_optimizers,
    _aten_products,
    _aten_random,
    _aten_rows,
    _aten_scatters,
    _aten_sorting,
    _aten_statistics,
    _aten_transformer,
    _sdpa,
)


@functools.cache
def computing() -> list[Override]:
    """Those that give results of their own."""
    return [each for module in _MODULES for each in module.overrides()]


@functools.cache
def _lasting() -> list[Override]:
    named = [*computing(), *_escapes.overrides(computing())]
    return [*named, *_closed_world.overrides(named), *_autocast.overrides()]


def every_override() -> Iterator[Override]:
    """Of two for one dispatch entry, the later one holds."""
    yield from _closed_world.of_other_libraries()  # which come and go
    yield from _lasting()
