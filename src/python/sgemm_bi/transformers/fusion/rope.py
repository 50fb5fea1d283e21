"""Finds attention layers whose rotary embedding is the usual one, and gives it one kernel."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._ops.rope import rope
from sgemm_bi.transformers.fusion.matching import Types, agree, suit_kernels, trial_values
from sgemm_bi.transformers.fusion.snapshots import Code
from sgemm_bi.transformers.patching import code_of, globals_of, replace, with_global

_ROTATE = "apply_rotary_pos_emb"


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return rope(q, k, cos, sin, torch.promote_types(q.dtype, cos.dtype), False)


def _fused_rotation(stock: Callable[..., Any]) -> Callable[..., Any] | None:
    def matches(types: Types, width: int) -> bool:
        heads = (trial_values(2, count, 3, 16, dtype=types[0], seed=count) for count in (4, 2))
        return agree(
            stock,
            _rotate,
            *heads,
            *(trial_values(2, 3, width, dtype=types[1], seed=i).sin() for i in (0, 1)),
        )

    pairs = list(itertools.product(DTYPES, DTYPES))
    whole, partial = (
        frozenset(each for each in pairs if matches(each, width)) for width in (16, 8)
    )

    def rotate(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 4 or kwargs:
            return stock(*args, **kwargs)
        q, k, cos, sin = args
        if q.dim() == k.dim() == 4 and cos.dim() == 3:
            (batch, _, positions, head_dim), width = q.shape, cos.shape[2]
            if (
                (q.dtype, cos.dtype) in (whole if width == head_dim else partial)
                and (k.dtype, sin.dtype, sin.shape) == (q.dtype, cos.dtype, cos.shape)
                and (k.shape[0], *k.shape[2:]) == (batch, positions, head_dim)
                and cos.shape[:2] in ((batch, positions), (1, positions))
                and 0 < width <= head_dim
                and not (width % 2 or cos.requires_grad or sin.requires_grad)
                and suit_kernels(q, k, cos, sin)
            ):
                return _rotate(q, k, cos, sin)
        return stock(*args)

    return rotate if whole else None


_rotating: dict[type, tuple[Code, Callable[..., Any] | None]] = {}


def _match(kind: Any) -> Callable[..., Any] | None:
    if kind not in _rotating or not _rotating[kind][0].holds():
        stock = globals_of(kind).get(_ROTATE)
        rotate = stock and _fused_rotation(stock)
        forward = rotate and with_global(kind.forward, _ROTATE, rotate)
        _rotating[kind] = Code(kind, "forward"), forward
    return _rotating[kind][1]


def _attention_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return (_match(type(module)) or type(module).forward)(module, *args, **kwargs)


def rotates(module: nn.Module) -> bool:
    return _ROTATE in code_of(type(module).forward).co_names


def fuse_rotation(module: nn.Module) -> None:
    if _match(type(module)):
        replace(module, "forward", _attention_forward)
