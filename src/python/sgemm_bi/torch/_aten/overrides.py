"""What the mode runs in the place of a kernel of PyTorch's, and how it declines a call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from sgemm_bi.torch._core import private, private_dispatcher
from sgemm_bi.torch._core.checks import DTYPES, has_tangent
from sgemm_bi.torch._core.reports import (
    NotCovered,
)

COMPOSITE, AUTOCAST = "CompositeImplicitAutograd", "AutocastCPU"  # dispatch keys
ALL_DEVICES = "BackendSelect"  # the last one before a device's own
SKIPPED = AUTOCAST, ALL_DEVICES  # by calls of an operator that has no kernel there


def below(key: str, operator: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Unlike a direct call of a kernel, this releases the GIL."""
    return operator.redispatch(keys & private_dispatcher.keys_after(key), *args, **kwargs)


below_autocast = functools.partial(below, AUTOCAST)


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
    cached: bool = False
    # `run` gives PyTorch's bits, or declines, unless gates.c would let the call through to it.
    gated: bool = False

    @property
    def qualified_name(self) -> str:
        return self.name if "::" in self.name else f"aten::{self.name}"

    @functools.cached_property
    def operator(self) -> Any:
        return find_operator(self.qualified_name)

    def is_traced(self) -> bool:
        on_tensors = self.traced and not self.composite and "CUDA" in self.keys
        return on_tensors and not private_dispatcher.is_mutable(self.operator)


def require_covered_type(dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise (
            NotCovered(str(dtype)) if dtype.is_floating_point or dtype.is_complex else NotCovered()
        )


def require_real_type(dtype: torch.dtype) -> None:
    """For an override that also takes float64."""
    if dtype != torch.float64:
        require_covered_type(dtype)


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
