"""Norms with their neighbours in a transformer's layer, for training in eager mode.

Both passes have the bits of the separate operators. Callers check that the tensors are plain, of
one 16-bit type, and of a width that `fits`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.cached_calls import cached
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.compiling_ahead import UNALLOCATED, other_fused_calls
from sgemm_bi.torch._core.custom_ops import gradients_of_many
from sgemm_bi.torch._core.launch import address, launch, on_16_bytes
from sgemm_bi.torch._ops.layers import Linear
from sgemm_bi.torch._ops.rope import rope
from sgemm_bi.torch._ops.rows import norm_op, rms_norm_op

_WIDEST = 8192
MOST_LAYERS = _c.MOST_NORM_GRADS


def fits(width: int, rotated: bool = False) -> bool:
    return 0 < width <= _WIDEST and not (
        width % 16 or width & (width - 1) if rotated else width % 8
    )


class Norm(NamedTuple):
    centred: bool
    rounding: int  # the type of an RMS norm's result before its weight
    epsilon: float

    def as_operators(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        if self.centred:
            return norm_op(x, weight, bias, True, self.epsilon)[0]
        return rms_norm_op(x, weight, self.epsilon, self.rounding)[0]


def _vectors(*tensors: Tensor | None) -> list[Any]:
    return [None if each is None else on_16_bytes(each) for each in tensors]


def _shared_fields(
    norm: Norm,
    statistics: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
) -> dict[str, Any]:
    """With tables, x is [batch, positions, heads, head_dim]."""
    rows = statistics.shape[1]
    return {
        "x": x.data_ptr(),
        "weight": weight.data_ptr(),
        "bias": address(bias),
        "cos": address(cos),
        "sin": address(sin),
        "rstd": statistics.data_ptr(),
        "mean": (statistics.data_ptr() + 4 * rows) * norm.centred,
        "rows": rows,
        "length": len(weight),
        "heads": 0 if cos is None else x.shape[2],
        "positions": 0 if cos is None else cos.numel() // len(weight),
        "operation": _c.ROW_LAYER_NORM if norm.centred else _c.ROW_RMS_NORM,
        "dtype": DTYPES[x.dtype],
        "normalized_dtype": norm.rounding,
        "epsilon": norm.epsilon,
    }


@cached
def _forward(
    centred: bool, rounding: int, epsilon: float, *given: Tensor | None
) -> tuple[Tensor, ...]:
    """Gives the result, the statistics, and with an addend the sum."""
    x, addend, *rest = _vectors(*given)
    out, total = torch.empty_like(x), None if addend is None else torch.empty_like(x)
    statistics = x.new_empty(1 + centred, x.numel() // x.shape[-1], dtype=torch.float32)
    fields = _shared_fields(Norm(centred, rounding, epsilon), statistics, x, *rest)

    def later() -> list[_c.Call]:
        grad, dx, dweight = UNALLOCATED[:3]
        own = _c.fused_norm_backward(**fields, grads=(grad, 0, 0), dx=dx, dweight=dweight)
        return [own, *other_fused_calls(DTYPES[x.dtype])]

    launch(
        x,
        _c.fused_norm(**fields, out=out.data_ptr(), addend=address(addend), sum=address(total)),
        later,
    )
    return (out, statistics) if total is None else (out, statistics, total)


@cached
def _backward(
    centred: bool,
    rounding: int,
    wants_out: bool,
    wants_dweight: bool,
    wants_dbias: bool,
    statistics: Tensor,
    *given: Tensor | None,
) -> tuple[Tensor, ...]:
    """Gives dx, and then those that are wanted."""
    x, weight, bias, cos, sin, residual, *grads = _vectors(*given)
    dx, out, dweight, dbias = (
        torch.empty_like(like) if wanted else None
        for like, wanted in (
            (x, True),
            (x, wants_out),
            (weight, wants_dweight),
            (weight, wants_dbias),
        )
    )
    statistics = statistics.contiguous()
    call = _c.fused_norm_backward(
        **_shared_fields(Norm(centred, rounding, 0), statistics, x, weight, bias, cos, sin),
        grads=(*map(address, grads), 0, 0)[:MOST_LAYERS],
        residual_grad=address(residual),
        dx=address(dx),
        out=address(out),
        dweight=address(dweight),
        dbias=address(dbias),
    )
    launch(x, call)
    return tuple(each for each in (dx, out, dweight, dbias) if each is not None)


def _norm_gradients(norm: Norm, wanted: tuple[bool, bool, bool], *tensors: Any) -> list[Any]:
    """dx, and the forward pass's result, dweight and dbias, or None for those."""
    results = iter(_backward(norm.centred, norm.rounding, *wanted, *tensors))
    return [next(results) if each else None for each in (True, *wanted)]


