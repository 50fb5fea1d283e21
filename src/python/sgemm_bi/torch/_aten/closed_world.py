"""Reports every operator that is neither ours nor, by operators.ini, exact."""

from __future__ import annotations

import configparser
import functools
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._aten.forms import DEVICES
from sgemm_bi.torch._aten.overrides import Override, find_operator
from sgemm_bi.torch._core import private, private_dispatcher
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.settings import Settings

_REASON = "its bits may differ between devices"
_ADDS_ACROSS_RANKS = re.compile(r"(c10d|symm_mem)::\w*(reduce|matmul|_mm)")


@functools.cache
def table() -> dict[str, frozenset[str]]:
    parser = configparser.ConfigParser()
    parser.read_string(Path(__file__).with_name("operators.ini").read_text(encoding="utf-8"))
    return {kind: frozenset(names.split()) for kind, names in parser["operators"].items()}


def base_name(name: str) -> str:
    """Without the namespace, the overload, or the mark of an in-place form."""
    packet = name.partition("::")[2].partition(".")[0]
    return packet if packet.endswith("__") else packet.removesuffix("_")


def _report(settings: Settings, *args: Any, **kwargs: Any) -> None:
    raise NotCovered(_REASON)


def _report_floats(settings: Settings, *args: Any, **kwargs: Any) -> None:
    for each in private.tree_leaves((args, kwargs)):
        dtype = each.dtype if isinstance(each, Tensor) else each
        if isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex):
            raise NotCovered(_REASON)
    raise NotCovered


def _one_by_one(operator: Any, settings: Settings, *args: Any, **kwargs: Any) -> Any:
    return private_dispatcher.run_shared_kernel(operator, *args, **kwargs)


def _one_by_one_if_complex(operator: Any, settings: Settings, *args: Any, **kwargs: Any) -> Any:
    """PyTorch itself goes one by one unless all lists have the types of the first."""
    if not any(map(Tensor.is_complex, args[0])):
        raise NotCovered
    return _one_by_one(operator, settings, *args, **kwargs)


def _own_keys(name: str) -> tuple[str, ...]:
    return tuple(key for key in DEVICES if private_dispatcher.has_own_kernel(name, key))


def overrides(covered: Iterable[Override]) -> Iterator[Override]:
    taken = {each.qualified_name for each in covered if "CPU" in each.keys or "CUDA" in each.keys}
    kinds, names = (
        table(),
        [name for name in private_dispatcher.operator_names() if name.startswith("aten::")],
    )
    # An overload with one kernel for all devices calls the overloads that have their own.
    composed = (
        kinds["composed"] | kinds["exact"] | {base_name(name) for name in names if _own_keys(name)}
    )
    for name in names:
        base, keys = base_name(name), _own_keys(name)
        exact_for_integers = {base, f"{base}.{name.partition('.')[2]}"} & kinds[
            "exact_for_integers"
        ]
        if (
            base in kinds["exact"]
            and name.startswith(private_dispatcher.FOREACH)
            and keys
            and not base.endswith(("copy", "zero"))
        ):
            yield Override(
                name, partial(_one_by_one_if_complex, find_operator(name)), keys=keys, traced=False
            )
            continue
        if name in taken or (base in kinds["exact"] and not exact_for_integers):
            continue
        if private_dispatcher.is_shared(name):
            if name.startswith(private_dispatcher.FOREACH):
                yield Override(
                    name, partial(_one_by_one, find_operator(name)), keys=keys, traced=False
                )
                continue
            keys = keys if base in composed else DEVICES
        if keys:
            yield Override(
                name, _report_floats if exact_for_integers else _report, keys=keys, traced=False
            )


@functools.cache
def _is_watched(name: str) -> bool:
    namespace, unwatched = name.partition("::")[0], table()["unwatched"]
    if namespace == "aten" or name in unwatched:
        return False
    return namespace not in unwatched or bool(_ADDS_ACROSS_RANKS.match(name))


def of_other_libraries() -> Iterator[Override]:
    for name in filter(_is_watched, private_dispatcher.unsorted_operator_names()):
        keys = DEVICES if private_dispatcher.is_shared(name) else _own_keys(name)
        if keys:
            yield Override(name, _report_floats, keys=keys, traced=False)
