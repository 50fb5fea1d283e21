"""Which overrides each contract has."""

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

_OF_BOTH = _aten_norms, _aten_products, _aten_rows, _aten_transformer, _sdpa
_OF_CONTRACT_2 = (
    _aten_convolution,
    _aten_elementwise,
    _aten_extremes,
    _aten_losses,
    _aten_optimizers,
    _aten_random,
    _aten_scatters,
    _aten_sorting,
    _aten_statistics,
)


@functools.cache
def _first() -> list[Override]:
    covered = [override for module in _OF_BOTH for override in module.OVERRIDES]
    return [*covered, *_escapes.overrides(covered)]


@functools.cache
def _second() -> list[Override]:
    covered = [*_first(), *(each for module in _OF_CONTRACT_2 for each in module.overrides())]
    return [*covered, *_closed_world.overrides(covered), *_autocast.overrides()]


def overrides_of(contract: int) -> Iterator[Override]:
    if contract == 2:
        yield from _closed_world.of_other_libraries()  # which come and go
    yield from _first() if contract == 1 else _second()
