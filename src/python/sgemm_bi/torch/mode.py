"""The switch that makes an unchanged model batch-invariant."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from sgemm_bi import _c
from sgemm_bi.engine import get_cpu_arithmetic, set_cpu_arithmetic
from sgemm_bi.torch._core import private, private_dispatcher
from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._core.reports import FLUSHING, MODEL_LIMITS, report_other_overrides
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._dispatch.installation import Installation
from sgemm_bi.torch._dispatch.interception import switching
from sgemm_bi.torch._dispatch.subnormals import check_subnormals


@dataclass(eq=False)
class _Block:
    settings: Settings | None
    thread: threading.Thread | None = None


# One state for the process, because backward passes run on threads of their own. The first block
# stands for what lies outside all blocks, and the last one's settings hold.
_blocks = [_Block(None)]
_applied: Settings | None = None
_installation = Installation()


def current_settings() -> Settings | None:
    return _applied


def _operator_name(given: object) -> str:
    """From "convolution", "aten::convolution", "aten.convolution" or one of `torch.ops`."""
    name = str(given).partition(" (")[0]  # a key of uncovered_operations() also has a reason
    if "::" not in name:
        qualified = not isinstance(given, str) or name.startswith("aten.")
        name = name.replace(".", "::", 1) if qualified else f"aten::{name}"
    name = name.removesuffix(".default")
    if name not in (*MODEL_LIMITS, FLUSHING) and not any(
        name in (each, each.partition(".")[0]) for each in private_dispatcher.operator_names()
    ):
        raise BadInputError(f"allow has {given!r}, which is no operator of PyTorch's")
    return name


def _settings(strict: bool, tensor_cores: bool, contract: int, allow: Iterable[object]) -> Settings:
    if type(contract) is int and contract == 1:
        raise BadInputError(
            "contract is 1, which sgemm-bi 0.3 removed. Leave the argument out and pin your "
            "digests afresh, or replay the run on sgemm-bi 0.2"
        )
    if type(contract) is not int or contract != _c.CONTRACT:
        raise BadInputError(f"contract is {contract!r}, not {_c.CONTRACT}")
    names = map(_operator_name, [allow] if isinstance(allow, str) else allow)
    return Settings(strict, tensor_cores, tuple(sorted(names)))


class _Inheritance:
    """Unpickling it turns the mode on in a spawned worker, as a forked one would find it."""

    def __reduce__(self) -> tuple[Any, ...]:
        if _applied is None:
            return bool, ()  # which imports nothing there
        return _inherit, (_applied, get_cpu_arithmetic())


def _inherit(settings: Settings, arithmetic: str) -> _Inheritance:
    set_cpu_arithmetic(arithmetic)
    _change_own_block(settings)
    return _Inheritance()


def _follow_newest_block() -> None:
    global _applied
    settings = _blocks[-1].settings
    if settings != _applied:
        _applied = settings  # first, so that leaving the block undoes what an error cut short
        private.inherit_in_workers(__name__, _Inheritance())
        report_other_overrides(_installation.apply(settings))


def _change_own_block(settings: Settings | None) -> None:
    with switching:
        threads = (None, threading.current_thread())
        next(block for block in reversed(_blocks) if block.thread in threads).settings = settings
        _follow_newest_block()


def enable_batch_invariant_mode(
    *,
    strict: bool = True,
    tensor_cores: bool = True,
    contract: int = 2,
    allow: Iterable[object] = (),
) -> None:
    """Turns the mode on until it is turned off. See `set_batch_invariant_mode`."""
    settings = _settings(strict, tensor_cores, contract, allow)
    check_subnormals(settings)
    _change_own_block(settings)


def disable_batch_invariant_mode() -> None:
    """Gives PyTorch its own kernels back, once no other thread has a block open."""
    _change_own_block(None)


def is_batch_invariant_mode_enabled() -> bool:
    return _applied is not None


@contextlib.contextmanager
def set_batch_invariant_mode(
    enabled: bool = True,
    *,
    strict: bool = True,
    tensor_cores: bool = True,
    contract: int = 2,
    allow: Iterable[object] = (),
) -> Iterator[None]:
    """For a block, makes PyTorch's results independent of the batch, the run and the device.

    Every operator then runs here in a written order, is exact already, or is reported. A report
    raises `UncoveredError`. Without `strict`, PyTorch runs the operator, it warns once, and
    `uncovered_operations` counts it. `allow` does that for some operators and their gradients.

    Without `tensor_cores`, 16-bit products use the scalar tier, which gives the same bits on every
    GPU. float32 always does. `contract` pins the bits: a release without that contract raises.

    The mode holds on every thread. Of the blocks that are open, the newest one's settings hold.
    """
    settings = _settings(strict, tensor_cores, contract, allow)
    if enabled:
        check_subnormals(settings)
    block = _Block(settings if enabled else None, threading.current_thread())
    try:
        with switching:
            _blocks.append(block)
            _follow_newest_block()
        yield
    finally:
        with switching:
            _blocks.remove(block)
            _follow_newest_block()
