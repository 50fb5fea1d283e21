"""Checks of a call's tensors, which raise before anything runs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from sgemm_bi import _c
from sgemm_bi.torch._core import private

DTYPES = {torch.float32: _c.F32, torch.bfloat16: _c.BF16, torch.float16: _c.F16}
WIDE_DTYPES = {**DTYPES, torch.float64: _c.F64}


class BadInputError(ValueError, RuntimeError):
    """A wrong type, shape or device. Code written for PyTorch expects a RuntimeError."""


def check_device(name: str, tensor: torch.Tensor) -> None:
    if not (tensor.is_cuda or tensor.is_cpu or tensor.is_meta) or tensor.layout != torch.strided:
        raise BadInputError(
            f"{name} is {tensor.layout} on {tensor.device}, not torch.strided on cuda or cpu"
        )


def check_type(name: str, dtype: torch.dtype) -> None:
    if dtype not in DTYPES:
        raise BadInputError(f"{name} is {dtype}, not float32, bfloat16 or float16")


def check_floating(name: str, tensor: torch.Tensor) -> None:
    check_device(name, tensor)
    check_type(name, tensor.dtype)


def check_beside(
    name: str, tensor: torch.Tensor, dtype: torch.dtype, first_name: str, first: torch.Tensor
) -> None:
    """Checks that `tensor` has this type, and the device and layout of `first`."""
    if tensor.device != first.device:
        raise BadInputError(f"{name} is on {tensor.device}, but {first_name} is on {first.device}")
    if tensor.layout != first.layout:
        raise BadInputError(f"{name} is {tensor.layout}, but {first_name} is {first.layout}")
    if tensor.dtype != dtype:
        raise BadInputError(
            f"{name} is {tensor.dtype}, but must be {dtype} ({first_name} is {first.dtype})"
        )


def has_tangent(*tensors: torch.Tensor | None) -> bool:
    """A custom op would drop such a forward-mode derivative without a word."""
    return private.in_forward_ad() and any(
        item is not None and forward_ad.unpack_dual(item).tangent is not None for item in tensors
    )


def check_layer(
    x: Tensor, weight_shape: Sequence[int], k: int, n: int, bias: Tensor | None
) -> None:
    """Checks x[..., k] and an f32 bias[n]."""
    refuse_tangents(x, bias)
    if x.dim() == 0 or x.shape[-1] != k:
        raise BadInputError(
            f"x is {list(x.shape)}, but a weight of {list(weight_shape)} needs [..., {k}]"
        )
    if bias is not None:
        check_beside("bias", bias, torch.float32, "x", x)
        if bias.shape != (n,):
            raise BadInputError(
                f"bias is {list(bias.shape)}, but a weight of {list(weight_shape)} needs [{n}]"
            )


def needs_gradient(*tensors: torch.Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for each in tensors:  # a generator would take twice as long
            if each is not None and each.requires_grad:
                return True
    return False


def refuse_tangents(*tensors: Tensor | None) -> None:
    if has_tangent(*tensors):
        raise NotImplementedError(
            "sgemm-bi's layers have no forward-mode derivative; nn.Linear under the mode has one"
        )


def fit_out(out: torch.Tensor, shape: tuple[int, ...]) -> None:
    if out.shape != shape and not out.numel():
        out.resize_(shape)
    elif out.shape != shape:
        private.resize_out(out, shape)
