"""A linear layer's two passes, with the bits that autograd has in the mode, for fused functions."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sgemm_bi import _c
from sgemm_bi.torch._core.cached_calls import cached
from sgemm_bi.torch._ops.dense import as_matrix, product_into, training_calls
from sgemm_bi.torch._ops.rows import quick_reduction


@cached
def _times(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    transposes: bool,
    tensor_cores: bool,
    trains: bool,
) -> Tensor:
    a, b = as_matrix(x), weight.t() if transposes else weight
    out = x.new_empty(*x.shape[:-1], b.shape[1])
    later = partial(training_calls, a, b, tensor_cores, (trains, trains and weight.requires_grad))
    product_into(as_matrix(out), a, b, bias, tensor_cores=tensor_cores, later=later)
    return out


@cached
def _outer(a: Tensor, b: Tensor, tensor_cores: bool) -> Tensor:
    out = a.new_empty(a.shape[-1], b.shape[-1])
    return product_into(out, as_matrix(a).t(), as_matrix(b), tensor_cores=tensor_cores)


class Linear(NamedTuple):
    """How a layer multiplies. Its tensors have one type, and are not empty."""

    tensor_cores: bool
    by_outputs: bool = True  # the weight is [out, in], and not [in, out] as in GPT-2

    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, trains: bool = True
    ) -> Tensor:
        return _times(x, weight, bias, self.by_outputs, self.tensor_cores, trains)

    def as_operators(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """For a backward pass that is differentiated."""
        return functional.linear(x, weight if self.by_outputs else weight.t(), bias)

    def input_gradient(self, grad: Tensor, weight: Tensor) -> Tensor:
        return _times(grad, weight, None, not self.by_outputs, self.tensor_cores, False)

    def weight_gradient(self, grad: Tensor, x: Tensor) -> Tensor:
        return _outer(*((grad, x) if self.by_outputs else (x, grad)), self.tensor_cores)

    def bias_gradient(self, grad: Tensor) -> Tensor:
        sums = quick_reduction(grad, _c.ROW_SUM, 0, grad.ndim - 1, False)
        return torch.sum(as_matrix(grad), 0) if sums is None else sums
