"""Leaves calls on named tensors to PyTorch, and reports them. No Python kernel can take them."""

from __future__ import annotations

import contextlib
import ctypes
import functools

from sgemm_bi import _native
from sgemm_bi.torch._core import private_dispatcher
from sgemm_bi.torch._core.reports import NotCovered, is_inside_report, report

_stock: dict[int, tuple[str, int]] = {}  # by our functor: the operator and its boxed function


def _find_stock(functor: int) -> int:
    name, function = _stock[functor]
    # No exception can leave a callback, so a warning that is an error is only counted.
    with contextlib.suppress(BaseException):
        if not is_inside_report():
            report(name, NotCovered("named tensors"), strict=False)
    return function


_callback = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(_find_stock)


@functools.cache
def _guard(python: int) -> int:
    has_names = private_dispatcher.address_of_has_names()
    if not has_names:
        return python
    return _native.named_tensor_kernel(
        python, has_names, ctypes.cast(_callback, ctypes.c_void_p).value or 0
    )


def guarded(name: str, functor: int, python: int, stock: int) -> int:
    """The boxed function to put in the place of `python`."""
    _stock[functor] = name, stock
    return _guard(python)
