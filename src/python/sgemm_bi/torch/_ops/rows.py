"""Sums, softmaxes and norms on tensors, and their custom ops."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.cached_calls import cached
from sgemm_bi.torch._core.checks import (
    DTYPES,
    BadInputError,
    check_beside,
    check_floating,
    check_type,
    needs_gradient,
)
from sgemm_bi.torch._core.compiling_ahead import UNALLOCATED, Later, other_fused_calls
from sgemm_bi.torch._core.custom_ops import gradients_by, quick_op
from sgemm_bi.torch._core.launch import address, dense, launch


def launch_rows(
    operation: int,
    rows: int,
    length: int,
    x: Tensor,
    out: Tensor | None,
    *,
    inner: int = 1,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    mean: Tensor | None = None,
    rstd: Tensor | None = None,
    grad: Tensor | None = None,
    dweight: Tensor | None = None,
    dbias: Tensor | None = None,
    epsilon: float = 0.0,
    squared: bool = False,
    rounding: int = _c.F32,
    beside: Later = list,
) -> None:
    """The outputs must be dense. A `grad` makes it the backward pass.

    `beside` lists more calls that a model with this one will make, if it is being trained.
    """
    needs_dx, needs_dweight = x.requires_grad, weight is not None and weight.requires_grad
    x = dense(x)  # a copy does not require a gradient
    weight, bias, grad = (None if item is None else dense(item) for item in (weight, bias, grad))
    parameters = [item for item in (weight, bias, dweight, dbias) if item is not None]
    out_dtype = DTYPES[(x if out is None else out).dtype]
    sizes = {
        "rows": rows,
        "length": length,
        "inner": inner,
        "operation": operation,
        "parameter_dtype": DTYPES[(*parameters, x)[0].dtype],
    }

    def later() -> list[_c.Call]:
        dx, y, dy, dw, *statistics = UNALLOCATED
        call = _c.rows_backward(
            out=dx,
            x=y,
            grad=dy,
            dweight=dw * needs_dweight,
            mean=statistics[0] * (mean is not None),
            rstd=statistics[1] * (rstd is not None),
            dtype=out_dtype,
            out_dtype=out_dtype,
            **sizes,
        )
        has_gradient = needs_dx and grad is None and operation > _c.ROW_MEAN
        return [call, *beside()] if has_gradient else []

    call = (_c.rows if grad is None else _c.rows_backward)(
        out=address(out),
        x=x.data_ptr(),
        weight=address(weight),
        bias=address(bias),
        mean=address(mean),
        rstd=address(rstd),
        grad=address(grad),
        dweight=address(dweight),
        dbias=address(dbias),
        dtype=DTYPES[x.dtype],
        out_dtype=out_dtype,
        epsilon=epsilon,
        squared=squared,
        normalized_dtype=rounding,
        **sizes,
    )
    launch(x, call, later)


def _empty_reduced(x: Tensor, operation: int, dtype: torch.dtype, squared: bool) -> Tensor:
    check_floating("x", x)
    check_type("dtype", dtype)
    rows, _, inner = x.shape
    return x.new_empty((rows, inner), dtype=dtype)


def reduce_middle(x: Tensor, operation: int, dtype: torch.dtype, squared: bool) -> Tensor:
    """The sums or means of x[rows, length, inner] along its length."""
    out = _empty_reduced(x, operation, dtype, squared)
    if out.numel():
        launch_rows(
            operation,
            x.shape[0],
            x.shape[1],
            x,
            out,
            inner=x.shape[2],
            squared=squared,
        )
    return out


@cached
def quick_reduction(
    x: Tensor, operation: int, first: int, end: int, keepdim: bool
) -> Tensor | None:
    """Of dimensions `first` to before `end`, or None unless x is dense and not empty."""
    dtype, start, count = DTYPES.get(x.dtype), x.data_ptr(), x.numel()
    if dtype is None or start % 4 or not (count and x.ndim and x.is_contiguous()):
        return None
    shape = x.shape
    before, after = shape[:first], shape[end:]
    rows, inner = math.prod(before), math.prod(after)
    out = x.new_empty((*before, *(1,) * (end - first) * keepdim, *after))
    call = _c.rows(
        out=out.data_ptr(),
        x=start,
        rows=rows,
        length=count // rows // inner,
        inner=inner,
        operation=operation,
        dtype=dtype,
        out_dtype=dtype,
    )
    launch(out, call)
    return out


def _empty_softmax(x: Tensor, grad: Tensor | None, operation: int, dtype: torch.dtype) -> Tensor:
    check_floating("x", x)
    check_type("dtype", dtype)
    if grad is not None:
        check_beside("the gradient", grad, x.dtype, "the result", x)
        if grad.shape != x.shape:
            raise BadInputError(f"the gradient is {list(grad.shape)}, not {list(x.shape)}")
    return x.new_empty(x.shape, dtype=dtype)


def softmax_last(x: Tensor, grad: Tensor | None, operation: int, dtype: torch.dtype) -> Tensor:
    """Along the last dimension. With a `grad`, x is the result, and this gives the gradient."""
    out = _empty_softmax(x, grad, operation, dtype)
    if out.numel():
        launch_rows(operation, x.numel() // x.shape[-1], x.shape[-1], x, out, grad=grad)
    return out


def _empty_normalised(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    centred: bool,
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    check_floating("x", x)
    parameters = [item for item in (weight, bias) if item is not None]
    for parameter in parameters:
        check_floating("a norm's parameter", parameter)
        check_beside("a norm's parameter", parameter, parameters[0].dtype, "x", x)
        if parameter.shape != x.shape[-1:]:
            raise BadInputError(
                f"a norm's parameter is {list(parameter.shape)}, but x is {list(x.shape)}"
            )
    statistics = x.new_empty((1 + centred, math.prod(x.shape[:-1])), dtype=torch.float32)
    return x.new_empty(x.shape), statistics


def normalise(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    centred: bool,
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    """Along the last dimension. The statistics are any means, and then reciprocal deviations."""
    out, statistics = _empty_normalised(x, weight, bias, centred, epsilon)
    *mean, rstd = statistics.unbind()
    launch_rows(
        _c.ROW_LAYER_NORM if centred else _c.ROW_RMS_NORM,
        len(rstd),
        x.shape[-1],
        x,
        out,
        weight=weight,
        bias=bias,
        mean=mean[0] if centred else None,
        rstd=rstd,
        epsilon=epsilon,
    )
    return out, statistics


def _empty_norm_gradients(
    grad: Tensor,
    x: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    dtype: torch.dtype,
    centred: bool,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    dweight, dbias = (x.new_empty(x.shape[-1] if each else 0, dtype=dtype) for each in wanted[1:])
    return x.new_empty(x.shape if wanted[0] else 0), dweight, dbias


def norm_gradients(
    grad: Tensor,
    x: Tensor,
    statistics: Tensor,
    weight: Tensor | None,
    dtype: torch.dtype,
    centred: bool,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    results = _empty_norm_gradients(grad, x, statistics, weight, dtype, centred, wanted)
    dx, dweight, dbias = (item if item.numel() else None for item in results)
    *mean, rstd = dense(statistics).unbind()
    launch_rows(
        _c.ROW_LAYER_NORM if centred else _c.ROW_RMS_NORM,
        len(rstd),
        x.shape[-1],
        x,
        dx,
        weight=weight,
        mean=mean[0] if centred else None,
        rstd=rstd,
        grad=grad,
        dweight=dweight,
        dbias=dbias,
    )
    return results


def _save_for_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, bias, ctx.centred, ctx.epsilon = inputs
    ctx.dtype = next(item.dtype for item in (weight, bias, x) if item is not None)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, output[1], weight)


def _differentiable_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The same formulas from PyTorch's operators, for a backward pass that is differentiated."""
    x, _, weight = ctx.saved_tensors

    def centre(values: Tensor) -> Tensor:
        return values - values.mean(-1, True) if ctx.centred else values

    rstd = (centre(x.float()).square().mean(-1, True) + ctx.epsilon).rsqrt()
    unit, weighted = centre(x.float()) * rstd, grad.float() * (1 if weight is None else weight)
    dx = (centre(weighted) - unit * (weighted * unit).mean(-1, True)) * rstd
    return dx, (grad * unit).sum_to_size(x.shape[-1:]), grad.float().sum_to_size(x.shape[-1:])


