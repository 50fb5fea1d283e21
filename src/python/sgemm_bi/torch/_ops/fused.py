"""A transformer's RMS norm, gated activation and rotary embedding, each in one kernel.

Their callers check devices, types and shapes.
"""

from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.custom_ops import quick_op
from sgemm_bi.torch._core.launch import DTYPES, address, dense, launch
from sgemm_bi.torch._ops.heads import BY_POSITION, empty_heads, heads_of, rows_of
from sgemm_bi.torch._ops.rows import launch_rows


def _empty_normalised(
    x: Tensor, weight: Tensor, epsilon: float, rounding: int
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[:-1], dtype=torch.float32)


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float, rounding: int) -> tuple[Tensor, Tensor]:
    """Gives the result and each row's reciprocal deviation."""
    out, rstd = _empty_normalised(x, weight, epsilon, rounding)
    x, weight, dtype = dense(x), dense(weight), DTYPES[x.dtype]
    call = _c.rows(
        out=out.data_ptr(),
        x=x.data_ptr(),
        weight=weight.data_ptr(),
        rstd=rstd.data_ptr(),
        rows=rstd.numel(),
        length=weight.numel(),
        operation=_c.ROW_RMS_NORM,
        dtype=dtype,
        out_dtype=dtype,
        parameter_dtype=DTYPES[weight.dtype],
        epsilon=epsilon,
        normalized_dtype=rounding,
    )
    launch(out, call)
    return out, rstd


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


def _keep_for_norm(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:2], output[1])


def _rms_backward(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 4
    dx, dweight = _rms_gradients_op(grad, *ctx.saved_tensors, ctx.needs_input_grad[1])
    return dx, dweight if ctx.needs_input_grad[1] else None, None, None


rms_norm = quick_op("rms_norm", _rms_norm, _empty_normalised, _keep_for_norm, _rms_backward)
_rms_gradients_op = quick_op("rms_norm_backward", _rms_gradients, _empty_rms_gradients)


def _empty_gated(x: Tensor, up: Tensor | None, activation: int, halves: bool) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // (1 + halves)))


def _gate_fields(x: Tensor, up: Tensor | None, activation: int, halves: bool) -> dict[str, Any]:
    width = x.shape[-1]
    length = width // (1 + halves)
    return {
        "gate": x.data_ptr(),
        "up": x.data_ptr() + length * x.itemsize if halves else address(up),
        "rows": x.numel() // width,
        "length": length,
        "ld": width,
        "activation": activation,
        "dtype": DTYPES[x.dtype],
    }


def _gated(x: Tensor, up: Tensor | None, activation: int, halves: bool) -> Tensor:
    """With `halves`, each row of x has the gate and then `up`."""
    x, up = dense(x), None if up is None else dense(up)
    out = _empty_gated(x, up, activation, halves)
    launch(out, _c.gated(out=out.data_ptr(), **_gate_fields(x, up, activation, halves)))
    return out


def _empty_gate_gradients(
    grad: Tensor, x: Tensor, up: Tensor | None, activation: int, halves: bool
) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(0 if up is None else x.shape)


def _gate_gradients(
    grad: Tensor, x: Tensor, up: Tensor | None, activation: int, halves: bool
) -> tuple[Tensor, Tensor]:
    grad, x, up = dense(grad), dense(x), None if up is None else dense(up)
    dx, dup = _empty_gate_gradients(grad, x, up, activation, halves)
    fields = _gate_fields(x, up, activation, halves)
    second = dx.data_ptr() + fields["length"] * x.itemsize if halves else dup.data_ptr()
    launch(dx, _c.gated_backward(grad=grad.data_ptr(), dgate=dx.data_ptr(), dup=second, **fields))
    return dx, dup


def _keep_for_gate(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.options = inputs[2:]
    ctx.save_for_backward(*inputs[:2])


def _gate_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, up = ctx.saved_tensors
    dx, dup = _gate_gradients_op(grad, x, up, *ctx.options)
    return dx, None if up is None else dup, None, None


gated = quick_op("gated", _gated, _empty_gated, _keep_for_gate, _gate_backward)
_gate_gradients_op = quick_op("gated_backward", _gate_gradients, _empty_gate_gradients)


def _empty_rotated(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, backward: bool
) -> tuple[Tensor, Tensor]:
    return empty_heads(q, q.shape, BY_POSITION, dtype), empty_heads(k, k.shape, BY_POSITION, dtype)


def _rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, backward: bool
) -> tuple[Tensor, Tensor]:
    """The tables are [batch or 1, positions, rotary_dim]."""
    q_out, k_out = _empty_rotated(q, k, cos, sin, dtype, backward)
    q, k, cos, sin = rows_of(q), rows_of(k), dense(cos), dense(sin)
    (batch, heads, positions, head_dim), (tables, _, width) = q.shape, cos.shape
    strides = (tables > 1) * positions * width, 0, width
    call = (_c.rope_backward if backward else _c.rope)(
        q_out=heads_of(q_out),
        q=heads_of(q),
        k_out=heads_of(k_out),
        k=heads_of(k),
        cos=_c.Heads(cos.data_ptr(), *strides),
        sin=_c.Heads(sin.data_ptr(), *strides),
        batch=batch,
        heads=heads,
        num_kv_heads=k.shape[1],
        positions=positions,
        head_dim=head_dim,
        rotary_dim=width,
        dtype=DTYPES[q.dtype],
        out_dtype=DTYPES[dtype],
        table_dtype=DTYPES[cos.dtype],
    )
    launch(q, call)
    return q_out, k_out


def _keep_for_rope(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.dtype, ctx.is_backward = inputs[0].dtype, inputs[5]
    ctx.save_for_backward(*inputs[2:4])


def _rope_backward(ctx: Any, dq: Tensor, dk: Tensor) -> tuple[Tensor | None, ...]:
    return *rope(dq, dk, *ctx.saved_tensors, ctx.dtype, not ctx.is_backward), None, None, None, None


rope = quick_op("rope", _rope, _empty_rotated, _keep_for_rope, _rope_backward)
