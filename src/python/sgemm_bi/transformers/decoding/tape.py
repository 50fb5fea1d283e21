"""Records the operators that some work runs, so that they can be fused and run again without it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgemm_bi.torch._core import private


@dataclass(eq=False)
class Memory:
    """One storage. The work made it, unless it has a `given` one."""

    size: int  # in bytes
    given: Tensor | None = None
    is_changed: bool = False  # in place, by an operator


@dataclass(frozen=True)
class Value:
    """A tensor, as a view of its memory. So operators that only make views are not recorded."""

    memory: Memory
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    def is_contiguous(self) -> bool:
        sizes = zip(self.shape, self.strides, strict=True)
        return all(
            size == 1 or step == math.prod(self.shape[i + 1 :])
            for i, (size, step) in enumerate(sizes)
        )

    def has_elements_of(self, other: Value) -> bool:
        """In the same places. A dimension of one may have any stride."""
        steps = zip(self.shape, self.strides, other.strides, strict=False)
        return replace(self, strides=other.strides) == other and all(
            size == 1 or own == others for size, own, others in steps
        )

    def is_aligned(self) -> bool:
        """Whether it is contiguous, starts on 16 bytes, and stays as it is."""
        given = self.memory.given
        start = self.offset * self.dtype.itemsize + (
            0 if given is None else given.untyped_storage().data_ptr()
        )
        return self.is_contiguous() and start % 16 == 0 and not self.memory.is_changed

    def columns(self, pitch: int) -> range | None:
        """Those that it spans in a matrix with that pitch, unless it runs from row to row."""
        steps = zip(self.shape, self.strides, strict=True)
        first = self.offset % pitch
        end = first + 1 + sum((size - 1) * step for size, step in steps if step % pitch)
        return range(first, end) if end <= pitch else None

    def moved(self, memory: Memory, pitch: int, new_pitch: int, shift: int) -> Value:
        """Its `columns` in another matrix, where they lie `shift` further to the right."""
        strides = (step if step % pitch else step // pitch * new_pitch for step in self.strides)
        offset = self.offset // pitch * new_pitch + self.offset % pitch + shift
        return Value(memory, self.dtype, self.shape, tuple(strides), offset)

    def narrow(self, dim: int, part: range) -> Value:
        shape = (*self.shape[:dim], len(part), *self.shape[dim + 1 :])
        return replace(self, shape=shape, offset=self.offset + part.start * self.strides[dim])

    def is_whole(self) -> bool:
        """Whether it is all of its memory, in order."""
        return (
            self.is_contiguous() and math.prod(self.shape) * self.dtype.itemsize == self.memory.size
        )


def new_value(dtype: torch.dtype, *shape: int) -> Value:
    """A contiguous one, in a memory of its own."""
    strides = tuple(math.prod(shape[i + 1 :]) for i in range(len(shape)))
    return Value(Memory(math.prod(shape) * dtype.itemsize), dtype, shape, strides, 0)


class Call(NamedTuple):
    """`function` gives a tensor or a None for each of `results`, laid out as they say."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Value | None]
    written: tuple[Value, ...] = ()  # in place

    def operands(self) -> Iterator[Value]:
        leaves = private.tree_leaves((self.args, self.kwargs))
        return (each for each in leaves if isinstance(each, Value))

    def made(self) -> Iterator[Memory]:
        return (each.memory for each in self.results if each is not None)


class Tape(NamedTuple):
    """Each play is given `inputs` anew. Other memories that the calls do not make are kept."""

    calls: list[Call]
    result: Value
    inputs: tuple[Value, ...] = ()


class Recorder(private.TorchDispatchMode):
    """It holds every tensor, so that no storage takes the place of another."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Call] = []
        self._memories: dict[int, Memory] = {}
        self._held: list[Tensor] = []

    def value_of(self, tensor: Tensor, is_new: bool = False) -> Value:
        if tensor.is_conj() or tensor.is_neg():
            raise NotImplementedError("a lazily conjugated or negated tensor")
        if (key := private.identity_of_storage(tensor)) not in self._memories:
            self._held.append(tensor)
            size = tensor.untyped_storage().nbytes()
            self._memories[key] = Memory(size, None if is_new else tensor.detach())
        layout = tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
        return Value(self._memories[key], tensor.dtype, *layout)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        given = private.tree_map_only(Tensor, self.value_of, (args, kwargs))
        result = operator(*args, **kwargs)
        written = [each for each in private.written_arguments(operator, *given) if each is not None]
        for each in written:
            each.memory.is_changed = True
        leaves = private.tree_leaves(result)
        results = [
            self.value_of(each, True)
            if isinstance(each, Tensor) and private.identity_of_storage(each) not in self._memories
            else None
            for each in leaves
        ]
        if written or any(results) or result is None:
            self.calls.append(Call(operator, given[0], given[1], results, tuple(written)))
        return result


def without_unused(calls: list[Call], result: Value) -> list[Call]:
    """A call that gives nothing and writes nothing is a check, and stays."""
    needed, kept = {result.memory}, []
    for call in reversed(calls):
        changed = [*call.made(), *(each.memory for each in call.written)]
        if not changed or any(each in needed or each.given is not None for each in changed):
            needed.update(each.memory for each in call.operands())
            kept.append(call)
    return kept[::-1]
