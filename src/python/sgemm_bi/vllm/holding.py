"""When the mode is on. Switching it takes tens of milliseconds, which is many steps.

A worker with a process of its own leaves it on. One that shares its process with a trainer has it
on only while it works, and then as the trainer has set it if that has it on too.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch.mode import current_settings, set_batch_invariant_mode


@contextlib.contextmanager
def _switched(tensor_cores: bool, device: str) -> Iterator[None]:
    with contextlib.ExitStack() as blocks:
        if current_settings() is None:
            blocks.enter_context(set_batch_invariant_mode(tensor_cores=tensor_cores))
        blocks.enter_context(torch.autocast(device, enabled=False))
        yield


def holding(tensor_cores: bool, device: str) -> AbstractContextManager[Any]:
    """The mode, without a trainer's autocast. It need not be strict, since the recording was."""
    settings = current_settings()
    if settings is not None and settings.tensor_cores != tensor_cores:
        raise BadInputError(
            f"the mode has tensor_cores={settings.tensor_cores}, but vLLM was started without that"
        )
    if settings is None or torch.is_autocast_enabled(device):
        return _switched(tensor_cores, device)
    return contextlib.nullcontext()


def holding_for_a_batch(llm: Any) -> AbstractContextManager[Any]:
    """Through all the steps of `LLM.generate`, if the worker is in this process."""
    worker = getattr(getattr(llm.llm_engine, "model_executor", None), "driver_worker", None)
    working: Callable[[], Any] = getattr(worker, "working", contextlib.nullcontext)
    held: AbstractContextManager[Any] = working()
    return held


@contextlib.contextmanager
def keeping_generators() -> Iterator[None]:
    """vLLM seeds the process's own, which are a trainer's too."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(range(torch.cuda.device_count())):
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
