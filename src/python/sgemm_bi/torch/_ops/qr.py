"""Householder QR on tensors, and its derivatives."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.cached_calls import do_not_cache
from sgemm_bi.torch._core.checks import BadInputError, check_beside, check_device
from sgemm_bi.torch._core.custom_ops import quick_op
from sgemm_bi.torch._core.launch import dense, launch

_DTYPES = {torch.float32: _c.F32, torch.float64: _c.F64}


def _check(name: str, a: Tensor) -> None:
    check_device(name, a)
    if a.dtype not in _DTYPES:
        raise BadInputError(f"{name} is {a.dtype}, not float32 or float64")
    if a.dim() < 2:
        raise BadInputError(f"{name} is {list(a.shape)}, not [..., M, N]")


def _by_columns(like: Tensor, rows: int, columns: int) -> Tensor:
    """Empty column-major matrices, one for each of `like`'s."""
    return like.new_empty((*like.shape[:-2], columns, rows)).mT


def _empty_packed(a: Tensor) -> tuple[Tensor, Tensor]:
    _check("the input", a)
    m, n = a.shape[-2:]
    return _by_columns(a, m, n), a.new_empty((*a.shape[:-2], min(m, n)))


def _geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    packed, tau = _empty_packed(a)
    do_not_cache()  # it works on a copy
    (m, n), batch = a.shape[-2:], math.prod(a.shape[:-2])
    call = _c.qr_factor(
        a=packed.copy_(a).data_ptr(),
        tau=tau.data_ptr(),
        m=m,
        n=n,
        batch=batch,
        a_stride=m * n,
        tau_stride=min(m, n),
        dtype=_DTYPES[a.dtype],
    )
    launch(a, call)
    return packed, tau


def _empty_applied(a: Tensor, tau: Tensor, other: Tensor, left: bool, transpose: bool) -> Tensor:
    _check("the input", a)
    _check("other", other)
    check_beside("tau", tau, a.dtype, "the input", a)
    check_beside("other", other, a.dtype, "the input", a)
    if (
        tau.dim() != a.dim() - 1
        or not a.shape[:-2] == tau.shape[:-1] == other.shape[:-2]
        or a.shape[-2] != other.shape[-2 if left else -1]
    ):
        raise BadInputError(
            f"the input is {list(a.shape)} and tau is {list(tau.shape)}, which cannot multiply "
            f"{list(other.shape)} from the {'left' if left else 'right'}"
        )
    if tau.shape[-1] > min(a.shape[-2:]):
        raise BadInputError(f"tau has {tau.shape[-1]} reflectors, but the input is {list(a.shape)}")
    return _by_columns(other, *other.shape[-2:])


def _ormqr(a: Tensor, tau: Tensor, other: Tensor, left: bool, transpose: bool) -> Tensor:
    c = _empty_applied(a, tau, other, left, transpose).copy_(other)
    do_not_cache()
    columns, tau = dense(a.mT), dense(tau)
    (m, n), k = c.shape[-2:], tau.shape[-1]
    call = _c.qr_apply(
        c=c.data_ptr(),
        a=columns.data_ptr(),
        tau=tau.data_ptr(),
        m=m,
        n=n,
        reflectors=k,
        batch=math.prod(c.shape[:-2]),
        c_stride=m * n,
        a_stride=a.shape[-2] * a.shape[-1],
        tau_stride=k,
        dtype=_DTYPES[c.dtype],
        flags=transpose * _c.QR_TRANSPOSE | (not left) * _c.QR_RIGHT,
    )
    launch(c, call)
    return c


