"""Puts the fused layers in the place of a recorded step's separate calls, with the same bits.

It goes by the flow of data alone, so it serves any architecture. A call whose result something
else reads, as a LoRA adapter reads a norm's, stays as it is.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._ops.attention import Inputs, Options, attend, split_arguments
from sgemm_bi.torch._ops.decoding import MOST_ROWS, Norm, project, rope_append
from sgemm_bi.transformers.decoding.experts import fuse_experts, fuse_routers
from sgemm_bi.transformers.decoding.tape import Call, Memory, Value, without_unused

_aten, _ours = torch.ops.aten, torch.ops.sgemm_bi
_MOST_LAYERS, _WIDEST_HEAD = 3, 256


class _Flow:
    """Which call makes each memory, and which read it. Calls are known by their places."""

    def __init__(self, calls: list[Call], result: Value) -> None:
        self.calls: dict[int, Call] = dict(enumerate(calls))
        self.makers = {each: i for i, call in enumerate(calls) for each in call.made()}
        self.readers: dict[Memory, list[int]] = defaultdict(list, {result.memory: [-1]})
        for i, call in enumerate(calls):
            for each in call.operands():
                self.readers[each.memory].append(i)

    def is_read_only_by(self, value: Value | None, *places: int) -> bool:
        """Each reads it once."""
        if value is None:
            return False
        return not value.memory.is_changed and self.readers[value.memory] == sorted(places)

    def only_reader(self, value: Value, function: Any) -> tuple[int, Call] | None:
        place = next(iter(self.readers[value.memory]), -1)
        call = self.calls.get(place)
        return (
            (place, call)
            if call and call.function is function and self.is_read_only_by(value, place)
            else None
        )

    def maker(self, value: Value, function: Any) -> tuple[int, Call] | None:
        call = self.calls.get(place := self.makers.get(value.memory, -1))
        return (place, call) if call and call.function is function else None

    def norm_before(self, x: Value, *readers: int) -> tuple[int, Value, Any] | None:
        """The place, input and settings of a norm that made x for those readers alone."""
        if not (found := self.maker(x, _ours.rms_norm.default)):
            return None
        place, ((given, *norm), (out, statistics)) = found[0], (found[1].args, found[1].results)
        fits = (
            self.is_read_only_by(out, *readers)
            and self.is_read_only_by(statistics)
            and x.is_whole()
            and x.shape[-1] == given.shape[-1]
            and not given.memory.is_changed
            and _is_aligned(norm[0])
        )
        return (place, given, Norm(*norm)) if fits else None

    def replace(self, places: list[int], place: int, call: Call) -> None:
        for each in places:
            del self.calls[each]
        self.calls[place] = call


def _is_aligned(value: Value | None) -> bool:
    return value is None or value.is_aligned()


class _Linear(NamedTuple):
    place: int
    x: Value
    weight: Value  # [n, k]
    bias: Value | None
    out: Value


def _as_linear(place: int, call: Call) -> _Linear | None:
    absent: Any = None
    if call.function is _aten.linear.default:
        x, weight, bias = (*call.args, absent)[:3]
    elif call.function in (_aten.mm.default, _aten.addmm.default):
        bias, x, weight = (absent, *call.args)[-3:]
        weight = dataclasses.replace(weight, shape=weight.shape[::-1], strides=weight.strides[::-1])
    else:
        return None
    (out,) = call.results
    fits = (
        not call.kwargs
        and x.dtype in (torch.bfloat16, torch.float16)
        and len(weight.shape) == 2
        and all(size and size % 8 == 0 for size in weight.shape)
        and 0 < math.prod(x.shape[:-1]) <= MOST_ROWS
        and (bias is None or (bias.shape, bias.dtype) == (weight.shape[:1], x.dtype))
        and all(map(_is_aligned, (x, weight, bias)))
    )
    return _Linear(place, x, weight, bias, out) if fits and out else None


def _halves(value: Value | None) -> list[Value | None]:
    if value is None:
        return [None, None]
    shape = (value.shape[0] // 2, *value.shape[1:])
    return [
        dataclasses.replace(value, shape=shape, offset=value.offset + i * math.prod(shape))
        for i in (0, 1)
    ]


def _gate_after(flow: _Flow, group: list[_Linear]) -> tuple[int, Call, list[Any]] | None:
    """The call that alone reads the group's results, and the layers of its gate and of `up`."""
    found = [flow.only_reader(each.out, _ours.gated.default) for each in group]
    if not found[0] or any(not each or each[0] != found[0][0] for each in found):
        return None
    place, call = found[0]
    *operands, _, halves = call.args
    by_memory = {each.out.memory: each for each in group}
    taken = [by_memory.get(each.memory) for each in operands if each and each.is_whole()]
    if halves and len(taken) == 1 and (whole := taken[0]):
        n = whole.weight.shape[0]
        layers = list(zip(_halves(whole.weight), _halves(whole.bias), strict=True))
        return (place, call, layers) if operands[0].shape[-1] == n and n % 16 == 0 else None
    layers = [(each.weight, each.bias) for each in taken if each]
    return (place, call, layers) if len(layers) == 2 else None


