"""The recurrent states of a hybrid model. Each running request has the slot of its index.

They lie beside vLLM's cache. A request that is preempted starts again from its first token, and
its position of 0 then empties its new slot.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._ops.sequences import Sequences


class States:
    """`sizes` are the bytes of a slot, by the layers' indices. There is one until `allocate`."""

    def __init__(self, sizes: dict[int, int], most_tokens: int, device: torch.device) -> None:
        self.sizes = sizes
        self._slots = torch.full((most_tokens + 1,), -1, dtype=torch.int32, device=device)
        self._positions = torch.zeros_like(self._slots)
        self.allocate(1)

    def allocate(self, count: int) -> None:
        self._memory: dict[int, Tensor] = {}  # first, so that the old ones are free
        for index, size in self.sizes.items():
            self._memory[index] = self._slots.new_empty((count, size), dtype=torch.uint8)

    def _by_layer(self, cu_seqlens: Tensor | None, count: int) -> dict[int, Sequences]:
        arrays = self._slots[:count], self._positions[:count]
        return {i: Sequences(cu_seqlens, each, *arrays) for i, each in self._memory.items()}

    def for_capture(self, tokens: int) -> dict[int, Sequences]:
        self._slots.fill_(-1)
        return self._by_layer(None, tokens)

    def for_batch(self, batch: Any, is_dummy: bool) -> dict[int, Sequences]:
        """Fills the arrays that the graphs read too. Padding has no slot."""
        count, tokens = batch.num_reqs, batch.num_tokens_after_padding
        ends = batch.query_start_loc[: count + 1]
        self._slots.fill_(-1)
        if not is_dummy:
            self._slots[:count] = batch.idx_mapping[:count]
            torch.sub(batch.seq_lens[:count], ends.diff(), out=self._positions[:count])
        if batch.num_tokens == count:
            return self._by_layer(None, tokens)
        return self._by_layer(torch.nn.functional.pad(ends, (0, 1), value=tokens), count + 1)
