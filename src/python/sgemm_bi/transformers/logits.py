"""Logits that are computed only if somebody reads them, so that a loss need not hold them all."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import DTYPES, needs_gradient
from sgemm_bi.torch._core.launch import dense
from sgemm_bi.torch._ops.dense import as_matrix
from sgemm_bi.torch._ops.layers import Linear
from sgemm_bi.torch._ops.lm_head import Head
from sgemm_bi.torch.mode import current_settings
from sgemm_bi.transformers.linears import is_untouched
from sgemm_bi.transformers.masks import DESCRIBING, name_of
from sgemm_bi.transformers.patterns import is_capturing

LEAST_BYTES = 256 << 20  # of logits that are worth deferring

_ABOUT_GRADIENTS = {"register_hook", "retain_grad", "retains_grad", "grad", "backward"}


@dataclass
class Use:
    """What became of one call's logits."""

    is_read: bool = False


class Habits:
    """What a model's caller did last, and will probably do again. No bit depends on them."""

    def __init__(self) -> None:
        self.uses = {False: Use(), True: Use()}  # without gradients, and with them
        self.gradients = 1.0, 1.0  # that the last two losses got

    def note(self, grad: Tensor | None) -> None:
        if grad is not None:
            self.gradients = self.gradients[1], grad.item()

    def gradient(self) -> float | None:
        return self.gradients[0] if self.gradients[0] == self.gradients[1] else None


class Source:
    """Lives for as long as anybody could still read the logits."""

    def __init__(self, head: Head, habits: Habits) -> None:
        self.head: Head | None = head  # with its history during the model's call, and then without
        self.values: Tensor | None = None
        self.vocabulary, self.is_outlived = len(head.weight), False
        self.habits, self.use, trains = habits, Use(), needs_gradient(*head[:2])
        self.by_pieces = head.gains_by_pieces() and not habits.uses[trains].is_read
        habits.uses[trains] = self.use

    def computed(self) -> Tensor:
        if self.values is None:
            assert self.head is not None
            with torch.no_grad():
                self.values = self.head.logits()
        return self.values

    def unpadded(self) -> Tensor:
        return self.computed()[:, : self.vocabulary].contiguous()

    def outlive_call(self) -> None:
        """The caller may change the weight or the hidden states before it reads the logits."""
        head, self.head, self.is_outlived = self.head, None, True
        if head and self.values is None:
            hidden, weight = (each.detach().clone() for each in head[:2])
            self.head = Head(hidden, weight, head.tensor_cores)


