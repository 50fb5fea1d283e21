"""Attention on a paged cache that a server manages, for the tokens of many requests in one row.

While `recording` is set, a prepared model's attention is the op `attend_on_pages`, which only marks
its place on a tape. Playing the tape calls `attend_served`, with the pages that are then `current`.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgemm_bi.torch._ops.attention import Arrays, Inputs, Options, attend_into
from sgemm_bi.torch._ops.decoding import rope_append
from sgemm_bi.torch._ops.heads import BY_POSITION, empty_heads
from sgemm_bi.transformers.pages import Unsuited
from sgemm_bi.transformers.patterns import Rule

_MOST_DECODED = 16  # queries of a request that decodes, with its draft


@dataclass
class Requests:
    """One step's, as the layers that share a block table see them. Padding has the slot -1."""

    queries: Sequence[int]  # how many new tokens each has
    starts: Tensor  # int32 [requests + 1]: where those lie in the row
    lengths: Tensor  # int32 [requests], with the new tokens
    longest: int  # or more
    table: Tensor  # int32 [requests, pages]
    slots: Tensor  # int64 [tokens]
    page_size: int
    window: int = 0  # pages before it have been given to other requests

    @functools.cached_property
    def decoding(self) -> int:
        """How many at the front have the same few queries, or all if they have the same number."""
        first = self.queries[0]
        count = sum(1 for _ in itertools.takewhile(first.__eq__, self.queries))
        return count if first <= _MOST_DECODED or count == len(self.queries) else 0

    @functools.cached_property
    def _pages(self) -> Tensor:
        """A tile may start before the window, and its weights of 0 would not cancel another
        request's infinity there. So the request's own first page stands for those."""
        table = self.table[:, : -(-self.longest // self.page_size)]
        if not self.window:
            return table
        first = (self.lengths - self.starts.diff() - self.window + 1) // self.page_size
        columns = torch.arange(table.shape[1], device=table.device)
        return table.gather(1, columns.maximum(first[:, None]))

    @functools.cached_property
    def decoding_arrays(self) -> Arrays:
        count = self.decoding
        return Arrays(key_lengths=self.lengths[:count], block_table=self._pages[:count])

    @functools.cached_property
    def packed_arrays(self) -> Arrays:
        """Of the others."""
        count = self.decoding
        ends = torch.nn.functional.pad(self.lengths[count:].cumsum(0, dtype=torch.int32), (1, 0))
        return Arrays(
            cu_seqlens_q=self.starts[count:], cu_seqlens_k=ends, block_table=self._pages[count:]
        )

    @functools.cached_property
    def places(self) -> tuple[Tensor, Tensor]:
        """Each token's page, and its row there. Padding goes to page 0, which no request has."""
        slots = self.slots.clamp(min=0)
        return slots // self.page_size, slots % self.page_size


class Pages(NamedTuple):
    """One layer's keys and values are [pages, heads, page_size, head_dim]."""

    keys: Tensor
    values: Tensor
    requests: Requests


class Served(NamedTuple):
    """The arguments of `attend_served`. q, k and v are [1, heads, tokens, head_dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    slopes: Tensor | None
    layer: int
    scale: float
    window: int
    softcap: float
    tensor_cores: bool
    rotation: Any = None  # the norms and the tables of `rope_append`, if it is still to run


recording: ContextVar[Iterator[int] | None] = ContextVar("the layers' numbers", default=None)
current: ContextVar[Sequence[Pages] | None] = ContextVar("the layers' pages", default=None)


def _empty_result(q: Tensor, v: Tensor) -> Tensor:
    return empty_heads(q, (*q.shape[:3], v.shape[3]), BY_POSITION)


def _append(x: Served, pages: Pages) -> Tensor:
    """Gives q."""
    if x.rotation is not None:
        norms, tables = x.rotation
        return rope_append((x.q, x.k, x.v), norms, tables, pages[:2], slots=pages.requests.slots)
    page, row = pages.requests.places
    pages.keys[page, :, row] = x.k[0].transpose(0, 1)
    pages.values[page, :, row] = x.v[0].transpose(0, 1)
    return x.q


def attend_served(*arguments: Any) -> Tensor:
    """Without pages, as when a server measures its memory, the result is zeros."""
    x, layers = Served(*arguments), current.get()
    out = _empty_result(x.q, x.v)
    if layers is None:
        return out.zero_()
    keys, values, requests = pages = layers[x.layer]
    q, count, each = _append(x, pages), requests.decoding, requests.queries[0]
    options = Options(x.scale, True, True, 0, x.window, x.softcap, 0.0, x.tensor_cores)

    def attend(q: Tensor, out: Tensor, arrays: Arrays, options: Options) -> None:
        arrays = arrays._replace(alibi_slopes=x.slopes)
        attend_into(out, Inputs(q, keys, values, sinks=x.sinks, arrays=arrays), options)

    def by_request(heads: Tensor) -> Tensor:
        _, across, down, step = heads.stride()
        shape = count, heads.shape[1], each, heads.shape[3]
        return heads.as_strided(shape, (each * down, across, down, step))

    if count:
        attend(by_request(q), by_request(out), requests.decoding_arrays, options)
    if count < len(requests.queries):
        most = max(requests.queries[count:])
        options = options._replace(most_queries=most, most_keys=requests.longest)
        attend(q, out, requests.packed_arrays, options)
    return out


@torch.library.custom_op("sgemm_bi::attend_on_pages", mutates_args=())
def _mark(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    slopes: Tensor | None,
    layer: int,
    scale: float,
    window: int,
    softcap: float,
    tensor_cores: bool,
) -> Tensor:
    return _empty_result(q, v).zero_()


def record(x: Inputs, options: Options, rule: Rule | None, numbers: Iterator[int]) -> Tensor:
    """Gives [1, tokens, heads, head_dim]."""
    if rule is None or not rule.causal or rule.lookahead or rule.sequences is not None:
        raise Unsuited("its attention takes a mask or a bias of its own")
    settings = options.scale, rule.window, options.softcap, options.tensor_cores
    out: Tensor = _mark(x.q, x.k, x.v, x.sinks, x.arrays.alibi_slopes, next(numbers), *settings)
    return out.transpose(1, 2)
