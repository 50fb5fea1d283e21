"""Finds where a model depends on its batch, on padding, or on decoding step by step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._recording import Call, Calls, modules_of, operators_of, tensors_in

_STEPS = 3  # of decoding
_CONTRASTS = {
    "batch": "alone and in the batch",
    "padding": "with and without padding",
    "decoding": "decoded from a cache and in one pass",
}


@dataclass(frozen=True)
class Difference:
    """A module that got the same inputs for a sample in two runs, and differed."""

    module: str  # as in named_modules(), so "" for the model itself
    kind: str
    sample: int
    largest: float
    trial: str = "batch"  # or "padding" or "decoding"
    operator: str | None = None  # the first in the module's own `forward` that differs

    def __str__(self) -> str:
        return (
            f"{self.module or 'the model itself'} ({self.kind}) differs by up to "
            f"{self.largest:.3g} between sample {self.sample} {_CONTRASTS[self.trial]}"
            + (f", first at {self.operator}" if self.operator else "")
        )


Recording = Callable[[], AbstractContextManager[Calls]]


class _Trial(NamedTuple):
    """Two runs. `part` finds a tensor of the first within the second's, if it has a place there."""

    name: str
    sample: int
    small: Callable[[Recording], Calls]
    large: Callable[[Recording], Calls]
    part: Callable[[Tensor, Tensor], Tensor]


def _run(model: nn.Module, inputs: Any, recording: Recording) -> Calls:
    inputs = private.tree_map_only(Tensor, Tensor.clone, inputs)
    with recording() as calls:
        if isinstance(inputs, Mapping):
            model(**inputs)
        else:
            model(*(inputs if isinstance(inputs, (tuple, list)) else [inputs]))
    return calls


def _rows_of(sample: int, size: int, small: Tensor, large: Tensor) -> Tensor:
    has_rows = small.dim() and large.dim() and len(large) == size * len(small)
    return large[sample * len(small) :][: len(small)] if has_rows else large


def _batch_trials(model: nn.Module, inputs: Any, size: int) -> Iterator[_Trial]:
    def alone(sample: int, item: Tensor) -> Tensor:
        return item[sample : sample + 1] if item.dim() and len(item) == size else item

    together = partial(_run, model, inputs)
    for sample in range(size):
        own = private.tree_map_only(Tensor, partial(alone, sample), inputs)
        yield _Trial(
            "batch", sample, partial(_run, model, own), together, partial(_rows_of, sample, size)
        )


def _positions_of(length: int, kept: list[Tensor], small: Tensor, large: Tensor) -> Tensor:
    """Along each dimension of that length, the positions in `kept` that fit `small`."""
    for dim, (wanted, size) in enumerate(zip(small.shape, large.shape, strict=False)):
        for positions in kept:
            if size == length != wanted == len(positions):
                large = large.index_select(dim, positions)
                break
    return large


def _padding_trials(model: Any, sample: int, sequence: dict[str, Tensor]) -> Iterator[_Trial]:
    tokens = sequence["input_ids"]
    sequence, length = sequence | {"attention_mask": torch.ones_like(tokens)}, tokens.shape[1]
    for place in length, 0, length // 2:
        kept = torch.arange(length, device="cpu")
        kept[place:] += 3
        padded = {
            name: each.new_zeros(1, length + 3).index_copy(1, kept.to(each.device), each)
            for name, each in sequence.items()
        }
        small, large = (partial(_run, model, each) for each in (sequence, padded))
        yield _Trial("padding", sample, small, large, partial(_positions_of, length + 3, [kept]))


def _decode(model: nn.Module, tokens: Tensor, first: int, last: int, recording: Recording) -> Calls:
    """Fills a cache with the tokens before `first`, and records the step of `last`."""
    output = model(input_ids=tokens[:, :first], use_cache=True)
    for step in range(first, last + 1):
        caches = {name: each for name, each in output.items() if "cache" in name or "past" in name}
        with recording() if step == last else contextlib.nullcontext({}) as calls:
            output = model(input_ids=tokens[:, step : step + 1], use_cache=True, **caches)
    return calls


def _decoding_trials(model: nn.Module, sample: int, tokens: Tensor) -> Iterator[_Trial]:
    length = tokens.shape[1]
    first, whole = max(length - _STEPS, 1), partial(_run, model, {"input_ids": tokens})
    for step in range(first, length):
        kept = [torch.tensor([step], device="cpu"), torch.arange(step + 1, device="cpu")]
        yield _Trial(
            "decoding",
            sample,
            partial(_decode, model, tokens, first, step),
            whole,
            partial(_positions_of, length, kept),
        )


