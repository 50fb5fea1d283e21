"""Every use of a name that vLLM keeps private, and all that differs between its releases."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig

HAS_V1_RUNNER = hasattr(VllmConfig, "use_v2_model_runner")  # as 0.26 has, and 0.36 has not


def _module(name: str) -> Any:
    """Most must wait until the platform is known."""
    return importlib.import_module(f"vllm.{name}")


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """The wrapper gets the method, and then its arguments."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(stock, *args, **kwargs)

    setattr(owner, name, wrapped)


def keep_configurations() -> None:
    """vLLM would put classes of its own in the places of these, for the whole process."""
    for name in "qwen3_next", "qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text":
        _module("transformers_utils.config")._CONFIG_REGISTRY.pop(name, None)


def keep_plain_positions() -> None:
    """A model with positions for images derives those of text by itself."""
    _module("v1.worker.gpu.model_states.default").get_rope_state = lambda *_, **__: None


def allow_ngrams() -> None:
    def unsupported(stock: Any, config: Any) -> list[str]:
        return [each for each in stock(config) if "ngram" not in each]

    if HAS_V1_RUNNER:
        wrap(VllmConfig, "_get_v2_model_runner_unsupported_features", unsupported)


def check_requests_with(sampling: Callable[..., None], adapter: Callable[..., None]) -> None:
    """Each gets the processor of inputs and its part of a request, after vLLM's own checks."""

    def after(check: Any, stock: Any, processor: Any, given: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(processor, given, *args, **kwargs)
        check(processor, given)
        return result

    processor = _module("v1.engine.input_processor").InputProcessor
    wrap(processor, "_validate_params", functools.partial(after, sampling))
    wrap(processor, "_validate_lora", functools.partial(after, adapter))


def run_batches_within(context: Callable[[Any], AbstractContextManager[Any]]) -> None:
    def run(stock: Any, llm: Any, *args: Any, **kwargs: Any) -> Any:
        with context(llm):
            return stock(llm, *args, **kwargs)

    wrap(_module("entrypoints.llm").LLM, "_run_engine", run)


def _count_ranks(
    ranks: Tensor, logits: Tensor, pitch: int, tokens: Tensor, *sizes: int, **blocks: int
) -> None:
    ranks.copy_((logits >= logits.gather(1, tokens[:, None].long())).sum(1))


def stand_in_for_cuda() -> None:
    """vLLM's own stand-ins for streams and pinned memory, and one for a kernel of any grid.

    Triton's interpreter would compare that kernel's bfloat16 logits as integers.
    """
    _module("v1.worker.cpu.shm")
    _module("v1.worker.cpu.buffer_utils").is_uva_available = lambda: True
    if HAS_V1_RUNNER:  # which lacks these two
        vars(torch.cuda)["stream"] = contextlib.nullcontext
        setattr(Tensor, "record_stream", lambda *_: None)  # noqa: B010
    _module("v1.worker.gpu.sample.logprob")._ranks_kernel = defaultdict(lambda: _count_ranks)


@contextlib.contextmanager
def building(runner: type) -> Iterator[None]:
    """A worker then makes a runner of that class, which in 0.26 makes no drafter."""
    module = _module("v1.worker.gpu.model_runner")
    changes: dict[str, Any] = {"GPUModelRunner": runner}
    if HAS_V1_RUNNER:
        changes["init_speculator"] = lambda *_: None
    before = {name: getattr(module, name) for name in changes}
    vars(module).update(changes)
    try:
        yield
    finally:
        vars(module).update(before)


class SamplingDummies:
    """For a runner. vLLM would measure its memory with a sampler that never serves."""

    model: Any
    input_buffers: Any
    sample: Any

    def _dummy_sampler_run(self, hidden_states: Tensor) -> None:
        count, kind = len(hidden_states), _module("v1.worker.gpu.input_batch").InputBatch
        self.sample(hidden_states, kind.make_dummy(count, count, self.input_buffers), None)


def score_with(log_probs: Callable[[Tensor, Tensor], Tensor]) -> None:
    for name in "logprob", "prompt_logprob":
        _module(f"v1.worker.gpu.sample.{name}").compute_token_logprobs = log_probs


def cache_spec(window: int, **sizes: Any) -> Any:
    specs = _module("v1.kv_cache_interface")
    if HAS_V1_RUNNER:
        if window:
            return specs.SlidingWindowSpec(sliding_window=window, **sizes)
        return specs.FullAttentionSpec(**sizes)
    managers, spec = _module("v1.core.single_type_kv_cache_manager"), specs.AttentionSpec(**sizes)
    if window:
        return managers.SlidingWindowManager.layer_config(spec, sliding_window=window)
    return managers.FullAttentionManager.layer_config(spec)


def layouts_by_head() -> Any:
    return (_module("v1.kv_cache_layout").KVCacheLayout.LBHNC,)


def grammars_by_row(batch: Any, grammars: Any, drafts: int) -> tuple[list[int], Any]:
    """Rows of the logits, and their masks. Later releases pad each request's to a whole draft."""
    places, starts = {each: i for i, each in enumerate(batch.req_ids)}, batch.cu_num_logits_np
    requests = (places[each] for each in grammars.structured_output_request_ids)
    spans = [range(starts[i], starts[i + 1]) for i in requests]
    rows, masks = [row for each in spans for row in each], grammars.grammar_bitmask
    if HAS_V1_RUNNER:
        return rows, masks
    return rows, masks[
        [i * (drafts + 1) + j for i, each in enumerate(spans) for j in range(len(each))]
    ]


def bias_and_forbid(
    sampler: Any, logits: Tensor, batch: Any, positions: Tensor, tokens: Tensor
) -> None:
    """vLLM's own edits that only add or mask, and so are exact."""
    owners, places = (batch.expanded_idx_mapping, batch.idx_mapping_np), batch.expanded_local_pos
    if HAS_V1_RUNNER:
        sampler.logit_bias_state.apply_logit_bias(logits, *owners, positions)
        sampler.bad_words_state.apply_bad_words(logits, *owners, tokens, places)
        return
    context = _module("v1.worker.gpu.sample.sampler").LogitsContext(
        expanded_idx_mapping=owners[0],
        idx_mapping=batch.idx_mapping,
        idx_mapping_np=owners[1],
        expanded_local_pos=places,
        input_ids=tokens,
        pos=positions,
        seq_lens_upper_bound_np=batch.seq_lens_cpu_upper_bound.numpy(),
    )
    for each in *sampler.logits_processors, sampler.thinking_budget_state:
        if each is not sampler.penalties_state:
            each.apply(logits, context)
