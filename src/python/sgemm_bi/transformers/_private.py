"""Every use of a name that transformers keeps private."""

from __future__ import annotations

import re
from typing import Any

# Members of transformers' modules. The last is the `forward` that Accelerate's hooks wrap.
EXPERT_GATE, FIRST_POSITIONS = "_apply_gate", "_prepare_position_ids_for_generation"

IS_STATEFUL, OWN_LOSS, WRAPPED_FORWARD = "_is_stateful", "_loss_function", "_old_forward"

# `generate`'s loop, two methods that it calls, and members of its configuration and its cache.
SAMPLE, PREFILL, NEXT_ARGUMENTS = "_sample", "_prefill", "_update_model_kwargs_for_generation"
PAD_TOKEN, IS_USERS_CACHE = "_pad_token_tensor", "_is_user_defined"

DRAFTER = "_get_candidate_generator"

INITIALISE = "_init_weights"  # which also computes the buffers that are not stored

MIXED_FORWARD, ACTIVE_ADAPTERS = "_mixed_batch_forward", "_active_adapter"  # of PEFT's layers

# Of continuous batching: a method of 5.17's manager, a request's member, and part of a fork's name.
MAKE_PROCESSOR, FIRST_PROMPT_LENGTH = "_create_batch_processor", "_true_initial_tokens"
CHILD = "__child#"

GROUPED_MM = "_grouped_mm"  # the operator that its experts call
GROUPED_LINEAR = "_grouped_linear"  # their function around that

CHECKPOINT = "_gradient_checkpointing_func"  # what a layer is checkpointed with


def checkpoints_in_forward(layer: Any) -> bool:
    """Whether its class has that in a wrapper around `forward`. In 5.17 it is in `__call__`."""
    code = getattr(type(layer).forward, "__code__", None)
    return code is not None and code.co_name == "forward_with_checkpointing"


def planned_dtype(model: Any, name: str, dtype: Any) -> Any:
    """Of a tensor that `from_pretrained` keeps in another type than the model's, or else None."""
    plan = model._get_dtype_plan(dtype).items()
    return next((each for glob, each in plan if re.search(glob.replace("*", ".*"), name)), None)


def attention_of(model: Any) -> str:
    return str(model.config._attn_implementation)


def experts_of(module: Any) -> str:
    """How a module of experts runs them."""
    return str(getattr(getattr(module, "config", None), "_experts_implementation", None))


def set_attention(model: Any, name: str) -> None:
    """Of this model alone, and whether or not its layers call an attention function."""
    model.config._attn_implementation_internal = name


def attention_support(model: Any) -> tuple[bool, bool, bool]:
    """Whether it calls an attention function, which may be PyTorch's, or another than its own."""
    others = model._supports_flash_attn or model._supports_attention_backend
    return model._can_set_attn_implementation(), model._supports_sdpa, others


def make_room_for_codes(quantizer: Any, model: Any) -> None:
    """Gives it the layers that `from_pretrained` would load a quantised checkpoint into."""
    quantizer._process_model_before_weight_loading(model)
