"""The gated delta rule and Mamba-2's scan, with the same bits in one call and token by token."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import BadInputError, check_beside, check_floating, refuse_tangents
from sgemm_bi.torch._ops.delta import Inputs, delta, state_bytes
from sgemm_bi.torch._ops.sequences import Sequences
from sgemm_bi.torch._ops.short_conv import short_conv
from sgemm_bi.torch.mode import current_settings


class RecurrentState:
    """What one layer remembers of `slots` sequences. The first call that takes it gives it memory.

    Sequence i of a call goes on from slot i, unless `select` names others. `lengths` counts the
    tokens that each slot has seen, on the device, and setting one to 0 starts that slot afresh.
    """

    def __init__(self, slots: int, device: torch.device | str | None = None) -> None:
        self.lengths = torch.zeros(slots, dtype=torch.int32, device=device)
        self._chosen: Tensor | None = None
        self._memory: dict[tuple[Any, ...], Tensor] = {}  # by what it was made for

    def select(self, slots: Tensor) -> RecurrentState:
        """The same state, where sequence i has the slot `slots[i]`. Those must all differ.

        Each call reads the tensor anew, so a graph follows changes to it. A sequence whose slot is
        negative starts from nothing, and leaves nothing.
        """
        _check_indices("slots", slots, self.lengths)
        chosen = copy.copy(self)
        chosen._chosen = slots
        return chosen

    def _run(self, x: Inputs, cu_seqlens: Tensor | None) -> Tensor:
        check_beside("the state", self.lengths, torch.int32, "v", x.v)
        kind = x.rule, x.v.dtype, x.v.shape[2], x.k.shape[3], x.v.shape[3]
        slots = None if self._chosen is None else self._chosen.int().contiguous()
        count, given = (
            Sequences(cu_seqlens).batch(x.v),
            len(self.lengths if slots is None else slots),
        )
        if count != given:
            raise BadInputError(f"the call has {count} sequences, but the state has {given} slots")
        if is_fresh := not self._memory:
            self._memory[kind] = x.v.new_zeros(
                (len(self.lengths), state_bytes(*kind)), dtype=torch.uint8
            )
        if kind not in self._memory:
            raise BadInputError("the state is that of another rule, type or shape of heads")
        added = x.v.shape[1] if cu_seqlens is None else cu_seqlens.diff()
        rows = None if slots is None else slots.clamp(min=0)
        positions = self.lengths if rows is None else self.lengths.index_select(0, rows)
        sequences = Sequences(cu_seqlens, self._memory[kind], slots, positions, is_fresh)
        out = delta(*x, sequences=sequences)
        if slots is None or rows is None:
            self.lengths.add_(added)
        else:
            self.lengths.index_add_(0, rows, ((slots >= 0) * added).int())
        return out


def _check_indices(name: str, indices: Tensor, beside: Tensor) -> None:
    if (
        indices.ndim != 1
        or indices.dtype not in (torch.int32, torch.int64)
        or indices.device != beside.device
    ):
        raise BadInputError(
            f"{name} is {indices.dtype} {list(indices.shape)} on {indices.device}, "
            f"not a vector of integers on {beside.device}"
        )


def _check(named: dict[str, Tensor]) -> None:
    """Takes q, k, v and then the gates, under the caller's names."""
    (q_name, q), (k_name, k), (v_name, v), *gates = named.items()
    refuse_tangents(*named.values())
    for place, (name, each) in enumerate(named.items()):
        check_floating(name, each)
        check_beside(name, each, v.dtype if place < 3 else each.dtype, v_name, v)
    fits = v.ndim == k.ndim == 4 and q.shape == k.shape and k.shape[:2] == v.shape[:2]
    if not (
        fits
        and k.shape[2]
        and v.shape[2] % k.shape[2] == 0
        and all(each.shape == v.shape[:3] for _, each in gates)
    ):
        shapes = ", ".join(f"{name} is {list(each.shape)}" for name, each in named.items())
        raise BadInputError(
            f"{shapes}. {q_name} and {k_name} must be [batch, length, groups, key_dim], {v_name} "
            "[batch, length, a multiple of groups, value_dim], and the rest its first three sizes"
        )
    if not 0 < min(k.shape[3], v.shape[3]) <= max(k.shape[3], v.shape[3]) <= _c.DELTA_MAX_DIM:
        raise BadInputError(
            f"the heads have {k.shape[3]} and {v.shape[3]} channels, not 1 to {_c.DELTA_MAX_DIM}"
        )


def _run(x: Inputs, cu_seqlens: Tensor | None, state: RecurrentState | None) -> Tensor:
    if cu_seqlens is not None:
        _check_indices("cu_seqlens", cu_seqlens, x.v)
        if len(x.v) != 1:
            raise BadInputError(f"with cu_seqlens the batch must be 1, not {len(x.v)}")
        cu_seqlens = cu_seqlens.int().contiguous()
    if state is None:
        return delta(*x, sequences=Sequences(cu_seqlens))
    if not isinstance(state, RecurrentState):
        raise BadInputError(f"state is a {type(state).__name__}, not a sgemm_bi.RecurrentState")
    return state._run(x, cu_seqlens)


def _tensor_cores() -> bool:
    settings = current_settings()
    return settings is None or settings.tensor_cores


def _of_unit_length(x: Tensor) -> Tensor:
    ones = x.new_ones((x.shape[2] * x.shape[3], 1, 1))
    return short_conv(x.flatten(2), ones, None, False, *x.shape[2:], sequences=Sequences()).view(
        x.shape
    )


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    state: RecurrentState | None = None,
) -> Tensor:
    """Gives the output, in v's shape. The tensors are laid out as in flash-linear-attention.

    q and k are [batch, length, key_heads, key_dim] and v is [batch, length, heads, value_dim].
    g, the logarithm of the decay, and beta are [batch, length, heads].
    """
    _check({"q": q, "k": k, "v": v, "g": g, "beta": beta})
    if use_qk_l2norm_in_kernel:
        q, k = _of_unit_length(q), _of_unit_length(k)
    scale = k.shape[3] ** -0.5 if scale is None else float(scale)
    x = Inputs(q, k, v, g, beta, None, None, _c.RULE_DELTA, scale, _tensor_cores())
    return _run(x, cu_seqlens, state)


def mamba2_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    cu_seqlens: Tensor | None = None,
    state: RecurrentState | None = None,
) -> Tensor:
    """Gives the output, in x's shape and without the skip `D * x`.

    x is [batch, length, heads, head_dim], B and C are [batch, length, groups, state_size], dt is
    [batch, length, heads] and has had its softplus, and A is [heads] and negative.
    """
    _check({"C": C, "B": B, "x": x, "dt": dt})
    check_beside("A", A, A.dtype, "x", x)
    if A.shape != x.shape[2:3]:
        raise BadInputError(f"A is {list(A.shape)}, but x has {x.shape[2]} heads")
    g = dt.float() * A.float()
    return _run(
        Inputs(C, B, x, g, dt, None, None, _c.RULE_MAMBA2, 1.0, _tensor_cores()), cu_seqlens, state
    )
