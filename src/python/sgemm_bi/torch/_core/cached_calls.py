"""Lets C repeat a call that Python has run once, with the same layouts and numbers."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from sgemm_bi import _native
from sgemm_bi.torch._core import private, private_dispatcher

Function = TypeVar("Function", bound=Callable[..., Any])

# Where PyTorch lacks one of the functions, every call runs in Python, with the same results.
_CACHES = _native.start_caching_calls(os.fsencode(private.extension_path()))


do_not_cache = _native.do_not_cache


def cached(function: Function) -> Function:
    """Call the result with positional arguments, and with tensors that `are_plain`.

    What `function` does may depend only on their types and layouts, and on the other arguments.
    It may check, copy, allocate and launch. If it writes to its results in any other way, it must
    call `do_not_cache`.
    """
    if not _CACHES:
        return function
    classes = torch.Tensor, torch.nn.Parameter, torch.dtype
    return cast(Function, _native.caching_function(function, *classes))


@functools.cache
def caching_kernel(python: int) -> int:
    """The boxed function to put in the place of `python`."""
    return (
        _native.caching_kernel(python, private_dispatcher.plain_dispatch_keys())
        if _CACHES
        else python
    )
