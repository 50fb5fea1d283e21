"""Changes one module and leaves its class alone, in ways that `deepcopy` and pickle keep."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any, TypeVar, cast

import torch
from torch import nn

from sgemm_bi.torch._core import private
from sgemm_bi.transformers import _private

Function = TypeVar("Function", bound=Callable[..., Any])


def uncompiled(function: Function) -> Function:
    """For code that reads masks on the host. A compiled graph breaks there."""
    return cast(Function, torch.compiler.disable(function))


class Method(partial):  # type: ignore[type-arg]
    """A function of ours, bound to a module."""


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


def replace(module: nn.Module, name: str, function: Callable[..., Any], *options: Any) -> None:
    """`function` takes the module, the options, and then the method's arguments."""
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
    settings = {name: each for name, each in vars(module).items() if not isinstance(each, Method)}
    vars(twin).update({**settings, **vars(twin), **members})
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
