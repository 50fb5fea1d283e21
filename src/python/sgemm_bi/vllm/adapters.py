"""Takes the place of vLLM's manager of LoRA adapters."""

from __future__ import annotations

import contextlib
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from vllm.lora.utils import get_adapter_absolute_path

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.vllm.editing import on_device
from sgemm_bi.vllm.model import lora
from sgemm_bi.vllm.model.programs import CHECKED_TOKENS
from sgemm_bi.vllm.options import SETTINGS
from sgemm_bi.vllm.served import ServedModel


class Manager:
    """It keeps `max_cpu_loras` on the host, and `max_loras` of those in the device's slots."""

    def __init__(self, model: ServedModel, config: Any, device: torch.device) -> None:
        self._model, self._config, own = model, config, config.lora_config
        is_wide = config.additional_config[SETTINGS]["has_wide_adapters"]
        self._like = torch.empty(
            0, dtype=torch.float32 if is_wide else own.lora_dtype, device=device
        )
        self._held: dict[int, lora.Adapter] = {}  # by their ids, and the last used last
        self._placed: dict[int, int] = {}  # their slots, likewise
        self._pinned: set[int] = set()
        self.slots: lora.Slots

    def make_slots(self) -> lora.Slots:
        (model, shards, _), own = self._model.decoder, self._config.lora_config
        layers = lora.adaptable(model, own.target_modules)
        most_tokens = max(self._config.scheduler_config.max_num_batched_tokens, CHECKED_TOKENS)
        sizes = lora.sizes_of(layers, shards)
        self.slots = lora.Slots(
            layers, sizes, own.max_loras, own.max_lora_rank, most_tokens, self._like
        )
        return self.slots

    def _hold(self, number: int, adapter: lora.Adapter, needed: Collection[int]) -> None:
        self._held.pop(number, None)
        self._placed.pop(number, None)
        if len(self._held) >= self._config.lora_config.max_cpu_loras:
            spare = [each for each in self._held if each not in (*self._pinned, *needed)]
            if spare:
                self.remove_adapter(spare[0])
        self._held[number] = adapter

    def add_adapter(self, request: Any, needed: Collection[int] = ()) -> bool:
        number = request.lora_int_id
        if number in self._held and not request.load_inplace:
            self._held[number] = self._held.pop(number)
        else:
            folder = get_adapter_absolute_path(request.lora_path)
            adapter = lora.read_adapter(folder, self.slots.rank)
            lora.check_fit(adapter, self.slots.sizes)
            self._hold(number, adapter, needed)
        return True

    def _slot_of(self, number: int, needed: Collection[int]) -> int:
        if (slot := self._placed.pop(number, None)) is None:
            free = set(range(self.slots.count)).difference(self._placed.values())
            spare = (each for each in self._placed if each not in needed)
            slot = min(free) if free else self._placed.pop(next(spare))
            self.slots.fill(slot, self._held[number])
        self._placed[number] = slot
        return slot

    def set_active_adapters(self, requests: Collection[Any], mapping: Any) -> None:
        self._model.has_adapters = bool(requests)
        if not requests:
            return
        needed, numbers = {each.lora_int_id for each in requests}, np.array(mapping.index_mapping)
        slots = np.full(len(numbers), self.slots.count)
        for each in sorted(requests, key=lambda each: each.lora_int_id):
            self.add_adapter(each, needed)
            slots[numbers == each.lora_int_id] = self._slot_of(each.lora_int_id, needed)
        self.slots.of_tokens[: len(slots)].copy_(on_device(slots, self._like))

    def remove_adapter(self, number: int) -> bool:
        self._placed.pop(number, None)
        self._pinned.discard(number)
        return self._held.pop(number, None) is not None

    def remove_all_adapters(self) -> None:
        for each in list(self._held):
            self.remove_adapter(each)

    def pin_adapter(self, number: int) -> bool:
        if number not in self._held:
            raise BadInputError(f"the adapter {number} cannot be pinned, since it is not loaded")
        self._pinned.add(number)
        return True

    def list_adapters(self) -> set[int]:
        return set(self._held)

    # vLLM warms up and captures with these.

    def get_dummy_lora_warmup_rank(self, rank: int) -> int:
        return rank

    def dummy_lora_cache(self) -> Any:
        return contextlib.nullcontext()

    def add_dummy_lora(self, request: Any, rank: int) -> None:
        self._hold(request.lora_int_id, {}, ())
