"""A step of Adam on one parameter."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.launch import dense, launch


def adam_step(grad: Tensor, *state: Tensor, **numbers: Any) -> None:
    """Changes `state`, which is the parameter, its mean, its square and for AMSGrad its peak.

    All have the gradient's type and shape. `numbers` are fields of SgbAdam.
    """
    grad, copies = dense(grad), [dense(each) for each in state]
    names = "parameter", "mean", "square", "peak"
    arrays = {name: each.data_ptr() for name, each in zip(names, copies, strict=False)}
    call = _c.adam(
        grad=grad.data_ptr(), count=grad.numel(), dtype=DTYPES[grad.dtype], **arrays, **numbers
    )
    launch(grad, call)
    for tensor, copy in zip(state, copies, strict=True):
        if tensor is not copy:
            tensor.copy_(copy)
