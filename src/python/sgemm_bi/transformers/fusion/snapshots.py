"""Tells whether a module still computes what it did when it was matched with a kernel."""

from __future__ import annotations

import dis
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

_UNWATCHED = "training", "call_super_init", "dump_patches"
_STORES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_SLICE", "STORE_SUBSCR"}


Scope = dict[str, Any]


def _reached_from(scope: Scope, names: tuple[str, ...]) -> Iterator[tuple[Scope, str]]:
    """By `names` of a function's code. `nn`, `functional` and `silu` reach that function."""
    scopes = [scope]
    for each in scopes:
        for name in filter(each.__contains__, names):
            if not inspect.ismodule(value := each[name]):
                if each is scope or inspect.isroutine(value):
                    yield each, name
            elif not any(vars(value) is known for known in scopes):
                scopes.append(vars(value))


def _functions_run(kind: type, function: Any, found: list[FunctionType]) -> list[FunctionType]:
    """It, and the class's methods and the functions of its own file that it calls."""
    function = inspect.unwrap(function)
    if isinstance(function, nn.Module):  # as transformers wraps what a hub's kernel may replace
        function = type(function).forward
    if not isinstance(function, FunctionType) or function in found:
        return found
    found.append(function)
    names, scope = function.__code__.co_names, function.__globals__
    enclosed = inspect.getclosurevars(function).nonlocals.values()
    for each in (
        *(each for each in enclosed if isinstance(each, FunctionType)),
        *(getattr(kind, name) for name in names if _is_method(kind, name)),
        *(
            scope[name]
            for name in names
            if getattr(scope.get(name), "__module__", None) == function.__module__
        ),
    ):
        _functions_run(kind, each, found)
    return found


def _is_method(kind: type, name: str) -> bool:
    own = inspect.getattr_static(kind, name, None)
    return not hasattr(nn.Module, name) and isinstance(own, FunctionType | staticmethod)


def _is_setting(value: object) -> bool:
    return isinstance(value, bool | int | float | str | None)


def calls_for_effect(code: CodeType) -> bool:
    """Whether it drops the result of a call, as in `kept.append(y)`."""
    pairs = itertools.pairwise(each.opname for each in dis.get_instructions(code))
    return any(first.startswith("CALL") and second == "POP_TOP" for first, second in pairs)


def has_side_effects(kind: type, method: str) -> bool:
    """Whether it or its helpers do that, or store to anything but a local name."""
    return any(
        calls_for_effect(function.__code__)
        or any(each.opname in _STORES for each in dis.get_instructions(function))
        for function in _functions_run(kind, getattr(kind, method), [])
    )


def _source_of(function: Any) -> tuple[str, int]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return getattr(function, "__module__", ""), code.co_firstlineno if code else 0


class Code:
    """A class's method, and the other methods, constants, globals and functions that it reads."""

    def __init__(self, kind: type, method: str, sources: object = None) -> None:
        """It never holds if `sources` are given and are not its own."""
        self.kind, self.method = kind, method
        functions = _functions_run(kind, getattr(kind, method), [])
        self.names = {name for each in functions for name in each.__code__.co_names}
        others = sorted(
            name
            for name in self.names - {method}
            if _is_method(kind, name) or _is_setting(inspect.getattr_static(kind, name, ()))
        )
        self.members = [(name, getattr(kind, name)) for name in (method, *others)]
        read = {
            (id(scope), name): (scope, name, scope[name])
            for each in functions
            for scope, name in _reached_from(each.__globals__, each.__code__.co_names)
        }
        self.read = list(read.values())
        self.sources = [
            _source_of(each) for *_, each in (*self.members, *self.read) if inspect.isroutine(each)
        ]
        if sources not in (None, self.sources):
            self.members = [(method, None)]

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.kind, self.method, self.sources if self.holds() else [])

    def holds(self) -> bool:
        """It runs several times in each layer of each step, and generators take twice as long."""
        for name, value in self.members:
            if getattr(self.kind, name, self) is not value:
                return False
        for scope, name, value in self.read:  # noqa: SIM110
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
            if (_is_setting(each) or inspect.isroutine(each))
            and name not in (*free, *_UNWATCHED)
            and (not name.startswith("_") or name in self.code.names)
        ]
        self.settings += [
            (name, None)  # not to be shadowed
            for name, each in self.code.members[1:]
            if not (_is_setting(each) and (name in vars(module) or name in free))
        ]

    def holds(self, module: nn.Module) -> bool:
        own = module.__dict__
        for name, value in self.settings:
            if own.get(name) != value:
                return False
        return type(module) is self.code.kind and self.code.holds()
