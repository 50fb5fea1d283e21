"""Puts functions in the place of PyTorch's kernels, in eager code and in compiled graphs."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

import sgemm_bi
from sgemm_bi.torch import _private
from sgemm_bi.torch._launch import DTYPES, has_tangent
from sgemm_bi.torch._uncovered import NotCovered, report

COMPOSITE = "CompositeImplicitAutograd"


@dataclass(frozen=True)
class Settings:
    strict: bool
    tensor_cores: bool
    tracing: bool = False  # the tensors have no memory, so only custom ops can take them


@dataclass(frozen=True)
class Override:
    """`run` takes the settings and the operator's arguments, and may raise NotCovered.

    A composite override runs above autograd, so it must be made of differentiable operators.
    """

    name: str  # in aten, with its overload
    run: Callable[..., Any]
    composite: bool = False
    keys: tuple[str, ...] = ("CPU", "CUDA")  # of one that is not composite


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
    if _private.in_func_transform() or has_tangent(first, *rest):
        raise NotCovered("a torch.func transform or a forward-mode derivative")


def fit_out(out: torch.Tensor, shape: tuple[int, ...]) -> None:
    if out.shape != shape:
        _private.resize_out(out, shape)


def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)


def _declined(override: Override, settings: Settings, why: NotCovered) -> None:
    if why.args:
        report(f"aten::{override.name}", str(why), settings.strict)


def _kernel(override: Override, settings: Settings, stock: Callable[..., Any]) -> Any:
    run = override.run

    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        try:
            return run(settings, *args, **kwargs)
        except NotCovered as why:
            declined = why.with_traceback(None)
        _declined(override, settings, declined)
        return stock(keys, *args, **kwargs)

    # Eager stretches of a compiled function get here with Dynamo still watching for frames.
    _private.hide_from_dynamo(kernel.__code__)
    return kernel


def _tracing_rule(override: Override, settings: Settings) -> Callable[..., Any]:
    """Records a custom op where the graph would have one that Inductor may split, pad or fuse."""
    plain = _private.traced_tensor_types()
    settings = Settings(settings.strict, settings.tensor_cores, tracing=True)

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


def _stock_kernel(operator: Any, key: str) -> Callable[..., Any]:
    def missing(*args: Any, **kwargs: Any) -> None:  # as for `out_dtype` on a CPU
        raise NotImplementedError(f"PyTorch has no {operator.name()} for {key}")

    key = "CPU" if key == COMPOSITE else key  # a composite kernel is the same for every device
    if _private.has_kernel(operator, key):
        return torch.library.get_kernel(operator, key).call_boxed
    return missing


def _register(library: torch.library.Library, override: Override, settings: Settings) -> None:
    from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

    operator = _operator(override.name)
    if operator is None:  # this PyTorch is older than the operator
        return
    for key in (COMPOSITE,) if override.composite else override.keys:
        kernel = _kernel(override, settings, _stock_kernel(operator, key))
        library.impl(operator, kernel, key, with_keyset=True, allow_override=True)
    if not override.composite and "CUDA" in override.keys and not _private.is_mutable(operator):
        rule = _tracing_rule(override, settings)
        torch.library.register_torch_dispatch(operator, ProxyTorchDispatchMode, rule, lib=library)


@contextlib.contextmanager
def _separate_compiled_code(settings: Settings) -> Iterator[None]:
    """Keeps code that was compiled with other settings, or outside the mode, from being reused.

    Dynamo cannot be given a global guard, but it guards two of cuBLAS's switches, which the mode
    has no use for. So these are inverted. The tag does the same for the caches on disk.
    """
    cublas, config = torch.backends.cuda.matmul, torch.compiler.config
    switches = ["allow_fp16_reduced_precision_reduction"]
    switches += [] if settings.tensor_cores else ["allow_bf16_reduced_precision_reduction"]
    before = {
        name: (getattr(cublas, name), getattr(cublas, f"{name}_split_k", None)) for name in switches
    }
    tag = config.cache_key_tag
    try:
        for name, (allowed, _) in before.items():
            setattr(cublas, name, not allowed)
        config.cache_key_tag = f"{tag} sgemm-bi {sgemm_bi.__version__} {settings}"
        yield
    finally:
        config.cache_key_tag = tag
        for name, (allowed, split) in before.items():
            setattr(cublas, name, allowed if split is None else (allowed, split))


@contextlib.contextmanager
def installed(overrides: Iterable[Override], settings: Settings) -> Iterator[None]:
    with (
        _private.aten_library() as library,
        _separate_compiled_code(settings),
    ):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for override in overrides:
                _register(library, override, settings)
        yield
