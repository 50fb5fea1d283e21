"""Takes what follows from the weights alone out of its step, such as a norm's `1 + weight`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._core import private
from sgemm_bi.transformers.decoding.flow import Flow, Linear, layers_by_input
from sgemm_bi.transformers.decoding.playing import Player
from sgemm_bi.transformers.decoding.tape import Call, Memory, Tape, Value, new_value

_aten = torch.ops.aten
_MOST_BYTES = 1 << 20  # of a result, which then lives as long as the graph
# These give the same whenever their operands are the same.
_PURE = private.TO_COPY, _aten.add, _aten.mul, _aten.cat


def _stack(flow: Flow, gates: list[Linear], reader: int) -> None:
    first, (n, k) = gates[0], gates[0].weight.shape
    dtype, rows = first.x.dtype, math.prod(first.x.shape[:-1])
    weight, out = new_value(dtype, 2 * n, k), new_value(dtype, rows, 2 * n)
    starts = {each.out.memory: i * n for i, each in enumerate(gates)}

    def move(value: Value) -> Value:
        start = starts.get(value.memory)
        return value if start is None else value.moved(out.memory, n, 2 * n, start)

    calls, call = flow.calls, flow.calls[reader]
    calls[first.place] = Call(_aten.cat.default, ([each.weight for each in gates],), {}, [weight])
    calls[gates[1].place] = Call(_aten.linear.default, (first.x, weight), {}, [out])
    calls[reader] = call._replace(args=private.tree_map_only(Value, move, call.args))


def _with_gates_stacked(calls: list[Call], result: Value) -> list[Call]:
    """A delta net has four layers on one input, and one launch takes three."""
    flow, rule = Flow(calls, result), torch.ops.sgemm_bi.delta_from_states.default
    for group in layers_by_input(flow):
        plain = (each for each in group if each.bias is None and not each.format)
        gates = [each for each in plain if flow.only_reader(each.out, rule)]
        readers = {flow.readers[each.out.memory][0] for each in gates}
        if len(gates) == 2 and len(readers) == 1 and 2 * gates[0].weight.memory.size <= _MOST_BYTES:
            _stack(flow, gates, readers.pop())
    return flow.in_order()


def _compute(out: Tensor, function: Any, *args: Any, **kwargs: Any) -> None:
    out.copy_(function(*args, **kwargs))


class Hoisted:
    """Removes its own from `calls`. The rest read results that `refresh` keeps up to date."""

    def __init__(self, calls: list[Call], result: Value, weights: Iterable[Tensor]) -> None:
        storages = {private.identity_of_storage(each): each for each in weights}
        hoisted: list[Call] = []
        left: list[Call] = []  # which are not kept here, since they hold the cache
        self._sources: list[Tensor] = []
        self._versions: list[int] = []
        self._device = "cpu"

        def is_fixed(memory: Memory) -> bool:
            given = memory.given
            return (
                given is not None
                and not memory.is_changed
                and private.identity_of_storage(given) in storages
            )

        for call in _with_gates_stacked(calls, result):
            out, operands = (
                next(iter(call.results), None),
                [each.memory for each in call.operands()],
            )
            is_small = (
                out is not None and out.memory.size <= _MOST_BYTES and not out.memory.is_changed
            )
            if not (
                out
                and is_small
                and getattr(call.function, "overloadpacket", None) in _PURE
                and all(map(is_fixed, operands))
            ):
                left.append(call)
                continue
            given: list[Any] = [each.given for each in operands]
            sources = [storages[private.identity_of_storage(each)] for each in given]
            out.memory.given = kept = sources[0].new_empty(out.memory.size, dtype=torch.uint8)
            storages[private.identity_of_storage(kept)], self._device = kept, kept.device.type
            self._sources += [each.detach() for each in sources if not each.is_inference()]
            hoisted.append(Call(_compute, (out, call.function, *call.args), call.kwargs, []))
        calls[:] = left
        self._play = Player(Tape(hoisted, hoisted[0].args[0])) if hoisted else None

    def refresh(self, always: bool) -> None:
        """Or only if PyTorch has counted a change to a weight, as it does not through `.data`."""
        if self._play and (
            always or self._versions != list(map(private.version_of, self._sources))
        ):
            with torch.autocast(self._device, enabled=False):
                self._play()
            self._versions = list(map(private.version_of, self._sources))
