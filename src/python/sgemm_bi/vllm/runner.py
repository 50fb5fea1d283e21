"""vLLM's V2 runner, with our sampling and our adapters."""

from __future__ import annotations

import copy
import random
from typing import Any

from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.vllm import _private
from sgemm_bi.vllm.adapters import Manager
from sgemm_bi.vllm.ngrams import Speculator
from sgemm_bi.vllm.sampling import Sampling, log_probs_of, sampled_rows


class ModelState(DefaultModelState):  # type: ignore[misc]
    def prepare_attn(self, batch: Any, graphs: CUDAGraphMode, *args: Any, **kwargs: Any) -> Any:
        """A graph reads the runner's own buffers, so its replay needs nothing."""
        if graphs == CUDAGraphMode.FULL and not kwargs.get("for_capture"):
            return {}
        return super().prepare_attn(batch, graphs, *args, **kwargs)

    def prepare_inputs(self, batch: Any, requests: Any) -> dict[str, Any]:
        states, is_dummy = self.model.states, batch.req_ids[0] not in requests.req_id_to_index
        return {"states": states.for_batch(batch, is_dummy)} if states.sizes else {}

    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
        return {"states": self.model.states.for_capture(num_tokens)}


class Runner(_private.SamplingDummies, GPUModelRunner):  # type: ignore[misc]
    def __init__(self, config: Any, device: Any) -> None:
        super().__init__(config, device)
        _private.keep_plain_positions()
        _private.score_with(log_probs_of)
        self._seeds = random.Random(config.model_config.seed)  # alike on every rank
        if _private.HAS_V1_RUNNER and config.speculative_config is not None:
            self.speculator = Speculator(config.speculative_config, self.req_states)

    def load_lora_model(self, model: Any, config: Any, device: Any) -> Any:
        self.lora_manager = Manager(model, config, device)
        return model

    def record(self) -> None:
        self.model.record(self.lora_manager.make_slots() if self.lora_config else None)
        self._sampling = Sampling(self.sampler, self.num_speculative_steps)

    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> Any:
        """The states then lie in the memory that a sleep frees."""
        self.model.states.allocate(self.max_num_reqs)
        return super().initialize_kv_cache(*args, **kwargs)

    def capture_again(self) -> None:
        manager = self.cudagraph_manager
        if manager is not None and manager.graphs:
            stale, manager.graphs, manager.hidden_states = manager.graphs, {}, None
            self.capture_model()
            del stale  # only now, since they keep the graphs' memory pool alive

    def add_requests(self, scheduled: Any) -> None:
        """vLLM would take a missing seed from NumPy's generator, which may be a trainer's."""
        if not scheduled.scheduled_new_reqs:  # 0.26 would send all settings to the device again
            return
        for each in scheduled.scheduled_new_reqs:
            if each.num_computed_tokens and self.model.states.sizes:
                raise BadInputError("a request to a hybrid model cannot go on from an earlier one")
            own = each.sampling_params = copy.copy(each.sampling_params)
            seed = self._seeds.getrandbits(64) if own.seed is None else own.seed
            own.seed = (seed + 2**63) % 2**64 - 2**63  # as `Sampler` takes it
        super().add_requests(scheduled)
        for each in scheduled.scheduled_new_reqs:
            index = self.req_states.req_id_to_index[each.req_id]
            self._sampling.add_request(index, each.sampling_params)

    def sample(
        self, hidden_states: Tensor, batch: Any, grammars: Any
    ) -> tuple[Any, Tensor, Tensor]:
        logits = self.model.compute_logits(sampled_rows(hidden_states, batch))
        output = self._sampling(logits, batch, grammars)
        return output, output.num_sampled, output.num_rejected
