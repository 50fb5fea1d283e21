"""Refuses a request before it reaches the engine, where an error would stop all the others."""

from __future__ import annotations

from typing import Any

from vllm import SamplingParams
from vllm.lora.utils import get_adapter_absolute_path

from sgemm_bi.torch.tokens import as_seeds
from sgemm_bi.vllm import _private
from sgemm_bi.vllm.model import lora
from sgemm_bi.vllm.model.building import hollow_model
from sgemm_bi.vllm.model.sharding import Shards
from sgemm_bi.vllm.options import refuse

# Options that edit the logits, and then all the others that are known to keep the promise.
EDITING = """
    allowed_token_ids bad_words frequency_penalty logit_bias min_tokens presence_penalty
    repetition_penalty thinking_token_budget
""".split()  # noqa: SIM905
_OTHERS = """
    detokenize extra_args flat_logprobs ignore_eos include_stop_str_in_output logprob_token_ids
    logprobs max_tokens min_p n output_kind output_text_buffer_length prompt_logprob_start
    prompt_logprob_token_ids prompt_logprobs repetition_detection seed skip_clone
    skip_reading_prefix_cache skip_special_tokens spaces_between_special_tokens stop stop_token_ids
    stream_interval structured_outputs temperature top_k top_p watermarking
""".split()  # noqa: SIM905

_DEFAULTS = SamplingParams()
_UNKNOWN = [
    name for name in _DEFAULTS.__struct_fields__ if name[0] != "_" and name not in EDITING + _OTHERS
]


def is_set(settings: Any, name: str) -> bool:
    return bool(getattr(settings, name) != getattr(_DEFAULTS, name))


def check_sampling(processor: Any, settings: Any) -> None:
    if isinstance(settings, SamplingParams):
        as_seeds([(settings.seed or 0) + each for each in (0, settings.n - 1)])
        for name in _UNKNOWN:
            if is_set(settings, name):
                refuse(name, getattr(settings, name))
        if settings.thinking_token_budget is not None and _private.HAS_V1_RUNNER:
            refuse("thinking_token_budget", settings.thinking_token_budget)


class _Adapters:
    """Of one engine."""

    def __init__(self, config: Any) -> None:
        served, self.rank = config.model_config, config.lora_config.max_lora_rank
        model = hollow_model(served.hf_config, served.dtype, served.trust_remote_code)
        self.sizes = lora.sizes_of(
            lora.adaptable(model, config.lora_config.target_modules), Shards()
        )
        self.checked: set[tuple[int, str]] = set()

    def check(self, request: Any) -> None:
        key = request.lora_int_id, request.lora_path
        if key not in self.checked or request.load_inplace:
            folder = get_adapter_absolute_path(request.lora_path)
            lora.check_fit(lora.read_adapter(folder, self.rank), self.sizes)
            self.checked.add(key)


def check_adapter(processor: Any, request: Any) -> None:
    if request is not None:
        if "sgemm_bi_adapters" not in vars(processor):
            processor.sgemm_bi_adapters = _Adapters(processor.vllm_config)
        processor.sgemm_bi_adapters.check(request)
