"""Makes a custom op that eager code bypasses, since dispatching takes most of a small call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.cached_calls import cached
from sgemm_bi.torch._core.checks import needs_gradient, refuse_tangents

Function = Callable[..., Any]


def quick_op(
    name: str,
    run: Function,
    empty: Function,
    keep: Function | None = None,
    backward: Function | None = None,
) -> Function:
    """`run` must suit `cached`. `empty` gives results of the right shapes, and `keep` is autograd's
    `setup_context`.
    """
    op = torch.library.custom_op(f"sgemm_bi::{name}", run, mutates_args=())
    op.register_fake(empty)
    quick = cached(run)
    differentiable: Function = op
    if keep is not None and backward is not None:
        op.register_autograd(backward, setup_context=keep)

        def forward(ctx: Any, *args: Any) -> Any:
            output = quick(*args)
            keep(ctx, args, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        eager: Any = type(name, (torch.autograd.Function,), methods)
        differentiable = eager.apply

    def call(*args: Any) -> Any:
        tensors = [each for each in args if isinstance(each, Tensor)]
        if not private.are_plain(*tensors):
            return op(*args)
        refuse_tangents(*tensors)
        return differentiable(*args) if needs_gradient(*tensors) else quick(*args)

    return call
