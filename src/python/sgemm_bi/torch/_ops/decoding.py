"""The fused layers of a decoding step, on tensors. They have no gradients.

Callers check devices, types and shapes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.launch import address, launch, single
from sgemm_bi.torch._ops.heads import BY_POSITION, empty_heads, heads_of

MOST_ROWS = 64  # for which they pay


class Norm(NamedTuple):
    """The arguments of `rms_norm` after x."""

    weight: Tensor
    epsilon: float
    rounding: int


def describe_norm(norm: Norm | None) -> _c.Norm:
    if norm is None:
        return _c.Norm()
    weight = norm.weight
    return _c.Norm(weight.data_ptr(), single(norm.epsilon), DTYPES[weight.dtype], norm.rounding)


class Layer(NamedTuple):
    """With scales, the weight is the codes of an FP8 product, in that format."""

    weight: Any  # [n, k], or one for each expert
    bias: Any = None
    scales: Any = None
    format: int = 0


def project(
    x: Tensor,
    layers: Sequence[Layer],
    norm: Norm | None = None,
    activation: int | None = None,
    residual: Tensor | None = None,
    settled: bool = False,
) -> list[Tensor]:
    """With an activation there are two layers, and one result."""
    rows, gated = x.numel() // x.shape[-1], activation is not None
    outs = [x.new_empty(rows, len(each.weight)) for each in layers[: 1 if gated else None]]
    described = (
        _c.Projection(address(out), each.weight.data_ptr(), address(each.bias), len(each.weight))
        for out, each in zip([*outs, None], layers, strict=False)
    )
    scales = [address(each.scales) for each in layers] + [0, 0]
    call = (_c.fp8_project if layers[0].format else _c.project)(
        x=x.data_ptr(),
        norm=describe_norm(norm),
        **dict(zip(("first", "second", "third"), described, strict=False)),  # type: ignore[arg-type]
        residual=address(residual),
        rows=rows,
        k=x.shape[-1],
        dtype=DTYPES[x.dtype],
        gated=gated,
        activation=activation or 0,
        settled=settled,
        first_scales=scales[0],
        second_scales=scales[1],
        third_scales=scales[2],
        format=layers[0].format,
    )
    launch(x, call)
    return outs


def rope_append(
    heads: tuple[Tensor, Tensor, Tensor],
    norms: tuple[Norm | None, Norm | None],
    tables: tuple[Tensor, Tensor],
    caches: tuple[Tensor, Tensor],
    *,
    slots: Tensor | None = None,
    key_lengths: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Tensor:
    """Takes q, k and v, and gives q. Rows are contiguous, and the tables are as `rope` has them.

    The tokens are placed by `slots`, or else by the other two.
    """
    q, k, v = heads
    out, (batch, count, positions, head_dim) = empty_heads(q, q.shape, BY_POSITION), q.shape
    cos, sin = (heads_of(each[:, None].expand(batch, 1, -1, -1)) for each in tables)
    call = _c.rope_append(
        q_out=heads_of(out),
        q=heads_of(q),
        k=heads_of(k),
        v=heads_of(v),
        cos=cos,
        sin=sin,
        k_cache=heads_of(caches[0]),
        v_cache=heads_of(caches[1]),
        q_norm=describe_norm(norms[0]),
        k_norm=describe_norm(norms[1]),
        slots=address(slots),
        key_lengths=address(key_lengths),
        block_table=address(block_table),
        batch=batch,
        heads=count,
        num_kv_heads=k.shape[1],
        positions=positions,
        head_dim=head_dim,
        rotary_dim=tables[0].shape[2],
        pages=len(caches[0]),
        page_size=caches[0].shape[2],
        block_table_stride=0 if block_table is None else block_table.shape[1],
        dtype=DTYPES[q.dtype],
    )
    launch(out, call)
    return out


def route(logits: Tensor, top_k: int, normalize: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Gives the weights and the indices of each row's experts."""
    rows = logits.numel() // logits.shape[-1]
    weights, indices = (logits.new_empty(rows, top_k, dtype=each) for each in (dtype, torch.int64))
    call = _c.route(
        weights=weights.data_ptr(),
        indices=indices.data_ptr(),
        logits=logits.data_ptr(),
        rows=rows,
        experts=logits.shape[-1],
        top_k=top_k,
        dtype=DTYPES[logits.dtype],
        weights_dtype=DTYPES[dtype],
        normalize=normalize,
    )
    launch(logits, call)
    return weights, indices


def mix_experts(
    x: Tensor,
    routing: tuple[Tensor, Tensor],
    layers: tuple[Layer, Layer],
    activation: int,
    residual: Tensor | None = None,
) -> Tensor:
    """Takes what `route` gives, and the layers gate_up[experts, 2 n, k] and down[experts, k, n]."""
    (weights, indices), (gate_up, down), out = routing, layers, torch.empty_like(x)
    call = (_c.fp8_experts if down.format else _c.experts)(
        out=out.data_ptr(),
        x=x.data_ptr(),
        indices=indices.data_ptr(),
        weights=weights.data_ptr(),
        gate_up=gate_up.weight.data_ptr(),
        down=down.weight.data_ptr(),
        residual=address(residual),
        rows=len(x),
        k=x.shape[1],
        n=down.weight.shape[2],
        experts=len(down.weight),
        top_k=indices.numel() // len(x),
        dtype=DTYPES[x.dtype],
        weights_dtype=DTYPES[weights.dtype],
        activation=activation,
        gate_up_scales=address(gate_up.scales),
        down_scales=address(down.scales),
        format=down.format,
    )
    launch(x, call)
    return out
