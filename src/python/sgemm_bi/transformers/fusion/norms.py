"""Finds RMS norms by what they compute, and gives each one kernel."""

from __future__ import annotations

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sgemm_bi import _c
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._ops import fused_norms
from sgemm_bi.transformers.fp8.activations import Source
from sgemm_bi.transformers.fusion.matching import (
    Types,
    agree,
    settings_of,
    suit_kernels,
    trial_values,
)
from sgemm_bi.transformers.fusion.snapshots import Snapshot
from sgemm_bi.transformers.linears import are_like, is_untouched
from sgemm_bi.transformers.patching import replace, replacement_of, stand_in
from sgemm_bi.transformers.recomputation import has_hooks


class _Norm(NamedTuple):
    epsilon: str  # the attribute
    rounds_first: bool  # as Llama does, before the weight
    adds_one: bool  # as Gemma does, to the weight

    def run(self, module: Any, weight: Tensor, source: Source, x: Tensor) -> Tensor:
        rounding = DTYPES[x.dtype] if self.rounds_first else _c.F32
        if self.rounds_first and weight.dtype != x.dtype:
            x = x.float()
        weight = weight.float() + 1.0 if self.adds_one else weight
        return source.norm(x, weight, getattr(module, self.epsilon), rounding)


def _norm_forward(
    module: Any,
    matched: Snapshot,
    source: Source,
    form: _Norm,
    types: frozenset[Types],
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not matched.holds(module) or (weight := private.parameter_of(module, "weight")) is None:
        return type(module).forward(module, *args, **kwargs)
    (x,) = (*args, *kwargs.values())
    if (
        (x.dtype, weight.dtype) in types
        and x.shape[-1:] == weight.shape
        and suit_kernels(x, weight)
    ):
        return form.run(module, weight, source, x)
    return type(module).forward(module, x)


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.LayerNorm) or replacement_of(module) is _norm_forward


def norm_of(module: Any, x: Tensor) -> tuple[fused_norms.Norm, Tensor, Tensor | None] | None:
    """The norm, its weight and its bias, if a fused function may run it on x, which is trained."""
    own, device = module.__dict__.get("forward"), "cuda" if x.is_cuda else "cpu"
    if getattr(own, "function", None) is _norm_forward and not has_hooks(module):
        matched, _, form, types = own.options
        if form.adds_one or (x.dtype, x.dtype) not in types or not matched.holds(module):
            return None
        rounding = DTYPES[x.dtype] if form.rounds_first else _c.F32
        norm, bias = fused_norms.Norm(False, rounding, getattr(module, form.epsilon)), None
    elif is_untouched(module, nn.LayerNorm) and not torch.is_autocast_enabled(device):
        norm, bias = (
            fused_norms.Norm(True, _c.F32, module.eps),
            private.parameter_of(module, "bias"),
        )
    else:
        return None
    weight, width = private.parameter_of(module, "weight"), x.shape[-1]
    fits = weight is not None and weight.shape == (width,) and fused_norms.fits(width)
    return (norm, weight, bias) if fits and are_like(x, weight, bias) else None


_norms: dict[tuple[Any, ...], tuple[_Norm, frozenset[Types]]] = {}


def _match_norm(module: nn.Module, epsilon: str, width: int) -> tuple[_Norm, frozenset[Types]]:
    def matches(form: _Norm, types: Types) -> bool:
        weight = trial_values(width, dtype=types[1], seed=1)
        twins = [stand_in(module, weight=weight, training=each) for each in (False, True)]
        x = trial_values(1, 3 + 512 // width, width, dtype=types[0])
        x[0, 0] *= 2.0**-10  # where epsilon shows
        return all(
            agree(
                functools.partial(type(module).forward, twin),
                functools.partial(form.run, twin, weight, Source()),
                x,
            )
            for twin in twins[: 1 + (types[0] == types[1])]
        )

    forms = _Norm(epsilon, True, False), _Norm(epsilon, False, False), _Norm(epsilon, False, True)
    form = next((each for each in forms if matches(each, (torch.bfloat16,) * 2)), forms[0])
    return form, frozenset(
        each for each in itertools.product(DTYPES, DTYPES) if matches(form, each)
    )


def fuse_norm(module: nn.Module) -> None:
    parameters = dict(module.named_parameters())
    epsilons = [
        name for name, each in vars(module).items() if "eps" in name and isinstance(each, float)
    ]
    own = type(module).__module__.startswith("torch.")  # which the mode covers
    if (
        own
        or list(parameters) != ["weight"]
        or parameters["weight"].dim() != 1
        or len(epsilons) != 1
    ):
        return
    key = *settings_of(module), (width := len(parameters["weight"]))
    if key not in _norms:
        _norms[key] = _match_norm(module, epsilons[0], width)
    if _norms[key][1]:
        replace(
            module,
            "forward",
            _norm_forward,
            Snapshot(module, free=(epsilons[0],)),
            Source(),
            *_norms[key],
        )