def _as_operators(
    norm: Norm, layers: Sequence[Linear], x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
) -> list[Tensor]:
    y = norm.as_operators(x, weight, bias)
    return [
        x,
        y,
        *(each.as_operators(y, *rest[2 * i : 2 * i + 2]) for i, each in enumerate(layers)),
    ]


class _NormAndLayers(torch.autograd.Function):
    """The norm's result is not saved: its backward kernel writes that again, for the layers' dW."""

    @staticmethod
    def forward(
        ctx: Any,
        norm: Norm,
        layers: Sequence[Linear],
        x: Tensor,
        addend: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        *rest: Any,
    ) -> tuple[Tensor | None, ...]:
        y, statistics, *total = _forward(*norm, x, addend, weight, bias, None, None)
        ctx.norm, ctx.layers, ctx.adds = norm, layers, addend is not None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(statistics, (*total, x)[0], weight, bias, *rest)
        if layers:
            ctx.mark_non_differentiable(y)
        results = [each.forward(y, *rest[2 * i : 2 * i + 2]) for i, each in enumerate(layers)]
        return (*total, None)[0], y, *results

    @staticmethod
    def backward(
        ctx: Any, residual: Tensor | None, dy: Tensor | None, *grads: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        (statistics, x, weight, bias, *rest), needs = ctx.saved_tensors, ctx.needs_input_grad
        if dy is None and all(each is None for each in grads):
            return None, None, residual, residual if ctx.adds else None, *[None] * (2 + len(rest))
        if torch.is_grad_enabled():
            formula = partial(_as_operators, ctx.norm, ctx.layers)
            dx, *others = gradients_of_many(
                formula, (x, weight, bias, *rest), (residual, dy, *grads)
            )
            return None, None, dx, dx if ctx.adds else None, *others
        used = [(2 * i, ctx.layers[i], grad) for i, grad in enumerate(grads) if grad is not None]
        # In the order in which autograd would add them.
        terms = [layer.input_gradient(grad, rest[i]) for i, layer, grad in reversed(used)]
        wanted = any(needs[6::2]), needs[4], needs[5]
        dx, y, *own = _norm_gradients(
            ctx.norm, wanted, statistics, x, weight, bias, None, None, residual, *(terms or [dy])
        )
        del terms
        others = [None] * len(rest)
        for i, layer, grad in used:
            others[i] = layer.weight_gradient(grad, y) if needs[6 + i] else None
            others[i + 1] = layer.bias_gradient(grad) if needs[7 + i] else None
        return None, None, dx, dx if ctx.adds else None, *own, *others


class _NormAndRope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, norm: Norm, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor
    ) -> Tensor:
        y, statistics = _forward(*norm, x, None, weight, None, cos, sin)
        ctx.norm = norm
        ctx.save_for_backward(statistics, x, weight, cos, sin)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        statistics, x, weight, cos, sin = ctx.saved_tensors
        if torch.is_grad_enabled():

            def formula(x: Tensor, weight: Tensor) -> list[Tensor]:
                y = ctx.norm.as_operators(x, weight, None).transpose(1, 2)
                return [rope(y, y[:, :0], cos, sin, y.dtype, False)[0].transpose(1, 2)]

            return None, *gradients_of_many(formula, (x, weight), [grad]), None, None
        wanted = False, ctx.needs_input_grad[2], False
        dx, _, dweight, _ = _norm_gradients(
            ctx.norm, wanted, statistics, x, weight, None, cos, sin, None, grad
        )
        return None, dx, dweight, None, None


# It takes (norm, layers, x, addend, weight, bias), and then each layer's weight and bias. It gives
# x + addend or None, the norm's result, and each layer's. With layers, the second has no gradient.
norm_and_layers = private.plain_apply(_NormAndLayers)

# (norm, x, weight, cos, sin), for x[batch, positions, heads, head_dim].
norm_and_rope = private.plain_apply(_NormAndRope)