def _residual_after(flow: _Flow, out: Value) -> tuple[int, Call, Value] | None:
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
        own.is_whole() and values[2].is_whole() and own.shape == other.shape and _is_aligned(other)
    )
    return (place, call, other) if fits else None


def _fuse_group(flow: _Flow, group: list[_Linear]) -> None:
    """Of layers on one input. One launch stands at the first, or at the call after them."""
    x, places, norm = group[0].x, [each.place for each in group], None
    place = places[0]
    results: list[Value | None] = [each.out for each in group]
    layers, activation, residual = [(each.weight, each.bias) for each in group], None, None
    found = flow.norm_before(x, *places)
    if found and x.shape[-1] <= _c.MAX_NORMALIZED and _is_aligned(found[1]):
        places, x, norm = [*places, found[0]], found[1], found[2]
    if gate := _gate_after(flow, group):
        place, call, layers = gate
        places, results, activation = [*places, place], call.results, call.args[2]
    elif len(group) == 1 and (added := _residual_after(flow, group[0].out)):
        place, call, residual = added
        places, results = [*places, place], call.results
    if len(places) > 1:
        parameters = [each for layer in layers for each in layer] + [norm and norm.weight]
        settled = all(each.memory.given is not None for each in parameters if each)
        arguments = x, layers, norm, activation, residual, settled
        flow.replace(places, place, Call(project, arguments, {}, results))


def _fuse_projections(flow: _Flow) -> None:
    """A layer joins an earlier one only if its weights exist by then."""
    groups: dict[Any, list[_Linear]] = defaultdict(list)
    for place, call in flow.calls.items():
        if linear := _as_linear(place, call):
            x, weights = linear.x, (linear.weight, linear.bias)
            made = any(each and each.memory.given is None for each in weights)
            groups[x.memory, x.offset, math.prod(x.shape), x.shape[-1], made and place].append(
                linear
            )
    for group in groups.values():
        for first in range(0, len(group), _MOST_LAYERS):
            _fuse_group(flow, group[first : first + _MOST_LAYERS])


def _attend_after(
    x: Inputs, rotated: Any, totals: Tensor, options: Options, order: list[int]
) -> Tensor:
    """`totals` count the new keys too."""
    q = rope_append(*rotated, (x.k, x.v), x.arrays.key_lengths, x.arrays.block_table)  # type: ignore
    return attend(x.with_arrays(key_lengths=totals)._replace(q=q), options, order, False)[0]


def _with_norm(flow: _Flow, heads: Value, reader: int, places: list[int]) -> tuple[Value, Any]:
    """What a norm just before the rotation took, laid out as its result is there."""
    found = flow.norm_before(heads, reader)
    if not found:
        return heads, None
    place, given, norm = found
    steps = [
        (size, step) for size, step in zip(given.shape, given.strides, strict=True) if size > 1
    ]
    if [size for size, _ in steps] != [size for size in heads.shape if size > 1] or given.strides[
        -1
    ] != 1:
        return heads, None
    strides = iter(step for _, step in steps)
    places.append(place)
    spread = tuple(next(strides) if size > 1 else 1 for size in heads.shape)
    return dataclasses.replace(given, shape=heads.shape, strides=spread), norm


def _fuse_append(flow: _Flow, place: int, totals: dict[Value, Value]) -> None:
    call = flow.calls[place]
    x: Any
    x, options, order = split_arguments(call.args)
    if not (found := flow.maker(x.q, _ours.rope.default)) or x.arrays.key_lengths not in totals:
        return
    (q, k, cos, sin, dtype, backward), places = found[1].args, [place, found[0]]
    if not (
        all(map(Value.has_elements_of, (x.q, x.new_k), found[1].results))  # type: ignore[arg-type]
        and all(flow.is_read_only_by(each, place) for each in found[1].results)
        and all(flow.is_read_only_by(each) for each in call.results[1:])
        and all(
            each.dtype == dtype and each.strides[-1] == 1 and not each.memory.is_changed
            for each in (q, k, x.new_v, cos, sin)
        )
        and q.shape[3] == x.new_v.shape[3] <= _WIDEST_HEAD
        and not backward
    ):
        return
    (q, q_norm), (k, k_norm) = (_with_norm(flow, each, found[0], places) for each in (q, k))
    rotated = (q, k, x.new_v), (q_norm, k_norm), (cos, sin)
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
    flow = _Flow(calls, result)
    for place, call in enumerate(calls):
        if call.function is _ours.append_and_attend.default:
            _fuse_append(flow, place, totals)
    if tensor_cores:
        _fuse_projections(flow)
    return [flow.calls[each] for each in sorted(flow.calls)]
