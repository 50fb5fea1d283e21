"""Fits transformers' continuous batching to a prepared model. Each request has its own seed."""

from __future__ import annotations

import functools
import hashlib
import random
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.generation.continuous_batching.cb_logits_processors import (
    ContinuousBatchingLogitsProcessor,
)
from transformers.generation.continuous_batching.model_runner import ModelRunner

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch.tokens import as_seeds, sample
from sgemm_bi.transformers import _private
from sgemm_bi.transformers.routing import KERNELS

# Continuous batching gives lengths in place of masks only to a name with "flash" in it.
_WHILE_BATCHING = f"{KERNELS}_flash"


class _Prompt(list[int]):
    """Carries a seed through the calls that take none."""

    def __init__(self, tokens: Iterable[int], seed: int) -> None:
        super().__init__(tokens)
        self.seed = seed


def _seed_of(state: Any) -> int:
    """The other sequences that a request returns each get a seed of their own from its seed."""
    seed: int = state.logit_processor_kwargs["seed"]
    _, is_child, index = state.request_id.rpartition(_private.CHILD)
    if not is_child:
        return seed
    return int.from_bytes(hashlib.sha256(f"{seed} {index}".encode()).digest()[:8], "little")


def _position_of(state: Any) -> int:
    """A request that lost its cache starts again with its new tokens in its prompt."""
    prompt = getattr(state, _private.FIRST_PROMPT_LENGTH) or len(state.initial_tokens)
    return int(state.position_offset - prompt)


class _Column(ContinuousBatchingLogitsProcessor):  # type: ignore[misc]
    """Takes 32 bits for each request to the device, where a graph finds them."""

    ignored_kwargs = ()

    def __init__(self, read: Callable[[Any], int]) -> None:
        self.read, self.supported_kwargs = read, {"seed": int}
        self.values: Tensor

    def fill_defaults(self, int32_tensor: Tensor) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(self, requests_with_new_token: list[Any]) -> Tensor:
        words = [self.read(each.state) % 2**32 for each in requests_with_new_token]
        return torch.tensor(words, dtype=torch.uint32, device="cpu").view(torch.int32)

    def __call__(self, scores: Tensor, tensor_arg: Tensor) -> Tensor:
        self.values = tensor_arg[: len(scores)]
        return scores


_stock_draw = getattr(ModelRunner, _private.SAMPLE)


def _draw(runner: Any, scores: Tensor, outputs: Tensor) -> None:
    """Takes the place of that method for all models, since a runner is made in another thread."""
    columns = [each for each in runner.logit_processor.logits_processor if type(each) is _Column]
    if not columns:
        _stock_draw(runner, scores, outputs)
        return
    low, high, positions = (each.values for each in columns)
    seeds = torch.stack([low, high], 1).view(torch.int64)[:, 0]
    tokens = sample(scores[0], seeds, positions.long())
    outputs[0, : len(tokens)].copy_(tokens)
    if runner.return_logprobs:  # as transformers scores
        chances = scores[0].softmax(-1).gather(1, tokens[:, None])[:, 0]
        outputs[1, : len(tokens)].copy_(chances.log().view(torch.int32))


def _add_request(
    reference: weakref.ref[Any], seeds: random.Random, input_ids: Any, *args: Any, **kwargs: Any
) -> Any:
    manager: Any = reference()
    seed = kwargs.pop("seed", getattr(input_ids, "seed", None))
    seed = int(as_seeds([seeds.getrandbits(64) if seed is None else seed])[0])
    return type(manager).add_request(manager, input_ids, *args, **kwargs, seed=seed)


def _add_requests(
    reference: weakref.ref[Any], seeds: random.Random, inputs: Any, *args: Any, **kwargs: Any
) -> Any:
    """Hands out seeds before transformers sorts the prompts."""
    manager: Any = reference()
    prompts = [_Prompt(each, getattr(each, "seed", seeds.getrandbits(64))) for each in inputs]
    return type(manager).add_requests(manager, prompts, *args, **kwargs)


def _seed_requests(manager: Any) -> None:
    processors, first = manager.logit_processor, manager.continuous_batching_config.seed
    first = int(torch.randint(1 << 62, (), device="cpu")) if first is None else first
    seeds = random.Random(first + manager.distributed_helper.dp_rank)
    manager.add_request = functools.partial(_add_request, weakref.ref(manager), seeds)
    manager.add_requests = functools.partial(_add_requests, weakref.ref(manager), seeds)
    columns = [
        _Column(_seed_of),
        _Column(lambda state: _seed_of(state) >> 32),
        _Column(_position_of),
    ]
    processors.logits_processor.extend(columns)
    processors.tensors_required += len(columns)
    processors.supported_keys["seed"], processors.do_processing = int, True
    setattr(ModelRunner, _private.SAMPLE, _draw)


def _settled_processor(manager: weakref.ref[Any], device: torch.device) -> Any:
    """transformers 5.17 clears its buffers on one stream, and uses them on others at once."""
    processor = getattr(type(manager()), _private.MAKE_PROCESSOR)(manager())
    torch.cuda.synchronize(device)
    return processor


def init_continuous_batching(model: Any, *args: Any, **kwargs: Any) -> Any:
    name = _private.attention_of(model)
    _private.set_attention(model, _WHILE_BATCHING)
    try:
        manager = type(model).init_continuous_batching(model, *args, **kwargs)
    finally:
        _private.set_attention(model, name)
    if manager.generation_config.do_sample and "add_request" not in vars(manager):  # it may persist
        _seed_requests(manager)
    if model.device.type == "cuda" and hasattr(manager, _private.MAKE_PROCESSOR):
        settled = functools.partial(_settled_processor, weakref.ref(manager), model.device)
        setattr(manager, _private.MAKE_PROCESSOR, settled)
    return manager


def generate_batch(
    model: Any,
    inputs: Any,
    generation_config: Any = None,
    *args: Any,
    seeds: Tensor | Sequence[int] | None = None,
    **kwargs: Any,
) -> Any:
    if seeds is not None:
        if len(seeds) != len(inputs):
            raise BadInputError(f"there are {len(seeds)} seeds for {len(inputs)} prompts")
        if not (generation_config or model.generation_config).do_sample:
            raise BadInputError("seeds need a generation configuration with do_sample=True")
        inputs = list(map(_Prompt, inputs, as_seeds(seeds).tolist()))
    return type(model).generate_batch(model, inputs, generation_config, *args, **kwargs)
