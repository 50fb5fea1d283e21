"""Draws completions from a seed for each sample, with `generate` or with a colocated vLLM."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationConfig

from sgemm_bi._progress import logger
from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._core.sharded import is_sharded, whole
from sgemm_bi.torch.tokens import Sampler
from sgemm_bi.transformers.fp8.layers import uses_fp8
from sgemm_bi.transformers.trainers import _private, ranks, scoring, sharding
from sgemm_bi.transformers.trainers.units import derived_seed

_DRAWING = "temperature", "top_k", "top_p"
_PASSED_ON = "max_new_tokens", "min_new_tokens", "suppress_tokens", "eos_token_id", "pad_token_id"
GENERATION_KWARGS = (*_DRAWING, *_PASSED_ON, "bos_token_id", "use_cache")  # which ignore the batch


def without_dropout(model: nn.Module) -> None:
    """Or the trainer would score other logits than those that a token was drawn from."""
    rates: list[tuple[nn.Module, str]] = [
        (each, "p") for each in model.modules() if isinstance(each, nn.Dropout) and each.p
    ]
    rates += [
        (module, name)
        for module in model.modules()
        for name, each in vars(module).items()
        if isinstance(each, float)
        and each
        and ("dropout" in name or name.endswith(("drop", "jitter_noise")))
    ]
    if rates:
        logger.warning("sgemm-bi turns dropout off, so that on-policy importance ratios are 1")
    for module, name in rates:
        setattr(module, name, 0.0)


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


class Sampling:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.generation: int | None = None  # its number, unless this is an evaluation
        self.padding: int = _private.tokenizer_of(trainer).pad_token_id
        if trainer.use_vllm:
            self._connect(trainer.vllm_generation)

    def seed(self, row: int = 0, prompt: Any = ()) -> int:
        """Of a row of all ranks' samples. In an evaluation, other batches give the same seeds."""
        if self.generation is not None:
            return derived_seed(self.trainer.args.seed, "sample", self.generation, row)
        answer = row % self.trainer.num_generations_eval
        return derived_seed(self.trainer.args.seed, "evaluation", tuple(prompt), answer)

    def generate(self, prompts: list[list[int]]) -> list[list[int]]:
        trainer, given = self.trainer, self.trainer.generation_config
        first, device = trainer.accelerator.process_index * len(prompts), trainer.args.device
        seeds = [self.seed(*each) for each in enumerate(prompts, first)]
        sampler = Sampler(seeds, given.temperature, given.top_k or 0, given.top_p)
        config = GenerationConfig(
            **{name: getattr(given, name) for name in _PASSED_ON},
            do_sample=False,
            num_beams=1,
            use_cache=True,
            # Or the checkpoint's own settings would apply.
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            temperature=1.0,
            top_k=50,
            top_p=1.0,
        )
        rows = [torch.tensor(each) for each in prompts]
        tokens = pad_sequence(rows, True, self.padding, "left").to(device)
        mask = pad_sequence(list(map(torch.ones_like, rows)), True, 0, "left").to(device)
        with _evaluating(trainer.model), trainer.accelerator.autocast():
            sequences = trainer.model.generate(
                input_ids=tokens,
                attention_mask=mask,
                generation_config=config,
                logits_processor=[sampler],
                synced_gpus=sharding.is_fsdp(trainer.model) and ranks.are_several(),
            )
        ends = set(torch.tensor(given.eos_token_id).flatten().tolist())
        return [
            row[: next((i + 1 for i, token in enumerate(row) if token in ends), len(row))]
            for row in sequences[:, tokens.shape[1] :].tolist()
        ]

    def _connect(self, colocated: Any) -> None:
        self._worker = colocated.llm.llm_engine.model_executor.driver_worker
        if not hasattr(self._worker, "serve_instead"):
            raise BadInputError(
                "use_vllm needs sgemm-bi's plug-in: call sgemm_bi.vllm.enable() before you make "
                "the trainer, or set SGB_VLLM=1"
            )
        _private.send_weights_with(colocated, self._weights)

    @property
    def _shares_model(self) -> bool:
        """If it can, vLLM runs the trainer's own model in the place of a copy."""
        trainer = self.trainer
        return not sharding.is_fsdp(trainer.model) and trainer.args.vllm_tensor_parallel_size == 1

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        if self._shares_model:
            return
        trainer, model = self.trainer, self.trainer.model
        with _evaluating(model):
            sharding.reshard(model)
            for name, each in model.named_parameters():
                yield name, whole(each) if is_sharded(each) else each.detach()
            if uses_fp8(model):
                self._worker.multiply_in_fp8()
            tokens = torch.arange(1, 9, device=trainer.args.device)
            expected = model(input_ids=tokens[None]).logits[0]
            if not torch.equal(self._worker.logits_of(tokens).float(), expected.float()):
                raise BadInputError(
                    "vLLM's copy of the model has other logits than the trainer's. With FSDP2 or "
                    "vllm_tensor_parallel_size, load the model in the 16-bit type of its "
                    "checkpoint, and if that is not enough, set bf16=False"
                )

    @contextlib.contextmanager
    def seeding_vllm(self) -> Iterator[None]:
        trainer, llm = self.trainer, self.trainer.vllm_generation.llm
        engine = trainer.accelerator.process_index // trainer.args.vllm_tensor_parallel_size
        stock: Callable[..., Any] = llm.generate

        def generate(prompts: list[Any], sampling_params: Any, **kwargs: Any) -> Any:
            if self._shares_model:  # here, since the engine may have been asleep until now
                with _evaluating(trainer.model), trainer.accelerator.autocast():
                    self._worker.serve_instead(scoring.language_model(trainer.model))
            settings = [copy.copy(sampling_params) for _ in prompts]
            for row, (prompt, each) in enumerate(
                zip(prompts, settings, strict=True), engine * len(prompts)
            ):
                each.seed = self.seed(row, prompt["prompt_token_ids"])
            return stock(prompts, sampling_params=settings, **kwargs)

        with ranks.shadowing(llm, generate=generate):
            yield
