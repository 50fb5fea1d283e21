"""The deterministic linear layer."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from sgemm_bi.torch._core.checks import (
    BadInputError,
    check_beside,
    check_floating,
    check_layer,
    check_type,
    refuse_tangents,
)
from sgemm_bi.torch._core.private import HookedModule
from sgemm_bi.torch._ops.dense import as_matrix, product, shaped_like


def check_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    if weight.dim() != 2:
        raise BadInputError(f"weight is {list(weight.shape)}, not [K, N] (x is {list(x.shape)})")
    check_floating("x", x)
    check_layer(x, weight.shape, weight.shape[0], weight.shape[1], bias)
    check_beside("weight", weight, x.dtype, "x", x)
    refuse_tangents(weight)


def deterministic_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, tensor_cores: bool = False
) -> Tensor:
    """x[..., K] @ weight[K, N] + float32 bias[N], with bits that depend on each row alone.

    dW and the bias gradient are summed in f32, in segments of 4096 rows, and rounded once.
    `tensor_cores` is much faster for bfloat16 and float16 and gives other bits; float32 ignores it.
    """
    check_linear(x, weight, bias)
    return shaped_like(product(as_matrix(x), weight, bias, 1.0, 1.0, x.dtype, tensor_cores, 0), x)


class KeepsTypes(HookedModule):
    """A module whose `_fixed` tensors follow it between devices but ignore its casts."""

    _fixed: tuple[str, ...] = ("bias",)

    def _converter(self, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        tensors = [tensor for name in self._fixed if (tensor := getattr(self, name)) is not None]
        fixed = {id(kept) for tensor in tensors for kept in (tensor, tensor.grad)}

        def move(tensor: Tensor) -> Tensor:
            moved = convert(tensor)
            if id(tensor) in fixed and moved.dtype != tensor.dtype:
                return tensor.to(moved.device)
            return moved

        return move


class Linear(KeepsTypes):
    """`deterministic_linear` as a module. `weight` is [in, out], and `bias` is always float32."""

    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype = torch.float32,
        tensor_cores: bool = False,
    ) -> None:
        super().__init__()
        check_type("dtype", dtype)
        if in_features < 0 or out_features < 0:
            raise BadInputError(f"the features are {in_features} and {out_features}, below 0")
        self.in_features, self.out_features = in_features, out_features
        self.tensor_cores = tensor_cores
        self.weight = nn.Parameter(
            torch.empty(in_features, out_features, device=device, dtype=dtype)
        )
        start = torch.empty(out_features, device=device, dtype=torch.float32)
        self.register_parameter("bias", nn.Parameter(start) if bias else None)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draws what `nn.Linear` would, so equal seeds give it the same weights."""
        if self.weight.numel():
            drawn = torch.empty_like(self.weight.T, memory_format=torch.contiguous_format)
            self.weight.copy_(nn.init.kaiming_uniform_(drawn, a=math.sqrt(5)).T)
        if self.bias is not None:
            bound = 1 / math.sqrt(self.in_features) if self.in_features else 0
            self.bias.uniform_(-bound, bound)

    @classmethod
    def from_torch(cls, linear: nn.Linear, tensor_cores: bool = False) -> Linear:
        """A copy of `linear`, on its device and in its type."""
        weight, bias = linear.weight, linear.bias
        n, k = weight.shape
        layer = cls(k, n, bias is not None, "meta", weight.dtype, tensor_cores)
        layer.weight = copied(weight.T, weight.dtype, weight.requires_grad)
        if bias is not None:
            layer.bias = copied(bias, torch.float32, bias.requires_grad)
        return layer.train(linear.training)

    def forward(self, x: Tensor) -> Tensor:
        return deterministic_linear(x, self.weight, self.bias, self.tensor_cores)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, tensor_cores={self.tensor_cores}"
        )


def copied(tensor: Tensor, dtype: torch.dtype, requires_grad: bool) -> nn.Parameter:
    data = tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
    return nn.Parameter(data.contiguous(), requires_grad)
