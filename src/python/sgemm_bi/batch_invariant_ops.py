"""The names of Thinking Machines' `batch_invariant_ops`, so that changing the import is enough.

Its functions have the mode's bits, in the mode or out of it, and take CPU tensors too.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._aten.rows import reduce, softmax
from sgemm_bi.torch._core.checks import BadInputError, check_floating, check_type, refuse_tangents
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._ops.dense import product
from sgemm_bi.torch.mode import (
    current_settings,
    disable_batch_invariant_mode,
    enable_batch_invariant_mode,
    is_batch_invariant_mode_enabled,
    set_batch_invariant_mode,
)

__all__ = [
    "AttentionBlockSize",
    "disable_batch_invariant_mode",
    "enable_batch_invariant_mode",
    "get_batch_invariant_attention_block_size",
    "is_batch_invariant_mode_enabled",
    "log_softmax",
    "matmul_persistent",
    "mean_dim",
    "set_batch_invariant_mode",
]

# Custom ops can be differentiated and compiled.
_THROUGH_CUSTOM_OPS = Settings(strict=True, tensor_cores=True, tracing=True)


class AttentionBlockSize(NamedTuple):
    block_m: int
    block_n: int


def get_batch_invariant_attention_block_size() -> AttentionBlockSize:
    """Fixed tiles for a caller's own attention kernel. The mode's attention needs none."""
    return AttentionBlockSize(block_m=16, block_n=16)


def matmul_persistent(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a[M, K] @ b[K, N] + bias[N]. It uses tensor cores unless the mode is on without them."""
    if a.dim() != 2 or (bias is not None and bias.dim() != 1):
        shapes = [list(item.shape) for item in (a, b, bias) if item is not None]
        raise BadInputError(f"the shapes are {shapes}, not [M, K], [K, N] and a bias of [N]")
    refuse_tangents(a, b, bias)
    settings = current_settings() or _THROUGH_CUSTOM_OPS
    result: Tensor = product(a, b, bias, 1.0, 1.0, a.dtype, settings.tensor_cores, 0)
    return result


def log_softmax(input: Tensor, dim: int = -1) -> Tensor:
    check_floating("input", input)
    refuse_tangents(input)
    return softmax(_c.ROW_LOG_SOFTMAX, _THROUGH_CUSTOM_OPS, input, dim, False)


def mean_dim(
    input: Tensor, dim: int, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    """The mean of integers is float32 unless `dtype` says otherwise."""
    is_integer = not (input.is_floating_point() or input.is_complex())
    dtype = dtype or (torch.float32 if is_integer else input.dtype)
    check_type("dtype", dtype)
    refuse_tangents(input)
    return reduce(_c.ROW_MEAN, _THROUGH_CUSTOM_OPS, input, [dim], keepdim, dtype=dtype)
