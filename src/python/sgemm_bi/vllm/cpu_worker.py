"""The worker where there is no GPU. It runs the GPU's runner, and the model on the CPU engine."""

from __future__ import annotations

from typing import Any

import torch

from sgemm_bi.vllm import _private

_private.stand_in_for_cuda()  # before the runner is imported

from vllm.v1.worker import gpu_worker  # noqa: E402
from vllm.v1.worker.worker_base import CompilationTimes  # noqa: E402

from sgemm_bi.vllm.runner import Runner  # noqa: E402
from sgemm_bi.vllm.working import InTheMode  # noqa: E402

_LEAST_CACHE = 1 << 30  # bytes


class Worker(InTheMode, gpu_worker.Worker):  # type: ignore[misc]
    def init_device(self) -> None:
        self.device = torch.device("cpu")
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        with _private.building(Runner):
            self.model_runner = Runner(self.vllm_config, self.device)

    def determine_available_memory(self) -> int:
        """By default, enough for two requests of the greatest length."""
        layers = self.compilation_config.static_forward_context.values()
        each_token = sum(
            heads * sum(widths) * dtype.itemsize
            for heads, widths, dtype, *_ in (each.shape for each in layers)
        )
        tokens = 2 * (self.model_config.max_model_len + self.cache_config.block_size)
        return int(
            self.cache_config.kv_cache_memory_bytes or max(tokens * each_token, _LEAST_CACHE)
        )

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def sleep(self, level: int = 1) -> None:
        """There is no GPU's memory to free."""

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Nor any to take back."""
