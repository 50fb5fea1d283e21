"""Finds attention layers whose rotary embedding is a usual one, and gives it one kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._ops import fused_norms
from sgemm_bi.torch._ops.rope import rope, styled_rope
from sgemm_bi.transformers.fusion.matching import (
    Types,
    agree,
    agree_with_gradients,
    suit_kernels,
    trial_values,
)
from sgemm_bi.transformers.fusion.norms import norm_of
from sgemm_bi.transformers.fusion.snapshots import Code
from sgemm_bi.transformers.linears import are_like, is_trained_eagerly
from sgemm_bi.transformers.patching import (
    code_of,
    globals_of,
    replace,
    replacement_of,
    with_globals,
)

ROTATE = "apply_rotary_pos_emb"


_INTERLEAVED = _c.ROPE_INTERLEAVED, _c.ROPE_INTERLEAVED | _c.ROPE_PAIR_TABLES

# The styles of both passes. A model that widens q and k may still round a gradient's two terms.
_STYLES = [
    (each | forward, each | backward)
    for each in _INTERLEAVED
    for forward, backward in (
        (0, 0),
        (_c.ROPE_UNROUNDED, _c.ROPE_UNROUNDED),
        (_c.ROPE_UNROUNDED, 0),
    )
]

Rotate = Callable[[Tensor, Tensor, Tensor, Tensor], Any]


class Unnormalised(NamedTuple):
    """Stands for `norm(x).transpose(1, 2)` until it is rotated, so that one kernel does both."""

    norm: nn.Module
    x: Tensor

    def transpose(self, *dims: int) -> Unnormalised:
        return self

    def normalised(self) -> Any:
        return self.norm(self.x).transpose(1, 2)

    def fused(self, cos: Tensor, sin: Tensor) -> tuple[Any, ...] | None:
        """The arguments of `norm_and_rope`, if it takes them."""
        x = self.x
        if not (is_trained_eagerly(x) and x.ndim == 4 and are_like(x, cos, sin)):
            return None
        batch, positions, _, width = x.shape
        fits = (
            fused_norms.fits(width, rotated=True)
            and _are_tables(cos, sin, batch, positions)
            and cos.shape[2] == width
        )
        found = norm_of(self.norm, x) if fits else None
        return (found[0], x, found[1], cos, sin) if found and not found[0].centred else None


def _by_halves(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return rope(q, k, cos, sin, torch.promote_types(q.dtype, cos.dtype), False)


def _by_neighbours(styles: tuple[int, int], q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    dtype = q.dtype if styles[0] & _c.ROPE_UNROUNDED else torch.promote_types(q.dtype, cos.dtype)
    return styled_rope(q, k, cos, sin, dtype, False, *styles)


def _kernel_for(stock: Rotate, types: Types, width: int) -> Rotate | None:
    heads = [trial_values(2, count, 3, 16, dtype=types[0], seed=count) for count in (4, 2)]
    cos, sin = (trial_values(2, 3, width, dtype=types[1], seed=i).sin() for i in (0, 1))
    if agree(stock, _by_halves, *heads, cos, sin):
        return _by_halves

    def on_heads(rotate: Rotate) -> Callable[..., Any]:
        return lambda q, k: rotate(q, k, cos, sin)

    kernels = (partial(_by_neighbours, each) for each in _STYLES)
    alike = (each for each in kernels if agree(stock, each, *heads, cos, sin))
    return next(
        (each for each in alike if agree_with_gradients(on_heads(stock), on_heads(each), *heads)),
        None,
    )


def _are_tables(cos: Tensor, sin: Tensor, batch: int, positions: int) -> bool:
    return (
        cos.dim() == 3
        and (sin.dtype, sin.shape) == (cos.dtype, cos.shape)
        and cos.shape[:2] in ((batch, positions), (1, positions))
        and not (cos.shape[2] % 2 or cos.requires_grad or sin.requires_grad)
    )


def _fused_rotation(stock: Callable[..., Any]) -> Callable[..., Any] | None:
    pairs = list(itertools.product(DTYPES, DTYPES))
    whole, part = ({each: _kernel_for(stock, each, width) for each in pairs} for width in (16, 8))

    def rotate(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 4 or kwargs:
            return stock(*args, **kwargs)
        q, k, cos, sin = args
        if isinstance(q, Unnormalised):
            fused: list[Any] = [each.fused(cos, sin) for each in (q, k)]
            if all(fused) and q.x.dtype == k.x.dtype and whole[q.x.dtype, cos.dtype] is _by_halves:
                return tuple(fused_norms.norm_and_rope(*each).transpose(1, 2) for each in fused)
            q, k = q.normalised(), k.normalised()
        if q.dim() == k.dim() == 4 and _are_tables(cos, sin, q.shape[0], q.shape[2]):
            (batch, _, positions, head_dim), width = q.shape, cos.shape[2]
            if (
                (kernel := (whole if width == head_dim else part).get((q.dtype, cos.dtype)))
                and (k.dtype, k.shape[0], *k.shape[2:]) == (q.dtype, batch, positions, head_dim)
                and 0 < width <= head_dim
                and suit_kernels(q, k, cos, sin)
            ):
                return kernel(q, k, cos, sin)
        return stock(q, k, cos, sin)

    return rotate if any(whole.values()) else None


_rotating: dict[type, tuple[Code, Callable[..., Any] | None]] = {}


def _match(kind: Any) -> Callable[..., Any] | None:
    if kind not in _rotating or not _rotating[kind][0].holds():
        stock = globals_of(kind).get(ROTATE)
        rotate = stock and _fused_rotation(stock)
        forward = rotate and with_globals(kind.forward, **{ROTATE: rotate})
        _rotating[kind] = Code(kind, "forward"), forward
    return _rotating[kind][1]


def attention_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return (_match(type(module)) or type(module).forward)(module, *args, **kwargs)


def takes_unnormalised(module: nn.Module) -> bool:
    return replacement_of(module) is attention_forward and _match(type(module)) is not None


def rotates(module: nn.Module) -> bool:
    return ROTATE in code_of(type(module).forward).co_names


def fuse_rotation(module: nn.Module) -> None:
    if _match(type(module)):
        replace(module, "forward", attention_forward)
