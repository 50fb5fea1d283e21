"""Computes again, in the mode, the buffers that a model computed when it was built."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sgemm_bi.torch._core import private
from sgemm_bi.transformers import _private
from sgemm_bi.transformers.patching import stand_in


def _computed(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: each
        for name, each in module.named_buffers(recurse=False)
        if private.is_transient(module, name) and not each.is_meta
    }


def _hollow(module: nn.Module, buffers: dict[str, Tensor]) -> Any:
    """A twin in which only these buffers have memory."""
    tensors = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
    members: dict[str, Any] = dict.fromkeys(private.member_names(module))
    members |= {
        name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in tensors
    }
    members |= {name: _hollow(child, {}) for name, child in module.named_children()}
    return stand_in(module, **members | buffers)


def _afresh(model: PreTrainedModel, module: nn.Module, buffers: dict[str, Tensor]) -> Any:
    """What their formulas give, on a CPU."""
    fresh = {name: each.to("cpu", copy=True) for name, each in buffers.items()}
    if fresh:
        with torch.random.fork_rng([]):
            getattr(model, _private.INITIALISE)(_hollow(module, fresh))
    return fresh


def _own_modules(module: nn.Module) -> Iterator[nn.Module]:
    """Without those of a model within it."""
    yield module
    for child in module.children():
        if not isinstance(child, PreTrainedModel):
            yield from _own_modules(child)


@torch.no_grad()
def rebuild(model: PreTrainedModel) -> None:
    """Such as RoPE's frequencies, which PyTorch's own `pow` rounds otherwise.

    A buffer that is further from its formula than rounding explains is the user's own.
    """
    for module in _own_modules(model):
        computed = {
            name: each for name, each in _computed(module).items() if each.is_floating_point()
        }
        for name, fresh in _afresh(model, module, computed).items():
            each = computed[name]
            error = max(torch.finfo(each.dtype).eps, 2**-19)
            is_table = each.ndim > 1  # of sines, whose errors grow with the position
            rebuilt = fresh.to(each.device)
            if not rebuilt.equal(each) and rebuilt.allclose(
                each, error, error * len(each) if is_table else 0
            ):
                setattr(module, name, rebuilt)


@torch.no_grad()
def compute(root: nn.Module) -> None:
    """For a model that was built on the meta device, whose buffers have no values yet."""
    for model in (each for each in root.modules() if isinstance(each, PreTrainedModel)):
        for module in _own_modules(model):
            for name, fresh in _afresh(model, module, _computed(module)).items():
                getattr(module, name).copy_(fresh)
