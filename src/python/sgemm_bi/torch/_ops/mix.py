"""Sends tokens to their experts and mixes the results, in eager training. Callers check tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.cached_calls import cached
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.custom_ops import gradients_by
from sgemm_bi.torch._core.launch import dense, launch, on_16_bytes

_MOST_CHOSEN, _WIDEST = 16, 32768


def fits(top_k: int, width: int) -> bool:
    return 0 < top_k <= _MOST_CHOSEN and 0 < width <= _WIDEST and width % 8 == 0


def _launch(call: Any, results: Tensor, places: Tensor, weights: Tensor, **arrays: Tensor) -> None:
    arrays |= {"results": on_16_bytes(results), "places": dense(places), "weights": dense(weights)}
    sizes = {"tokens": len(weights), "top_k": weights.shape[1], "length": results.shape[1]}
    types = {"dtype": DTYPES[results.dtype], "weights_dtype": DTYPES[weights.dtype]}
    launch(
        results, call(**sizes, **types, **{name: each.data_ptr() for name, each in arrays.items()})
    )


@cached
def _forward(results: Tensor, places: Tensor, weights: Tensor) -> Tensor:
    out = results.new_empty(len(weights), results.shape[1])
    _launch(_c.mix, results, places, weights, out=out)
    return out


@cached
def _backward(
    grad: Tensor, results: Tensor, places: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    dresults, dweights = (each.new_empty(each.shape) for each in (results, weights))
    _launch(
        _c.mix_backward,
        results,
        places,
        weights,
        grad=on_16_bytes(grad),
        dresults=dresults,
        dweights=dweights,
    )
    return dresults, dweights


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(results, places, weights)
        return _forward(results, places, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
        results, places, weights = ctx.saved_tensors

        def as_operators(results: Tensor, weights: Tensor) -> Tensor:
            return (results[places] * weights[..., None]).sum(1)

        dresults, dweights = (
            gradients_by(as_operators, (results, weights), grad)
            if torch.is_grad_enabled()
            else _backward(grad, results, places, weights)
        )
        return dresults, None, dweights


@cached
def _add_in_turn(rows: Tensor, places: Tensor) -> Tensor:
    rows, out, dtype = (
        on_16_bytes(rows),
        rows.new_empty(len(places), rows.shape[1]),
        DTYPES[rows.dtype],
    )
    sizes = {"tokens": len(places), "top_k": places.shape[1], "length": rows.shape[1]}
    launch(
        out,
        _c.mix(
            out=out.data_ptr(),
            results=rows.data_ptr(),
            places=places.data_ptr(),
            dtype=dtype,
            **sizes,
        ),
    )
    return out


class _Spread(torch.autograd.Function):
    """Indexing, whose gradient adds a token's rows in their order as the mode's scatter does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, places)
        return x.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        tokens, places = ctx.saved_tensors
        if torch.is_grad_enabled():
            return grad.new_zeros(len(places), grad.shape[1]).index_add(0, tokens, grad), None, None
        return _add_in_turn(grad, places.sort(stable=True).values), None, None


# (x, tokens, places[tokens, top_k]) gives x[tokens], in which token t has the rows places[t].
spread = private.plain_apply(_Spread)

# (results, places, weights[tokens, top_k]), where `places` names each row of the results once.
mix = private.plain_apply(_Mix)
