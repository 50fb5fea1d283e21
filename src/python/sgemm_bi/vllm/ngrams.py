"""Drafts by n-gram for vLLM 0.26, whose V2 runner has none. Later releases bring their own."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn


def continuations(history: Tensor, lengths: Tensor, sizes: range, count: int) -> Tensor:
    """What followed the latest earlier copy of each row's longest repeated ending.

    A row without one gets its first tokens, which are as good a guess as any.
    """
    ends, lengths = torch.arange(history.shape[1], device=history.device), lengths[:, None].long()
    matches, starts = ends < lengths - 1, torch.zeros_like(lengths)
    for back in range(sizes[-1]):
        wanted = history.gather(1, (lengths - 1 - back).clamp(min=0))
        matches = matches & (history.roll(back, 1) == wanted) & (ends >= back)
        if back + 1 in sizes:
            found = (matches * (ends + 1)).amax(1, True)
            starts = found.where(found > 0, starts)
    places = starts + torch.arange(count, device=history.device)
    return history.gather(1, places.minimum(lengths - 1).clamp(min=0)).long()


class Speculator:
    supports_mm_inputs, draft_logits, model = False, None, nn.Module()

    def __init__(self, config: Any, states: Any) -> None:
        self._states, self._count = states, config.num_speculative_tokens
        self._sizes = range(config.prompt_lookup_min, config.prompt_lookup_max + 1)

    def init_cudagraph_manager(self, mode: Any) -> None:
        """It has no graphs."""

    def capture(self) -> None:
        """Likewise."""

    def propose(self, input_batch: Any, *unused: Any, **others: Any) -> Tensor:
        longest, rows = int(input_batch.seq_lens_cpu_upper_bound.max()) + 1, input_batch.idx_mapping
        history = self._states.all_token_ids.gpu[:, :longest].index_select(0, rows)
        lengths = self._states.total_len.gpu.index_select(0, rows).clamp(max=history.shape[1])
        return continuations(history, lengths, self._sizes, self._count)
