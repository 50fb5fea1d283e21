"""Lets C repeat a call that Python has run once, with the same layouts and numbers."""

from __future__ import annotations

import functools
import os
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from sgemm_bi import _c, _native
from sgemm_bi.torch._core import fast_paths, private
from sgemm_bi.torch._core.fast_paths import expect
from sgemm_bi.torch._core.launch import launch
from sgemm_bi.torch._core.reports import NotCovered

Function = TypeVar("Function", bound=Callable[..., Any])

do_not_cache = _native.do_not_cache

compared: Counter[str] = Counter()  # how often SGB_FAST_PATHS=check has confirmed each function


class Seed(int):
    """An argument that must go into the launch unchanged. C then repeats the call with others."""

    __slots__ = ()


def _caching(function: Function) -> Function:
    return cast(
        Function, _native.caching_function(function, Tensor, torch.nn.Parameter, torch.dtype, Seed)
    )


def _test_caching() -> None:
    """C treats the address of a TensorImpl as an at::Tensor, so that is confirmed first."""
    _native.start_caching_calls(os.fsencode(private.extension_path()))
    tensor, first_word = _native.probe_tensor()
    expect(first_word == private.implementation_of(tensor), "a tensor is not one pointer")
    expect(tensor.is_cpu and tensor.dtype == torch.uint8, "it numbers devices or types otherwise")
    runs = []

    @_caching
    def running_sums(x: Tensor) -> Tensor:
        runs.append(out := torch.empty_like(x))
        launch(x, _c.cumsum(out=out.data_ptr(), x=x.data_ptr(), rows=1, length=2, inner=1))
        return out

    rows = (torch.tensor([first, 1], dtype=torch.float32, device="cpu") for first in (1, 5))
    results = [running_sums(row).tolist() for row in rows]
    expect(results == [[1, 2], [5, 6]] and len(runs) == 1, "a trial call was not repeated rightly")


CACHES = fast_paths.may_use("repeat calls from C", _test_caching)
_native.check_calls(fast_paths.CHECKED)


def _are_same(a: Tensor, b: Tensor) -> bool:
    if len({(each.dtype, each.device, each.shape, each.stride()) for each in (a, b)}) > 1:
        return False
    if a.is_cuda and torch.cuda.is_current_stream_capturing():  # they have no values yet
        return True
    return torch.equal(*(each.detach().flatten().clone().view(torch.uint8) for each in (a, b)))


def compared_with_cache(name: str, function: Function) -> Function:
    """Under SGB_FAST_PATHS=check, raises unless `function` gives what C has just repeated."""
    if not fast_paths.CHECKED:
        return function

    def compare(repeated: list[Tensor] | None, results: list[Tensor] | None) -> None:
        if repeated is None:
            return
        if (
            results is None
            or len(results) != len(repeated)
            or not all(map(_are_same, repeated, results))
        ):
            raise AssertionError(f"sgemm-bi's cached call of {name} differs from a fresh one")
        compared[name] += 1

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        repeated = _native.take_repeated()
        try:
            result = function(*args, **kwargs)
        except NotCovered as why:  # only a refusal without a report may be cached, as no tensors
            compare(repeated, None if why.args else [])
            raise
        compare(repeated, private.tree_leaves(result))
        return result

    return cast(Function, run)


def cached(function: Function) -> Function:
    """Call the result with positional arguments, and with tensors that `are_plain`.

    What `function` does may depend only on their types and layouts, and on the other arguments.
    It may check, copy, allocate and launch. If it writes to its results in any other way, it must
    call `do_not_cache`.
    """
    return _caching(compared_with_cache(function.__name__, function)) if CACHES else function
