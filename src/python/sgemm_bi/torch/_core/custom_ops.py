"""Makes a custom op that eager code bypasses, since dispatching takes most of a small call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.cached_calls import cached
from sgemm_bi.torch._core.checks import needs_gradient, refuse_tangents

Function = Callable[..., Any]

# For an op of `torch.ops`, what runs it sooner on plain tensors that need no gradient.
WITHOUT_DISPATCH: dict[Any, Function] = {}


def _for_transforms(
    name: str, op: Any, save: Function | None, backward: Function | None
) -> Function:
    """The op as `torch.func` needs it. Under `vmap` it runs once for each entry."""

    def refuse(ctx: Any, *grads: Any) -> None:
        raise NotImplementedError(f"sgemm-bi's {name} has no derivative")

    def vmap(info: Any, dims: Any, *args: Any) -> Any:
        def entry(i: int) -> Any:
            return private.tree_map(
                lambda x, dim: x if dim is None else x.select(dim, i), args, dims
            )

        results = [apply(*entry(i)) for i in range(info.batch_size)]
        stacked = private.tree_map(lambda *each: torch.stack(each), *results)
        return stacked, private.tree_map(lambda _: 0, stacked)

    methods: dict[str, Function] = {
        "forward": lambda *args: op(*args),
        "setup_context": save or (lambda ctx, inputs, output: None),
        "backward": backward or refuse,
        "vmap": vmap,
    }
    members = {key: staticmethod(each) for key, each in methods.items()}
    function: Any = type(name, (torch.autograd.Function,), members)
    apply: Function = function.apply
    return apply


def gradients_by(formula: Function, inputs: tuple[Any, ...], grad: Tensor) -> tuple[Any, ...]:
    """For a backward pass that is differentiated. `formula` is the op in PyTorch's operators."""
    result, pull_back = torch.func.vjp(formula, *inputs)[:2]
    gradients: tuple[Any, ...] = pull_back(grad.to(result.dtype))
    return gradients


def gradients_of_many(
    formula: Function, inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Likewise, where the formula has several results. Inputs and gradients may be None."""

    def present(given: dict[int, Tensor]) -> list[Tensor]:
        results = formula(*(given.get(i) for i in range(len(inputs))))
        return [each for each, grad in zip(results, grads, strict=True) if grad is not None]

    given = {i: each for i, each in enumerate(inputs) if each is not None}
    (found,) = torch.func.vjp(present, given)[1]([each for each in grads if each is not None])
    return [found.get(i) for i in range(len(inputs))]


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
    quick, transformable = cached(run), _for_transforms(name, op, save, backward)
    if not mutates:
        WITHOUT_DISPATCH[getattr(torch.ops.sgemm_bi, name).default] = quick
    differentiable: Function = op
    if backward is not None:
        op.register_autograd(backward, setup_context=save)

        def forward(ctx: Any, *args: Any) -> Any:
            output = quick(*args)
            if save is not None:
                save(ctx, args, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        differentiable = private.plain_apply(type(name, (torch.autograd.Function,), methods))

    def call(*args: Any) -> Any:
        tensors = [each for each in args if isinstance(each, Tensor)]
        if mutates:
            return op(*args)
        if private.is_transforming() and not torch.compiler.is_compiling():
            refuse_tangents(*tensors)
            if private.in_func_transform():
                return transformable(*args)
        if not private.are_plain(*tensors):
            return op(*args)
        return differentiable(*args) if needs_gradient(*tensors) else quick(*args)

    return call
