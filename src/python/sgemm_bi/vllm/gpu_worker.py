"""The worker for a GPU."""

from __future__ import annotations

from vllm.v1.worker import gpu_worker

from sgemm_bi.vllm import _private
from sgemm_bi.vllm.installation import install_once
from sgemm_bi.vllm.runner import Runner
from sgemm_bi.vllm.working import InTheMode


class Worker(InTheMode, gpu_worker.Worker):  # type: ignore[misc]
    def init_device(self) -> None:
        install_once()  # Ray does not pass the switch on
        with self.discreetly(), _private.building(Runner):
            super().init_device()
