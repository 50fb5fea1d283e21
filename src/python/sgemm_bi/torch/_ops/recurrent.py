"""The gates of an LSTM's or a GRU's step, on tensors, in one kernel or as PyTorch's operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.cached_calls import cached
from sgemm_bi.torch._core.checks import DTYPES, needs_gradient
from sgemm_bi.torch._core.launch import address, dense, launch

State = tuple[Tensor, ...]  # the output first


def _lstm(x: Tensor, h: Tensor, state: Tensor) -> State:
    admit, keep, new, show = (h + x).chunk(4, -1)
    memory = keep.sigmoid() * state + admit.sigmoid() * new.tanh()
    return show.sigmoid() * memory.tanh(), memory


def _gru(x: Tensor, h: Tensor, state: Tensor) -> State:
    given, own = x.chunk(3, -1), h.chunk(3, -1)
    reset, keep = ((own[i] + given[i]).sigmoid() for i in (0, 1))
    new = (given[2] + own[2] * reset).tanh()
    return ((state - new) * keep + new,)


AS_OPERATORS = {_c.CELL_LSTM: _lstm, _c.CELL_GRU: _gru}
_GATES = {_c.CELL_LSTM: 4, _c.CELL_GRU: 3}


def _launch(
    make: Any, cell: int, inputs: dict[str, Tensor | None], results: dict[str, Tensor]
) -> State:
    held = {name: dense(each) for name, each in inputs.items() if each is not None}
    state, addresses = (
        held["state"],
        {name: address(each) for name, each in (held | results).items()},
    )
    rows, width = state.shape
    launch(state, make(**addresses, rows=rows, width=width, cell=cell, dtype=DTYPES[state.dtype]))
    return tuple(results.values())


@cached
def _forward(cell: int, x: Tensor, h: Tensor, state: Tensor) -> State:
    names = ("out", "memory") if cell == _c.CELL_LSTM else ("out",)
    results = {name: state.new_empty(state.shape) for name in names}
    return _launch(_c.cell, cell, {"input": x, "hidden": h, "state": state}, results)


@cached
def _backward(
    cell: int, x: Tensor, h: Tensor, state: Tensor, dout: Tensor, dmemory: Tensor | None = None
) -> State:
    likes = {"dinput": x, **({} if cell == _c.CELL_LSTM else {"dhidden": h}), "dstate": state}
    results = {name: each.new_empty(each.shape) for name, each in likes.items()}
    inputs = {"input": x, "hidden": h, "state": state, "dout": dout, "dmemory": dmemory}
    return _launch(_c.cell_backward, cell, inputs, results)


class _Gates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cell: int, *inputs: Tensor) -> State:
        ctx.cell = cell
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs)
        return _forward(cell, *inputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        if grads[0] is None or torch.is_grad_enabled() or not private.are_plain(*grads):
            given = (torch.zeros_like(inputs[2]) if each is None else each for each in grads)
            return None, *torch.func.vjp(AS_OPERATORS[ctx.cell], *inputs)[1](tuple(given))
        found = _backward(ctx.cell, *inputs, *grads)
        return None, found[0], found[-2], found[-1]


_apply = private.plain_apply(_Gates)


def gates(cell: int, x: Tensor, h: Tensor, state: State) -> State:
    """Takes the projections of the input and of the output. Both ways give the same bits."""
    own = state[-1]
    if not (
        private.are_plain(x, h, own)
        and not private.is_transforming()
        and x.dtype == h.dtype == own.dtype in DTYPES
        and x.device == h.device == own.device
        and own.ndim == 2
        and x.shape == h.shape == (own.shape[0], _GATES[cell] * own.shape[1])
    ):
        return AS_OPERATORS[cell](x, h, own)
    result: State = (_apply if needs_gradient(x, h, own) else _forward)(cell, x, h, own)
    return result
