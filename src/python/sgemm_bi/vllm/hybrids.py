"""Fits vLLM's options to a model with recurrent layers."""

from __future__ import annotations

from typing import Any

from vllm.logger import init_logger
from vllm.platforms import current_platform

from sgemm_bi.transformers.hybrids import kinds, layers
from sgemm_bi.vllm.devices import has_gpu
from sgemm_bi.vllm.model.building import hollow_model
from sgemm_bi.vllm.options import refuse

_CPU_BYTES = 1 << 30  # for the states, where there is no GPU

_logger = init_logger("vllm.sgemm_bi")  # which vLLM shows by default


def _room_for_states(config: Any, model: Any) -> float:
    """Half of what the weights leave, so that the cache has the other half."""
    cache = config.cache_config
    if cache.kv_cache_memory_bytes or not has_gpu():
        return float(cache.kv_cache_memory_bytes or _CPU_BYTES)
    weights = sum(each.nbytes for each in model.state_dict().values())
    total = current_platform.get_device_total_memory() * cache.gpu_memory_utilization
    return float(total - weights / config.parallel_config.tensor_parallel_size) / 2


def changes_for(config: Any, given: Any) -> dict[str, Any]:
    """Of the `EngineArgs` that gave this `VllmConfig`."""
    served, changes = config.model_config, dict[str, Any]()
    if not kinds.LAYER_TYPES.intersection(
        getattr(served.hf_text_config, "layer_types", None) or ()
    ):
        return changes
    model = hollow_model(served.hf_config, served.dtype, served.trust_remote_code)
    size = sum(
        layers.state_bytes_of(each, served.dtype)
        for each in model.modules()
        if kinds.is_mixer(each)
    )
    if not size:
        return changes
    if config.speculative_config is not None:
        refuse("speculative_config", config.speculative_config.method, "Leave it out for a hybrid")
    if config.cache_config.enable_prefix_caching:
        _logger.info("sgemm-bi turns prefix caching off, since recurrent states are not shared")
        changes["enable_prefix_caching"] = False
    most = max(int(_room_for_states(config, model) // size), 1)
    if given.max_num_seqs is None and most < config.scheduler_config.max_num_seqs:
        _logger.info(
            "sgemm-bi sets max_num_seqs to %d, since each has %.1f MiB of recurrent states",
            most,
            size / 2**20,
        )
        changes["max_num_seqs"] = most
    return changes