def _empty_factors(a: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    _check("the input", a)
    if mode not in ("reduced", "complete", "r"):
        raise BadInputError(f"mode is {mode!r}, not 'reduced', 'complete' or 'r'")
    m, n = a.shape[-2:]
    inner = m if mode == "complete" else min(m, n)
    return a.new_empty(0) if mode == "r" else _by_columns(a, m, inner), _by_columns(a, inner, n)


def factors(a: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    q, r = _empty_factors(a, mode)
    packed, tau = _geqrf(a)
    (m, n), inner = a.shape[-2:], r.shape[-2]
    if inner > n:
        r.zero_()
    call = _c.qr_materialize(
        q=q.data_ptr() if q.numel() else 0,
        r=r.data_ptr(),
        a=packed.data_ptr(),
        tau=tau.data_ptr(),
        m=m,
        n=n,
        batch=math.prod(a.shape[:-2]),
        ldr=inner,
        q_stride=m * inner,
        r_stride=inner * n,
        a_stride=m * n,
        tau_stride=min(m, n),
        dtype=_DTYPES[a.dtype],
        full=mode == "complete",
    )
    launch(a, call)
    return q, r


def _save_factors(ctx: Any, inputs: tuple[Tensor, str], output: tuple[Tensor, Tensor]) -> None:
    ctx.mode = inputs[1]
    ctx.save_for_backward(*output)


def _split_factors(ctx: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Q, and R's square and the columns after it."""
    q, r = ctx.saved_tensors
    k, n = r.shape[-2:]
    if ctx.mode == "r" or k > n:
        raise RuntimeError(
            f"QR with mode={ctx.mode!r} and an R of {list(r.shape)} has no derivative: "
            "use mode='reduced'"
        )
    return q, r.narrow(-1, 0, k), r.narrow(-1, k, n - k)


def _qr_backward(ctx: Any, grad_q: Tensor, grad_r: Tensor) -> tuple[Tensor, None]:
    q, square, rest = _split_factors(ctx)
    grad_square, grad_rest = grad_r.split([square.shape[-1], rest.shape[-1]], -1)
    grad_q = grad_q + q @ (rest @ grad_rest.mT)
    inner = square @ grad_square.mT - grad_q.mT @ q
    scaled = grad_q + q @ (inner.tril() + inner.tril(-1).mT)
    first = torch.linalg.solve_triangular(square.mT, scaled, upper=False, left=False)
    return torch.cat([first, q @ grad_rest], -1), None


factor = quick_op("geqrf", _geqrf, _empty_packed)
apply_reflectors = quick_op("ormqr", _ormqr, _empty_applied)
_qr_op = quick_op("qr", factors, _empty_factors, _save_factors, _qr_backward)


class _EagerQr(torch.autograd.Function):
    """Adds what a custom op lacks: forward-mode derivatives and torch.func."""

    @staticmethod
    def forward(a: Tensor, mode: str) -> tuple[Tensor, Tensor]:
        q, r = factors(a, mode)
        return q.detach(), r.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _save_factors(ctx, inputs, output)
        ctx.save_for_forward(*output)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _qr_backward(ctx, *grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, Tensor]:
        q, square, rest = _split_factors(ctx)
        first, later = tangents[0].split([square.shape[-1], rest.shape[-1]], -1)
        solved = torch.linalg.solve_triangular(square, first, upper=True, left=False)
        inner = q.mT @ solved
        turn = inner.tril(-1) - inner.tril(-1).mT
        upper = inner - turn
        return solved - q @ upper, torch.cat([upper @ square, q.mT @ later - turn @ rest], -1)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> tuple[Any, tuple[int | None, int]]:
        a, mode = args
        _check("the input", a.select(in_dims[0], 0))
        return _eager_qr(a.movedim(in_dims[0], 0), mode), (None if mode == "r" else 0, 0)


_eager_qr: Callable[[Tensor, str], tuple[Tensor, Tensor]] = _EagerQr.apply


def decompose(a: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    ordinary = not torch.compiler.is_compiling() and type(a) in (Tensor, torch.nn.Parameter)
    run = _eager_qr if ordinary and not a.is_meta else _qr_op
    return run(a, mode)
