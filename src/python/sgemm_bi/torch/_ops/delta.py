"""The gated delta rule and Mamba-2's scan on tensors. Callers check devices, types and shapes.

q and k are [batch, length, key_heads, key_dim], v is [batch, length, heads, value_dim], and g and
beta are [batch, length, heads]. `SgbDelta` describes the rest.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgemm_bi import _c, _native
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.custom_ops import quick_op
from sgemm_bi.torch._core.launch import address, dense, launch_checked, single, tier
from sgemm_bi.torch._ops.rows import sum_of_rows
from sgemm_bi.torch._ops.sequences import Sequences, Stateful, by_token


class Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor
    beta: Tensor | None
    a_log: Tensor | None
    dt_bias: Tensor | None
    rule: int
    scale: float
    tensor_cores: bool
    least_dt: float = 0.0
    most_dt: float = 0.0


_SCHEMA = (
    "Tensor q, Tensor k, Tensor v, Tensor g, Tensor? beta, Tensor? a_log, Tensor? dt_bias, "
    "int rule, float scale, bool tensor_cores, float least_dt, float most_dt, Tensor? cu_seqlens"
)
_TENSORS, _INPUTS = 7, len(Inputs._fields)


@functools.cache
def state_bytes(rule: int, dtype: torch.dtype, heads: int, key_dim: int, value_dim: int) -> int:
    sizes: Any = {"heads": heads, "key_dim": key_dim, "value_dim": value_dim}
    return _native.delta_state_bytes(_c.delta(rule=rule, dtype=DTYPES[dtype], **sizes)[1])


def _launch(call: Any, x: Inputs, sequences: Sequences, **more: int) -> None:
    held = []  # copies, until they have been read
    for name, each in zip(x._fields[:_TENSORS], x, strict=False):
        if isinstance(each, Tensor):
            if each.ndim > 1:
                each, more[f"ld_{name}"] = by_token(each)
            held.append(each if each.ndim > 1 else dense(each))
            more[name] = held[-1].data_ptr()
    dtype = DTYPES[x.v.dtype]
    described = call(
        sequences=sequences.described(x.v),
        heads=x.v.shape[2],
        key_heads=x.k.shape[2],
        key_dim=x.k.shape[3],
        value_dim=x.v.shape[3],
        scale=single(x.scale),
        least_dt=single(x.least_dt),
        most_dt=single(x.most_dt),
        rule=x.rule,
        tier=tier(dtype, x.tensor_cores),
        dtype=dtype,
        g_dtype=DTYPES[x.g.dtype],
        beta_dtype=0 if x.beta is None else DTYPES[x.beta.dtype],
        parameter_dtype=0 if x.a_log is None else DTYPES[x.a_log.dtype],
        **more,
    )
    launch_checked(x.v, described)


def _empty_result(*arguments: Any) -> Tensor:
    v: Tensor = arguments[2]
    return v.new_empty(v.shape)


def run_delta(*arguments: Any) -> Tensor:
    """Takes the `Inputs`, and then the first of the `Sequences` or all four arrays."""
    out = _empty_result(*arguments)
    _launch(
        _c.delta, Inputs(*arguments[:_INPUTS]), Sequences(*arguments[_INPUTS:]), out=out.data_ptr()
    )
    return out


def _empty_gradients(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    """Of q, k and v, and [3, tokens, heads] for dg, dbeta and da_log."""
    gates = grad.new_empty((3, *grad.shape[:3]), dtype=torch.float32)
    return *(each.new_empty(each.shape) for each in arguments[:3]), gates


def _gradients(grad: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    x, grad, results = Inputs(*arguments[:_INPUTS]), dense(grad), _empty_gradients(grad, *arguments)
    places = dict(zip(("dq", "dk", "dv", "dg"), map(address, results), strict=True))
    size = results[3].nbytes // 3
    places |= {"dbeta": places["dg"] + size, "da_log": places["dg"] + 2 * size}
    _launch(_c.delta_backward, x, Sequences(arguments[-1]), dout=grad.data_ptr(), **places)
    return results


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
    ctx.options = inputs[_TENSORS:_INPUTS]
    ctx.save_for_backward(*inputs[:_TENSORS], inputs[-1])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, cu_seqlens = ctx.saved_tensors
    x = Inputs(*tensors, *ctx.options)
    dq, dk, dv, (dg, dbeta, da_log) = _gradients_op(grad, *x, cu_seqlens)
    sums = [
        None if x.a_log is None else sum_of_rows(each, x.a_log.shape, x.a_log.dtype)
        for each in (da_log, dg)
    ]
    dbeta = None if x.beta is None else dbeta.to(x.beta.dtype)
    return dq, dk, dv, dg.to(x.g.dtype), dbeta, *sums, *[None] * (_INPUTS - _TENSORS + 1)


_gradients_op = quick_op(
    "delta_backward",
    _gradients,
    _empty_gradients,
    schema=f"(Tensor grad, {_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
)
delta = Stateful(
    quick_op("delta", run_delta, _empty_result, _save, _backward, schema=f"({_SCHEMA}) -> Tensor"),
    quick_op(
        "delta_from_states",
        run_delta,
        _empty_result,
        schema=f"({_SCHEMA}, Tensor(a!) states, Tensor? slots, Tensor positions) -> Tensor",
        mutates=("states",),
    ),
    _save,
    _backward,
)
