"""What stands in the place of a kernel of PyTorch's, in eager code and in compiled graphs."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from sgemm_bi import _native
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.launch import DTYPES, has_tangent
from sgemm_bi.torch._core.reports import (
    NotCovered,
    UncoveredError,
    inside_report,
    is_inside_report,
    report,
)
from sgemm_bi.torch._dispatch.interception import COMPOSITE, Registration


@dataclass(frozen=True)
class Settings:
    strict: bool
    tensor_cores: bool
    allow: tuple[str, ...] = ()  # whole names of operators, with or without an overload
    tracing: bool = False  # only custom ops will do, as when the tensors have no memory


def find_operator(qualified_name: str) -> Any:
    """None if this PyTorch does not have it."""
    namespace, _, name = qualified_name.partition("::")
    packet, _, overload = name.partition(".")
    found = getattr(getattr(torch.ops, namespace), packet, None)
    return getattr(found, overload or "default", None)


@dataclass(frozen=True)
class Override:
    """`run` takes the settings and the operator's arguments, and may raise NotCovered.

    A composite override runs above autograd, so it must be made of differentiable operators.
    """

    name: str  # with its overload, and its namespace unless that is aten
    run: Callable[..., Any]
    composite: bool = False
    keys: tuple[str, ...] = ("CPU", "CUDA")  # of one that is not composite
    traced: bool = True  # otherwise graphs keep PyTorch's operator, which reaches `run` later
    with_keys: bool = False  # `run` takes the dispatch keys after the settings
    # What `run` does depends only on types, layouts and numbers, and it changes nothing that it has
    # launched a kernel on. So cached_operators.c may repeat a single launch, or a quiet refusal.
    kept: bool = False

    @property
    def qualified_name(self) -> str:
        return self.name if "::" in self.name else f"aten::{self.name}"

    @functools.cached_property
    def operator(self) -> Any:
        return find_operator(self.qualified_name)

    def is_traced(self) -> bool:
        on_tensors = self.traced and not self.composite and "CUDA" in self.keys
        return on_tensors and not private.is_mutable(self.operator)


def require_covered_type(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise (
            NotCovered(str(dtype)) if dtype.is_floating_point or dtype.is_complex else NotCovered()
        )


def is_ordinary(*tensors: torch.Tensor | None) -> bool:
    """A composite override also sees nested and sparse tensors, and those of other devices."""
    return all(
        item is None
        or (item.layout == torch.strided and not item.is_nested and (item.is_cuda or item.is_cpu))
        for item in tensors
    )


def require_ordinary(first: torch.Tensor, *rest: torch.Tensor | None) -> None:
    """For a composite override that calls a custom op, which only plain autograd differentiates."""
    if not is_ordinary(first, *rest):
        raise (
            NotCovered if first.is_meta else NotCovered("a nested, sparse or other special tensor")
        )
    require_covered_type(first.dtype)
    if private.in_func_transform() or has_tangent(first, *rest):
        raise NotCovered("a torch.func transform or a forward-mode derivative")


def fit_out(out: torch.Tensor, shape: tuple[int, ...]) -> None:
    if out.shape != shape:
        private.resize_out(out, shape)


def _declined(override: Override, settings: Settings, why: NotCovered) -> None:
    if why.args and not is_inside_report():
        name = override.qualified_name
        allowed = name in settings.allow or name.partition(".")[0] in settings.allow
        report(name, why, settings.strict and not allowed)


def make_kernel(override: Override, registration: Registration) -> Callable[..., Any]:
    stock = registration.stock
    # PyTorch's own checks the arguments of these, and may accept more.
    doubts = (ValueError, OverflowError) if registration.key == COMPOSITE else ()

    def keep(args: Any, kwargs: Any, stock_function: int) -> None:
        if complex not in map(type, (*args, *kwargs.values())):  # which lives on the heap
            _native.keep_call(registration.plain_arguments, stock_function)

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        settings = registration.settings
        if settings is None:
            registration.step_aside()
            return stock(keys, *args, **kwargs)
        try:
            if override.with_keys:
                return override.run(settings, keys, *args, **kwargs)
            result = override.run(settings, *args, **kwargs)
            if override.kept:
                keep(args, kwargs, 0)
            return result
        except NotCovered as why:
            declined = why.with_traceback(None)
        except doubts as error:
            try:
                with inside_report():
                    result = stock(keys, *args, **kwargs)
            except UncoveredError:
                raise
            except RuntimeError as refusal:
                raise error if isinstance(error, RuntimeError) else refusal from None
            reason = "a number beyond float32" if isinstance(error, OverflowError) else str(error)
            _declined(override, settings, NotCovered(reason))
            return result
        if not declined.args:
            result = stock(keys, *args, **kwargs)
            if override.kept and registration.table.stock_function:
                keep(args, kwargs, registration.table.stock_function)
            return result
        _declined(override, settings, declined)
        with inside_report():
            return stock(keys, *args, **kwargs)

    # Eager stretches of a compiled function get here with Dynamo still watching for frames.
    private.hide_from_dynamo(kernel.__code__)
    return kernel


def make_tracing_rule(override: Override, settings: Settings) -> Callable[..., Any]:
    """Records a custom op where the graph would have one that Inductor may split, pad or fuse."""
    plain = private.traced_tensor_types()

    def rule(mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
        tensors = [item for item in (*args, *kwargs.values()) if isinstance(item, torch.Tensor)]
        if all(
            type(tensor) in plain
            and tensor.layout == torch.strided
            and tensor.device.type in ("cpu", "cuda")
            for tensor in tensors
        ):
            try:
                with mode:
                    return override.run(settings, *args, **kwargs)
            except NotCovered as why:
                _declined(override, settings, why)
        return mode.__torch_dispatch__(operator, types, args, kwargs)

    return rule
