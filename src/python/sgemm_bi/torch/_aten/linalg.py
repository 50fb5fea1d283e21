"""The mode's overrides of QR, Cholesky and LU factors, and of the solves that use them.

QR is the library's own. The others compute in float64, and round their results once.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._aten.forms import Function, every_form
from sgemm_bi.torch._aten.overrides import Override
from sgemm_bi.torch._core import private, private_dispatcher
from sgemm_bi.torch._core.checks import BadInputError, check_beside
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._ops import qr
from sgemm_bi.torch._ops.solve import factor, solve_triangular


def _check(a: Tensor, square: bool = True) -> None:
    if a.dtype not in (torch.float32, torch.float64):
        raise NotCovered(str(a.dtype)) if a.is_complex() else NotCovered()
    if a.ndim < 2 or (square and a.shape[-2] != a.shape[-1]):
        raise BadInputError(f"A is {list(a.shape)}, not a batch of {'square ' * square}matrices")


def _check_sides(a: Tensor, b: Tensor, left: bool) -> None:
    _check(a)
    check_beside("B", b, a.dtype, "A", a)
    if b.ndim < 2 or b.shape[-2 if left else -1] != a.shape[-1]:
        raise BadInputError(f"A is {list(a.shape)} and B is {list(b.shape)}, which do not fit")


def _by_columns(x: Tensor, like: Tensor) -> Tensor:
    """As LAPACK leaves it."""
    order = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    return torch.empty_permuted(x.shape, order, dtype=like.dtype, device=x.device).copy_(x)


def _with_type_check(function: Function, square: bool) -> Function:
    def run(a: Tensor, *args: Any, **kwargs: Any) -> Any:
        _check(a, square)
        return function(a, *args, **kwargs)

    return run


def _qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, ...]:
    return tuple(each.detach() for each in qr.factors(a, mode))


def _cholesky(
    a: Tensor, *, upper: bool = False, check_errors: bool = False
) -> tuple[Tensor, Tensor]:
    factors, _, info = factor(a.mT if upper else a, False)
    if check_errors:
        private.check_lapack_info(info, "linalg.cholesky_ex", a)
    return _by_columns(factors.tril_().mT if upper else factors.tril_(), a), info


def _triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    _check_sides(a, b, left)
    if left:
        return _by_columns(solve_triangular(a, b, upper, unitriangular), a)
    return _by_columns(solve_triangular(a.mT, b.mT, not upper, unitriangular).mT, a)


def _cholesky_solve(b: Tensor, a: Tensor, upper: bool = False) -> Tensor:
    _check_sides(a, b, True)
    lower = (a.mT if upper else a).double()
    return _by_columns(
        solve_triangular(lower.mT, solve_triangular(lower, b, False, False), True, False), a
    )


def _identity(a: Tensor) -> Tensor:
    return torch.eye(a.shape[-2], dtype=a.dtype, device=a.device)


def _cholesky_inverse(a: Tensor, upper: bool = False) -> Tensor:
    return _cholesky_solve(_identity(a), a, upper)


def _order_of(pivots: Tensor, rows: int) -> Tensor:
    """Row i of L U is this row of A. The swaps are composed in pairs, in few steps."""
    places = torch.arange(rows, device=pivots.device)
    order = places.expand(*pivots.shape[:-1], rows)
    at_once = max((1 << 22) // max(order.numel(), 1), 1)
    for first in range(0, pivots.shape[-1], at_once):
        other = pivots[..., first : first + at_once, None].long() - 1
        own = places[first : first + other.shape[-2], None]
        swaps = torch.where(places == own, other, torch.where(places == other, own, places))
        while (count := swaps.shape[-2]) > 1:
            pairs = swaps[..., : count - 1 : 2, :].gather(-1, swaps[..., 1::2, :])
            swaps = torch.cat([pairs, swaps[..., count - count % 2 :, :]], -2)
        order = order.gather(-1, swaps[..., 0, :])
    return order


def _solve_with(lu: Tensor, pivots: Tensor, b: Tensor, left: bool, adjoint: bool) -> Tensor:
    lu, order, b = lu.double(), _order_of(pivots, lu.shape[-1])[..., None], b if left else b.mT
    shape = (*torch.broadcast_shapes(lu.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    if left != adjoint:
        x = b.expand(shape).gather(-2, order.expand(shape))
        x = solve_triangular(lu, solve_triangular(lu, x, False, True), True, False)
    else:
        x = solve_triangular(lu.mT, solve_triangular(lu.mT, b, False, False), True, True)
        x = torch.empty_like(x).scatter_(-2, order.expand(shape), x)
    return x if left else x.mT


def _lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    if not pivot:
        raise NotCovered("no pivoting")
    lu, pivots, info = factor(a, True)
    if check_errors:
        private.check_lapack_info(info, "torch.linalg.lu_factor_ex", a)
    return _by_columns(lu, a), pivots, info


def _lu_solve(
    lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    _check_sides(lu, b, left)
    if pivots.shape != lu.shape[:-1]:
        raise BadInputError(f"LU is {list(lu.shape)}, but the pivots are {list(pivots.shape)}")
    return _by_columns(_solve_with(lu, pivots, b, left, adjoint), lu)


def _solve(
    a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False
) -> tuple[Tensor, ...]:
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    b = b[..., None] if is_vector else b
    _check_sides(a, b, left)
    lu, pivots, info = factor(a, True)
    if check_errors:
        private.check_lapack_info(info, "torch.linalg.solve_ex", a)
    x = _solve_with(lu, pivots, b, left, False)
    x = x[..., 0].to(a.dtype, copy=True) if is_vector else _by_columns(x, a)
    return x, _by_columns(lu, a), pivots, info


def _inverse(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    lu, pivots, info = factor(a, True)
    if check_errors:
        private.check_lapack_info(info, "linalg.inv_ex", a)
    return _by_columns(_solve_with(lu, pivots, _identity(a), True, False), a), info


def _determinant(logarithm: bool, a: Tensor) -> tuple[Tensor, ...]:
    lu, pivots, _ = factor(a, True)
    swaps = (pivots != torch.arange(1, a.shape[-1] + 1, device=a.device)).sum(-1)
    diagonal, sign = lu.diagonal(0, -2, -1), 1 - swaps % 2 * 2
    if logarithm:
        found = [diagonal.sign().prod(-1) * sign + 0.0, diagonal.abs().log().sum(-1)]
    else:
        found = [diagonal.prod(-1) * sign + 0.0]
    return *(each.to(a.dtype) for each in found), _by_columns(lu, a), pivots


def overrides() -> Iterator[Override]:
    solve, det, slogdet, cholesky_solve = private_dispatcher.LINALG
    of_any_shape: dict[str, Function] = {
        "linalg_qr": _qr,
        "geqrf": lambda a: tuple(each.detach() for each in qr.factor(a.detach())),
        "linalg_lu_factor_ex": _lu_factor,
    }
    of_squares: dict[str, Function] = {
        "linalg_cholesky_ex": _cholesky,
        "linalg_solve_triangular": _triangular,
        "cholesky_inverse": _cholesky_inverse,
        "linalg_lu_solve": _lu_solve,
        "linalg_inv_ex": _inverse,
        solve: _solve,
        det: lambda a: _determinant(False, a),
        slogdet: lambda a: _determinant(True, a),
    }
    for functions, square in (of_any_shape, False), (of_squares, True):
        for name, function in functions.items():
            yield from every_form(name, _with_type_check(function, square))
    yield from every_form(cholesky_solve, _cholesky_solve)
