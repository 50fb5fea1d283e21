"""All of the mode's overrides."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch

from sgemm_bi.torch._aten import (
    attention,
    autocast,
    bags,
    closed_world,
    collectives,
    complex_numbers,
    convolution,
    doubles,
    elementwise,
    extremes,
    folds,
    fourier,
    grids,
    halves,
    linalg,
    losses,
    norms,
    optimizers,
    products,
    random,
    recurrent,
    resampling,
    rows,
    scatters,
    sorting,
    special,
    statistics,
    transformer,
    unreported,
)
from sgemm_bi.torch._aten.overrides import Override
from sgemm_bi.torch._core.cached_calls import do_not_cache
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.settings import Settings

_MODULES = (
    bags,
    complex_numbers,
    convolution,
    elementwise,
    extremes,
    folds,
    fourier,
    grids,
    linalg,
    losses,
    norms,
    optimizers,
    products,
    random,
    recurrent,
    resampling,
    rows,
    scatters,
    sorting,
    special,
    statistics,
    transformer,
    attention,
)


def _with_other_types(usual: Override, others: dict[str, Override]) -> Override:
    """`others` take the calls that it declines, by the type that it gives as its reason."""

    def run(settings: Settings, *args: Any, **kwargs: Any) -> Any:
        try:
            return usual.run(settings, *args, **kwargs)
        except NotCovered as why:
            if (other := others.get(str(why))) is None:
                raise
        if settings.tracing:  # the graph keeps PyTorch's operator
            raise NotCovered
        result = other.run(settings, *args, **kwargs)
        do_not_cache()
        return result

    return dataclasses.replace(usual, run=run) if others else usual


@functools.cache
def computing() -> list[Override]:
    """Those that give results of their own."""
    others: dict[str, dict[str, Override]] = {}
    for each in doubles.overrides():
        others.setdefault(each.qualified_name, {})[str(torch.float64)] = each
    for each in complex_numbers.second_overrides():
        types = map(str, complex_numbers.COMPLEX_DTYPES)
        others.setdefault(each.qualified_name, {}).update(dict.fromkeys(types, each))
    usual = (each for module in _MODULES for each in module.overrides())
    return [_with_other_types(each, others.get(each.qualified_name, {})) for each in usual]


@functools.cache
def lasting() -> list[Override]:
    """All but those that report other libraries' operators."""
    covered = [*computing(), *unreported.overrides(computing())]
    return [
        *covered,
        *closed_world.overrides(covered),
        *autocast.overrides(),
        *halves.overrides(),
        *collectives.overrides(),
    ]


@functools.cache
def decompositions() -> dict[Any, Any]:
    """What tracing must run in the place of PyTorch's own decompositions, if anything."""
    return dict(resampling.decompositions()) | dict.fromkeys(
        each.operator for each in recurrent.overrides()
    )
