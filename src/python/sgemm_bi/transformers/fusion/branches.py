"""Finds a layer's residual branches, and what each does first with its norm's result."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from sgemm_bi.torch._core import private
from sgemm_bi.transformers.fusion.mlps import is_fused_activation
from sgemm_bi.transformers.fusion.rope import ROTATE
from sgemm_bi.transformers.fusion.snapshots import calls_for_effect, has_side_effects
from sgemm_bi.transformers.fusion.symbols import CHILD, GLOBAL, INPUT, Symbol, trace_of
from sgemm_bi.transformers.patching import code_of

NORMED, CONSTANT = "normed", "constant"
_OPAQUE = ROTATE, "ALL_ATTENTION_FUNCTIONS"

# An argument's place or name, and then NORMED, an INPUT and its place, or a CONSTANT and its value.
Source = tuple[int | str, str, Any]


class Branch(NamedTuple):
    """x + after(body(norm(x))), in the names of a layer's children."""

    norm: str
    body: str
    sources: tuple[Source, ...]  # of the body's arguments
    after: tuple[str | int, ...]  # children to call, and items to take


class Opening(NamedTuple):
    """Of a branch's body, in the names of its children."""

    readers: tuple[str, ...] = ()  # all that read the norm's result, in order
    head_norms: tuple[str, ...] = ()  # whose results are only transposed and rotated
    dropped: tuple[tuple[str, ...], ...] = ()  # chains: any activation, a layer and a dropout


def _source_of(place: int | str, value: Any, normed: Symbol) -> Source | None:
    if value is normed:
        return place, NORMED, None
    if isinstance(value, Symbol):
        return (place, INPUT, value.operands[0]) if value.operation == INPUT else None
    return (place, CONSTANT, value) if isinstance(value, bool | str | None) else None


def _branch_of(x: Any, y: Any) -> Branch | None:
    """If y is a branch from x, which nothing else reads but their sum."""
    if not (isinstance(x, Symbol) and isinstance(y, Symbol) and len(x.readers) == 2):
        return None
    normed = x.readers[0]
    if not (normed.is_only_call() and len(normed.readers) == 1):
        return None
    body, after = normed.readers[0], list[str | int]()
    while y is not body:
        if y.is_only_call() and isinstance(y.operands[1], Symbol):
            step, y = y.called(CHILD), y.operands[1]
        elif y.operation == "[]" and isinstance(y.operands[1], int):
            y, step = y.operands
        else:
            return None
        after.insert(0, step or 0)
    given: Any = (*enumerate(body.operands[1:]), *body.named.items())
    sources: Any = tuple(_source_of(place, value, normed) for place, value in given)
    norm, name = normed.called(CHILD), body.called(CHILD)
    return Branch(norm, name, sources, tuple(after)) if norm and name and all(sources) else None


def branches_of(
    layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Branch, ...]:
    """Those from its first argument to its result. There are none if it does anything else."""
    if has_side_effects(type(layer), "forward"):
        return ()
    trace, x = trace_of(layer, args, kwargs) or ([], None)
    branches: list[Branch] = []
    while isinstance(x, Symbol) and x.operation == "+":
        a, b = x.operands
        x, branch = (a, found) if (found := _branch_of(a, b)) else (b, _branch_of(b, a))
        if branch is None:
            return ()
        branches.insert(0, branch)
    steps = sum(each.operation not in (INPUT, CHILD, "[]") for each in trace)
    known = sum(3 + sum(isinstance(each, str) for each in branch.after) for branch in branches)
    starts = isinstance(x, Symbol) and (x.operation, x.operands) == (INPUT, (0,))
    return tuple(branches) if starts and steps == known else ()


def _head_norm_before(heads: Any) -> str | None:
    """If they are `norm(x).transpose(1, 2)`, and no step has another reader."""
    if not (isinstance(heads, Symbol) and heads.operation == "()" and heads.operands[1:] == (1, 2)):
        return None
    method = heads.operands[0]
    if method.operation != "." or method.operands[1] != "transpose":
        return None
    normed: Symbol = method.operands[0]
    return (
        normed.called(CHILD)
        if normed.is_only_call() and len(heads.readers) == len(normed.readers) == 1
        else None
    )


def _dropped_layers(
    body: nn.Module, trace: list[Symbol], normed: Symbol
) -> Iterator[tuple[str, ...]]:
    """The children in each `dropout(layer(x))` or `dropout(layer(activation(x)))`.

    x is not the norm's result.
    """
    chain: list[str] = []
    for first, second in itertools.pairwise(trace):
        is_link = first.is_only_call() and second.is_only_call() and first.readers == [second]
        if not (is_link and first.operands[1] is not normed and second.operands[1] is first):
            chain = []
            continue
        name, last = (each.called(CHILD) or "" for each in (first, second))
        if isinstance(private.child_of(body, last), nn.Dropout):
            yield *chain, name, last
        chain = [name] if is_fused_activation(private.child_of(body, name)) else []


def opening_of(
    body: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], place: int | str
) -> Opening:
    """`place` is that of the norm's result among the arguments."""
    if calls_for_effect(code_of(type(body).forward)):  # which could keep a symbol
        return Opening()
    trace, result = trace_of(body, args, kwargs, _OPAQUE) or ([], None)
    if not trace:
        return Opening()
    Symbol(trace, "return", result)
    (normed,) = (each for each in trace if (each.operation, each.operands) == (INPUT, (place,)))
    is_plain = all(each.is_only_call() for each in normed.readers)
    rotations = [
        each
        for each in trace
        if each.called(GLOBAL) == ROTATE and len(each.operands) == 5 and not each.named
    ]
    norms = [_head_norm_before(each) for rotation in rotations for each in rotation.operands[1:3]]
    return Opening(
        tuple(each.called(CHILD) or "" for each in normed.readers) if is_plain else (),
        tuple(filter(None, norms)) if all(norms) else (),
        tuple(_dropped_layers(body, trace, normed)),
    )
