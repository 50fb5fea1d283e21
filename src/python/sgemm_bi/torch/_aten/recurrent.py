"""The mode's overrides of recurrent layers, which take the steps of PyTorch's CPU kernels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sgemm_bi import _c
from sgemm_bi.torch._aten.overrides import Override, is_ordinary
from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._ops.recurrent import State, gates

# Takes the input's projection, the output's projection and the state.
Cell = Callable[[Tensor, Tensor, State], State]


_CELLS: dict[str, Cell] = {
    "lstm": partial(gates, _c.CELL_LSTM),
    "gru": partial(gates, _c.CELL_GRU),
    "rnn_tanh": lambda x, h, state: ((h + x).tanh(),),
    "rnn_relu": lambda x, h, state: ((h + x).relu(),),
}


def _state_of(given: Tensor | Sequence[Tensor], batch: int) -> State:
    state = (given,) if isinstance(given, Tensor) else tuple(given)
    if not is_ordinary(*state):
        raise NotCovered
    if any(each.shape[-2:-1] != (batch,) for each in state):
        raise BadInputError(
            f"the state is {[list(each.shape) for each in state]}, for a batch of {batch}"
        )
    return state


def _step(
    cell: Cell,
    settings: Settings,
    x: Tensor,
    given: Any,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Any:
    state = _state_of(given, len(x))
    state = cell(functional.linear(x, w_ih, b_ih), functional.linear(state[0], w_hh, b_hh), state)
    return state if len(state) > 1 else state[0]


def _rows(state: State, first: int, end: int) -> State:
    return tuple(each if end - first == len(each) else each[first:end] for each in state)


def _joined(states: list[State]) -> State:
    return tuple(map(torch.cat, zip(*states, strict=True)))


def _direction(
    cell: Cell,
    x: Tensor,
    sizes: list[int],
    state: State,
    weights: Sequence[Tensor],
    biased: bool,
    backward: bool,
) -> tuple[Tensor, State]:
    """x has each step's rows in turn. Sequences that do not reach a step keep their state."""
    b_ih, b_hh = weights[2:4] if biased else (None, None)
    projections = weights[4 if biased else 2 :]
    steps, outputs = functional.linear(x, weights[0], b_ih).split(sizes), []
    own, ended = _rows(state, 0, sizes[-1 if backward else 0]), []
    for step in reversed(steps) if backward else steps:
        count, before = step.shape[0], own[0].shape[0]
        if count < before:
            ended.append(_rows(own, count, before))
            own = _rows(own, 0, count)
        elif count > before:
            own = _joined([own, _rows(state, before, count)])
        own = cell(step, functional.linear(own[0], weights[1], b_hh), own)
        own = (functional.linear(own[0], projections[0]), *own[1:]) if projections else own
        outputs.append(own[0])
    last = _joined([own, *reversed(ended)]) if ended else own
    return torch.cat(outputs[::-1] if backward else outputs), last


def _packed(
    cell: Cell,
    settings: Settings,
    x: Tensor,
    sizes: Tensor | list[int],
    given: Any,
    weights: Sequence[Tensor],
    biased: bool,
    layers: int,
    dropout: float,
    trains: bool,
    both_ways: bool,
) -> State:
    counts, ways = sizes.tolist() if isinstance(sizes, Tensor) else sizes, 1 + both_ways
    if not counts:
        raise BadInputError("a recurrent layer needs at least one step")
    firsts = zip(*(each.unbind() for each in _state_of(given, counts[0])), strict=True)
    rest, lasts = iter(weights), []
    for layer in range(layers):
        x, outputs = functional.dropout(x, dropout, trains) if layer and dropout else x, []
        for way in range(ways):
            own = list(itertools.islice(rest, len(weights) // (layers * ways)))
            output, last = _direction(cell, x, counts, next(firsts), own, biased, way == 1)
            outputs.append(output)
            lasts.append(last)
        x = torch.cat(outputs, -1) if both_ways else outputs[0]
    return x, *map(torch.stack, zip(*lasts, strict=True))


def _padded(cell: Cell, settings: Settings, x: Tensor, *args: Any) -> State:
    *rest, batch_first = args
    x = x.transpose(0, 1) if batch_first else x
    output, *state = _packed(cell, settings, x.flatten(0, 1), [x.shape[1]] * len(x), *rest)
    output = output.unflatten(0, x.shape[:2])
    return output.transpose(0, 1) if batch_first else output, *state


def overrides() -> Iterator[Override]:
    for name, cell in _CELLS.items():
        yield Override(f"{name}.input", partial(_padded, cell), composite=True)
        yield Override(f"{name}.data", partial(_packed, cell), composite=True)
        yield Override(f"{name}_cell", partial(_step, cell), composite=True)
