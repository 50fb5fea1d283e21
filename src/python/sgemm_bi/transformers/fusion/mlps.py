"""Finds activations and gated MLPs by what they compute, and gives each gate one kernel."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from sgemm_bi import _c
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._ops.gated import gate_and_layer, gated
from sgemm_bi.transformers import _private
from sgemm_bi.transformers.fp8.activations import Source
from sgemm_bi.transformers.fusion.matching import agree, settings_of, suit_kernels, trial_values
from sgemm_bi.transformers.fusion.snapshots import Snapshot, has_side_effects
from sgemm_bi.transformers.linears import are_like, is_trained_eagerly, linear_of
from sgemm_bi.transformers.patching import is_as_it_came, parameters_of, replace, stand_in
from sgemm_bi.transformers.recomputation import has_hooks

_ACTIVATIONS = (
    _c.ACTIVATION_SILU,
    _c.ACTIVATION_GELU,
    _c.ACTIVATION_GELU_TANH,
    _c.ACTIVATION_GELU_NEW,
)

_activations: dict[tuple[Any, ...], int | None] = {}


def _activation_of(module: Any) -> int | None:
    if not isinstance(module, nn.Module) or any(
        True for _ in (*module.parameters(), *module.children())
    ):
        return None
    name = type(module).__name__
    if ("LU" not in name and "Activation" not in name) or len(parameters_of(module)) != 1:
        return None
    key = *settings_of(module), *(getattr(each, "__name__", "") for each in vars(module).values())
    if key not in _activations:
        theirs = functools.partial(type(module).forward, module)
        matching = (
            kind
            for kind in _ACTIVATIONS
            if all(
                agree(
                    theirs,
                    functools.partial(_activate, kind),
                    trial_values(4096, dtype=dtype).clamp(-30, 30),
                )
                for dtype in DTYPES
            )
        )
        _activations[key] = next(matching, None)
    return _activations[key]


def _activate(kind: int, x: Tensor) -> Tensor:
    y: Tensor = gated(x, None, kind, False)
    return y


def _can_activate(kind: int, x: Tensor, up: Tensor | None = None) -> bool:
    """Autocast widens the power in GPT-2's formula."""
    widens = (
        kind == _c.ACTIVATION_GELU_NEW
        and x.dtype != torch.float32
        and torch.is_autocast_enabled(x.device.type)
    )
    if x.dtype not in DTYPES or not x.ndim or widens:
        return False
    if up is None:
        return suit_kernels(x)
    return up.dtype == x.dtype and up.shape == x.shape and suit_kernels(x, up)


class _Gate:
    """A module's gated activation, as it was when it was matched."""

    def __init__(self, module: nn.Module, method: str, activation: str, kind: int) -> None:
        self.activation, self.kind, self.source = activation, kind, Source()
        self.outer, self.inner = Snapshot(module, method), Snapshot(getattr(module, activation))

    def holds(self, module: nn.Module) -> bool:
        activation = private.child_of(module, self.activation)
        return (
            self.outer.holds(module) and self.inner.holds(activation) and is_as_it_came(activation)
        )

    def of_halves(self, module: nn.Module, x: Tensor) -> Any:
        if x.shape[-1] % 2 == 0 and _can_activate(self.kind, x):
            return self.source.gate(x, None, self.kind, True)
        gate, up = x.chunk(2, -1)
        return getattr(module, self.activation)(gate) * up


def _activation_forward(
    module: nn.Module, matched: Snapshot, source: Source, kind: int, input: Tensor
) -> Any:
    return (
        source.gate(input, None, kind, False)
        if matched.holds(module) and _can_activate(kind, input)
        else type(module).forward(module, input)
    )


def is_fused_activation(module: nn.Module) -> bool:
    return getattr(module.__dict__.get("forward"), "function", None) is _activation_forward


def fused_activation_of(module: Any, x: Tensor) -> int | None:
    """Its kind, if calling it on x would only run our kernel."""
    if not is_fused_activation(module) or has_hooks(module):
        return None
    matched, _, kind = module.forward.options
    return kind if matched.holds(module) and _can_activate(kind, x) else None


