"""What the ranks tell each other, and a view of the accelerator in which there are no others."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch.distributed as dist

Value = TypeVar("Value")


def are_several() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def from_each(mine: Value) -> list[Value]:
    found = [mine] * (dist.get_world_size() if are_several() else 1)
    if are_several():
        dist.all_gather_object(found, mine)
    return found


def joined(mine: list[Value]) -> list[Value]:
    return [each for part in from_each(mine) for each in part]


@contextlib.contextmanager
def shadowing(owner: object, **members: object) -> Iterator[None]:
    """Gives an instance those attributes for a block, and leaves no trace."""
    own = vars(owner)
    before = {name: own[name] for name in members if name in own}
    own.update(members)
    try:
        yield
    finally:
        for name in members:
            own.pop(name, None)
        own.update(before)


class _Alone:
    num_processes, process_index = 1, 0

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def gather(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor

    gather_for_metrics = pad_across_processes = reduce = gather


def alone(trainer: Any) -> AbstractContextManager[None]:
    """The trainer then treats a unit as one process treats a whole batch."""
    return shadowing(
        trainer, accelerator=_Alone(trainer.accelerator), current_gradient_accumulation_steps=1
    )
