"""Finds norms, gated activations and rotary embeddings by what they compute, and fuses them.

A candidate runs on test values, and is fused only for the types in which a kernel has its bits.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sgemm_bi import _c
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.launch import DTYPES
from sgemm_bi.torch._core.reports import inside_report
from sgemm_bi.torch._core.sharded import is_sharded
from sgemm_bi.torch._ops import fused
from sgemm_bi.transformers.patching import (
    code_of,
    globals_of,
    is_replaced,
    parameters_of,
    replace,
    stand_in,
)

_ACTIVATIONS = (
    _c.ACTIVATION_SILU,
    _c.ACTIVATION_GELU,
    _c.ACTIVATION_GELU_TANH,
    _c.ACTIVATION_GELU_NEW,
)
_ROTATE = "apply_rotary_pos_emb"

Types = tuple[torch.dtype, torch.dtype]


def _values(*shape: int, dtype: torch.dtype, seed: int = 0) -> Tensor:
    """Over several binades, and without touching the caller's generator."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(2, *shape, generator=generator, dtype=torch.float32, device="cpu")
    return (values[0] * (1.5 * values[1]).exp()).to(dtype)


def _agree(theirs: Callable[..., Any], ours: Callable[..., Any], *args: Tensor) -> bool:
    with torch.no_grad(), torch.autocast("cpu", enabled=False), inside_report():
        try:
            results = [each(*map(Tensor.clone, args)) for each in (theirs, ours)]
        except Exception:  # it is something else
            return False
        first, second = (each if isinstance(each, tuple) else (each,) for each in results)
        return len(first) == len(second) and all(
            isinstance(a, Tensor) and a.dtype == b.dtype and torch.equal(a, b)
            for a, b in zip(first, second, strict=True)
        )


def _suit_kernels(first: Tensor, *rest: Tensor) -> bool:
    gpu = first.get_device()
    ordinary = (first.is_cuda or first.is_cpu) and not is_sharded(first, *rest)
    return ordinary and first.numel() > 0 and all(each.get_device() == gpu for each in rest)


def _settings(module: nn.Module) -> tuple[Any, ...]:
    """Modules with equal ones compute alike."""
    numbers = {
        name: each
        for name, each in vars(module).items()
        if isinstance(each, bool | int | float | str)
    }
    return type(module), *sorted(numbers.items())


class _Norm(NamedTuple):
    epsilon: str  # the attribute
    rounds_first: bool  # as Llama does, before the weight
    adds_one: bool  # as Gemma does, to the weight

    def run(self, module: Any, x: Tensor) -> Tensor:
        weight, rounding = module.weight, DTYPES[x.dtype] if self.rounds_first else _c.F32
        if self.rounds_first and weight.dtype != x.dtype:
            x = x.float()
        weight = weight.float() + 1.0 if self.adds_one else weight
        y: Tensor = fused.rms_norm(x, weight, getattr(module, self.epsilon), rounding)[0]
        return y


def _norm_forward(
    module: Any, form: _Norm, types: frozenset[Types], *args: Any, **kwargs: Any
) -> Any:
    (x,), weight = (*args, *kwargs.values()), module.weight
    if (
        (x.dtype, weight.dtype) in types
        and x.shape[-1:] == weight.shape
        and _suit_kernels(x, weight)
    ):
        return form.run(module, x)
    return type(module).forward(module, x)


_norms: dict[tuple[Any, ...], tuple[_Norm, frozenset[Types]]] = {}


