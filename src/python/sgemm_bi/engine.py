"""Engines, and a layer's GEMMs on raw pointers. None of this needs PyTorch."""

from __future__ import annotations

import operator
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from sgemm_bi import _c, _native
from sgemm_bi._progress import Progress

CPU_DEVICES = {
    "hopper": _c.DEVICE_CPU,
    "ampere": _c.DEVICE_CPU_AMPERE,
    "blackwell": _c.DEVICE_CPU_BLACKWELL,
}
_DTYPES = {
    **dict.fromkeys(("float32", "f32"), _c.F32),
    **dict.fromkeys(("bfloat16", "bf16"), _c.BF16),
    **dict.fromkeys(("float16", "f16", "half"), _c.F16),
}

_cpu_arithmetic = "hopper"


def set_cpu_arithmetic(family: str) -> None:
    """Picks the tensor cores that the CPU reproduces: "hopper" (sm_90 on) or "ampere".

    "blackwell" is "hopper" with the FP8 products of sm_100 and later.
    """
    global _cpu_arithmetic
    if family not in CPU_DEVICES:
        raise ValueError(f"the arithmetic is {family!r}, not 'hopper', 'ampere' or 'blackwell'")
    _cpu_arithmetic = family
    _native.forget_calls()


def get_cpu_arithmetic() -> str:
    """What `set_cpu_arithmetic` chose; at first "hopper"."""
    return _cpu_arithmetic


def create_engine(device: int, threads: int = 0) -> _native.Handle:
    """Makes a native engine. If the library finds no NVRTC, this looks along `sys.path` too."""
    try:
        return _native.create(device, threads, None, Progress())
    except RuntimeError as error:
        if "found no usable NVRTC" not in str(error) or os.environ.get("SGB_NVRTC"):
            raise
        missing = error
    for root in sys.path:
        for library in sorted(Path(root).glob("nvidia/cu*/lib/libnvrtc.so.*"), reverse=True):
            try:
                return _native.create(device, threads, str(library), Progress())
            except RuntimeError as error:
                missing = error
    raise RuntimeError(
        "sgemm-bi needs NVRTC to use a GPU. Install a CUDA build of PyTorch, or the extra "
        "sgemm-bi[nvrtc] (pip install nvidia-cuda-nvrtc-cu12), or make the bundled build "
        f"(pip install . -Csetup-args=-Dnvrtc=static). The search said: {missing}"
    )


def _unsigned(name: str, value: int) -> int:
    if not 0 <= operator.index(value) < 1 << 64:
        raise ValueError(f"{name} is {value}, outside 0 to 2^64 - 1")
    return operator.index(value)


class Engine:
    """A linear layer's three GEMMs on contiguous row-major memory that you own.

    `device` is a GPU's number, or "cpu" for host pointers. `dims` is always the layer's (M, K, N),
    and `dtype` is "float32", "bfloat16" or "float16", or for short "f32", "bf16", "f16" or "half".
    float32 ignores `tensor_cores`. `stream` is a CUDA stream's handle, where 0 is the default
    stream. `workspace` is the address and size of spare memory, which makes some shapes faster and
    changes no bits.
    """

    def __init__(self, device: int | str = 0) -> None:
        if isinstance(device, str):
            if device != "cpu":
                raise ValueError(f"device is {device!r}, not a GPU's number or 'cpu'")
            device = CPU_DEVICES[_cpu_arithmetic]
        self._handle = create_engine(device)

    def forward(
        self,
        ptrs: Sequence[int | None],
        dims: Sequence[int],
        dtype: str,
        stream: int,
        tensor_cores: bool = False,
        *,
        workspace: tuple[int, int] | None = None,
    ) -> None:
        """Y = X W + bias, for `ptrs` of (Y[M,N], X[M,K], W[K,N], float32 bias[N] or None)."""
        self._run(_c.FORWARD, ptrs, dims, dtype, stream, tensor_cores, workspace)

    def backward_dw(
        self,
        ptrs: Sequence[int],
        dims: Sequence[int],
        dtype: str,
        stream: int,
        tensor_cores: bool = False,
        *,
        workspace: tuple[int, int] | None = None,
    ) -> None:
        """dW += X^T dY, for `ptrs` of (float32 dW[K,N], dY[M,N], X[M,K])."""
        self._run(_c.BACKWARD_DW, ptrs, dims, dtype, stream, tensor_cores, workspace)

    def backward_dx(
        self,
        ptrs: Sequence[int],
        dims: Sequence[int],
        dtype: str,
        stream: int,
        tensor_cores: bool = False,
        *,
        workspace: tuple[int, int] | None = None,
    ) -> None:
        """dX = dY W^T, for `ptrs` of (dX[M,K], dY[M,N], W[K,N])."""
        self._run(_c.BACKWARD_DX, ptrs, dims, dtype, stream, tensor_cores, workspace)

    def presize_upcast_scratch(self, a_elems: int, b_elems: int, c_elems: int) -> None:
        """Checks its arguments and does nothing more: no call needs such scratch."""
        for name, count in (("a_elems", a_elems), ("b_elems", b_elems), ("c_elems", c_elems)):
            _unsigned(name, count)

    def synchronize(self) -> None:
        """Waits for all work on the engine's GPU, on whichever stream."""
        _native.synchronize(self._handle)

    def _run(
        self,
        operation: int,
        ptrs: Sequence[int | None],
        dims: Sequence[int],
        dtype: str,
        stream: int,
        tensor_cores: bool,
        workspace: tuple[int, int] | None,
    ) -> None:
        count = 4 if operation == _c.FORWARD else 3
        if len(ptrs) != count or len(dims) != 3:
            raise ValueError(
                f"ptrs has {len(ptrs)} items and dims {len(dims)}, but they need {count} and 3"
            )
        if dtype not in _DTYPES:
            raise ValueError(f"dtype is {dtype!r}, not one of {list(_DTYPES)}")
        out, a, b, bias = (_unsigned("a pointer", address or 0) for address in (*ptrs, 0)[:4])
        m, k, n = dims
        tier = int(tensor_cores and _DTYPES[dtype] != _c.F32)
        product = _native.layer(operation, tier, (out, a, b, bias), (m, k, n), _DTYPES[dtype])
        allocate = None if workspace is None else lambda _: (None, *workspace)
        _native.run(self._handle, ("product", product), _unsigned("stream", stream), allocate)
