"""Finds the sequences that are packed into a call's rows, for the masks that the model makes."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import BadInputError

# What a collator adds for FlashAttention.
LENGTH_ARGUMENTS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"


class Packing(NamedTuple):
    sequences: Tensor  # [batch, tokens]: the number of each token's sequence
    offsets: Tensor | None = None  # of the sequences in the flattened batch, if they were given

    def positions(self) -> Tensor:
        assert self.offsets is not None
        places = torch.arange(self.sequences.numel(), device=self.sequences.device)
        return places.view_as(self.sequences) - self.offsets[self.sequences]


current: ContextVar[Packing | None] = ContextVar("packing", default=None)
# What an outer model was given.
offered: ContextVar[dict[str, Any] | None] = ContextVar("offered", default=None)


def _check_others(given: dict[str, Any], offsets: Tensor) -> None:
    """A model may drop these on the way to its layers. Without a cache, keys are packed alike."""
    if (keys := given.get("cu_seq_lens_k")) is not None and keys is not given["cu_seq_lens_q"]:
        message = "cu_seq_lens_k must ascend as cu_seq_lens_q does"
        if keys.shape != offsets.shape:
            raise BadInputError(message)
        private.require((keys.to(offsets.device) == offsets).all(), message)


def of_lengths(given: dict[str, Any], tokens: Tensor, real: Tensor | None) -> Packing:
    """Padding after the last sequence makes one more."""
    offsets, (rows, length) = (
        given["cu_seq_lens_q"].to(tokens.device, torch.int32),
        tokens.shape[:2],
    )
    if offsets.ndim != 1 or len(offsets) < 2:
        raise BadInputError(f"cu_seq_lens_q is {list(offsets.shape)}, not [sequences + 1]")
    places = torch.arange(rows * length, dtype=torch.int32, device=tokens.device)
    counted = torch.ones_like(places, dtype=torch.bool) if real is None else real.bool().flatten()
    fits = (offsets[0] == 0) & (offsets.diff() >= 0).all() & (offsets[-1] <= len(places))
    private.require(
        fits & (counted == (places < offsets[-1])).all(),
        "cu_seq_lens_q must ascend from 0 to the number of tokens, with no padding between",
    )
    _check_others(given, offsets)
    offsets = torch.nn.functional.pad(offsets, (0, 1), value=len(places))
    return Packing(torch.bucketize(places, offsets[1:], right=True).view(rows, length), offsets)


def of_positions(positions: Tensor, tokens: Tensor) -> Packing | None:
    """A sequence starts wherever the positions fall back to where the lowest is."""
    starts = (positions == positions.amin(1, True)) & (positions.diff(prepend=positions[:, :1]) < 0)
    if not starts.any():
        return None
    starts = positions.diff(prepend=positions[:, :1] - 1) != 1  # as transformers has it
    return Packing(starts.cumsum(1).expand(len(tokens), -1).to(tokens.device))
