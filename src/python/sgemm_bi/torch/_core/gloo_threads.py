"""Lets gloo's threads finish when a program does.

After a collective has returned, the thread that ran it may still have to free its tensors. Stock
DDP's come from C++. This package's come from Python, so the thread then needs the GIL.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import time
from pathlib import Path

from torch.nn.parallel import DistributedDataParallel

_PATIENCE_SECONDS = 5


def _free_reducer_first(model: DistributedDataParallel) -> None:
    """A group's last owner joins its threads, and these two would hold the GIL as they did."""
    for name in "logger", "reducer":
        vars(model).pop(name, None)


def _is_any_awake() -> bool:
    for thread in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # it has just ended
            name, _, rest = (thread / "stat").read_bytes().rpartition(b") ")
            if name.endswith(b"(pt_gloo_runloop") and not rest.startswith(b"S"):
                return True
    return False


def _wait_until_asleep() -> None:
    """One that asks for the GIL while Python shuts down aborts the process."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _is_any_awake() and time.monotonic() < deadline:
        time.sleep(0.001)


@functools.cache
def let_them_finish() -> None:
    """This lasts, since a model is often freed after the mode is turned off."""
    DistributedDataParallel.__del__ = _free_reducer_first  # type: ignore[attr-defined]
    atexit.register(_wait_until_asleep)
