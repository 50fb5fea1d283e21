"""Sets vLLM's options to what the plug-in needs, and refuses those that would change its bits."""

from __future__ import annotations

import copy
import functools
import operator
import os
from importlib.metadata import entry_points
from typing import Any, NoReturn

from vllm import envs
from vllm.config import CompilationMode, CUDAGraphMode

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch.mode import current_settings
from sgemm_bi.transformers.quantizer import FP8, METHOD
from sgemm_bi.vllm.devices import has_gpu

ARCHITECTURE = "SgemmBiForCausalLM"
SETTINGS = "sgemm_bi"  # the key in `additional_config`
_PAGE_SIZE = 64

_STREAMED = "auto hf safetensors pt dummy fastsafetensors instanttensor runai_streamer"

# vLLM's arguments, with the values that they may have. None stands for any that is false.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "attention_backend": (None, "auto"),
    "attention_config.backend": (None, "auto"),
    "attention_config.backend_per_kind": (None,),
    "kv_cache_dtype": ("auto",),
    "sliding_window_cache_dtype": (None, "auto"),
    "quantization": (None, METHOD, FP8),
    "quantization_config": (None,),
    "load_format": tuple(_STREAMED.split()),
    "config_format": ("auto", "hf"),
    "model_impl": ("auto", "vllm", "transformers"),
    "worker_cls": ("auto",),
    "runner": ("auto", "generate"),
    "convert": ("auto", "none"),
    "compilation_config.mode": (None,),
    **dict.fromkeys(
        ("pipeline_parallel_size", "decode_context_parallel_size", "prefill_context_parallel_size"),
        (1,),
    ),
    **dict.fromkeys(
        """
        cpu_offload_gb disable_sliding_window enable_dbo enable_eplb enable_expert_parallel
        enable_prompt_embeds enable_return_routed_experts enable_trace_replay kv_offloading_size
        kv_sharing_fast_prefill kv_transfer_config logits_processors masked_token_ids
        model_class_overrides model_share_config offload_group_size return_sampling_mask
        watermark_config
        """.split(),  # noqa: SIM905
        (None,),
    ),
}


def refuse(option: str, value: object, advice: str = "Leave it out") -> NoReturn:
    raise BadInputError(
        f"sgemm-bi cannot promise the trainer's bits with {option}={value!r}. {advice}, "
        "or turn the plug-in off"
    )


def _check_drafts(method: str | None) -> None:
    if method not in (None, "ngram", "ngram_gpu"):
        refuse("speculative_config.method", method, "Use ngram")


def _check(arguments: Any) -> None:
    """A release of vLLM may lack an option."""
    for name, allowed in _ALLOWED.items():
        try:
            value = operator.attrgetter(name)(arguments)
        except AttributeError:
            continue
        if (value or None) not in allowed and not (
            name == "kv_cache_dtype" and value == str(arguments.dtype).removeprefix("torch.")
        ):
            refuse(name, value)
    _check_drafts((arguments.speculative_config or {}).get("method"))
    if envs.VLLM_BATCH_INVARIANT:
        refuse("VLLM_BATCH_INVARIANT", 1, "Unset it")
    if os.environ.get("VLLM_USE_V2_MODEL_RUNNER") == "0":
        refuse("VLLM_USE_V2_MODEL_RUNNER", 0, "Unset it")
    for each in entry_points(group="vllm.logits_processors"):
        refuse("logits_processors", each.value, "Uninstall it")


def _as_ours(overrides: Any, config: Any) -> Any:
    config = overrides(config)
    config.architectures = [ARCHITECTURE]
    return config


def _adapt_compilation(arguments: Any) -> None:
    config = arguments.compilation_config = copy.deepcopy(arguments.compilation_config)
    config.mode = CompilationMode.NONE
    wants_graphs = config.cudagraph_mode != CUDAGraphMode.NONE and arguments.optimization_level != 0
    config.cudagraph_mode = (
        CUDAGraphMode.FULL_DECODE_ONLY if wants_graphs and has_gpu() else CUDAGraphMode.NONE
    )
    kernels = arguments.kernel_config = copy.deepcopy(arguments.kernel_config)
    kernels.enable_flashinfer_autotune = kernels.enable_cutedsl_warmup = False
    arguments.enable_flashinfer_autotune = None


def adapt(arguments: Any) -> None:
    """Of vLLM's `EngineArgs`."""
    _check(arguments)
    overrides = arguments.hf_overrides
    arguments.hf_overrides = (
        functools.partial(_as_ours, overrides)
        if callable(overrides)
        else (overrides or {}) | {"architectures": [ARCHITECTURE]}
    )
    if arguments.quantization == FP8:  # the model quantises itself
        arguments.quantization = None
    arguments.model_impl, arguments.config_format = "auto", "hf"
    arguments.load_format = arguments.load_format.replace("auto", "hf")
    arguments.worker_cls = f"sgemm_bi.vllm.{'gpu' if has_gpu() else 'cpu'}_worker.Worker"
    arguments.block_size = arguments.block_size or _PAGE_SIZE
    _adapt_compilation(arguments)


def settle(config: Any, given: Any) -> None:
    """Of the `VllmConfig` that those arguments gave."""
    model, drafts, mode = config.model_config, config.speculative_config, current_settings()
    if model.is_encoder_decoder:
        refuse("model", model.model, "Serve a decoder")
    if model.quantization not in (None, METHOD, FP8):
        refuse("quantization", model.quantization, "Serve a checkpoint without it")
    if config.cache_config.cache_dtype not in ("auto", str(model.dtype).removeprefix("torch.")):
        refuse("kv_cache_dtype", config.cache_config.cache_dtype)
    _check_drafts(drafts and drafts.method)  # which vLLM may have inferred
    if config.parallel_config.data_parallel_size > 1 and model.is_moe:
        refuse("data_parallel_size", config.parallel_config.data_parallel_size)
    config.additional_config = config.additional_config | {
        SETTINGS: {
            "process": os.getpid(),
            "tensor_cores": mode is None or mode.tensor_cores,
            "fp8": given.quantization == FP8,
            "has_wide_adapters": given.lora_dtype in ("auto", None),  # as PEFT makes them
        }
    }
