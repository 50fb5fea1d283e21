"""Records the tensors that go into and out of a model's modules, or one module's operators."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from sgemm_bi.torch._core.private import TorchDispatchMode, tree_leaves

Call = tuple[str, int]  # the name of a module or an operator, and the number of its call
# Inputs and outputs, in the order in which the calls end. So a module follows its children.
Tensors = dict[object, Tensor]  # by their places among arguments or results
Calls = dict[Call, tuple[Tensors, Tensors]]


def tensors_in(tree: Any) -> list[Tensor]:
    return [item for item in tree_leaves(tree) if isinstance(item, Tensor)]


def _copies(values: Any, named: Any = None) -> Tensors:
    """Without this package's stand-ins for masks and weights, which a copy would expand."""
    return {
        (place, i): each.to("cpu", copy=True)
        for place, tree in (*enumerate(values), *(named or {}).items())
        for i, each in enumerate(tensors_in(tree))
        if not type(each).__module__.startswith("sgemm_bi")
    }


@contextlib.contextmanager
def _hooked(
    model: nn.Module, start: Callable[..., None], end: Callable[..., None]
) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(
                module.register_forward_pre_hook(partial(start, name), with_kwargs=True)
            )
            hooks.enter_context(module.register_forward_hook(partial(end, name)))
        yield


@contextlib.contextmanager
def modules_of(model: nn.Module) -> Iterator[Calls]:
    calls: Calls = {}
    counts: Counter[str] = Counter()
    started: list[Tensors] = []

    def start(name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        started.append(_copies(args, kwargs))

    def end(name: str, module: nn.Module, args: Any, output: Any) -> None:
        counts[name] += 1
        calls[name, counts[name]] = started.pop(), _copies([output])

    with _hooked(model, start, end):
        yield calls


@contextlib.contextmanager
def operators_of(model: nn.Module, wanted: Call) -> Iterator[Calls]:
    """Those that this call of a module runs itself, and not through its children."""
    calls: Calls = {}
    counts: Counter[str] = Counter()
    running: list[Call] = []

    def start(name: str, *_: Any) -> None:
        counts[name] += 1
        running.append((name, counts[name]))

    def end(*_: Any) -> None:
        running.pop()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(
            self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            name = operator.name()
            if running[-1:] != [wanted] or operator.is_view or "empty" in name:
                return operator(*args, **kwargs or {})
            inputs, result = _copies(args, kwargs), operator(*args, **kwargs or {})
            counts[name] += 1
            calls[name, counts[name]] = inputs, _copies([result])
            return result

    with _hooked(model, start, end), Recorder():  # type: ignore[no-untyped-call]
        yield calls
