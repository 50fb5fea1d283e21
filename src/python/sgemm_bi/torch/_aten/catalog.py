"""All of the mode's overrides."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from sgemm_bi.torch._aten import (
    attention,
    autocast,
    closed_world,
    convolution,
    elementwise,
    extremes,
    losses,
    norms,
    optimizers,
    products,
    random,
    rows,
    scatters,
    sorting,
    statistics,
    transformer,
    unreported,
)
from sgemm_bi.torch._aten.overrides import Override

_MODULES = (
    convolution,
    elementwise,
    extremes,
    losses,
    norms,
    optimizers,
    products,
    random,
    rows,
    scatters,
    sorting,
    statistics,
    transformer,
    attention,
)


@functools.cache
def computing() -> list[Override]:
    """Those that give results of their own."""
    return [each for module in _MODULES for each in module.overrides()]


@functools.cache
def _lasting() -> list[Override]:
    covered = [*computing(), *unreported.overrides(computing())]
    return [*covered, *closed_world.overrides(covered), *autocast.overrides()]


def every_override() -> Iterator[Override]:
    """Of two for one dispatch entry, the later one holds."""
    yield from closed_world.of_other_libraries()  # which come and go
    yield from _lasting()
