"""Builds the model that `from_pretrained` and `prepare_model` give, with room for its weights."""

from __future__ import annotations

import copy
import inspect
import itertools
from collections import defaultdict
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.transformers import _private, buffers, limits
from sgemm_bi.transformers.models import prepare_model
from sgemm_bi.transformers.quantized_models import make_room
from sgemm_bi.transformers.quantizer import FP8, QuantizationConfig
from sgemm_bi.vllm.model import codes
from sgemm_bi.vllm.model.sharding import Shards


def hollow_model(config: Any, dtype: torch.dtype, trusted: bool, fp8: bool = False) -> Any:
    config = copy.deepcopy(config)
    quantization = vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=trusted)
    for name, each in model.state_dict(keep_vars=True).items():
        each.data = each.data.to(_private.planned_dtype(model, name, dtype) or each.dtype)
    if any(hasattr(each, "is_transposed") for each in model.modules()):
        model.set_experts_implementation("grouped_mm")  # which suits any number of tokens
    if quantization and quantization.get("quant_method") == FP8:
        codes.make_room_as_stored(model, quantization, dtype)
    elif quantization:
        make_room(model, QuantizationConfig(**quantization))
    elif fp8:
        codes.make_room_to_quantize(model)
    return model.eval().requires_grad_(False)


def _side_by_side(model: nn.Module) -> list[list[tuple[nn.Module, str]]]:
    """The weights of sibling layers that may read one input, and their biases."""
    groups: dict[Any, list[tuple[nn.Module, str]]] = defaultdict(list)
    for parent in model.modules():
        for child, name in itertools.product(parent.children(), ("weight", "bias")):
            if type(child) is nn.Linear and (each := getattr(child, name)) is not None:
                groups[parent, name, child.in_features, each.dtype].append((child, name))
    return [each for each in groups.values() if len(each) > 1]


def _allocate(model: Any, shards: Shards, device: torch.device) -> None:
    def assign(module: nn.Module, name: str, tensor: Tensor) -> None:
        is_parameter = isinstance(getattr(module, name), nn.Parameter)
        setattr(module, name, nn.Parameter(tensor, False) if is_parameter else tensor)

    for group in _side_by_side(model):
        parts = [getattr(*each) for each in group]
        rows = list(map(len, parts))
        whole = torch.zeros(sum(rows), *parts[0].shape[1:], dtype=parts[0].dtype, device=device)
        for place, part in zip(group, whole.split(rows), strict=True):
            assign(*place, part)
    tied = model.all_tied_weights_keys
    for path, each in (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ):
        if each.is_meta and path not in tied:
            owner, _, name = path.rpartition(".")
            assign(model.get_submodule(owner), name, torch.zeros_like(each, device=device))
    for path, source in tied.items():
        (owner, _, name), tensor = path.rpartition("."), model.get_parameter(source)
        if path in shards.dims and source not in shards.dims:
            tensor = tensor.chunk(shards.size, shards.dims[path])[shards.rank]
        assign(model.get_submodule(owner), name, tensor)


def _check_length(module: Any, what: str, limit: int, longest: int) -> None:
    if longest > limit:
        raise BadInputError(
            f"max_model_len is {longest}, but {type(module).__name__} {what} beyond {limit} "
            "tokens, which sgemm-bi does not serve. Set max_model_len to at most that"
        )


def _settle_lengths(model: Any, longest: int) -> None:
    """Up to their limits these do nothing, but they would look at a step's row of tokens."""
    for module in model.modules():
        if limit := limits.rope_limit(module):
            _check_length(module, "rescales", limit, longest)
            module.forward = MethodType(inspect.unwrap(type(module).forward), module)
            module.rope_type = "default"
        if getattr(module, "attn_temperature_tuning", False):
            _check_length(module, "scales its queries", module.floor_scale - 1, longest)
            module.attn_temperature_tuning = False
    kinds = getattr(config := model.config.get_text_config(), "layer_types", None) or ()
    if "chunked_attention" in kinds:
        _check_length(model, "attends in chunks", config.attention_chunk_size, longest)
        config.layer_types = ["full_attention"] * len(kinds)


def build(
    config: Any,
    dtype: torch.dtype,
    device: torch.device,
    shards: Shards,
    longest: int,
    trusted: bool = False,
    fp8: bool = False,
) -> Any:
    """For requests of up to `longest` tokens. Only a `trusted` checkpoint runs its own code."""
    model = hollow_model(config, dtype, trusted, fp8)
    limits.report_layers(model.modules())  # before it takes any memory
    _settle_lengths(model, longest)
    shards.share_out(model)
    _allocate(model, shards, device)
    buffers.compute(model)
    return prepare_model(model, fp8=fp8)
