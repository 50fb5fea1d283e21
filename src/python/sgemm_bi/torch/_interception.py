"""Keeps the mode's kernel for one operator and dispatch key, and shares that place with others."""

from __future__ import annotations

import collections
import threading
import warnings
from collections.abc import Callable
from typing import Any

from sgemm_bi.torch import _private
from sgemm_bi.torch._dispatch_table import Table

COMPOSITE = "CompositeImplicitAutograd"

# Held while the mode changes. A signal handler or a finaliser may change it too.
switching = threading.RLock()

# A thread may have entered a removed kernel and still be waiting for the GIL.
_removed: collections.deque[object] = collections.deque(maxlen=4096)


def _computed_kernel(operator: Any, key: str) -> Any:
    # No library has a kernel for that key, so it shows the composite one.
    return _private.computed_kernel(operator, "PrivateUse3" if key == COMPOSITE else key)


class Registration:
    """The kernel must pass a call on to `stock` while `settings` is None."""

    def __init__(self, operator: Any, key: str, make_kernel: KernelMaker) -> None:
        def missing(*args: Any, **kwargs: Any) -> None:  # as for `out_dtype` on a CPU
            raise NotImplementedError(f"PyTorch has no {operator.name()} for {key}")

        beneath = _computed_kernel(operator, key)
        self.stock: Callable[..., Any] = missing if beneath is None else beneath.call_boxed
        self.settings: Any = None
        self.table = Table(_private.operator_handle(operator))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self.remove = _private.register_kernel(operator, key, make_kernel(self))
        self.kernel = _computed_kernel(operator, key)
        self.table.find(operator.name(), self.kernel)

    def step_aside(self) -> None:
        """PyTorch puts the kernel back in the table when another library's is removed."""
        if switching.acquire(blocking=False):
            try:
                if self.settings is None:
                    self.table.route(to_python=False)
            finally:
                switching.release()


KernelMaker = Callable[[Registration], Callable[..., Any]]


class Interception:
    """Over one of PyTorch's compiled kernels, the registration lasts for the rest of the process.

    Over a Python kernel it ends with the mode, since that kernel's owner may remove it.
    """

    def __init__(self, operator: Any, key: str, make_kernel: KernelMaker) -> None:
        self.operator, self.key, self._make_kernel = operator, key, make_kernel
        self._lasting: Registration | None = None
        self._open: Registration | None = None

    def is_displaced(self) -> bool:
        """Whether another library registered a kernel since `open`."""
        return self._open is not None and self._open.table.is_displaced()

    def open(self, settings: object) -> None:
        if self.is_displaced():
            self.close()
        if self._open is None:
            lasting = self._lasting
            if lasting is not None and not lasting.table.is_displaced():
                self._open = lasting
            else:
                self._open = Registration(self.operator, self.key, self._make_kernel)
                self._lasting = lasting if self._open.table.covers_python_kernel else self._open
        self._open.settings = settings
        self._open.table.route(to_python=True)

    def close(self) -> None:
        registration, self._open = self._open, None
        if registration is None:
            return
        registration.settings = None
        if registration is self._lasting:
            registration.table.route(to_python=False)
        else:
            _removed.append(registration.kernel)
            registration.remove()
