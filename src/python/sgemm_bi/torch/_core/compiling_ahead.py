"""Compiles kernels on spare cores before their calls come, so that a first step waits for few.

A call that will have a backward pass names that pass's calls. It also shows that a model is being
trained, so the small kernels that nearly every training step runs are compiled too. With many
cores, so are the large ones that a transformer is likely to need. All of this happens only while
kernels are missing from the cache, and nothing is loaded until a call needs it.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from sgemm_bi import _c, _native
from sgemm_bi._progress import Progress, logger

# It lists calls that will follow. Only their sizes, types and alignment count.
Later = Callable[[], Iterable[_c.Call]]

# Addresses for those calls, which are far apart, and beyond any real memory.
UNALLOCATED = tuple(i << 56 for i in range(1, 11))

_COLD_SECONDS = 10.0  # after a compilation, in which more are likely
_MANY_CORES = 8  # with fewer, a wrong guess would hold up the right ones
_USUAL_FUNCTIONS = "MUL DIV RSQRT CUBE POW SILU SILU_BACKWARD LERP ADDCMUL ADDCDIV"

_queued: set[tuple[_native.Handle, tuple[str, int, int]]] = set()


def elementwise_call(function: int) -> _c.Call:
    """A function has one kernel for all types and shapes."""
    return _c.elementwise(out=_c.Operand(UNALLOCATED[0]), function=function)


@functools.cache
def _usual_calls() -> list[_c.Call]:
    """Those of norms that are written out, cross-entropy, an embedding's gradient and Adam."""
    out, x, grad, index = UNALLOCATED[:4]
    rows = functools.partial(_c.rows, out=out, x=x, rows=1024, length=4096)
    return [
        rows(operation=_c.ROW_MEAN),
        rows(operation=_c.ROW_LOG_SOFTMAX),
        _c.rows_backward(
            out=out, x=x, grad=grad, rows=1024, length=4096, operation=_c.ROW_LOG_SOFTMAX
        ),
        *(rows(rows=1, inner=1024, dtype=each, out_dtype=each) for each in (_c.F32, _c.BF16)),
        *(elementwise_call(getattr(_c, f"FUNCTION_{name}")) for name in _USUAL_FUNCTIONS.split()),
        _c.scatter_add(out=out, x=x, targets=grad, sources=index, out_rows=8, count=8, width=8),
    ]


def other_fused_calls(dtype: int) -> list[_c.Call]:
    """Those of a prepared model that has a fused norm: RoPE, SwiGLU and the loss."""
    a, b, c, d, e, f = UNALLOCATED[:6]
    gate = {"gate": a, "up": b, "rows": 8, "length": 1024, "dtype": dtype}
    loss = {
        "logits": a,
        "tokens": b,
        "statistics": c,
        "rows": 8,
        "vocabulary": 4096,
        "dtype": dtype,
    }
    heads: dict[str, Any] = dict(
        zip(("q", "q_out", "k", "k_out", "cos", "sin"), map(_c.Heads, UNALLOCATED), strict=False)
    )
    types: dict[str, Any] = dict.fromkeys(("dtype", "out_dtype", "table_dtype"), dtype)
    return [
        _c.rope(**heads, **types, batch=1, heads=1, positions=1, head_dim=64),
        _c.gated(**gate, out=c),
        _c.gated_backward(**gate, grad=d, dgate=e, dup=f),
        _c.log_probs(**loss, out=d, temperature=1),
        _c.log_probs_backward(**loss, grad=d, dlogits=e, temperature=1),
    ]


def _cores() -> int:
    return len(os.sched_getaffinity(0))


def likely_calls(tokens: int, width: int, dtype: int, tier: int) -> Iterator[_c.Call]:
    """Those of a transformer with such a linear layer: attention, and narrower and wider layers."""
    if _cores() < _MANY_CORES:
        return
    types: dict[str, Any] = {"dtype": dtype, "tier": tier}
    sizes = {"batch": 1, "heads": 1, "key_heads": 1, "queries": tokens, "keys": tokens}
    for head_dim in 64, 128:
        strides = tokens * head_dim, tokens * head_dim, head_dim
        q, k, v, out, dq, dk, dv, dout = (_c.Heads(each, *strides) for each in UNALLOCATED[:8])
        shared: dict[str, Any] = (
            types | sizes | {"q": q, "k": k, "v": v, "out": out, "causal": True}
        )
        shared |= {"depth": head_dim, "value_depth": head_dim, "statistics": UNALLOCATED[8]}
        yield _c.attention(**shared, scale=1)
        yield _c.attention_backward(**shared, scale=1, dq=dq, dk=dk, dv=dv, dout=dout)
    operands: dict[str, Any] = dict(zip(("out", "a", "b"), UNALLOCATED, strict=False))
    gemm = functools.partial(_c.product, **types, **operands, out_dtype=dtype)
    for outputs in max(width // 4, 1), 3 * width, 32000:
        yield gemm(m=tokens, k=width, n=outputs, flags=_c.TRANSPOSE_B)
        yield gemm(m=outputs, k=tokens, n=width, flags=_c.TRANSPOSE_A)
        yield gemm(m=tokens, k=outputs, n=width)


@functools.cache
def _spare_cores() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(_cores() - 1, 1), "sgemm-bi compiler")


def _compile(engine: _native.Handle, kernel: tuple[str, int, int]) -> None:
    # At the program's end Python waits for the queue, which need not be worked off then.
    if threading.main_thread().is_alive() and _native.compile_ahead(engine, kernel):
        logger.info("compiled %s ahead of its call", kernel[0])


def _kernels_of(engine: _native.Handle, calls: Iterable[_c.Call]) -> Iterator[tuple[str, int, int]]:
    for call in calls:
        with contextlib.suppress(ValueError, RuntimeError):  # it may never be made
            yield from _native.unclaimed_kernels(engine, call)


def is_cold() -> bool:
    return time.monotonic() < Progress.last_compilation + _COLD_SECONDS


def compile_ahead(engine: _native.Handle, later: Later) -> None:
    calls = list(later())
    for kernel in _kernels_of(engine, calls and calls + _usual_calls()):
        if (engine, kernel) not in _queued and threading.main_thread().is_alive():
            _queued.add((engine, kernel))
            _spare_cores().submit(_compile, engine, kernel)
