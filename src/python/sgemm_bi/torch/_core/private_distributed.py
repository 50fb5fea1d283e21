"""Every use of a name that torch.distributed keeps private."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sgemm_bi.torch._core import private

REDUCE_SCATTER, FOREACH_NORM = "_reduce_scatter_base_", "_foreach_norm"

coalescing: set[Any] = set()  # groups whose backend holds collectives back, to start them together


def work_of(future: torch.futures.Future[Any]) -> Any:
    """As an operator returns it."""
    bindings: Any = torch._C._distributed_c10d
    return bindings._create_work_from_future(future).boxed()


@contextlib.contextmanager
def watching_coalescing() -> Iterator[None]:
    if not dist.is_available():
        yield
        return
    start, end = dist.ProcessGroup._start_coalescing, dist.ProcessGroup._end_coalescing

    def started(group: Any, *args: Any, **kwargs: Any) -> None:
        start(group, *args, **kwargs)
        coalescing.add(group)

    def ended(group: Any, *args: Any, **kwargs: Any) -> Any:
        coalescing.discard(group)
        return end(group, *args, **kwargs)

    with private.replaced(dist.ProcessGroup, _start_coalescing=started, _end_coalescing=ended):
        yield


@contextlib.contextmanager
def handling_dtensors(handlers: dict[Any, Any]) -> Iterator[None]:
    """Each runs its operator on DTensors."""
    from torch.distributed.tensor import DTensor

    own = DTensor._op_dispatcher._custom_op_handlers
    before = {each: own[each] for each in handlers if each in own}
    try:
        own.update(handlers)
        yield
    finally:
        for each in handlers:
            own.pop(each, None)
        own.update(before)


def drawing_dtensors_in(region: Callable[..., Any]) -> AbstractContextManager[None]:
    """Their factories then draw inside `region` of the result's spec."""
    from torch.distributed.tensor import _random

    tracker = SimpleNamespace(_distribute_region=region, distribute_region_enabled=True)
    return private.replaced(_random, _rng_tracker=tracker)


def local_part(tensor: Any) -> Tensor:
    """Of a DTensor, or all of a plain one. `to_local` takes fifty times as long."""
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def chunks_side_by_side(tensors: Sequence[Tensor], count: int) -> Tensor:
    """Row i has chunk i of each tensor's rows. Short chunks are padded with zeros."""
    return torch._chunk_cat(list(tensors), 0, count)


def scale_all(tensors: Sequence[Tensor], factor: Tensor) -> None:
    torch._foreach_mul_(list(tensors), factor)


def _groups_of(state: Any) -> list[Any]:
    """A newer FSDP2 may have several for a module."""
    groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", 0)]
    return [each for each in groups if each]


def fsdp_groups() -> list[Any]:
    """FSDP2's parameter groups, of the whole process."""
    states = getattr(
        sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {}
    )
    return list(
        dict.fromkeys(each for state in list(states.values()) for each in _groups_of(state()))
    )


def gathered_parameter(fsdp_parameter: Any) -> Any:
    """None until it is first gathered."""
    return getattr(fsdp_parameter, "_unsharded_param", None)


def before_reducing(group: Any, method: Callable[[], None]) -> None:
    """Calls a method, while its object lives, when the backward pass has that group's gradients."""
    reduce, own = group.post_backward, weakref.WeakMethod(method)

    def post_backward(*unused: Any) -> None:
        if (alive := own()) is not None:
            alive()
        reduce(*unused)

    group.post_backward = post_backward


def gather_in_types(module: nn.Module, dtypes: dict[int, torch.dtype]) -> None:
    """Makes FSDP2 cast the module's parameters with those ids, and nothing else."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    def casting(stock: Callable[[Any], None], dtype: torch.dtype | None) -> Callable[[Any], None]:
        return lambda unused: stock(MixedPrecisionPolicy(param_dtype=dtype))

    state = module._get_fsdp_state()  # type: ignore[operator]
    state._mp_policy = MixedPrecisionPolicy()
    for group in _groups_of(state):
        for each in group.fsdp_params:
            dtype = dtypes.get(id(each.sharded_param))
            each.init_dtype_attrs = casting(each.init_dtype_attrs, dtype)
        group._init_mp_dtypes()
