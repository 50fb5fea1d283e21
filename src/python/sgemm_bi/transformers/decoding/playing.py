"""Plays a tape, for the number of tokens that it was recorded with or for any other.

Sizes, strides and offsets are linear in that number. So two recordings, of which the second has
one more token, give them all.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.custom_ops import WITHOUT_DISPATCH
from sgemm_bi.transformers.decoding.tape import Call, Memory, Tape, Value
from sgemm_bi.transformers.pages import Unsuited

_Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # a shape, its strides and an offset


class _Play(NamedTuple):
    tensors: list[Any]  # that own the memories, by their numbers
    layouts: list[_Layout]
    extra: int  # tokens, beyond those of the first recording


class _Varying(NamedTuple):
    """An argument that is not the same in every play."""

    of: Callable[[_Play], Any]


def _expect(agrees: bool, what: object) -> None:
    if not agrees:
        raise Unsuited(f"its steps depend on the number of tokens, at {what}")


def _view(owner: Tensor, dtype: torch.dtype, layout: _Layout) -> Tensor:
    shape, strides, offset = layout
    return owner.new_empty(0, dtype=dtype).set_(owner.untyped_storage(), offset, shape, strides)


def _layout_of(value: Value) -> _Layout:
    return value.shape, value.strides, value.offset


def _stretched(first: _Layout, second: _Layout, extra: int) -> _Layout:
    shape, strides = (
        tuple(a + (b - a) * extra for a, b in zip(*pair, strict=True))
        for pair in zip(first[:2], second[:2], strict=True)
    )
    return shape, strides, first[2] + (second[2] - first[2]) * extra


class Player:
    """Without a `longer` tape, it serves one number of tokens."""

    def __init__(self, tape: Tape, longer: Tape | None = None) -> None:
        longer = longer or tape
        _expect(len(tape.calls) == len(longer.calls), "their count")
        self._numbers: dict[tuple[Memory, Memory], int] = {}
        self._layouts: dict[tuple[_Layout, _Layout], int] = {}
        self._stretched: tuple[int | None, list[_Layout]] = None, []  # as the last play had them
        self._last_uses: dict[int, int] = {}
        self._steps: list[tuple[Any, Any, Any, list[tuple[int, int]]]] = []
        for pair in zip(tape.inputs, longer.inputs, strict=True):
            self._add(*pair)
        for calls in zip(tape.calls, longer.calls, strict=True):
            self._add_step(*calls)
        self._result = self._argument(tape.result, longer.result)
        self._freed: list[list[int]] = [[] for _ in range(len(self._steps) + 1)]
        for number, step in self._last_uses.items():
            self._freed[step].append(number)

    def _add(self, first: Value, second: Value) -> int:
        number = self._numbers[first.memory, second.memory] = len(self._numbers)
        self._last_uses[number] = len(self._steps)
        return number

    def _add_step(self, first: Call, second: Call) -> None:
        name = getattr(first.function, "__name__", "")
        _expect(first.function is second.function, name)
        try:
            args = self._argument(first.args, second.args)
            kwargs = self._argument(first.kwargs, second.kwargs)
        except Unsuited as why:
            raise Unsuited(f"{why}, in {name}") from None
        results = enumerate(zip(first.results, second.results, strict=True))
        made = [(i, self._add(a, b)) for i, (a, b) in results if a and b]
        function = WITHOUT_DISPATCH.get(first.function, first.function)
        self._steps.append((function, args, kwargs, made))

    def _argument(self, first: Any, second: Any) -> Any:
        _expect(type(first) is type(second), type(first).__name__)
        if isinstance(first, Value):
            return self._tensor(first, second)
        if isinstance(first, dict):
            items = self._argument(list(first.items()), list(second.items()))
            return _Varying(lambda play: dict(items.of(play))) if _varies(items) else dict(items)
        if isinstance(first, list | tuple):
            _expect(len(first) == len(second), "a list")
            make = getattr(first, "_make", type(first))
            parts = list(map(self._argument, first, second))
            if not any(map(_varies, parts)):
                return make(parts)
            return _Varying(
                lambda play: make([each.of(play) if _varies(each) else each for each in parts])
            )
        if type(first) is int and first != second:
            return _Varying(lambda play: first + (second - first) * play.extra)
        _expect(repr(first) == repr(second), first)  # which lets a NaN equal itself
        return first

    def _tensor(self, first: Value, second: Value) -> Any:
        _expect((first.dtype, len(first.shape)) == (second.dtype, len(second.shape)), "a tensor")
        layouts, dtype = (_layout_of(first), _layout_of(second)), first.dtype
        kind = self._layouts.setdefault(layouts, len(self._layouts))
        number = self._numbers.get((first.memory, second.memory))
        if number is None:
            kept = _kept(first.memory, second.memory)
            if layouts[0] == layouts[1]:
                return _view(kept, dtype, layouts[0])
            return _Varying(lambda play: _view(kept, dtype, play.layouts[kind]))
        self._last_uses[number] = len(self._steps)

        def view(play: _Play) -> Tensor:
            owner: Tensor = play.tensors[number]
            if owner.dtype != dtype:
                return _view(owner, dtype, play.layouts[kind])
            return owner.as_strided(*play.layouts[kind])

        return _Varying(view)

    def __call__(self, extra: int = 0, *inputs: Tensor) -> Tensor:
        """For so many more tokens than the first tape had. Frees each memory after its last use."""
        tensors: list[Any] = [None] * len(self._numbers)
        for i, each in enumerate(inputs):
            is_plain = each.is_contiguous() and not each.storage_offset()
            tensors[i] = each if is_plain else each.clone(memory_format=torch.contiguous_format)
        if self._stretched[0] != extra:
            self._stretched = extra, [_stretched(*each, extra) for each in self._layouts]
        play = _Play(tensors, self._stretched[1], extra)
        for (function, args, kwargs, made), freed in zip(self._steps, self._freed, strict=False):
            results = function(
                *(args.of(play) if _varies(args) else args),
                **(kwargs.of(play) if _varies(kwargs) else kwargs),
            )
            results = [results] if isinstance(results, Tensor) else private.tree_leaves(results)
            for i, number in made:
                tensors[number] = results[i]
            del results
            for number in freed:
                tensors[number] = None
        result: Tensor = self._result.of(play) if _varies(self._result) else self._result
        return result


def _varies(argument: Any) -> bool:
    return type(argument) is _Varying


def _kept(first: Memory, second: Memory) -> Tensor:
    """A weight, or a constant that each recording has made from Python's numbers."""
    a, b = first.given, second.given
    if a is None or b is None:
        raise Unsuited("a step reads what no earlier one has made")
    is_same = private.identity_of_storage(a) == private.identity_of_storage(b)
    _expect(is_same or (not first.is_changed and torch.equal(a, b)), "a constant")
    return a
