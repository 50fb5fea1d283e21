"""Puts the fused layers in the place of a recorded step's separate calls, with the same bits.

It goes by the flow of data alone, so it serves any architecture. A call whose result something
else reads, as a LoRA adapter reads a norm's, stays as it is.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._ops.attention import Inputs, Options, attend, split_arguments
from sgemm_bi.torch._ops.decoding import Layer, project, rope_append
from sgemm_bi.torch._ops.fp8_activations import BLOCK
from sgemm_bi.transformers.decoding.experts import fuse_experts, fuse_routers
from sgemm_bi.transformers.decoding.flow import Flow, Linear, is_aligned, layers_by_input
from sgemm_bi.transformers.decoding.tape import Call, Value, without_unused

_aten, _ours = torch.ops.aten, torch.ops.sgemm_bi
_MOST_LAYERS, _WIDEST_HEAD = 3, 256


def _halves(value: Value | None) -> list[Value | None]:
    if value is None:
        return [None, None]
    shape = (value.shape[0] // 2, *value.shape[1:])
    return [
        dataclasses.replace(value, shape=shape, offset=value.offset + i * math.prod(shape))
        for i in (0, 1)
    ]


def _gate_after(flow: Flow, group: list[Linear]) -> tuple[int, Call, list[Any]] | None:
    """The call that alone reads the group's results, and the layers of its gate and of `up`."""
    found = [flow.only_reader(each.out, _ours.gated.default) for each in group]
    if not found[0] or any(not each or each[0] != found[0][0] for each in found):
        return None
    place, call = found[0]
    *operands, _, halves = call.args
    by_memory = {each.out.memory: each for each in group}
    taken = [by_memory.get(each.memory) for each in operands if each and each.is_whole()]
    if halves and len(taken) == 1 and (whole := taken[0]):
        n, unit = whole.weight.shape[0], BLOCK if whole.format == _c.FORMAT_FP8_BLOCK else 8
        if operands[0].shape[-1] != n or n % (2 * unit):
            return None
        scales = (
            [whole.scales] * 2 if whole.format == _c.FORMAT_FP8_TENSOR else _halves(whole.scales)
        )
        parts = zip(_halves(whole.weight), _halves(whole.bias), scales, strict=True)
        return place, call, [Layer(*each, whole.format) for each in parts]
    layers = [each.layer for each in taken if each]
    return (place, call, layers) if len(layers) == 2 else None


def _residual_after(flow: Flow, out: Value) -> tuple[int, Call, Value] | None:
    if not (found := flow.only_reader(out, _aten.add.Tensor)):
        return None
    place, call = found
    values: list[Any] = [*call.args, *call.results]
    if call.kwargs or not all(
        isinstance(each, Value) and each.dtype == out.dtype for each in values
    ):
        return None
    own, other = call.args if call.args[0].memory is out.memory else call.args[::-1]
    fits = (
        own.is_whole() and values[2].is_whole() and own.shape == other.shape and is_aligned(other)
    )
    return (place, call, other) if fits else None


def _fuse_group(flow: Flow, group: list[Linear]) -> None:
    """Of layers on one input. One launch stands at the first, or at the call after them."""
    x, places, norm = group[0].x, [each.place for each in group], None
    place = places[0]
    results: list[Value | None] = [each.out for each in group]
    layers, activation, residual = [each.layer for each in group], None, None
    found = flow.norm_before(x, *places)
    if found and x.is_whole() and x.shape[-1] <= _c.MAX_NORMALIZED and is_aligned(found[1]):
        places, x, norm = [*places, found[0]], found[1], found[2]
    if gate := _gate_after(flow, group):
        place, call, layers = gate
        places, results, activation = [*places, place], call.results, call.args[2]
    elif len(group) == 1 and (added := _residual_after(flow, group[0].out)):
        place, call, residual = added
        places, results = [*places, place], call.results
    if len(places) > 1 or group[0].format:
        parameters = [each for layer in layers for each in layer[:3]] + [norm and norm.weight]
        settled = all(each.memory.given is not None for each in parameters if each)
        arguments = x, layers, norm, activation, residual, settled
        flow.replace(places, place, Call(project, arguments, {}, results))