def _match_norm(module: nn.Module, epsilon: str, width: int) -> tuple[_Norm, frozenset[Types]]:
    def matches(form: _Norm, types: Types) -> bool:
        twin = stand_in(module, weight=_values(width, dtype=types[1], seed=1))
        x = _values(1, 3 + 512 // width, width, dtype=types[0])
        x[0, 0] *= 2.0**-10  # where epsilon shows
        return _agree(
            functools.partial(type(module).forward, twin), functools.partial(form.run, twin), x
        )

    forms = _Norm(epsilon, True, False), _Norm(epsilon, False, False), _Norm(epsilon, False, True)
    form = next((each for each in forms if matches(each, (torch.bfloat16,) * 2)), forms[0])
    return form, frozenset(
        each for each in itertools.product(DTYPES, DTYPES) if matches(form, each)
    )


def _fuse_norm(module: nn.Module) -> None:
    parameters = dict(module.named_parameters())
    epsilons = [
        name for name, each in vars(module).items() if "eps" in name and isinstance(each, float)
    ]
    own = type(module).__module__.startswith("torch.")  # which the mode covers
    if (
        own
        or list(parameters) != ["weight"]
        or parameters["weight"].dim() != 1
        or len(epsilons) != 1
    ):
        return
    key = *_settings(module), (width := len(parameters["weight"]))
    if key not in _norms:
        _norms[key] = _match_norm(module, epsilons[0], width)
    if _norms[key][1]:
        replace(module, "forward", _norm_forward, *_norms[key])


_activations: dict[tuple[Any, ...], int | None] = {}


def _activation_of(module: Any) -> int | None:
    if not isinstance(module, nn.Module) or any(
        True for _ in (*module.parameters(), *module.children())
    ):
        return None
    name = type(module).__name__
    if ("LU" not in name and "Activation" not in name) or len(parameters_of(module)) != 1:
        return None
    key = *_settings(module), *(getattr(each, "__name__", "") for each in vars(module).values())
    if key not in _activations:
        theirs = functools.partial(type(module).forward, module)
        matching = (
            kind
            for kind in _ACTIVATIONS
            if all(
                _agree(
                    theirs,
                    functools.partial(_activate, kind),
                    _values(4096, dtype=dtype).clamp(-30, 30),
                )
                for dtype in DTYPES
            )
        )
        _activations[key] = next(matching, None)
    return _activations[key]


def _activate(kind: int, x: Tensor, up: Tensor | None = None, halves: bool = False) -> Tensor:
    y: Tensor = fused.gated(x, up, kind, halves)
    return y


def _can_activate(kind: int, x: Tensor, *up: Tensor) -> bool:
    """Autocast widens the power in GPT-2's formula."""
    widens = (
        kind == _c.ACTIVATION_GELU_NEW
        and x.dtype != torch.float32
        and torch.is_autocast_enabled(x.device.type)
    )
    alike = all((each.dtype, each.shape) == (x.dtype, x.shape) for each in up)
    return x.dtype in DTYPES and x.dim() > 0 and alike and not widens and _suit_kernels(x, *up)


def _activation_forward(module: nn.Module, kind: int, input: Tensor) -> Any:
    return (
        _activate(kind, input)
        if _can_activate(kind, input)
        else type(module).forward(module, input)
    )


def _gate_halves(module: nn.Module, activation: str, kind: int, x: Tensor) -> Any:
    if x.shape[-1] % 2 == 0 and _can_activate(kind, x):
        return _activate(kind, x, None, True)
    gate, up = x.chunk(2, -1)
    return getattr(module, activation)(gate) * up


def _mlp_forward(
    module: nn.Module, names: tuple[str, ...], kind: int, *args: Any, **kwargs: Any
) -> Any:
    (x,), (down, activation, gate, *up) = (*args, *kwargs.values()), names
    gates = getattr(module, gate)(x)
    if not up:
        return getattr(module, down)(_gate_halves(module, activation, kind, gates))
    ups = getattr(module, up[0])(x)
    fuses = _can_activate(kind, gates, ups)
    return getattr(module, down)(
        _activate(kind, gates, ups) if fuses else getattr(module, activation)(gates) * ups
    )


class _Formula:
    """Stands for a tensor, and records what is done to it."""

    def __init__(self, *parts: Any) -> None:
        self.tree: Any = tuple(each.tree if isinstance(each, _Formula) else each for each in parts)

    def __mul__(self, other: _Formula) -> _Formula:
        return _Formula("*", self, other)

    def chunk(self, chunks: int, dim: int) -> list[_Formula]:
        return [_Formula((i, chunks, dim), self) for i in range(chunks)]


def _formula_of(module: nn.Module, method: str) -> Any:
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


def _fuse_mlp(module: nn.Module) -> None:
    match _formula_of(module, "forward"):
        case (str(down), product):
            match _gate_in(product):
                case (name, (str(gate), ()), up) if (
                    kind := _activation_of(getattr(module, name))
                ) is not None:
                    replace(
                        module, "forward", _mlp_forward, (down, name, gate, *(up or ())[:1]), kind
                    )


def _fuse_experts(module: nn.Module) -> None:
    match _gate_in(_formula_of(module, private.EXPERT_GATE)):
        case (name, (), None) if (kind := _activation_of(getattr(module, name))) is not None:
            replace(module, private.EXPERT_GATE, _gate_halves, name, kind)


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Any:
    return fused.rope(q, k, cos, sin, torch.promote_types(q.dtype, cos.dtype), False)


def _fused_rotation(stock: Callable[..., Any]) -> Callable[..., Any] | None:
    def matches(types: Types, width: int) -> bool:
        heads = (_values(2, count, 3, 16, dtype=types[0], seed=count) for count in (4, 2))
        return _agree(
            stock,
            _rotate,
            *heads,
            *(_values(2, 3, width, dtype=types[1], seed=i).sin() for i in (0, 1)),
        )

    pairs = list(itertools.product(DTYPES, DTYPES))
    whole, partial = (
        frozenset(each for each in pairs if matches(each, width)) for width in (16, 8)
    )

    def rotate(*args: Any, **kwargs: Any) -> Any:
        if len(args) != 4 or kwargs:
            return stock(*args, **kwargs)
        q, k, cos, sin = args
        if q.dim() == k.dim() == 4 and cos.dim() == 3:
            (batch, _, positions, head_dim), width = q.shape, cos.shape[2]
            if (
                (q.dtype, cos.dtype) in (whole if width == head_dim else partial)
                and (k.dtype, sin.dtype, sin.shape) == (q.dtype, cos.dtype, cos.shape)
                and (k.shape[0], *k.shape[2:]) == (batch, positions, head_dim)
                and cos.shape[:2] in ((batch, positions), (1, positions))
                and 0 < width <= head_dim
                and not (width % 2 or cos.requires_grad or sin.requires_grad)
                and _suit_kernels(q, k, cos, sin)
            ):
                return _rotate(q, k, cos, sin)
        return stock(*args)

    return rotate if whole else None


def _with_global(function: Any, name: str, value: Any) -> Any:
    """A copy of a function, and of its decorators, in which a global name has another value."""
    inner, names, cells = (
        getattr(function, "__wrapped__", None),
        function.__globals__,
        function.__closure__,
    )
    if inner is None:
        # Without its module's name, Dynamo reads these and not the module's.
        names = {key: each for key, each in names.items() if key != "__name__"} | {name: value}
    else:
        changed = CellType(_with_global(inner, name, value))
        cells = tuple(changed if each.cell_contents is inner else each for each in cells or ())
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


_rotating: dict[type, Callable[..., Any] | None] = {}


def _rotating_forward(kind: Any) -> Callable[..., Any] | None:
    if kind not in _rotating:
        stock = globals_of(kind).get(_ROTATE)
        rotate = stock and _fused_rotation(stock)
        _rotating[kind] = rotate and _with_global(kind.forward, _ROTATE, rotate)
    return _rotating[kind]


def _attention_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return (_rotating_forward(type(module)) or type(module).forward)(module, *args, **kwargs)


def fuse(module: nn.Module) -> None:
    if hasattr(module, private.EXPERT_GATE) and not is_replaced(module, private.EXPERT_GATE):
        _fuse_experts(module)
    if is_replaced(module):
        return
    if _ROTATE in code_of(type(module).forward).co_names:
        if _rotating_forward(type(module)):
            replace(module, "forward", _attention_forward)
    elif len(parameters_of(module)) != 1:
        return
    elif any(True for _ in module.children()):
        _fuse_mlp(module)
    elif _activation_of(module) == _c.ACTIVATION_GELU_NEW:  # the others are one kernel already
        replace(module, "forward", _activation_forward, _c.ACTIVATION_GELU_NEW)
    else:
        _fuse_norm(module)
