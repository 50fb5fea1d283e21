"""Householder QR of float32 and float64 tensors with any batch dimensions and strides."""

import torch
from torch import Tensor

from sgemm_bi.torch._ops.qr import apply_reflectors, decompose, factor


def qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    """(Q, R), as from `torch.linalg.qr`. PyTorch's own operators compute its derivatives."""
    return torch.return_types.linalg_qr(decompose(a, mode))  # type: ignore[attr-defined, no-any-return]


def geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    """LAPACK's packed form and tau, as from `torch.geqrf`."""
    return torch.return_types.geqrf(factor(a))


def ormqr(
    input: Tensor, tau: Tensor, other: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    """`other` times the Q of a packed form, as from `torch.ormqr`."""
    product: Tensor = apply_reflectors(input, tau, other, left, transpose)
    return product
