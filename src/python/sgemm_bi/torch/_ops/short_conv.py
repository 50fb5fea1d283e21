"""The short causal convolution on tensors. Callers check devices, types and shapes.

x is [batch, length, channels], and the weight is [channels, 1, taps], as `nn.Conv1d` has it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.custom_ops import quick_op
from sgemm_bi.torch._core.launch import address, dense, launch_checked
from sgemm_bi.torch._ops.rows import sum_of_rows
from sgemm_bi.torch._ops.sequences import Sequences, Stateful, by_token

_EPSILON = 1e-6  # of the L2 norm, as flash-linear-attention and transformers have it


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    silu: bool
    normalized_heads: int = 0
    head_dim: int = 0


_SCHEMA = (
    "Tensor x, Tensor weight, Tensor? bias, bool silu, int normalized_heads, int head_dim, "
    "Tensor? cu_seqlens"
)
_INPUTS = len(Inputs._fields)


def state_bytes(dtype: torch.dtype, channels: int, taps: int) -> int:
    return -(-max(taps - 1, 1) * channels * dtype.itemsize // 16) * 16


def _launch(call: Any, given: Inputs, sequences: Sequences, **more: int) -> None:
    (x, pitch), weight = by_token(given.x), dense(given.weight)
    bias = None if given.bias is None else dense(given.bias)
    described = call(
        x=x.data_ptr(),
        weight=weight.data_ptr(),
        bias=address(bias),
        sequences=sequences.described(x),
        channels=x.shape[2],
        taps=weight.shape[2],
        ld=pitch,
        normalized_heads=given.normalized_heads,
        head_dim=given.head_dim,
        epsilon=_EPSILON,
        silu=given.silu,
        dtype=DTYPES[x.dtype],
        parameter_dtype=DTYPES[weight.dtype],
        **more,
    )
    launch_checked(x, described)


def _empty_result(x: Tensor, *others: Any) -> Tensor:
    return x.new_empty(x.shape)


def run_short_conv(*arguments: Any) -> Tensor:
    """Takes the `Inputs`, and then the first of the `Sequences` or all four arrays."""
    out, sequences = _empty_result(*arguments), Sequences(*arguments[_INPUTS:])
    _launch(_c.short_conv, Inputs(*arguments[:_INPUTS]), sequences, out=out.data_ptr())
    return out


def _empty_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, *others: Any
) -> tuple[Tensor, Tensor]:
    tokens = len(x) * x.shape[1]
    pieces = tokens // _c.SHORT_CONV_PIECE + Sequences(others[-1]).batch(x) if tokens else 0
    shares = x.new_empty((pieces, weight.shape[2] + 1, x.shape[2]), dtype=torch.float32)
    return x.new_empty(x.shape), shares


def _gradients(grad: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    grad, (dx, shares) = dense(grad), _empty_gradients(grad, *arguments)
    places = {"dout": grad.data_ptr(), "dx": dx.data_ptr(), "shares": shares.data_ptr()}
    if dx.numel():
        _launch(
            _c.short_conv_backward, Inputs(*arguments[:_INPUTS]), Sequences(arguments[-1]), **places
        )
    return dx, shares


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None) -> None:
    ctx.options = inputs[3:_INPUTS]
    ctx.save_for_backward(*inputs[:3], inputs[-1])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, cu_seqlens = ctx.saved_tensors
    dx, shares = _gradients_op(grad, x, weight, bias, *ctx.options, cu_seqlens)
    sums = sum_of_rows(shares, shares.shape[1:], weight.dtype)
    return dx, sums[:-1].t()[:, None].contiguous(), None if bias is None else sums[-1], *[None] * 4


_gradients_op = quick_op(
    "short_conv_backward",
    _gradients,
    _empty_gradients,
    schema=f"(Tensor grad, {_SCHEMA}) -> (Tensor, Tensor)",
)
short_conv = Stateful(
    quick_op(
        "short_conv",
        run_short_conv,
        _empty_result,
        _save,
        _backward,
        schema=f"({_SCHEMA}) -> Tensor",
    ),
    quick_op(
        "short_conv_from_states",
        run_short_conv,
        _empty_result,
        schema=f"({_SCHEMA}, Tensor(a!) states, Tensor? slots, Tensor positions) -> Tensor",
        mutates=("states",),
    ),
    _save,
    _backward,
)
