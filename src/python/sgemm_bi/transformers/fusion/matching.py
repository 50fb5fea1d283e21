"""Tells whether a module's own code and a kernel give the same bits."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.reports import inside_report
from sgemm_bi.torch._core.sharded import is_sharded
from sgemm_bi.transformers.fusion.snapshots import Code

_PLAIN = Tensor, nn.Parameter

Types = tuple[torch.dtype, torch.dtype]


def trial_values(*shape: int, dtype: torch.dtype, seed: int = 0) -> Tensor:
    """Over several binades, and without touching the caller's generator."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(2, *shape, generator=generator, dtype=torch.float32, device="cpu")
    return (values[0] * (1.5 * values[1]).exp()).to(dtype)


def agree(theirs: Callable[..., Any], ours: Callable[..., Any], *args: Tensor) -> bool:
    with (
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        inside_report(),
        torch.random.fork_rng([]),
    ):
        try:
            results = [each(*map(Tensor.clone, args)) for each in (theirs, ours)]
        except Exception:  # it is something else
            return False
        first, second = (each if isinstance(each, tuple) else (each,) for each in results)
        return len(first) == len(second) and all(
            isinstance(a, Tensor) and a.dtype == b.dtype and torch.equal(a, b)
            for a, b in zip(first, second, strict=True)
        )


def agree_with_gradients(
    theirs: Callable[..., Any], ours: Callable[..., Any], *args: Tensor
) -> bool:
    """For a kernel that must not change a gradient's bits either."""

    def both_passes(function: Callable[..., Any], *given: Tensor) -> tuple[Tensor, ...]:
        with torch.inference_mode(False), torch.enable_grad():
            leaves = [each.clone().requires_grad_() for each in given]
            results = private.tree_leaves(function(*leaves))
            grads = [trial_values(*each.shape, dtype=each.dtype, seed=9).sin() for each in results]
            return *results, *torch.autograd.grad(results, leaves, grads)

    return agree(partial(both_passes, theirs), partial(both_passes, ours), *args)


def suit_kernels(first: Tensor, *rest: Tensor) -> bool:
    if not ((first.is_cuda or first.is_cpu) and first.numel()) or private.in_forward_ad():
        return False
    gpu = first.get_device()
    for each in first, *rest:  # a generator would take twice as long
        if each.get_device() != gpu or (type(each) not in _PLAIN and is_sharded(each)):
            return False
    return True


def settings_of(module: nn.Module) -> tuple[Any, ...]:
    """Modules with equal ones compute alike."""
    numbers = {
        name: each
        for name, each in vars(module).items()
        if isinstance(each, bool | int | float | str)
    }
    code = Code(type(module), "forward")
    members = *code.members, *code.read
    return type(module), *(id(each) for *_, each in members), *sorted(numbers.items())