class LazyLogits(Tensor):
    """They have their own place in autograd's graph, but no memory until they are read."""

    source: Source
    unwidened: LazyLogits | None  # those that `float()` made these of
    filled: Tensor | None

    @classmethod
    def of(
        cls,
        source: Source,
        shape: tuple[int, ...],
        like: Tensor,
        unwidened: LazyLogits | None = None,
    ) -> LazyLogits:
        logits: LazyLogits = private.hollow_tensor(
            cls, shape, like.dtype if unwidened is None else torch.float32, like.device
        )
        logits.source, logits.unwidened, logits.filled = source, unwidened, None
        return logits

    def widened(self) -> Any:
        make = partial(self.of, self.source, self.shape, self, self)
        return self if self.dtype == torch.float32 else _pass_gradient(self, make)

    def expect_reading(self) -> None:
        self.source.use.is_read = True

    def read(self) -> Tensor:
        if self.filled is None:
            self.expect_reading()
            with torch.inference_mode(False), private.no_subclass_functions():
                values = (
                    self.source.unpadded().view(self.shape)
                    if self.unwidened is None
                    else self.unwidened.read().float()
                )
                self.filled = _pass_gradient(self, values.detach)
        return self.filled

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, name_of(function)
        with private.no_subclass_functions():
            if name == "float" and len(args) == 1 and not kwargs and args[0].filled is None:
                return args[0].widened()
            if name in _ABOUT_GRADIENTS and not _is_fsdps_hook(args[-1]):
                private.tree_map_only(cls, cls.expect_reading, (args, kwargs))
            if name in DESCRIBING or name in _ABOUT_GRADIENTS:
                return function(*args, **kwargs)
            args, kwargs = private.tree_map_only(cls, cls.read, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = private.tree_map_only(cls, lambda x: x.read().detach(), (args, kwargs or {}))
        return function(*args, **kwargs)


def _is_fsdps_hook(argument: object) -> bool:
    return getattr(argument, "__module__", "").startswith("torch.distributed")


class _PassGradient(torch.autograd.Function):
    """Gives what `make` does, with the gradient of x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, make: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return grad, None


class _Deferred(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, tensor_cores: bool, make: Callable[[], Tensor]
    ) -> Tensor:
        ctx.layer = Linear(tensor_cores)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden if ctx.needs_input_grad[1] else None, weight)
        return make()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return (None,) * 4
        (hidden, weight), grad, needs = ctx.saved_tensors, as_matrix(grad), ctx.needs_input_grad
        if torch.is_grad_enabled():
            return grad @ weight, grad.t() @ hidden if needs[1] else None, None, None
        dweight = ctx.layer.weight_gradient(grad, hidden) if needs[1] else None
        return ctx.layer.input_gradient(grad, weight) if needs[0] else None, dweight, None, None


_pass_gradient, _deferred = private.plain_apply(_PassGradient), private.plain_apply(_Deferred)

private.hide_subclass_from_dynamo(LazyLogits)

_call: ContextVar[tuple[Habits, list[weakref.ref[Source]]]] = ContextVar("call")


def _head_of(x: Tensor, weight: Tensor) -> Head | None:
    """With both as autocast would pass them on."""
    settings, device = current_settings(), x.device.type
    if not (
        settings
        and private.are_plain(x, weight)
        and device in ("cuda", "cpu")
        and x.device == weight.device
        and {x.dtype, weight.dtype} <= DTYPES.keys()
        and x.ndim > 1
        and x.shape[-1:] == weight.shape[1:]
        and not (private.is_transforming() or private.hooks_saved_tensors() or is_capturing(x))
    ):
        return None
    casts = torch.is_autocast_enabled(device)
    dtype = torch.get_autocast_dtype(device) if casts else x.dtype
    if not x.numel() or x.numel() // x.shape[-1] * len(weight) * dtype.itemsize < LEAST_BYTES:
        return None
    if casts and weight.dtype != dtype:
        weight = private.cast_by_autocast(weight) if needs_gradient(weight) else weight.to(dtype)
    return (
        Head(dense(as_matrix(x.to(dtype))), weight, settings.tensor_cores)
        if weight.dtype == dtype
        else None
    )


def _head_forward(module: nn.Linear, input: Tensor) -> Any:
    call = None if torch.compiler.is_compiling() else _call.get(None)
    if not (call and (head := _head_of(input, module.weight))):
        return type(module).forward(module, input)
    source = Source(head, call[0])
    call[1].append(weakref.ref(source))
    return _deferred(
        *head, partial(LazyLogits.of, source, (*input.shape[:-1], len(head.weight)), head.weight)
    )


@contextlib.contextmanager
def deferred(model: Any, habits: Habits) -> Iterator[None]:
    """Makes the model's LM head give lazy logits, if it is a plain one and they are many."""
    head = model.get_output_embeddings()
    if not is_untouched(head, nn.Linear) or head.bias is not None:
        yield
        return
    sources: list[weakref.ref[Source]] = []
    token, head.__dict__["forward"] = _call.set((habits, sources)), partial(_head_forward, head)
    try:
        yield
    finally:
        head.__dict__.pop("forward", None)
        _call.reset(token)
    for each in sources:
        if (source := each()) is not None:
            source.outlive_call()