def _gate_experts(module: nn.Module, gate: _Gate, x: Tensor) -> Any:
    if not gate.holds(module):
        return getattr(type(module), _private.EXPERT_GATE)(module, x)
    return gate.of_halves(module, x)


def mlp_forward(
    module: nn.Module, gate: _Gate, layers: tuple[str, ...], *args: Any, **kwargs: Any
) -> Any:
    if not gate.holds(module):
        return type(module).forward(module, *args, **kwargs)
    (x,) = (*args, *kwargs.values())
    down, first, *up = [private.child_of(module, each) for each in layers]
    gates = first(x)
    ups = up[0](x) if up else None
    can_activate = _can_activate(gate.kind, gates, ups)
    if can_activate and is_trained_eagerly(gates) and are_like(gates, ups):
        width, rest = divmod(gates.shape[-1], 1 if up else 2)
        if not rest and (linear := linear_of(down, gates, width)) and linear[1].requires_grad:
            return gate_and_layer(linear[0], (gate.kind, not up), gates, ups, *linear[1:])
    if not up:
        return down(gate.of_halves(module, gates))
    if can_activate:
        return down(gate.source.gate(gates, ups, gate.kind, False))
    return down(getattr(module, gate.activation)(gates) * ups)


class _Formula:
    """Stands for a tensor, and records what is done to it."""

    def __init__(self, *parts: Any) -> None:
        self.tree: Any = tuple(each.tree if isinstance(each, _Formula) else each for each in parts)
        self.contexts = private.open_contexts()
        if any(isinstance(each, _Formula) and each.contexts != self.contexts for each in parts):
            raise TypeError("a fused function would leave out a context such as no_grad")

    def __mul__(self, other: _Formula) -> _Formula:
        return _Formula("*", self, other)

    def chunk(self, chunks: int, dim: int) -> list[_Formula]:
        return [_Formula((i, chunks, dim), self) for i in range(chunks)]


@torch.enable_grad()
def _formula_of(module: nn.Module, method: str) -> Any:
    if has_side_effects(type(module), method):
        return None
    children = {name: functools.partial(_Formula, name) for name, _ in module.named_children()}
    try:
        trees = {
            getattr(type(module), method)(
                stand_in(module, training=training, **children), _Formula()
            ).tree
            for training in (False, True)
        }
    except Exception:  # it does something else
        return None
    return trees.pop() if len(trees) == 1 else None


def _gate_in(product: Any) -> tuple[str, Any, Any] | None:
    """The activation's name, and the trees of the gate and of `up`, or of their whole and None."""
    match product:
        case ("*", (str(name), ((0, 2, -1), whole)), ((1, 2, -1), same)) | (
            "*",
            ((1, 2, -1), same),
            (str(name), ((0, 2, -1), whole)),
        ) if whole == same:
            return name, whole, None
        case ("*", (str(name), (str(), ()) as gate), (str(), ()) as up) | (
            "*",
            (str(), ()) as up,
            (str(name), (str(), ()) as gate),
        ):
            return name, gate, up
    return None


def fuse_mlp(module: nn.Module) -> None:
    match _formula_of(module, "forward"):
        case (str(down), product):
            match _gate_in(product):
                case (name, (str(gate), ()), up) if (
                    kind := _activation_of(getattr(module, name))
                ) is not None:
                    replace(
                        module,
                        "forward",
                        mlp_forward,
                        _Gate(module, "forward", name, kind),
                        (down, gate, *(up or ())[:1]),
                    )


def fuse_experts(module: nn.Module) -> None:
    match _gate_in(_formula_of(module, _private.EXPERT_GATE)):
        case (name, (), None) if (kind := _activation_of(getattr(module, name))) is not None:
            replace(
                module,
                _private.EXPERT_GATE,
                _gate_experts,
                _Gate(module, _private.EXPERT_GATE, name, kind),
            )


def fuse_activation(module: nn.Module) -> bool:
    """Whether it is GPT-2's GELU. The other activations are one kernel already."""
    fuses = _activation_of(module) == _c.ACTIVATION_GELU_NEW
    if fuses:
        replace(
            module,
            "forward",
            _activation_forward,
            Snapshot(module),
            Source(),
            _c.ACTIVATION_GELU_NEW,
        )
    return fuses
