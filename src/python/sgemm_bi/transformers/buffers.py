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


Buffers = dict[nn.Module, dict[str, Tensor]]


def _hollow(module: nn.Module, buffers: Buffers) -> Any:
    """A twin in which only these buffers have memory."""
    tensors = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False)
    members: dict[str, Any] = dict.fromkeys(private.member_names(module))
    members |= {
        name: torch.empty(each.shape, dtype=each.dtype, device="meta") for name, each in tensors
    }
    twin = stand_in(module, **members | buffers.get(module, {}))
    for name, child in module.named_children():
        setattr(twin, name, _hollow(child, buffers))
    return twin


def _afresh(model: PreTrainedModel, module: nn.Module, buffers: Buffers) -> Buffers:
    """What the module's formulas give those of its own and of its parts, on a CPU."""
    fresh = {
        owner: {name: each.to("cpu", copy=True) for name, each in own.items()}
        for owner, own in buffers.items()
    }
    if any(fresh.values()):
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
        for name, fresh in _afresh(model, module, {module: computed})[module].items():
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
        for module in reversed([*_own_modules(model)]):  # Falcon-H1 fills those of its layers
            buffers = {each: _computed(each) for each in _own_modules(module)}
            for owner, own in _afresh(model, module, buffers).items():
                for name, fresh in own.items():
                    getattr(owner, name).copy_(fresh)
