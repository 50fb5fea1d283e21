"""Trains a layer's experts with one kernel for weighting, unsorting and adding their results."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from sgemm_bi.torch._ops import mix
from sgemm_bi.transformers import _private
from sgemm_bi.transformers.fusion.matching import (
    Types,
    agree_with_gradients,
    settings_of,
    trial_values,
)
from sgemm_bi.transformers.fusion.snapshots import Snapshot
from sgemm_bi.transformers.linears import are_like, is_trained_eagerly
from sgemm_bi.transformers.patching import parameters_of, replace, stand_in
from sgemm_bi.transformers.recomputation import are_plain

_MATRICES = "gate_up_proj", "down_proj"


def _run(module: Any, x: Tensor, indices: Tensor, weights: Tensor) -> Any:
    """Rows for no expert sort last, where the grouped GEMM gives zeros."""
    experts, order = indices.flatten().sort(stable=True)
    numbers = torch.arange(len(order), device=x.device)
    places = torch.empty_like(order).scatter_(0, order, numbers).view(indices.shape)
    ends = torch.searchsorted(
        experts, torch.arange(module.num_experts, device=x.device), right=True, out_int32=True
    )
    grouped = getattr(moe, _private.GROUPED_LINEAR)
    gates = grouped(
        mix.spread(x, order // indices.shape[1], places),
        module.gate_up_proj,
        ends,
        is_transposed=module.is_transposed,
    )
    results = grouped(
        getattr(module, _private.EXPERT_GATE)(gates),
        module.down_proj,
        ends,
        is_transposed=module.is_transposed,
    )
    return mix.mix(results, places, weights)


def _matches(module: Any, types: Types) -> bool:
    indices = trial_values(24, 8, dtype=torch.float32).argsort(1)[:, :6]

    def on_twin(forward: Any) -> Any:
        def run(x: Tensor, weights: Tensor, *matrices: Tensor) -> Any:
            own = (each.mT.contiguous() if module.is_transposed else each for each in matrices)
            members = dict(module.named_children()) | dict(zip(_MATRICES, own, strict=True))
            return forward(stand_in(module, **members, num_experts=8), x, indices, weights)

        return run

    shapes = (24, 32), (24, 6), (8, 32, 32), (8, 32, 16)
    values = (
        trial_values(*each, dtype=types[i == 1], seed=i).sin() / 2 for i, each in enumerate(shapes)
    )
    return agree_with_gradients(on_twin(type(module).forward), on_twin(_run), *values)


def _forward(
    module: Any, matched: Snapshot, how: str, types: frozenset[Types], *args: Any, **kwargs: Any
) -> Any:
    if len(args) == 3 and not kwargs and is_trained_eagerly(x := args[0]):
        indices, weights = args[1:]
        if (
            (x.dtype, weights.dtype) in types
            and indices.dtype == torch.int64
            and x.ndim == indices.ndim == 2
            and indices.shape == weights.shape == (len(x), indices.shape[1])
            and mix.fits(indices.shape[1], x.shape[1])
            and x.device == indices.device == weights.device
            and are_plain(indices, weights)
            and are_like(x, module.gate_up_proj, module.down_proj)
            and how == _private.experts_of(module)
            and matched.holds(module)
        ):
            return _run(module, x, indices, weights)
    return type(module).forward(module, *args, **kwargs)


_matched: dict[tuple[Any, ...], frozenset[Types]] = {}


def fuse_mixing(module: nn.Module) -> None:
    if {name for name, _ in module.named_parameters()} != set(_MATRICES) or len(
        parameters_of(module)
    ) != 3:
        return
    key = *settings_of(module), (how := _private.experts_of(module))
    if key not in _matched:
        halves = torch.bfloat16, torch.float16
        candidates = (
            *zip(halves, halves, strict=True),
            *itertools.product(halves, [torch.float32]),
        )
        _matched[key] = frozenset(each for each in candidates if _matches(module, each))
    if _matched[key]:
        replace(module, "forward", _forward, Snapshot(module), how, _matched[key])
