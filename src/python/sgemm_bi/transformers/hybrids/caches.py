"""Keeps a mixer's states in its layer of transformers' cache."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._ops.sequences import Sequences
from sgemm_bi.transformers.hybrids.mixing import Mixing, mix
from sgemm_bi.transformers.hybrids.rows import Rows, with_padding_last


class _Call(NamedTuple):
    mixing: Mixing
    real: Tensor | None


class States(cache_utils.LinearAttentionLayer):  # type: ignore[misc]
    """Takes the place of transformers' class, or comes before one that has attention too.

    The states' bytes and their lengths take the places of that class's two tensors. So it reorders,
    resets and offloads them by itself.
    """

    is_croppable = True
    columns = 0  # that it has seen, with the padding
    _is_packed = False
    _dtype: torch.dtype | None = None  # of the inputs
    # Since the last crop, if the past is recorded: the tensors as they were, and the calls.
    _before: tuple[Tensor, ...] = ()
    _calls: tuple[_Call, ...] = ()

    @property
    def memory(self) -> Tensor | None:
        """uint8 [batch, bytes]."""
        memory: Tensor | None = self.recurrent_states[0]
        return memory

    @property
    def lengths(self) -> Tensor:
        lengths: Tensor = self.conv_states[0]
        return lengths

    def count(self, columns: int) -> None:
        self.columns += columns
        if hasattr(self, "cumulative_length_linear"):
            self.cumulative_length_linear.add_(columns)

    def _start(self, m: Mixing) -> None:
        shape = len(m.x), m.state_bytes()
        if not self.has_previous_state[0]:
            self.recurrent_states[0] = m.x.new_empty(shape, dtype=torch.uint8)
            self.conv_states[0] = m.x.new_zeros(len(m.x), dtype=torch.int32)
            self.is_conv_states_initialized[0] = self.is_recurrent_states_initialized[0] = True
            self.device, self._dtype, self.columns, self._calls = m.x.device, m.x.dtype, 0, ()
        elif self._is_packed:
            raise BadInputError("a recurrent layer cannot go on from a cache of packed sequences")
        elif self.memory is None or (self.memory.shape, self._dtype) != (shape, m.x.dtype):
            raise BadInputError(
                "a recurrent layer's cache was filled with another batch size, type or autocast, "
                "or by a model that was not prepared"
            )

    def _advance(
        self, m: Mixing, sequences: Sequences, counts: Tensor | int, is_fresh: bool = False
    ) -> Tensor:
        slots = sequences.slots
        positions = self.lengths if slots is None else self.lengths[slots]
        out = mix(m, Sequences(sequences.cu_seqlens, self.memory, slots, positions, is_fresh))
        self.lengths.add_(counts)
        return out

    def mix(self, m: Mixing, rows: Rows) -> Tensor:
        is_fresh = not self.has_previous_state[0]
        if rows.is_packed and not is_fresh:
            raise BadInputError("packed sequences cannot go with a cache that holds tokens")
        self._start(m)
        self._is_packed = rows.is_packed
        if self.record_past:
            if not self._calls:
                self._before = self.recurrent_states[0].clone(), self.lengths.clone()
            self._calls += (_Call(m, rows.real),)
        if rows.is_packed:
            out = mix(m, Sequences(rows.sequences.cu_seqlens))
        else:
            counts = m.x.shape[1] if rows.real is None else rows.real.sum(1)
            out = self._advance(m, rows.sequences, counts, is_fresh)
        self.has_previous_state[0] = True
        self.count(m.x.shape[1])
        return out

    @torch.no_grad()
    def _take_back(self, columns: int) -> None:
        """Goes back to the last crop, and runs the tokens that stay once more."""
        kept = sum(each.mixing.x.shape[1] for each in self._calls) - columns
        if kept < 0:
            raise BadInputError(
                "a recurrent layer can take back only the tokens since the last crop, and only "
                "after activate_past_recording()"
            )
        self.recurrent_states[0], self.conv_states[0] = self._before
        for m, real in self._calls:
            batch, length = m.x.shape[:2]
            if kept > 0:
                counts = (
                    self.lengths.new_full((batch,), min(kept, length))
                    if real is None
                    else real[:, :kept].sum(1)
                )
                self._advance(m, with_padding_last(counts, length), counts)
            kept -= length
        self.count(-columns)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise BadInputError("crop a recurrent layer by a negative number of tokens")
        if tokens_to_remove and self.has_previous_state[0]:
            self._take_back(-int(tokens_to_remove))
        self._before = self._calls = ()
        if attention := attention_class_of(self):
            attention.crop(self, tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._before = self._calls = ()
        super().reorder_cache(beam_idx)


def attention_class_of(layer: Any) -> Any:
    """Of transformers', whose keys and values the layer holds, or None."""
    attends, recurs = cache_utils.CacheLayerMixin, cache_utils.LinearAttentionCacheLayerMixin
    kinds = type(layer).__mro__
    return next(
        (each for each in kinds if issubclass(each, attends) and not issubclass(each, recurs)), None
    )


_CLASSES = {
    each: type(each.__name__, (States, each), {"__module__": __name__})
    for each in (
        cache_utils.LinearAttentionAndFullAttentionLayer,
        cache_utils.LinearAttentionAndStaticFullAttentionLayer,
    )
}
globals().update({each.__name__: each for each in _CLASSES.values()})  # where pickle looks
_CLASSES[cache_utils.LinearAttentionLayer] = States


def states_in(cache: Any, index: int) -> States:
    """Some layers that hold nothing have the same class, so all change at once."""
    if not isinstance(cache.layers[index], States):
        for each in cache.layers:
            each.__class__ = _CLASSES.get(type(each), type(each))
    if not isinstance(layer := cache.layers[index], States):
        raise BadInputError(f"a recurrent layer cannot keep its state in a {type(layer).__name__}")
    return layer
