"""Turns an override into a kernel for eager code, and into a rule for compiled graphs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from sgemm_bi import _native
from sgemm_bi.torch._aten.overrides import COMPOSITE, Override
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.cached_calls import compared_with_cache
from sgemm_bi.torch._core.reports import (
    NotCovered,
    UncoveredError,
    inside_report,
    is_inside_report,
    report,
)
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._dispatch.allowing import allow_gradients, is_allowed
from sgemm_bi.torch._dispatch.interception import Registration


def _declined(override: Override, settings: Settings, why: NotCovered) -> None:
    if why.args and not is_inside_report():
        name = override.qualified_name
        report(name, why, settings.strict and not is_allowed(name, settings.allow))


def make_kernel(override: Override, registration: Registration) -> Callable[..., Any]:
    stock, run = registration.stock, override.run
    if override.cached:
        run = compared_with_cache(override.qualified_name, run)
    # PyTorch's own checks the arguments of these, and may accept more.
    doubts = (ValueError, OverflowError) if registration.key == COMPOSITE else ()

    def mark(args: Any, kwargs: Any, stock_function: int) -> None:
        if complex not in map(type, (*args, *kwargs.values())):  # which lives on the heap
            _native.mark_for_caching(registration.plain_arguments, stock_function)

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        settings = registration.settings
        if settings is None:
            _native.take_repeated()  # or a later call would be compared with this one
            registration.step_aside()
            return stock(keys, *args, **kwargs)
        try:
            if override.with_keys:
                return run(settings, keys, *args, **kwargs)
            result = run(settings, *args, **kwargs)
            if override.cached:
                mark(args, kwargs, 0)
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
            if override.cached and registration.route.stock_function:
                mark(args, kwargs, registration.route.stock_function)
            return result
        _declined(override, settings, declined)
        with inside_report():
            result = stock(keys, *args, **kwargs)
        if override.composite and settings.strict:
            allow_gradients(result, (args, kwargs))
        return result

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
