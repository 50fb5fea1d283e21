"""Trains a layer of residual branches with the sums and first linear layers fused into its norms.

The layer's own code runs wherever that would not give its bits, or a hook could tell.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sgemm_bi.torch._core import private
from sgemm_bi.torch._ops.fused_norms import MOST_LAYERS, norm_and_layers
from sgemm_bi.transformers import _private
from sgemm_bi.transformers.fp8 import activations
from sgemm_bi.transformers.fusion import mlps, rope
from sgemm_bi.transformers.fusion.branches import (
    NORMED,
    Branch,
    Opening,
    branches_of,
    opening_of,
)
from sgemm_bi.transformers.fusion.dropout import Postponed, after_layer
from sgemm_bi.transformers.fusion.norms import is_norm, norm_of
from sgemm_bi.transformers.fusion.snapshots import Snapshot
from sgemm_bi.transformers.fusion.symbols import INPUT, kinds_of
from sgemm_bi.transformers.linears import are_like, is_trained_eagerly, linear_of
from sgemm_bi.transformers.patching import is_as_it_came, replace, replacement_of, with_members
from sgemm_bi.transformers.recomputation import as_at_first

Found = TypeVar("Found")

# What may stand for the `forward` of a body that gets other children.
_TWINNABLE = None, rope.attention_forward, mlps.mlp_forward


class _Findings:
    """What tracing has shown of a layer and its children, for as long as they stay as they were."""

    def __init__(self) -> None:
        self.known: dict[str, tuple[Snapshot, dict[Any, Any]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Findings, ()

    def about(
        self, name: str, module: nn.Module, kinds: tuple[Any, ...], find: Callable[[], Found]
    ) -> Found:
        if name not in self.known or not self.known[name][0].holds(module):
            self.known[name] = Snapshot(module), {}
        found, key = self.known[name][1], (module.training, kinds, *private.children_of(module))
        if key not in found:
            found[key] = find()
        result: Found = found[key]
        return result


class _Given(NamedTuple):
    """A layer's arguments."""

    values: dict[Any, Any]  # by their places and names
    kinds: tuple[Any, ...]


def _arguments(
    branch: Branch, normed: Tensor, given: _Given
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args, kwargs = [], {}
    for place, kind, which in branch.sources:
        value = given.values[which] if kind == INPUT else normed if kind == NORMED else which
        if isinstance(place, int):
            args.append(value)
        else:
            kwargs[place] = value
    return tuple(args), kwargs


def _opening(
    findings: _Findings, branch: Branch, body: nn.Module, x: Tensor, given: _Given
) -> Opening:
    ours = replacement_of(body)
    if not is_as_it_came(body) or private.is_compiled(body) or ours not in _TWINNABLE:
        return Opening()

    def find() -> Opening:
        place = next(place for place, kind, _ in branch.sources if kind == NORMED)
        return opening_of(body, *_arguments(branch, x, given), place)

    found = findings.about(branch.body, body, (branch, given.kinds), find)
    keeps = not found.head_norms or rope.takes_unnormalised(body)
    return found if keeps else found._replace(head_norms=())


def _given_back(result: Tensor, unused: Tensor) -> Tensor:
    return result


def _run_with(body: nn.Module, children: dict[str, Any], args: Any, kwargs: Any) -> Any:
    if not children:
        return body(*args, **kwargs)
    twin, ours = private.with_children(body, children), body.__dict__.get("forward")
    if ours is None:
        return type(body).forward(twin, *args, **kwargs)
    return ours.function(twin, *ours.options, *args, **kwargs)


def _run_branch(
    layer: nn.Module,
    findings: _Findings,
    branch: Branch,
    x: Tensor,
    addend: Any,
    given: _Given,
) -> tuple[Tensor, Any]:
    """From x + addend. Gives that sum, and the branch's result."""
    if addend is not None and not (
        isinstance(addend, Tensor) and addend.shape == x.shape and are_like(x, addend)
    ):
        x, addend = x + addend, None
    body, norm = private.child_of(layer, branch.body), private.child_of(layer, branch.norm)
    if not (is_trained_eagerly(x) and (fused := norm_of(norm, x))):
        x = x if addend is None else x + addend
        return x, _run_with(body, {}, *_arguments(branch, norm(x), given))
    readers, head_norms, dropped = _opening(findings, branch, body, x, given)
    linears: Any = [linear_of(private.child_of(body, each), x, x.shape[-1]) for each in readers]
    if len(linears) > MOST_LAYERS or not all(linears):
        readers, linears = (), []
    parameters = [each for linear in linears for each in linear[1:]]
    total, normed, *results = norm_and_layers(
        fused[0], [each[0] for each in linears], x, addend, *fused[1:], *parameters
    )
    children: dict[str, Any] = {
        name: partial(_given_back, each) for name, each in zip(readers, results, strict=True)
    }
    for name in head_norms:
        children[name] = partial(rope.Unnormalised, private.child_of(body, name))
    for *names, dropout in dropped:
        for name in names:
            children[name] = partial(Postponed, private.child_of(body, name))
        children[dropout] = partial(after_layer, private.child_of(body, dropout))
    return x if total is None else total, _run_with(
        body, children, *_arguments(branch, normed, given)
    )


def _is_checkpointed(layer: nn.Module) -> bool:
    return bool(getattr(layer, "gradient_checkpointing", False))


def _branches(layer: nn.Module, args: Any, kwargs: Any) -> tuple[Branch, ...]:
    if _private.checkpoints_in_forward(layer):
        layer = with_members(layer, {"gradient_checkpointing": False})
    return branches_of(layer, args, kwargs)


def _run_layer(
    stock: Callable[..., Any], layer: nn.Module, findings: _Findings, /, *args: Any, **kwargs: Any
) -> Any:
    """The last sum stays apart in both passes: its other readers' gradients are added first."""
    shares_codes = activations.current.get(None) is not None
    if not (args and is_trained_eagerly(args[0])) or as_at_first("shares codes", shares_codes):
        return stock(layer, *args, **kwargs)
    x, y, given = args[0], None, _Given(dict(enumerate(args), **kwargs), kinds_of(args, kwargs))
    kinds = _is_checkpointed(layer), given.kinds
    branches = findings.about("", layer, kinds, partial(_branches, layer, args, kwargs))
    if not branches:
        return stock(layer, *args, **kwargs)
    for branch in branches:
        x, y = _run_branch(layer, findings, branch, x, y, given)
        for step in branch.after:
            y = y[step] if isinstance(step, int) else private.child_of(layer, step)(y)
    return x + y


def _layer_forward(layer: nn.Module, findings: _Findings, *args: Any, **kwargs: Any) -> Any:
    forward = type(layer).forward
    if not (_is_checkpointed(layer) and _private.checkpoints_in_forward(layer)):
        return _run_layer(forward, layer, findings, *args, **kwargs)
    if torch.compiler.is_compiling() or not (layer.training and torch.is_grad_enabled()):
        return forward(layer, *args, **kwargs)

    def checkpoint(stock: partial[Any], *args: Any) -> Any:
        fused = partial(_run_layer, stock.func, layer, findings, **stock.keywords)
        return getattr(layer, _private.CHECKPOINT)(fused, *args)

    return forward(with_members(layer, {_private.CHECKPOINT: checkpoint}), *args, **kwargs)


def fuse_layer(module: nn.Module) -> None:
    """Its norms must have been fused."""
    children = list(module.children())
    has_body = any(True for each in children for _ in each.children())
    if has_body and sum(map(is_norm, children)) >= 2 and not isinstance(module, PreTrainedModel):
        replace(module, "forward", _layer_forward, _Findings())
