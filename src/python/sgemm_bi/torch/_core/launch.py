"""Runs the library's operations on tensors' memory, with PyTorch's stream and allocator."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator

import torch

from sgemm_bi import _c, _native
from sgemm_bi.engine import CPU_DEVICES, create_engine, get_cpu_arithmetic
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._core.compiling_ahead import Later, compile_ahead, is_cold

LARGEST_SINGLE = 2.0**128 - 2.0**103  # from here on, rounding to float32 gives infinity


_engines: dict[tuple[int, int], _native.Handle] = {}
_creating = threading.Lock()

_pools: dict[int, int] = {}  # by device, where the CPU is -1
_FIRST_PROCESS = os.getpid()  # OpenMP's threads do not survive a fork
os.register_at_fork(after_in_child=_pools.clear)


def engine_for(device: torch.device) -> _native.Handle:
    return _engine(device.index if device.type == "cuda" else -1)


def _engine(gpu: int) -> _native.Handle:
    key = (gpu, 0) if gpu >= 0 else (CPU_DEVICES[get_cpu_arithmetic()], torch.get_num_threads())
    if key not in _engines:
        with _creating:
            if key not in _engines:
                _engines[key] = create_engine(*key)
    return _engines[key]


@contextlib.contextmanager
def on_pytorchs_threads() -> Iterator[None]:
    """Lets the CPU engine use PyTorch's OpenMP threads, if it has any, in place of its own."""
    if os.getpid() == _FIRST_PROCESS:
        _pools[-1] = private.address_of("GOMP_parallel")
    try:
        yield
    finally:
        _pools.clear()


@functools.cache
def _allocator(gpu: int) -> Callable[[int], tuple[object, int, int]]:
    """PyTorch gives a freed block out again only in this stream's order."""

    def allocate(size: int) -> tuple[object, int, int]:
        block = torch.empty(size, dtype=torch.uint8, device=gpu)
        return block, block.data_ptr(), size

    return allocate


def is_aligned(tensor: torch.Tensor) -> bool:
    """Tensors that are mapped from a safetensors file can start at any byte."""
    return tensor.data_ptr() % tensor.itemsize == 0


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_aligned(tensor) else tensor.clone()


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a copy if it is not contiguous and aligned."""
    return aligned(tensor.contiguous())


def on_16_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Likewise, for kernels that move only whole vectors."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def single(number: float) -> float:
    """What can be packed as a float32, where a larger number is infinite."""
    return number if abs(number) < LARGEST_SINGLE else number * math.inf


def tier(dtype: int, tensor_cores: bool) -> int:
    """float32 is always on the scalar tier."""
    return _c.TIER_TENSOR if tensor_cores and dtype != _c.F32 else _c.TIER_SCALAR


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def launch(beside: torch.Tensor, call: _c.Call, later: Later | None = None) -> None:
    """Runs an operation on that tensor's device.

    `later` lists the calls of its backward pass, if it will have one. It is asked only while
    kernels are being compiled, so that theirs can be compiled ahead.
    """
    gpu = beside.get_device()
    engine, stream = _engine(gpu), private.current_stream(gpu) if gpu >= 0 else 0
    if later is not None and is_cold():
        compile_ahead(engine, later)
        later = None
    _native.run(engine, call, stream, _allocator(gpu), _pools.get(gpu, 0))
    if later is not None and is_cold():  # this was the first to compile
        compile_ahead(engine, later)


def launch_checked(beside: torch.Tensor, call: _c.Call, later: Later | None = None) -> None:
    """For a call that reads lengths or indices, which the CPU engine refuses unless they fit."""
    try:
        launch(beside, call, later)
    except ValueError as error:
        raise BadInputError(*error.args) from None