def _sequence_trials(model: Any, inputs: Any) -> Iterator[_Trial]:
    """On the longest sample."""
    tokens = inputs.get("input_ids") if isinstance(inputs, dict) else None
    of_transformers = hasattr(model, "can_generate")
    if not isinstance(tokens, Tensor) or tokens.dim() != 2:
        return
    if model.config.is_encoder_decoder if of_transformers else "attention_mask" not in inputs:
        return
    given = {
        name: each for name, each in inputs.items() if isinstance(each, Tensor) and name != "labels"
    }
    if any(each.shape != tokens.shape for each in given.values()):
        return
    real = given.get("attention_mask", torch.ones_like(tokens)).bool()
    sample = int(real.sum(1).argmax())
    sequence = {name: each[sample, real[sample]][None] for name, each in given.items()}
    yield from _padding_trials(model, sample, sequence)
    if of_transformers and model.can_generate():
        yield from _decoding_trials(model, sample, sequence["input_ids"])


def _distance(trial: _Trial, small: Tensor, large: Tensor) -> float | None:
    """0 for equal bytes, and None if they cannot be compared."""
    large = trial.part(small, large)
    if not small.dim() or (small.shape, small.dtype) != (large.shape, large.dtype):
        return None
    if torch.equal(*(item.flatten().clone().view(torch.uint8) for item in (small, large))):
        return 0.0
    apart = (small.double() - large.double()).abs().nan_to_num(0, torch.inf)
    return max(float(apart.max()), 5e-324)


def _differences(trial: _Trial, small: Calls, large: Calls) -> Iterator[tuple[Call, bool, float]]:
    """The calls whose outputs differ, whether their inputs are equal, and the largest distance."""
    for call, ours in small.items():
        inputs, outputs = (
            [
                _distance(trial, each, theirs[place])
                for place, each in mine.items()
                if place in theirs
            ]
            for mine, theirs in zip(ours, large.get(call, ({}, {})), strict=True)
        )
        if any(outputs):
            yield call, 0.0 in inputs and not any(inputs), max(filter(None, outputs))


def _first_operator(model: nn.Module, trial: _Trial, call: Call) -> str | None:
    recording = partial(operators_of, model, call)
    found = list(_differences(trial, trial.small(recording), trial.large(recording)))
    names = [name for (name, _), equal, _ in found if equal] + [name for (name, _), _, _ in found]
    return names[0] if names else None


def _first_difference(model: nn.Module, trials: Iterator[_Trial]) -> Difference | None:
    """Of all these trials, in the module that runs first."""
    recording, found, last = partial(modules_of, model), [], None
    for trial in trials:
        if trial.large is not last:
            last, large = trial.large, trial.large(recording)
        for call, equal, largest in _differences(trial, trial.small(recording), large):
            # Where inputs differ too, as those of sorted tokens do, a parent answers for the call.
            if equal or not call[0]:
                found.append((list(large).index(call), call, largest, trial))
                break
    if not found:
        return None
    _, call, largest, trial = min(found, key=lambda each: each[0])
    kind, operator = (
        type(model.get_submodule(call[0])).__name__,
        _first_operator(model, trial, call),
    )
    return Difference(call[0], kind, trial.sample, largest, trial.name, operator)


@torch.no_grad()
def check_invariance(model: nn.Module, inputs: Any) -> Difference | None:
    """Runs a batch, and each of its samples alone. Gives the first module that differs, or None.

    `inputs` is a tensor, a tuple of arguments or a mapping of keywords, with the batch along each
    tensor's first dimension. A decoder or an encoder of transformers that is given `input_ids` is
    also tried with padding, and a decoder step by step. The model runs as it is, in or out of the
    mode, so call `eval()` first.
    """
    inputs = dict(inputs) if isinstance(inputs, Mapping) else inputs
    sizes = [len(item) for item in tensors_in(inputs) if item.dim()]
    size = sizes[0] if sizes else 0
    if size < 2:
        raise BadInputError(
            f"the inputs' first dimensions are {sizes}, but a batch needs 2 or more"
        )
    in_batch = _first_difference(model, _batch_trials(model, inputs, size))
    return in_batch or _first_difference(model, _sequence_trials(model, inputs))
