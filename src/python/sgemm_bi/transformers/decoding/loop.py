"""The loop of `generate` for greedy search and sampling, in which the GPU never waits for the host.

It calls processors, criteria and streamers as often as transformers' own does, with the same
arguments. Only the model's next step may start before it is known to be needed.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput

from sgemm_bi._progress import logger
from sgemm_bi.torch._core import private
from sgemm_bi.torch.tokens import Sampler
from sgemm_bi.transformers import _private
from sgemm_bi.transformers.decoding.steps import Steps
from sgemm_bi.transformers.inputs import is_watched
from sgemm_bi.transformers.routing import ADDITIVE, KERNELS

DEVICES = ("cuda",)  # that have graphs


def _why_not(model: Any, input_ids: Tensor, config: Any, synced_gpus: bool) -> str:
    own_arguments = getattr(type(model), _private.NEXT_ARGUMENTS)
    reasons = {
        "it writes out its attention by hand": _private.attention_of(model)
        not in (KERNELS, ADDITIVE),
        "it is an encoder-decoder": model.config.is_encoder_decoder,
        "it has no cache": not config.use_cache,
        "hidden states are wanted": config.output_hidden_states or config.output_attentions,
        "its ranks wait for each other": synced_gpus,
        "it passes arguments of its own from step to step": own_arguments
        is not getattr(GenerationMixin, _private.NEXT_ARGUMENTS),
        "its operators are being traced": not private.are_plain(input_ids),
        "its tokens are on another device": input_ids.device != model.device,
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def _fetch(values: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host. The result waits for that, and not for any later work."""
    if not values.is_cuda:
        return lambda: values
    copy, done = values.to("cpu", non_blocking=True), torch.cuda.Event()
    done.record(torch.cuda.current_stream(values.device))

    def wait() -> Tensor:
        done.synchronize()
        return copy

    return wait


class _Chooser:
    """Turns a step's logits into tokens, and keeps what the caller wants of them."""

    def __init__(self, processors: Any, config: Any) -> None:
        self.processors, self.samples = processors, config.do_sample
        keeps = config.return_dict_in_generate
        self.scores: Any = () if keeps and config.output_scores else None
        self.logits: Any = () if keeps and config.output_logits else None
        ends_with_sampler = bool(processors) and type(processors[-1]) is Sampler
        self.sampler: Sampler | None = None
        if ends_with_sampler and self.scores is None and not self.samples:  # so it alone decides
            self.sampler, self.processors = processors[-1], type(processors)(processors[:-1])

    def __call__(self, sequences: Tensor, logits: Tensor) -> Tensor:
        if self.sampler and not self.processors and self.logits is None and logits.itemsize <= 4:
            return self.sampler.draw(sequences, logits)
        logits = logits.to(torch.float32, copy=True)
        scores: Tensor = self.processors(sequences, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        if self.sampler:
            return self.sampler.draw(sequences, scores)
        return torch.multinomial(scores.softmax(-1), 1)[:, 0] if self.samples else scores.argmax(-1)


def _decode(
    model: Any,
    sequences: Tensor,
    choose: _Chooser,
    criteria: Any,
    config: Any,
    streamer: Any,
    cache_name: str,
    kwargs: dict[str, Any],
) -> Any:
    outputs = getattr(model, _private.PREFILL)(
        sequences, config, kwargs, is_first_iteration=not config.is_assistant
    )
    logits, kwargs = outputs.logits[:, -1], getattr(model, _private.NEXT_ARGUMENTS)(outputs, kwargs)
    del outputs
    ends = any(hasattr(each, "eos_token_id") for each in criteria)
    padding = getattr(config, _private.PAD_TOKEN).to(sequences.device) if ends else None
    finished = torch.zeros(len(sequences), dtype=torch.bool, device=sequences.device)
    longest = criteria.max_length or config.max_length
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
    is_users = getattr(kwargs[cache_name], _private.IS_USERS_CACHE, False)
    wants_cache = config.return_dict_in_generate or is_users
    steps, has_ended, early = Steps(model, kwargs, cache_name, longest), False, False
    try:
        while True:
            tokens = choose(sequences, logits)
            tokens = tokens if padding is None else torch.where(finished, padding, tokens)
            sequences = torch.cat([sequences, tokens[:, None]], -1)
            finished = finished | criteria(sequences, choose.scores)
            are_finished, streamed = _fetch(finished), streamer is not None and _fetch(tokens)
            if early := steps.may_run_ahead(wants_cache) and sequences.shape[1] < min(
                longest, positions
            ):
                logits = steps.logits_after(sequences)
            if streamed:
                streamer.put(streamed().clone())
            if are_finished().all():
                break
            if not early:
                logits = steps.logits_after(sequences)
        has_ended = True
    finally:
        steps.close(wants_cache and has_ended, early)
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return sequences
    cache = {cache_name.replace("cache_params", "past_key_values"): steps.kwargs[cache_name]}
    return GenerateDecoderOnlyOutput(sequences, choose.scores, choose.logits, **cache)


def take_over() -> None:
    """`generate` finds its loop on the class. Models that are not prepared keep the stock one."""
    stock = getattr(GenerationMixin, _private.SAMPLE)

    @functools.wraps(stock)
    def sample(
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **kwargs: Any,
    ) -> Any:
        given = logits_processor, stopping_criteria, generation_config
        if (
            isinstance(model, torch.nn.Module)
            and is_watched(model)
            and input_ids.device.type in DEVICES
        ):
            names = [name for name, each in kwargs.items() if isinstance(each, Cache)]
            reason = _why_not(model, input_ids, generation_config, synced_gpus)
            if len(names) == 1 and not reason:
                choose = _Chooser(logits_processor, generation_config)
                return _decode(model, input_ids, choose, *given[1:], streamer, names[0], kwargs)
            logger.info(
                "generate runs without a CUDA graph, because %s", reason or "it has no cache"
            )
        return stock(model, input_ids, *given, synced_gpus, streamer, **kwargs)

    setattr(GenerationMixin, _private.SAMPLE, sample)
