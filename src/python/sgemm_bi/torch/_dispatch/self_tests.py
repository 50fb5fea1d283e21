"""Tries the dispatcher's fast paths on an operator of our own, before PyTorch's get them."""

from __future__ import annotations

import ctypes
import functools
import struct
from typing import Any, NamedTuple

import torch

from sgemm_bi import _native
from sgemm_bi.torch._core import private, private_dispatcher
from sgemm_bi.torch._core.fast_paths import expect, may_use
from sgemm_bi.torch._dispatch.table import Table, is_compiled

PATCHING = "patch the dispatch table"

# SgbBoxed of torch_stack.h: the functor, the operator, the dispatch keys and the stack.
_Boxed = ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * 4)


class _Seen(NamedTuple):
    """One call, as a function in the table saw it and as it was."""

    functor: tuple[int, int]
    keys: tuple[int, int]
    stack: tuple[object, object]


@functools.cache
def _trial_call() -> _Seen:
    x, in_table, in_python = torch.empty(1, device="cpu"), [], []

    def kernel(keys: torch.DispatchKeySet, *_: Any) -> None:
        in_python.append(keys.raw_repr())

    def look(functor: int, operator: int, keys: int, stack: int) -> None:
        try:
            values: object = _native.read_stack(stack)
        except OSError as error:
            values = error
        in_table.append((functor, keys, values))
        _Boxed(table.boxed)(functor, operator, keys, stack)

    callback = _Boxed(look)
    with private_dispatcher.temporary_operator("trial(int n, Tensor x, float f) -> ()") as operator:
        table = Table(operator)
        remove = private_dispatcher.register_kernel(operator, "CPU", kernel, 0)
        try:
            table.find(private_dispatcher.computed_kernel(operator, "CPU"))
            for start in table.starts:
                table.write(start, [ctypes.cast(callback, ctypes.c_void_p).value or 0])
            operator(7, x, 0.5)
        finally:
            remove()
    expect(len(in_table) == len(in_python) == 1, "a call did not pass through a patched entry")
    (functor, keys, values), (half,) = in_table[0], struct.unpack("Q", struct.pack("d", 0.5))
    stack = [(False, 7), (True, private.implementation_of(x)), (False, half)]
    return _Seen((functor, table.functor), (keys, in_python[0]), (values, stack))


def _test_table() -> None:
    seen, actual = _trial_call().functor
    expect(seen == actual, "a kernel's first argument is not its functor")
    compiled = private_dispatcher.computed_kernel(torch.ops.aten.flip.default, "CPU")
    expect(is_compiled(compiled), "its compiled kernels are not recognised")


def _test_stack() -> None:
    call = _trial_call()
    expect(call.keys[0] == call.keys[1], "a kernel's third argument is not the dispatch keys")
    expect(call.stack[0] == call.stack[1], "a call's arguments lie otherwise on its stack")


@functools.cache
def can_patch() -> bool:
    return may_use(PATCHING, _test_table)


@functools.cache
def can_read_stacks() -> bool:
    """Whether kernels in C may stand before those in Python."""
    return can_patch() and may_use("repeat operators from C", _test_stack)
