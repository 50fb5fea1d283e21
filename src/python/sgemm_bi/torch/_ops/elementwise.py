"""Element-wise functions on tensors of any types and strides."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES, BadInputError, fit_out
from sgemm_bi.torch._core.compiling_ahead import elementwise_call
from sgemm_bi.torch._core.launch import aligned, is_aligned, launch, single

Operand = Tensor | float
Sizes = tuple[int, ...]

_INPUT_TYPES = {**DTYPES, torch.bool: _c.BOOL}
_NONE = _c.Operand()
_BACKWARD = {
    getattr(_c, name.removesuffix("_BACKWARD")): function
    for name, function in vars(_c).items()
    if name.startswith("FUNCTION_") and name.endswith("_BACKWARD")
}


class Formula(NamedTuple):
    """One of the library's functions, which is not yet told where its result goes."""

    function: int
    operands: tuple[Operand, ...]
    dtype: torch.dtype = torch.float32
    p: float = 1.0
    q: float = 0.0
    r: float = 0.0


def _spread(shape: Sizes, strides: Sizes, full: Sizes) -> list[int]:
    own = [0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True)]
    return [0] * (len(full) - len(shape)) + own


@functools.lru_cache(maxsize=4096)
def result_layout(*layouts: tuple[Sizes, Sizes]) -> tuple[Sizes, Sizes]:
    """As in PyTorch, the first operand that tells two dimensions apart decides their order."""
    shape = tuple(torch.broadcast_shapes(*(each for each, _ in layouts)))
    spread = [_spread(*each, shape) for each in layouts]
    order = list(reversed(range(len(shape))))
    for start in range(1, len(order)):
        moving = start
        for place in reversed(range(start)):
            pairs = ((each[order[place]], each[order[moving]]) for each in spread)
            difference = next((a - b for a, b in pairs if a and b and a != b), 0)
            if difference < 0:
                break
            if difference:
                order[place], order[moving], moving = order[moving], order[place], place
    strides, stride = [0] * len(shape), 1
    for dim in order:
        strides[dim], stride = stride, stride * max(shape[dim], 1)
    return shape, tuple(strides)


@functools.lru_cache(maxsize=4096)
def _padded(numbers: Sizes, shape: Sizes, full: Sizes) -> Sizes:
    """Those of the dimensions of `full` that count, filled up to the library's rank."""
    kept = [
        each for each, size in zip(_spread(shape, numbers, full), full, strict=True) if size > 1
    ]
    return (*kept, *[0] * (_c.MAX_RANK - len(kept)))


def _backward_calls(formula: Formula) -> list[_c.Call]:
    """Any function's gradient takes a product, unless it has a function of its own."""
    if not any(isinstance(each, Tensor) and each.requires_grad for each in formula.operands):
        return []
    return [elementwise_call(_BACKWARD.get(formula.function, _c.FUNCTION_MUL))]


def _launch(formula: Formula, operands: list[Operand], out: Tensor) -> None:
    shape = out.shape
    described = [
        _c.Operand(
            each.data_ptr(), _padded(each.stride(), each.shape, shape), _INPUT_TYPES[each.dtype]
        )
        if isinstance(each, Tensor)
        else _c.Operand(value=single(each))
        for each in (out, *operands)
    ]
    described += _NONE, _NONE
    call = _c.elementwise(
        out=described[0],
        a=described[1],
        b=described[2],
        c=described[3],
        sizes=_padded(shape, shape, shape),
        rank=len(shape) - shape.count(1),
        function=formula.function,
        p=single(formula.p),
        q=single(formula.q),
        r=single(formula.r),
    )
    launch(out, call, functools.partial(_backward_calls, formula))


def _prepared(operand: Operand, beside: Tensor) -> Operand:
    if not isinstance(operand, Tensor):
        return operand
    if operand is not beside and operand.get_device() != beside.get_device():
        if operand.ndim or not operand.is_cpu:
            raise BadInputError(f"the operands are on {beside.device} and on {operand.device}")
        return operand.float().item()
    return aligned(operand) if operand.dtype in _INPUT_TYPES else operand.float()


def evaluate(formula: Formula, out: Tensor | None = None, in_place: bool = False) -> Tensor:
    """An `out` must be of a type that the result can be cast to. It may overlap the operands."""
    tensors = [each for each in formula.operands if isinstance(each, Tensor)]
    beside = (
        out if out is not None else next((each for each in tensors if each.is_cuda), tensors[0])
    )
    operands = [_prepared(each, beside) for each in formula.operands]
    shape, strides = result_layout(*[(each.shape, each.stride()) for each in tensors])
    if out is not None and out.shape != shape:
        if in_place:
            raise BadInputError(f"the result is {list(shape)}, but self is {list(out.shape)}")
        result = evaluate(formula)
        fit_out(out, shape)
        return out.copy_(result)
    has_work, fits = math.prod(shape), len(shape) - shape.count(1) <= _c.MAX_RANK
    rounds_once = out is not None and formula.dtype in (out.dtype, torch.float32)
    if (
        out is not None
        and rounds_once
        and has_work
        and fits
        and out.dtype in DTYPES
        and is_aligned(out)
    ):
        try:
            _launch(formula, operands, out)
            return out
        except ValueError:  # the library refuses an overlap, and has written nothing
            pass
    result = beside.new_empty_strided(shape, strides, dtype=formula.dtype)
    if has_work and fits:
        _launch(formula, operands, result)
    elif has_work:
        flat = (
            each.expand(shape).flatten() if isinstance(each, Tensor) else each for each in operands
        )
        result.copy_(evaluate(formula._replace(operands=tuple(flat))).view(shape))
    return result if out is None else out.copy_(result)
