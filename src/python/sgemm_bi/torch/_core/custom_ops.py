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
    save: Function | None = None,
    backward: Function | None = None,
    *,
    schema: str | None = None,
    mutates: tuple[str, ...] = (),
) -> Function:
    """Registers `torch.ops.sgemm_bi.<name>`, and gives the function to call, with no keywords.

    `run` must suit `cached`, and its annotations give the schema unless there is one. `empty` gives
    results of the right shapes. `save` is autograd's `setup_context`.
    """
    op = torch.library.custom_op(f"sgemm_bi::{name}", run, mutates_args=mutates, schema=schema)
    op.register_fake(empty)
    quick = cached(run)
    differentiable: Function = op
    if backward is not None:
        op.register_autograd(backward, setup_context=save)

        def forward(ctx: Any, *args: Any) -> Any:
            output = quick(*args)
            if save is not None:
                save(ctx, args, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        eager: Any = type(name, (torch.autograd.Function,), methods)
        differentiable = eager.apply

    def call(*args: Any) -> Any:
        tensors = [each for each in args if isinstance(each, Tensor)]
        if mutates or not private.are_plain(*tensors):
            return op(*args)
        refuse_tangents(*tensors)
        if not needs_gradient(*tensors):
            return quick(*args)
        return op(*args) if private.in_func_transform() else differentiable(*args)

    return call
