"""Mixers on states that a server keeps, as `outside_cache` has it for attention."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._ops.sequences import Sequences
from sgemm_bi.transformers.hybrids.mixing import Mixing, mix

# By the layers' indices, while a tape plays.
current: ContextVar[dict[int, Sequences] | None] = ContextVar("the layers' states", default=None)


def mix_served(layer: int, *arguments: Any) -> Tensor:
    """Its tokens are one row. Without states, as when a server measures its memory, they are one
    sequence. Without `cu_seqlens`, each is the next token of a sequence."""
    m, layers = Mixing(*arguments), current.get()
    sequences = Sequences() if layers is None else layers[layer]
    if layers is None or sequences.cu_seqlens is not None:
        return mix(m, sequences)
    turned: Any = {
        name: each.transpose(0, 1) for name in "xab" if (each := getattr(m, name)) is not None
    }
    return mix(m._replace(**turned), sequences).transpose(0, 1)


def _mark(layer: int, *arguments: Any) -> Tensor:
    return Mixing(*arguments).empty_result().zero_()


mark = torch.library.custom_op(
    "sgemm_bi::mix_on_states",
    _mark,
    mutates_args=(),
    schema="(int layer, Tensor x, Tensor weight, Tensor? bias, Tensor? a, Tensor? b, "
    "Tensor? a_log, Tensor? dt_bias, Tensor? skip, int rule, int key_heads, int key_dim, "
    "int heads, int value_dim, bool tensor_cores, float least_dt, float most_dt) -> Tensor",
)
