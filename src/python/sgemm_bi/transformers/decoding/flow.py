"""The flow of data between a tape's calls, by which they are found and replaced."""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from typing import Any, NamedTuple

import torch

from sgemm_bi.torch._ops.decoding import MOST_ROWS, Layer, Norm
from sgemm_bi.transformers.decoding.tape import Call, Memory, Value

_aten, _ours = torch.ops.aten, torch.ops.sgemm_bi


class Flow:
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
            and (x.shape[-1], x.strides[-1]) == (given.shape[-1], 1)
            and not given.memory.is_changed
            and is_aligned(norm[0])
        )
        return (place, given, Norm(*norm)) if fits else None

    def replace(self, places: list[int], place: int, call: Call) -> None:
        for each in places:
            del self.calls[each]
        self.calls[place] = call

    def in_order(self) -> list[Call]:
        return [self.calls[each] for each in sorted(self.calls)]


def is_aligned(value: Value | None) -> bool:
    return value is None or value.is_aligned()


class Linear(NamedTuple):
    place: int
    x: Value
    weight: Value  # [n, k]
    bias: Value | None
    out: Value
    scales: Value | None = None  # with which the weight is FP8 codes, in that format
    format: int = 0

    @property
    def layer(self) -> Layer:
        return Layer(self.weight, self.bias, self.scales, self.format)


def as_linear(place: int, call: Call) -> Linear | None:
    absent: Any = None
    scales, format = None, 0
    if call.function is _ours.fp8_product.default:
        x, weight, scales, format, _, bias = call.args[:6]
        if weight.shape[-1] % 16 or not scales.is_contiguous() or scales.memory.is_changed:
            return None
    elif call.function is _aten.linear.default:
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
        and all(map(is_aligned, (x, weight, bias)))
    )
    return Linear(place, x, weight, bias, out, scales, format) if fits and out else None


def layers_by_input(flow: Flow) -> list[list[Linear]]:
    """A layer joins an earlier one only if its weights exist by then."""
    groups: dict[Any, list[Linear]] = defaultdict(list)
    for place, call in sorted(flow.calls.items()):
        if linear := as_linear(place, call):
            x, weights = linear.x, (linear.weight, linear.bias, linear.scales)
            made = any(each and each.memory.given is None for each in weights)
            key = x.memory, x.offset, math.prod(x.shape), x.shape[-1], linear.format, made and place
            groups[key].append(linear)
    return list(groups.values())
