"""Everything about a model that a CUDA graph of its step holds fixed."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig

from sgemm_bi.torch._core import private
from sgemm_bi.transformers.fusion.snapshots import Code
from sgemm_bi.transformers.inputs import has_users_hook
from sgemm_bi.transformers.limits import require_mode
from sgemm_bi.transformers.pages import Unsuited

_PLAIN = {bool, int, float, str, type(None), torch.dtype, torch.device}
_SEQUENCES = list, tuple, set, frozenset


class Signature:
    """It holds no module or tensor. Changing a tensor's values in place leaves it the same."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device, self._configs = device, set[int]()
        autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
        self.facts: list[Any] = [require_mode(), autocast, torch.is_inference_mode_enabled()]
        self._kinds: set[type] = set()
        for name, module in model.named_modules():
            if has_users_hook(module):
                raise Unsuited(f"{name or 'it'} has a hook, which a graph would not call")
            if private.is_compiled(module):
                raise Unsuited(f"{name or 'it'} is compiled")
            self._kinds.add(type(module))
            self.facts.append(type(module))
            self._add(vars(module))
        self._code: list[Code] = []

    def _add(self, value: Any) -> None:
        facts = self.facts
        if isinstance(value, dict):
            for name, each in value.items():
                if type(each) in _PLAIN:
                    facts += name, each
                elif not isinstance(each, dict) or each:  # most are empty tables of hooks
                    facts.append(name)
                    self._add(each)
        elif isinstance(value, Tensor):
            self._add_tensor(value)
        elif isinstance(value, _SEQUENCES):
            self._add(dict(enumerate(value)))
        elif isinstance(value, PretrainedConfig) and id(value) not in self._configs:
            self._configs.add(id(value))
            self._add(vars(value))
        else:
            facts += id(value), getattr(value, "__code__", type(value))

    def _add_tensor(self, tensor: Tensor) -> None:
        elsewhere = tensor.device != self._device
        if type(tensor) not in (Tensor, nn.Parameter) or (elsewhere and tensor.ndim):
            raise Unsuited(f"it has a {type(tensor).__name__} on {tensor.device}")
        self.facts += tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if elsewhere:  # a kernel gets its value
            self.facts.append(tensor.item())

    def watch_code(self) -> None:
        """Of the modules' classes, from now on."""
        self._code = [Code(kind, "forward") for kind in self._kinds]

    def holds_for(self, later: Signature) -> bool:
        return self.facts == later.facts and all(each.holds() for each in self._code)
