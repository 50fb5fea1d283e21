"""Makes one GEMM of the layers that read one input, where their weights lie side by side.

FP8 layers share the quantising of that input instead, which its norm or its gate then does.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import torch

from sgemm_bi import _c
from sgemm_bi.torch._core import private
from sgemm_bi.torch._ops.fp8 import multiply_each
from sgemm_bi.transformers.decoding.flow import Flow, Linear, is_aligned, layers_by_input
from sgemm_bi.transformers.decoding.tape import Call, Tape, Value, new_value
from sgemm_bi.transformers.outside_cache import attend_served


def _joined(parts: Sequence[Any]) -> Value | None:
    """Of matrices or vectors, if each starts where the one before it ends."""
    if None in parts or any(
        (b.memory, b.offset) != (a.memory, a.offset + a.shape[0] * a.strides[0])
        for a, b in itertools.pairwise(parts)
    ):
        return None
    first: Value = parts[0]
    return first.narrow(0, range(sum(each.shape[0] for each in parts)))


def _reading(call: Call, group: list[Linear], out: Value) -> Call | None:
    """That call on the joined result, if it can read columns where they lie."""
    widths = [each.weight.shape[0] for each in group]
    if call.function is torch.ops.sgemm_bi.gated.default:
        gate, up, activation, _ = call.args
        fits = up and [gate.memory, up.memory] == [each.out.memory for each in group]
        fits = fits and all(each.is_whole() and each.shape[-1] == widths[0] for each in (gate, up))
        return call._replace(args=(out, None, activation, True)) if fits else None
    starts = itertools.accumulate(widths, initial=0)
    places = {each.out.memory: place for each, *place in zip(group, widths, starts, strict=False)}
    heads = [each for each in call.operands() if each.memory in places]
    if call.function is not attend_served or not all(
        each.columns(places[each.memory][0]) for each in heads
    ):
        return None

    def move(value: Value) -> Value:
        if value not in heads:
            return value
        width, start = places[value.memory]
        return value.moved(out.memory, width, sum(widths), start)

    return call._replace(args=private.tree_map_only(Value, move, call.args))


def _join(flow: Flow, group: list[Linear]) -> None:
    group = sorted(group, key=lambda each: each.weight.offset)
    weight, bias = _joined([each.weight for each in group]), _joined([each.bias for each in group])
    readers = {place for each in group for place in flow.readers[each.out.memory]}
    if (
        weight is None
        or (bias is None and any(each.bias for each in group))
        or any(each.out.memory.is_changed for each in group)
        or len(readers) != 1
        or (reader := readers.pop()) not in flow.calls
    ):
        return
    given, k = group[0].x, weight.shape[1]
    rows = group[0].out.memory.size // given.dtype.itemsize // group[0].weight.shape[0]
    x = dataclasses.replace(given, shape=(rows, k), strides=(k, 1))
    out, places = new_value(x.dtype, rows, weight.shape[0]), [each.place for each in group]
    if call := _reading(flow.calls[reader], group, out):
        flow.calls[reader] = call
        linear = Call(torch.nn.functional.linear, (x, weight, bias), {}, [out])
        flow.replace(places, min(places), linear)


def _share_codes(flow: Flow, group: list[Linear]) -> None:
    x, places = group[0].x, [each.place for each in group]
    norm, gate, first = None, None, places[0]
    before, made = flow.norm_before(x, *places), flow.maker(x, torch.ops.sgemm_bi.gated.default)
    if x.is_whole() and before and x.shape[-1] <= _c.MAX_NORMALIZED and is_aligned(before[1]):
        places, x, norm = [*places, before[0]], before[1], before[2]
    elif (
        x.is_whole()
        and made
        and flow.is_read_only_by(x, *places)
        and all(each and each.shape[-1] == x.shape[-1] for each in made[1].results)
        and not any(each.memory.is_changed for each in made[1].operands())
    ):
        places, x, gate = [*places, made[0]], made[1].args[0], made[1].args[1:]
    arguments = x, [each.layer for each in group], norm, gate
    flow.replace(places, first, Call(multiply_each, arguments, {}, [each.out for each in group]))


def join_projections(tape: Tape) -> Tape:
    flow = Flow(tape.calls, tape.result)
    for group in layers_by_input(flow):
        if group[0].format:
            _share_codes(flow, group)
        elif len(group) > 1:
            _join(flow, group)
    return tape._replace(calls=flow.in_order())
