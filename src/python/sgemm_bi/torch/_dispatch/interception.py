"""Keeps the mode's kernel in one dispatch entry, and shares that entry with other libraries."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from sgemm_bi.torch._aten.overrides import AUTOCAST, COMPOSITE, SKIPPED, below
from sgemm_bi.torch._core import private_dispatcher
from sgemm_bi.torch._dispatch.routing import Route, computed_kernel

_NUMBERS = int, float, complex

# Held while the mode changes. A signal handler or a finaliser may change it too.
switching = threading.RLock()

# A thread may have entered a removed kernel and still be waiting for the GIL.
_removed: collections.deque[object] = collections.deque(maxlen=4096)


def _as_tensor(number: complex, other: Any) -> torch.Tensor:
    """One that is promoted with `other` as the number is."""
    kind = {bool: torch.bool, int: torch.int64, float: torch.float64}.get(
        type(number), torch.cdouble
    )
    tensor, dtype = (
        torch.scalar_tensor(number, dtype=kind, device="cpu"),
        torch.result_type(other, number),
    )
    return tensor if torch.result_type(other, tensor) == dtype else tensor.to(dtype)


def _taking_numbers(stock: Callable[..., Any]) -> Callable[..., Any]:
    """A Python kernel is given the number in `x + 1`, but cannot pass it on as one."""

    def call(keys: Any, a: Any, b: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(a, _NUMBERS):
            a = _as_tensor(a, b)
        if isinstance(b, _NUMBERS):
            b = _as_tensor(b, a)
        return stock(keys, a, b, *args, **kwargs)

    return call


class Registration:
    """The kernel must pass a call on to `stock` while `settings` is None."""

    def __init__(self, operator: Any, key: str, make_kernel: KernelMaker, gated: bool) -> None:
        def missing(*args: Any, **kwargs: Any) -> None:  # as for `out_dtype` on a CPU
            raise NotImplementedError(f"PyTorch has no {operator.name()} for {key}")

        beneath = computed_kernel(operator, key)
        self.stock: Callable[..., Any] = missing if beneath is None else beneath.call_boxed
        if key in SKIPPED and not private_dispatcher.has_own_kernel(operator.name(), key):
            self.stock = partial(below, key, operator)
        elif key != COMPOSITE and private_dispatcher.starts_with_two_tensors(operator):
            self.stock = _taking_numbers(self.stock)
        self.key = key
        self.settings: Any = None
        self.plain_arguments = private_dispatcher.count_plain_arguments(operator) * (
            key != AUTOCAST
        )
        self.route = Route(operator, key, make_kernel(self), self.plain_arguments > 0, gated)

    def step_aside(self) -> None:
        """PyTorch puts the kernel back in the table when another library's is removed."""
        if switching.acquire(blocking=False):
            try:
                if self.settings is None:
                    self.route.send(to_python=False)
            finally:
                switching.release()


KernelMaker = Callable[[Registration], Callable[..., Any]]


class Interception:
    """Over one of PyTorch's compiled kernels, the registration lasts for the rest of the process.

    Over a Python kernel it ends with the mode, since that kernel's owner may remove it.
    """

    def __init__(self, operator: Any, key: str, make_kernel: KernelMaker, gated: bool) -> None:
        self.operator, self.key, self._make_kernel = operator, key, make_kernel
        self._gated = gated
        self._lasting: Registration | None = None
        self._open: Registration | None = None

    def is_displaced(self) -> bool:
        """Whether another library registered a kernel since `open`."""
        return self._open is not None and self._open.route.is_displaced()

    def open(self, settings: object) -> None:
        if self.is_displaced():
            self.close()
        if self._open is None:
            lasting = self._lasting
            if lasting is not None and not lasting.route.is_displaced():
                self._open = lasting
            else:
                self._open = Registration(self.operator, self.key, self._make_kernel, self._gated)
                self._lasting = lasting if self._open.route.covers_python_kernel else self._open
        self._open.settings = settings
        self._open.route.send(to_python=True)

    def close(self) -> None:
        registration, self._open = self._open, None
        if registration is None:
            return
        registration.settings = None
        if registration is self._lasting:
            registration.route.send(to_python=False)
        else:
            _removed.append(registration.route.kernel)
            registration.route.remove()
