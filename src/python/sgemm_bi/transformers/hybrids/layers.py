"""Puts the kernels into the mixers. Their projections stay the model's own modules."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import masking_utils
from transformers.integrations.accelerate import force_accelerate_hooks

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import BadInputError, check_floating
from sgemm_bi.torch._ops.gated_norm import gated_norm
from sgemm_bi.torch._ops.sequences import Sequences
from sgemm_bi.transformers import outside_cache, pages
from sgemm_bi.transformers.hybrids import kinds, serving
from sgemm_bi.transformers.hybrids.caches import states_in
from sgemm_bi.transformers.hybrids.mixing import Mixing, mix
from sgemm_bi.transformers.hybrids.rows import Rows, rows_of
from sgemm_bi.transformers.limits import require_mode
from sgemm_bi.transformers.patching import Method, globals_of, is_replaced, replace, uncompiled
from sgemm_bi.transformers.patterns import Order, reordered

Mix = Callable[
    ..., Tensor
]  # takes the fields of `Mixing`, apart from the convolution's weights and the sizes


@force_accelerate_hooks("conv1d")  # type: ignore[untyped-decorator]
def _delta_net(layer: Any, x: Tensor, mixed: Mix) -> Any:
    if hasattr(layer, "in_proj_qkvz"):
        *qkv, z, b, a = layer.fix_query_key_value_ordering(
            layer.in_proj_qkvz(x), layer.in_proj_ba(x)
        )
        inputs, z = torch.cat([each.flatten(2) for each in qkv], 2), z.flatten(2)
    else:
        inputs, z, b, a = (getattr(layer, f"in_proj_{each}")(x) for each in ("qkv", "z", "b", "a"))
    out = mixed(inputs, a=a, b=b, a_log=layer.A_log, dt_bias=layer.dt_bias)
    return layer.out_proj(layer.norm(out, z))


@force_accelerate_hooks("conv1d")  # type: ignore[untyped-decorator]
def _mamba2(layer: Any, x: Tensor, mixed: Mix) -> Any:
    if hasattr(layer, "mup_vector"):  # Falcon-H1's
        projected = layer.in_proj(x * layer.ssm_in_multiplier)
        projected = (projected * layer.mup_vector).to(projected.dtype)
    else:
        projected = layer.in_proj(x)
    gate, inputs, dt = projected.split(
        [layer.intermediate_size, layer.conv_dim, layer.num_heads], 2
    )
    least, most = map(float, layer.time_step_limit)
    limits = {"least_dt": least, "most_dt": most if math.isfinite(most) else 0.0}
    out = mixed(inputs, a=dt, a_log=layer.A_log, dt_bias=layer.dt_bias, skip=layer.D, **limits)
    has_norm = getattr(layer, "mamba_rms_norm", True)
    return layer.out_proj(layer.norm(out, gate) if has_norm else out * functional.silu(gate))


@force_accelerate_hooks("conv")  # type: ignore[untyped-decorator]
def _short_convolution(layer: Any, x: Tensor, mixed: Mix) -> Any:
    before, after, inputs = layer.in_proj(x).chunk(3, 2)
    return layer.out_proj(after * mixed(before * inputs))


def _mixing(layer: Any, x: Tensor, **fields: Any) -> Mixing:
    convolution, sizes = kinds.convolution_of(layer), tuple[int, ...]()
    if hasattr(layer, "num_k_heads"):
        sizes = (
            _c.RULE_DELTA,
            layer.num_k_heads,
            layer.head_k_dim,
            layer.num_v_heads,
            layer.head_v_dim,
        )
    elif hasattr(layer, "ssm_state_size"):
        sizes = (
            _c.RULE_MAMBA2,
            layer.n_groups,
            layer.ssm_state_size,
            layer.num_heads,
            layer.head_dim,
        )
    fields |= zip(("rule", "key_heads", "key_dim", "heads", "value_dim"), sizes, strict=False)
    return Mixing(x, convolution.weight, convolution.bias, **fields)


def state_bytes_of(mixer: nn.Module, dtype: torch.dtype) -> int:
    """For one sequence."""
    x = torch.empty(0, 0, kinds.convolution_of(mixer).in_channels, dtype=dtype, device="meta")
    return _mixing(mixer, x).state_bytes()


def _mixed(index: int, m: Mixing, cache: Any, rows: Rows) -> Tensor:
    check_floating("a recurrent layer's input", m.x)
    if outside_cache.recording.get() is not None:
        out: Tensor = serving.mark(index, *m)
        return out
    if cache is None:
        return mix(m, Sequences(rows.sequences.cu_seqlens))
    if isinstance(layer := cache.layers[index], pages.Layer):
        return mix(m, Sequences(None, layer.states, None, layer.lengths))
    return states_in(cache, index).mix(m, rows)


@uncompiled
def _forward(
    layer: Any,
    formula: Callable[..., Tensor],
    hidden_states: Tensor,
    cache: Any = None,
    attention_mask: Tensor | None = None,
    seq_idx: Tensor | None = None,
    **given: Any,
) -> Tensor:
    cache = given.get("cache_params", given.get("past_key_values", cache))
    rows, tensor_cores = (
        rows_of(hidden_states, attention_mask, seq_idx),
        require_mode().tensor_cores,
    )

    def mixed(x: Tensor, **fields: Any) -> Tensor:
        m = _mixing(layer, x, tensor_cores=tensor_cores, **fields)
        return _mixed(layer.layer_idx, m, cache, rows)

    def moved(x: Tensor, order: Order | None) -> Tensor:
        return x if order is None else reordered(x.flatten(0, 1), order).view(x.shape)

    out = formula(layer, moved(hidden_states, rows.order), mixed)
    return moved(out, rows.order and Order(*reversed(rows.order)))


def _norm(norm: Any, gate_first: bool, hidden_states: Tensor, gate: Tensor) -> Tensor:
    width = getattr(norm, "group_size", len(norm.weight) // getattr(norm, "n_groups", 1))
    settings = width, norm.variance_epsilon, not getattr(norm, "norm_before_gate", not gate_first)
    out: Tensor = gated_norm(hidden_states, gate.to(hidden_states.dtype), norm.weight, *settings)
    return out


def _norms_of(mixer: nn.Module) -> list[nn.Module]:
    """PEFT may hold two copies."""
    return [
        each
        for each in getattr(mixer, "norm", nn.Identity()).modules()
        if hasattr(each, "variance_epsilon")
    ]


def check(module: nn.Module) -> None:
    """Before anything is changed."""
    for each in (module, *_norms_of(module)) if kinds.is_mixer(module) else ():
        is_ours = any(isinstance(member, Method) for member in vars(each).values())
        if not is_ours and (is_replaced(each) or not kinds.name_of(each)):
            raise BadInputError(
                f"another library has replaced the forward of {type(each).__name__}: "
                "load the model without its kernels"
            )


def _recurrent_mask(*args: Any, **kwargs: Any) -> Any:
    """transformers' own, which looks for padding on the host. A server's tape has none."""
    is_recorded = outside_cache.recording.get() is not None
    return None if is_recorded else masking_utils.create_recurrent_attention_mask(*args, **kwargs)


def adapt(module: nn.Module) -> None:
    if kinds.is_mixer(module):
        name = kinds.name_of(module)
        formula = (
            _delta_net
            if name in kinds.DELTA_NETS
            else _mamba2
            if name in kinds.MAMBAS
            else _short_convolution
        )
        globals_of(type(module))["create_recurrent_attention_mask"] = _recurrent_mask
        replace(module, "forward", _forward, formula)
        for each in _norms_of(module):
            replace(each, "forward", _norm, name in kinds.MAMBAS)
