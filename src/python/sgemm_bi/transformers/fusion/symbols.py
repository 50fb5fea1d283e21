"""Runs a module's `forward` on symbols, to see what it does with its inputs and its children."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Iterator
from typing import Any, cast

from torch import nn

from sgemm_bi.torch._core import private
from sgemm_bi.transformers.patching import with_globals

INPUT, CHILD, GLOBAL = "input", "child", "global"
_SHAPE = 2, 3, 8  # stands for every symbol's, which may then shape views but nothing else


class Symbol:
    """Stands for any value. It comes from an `operation` on `operands`, which may be symbols."""

    def __init__(self, trace: list[Symbol], operation: str, *operands: Any, **named: Any) -> None:
        self.trace, self.operation, self.operands, self.named = trace, operation, operands, named
        self.readers: list[Symbol] = []
        self.contexts = private.open_contexts()
        for each in private.tree_leaves((operands, named)):
            if isinstance(each, Symbol):
                each.readers.append(self)
        trace.append(self)

    shape, ndim = _SHAPE, len(_SHAPE)

    def size(self, dim: int | None = None) -> Any:
        return _SHAPE if dim is None else _SHAPE[dim]

    def __getattr__(self, name: str) -> Symbol:
        if name.startswith("_"):
            raise AttributeError(name)
        return Symbol(self.trace, ".", self, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Symbol:
        return Symbol(self.trace, "()", self, *args, **kwargs)

    def __getitem__(self, index: Any) -> Symbol:
        return Symbol(self.trace, "[]", self, index)

    def __add__(self, other: Any) -> Symbol:
        return Symbol(self.trace, "+", self, other)

    def __mul__(self, other: Any) -> Symbol:
        return Symbol(self.trace, "*", self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __iter__(self) -> Iterator[Symbol]:
        """Only an assignment to several names says how many items there are."""
        caller = cast(Any, inspect.currentframe()).f_back
        step = next(
            each for each in dis.get_instructions(caller.f_code) if each.offset == caller.f_lasti
        )
        if step.opname != "UNPACK_SEQUENCE":
            raise TypeError("a symbol has no length")
        return iter([self[i] for i in range(step.argval)])

    def __bool__(self) -> bool:
        raise TypeError("a symbol has no value")

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Symbol:
        own = next(each for each in private.tree_leaves((args, kwargs)) if isinstance(each, cls))
        return cls(own.trace, "torch", function, args, kwargs)

    def called(self, kind: str) -> str | None:
        """The name of the child or the global that it is a call of."""
        callee = self.operands[0] if self.operation == "()" else None
        return callee.operands[0] if callee is not None and callee.operation == kind else None

    def is_only_call(self) -> bool:
        """Whether it calls a child on one argument, and that child has no other use."""
        return (
            bool(self.called(CHILD))
            and len(self.operands) == 2
            and not self.named
            and len(self.operands[0].readers) == 1
        )


def kinds_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """All that a trace takes from the arguments."""
    kinds = [
        each if each is None or each is True or each is False else ""
        for each in (*args, *kwargs.values())
    ]
    return *kinds, *kwargs


def trace_of(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], opaque: tuple[str, ...] = ()
) -> tuple[list[Symbol], Any] | None:
    """Every symbol in order, and the result. `opaque` names globals that become symbols too.

    It is None if the code needs values, sets a member of the module, or runs a step in a context
    such as `no_grad` or a checkpoint, which a fused function would leave out.
    """
    trace: list[Symbol] = []

    def symbol(place: int | str, value: Any) -> Any:
        return value if value is None or isinstance(value, bool) else Symbol(trace, INPUT, place)

    twin = private.with_children(
        module, {name: Symbol(trace, CHILD, name) for name, _ in module.named_children()}
    )
    forward: Callable[..., Any] = type(module).forward
    members = dict(vars(twin))
    try:
        if opaque:
            forward = with_globals(
                forward, **{name: Symbol(trace, GLOBAL, name) for name in opaque}
            )
        result = forward(
            twin,
            *(symbol(*each) for each in enumerate(args)),
            **{name: symbol(name, each) for name, each in kwargs.items()},
        )
    except Exception:  # it does something else
        return None
    is_unchanged = all(members.get(name, members) is each for name, each in vars(twin).items())
    is_direct = all(each.contexts == trace[0].contexts for each in trace)
    return (trace, result) if is_unchanged and is_direct else None
