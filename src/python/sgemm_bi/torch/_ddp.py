"""Keeps DDP from averaging the gradients that a `GradientAccumulator` is to sum."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from sgemm_bi.torch._core import gloo_threads
from sgemm_bi.torch._core.checks import BadInputError

_summed: weakref.WeakKeyDictionary[object, Collection[Tensor]] = weakref.WeakKeyDictionary()


def _is_summed(model: DistributedDataParallel) -> bool:
    summed = {id(each) for parameters in list(_summed.values()) for each in parameters}
    trained = {id(each) for each in model.parameters() if each.requires_grad} if summed else set()
    if summed.isdisjoint(trained):
        return False
    if model.static_graph or not trained <= summed:
        raise BadInputError(
            "a GradientAccumulator needs all of a DDP model's parameters, and static_graph=False"
        )
    return True


@functools.cache
def _take_over() -> None:
    """A parameter does not know what wraps it, so this must be on the class."""
    stock: Any = DistributedDataParallel.forward

    @functools.wraps(stock)
    def forward(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not (torch.is_grad_enabled() and _is_summed(model)):
            return stock(model, *args, **kwargs)
        model.require_forward_param_sync = False  # since a rank may have no units
        with model.no_sync():
            return stock(model, *args, **kwargs)

    DistributedDataParallel.forward = forward  # type: ignore[method-assign,assignment]


def leave_to(owner: object, parameters: Collection[Tensor]) -> None:
    """For as long as the owner lives."""
    _take_over()
    gloo_threads.let_them_finish()
    _summed[owner] = parameters