def fuse_projections(flow: Flow) -> None:
    for group in layers_by_input(flow):
        for first in range(0, len(group), _MOST_LAYERS):
            _fuse_group(flow, group[first : first + _MOST_LAYERS])


def _attend_after(
    x: Inputs, rotated: Any, totals: Tensor, options: Options, order: list[int]
) -> Tensor:
    """`totals` count the new keys too."""
    (heads, norms, tables), lengths, pages = rotated, x.arrays.key_lengths, x.arrays.block_table
    q = rope_append(heads, norms, tables, (x.k, x.v), key_lengths=lengths, block_table=pages)
    return attend(x.with_arrays(key_lengths=totals)._replace(q=q), options, order, False)[0]


def _with_norm(flow: Flow, heads: Value, reader: int, places: list[int]) -> tuple[Value, Any]:
    """What a norm just before the rotation took, laid out as its result is there."""
    found = flow.norm_before(heads, reader)
    if not found:
        return heads, None
    place, given, norm = found
    out: Any = flow.calls[place].results[0]
    dims = zip(out.shape, out.strides, given.strides, strict=True)
    before = {(size, step): earlier for size, step, earlier in dims if size > 1}
    own = list(zip(heads.shape, heads.strides, strict=True))
    if (
        heads.offset
        or given.strides[-1] != 1
        or sorted(before) != sorted(each for each in own if each[0] > 1)
    ):
        return heads, None
    places.append(place)
    strides = tuple(before.get(each, 1) for each in own)
    return dataclasses.replace(given, shape=heads.shape, strides=strides), norm


def rotation_before(flow: Flow, place: int, heads: Sequence[Value]) -> tuple[Any, list[int]] | None:
    """Of the q, k and v that a call reads: `rope_append`'s first arguments, and whose they were."""
    if not (found := flow.maker(heads[0], _ours.rope.default)):
        return None
    (q, k, cos, sin, dtype, backward), v, places = found[1].args, heads[2], [place, found[0]]
    if not (
        all(map(Value.has_elements_of, heads[:2], found[1].results))  # type: ignore[arg-type]
        and all(flow.is_read_only_by(each, place) for each in found[1].results)
        and all(
            each.dtype == dtype and each.strides[-1] == 1 and not each.memory.is_changed
            for each in (q, k, v, cos, sin)
        )
        and q.shape[3] == v.shape[3] <= _WIDEST_HEAD
        and not backward
    ):
        return None
    (q, q_norm), (k, k_norm) = (_with_norm(flow, each, found[0], places) for each in (q, k))
    return ((q, k, v), (q_norm, k_norm), (cos, sin)), places


def _fuse_append(flow: Flow, place: int, totals: dict[Value, Value]) -> None:
    call = flow.calls[place]
    x: Any
    x, options, order = split_arguments(call.args)
    if not (
        x.arrays.key_lengths in totals
        and all(flow.is_read_only_by(each) for each in call.results[1:])
        and (found := rotation_before(flow, place, (x.q, x.new_k, x.new_v)))
    ):
        return
    rotated, places = found
    arguments = (
        x._replace(q=None, new_k=None, new_v=None),
        rotated,
        totals[x.arrays.key_lengths],
        options,
        order,
    )
    flow.replace(places, place, Call(_attend_after, arguments, {}, call.results[:1], call.written))


def fuse(
    calls: list[Call], result: Value, tensor_cores: bool, totals: dict[Value, Value]
) -> list[Call]:
    """`totals` has, for a cache's lengths before the step, its lengths after it."""
    calls = without_unused(fuse_experts(calls) if tensor_cores else calls, result)
    calls = without_unused(fuse_routers(calls), result)
    flow = Flow(calls, result)
    for place, call in enumerate(calls):
        if call.function is _ours.append_and_attend.default:
            _fuse_append(flow, place, totals)
    if tensor_cores:
        fuse_projections(flow)
    return flow.in_order()
