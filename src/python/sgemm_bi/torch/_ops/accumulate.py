"""Exact sums of some parameters' gradients, as integers."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES, BadInputError, check_floating
from sgemm_bi.torch._core.launch import dense, launch

_FINISHED = "_sgemm_bi_finished"  # marks a gradient that is a sum, and no unit's


def _padded(numbers: Sequence[int]) -> tuple[int, ...]:
    return (*numbers, *(0,) * (_c.ACCUMULATE_TENSORS - len(numbers)))


def _unmark(parameter: Tensor) -> None:
    """A backward pass has added to the gradient."""
    if parameter.grad is not None:
        vars(parameter.grad).pop(_FINISHED, None)


class Words:
    """The sums of one C call's tensors, and then their bounds."""

    def __init__(self, counts: Sequence[int], device: torch.device, resolution: float) -> None:
        self.counts = counts
        self.words = torch.zeros(sum(counts) + 2 * len(counts), dtype=torch.int64, device=device)
        self.fields: dict[str, Any] = {
            "counts": _padded(counts),
            "tensors": len(counts),
            "resolution": resolution,
        }

    @property
    def bounds(self) -> Tensor:
        return self.words[-2 * len(self.counts) :: 2]

    def run(self, call: Any, grads: Sequence[int], dtypes: Sequence[int], bounds: int = 0) -> None:
        """Takes addresses. Other `bounds` may stand in for its own."""
        sums = self.words.data_ptr()
        bounds = bounds or sums + self.words.nbytes - 16 * len(grads)
        fields = self.fields | {"sums": sums, "bounds": bounds}
        launch(self.words, call(grads=_padded(grads), dtypes=_padded(dtypes), **fields))

    def run_on(self, call: Any, grads: Sequence[Tensor | None]) -> None:
        addresses = [0 if each is None else each.data_ptr() for each in grads]
        self.run(
            call, addresses, [_c.F32 if each is None else DTYPES[each.dtype] for each in grads]
        )


class Sums(Words):
    """Those of whole parameters."""

    def __init__(self, numbered: Sequence[tuple[int, Tensor]], resolution: float) -> None:
        self.numbers = [number for number, _ in numbered]
        self.parameters = [each for _, each in numbered]
        counts = [each.numel() for each in self.parameters]
        super().__init__(counts, self.parameters[0].device, resolution)
        self._hooks: list[Any] = []
        self.used = [False] * len(numbered)  # by this rank, since the last finish()

    @functools.cached_property
    def gpu(self) -> int:
        return self.words.get_device()

    def __getstate__(self) -> dict[str, Any]:
        """A copy's parameters have no hooks, and it may be loaded on another device."""
        return {name: each for name, each in vars(self).items() if name != "gpu"} | {"_hooks": []}

    def __del__(self) -> None:
        for hook in vars(self).get("_hooks", ()):
            hook.remove()

    def gradients(self) -> list[Tensor | None]:
        grads = [each.grad for each in self.parameters]
        for number, grad, count in zip(self.numbers, grads, self.counts, strict=True):
            if grad is not None and not (
                grad.layout is torch.strided
                and grad.dtype in DTYPES
                and grad.numel() == count
                and grad.get_device() == self.gpu
            ):
                check_floating(f"the gradient of parameter {number}", grad)
                raise BadInputError(self._changed(number))
        return grads

    def _changed(self, number: int) -> str:
        return f"parameter {number} has changed its device or size since the accumulator was made"

    def check_finishing(self) -> None:
        for number, each, count in zip(self.numbers, self.parameters, self.counts, strict=True):
            check_floating(f"parameter {number}", each)
            if (each.numel(), each.get_device()) != (count, self.gpu):
                raise BadInputError(self._changed(number))
            if each.grad is not None and not hasattr(each.grad, _FINISHED) and each.grad.any():
                raise BadInputError(
                    f"parameter {number} has a gradient that finish() would lose: call add() first"
                )

    def add(self, grads: Sequence[Tensor | None]) -> None:
        self.run_on(_c.accumulate, [None if each is None else dense(each) for each in grads])
        for i, grad in enumerate(grads):
            if grad is not None:
                self.parameters[i].grad, self.used[i] = None, True

    def finish(self, alone: bool) -> None:
        # Only a parameter that this rank did not use makes it wait for the others' answer.
        used = self.used if alone or all(self.used) else self.bounds.tolist()
        grads: list[Tensor | None] = []
        for each, wanted in zip(self.parameters, used, strict=True):
            each.grad, dtype = None, each.grad_dtype or each.dtype
            grads.append(each.new_empty(each.shape, dtype=dtype) if wanted else None)
        self.run_on(_c.accumulate_finish, grads)
        self.used = [False] * len(grads)
        self._hooks = self._hooks or [
            each.register_post_accumulate_grad_hook(_unmark)
            for each in self.parameters
            if each.requires_grad
        ]
        for each, grad in zip(self.parameters, grads, strict=True):
            if grad is not None:  # fused optimisers want the parameter's strides
                alike = each.is_contiguous()
                each.grad = grad if alike else torch.empty_like(each, dtype=grad.dtype).copy_(grad)
                setattr(each.grad, _FINISHED, True)
