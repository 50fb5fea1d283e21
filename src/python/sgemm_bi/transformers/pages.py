"""A cache of keys and values in pages, whose addresses and shapes stay the same from step to step.

Each sequence's real tokens lie together from its first page on, which changes no bit. A layer with
a window goes round a ring of pages. A recurrent layer has one state for each sequence.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import cache_utils

from sgemm_bi.transformers.hybrids.caches import States, attention_class_of

PAGE = 256  # tokens

_FULL = cache_utils.DynamicLayer, cache_utils.StaticLayer
_SLIDING = cache_utils.DynamicSlidingWindowLayer, cache_utils.StaticSlidingWindowLayer


class Unsuited(Exception):
    """A model's step cannot be replayed. The message says why."""


class Shape(NamedTuple):
    """Of what one layer keeps."""

    heads: int = 0  # without attention
    widths: tuple[int, int] = 0, 0
    dtype: torch.dtype = torch.uint8  # in which attention reads them
    window: int = 0
    state: int = 0  # bytes of a sequence's recurrent state


def _attention_shape(layer: Any, longest: int) -> Shape:
    kind = attention_class_of(layer)
    if kind is None and (isinstance(layer, States) or type(layer).__name__ == "DummyLayer"):
        return Shape()
    if kind not in (*_FULL, *_SLIDING) or getattr(layer.keys, "ndim", 0) != 4:
        raise Unsuited(f"its cache has a {type(layer).__name__}, or a layer without keys")
    keys, values = layer.keys, layer.values
    if keys.shape[:3] != values.shape[:3]:
        raise Unsuited("it caches other things than keys and values")
    window = getattr(layer, "sliding_window", keys.shape[2]) * (kind in _SLIDING)
    device, widths = keys.device.type, (keys.shape[3], values.shape[3])
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else keys.dtype
    return Shape(keys.shape[1], widths, dtype, window * (window < longest))


def _state_bytes(layer: Any) -> int:
    memory = layer.memory if isinstance(layer, States) else None
    return 0 if memory is None else memory.shape[1]


def shapes_of(cache: Any, longest: int) -> tuple[Shape, ...]:
    """Of a cache of transformers' that will hold at most so many tokens."""
    if type(cache) not in (cache_utils.DynamicCache, cache_utils.StaticCache) or cache.offloading:
        raise Unsuited(f"its cache is a {type(cache).__name__}, or is offloaded")
    if any(_state_bytes(each) and each.record_past for each in cache.layers):
        raise Unsuited("its recurrent states must be able to take tokens back")
    return tuple(
        _attention_shape(each, longest)._replace(state=_state_bytes(each)) for each in cache.layers
    )


def length_of(cache: Any) -> int:
    """With the padding. transformers 5.17 cannot tell that without a layer of attention."""
    counts = [each.columns for each in getattr(cache, "layers", ()) if _state_bytes(each)]
    return counts[0] if counts else int(cache.get_seq_length())


class Layer(cache_utils.DynamicLayer):  # type: ignore[misc]
    """Passes the new token's key and value on to attention, which writes them to the pages."""

    def __init__(self, shape: Shape, table: Tensor, lengths: Tensor, seen: Tensor) -> None:
        super().__init__()
        self.shape, self.table, self.lengths, self.seen = shape, table, lengths, seen
        self.is_sliding = shape.window > 0
        self.pages: list[Tensor] = []  # of keys and of values: [pages, PAGE, heads, width]
        self.states: Tensor | None = None  # uint8 [batch, bytes]
        self.waiting: Tensor | None = None  # the value that attention has yet to take

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        marked, self.waiting = keys.view_as(keys), values
        vars(marked)["paged_layer"] = self
        return marked, values

    def get_seq_length(self) -> Tensor:
        """With the padding, as a static cache gives it."""
        return self.seen

    def get_mask_sizes(self, *args: Any) -> tuple[int, int]:
        return 1, 0


def layer_of(key: Tensor) -> Layer | None:
    """Whose `update` gave that key."""
    layer: Layer | None = key.__dict__.get("paged_layer")
    return layer


