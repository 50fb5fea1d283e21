"""What the workers for a GPU and for a CPU add to vLLM's own."""

from __future__ import annotations

import os
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch.mode import enable_batch_invariant_mode, set_batch_invariant_mode
from sgemm_bi.transformers.fp8.layers import uses_fp8
from sgemm_bi.transformers.models import prepare_model
from sgemm_bi.vllm.holding import holding, keeping_generators
from sgemm_bi.vllm.options import SETTINGS


class InTheMode:
    """It comes before vLLM's worker among a class's bases."""

    vllm_config: Any
    model_runner: Any
    device: torch.device

    @property
    def tensor_cores(self) -> bool:
        return bool(self.vllm_config.additional_config[SETTINGS]["tensor_cores"])

    @property
    def _stock(self) -> Any:
        return super()

    def working(self) -> AbstractContextManager[Any]:
        return holding(self.tensor_cores, self.device.type)

    @property
    def is_alone(self) -> bool:
        """In its process, or else it shares that with the program that started it."""
        return bool(self.vllm_config.additional_config[SETTINGS]["process"] != os.getpid())

    def discreetly(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.is_alone else keeping_generators()

    def load_model(self, **kwargs: Any) -> None:
        threads = torch.get_num_threads()
        if self.is_alone:
            enable_batch_invariant_mode(tensor_cores=self.tensor_cores)
        with (
            set_batch_invariant_mode(tensor_cores=self.tensor_cores),  # a strict one
            self.working(),
            self.discreetly(),
        ):
            self._stock.load_model(**kwargs)
            self.model_runner.record()
        if not self.is_alone or self.device.type == "cpu":  # vLLM may have left only one
            torch.set_num_threads(threads)

    def determine_available_memory(self) -> Any:
        """For the cache, once the recurrent states have their share."""
        with self.working(), self.discreetly():
            available = self._stock.determine_available_memory()
        if self.vllm_config.cache_config.kv_cache_memory_bytes:
            return available
        runner = self.model_runner
        needed = sum(runner.model.states.sizes.values()) * runner.max_num_reqs
        if needed and needed >= available:
            raise BadInputError(
                f"the recurrent states of {runner.max_num_reqs} requests need {needed >> 20} MiB, "
                f"but {available >> 20} are free. Lower max_num_seqs"
            )
        return min(available - needed, runner.model.most_useful_bytes(runner.max_num_reqs))

    def compile_or_warm_up_model(self) -> Any:
        with self.working(), self.discreetly():
            return self._stock.compile_or_warm_up_model()

    def serve_instead(self, model: Any) -> None:
        """A trainer's own model, so that its adapters and its autocast hold for rollouts."""
        if self.model_runner.model.serve_instead(model):
            with self.working(), self.discreetly():
                self.model_runner.capture_again()

    def multiply_in_fp8(self) -> None:
        """As a trainer does whose 16-bit weights it has just been sent."""
        model = self.model_runner.model.decoder.model
        with self.working():
            if not uses_fp8(model):
                prepare_model(model, fp8=True)
            self.serve_instead(model)

    def logits_of(self, tokens: torch.Tensor) -> torch.Tensor:
        with self.working():
            positions = torch.arange(len(tokens), device=tokens.device)
            logits: torch.Tensor = self.model_runner.model.decoder.logits(tokens, positions)
        return logits

    def execute_model(self, scheduled: Any) -> Any:
        with self.working():
            return self._stock.execute_model(scheduled)

    def sample_tokens(self, grammars: Any) -> Any:
        with self.working():
            return self._stock.sample_tokens(grammars)

    def execute_dummy_batch(self) -> None:
        with self.working():
            self._stock.execute_dummy_batch()
