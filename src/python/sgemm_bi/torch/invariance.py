"""Finds where a model depends on its batch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sgemm_bi.torch._launch import BadInputError
from sgemm_bi.torch._private import tree_leaves, tree_map_only

# By a module's name and the number of the call: the tensors of its inputs and of its outputs.
Calls = dict[tuple[str, int], tuple[list[Tensor], list[Tensor]]]


@dataclass(frozen=True)
class Difference:
    """A module that got the same inputs for a sample, alone and in the batch, and differed."""

    module: str  # as in named_modules(), so "" for the model itself
    kind: str
    sample: int
    largest: float

    def __str__(self) -> str:
        return (
            f"{self.module or 'the model itself'} ({self.kind}) differs by up to "
            f"{self.largest:.3g} between sample {self.sample} alone and in the batch"
        )


def _tensors(tree: Any) -> list[Tensor]:
    return [item for item in tree_leaves(tree) if isinstance(item, Tensor)]


def _record(model: nn.Module, inputs: Any) -> Calls:
    """In the order in which the calls end, so a module follows its children."""
    calls: Calls = {}
    counts: Counter[str] = Counter()
    started: list[list[Tensor]] = []

    def copies(tree: Any) -> list[Tensor]:
        return [item.to("cpu", copy=True) for item in _tensors(tree)]

    def start(module: nn.Module, args: Any, kwargs: Any) -> None:
        started.append(copies((args, kwargs)))

    def end(name: str, module: nn.Module, args: Any, output: Any) -> None:
        counts[name] += 1
        calls[name, counts[name]] = started.pop(), copies(output)

    hooks = []
    for name, module in model.named_modules():
        hooks += [
            module.register_forward_pre_hook(start, with_kwargs=True),
            module.register_forward_hook(partial(end, name)),
        ]
    try:
        inputs = tree_map_only(Tensor, Tensor.clone, inputs)
        if isinstance(inputs, Mapping):
            model(**inputs)
        else:
            model(*(inputs if isinstance(inputs, (tuple, list)) else [inputs]))
    finally:
        for hook in hooks:
            hook.remove()
    return calls


def _distance(alone: Tensor, together: Tensor, sample: int, size: int) -> float | None:
    """0 for equal bytes, and None if the sample has no rows of its own in `together`."""
    if alone.dim() == 0 or alone.shape[1:] != together.shape[1:] or together.dim() == 0:
        return None
    if len(together) == size * len(alone):
        together = together[sample * len(alone) :][: len(alone)]
    if (together.shape, together.dtype) != (alone.shape, alone.dtype):
        return None
    if torch.equal(*(item.flatten().clone().view(torch.uint8) for item in (alone, together))):
        return 0.0
    apart = (alone.double() - together.double()).abs().nan_to_num(0, torch.inf)
    return max(float(apart.max()), 5e-324)


def _first_difference(
    model: nn.Module, alone: Calls, together: Calls, sample: int, size: int
) -> Difference | None:
    for call, ours in alone.items():
        inputs, outputs = (
            [_distance(*pair, sample, size) for pair in zip(mine, theirs, strict=False)]
            for mine, theirs in zip(ours, together.get(call, ([], [])), strict=True)
        )
        # Where inputs differ too, as those of sorted tokens do, a parent answers for the call.
        if any(outputs) and (not call[0] or (0.0 in inputs and not any(inputs))):
            kind = type(model.get_submodule(call[0])).__name__
            return Difference(call[0], kind, sample, max(filter(None, outputs)))
    return None


@torch.no_grad()
def check_invariance(model: nn.Module, inputs: Any) -> Difference | None:
    """Runs a batch, and each of its samples alone. Gives the first module that differs, or None.

    `inputs` is a tensor, a tuple of arguments or a mapping of keywords, with the batch along each
    tensor's first dimension. The model runs as it is, in or out of the mode, so call `eval()`
    first. A module that is named may owe the difference to a function in its own `forward`.
    """
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    sizes = [len(item) for item in _tensors(inputs) if item.dim()]
    size = sizes[0] if sizes else 0
    if size < 2:
        raise BadInputError(
            f"the inputs' first dimensions are {sizes}, but a batch needs 2 or more"
        )
    together = _record(model, inputs)

    def part(sample: int, item: Tensor) -> Tensor:
        return item[sample : sample + 1] if item.dim() and len(item) == size else item

    found = []
    for sample in range(size):
        alone = _record(model, tree_map_only(Tensor, partial(part, sample), inputs))
        if difference := _first_difference(model, alone, together, sample, size):
            found.append(difference)
    order = [name for name, _ in together]
    return min(found, key=lambda difference: order.index(difference.module), default=None)