class Pages(cache_utils.Cache):  # type: ignore[misc]
    """Has no memory for keys and values until `place` gives it some."""

    def __init__(
        self, shapes: tuple[Shape, ...], batch: int, capacity: int, device: torch.device
    ) -> None:
        self.counts = torch.zeros(2, batch, dtype=torch.int32, device=device)
        self.lengths, self.totals = self.counts  # of the sequences, before and after the next step
        self.seen = torch.zeros((), dtype=torch.int64, device=device)
        rows, pages = (
            torch.arange(count, dtype=torch.int32, device=device)
            for count in (batch, capacity // PAGE)
        )
        rings = {each.window: _count_pages(each, capacity) for each in shapes}
        tables = {window: rows[:, None] * ring + pages % ring for window, ring in rings.items()}
        layers = [Layer(each, tables[each.window], self.lengths, self.seen) for each in shapes]
        super().__init__(layers=layers)
        self._sizes = list(_sizes_of(shapes, batch, capacity))

    def place(self, memory: Tensor | None) -> None:
        """Takes `bytes_for` those sizes, or lets its memory go."""
        for layer in self.layers:
            layer.pages, layer.states = [], None
        parts = () if memory is None else memory.split([each.taken for each in self._sizes])
        for size, part in zip(self._sizes, parts, strict=False):
            layer = self.layers[size.layer]
            if len(size.shape) == 2:
                layer.states = part.view(size.shape)
            else:
                layer.pages.append(part.view(layer.shape.dtype).view(size.shape))

    def load_states(self, cache: Any) -> None:
        for layer, given in zip(self.layers, cache.layers, strict=True):
            if layer.states is not None:
                layer.states.copy_(given.memory)

    def load(self, cache: Any, real: Tensor) -> None:
        """Copies the tokens of a cache of transformers' that real[batch, its length] marks."""
        positions, total = real.cumsum(1) - 1, real.shape[1]
        self.lengths.copy_(positions[:, -1] + 1)
        self.totals.copy_(self.lengths + 1)
        self.seen.fill_(total)
        self.load_states(cache)
        slots: dict[Any, Tensor] = {}
        for layer, given in zip(self.layers, cache.layers, strict=True):
            if not layer.pages:
                continue
            held = min(total, given.keys.shape[2])
            kept = min(held, layer.shape.window or held)
            if (kind := (layer.shape.window, kept)) not in slots:  # padding goes to the spare page
                own = _slots_of(layer, positions[:, total - kept :].clamp(min=0))
                slots[kind] = own.where(real[:, total - kept :], -1)
            for pages, states in zip(layer.pages, (given.keys, given.values), strict=True):
                tokens = states[:, :, held - kept : held].transpose(1, 2)
                pages.flatten(0, 1)[slots[kind]] = tokens.to(pages.dtype)

    def store(self, cache: Any, count: int, ignored: int) -> None:
        """Appends to that cache the `count` tokens before the last `ignored`.

        A recurrent state cannot leave any out.
        """
        steps = torch.arange(-count - ignored, -ignored, device=self.lengths.device)
        for i, (layer, given) in enumerate(zip(self.layers, cache.layers, strict=True)):
            if layer.states is not None:
                given.memory.copy_(layer.states)
                given.lengths.copy_(self.lengths)
                given.count(count)
            if not layer.pages:
                continue
            slots = _slots_of(layer, self.lengths[:, None] + steps)
            keys, values = (each.flatten(0, 1)[slots].transpose(1, 2) for each in layer.pages)
            cache.update(keys.to(given.keys.dtype), values.to(given.values.dtype), i)


def _slots_of(layer: Layer, positions: Tensor) -> Tensor:
    return layer.table.gather(1, positions // PAGE).long() * PAGE + positions % PAGE


def _count_pages(shape: Shape, capacity: int) -> int:
    """Of one sequence."""
    return min(capacity // PAGE, -(-(shape.window or capacity) // PAGE) + 1)


class _Size(NamedTuple):
    layer: int
    shape: tuple[int, ...]
    taken: int  # bytes


def _sizes_of(shapes: tuple[Shape, ...], batch: int, capacity: int) -> Iterator[_Size]:
    for i, each in enumerate(shapes):
        if each.state:
            yield _Size(i, (batch, each.state), batch * each.state)
        for width in each.widths if each.heads else ():
            shape = batch * _count_pages(each, capacity) + 1, PAGE, each.heads, width
            yield _Size(i, shape, math.prod(shape) * each.dtype.itemsize)


def bytes_for(shapes: tuple[Shape, ...], batch: int, capacity: int) -> int:
    return sum(each.taken for each in _sizes_of(shapes, batch, capacity))
