"""Tells whether a module still computes what it did when it was matched with a kernel."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from torch import nn

_UNWATCHED = "training", "call_super_init", "dump_patches"


def _globals_read(function: Any, seen: set[int]) -> Iterator[tuple[dict[str, Any], str]]:
    """By it, and by the functions of its own file that it calls."""
    function = inspect.unwrap(function)
    if isinstance(function, nn.Module):  # as transformers wraps what a hub's kernel may replace
        function = type(function).forward
    if not isinstance(function, FunctionType) or id(function) in seen:
        return
    seen.add(id(function))
    for each in inspect.getclosurevars(function).nonlocals.values():
        if isinstance(each, FunctionType):
            yield from _globals_read(each, seen)
    for name in filter(function.__globals__.__contains__, function.__code__.co_names):
        value = function.__globals__[name]
        if not inspect.ismodule(value):
            yield function.__globals__, name
        if getattr(value, "__module__", None) == function.__module__:
            yield from _globals_read(value, seen)


def _source_of(function: Any) -> tuple[str, int]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return getattr(function, "__module__", ""), code.co_firstlineno if code else 0


class Code:
    """A class's method, and the globals that it reads."""

    def __init__(self, kind: type, method: str, sources: object = None) -> None:
        """It never holds if `sources` are given and are not its own."""
        self.kind, self.method, self.function = kind, method, getattr(kind, method)
        self.read = [
            (scope, name, scope[name]) for scope, name in _globals_read(self.function, set())
        ]
        functions = (
            self.function,
            *(each for _, _, each in self.read if isinstance(each, FunctionType)),
        )
        self.sources = [_source_of(each) for each in functions]
        if sources not in (None, self.sources):
            self.function = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.kind, self.method, self.sources if self.holds() else [])

    def holds(self) -> bool:
        if getattr(self.kind, self.method) is not self.function:
            return False
        for scope, name, value in self.read:  # noqa: SIM110, since a generator takes twice as long
            if scope[name] is not value:
                return False
        return True


class Snapshot:
    """A module's code and its settings, apart from those in `free`, which are read at each call."""

    def __init__(
        self, module: nn.Module, method: str = "forward", free: tuple[str, ...] = ()
    ) -> None:
        self.code = Code(type(module), method)
        self.settings = [
            (name, each)
            for name, each in vars(module).items()
            if (isinstance(each, bool | int | float | str | None) or inspect.isroutine(each))
            and name not in (*free, *_UNWATCHED)
            and not name.startswith("_")
        ]

    def holds(self, module: nn.Module) -> bool:
        """It runs several times in each layer of each step, so it spares calls."""
        code = self.code
        if type(module) is not code.kind or getattr(code.kind, code.method) is not code.function:
            return False
        own = module.__dict__
        for name, value in self.settings:
            if own.get(name) != value:
                return False
        return not code.read or code.holds()
