"""Finds norms, gated activations and rotary embeddings by what they compute, and fuses them.

A candidate runs on test values, and is fused only for the types in which a kernel has its bits.
"""

from __future__ import annotations

from torch import nn

from sgemm_bi.transformers import _private
from sgemm_bi.transformers.fusion.experts import fuse_mixing
from sgemm_bi.transformers.fusion.layers import fuse_layer
from sgemm_bi.transformers.fusion.mlps import fuse_activation, fuse_experts, fuse_mlp
from sgemm_bi.transformers.fusion.norms import fuse_norm
from sgemm_bi.transformers.fusion.rope import fuse_rotation, rotates
from sgemm_bi.transformers.patching import is_replaced, parameters_of


def fuse(modules: list[nn.Module]) -> None:
    for module in modules:
        _fuse_part(module)
    for module in modules:
        if not is_replaced(module):
            fuse_layer(module)


def _fuse_part(module: nn.Module) -> None:
    if hasattr(module, _private.EXPERT_GATE) and not is_replaced(module, _private.EXPERT_GATE):
        fuse_experts(module)
    if is_replaced(module):
        return
    if hasattr(module, _private.EXPERT_GATE):
        fuse_mixing(module)
    elif rotates(module):
        fuse_rotation(module)
    elif len(parameters_of(module)) != 1:
        return
    elif any(True for _ in module.children()):
        fuse_mlp(module)
    elif not fuse_activation(module):
        fuse_norm(module)
