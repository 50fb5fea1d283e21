"""Registers one of the mode's kernels, and sends calls to it or past it."""

from __future__ import annotations

import functools
import itertools
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from sgemm_bi import _native
from sgemm_bi.torch._aten.overrides import COMPOSITE, SKIPPED
from sgemm_bi.torch._core import private_dispatcher
from sgemm_bi.torch._core.cached_calls import CACHES
from sgemm_bi.torch._core.fast_paths import warn_off
from sgemm_bi.torch._dispatch import named_tensors
from sgemm_bi.torch._dispatch.self_tests import PATCHING, can_patch, can_read_stacks
from sgemm_bi.torch._dispatch.table import Table

_numbers = itertools.count(1)
_failures: list[OSError] = []


def _shown_by(key: str) -> str:
    """No library has a kernel for PrivateUse3, so it shows the composite one."""
    return "PrivateUse3" if key == COMPOSITE else key


def computed_kernel(operator: Any, key: str) -> Any:
    return private_dispatcher.computed_kernel(operator, _shown_by(key))


@functools.cache
def _caching_kernel(python: int) -> int:
    """The boxed function to put in the place of `python`."""
    return _native.caching_kernel(python, private_dispatcher.plain_dispatch_keys())


def _note_failure(why: OSError) -> None:
    if not _failures:
        warn_off(PATCHING, why)
    _failures.append(why)


class Route:
    """Without a `Table`, every call reaches the Python kernel, which must pass it on by itself."""

    def __init__(
        self, operator: Any, key: str, kernel: Callable[..., Any], caches: bool, gated: bool
    ) -> None:
        self._operator, self._key, self._number = operator, key, next(_numbers)
        self._ours: Sequence[int] = ()
        self.stock_function = 0  # PyTorch's boxed one, if its calls can be cached
        self._table = self._find_table()
        self.covers_python_kernel = self._table is not None or self._lists_python_kernel()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self.remove = private_dispatcher.register_kernel(operator, key, kernel, self._number)
        self.kernel = computed_kernel(operator, key)
        if self._table is not None:
            try:
                bit = private_dispatcher.bit_of_key(key) if key in SKIPPED else 0
                self._table.find(self.kernel, bit)
                self._choose_functions(self._table, caches, gated)
            except OSError as why:
                self._table = None
                _note_failure(why)

    def _find_table(self) -> Table | None:
        try:
            return Table(self._operator) if can_patch() else None
        except OSError as why:
            _note_failure(why)
            return None

    def _lists_python_kernel(self) -> bool:
        source = private_dispatcher.source_of_kernel(self._operator, _shown_by(self._key), True)
        return bool(source) and not re.search(r"\.(cpp|cu|h):", source)

    def _choose_functions(self, table: Table, caches: bool, gated: bool) -> None:
        self.covers_python_kernel, boxed = table.covers_python_kernel, table.boxed
        stock = [functions[0] for functions in table.stock.values()]
        if stock and can_read_stacks():
            boxed = named_tensors.guarded(self._operator.name(), table.functor, boxed, stock[0])
            if gated and CACHES and len(set(stock)) == 1:
                boxed = _native.gated_kernel(table.functor, boxed, stock[0])
            elif caches and CACHES:
                boxed = _caching_kernel(boxed)
                self.stock_function = stock[0] if len(set(stock)) == 1 else 0
        self._ours = boxed, 0, 0

    def is_displaced(self) -> bool:
        """Whether a later registration has taken its place."""
        if self._table is not None:
            return self._table.is_displaced()
        source = private_dispatcher.source_of_kernel(self._operator, self._key, False)
        return source != f"sgemm_bi:{self._number}"

    def send(self, to_python: bool) -> None:
        if self._table is not None:
            for start, stock in self._table.stock.items():
                self._table.write(start, self._ours if to_python else stock)
            self._table.skip_key(not to_python)
