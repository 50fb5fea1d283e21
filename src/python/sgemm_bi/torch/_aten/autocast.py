"""Makes the CPU's autocast choose the types that CUDA's chooses."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._aten.overrides import AUTOCAST, Override, below_autocast, find_operator
from sgemm_bi.torch._core import private, private_dispatcher
from sgemm_bi.torch._core.settings import Settings

# Of the operators that only CUDA's autocast knows. All others run in float32.
_NARROWED = re.compile(r"addmv|addr|mv|chain_matmul|linalg_multi_dot|einsum|_?convolution|\w+_cell")
_WIDEST = re.compile(r"addcdiv|addcmul|atan2|bilinear|cross|v?dot|index_put|scatter_add|tensordot")
_TOLD_FLOAT32 = re.compile(r"(log_)?softmax|cumprod|(cum)?sum|linalg_(matrix|vector)_norm")


def _is_eligible(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and value.is_cpu
        and value.is_floating_point()
        and value.dtype != torch.float64
    )


def _run_in(dtype: torch.dtype, operator: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = private.tree_map_only(
        Tensor, lambda each: each.to(dtype) if _is_eligible(each) else each, (args, kwargs)
    )
    with private_dispatcher.without_cpu_autocast():
        return operator(*args, **kwargs)


def _narrowed(operator: Any, settings: Settings, *args: Any, **kwargs: Any) -> Any:
    return _run_in(torch.get_autocast_dtype("cpu"), operator, args, kwargs)


def _widened(operator: Any, settings: Settings, *args: Any, **kwargs: Any) -> Any:
    return _run_in(torch.float32, operator, args, kwargs)


def _widest(operator: Any, settings: Settings, *args: Any, **kwargs: Any) -> Any:
    wide = any(
        _is_eligible(each) and each.dtype == torch.float32 for each in private.tree_leaves(args)
    )
    return (_widened if wide else _narrowed)(operator, settings, *args, **kwargs)


def _told_float32(operator: Any, settings: Settings, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if _is_eligible(x) and not any(isinstance(each, torch.dtype) for each in args):
        kwargs["dtype"] = kwargs.get("dtype") or torch.float32
    with private_dispatcher.without_cpu_autocast():
        return operator(x, *args, **kwargs)


def _untouched(operator: Any, settings: Settings, keys: Any, *args: Any, **kwargs: Any) -> Any:
    return below_autocast(operator, keys, *args, **kwargs)


def overrides() -> Iterator[Override]:
    policies = (_NARROWED, _narrowed), (_WIDEST, _widest), (_TOLD_FLOAT32, _told_float32)
    for name in private_dispatcher.operator_names():
        on_cpu, on_cuda = (
            private_dispatcher.has_own_kernel(name, key) for key in (AUTOCAST, "AutocastCUDA")
        )
        if name == "aten::grid_sampler":  # which both know, with other rules
            yield Override(name, partial(_widest, find_operator(name)), keys=(AUTOCAST,))
        if on_cpu == on_cuda or not name.startswith("aten::"):
            continue
        packet, operator = name.removeprefix("aten::").partition(".")[0], find_operator(name)
        if on_cpu:
            yield Override(name, partial(_untouched, operator), keys=(AUTOCAST,), with_keys=True)
        else:
            run = next((run for names, run in policies if names.fullmatch(packet)), _widened)
            yield Override(name, partial(run, operator), keys=(AUTOCAST,))
