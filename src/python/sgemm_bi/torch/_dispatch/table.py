"""Switches a registered Python kernel in and out of PyTorch's dispatch table while threads run.

Threads read the table without a lock and without the GIL, so removing a kernel can crash them, and
one that stays to pass calls on makes small operators several times as slow. So the kernel stays
registered, and only the function pointers of its entries change. An entry starts with four words:

    functor    boxed function    unboxed function    unboxed function on SymInts

The functor stays ours. PyTorch's compiled kernels have empty functors and never read them, so any
mixture of their functions and ours that a thread may see is a valid kernel.

Where the entries lie is found by comparing the table before and after the registration. If it is
not as described, nothing is written, and the Python kernel passes calls on.
"""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

from sgemm_bi.torch._core.cached_calls import caching_kernel
from sgemm_bi.torch._dispatch import named_tensors

_WORD = ctypes.sizeof(ctypes.c_void_p)

_usable_size = ctypes.CDLL(None).malloc_usable_size
_usable_size.argtypes, _usable_size.restype = [ctypes.c_void_p], ctypes.c_size_t


def _word(address: int, index: int = 0) -> int:
    return ctypes.c_size_t.from_address(address + index * _WORD).value


def _member(bound: object, index: int) -> int:
    """A word of the C++ object that pybind11 has bound."""
    return _word(_word(id(bound) + object.__basicsize__), index)


def _is_stateless(functor: int) -> bool:
    """By the name in its virtual table's type_info."""
    name = ctypes.string_at(_word(_word(_word(functor), -1), 1)) if functor else b""
    return b"CompileTimeFunctionPointer" in name


class Table:
    """One operator's table. Make it from the operator's handle, just before registering."""

    def __init__(self, handle: object) -> None:
        # A handle has the operator's address, and that of the std::list node that holds it.
        operator, node = _member(handle, 0), _member(handle, 1)
        count = _usable_size(node) // _WORD if operator == node + 2 * _WORD else 0
        self._words = (ctypes.c_size_t * count).from_address(node)
        self._before: Sequence[int] = self._words[:]
        self._functor = 0
        self._ours: Sequence[int] = ()
        self._entries: list[int] = []
        self._stock: dict[int, Sequence[int]] = {}
        self.covers_python_kernel = False
        self.stock_function = 0  # PyTorch's boxed one, if its calls can be cached

    def find(self, name: str, kernel: object, caches_calls: bool) -> None:
        """Takes the registered kernel, as `torch.library.get_kernel` gives it."""
        entry, words, before = [_member(kernel, i) for i in range(4)], self._words[:], self._before
        self._functor, self._before = entry[0], ()
        if any(entry[2:]):
            return
        starts = (i for i, word in enumerate(words) if word == self._functor)
        self._entries = [i for i in starts if words[i : i + 4] == entry]
        self._stock = {i: before[i + 1 : i + 4] for i in self._entries if _is_stateless(before[i])}
        for stock in list(self._stock.values())[:1]:
            ours = named_tensors.guarded(name, self._functor, entry[1], stock[0])
            self._ours = caching_kernel(ours) if caches_calls else ours, 0, 0
            if caches_calls and len({each[0] for each in self._stock.values()}) == 1:
                self.stock_function = stock[0]
        # Between two Python kernels only the functor differs, which changes in one store.
        self.covers_python_kernel = any(before[i + 1] == entry[1] for i in self._entries)

    def is_displaced(self) -> bool:
        """Whether a later registration has taken its place."""
        return bool(self._entries) and all(self._words[i] != self._functor for i in self._entries)

    def route(self, to_python: bool) -> None:
        for start, stock in self._stock.items():
            if self._words[start] == self._functor:
                for i, function in enumerate(self._ours if to_python else stock, start + 1):
                    self._words[i] = function
