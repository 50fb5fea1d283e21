"""Makes an operator's functional, in-place and `out=` overrides from one function."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._aten.overrides import Override, find_operator
from sgemm_bi.torch._core import private_dispatcher
from sgemm_bi.torch._core.checks import BadInputError, fit_out
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._ops.elementwise import Formula, evaluate

# It takes the operator's arguments, and gives a tensor, several, or a Formula.
Function = Callable[..., Any]

DEVICES = "CPU", "CUDA"


def _check_out(out: Tensor, dtype: torch.dtype) -> None:
    if out.dtype != dtype and not torch.can_cast(dtype, out.dtype):
        raise BadInputError(f"the result is {dtype}, which cannot be cast to {out.dtype}")


def _write(result: Tensor | Formula, out: Tensor, in_place: bool) -> Tensor:
    _check_out(out, result.dtype)
    if isinstance(result, Formula):
        return evaluate(result, out, in_place)
    if out.device != result.device:
        raise BadInputError(f"out is on {out.device}, but the result is on {result.device}")
    if in_place and out.shape != result.shape:
        raise BadInputError(f"the result is {list(result.shape)}, but self is {list(out.shape)}")
    fit_out(out, result.shape)
    return out.copy_(result)


def _functional(function: Function) -> Function:
    def run(settings: Settings, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        return evaluate(result) if isinstance(result, Formula) else result

    return run


def _in_place(function: Function) -> Function:
    def run(settings: Settings, first: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _write(function(first, *args, **kwargs), first, True)

    return run


def _into(function: Function, names: list[str], takes_its_type: bool) -> Function:
    def run(settings: Settings, *args: Any, **kwargs: Any) -> Any:
        outs = [kwargs.pop(name) for name in names]
        if takes_its_type:
            kwargs["dtype"] = kwargs.get("dtype") or outs[0].dtype
        result = function(*args, **kwargs)
        if len(outs) == 1:
            return _write(result, outs[0], False)
        return tuple(_write(*pair, False) for pair in zip(result, outs, strict=True))

    return run


def with_own_kernels(packet: str) -> Iterator[str]:
    """The other overloads call these."""
    for name in private_dispatcher.overloads_of(packet):
        if any(private_dispatcher.has_own_kernel(name, key) for key in DEVICES):
            yield name


def each_overload(packet: str, function: Function) -> Iterator[Override]:
    """For a function that writes its arguments itself."""
    for name in with_own_kernels(packet):
        yield Override(name, _functional(function), traced=False)


def every_form(
    packet: str,
    function: Function,
    keys: tuple[str, ...] = DEVICES,
    takes_out_type: bool = False,
    cached: bool = False,
) -> Iterator[Override]:
    for name in with_own_kernels(packet):
        outs = private_dispatcher.out_arguments(find_operator(name))
        run = _into(function, outs, takes_out_type) if outs else _functional(function)
        yield Override(name, run, keys=keys, traced=False, cached=cached and not outs)
    for name in with_own_kernels(f"{packet}_"):
        yield Override(name, _in_place(function), keys=keys, traced=False)


def from_in_place(packet: str, function: Function) -> Iterator[Override]:
    """Every form, from a function that changes its first argument."""

    def on_copy(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function(first.clone(memory_format=torch.contiguous_format), *args, **kwargs)

    yield from every_form(packet, on_copy)
    yield from each_overload(f"{packet}_", function)
