"""Finds the modules that multiply in FP8, and refuses those that should and cannot."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._ops.fp8_activations import BLOCK
from sgemm_bi.torch.fp8 import FP8_FORMATS
from sgemm_bi.torch.quantized_modules import QuantizedLinear
from sgemm_bi.transformers.fp8.matrices import CODES, SCALES, are_experts, matrices_of
from sgemm_bi.transformers.limits import require_mode
from sgemm_bi.transformers.quantizer import WAS_DEQUANTIZED

_DEQUANTIZE = "quantization_config=FineGrainedFP8Config(dequantize=True)"


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def with_codes(root: nn.Module) -> list[nn.Module]:
    """The layers of an FP8 checkpoint."""
    found = []
    for path, module in root.named_modules():
        if getattr(module, WAS_DEQUANTIZED, False) and require_mode().tensor_cores:
            raise BadInputError(
                "transformers has dequantised this FP8 checkpoint, so it would give other bits "
                "here than on an FP8 GPU. Call from_pretrained inside the mode, which keeps the "
                f"codes, or ask for 16-bit weights with {_DEQUANTIZE}"
            )
        matrices = matrices_of(module) if _is_linear(module) or are_experts(module) else []
        weights = [getattr(*each) for each in matrices if hasattr(module, each.name + SCALES)]
        if not weights or weights[0].itemsize > 1:
            continue
        blocks = getattr(module, "block_size", None) or (BLOCK, BLOCK)
        if (
            tuple(blocks) != (BLOCK, BLOCK)
            or weights[0].dtype != CODES
            or hasattr(module, "n_groups")
        ):
            raise BadInputError(
                f"{path} is a {type(module).__name__} of {weights[0].dtype} in blocks of "
                f"{list(blocks)}, but sgemm-bi takes plain layers of {CODES} in blocks of "
                f"{[BLOCK, BLOCK]}. Load it with {_DEQUANTIZE}"
            )
        found.append(module)
    return found


def _is_router(name: str, parent: nn.Module) -> bool:
    has_experts = any("expert" in each for each, _ in parent.named_children())
    return "router" in name or (name.endswith("gate") and has_experts)


def _inside(module: Any, path: str, heads: list[Any]) -> Iterator[tuple[str, nn.Module]]:
    """Without the heads, the routers and PEFT's adapters."""
    if hasattr(module, "adapter_layer_names") and hasattr(module, "get_base_layer"):
        module = module.get_base_layer()
    if isinstance(module, PreTrainedModel):
        heads = [*heads, module.get_output_embeddings()]
        if module.base_model is not module:  # what lies outside it is a head
            module, path = module.base_model, f"{path}{module.base_model_prefix}."
    yield path.removesuffix("."), module
    for name, child in module.named_children():
        if not _is_router(name, module) and all(child is not each for each in heads):
            yield from _inside(child, f"{path}{name}.", heads)


def _outermost(module: nn.Module) -> Iterator[PreTrainedModel]:
    if isinstance(module, PreTrainedModel):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def _is_chosen(path: str, module: Any, dtype: torch.dtype) -> bool:
    if isinstance(module, QuantizedLinear):
        return module.format in FP8_FORMATS
    if are_experts(module):
        return True
    has_stacks = any(each.ndim == 3 for each in module.parameters(recurse=False))
    if (has_stacks and hasattr(module, "num_experts")) or (
        _is_linear(module) and type(module).forward not in (nn.Linear.forward, Conv1D.forward)
    ):
        raise BadInputError(
            f"fp8=True cannot take {path}, since {type(module).__name__} multiplies in a way of "
            "its own"
        )
    # A 16-bit model keeps a layer in float32 where 16 bits are too few.
    return _is_linear(module) and module.weight.itemsize <= dtype.itemsize


def to_quantize(root: nn.Module) -> list[nn.Module]:
    """Those that `fp8=True` stands for."""
    found = []
    for model in _outermost(root):
        dtype = model.dtype
        found += [each for path, each in _inside(model, "", []) if _is_chosen(path, each, dtype)]
    return found