def _norm_backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 5
    wanted = list(ctx.needs_input_grad[:3])
    if torch.is_grad_enabled():
        results = _differentiable_gradients(ctx, grad)
    else:
        x, statistics, weight = ctx.saved_tensors
        results = _norm_gradients_op(grad, x, statistics, weight, ctx.dtype, ctx.centred, wanted)
    return (
        *(item if each else None for item, each in zip(results, wanted, strict=True)),
        None,
        None,
    )


def _save_for_reduction(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape, ctx.operation = inputs[0].shape, inputs[1]


def _reduction_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.operation == _c.ROW_MEAN:
        # Outside the mode, a GPU would multiply by the reciprocal of a plain number.
        count = grad.new_full((), ctx.shape[1], dtype=torch.float32)
        grad = (grad.float() / count).to(grad.dtype)
    return grad[:, None].expand(ctx.shape), None, None, None


def _save_for_softmax(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dtype, ctx.is_backward, ctx.operation = inputs[0].dtype, inputs[1] is not None, inputs[2]
    ctx.save_for_backward(output)


def _softmax_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.is_backward:
        raise NotImplementedError("a second derivative of softmax needs PyTorch's, under the mode")
    return (
        softmax_op(*ctx.saved_tensors, grad, ctx.operation, ctx.dtype),
        None,
        None,
        None,
    )


reduce_op = quick_op(
    "reduce", reduce_middle, _empty_reduced, _save_for_reduction, _reduction_backward
)
softmax_op = quick_op("softmax", softmax_last, _empty_softmax, _save_for_softmax, _softmax_backward)
norm_op = quick_op("norm", normalise, _empty_normalised, _save_for_norm, _norm_backward)
_norm_gradients_op = quick_op("norm_backward", norm_gradients, _empty_norm_gradients)


def sum_of_rows(terms: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Of contiguous terms that hold any number of tensors of that shape."""
    rows = terms.view(1, -1, math.prod(shape))
    sums: Tensor = reduce_op(rows, _c.ROW_SUM, dtype, False)
    return sums.view(shape)


def _empty_rms_results(
    x: Tensor, weight: Tensor, epsilon: float, rounding: int
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[:-1], dtype=torch.float32)


def _rms_norm_into(
    out: Tensor, rstd: Tensor | None, x: Tensor, weight: Tensor, epsilon: float, rounding: int
) -> Tensor:
    launch_rows(
        _c.ROW_RMS_NORM,
        math.prod(x.shape[:-1]),
        weight.numel(),
        x,
        out,
        weight=weight,
        rstd=rstd,
        epsilon=epsilon,
        rounding=rounding,
        beside=partial(other_fused_calls, DTYPES[x.dtype]),
    )
    return out


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float, rounding: int) -> tuple[Tensor, Tensor]:
    """Gives the result and each row's reciprocal deviation."""
    out, rstd = _empty_rms_results(x, weight, epsilon, rounding)
    return _rms_norm_into(out, rstd, x, weight, epsilon, rounding), rstd


@cached
def _rms_norm_alone(x: Tensor, weight: Tensor, epsilon: float, rounding: int) -> Tensor:
    return _rms_norm_into(x.new_empty(x.shape), None, x, weight, epsilon, rounding)


def _empty_rms_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, wants_dweight: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape if wants_dweight else 0)


def _rms_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, rstd: Tensor, wants_dweight: bool
) -> tuple[Tensor, Tensor]:
    dx, dweight = _empty_rms_gradients(grad, x, weight, rstd, wants_dweight)
    launch_rows(
        _c.ROW_RMS_NORM,
        rstd.numel(),
        len(weight),
        x,
        dx,
        weight=weight,
        rstd=dense(rstd),
        grad=grad,
        dweight=dweight if wants_dweight else None,
    )
    return dx, dweight


def save_for_rms_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.epsilon = inputs[2]
    ctx.save_for_backward(*inputs[:2], output[1])


def rms_backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 4
    if torch.is_grad_enabled():

        def as_operators(x: Tensor, weight: Tensor) -> Tensor:
            unit: Tensor = x.float() * (x.float().square().mean(-1, True) + ctx.epsilon).rsqrt()
            return unit * weight

        return *gradients_by(as_operators, ctx.saved_tensors[:2], grad), None, None
    dx, dweight = _rms_gradients_op(grad, *ctx.saved_tensors, ctx.needs_input_grad[1])
    return dx, dweight if ctx.needs_input_grad[1] else None, None, None


rms_norm_op = quick_op("rms_norm", _rms_norm, _empty_rms_results, save_for_rms_norm, rms_backward)

_rms_gradients_op = quick_op("rms_norm_backward", _rms_gradients, _empty_rms_gradients)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, rounding: int) -> Tensor:
    """Callers keep forward-mode derivatives away."""
    if not needs_gradient(x, weight) and private.are_plain(x, weight):
        return _rms_norm_alone(x, weight, epsilon, rounding)
    y: Tensor = rms_norm_op(x, weight, epsilon, rounding)[0]
    return y
