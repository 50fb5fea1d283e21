"""Changes one module and leaves its class alone, in ways that `deepcopy` and pickle keep."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import nn

from sgemm_bi.torch._core import private
from sgemm_bi.transformers import _private
from sgemm_bi.transformers.recomputation import has_hooks

Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Function) -> Function:
    """For code that reads masks on the host. A compiled graph breaks there."""
    return cast(Function, torch.compiler.disable(function))


class Bound:
    """Belongs to a module, and holds it weakly, so that `del model` frees the weights."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    @property
    def module(self) -> Any:
        module = self._module()
        if module is None:
            raise ReferenceError("a prepared model's method was called after the model was deleted")
        return module

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": self.module}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _module=weakref.ref(state["_module"]))


class Method(Bound):
    """A function of ours, which takes the module, the options, and then the method's arguments."""

    def __init__(self, function: Callable[..., Any], module: nn.Module, *options: Any) -> None:
        super().__init__(module)
        self.function, self.options = function, options

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(partial(self.function, None, *self.options))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()  # the property would take as long as the rest
        return self.function(
            self.module if module is None else module, *self.options, *args, **kwargs
        )


def _slot(module: nn.Module, name: str) -> str:
    return (
        _private.WRAPPED_FORWARD
        if name == "forward" and _private.WRAPPED_FORWARD in vars(module)
        else name
    )


def is_replaced(module: nn.Module, name: str = "forward") -> bool:
    """By us, or by another library."""
    own = vars(module).get(_slot(module, name))
    return own is not None and getattr(own, "__func__", None) is not getattr(type(module), name)


def replacement_of(module: nn.Module) -> Callable[..., Any] | None:
    """Our function, if that stands for its `forward`."""
    own = vars(module).get(_slot(module, "forward"))
    return own.function if isinstance(own, Method) else None


def is_as_it_came(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward`, or ours for that, and nothing else."""
    own = vars(module).get("forward")
    return (own is None or isinstance(own, Method)) and not has_hooks(module)


def replace(module: nn.Module, name: str, function: Callable[..., Any], *options: Any) -> None:
    setattr(module, _slot(module, name), Method(function, module, *options))


def add_pre_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    """False if the module has one of that type already."""
    is_new = all(type(each) is not type(hook) for each in private.pre_hooks_of(module))
    if is_new:
        module.register_forward_pre_hook(hook, with_kwargs=True)
    return is_new


def stand_in(module: nn.Module, **members: Any) -> Any:
    """An instance of its class with its settings and these members, but no hooks or parameters."""
    twin = object.__new__(type(module))
    nn.Module.__init__(twin)
    settings = {name: each for name, each in vars(module).items() if not isinstance(each, Bound)}
    vars(twin).update({**settings, **vars(twin), **members})
    return twin


def with_members(module: nn.Module, members: dict[str, Any]) -> Any:
    """A shallow copy, in which some plain members have other values."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **members)
    return twin


def code_of(function: Callable[..., Any]) -> CodeType:
    """Beneath any decorators. What is not written in Python gives code that does nothing."""
    code: CodeType = getattr(inspect.unwrap(function), "__code__", (lambda: None).__code__)
    return code


def parameters_of(module: nn.Module) -> list[str]:
    """Of its class's `forward`, after `self`."""
    return list(inspect.signature(type(module).forward).parameters)[1:]


def globals_of(kind: type[nn.Module]) -> dict[str, Any]:
    """Of the file that defines its `forward`."""
    return getattr(inspect.unwrap(kind.forward), "__globals__", {})


def with_globals(function: Any, /, **values: Any) -> Any:
    """A copy of a function, and of its decorators, in which some global names have other values."""
    inner, names, cells = (
        getattr(function, "__wrapped__", None),
        function.__globals__,
        function.__closure__,
    )
    if inner is None:
        # Without its module's name, Dynamo reads these and not the module's.
        names = {key: each for key, each in names.items() if key != "__name__"} | values
    else:
        changed = CellType(with_globals(inner, **values))
        cells = tuple(changed if each.cell_contents is inner else each for each in cells or ())
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
