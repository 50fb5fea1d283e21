"""Gives a model a configuration of its own, since another model may have been built from it."""

from __future__ import annotations

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedConfig


def unshare(root: nn.Module) -> None:
    """Modules that shared a configuration, or parts of one, share its copy."""
    copies: dict[int, Any] = {}
    for module in root.modules():
        for name, each in vars(module).items():
            if isinstance(each, PreTrainedConfig):
                vars(module)[name] = copy.deepcopy(each, copies)
