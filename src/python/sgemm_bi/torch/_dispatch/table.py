"""Switches a registered Python kernel in and out of PyTorch's dispatch table while threads run.

Threads read the table without a lock and without the GIL, so removing a kernel can crash them, and
one that stays to pass calls on makes small operators several times as slow. So the kernel stays
registered, and only the function pointers of its entries change. An entry starts with four words:

    functor    boxed function    unboxed function    unboxed function on SymInts

The functor stays ours. PyTorch's compiled kernels have empty functors and never read them, so any
mixture of their functions and ours that a thread may see is a valid kernel.

Where the entries lie is found by comparing the table before and after the registration. No address
is trusted until it has been read in a way that cannot crash. What is not as described raises
OSError, and then nothing has been written.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from collections.abc import Sequence
from typing import Any

from sgemm_bi import _native
from sgemm_bi.torch._core import private_dispatcher
from sgemm_bi.torch._core.fast_paths import expect

_WORD = ctypes.sizeof(ctypes.c_void_p)

_usable_size = ctypes.CDLL(None).malloc_usable_size
_usable_size.argtypes, _usable_size.restype = [ctypes.c_void_p], ctypes.c_size_t


def _words(address: int, count: int) -> list[int]:
    return list(struct.unpack(f"{count}N", _native.read_memory(address, count * _WORD)))


def _members(bound: object, count: int) -> list[int]:
    """The first words of the C++ object that pybind11 has bound."""
    return _words(_words(id(bound) + object.__basicsize__, 1)[0], count)


@functools.cache
def _is_stateless(virtual_table: int) -> bool:
    """Of a functor, by the start of the name in its type_info."""
    name = _words(_words(virtual_table - _WORD, 1)[0], 2)[1]
    return b"CompileTimeFunctionPointer" in _native.read_memory(name, 160).partition(b"\0")[0]


def _is_empty_functor(functor: int) -> bool:
    return bool(functor) and _is_stateless(_words(functor, 1)[0])


def is_compiled(kernel: object) -> bool:
    """Whether a kernel from `torch.library.get_kernel` is one whose functions the table can use."""
    return _is_empty_functor(_members(kernel, 1)[0])


class Table:
    """One operator's table. Make it just before registering, and then call `find`."""

    def __init__(self, operator: Any) -> None:
        # A handle has the operator's address, and that of the std::list node that holds it.
        handle = private_dispatcher.operator_handle(operator)
        address, node = _members(handle, 2)
        expect(address == node + 2 * _WORD, "an operator does not lie in a list's node")
        following, previous = _words(node, 2)
        expect(_words(following, 2)[1] == node == _words(previous, 1)[0], "that list is not linked")
        self._before = _words(node, _usable_size(node) // _WORD)
        self._words = (ctypes.c_size_t * len(self._before)).from_address(node)

    def find(self, kernel: object, key_bit: int = 0) -> None:
        """Takes the registered kernel, as `torch.library.get_kernel` gives it.

        Where calls used to skip the key, registering has set `key_bit` in the operator's masks.
        """
        entry, words, before = _members(kernel, 4), self._words[:], self._before
        self.functor, self.boxed, self._before = entry[0], entry[1], []
        expect(not any(entry[2:]), "a Python kernel has unboxed functions")
        starts = itertools.compress(itertools.count(), map(self.functor.__eq__, words))
        self.starts = [i for i in starts if words[i : i + 4] == entry]
        expect(bool(self.starts), "a kernel is not in its operator's table")
        self._key_bit = key_bit
        self._masks = [i for i, word in enumerate(before) if key_bit and words[i] - word == key_bit]
        compiled = set(filter(_is_empty_functor, {before[i] for i in self.starts}))
        # The functions of the compiled kernels that it covers, by the entry's start.
        self.stock = {i: before[i + 1 : i + 4] for i in self.starts if before[i] in compiled}
        # Between two Python kernels only the functor differs, which changes in one store.
        self.covers_python_kernel = any(before[i + 1] == self.boxed for i in self.starts)

    def is_displaced(self) -> bool:
        """Whether a later registration has taken its place."""
        return self.functor not in map(self._words.__getitem__, self.starts)

    def skip_key(self, skips: bool) -> None:
        """A thread that has read a mask before this still finds our kernel in the entry."""
        if self._masks and not self.is_displaced():
            for i in self._masks:
                self._words[i] = self._words[i] & ~self._key_bit | self._key_bit * (not skips)

    def write(self, start: int, functions: Sequence[int]) -> None:
        if self._words[start] == self.functor:
            self._words[start + 1 : start + 1 + len(functions)] = functions  # type: ignore[call-overload]
