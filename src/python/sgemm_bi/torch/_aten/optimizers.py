"""The mode's overrides of the fused optimisers. In float32 they have the other forms' bits."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from sgemm_bi.torch._aten.forms import each_overload
from sgemm_bi.torch._aten.overrides import Override, require_covered_type
from sgemm_bi.torch._core import private_dispatcher
from sgemm_bi.torch._core.checks import BadInputError, check_beside
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._ops.adam import adam_step

Tensors = Sequence[Tensor]


def _is_skipped(parameters: Tensors, found_inf: Tensor | None) -> bool:
    for each in parameters:
        require_covered_type(each.dtype)
    if any(each.is_cuda for each in parameters) and torch.cuda.is_current_stream_capturing():
        raise NotCovered("CUDA graph capture")  # the step's numbers are read on the host
    return not parameters or (found_inf is not None and bool(found_inf))


def _adam(
    decoupled: bool,
    parameters: Tensors,
    grads: Tensors,
    means: Tensors,
    squares: Tensors,
    peaks: Tensors,
    steps: Tensors,
    *,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    if _is_skipped(parameters, found_inf):
        return
    lr, counts = float(lr), torch.stack(list(steps)).flatten().tolist()
    states = [parameters, means, squares, *([peaks] if amsgrad else [])]
    for grad, *state in zip(grads, *states, strict=True):
        for each in state:
            check_beside("a parameter or its state", each, grad.dtype, "the gradient", grad)
            if each.shape != grad.shape:
                raise BadInputError(f"a gradient is {list(grad.shape)}, not {list(each.shape)}")
    for step, grad, *state in zip(counts, grads, *states, strict=True):
        if grad_scale is not None:
            grad.div_(grad_scale)
        adam_step(
            grad,
            *state,
            grad_factor=-1 if maximize else 1,
            weight_decay=0 if decoupled else weight_decay,
            shrink=1 - lr * weight_decay if decoupled else 1,
            mean_weight=1 - beta1,
            beta2=beta2,
            square_weight=1 - beta2,
            correction=(1 - beta2**step) ** 0.5,
            epsilon=eps,
            step_size=lr / (1 - beta1**step),
        )


def _sgd(
    parameters: Tensors,
    grads: Tensors,
    buffers: Tensors,
    *,
    weight_decay: float,
    momentum: float,
    lr: float | Tensor,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    if _is_skipped(parameters, found_inf):
        # The optimiser keeps the buffers that it made for this step, with whatever they held.
        for each in buffers if is_first_step else ():
            each.zero_()
        return
    lr = float(lr)
    for i, (parameter, grad) in enumerate(zip(parameters, grads, strict=True)):
        grad = (grad if grad_scale is None else grad.div_(grad_scale)).float()
        grad = -grad if maximize else grad
        if weight_decay:
            grad = grad.add(parameter, alpha=weight_decay)
        if buffers:
            velocity = (
                grad
                if is_first_step
                else (buffers[i].float() * momentum).add_(grad, alpha=1 - dampening)
            )
            buffers[i].copy_(velocity)
            grad = grad.add(velocity, alpha=momentum) if nesterov else velocity
        parameter.copy_(parameter.float().add_(grad, alpha=-lr))


def overrides() -> Iterator[Override]:
    yield from each_overload(private_dispatcher.FUSED_ADAM, partial(_adam, False))
    yield from each_overload(private_dispatcher.FUSED_ADAMW, partial(_adam, True))
    yield from each_overload(private_dispatcher.FUSED_SGD, _sgd)
