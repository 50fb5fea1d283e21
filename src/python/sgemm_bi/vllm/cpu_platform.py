"""vLLM's platform where there is no GPU. It needs none of vLLM's compiled extensions."""

from __future__ import annotations

from typing import Any

from vllm.platforms.cpu import CpuPlatform


class Cpu(CpuPlatform):  # type: ignore[misc]
    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return (
            "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
        )

    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        config.scheduler_config.async_scheduling = False
        config.parallel_config.disable_custom_all_reduce = True

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return False

    def is_sleep_mode_available(self) -> bool:
        """It frees nothing, but lets a GPU's program run."""
        return True
