"""Copies weights into a model in place, from a checkpoint's names or from the model's own."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from sgemm_bi._progress import logger
from sgemm_bi.torch._core.checks import DTYPES, BadInputError
from sgemm_bi.transformers.fp8.matrices import CODES, SCALES, Matrix
from sgemm_bi.vllm.model import codes
from sgemm_bi.vllm.model.sharding import Shards

_STACKED = [loading.MergeModulelist], [loading.MergeModulelist, loading.Concatenate]


class _Place(NamedTuple):
    """A box within one of the model's whole tensors."""

    name: str
    box: tuple[range, ...]
    shape: tuple[int, ...]  # that a weight for it has


def _overlap(first: range, second: range) -> slice:
    """Counted from the first's start."""
    start = max(first.start, second.start) - first.start
    return slice(start, max(min(first.stop, second.stop) - first.start, start))


class Weights:
    def __init__(self, model: Any, shards: Shards) -> None:
        self._tensors: dict[str, Tensor] = model.state_dict()
        self._shards, self._prefix = shards, model.base_model_prefix
        self._tied: dict[str, str] = dict(model.all_tied_weights_keys)
        changes = get_model_conversion_mapping(model)
        self._renamings = [each for each in changes if isinstance(each, loading.WeightRenaming)]
        self._converters = [each for each in changes if isinstance(each, loading.WeightConverter)]
        self._headers = {
            name
            for name, each in self._tensors.items()
            if re.search(r"\.(layout|format_version)$", name)
        }
        self._dtype: torch.dtype = model.dtype
        self._coded = {
            f"{path}.{name}": Matrix(module, name)
            for path, module in model.named_modules()
            for name, each in module.named_parameters(recurse=False)
            if each.dtype == CODES
        }
        self._loaded: set[_Place] = set()
        self._unused: set[str] = set()  # names in the checkpoint
        self._is_serving = False

    def _shape_of(self, name: str) -> tuple[int, ...]:
        shape = list(self._tensors[name].shape)
        if name in self._shards.dims:
            shape[self._shards.dims[name]] *= self._shards.size
        return tuple(shape)

    def _expert(self, given: str, name: str, pattern: str) -> _Place:
        """Checkpoints store each expert's matrices apart, where the model stacks them."""
        (converter,) = (each for each in self._converters if pattern in each.source_patterns)
        found, sources = (
            re.search(r"\.(\d+)\.[^.]+\.weight(_scale_inv)?$", given),
            converter.source_patterns,
        )
        if not found or list(map(type, converter.operations)) not in _STACKED:
            raise BadInputError(f"{given} is stored in a form that sgemm-bi does not serve")
        (experts, rows, columns), number = self._shape_of(name), int(found[1])
        if number >= experts:
            raise BadInputError(f"{given} is beyond the model's {experts} experts")
        rows //= len(sources)
        first = rows * sources.index(pattern)
        box = range(number, number + 1), range(first, first + rows), range(columns)
        return _Place(name, box, (rows, columns))

    def _place_of(self, given: str) -> _Place | None:
        name, pattern = given.removesuffix(SCALES), None  # scales lie beside their weights
        if name not in self._tensors:
            name, pattern = loading.rename_source_key(
                name, self._renamings, self._converters, self._prefix, self._tensors
            )
        name += SCALES * given.endswith(SCALES)
        if name not in self._tensors:
            return None
        if pattern is not None:
            return self._expert(given, name, pattern)
        return _Place(name, tuple(map(range, self._shape_of(name))), self._shape_of(name))

    def _views(self, given: str, place: _Place, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The part that this rank has, in the model and in that weight."""
        own = self._tensors[place.name]
        kinds = {(each.is_floating_point(), each.dtype == CODES) for each in (own, weight)}
        is_one_number = weight.numel() == torch.Size(place.shape).numel() == 1
        if len(kinds) > 1 or not (weight.shape == place.shape or is_one_number):
            raise BadInputError(
                f"{given} is {weight.dtype} {list(weight.shape)}, "
                f"but the model needs {own.dtype} {list(place.shape)}"
            )
        box = list(map(range, self._shape_of(place.name)))
        if (dim := self._shards.dims.get(place.name)) is not None:
            box[dim] = self._shards.part_of(len(box[dim]))
        weight = weight.reshape(list(map(len, place.box)))
        return own[tuple(map(_overlap, box, place.box))], weight[
            tuple(map(_overlap, place.box, box))
        ]

    def _check_same(self, given: str, own: Tensor, weight: Tensor, reason: str) -> None:
        if not torch.equal(own, weight.to(own)):
            raise BadInputError(f"{given} differs from {reason}")

    def _as_stored(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for given, weight in weights:
            place = self._place_of(given) if self._coded and weight.dtype in DTYPES else None
            if place is None or place.name not in self._coded or weight.ndim != len(place.shape):
                yield given, weight
                continue
            values = weight.to(self._tensors[place.name].device, self._dtype)
            is_whole = len(place.box) == len(place.shape)
            yield from codes.as_stored(self._coded[place.name], given, values, is_whole)

    @torch.no_grad()
    def load(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """Gives the names of the model's tensors that it has written to."""
        written: set[str] = set()
        earlier: dict[str, str] = {}  # the name by which a tied tensor has come
        for given, weight in self._as_stored(weights):
            if (place := self._place_of(given)) is None:
                if self._is_serving and given not in self._unused:
                    raise BadInputError(f"{given} is no weight of the served model")
                self._unused.add(given)
                continue
            name = self._tied.get(place.name, place.name)
            first = earlier.setdefault(name, place.name)
            if first != place.name:
                reason = f"{first}, although tie_word_embeddings is set"
                self._check_same(
                    given, *self._views(given, place._replace(name=first), weight), reason
                )
            own, weight = self._views(given, place._replace(name=name), weight)
            if name in self._headers:
                self._check_same(given, own, weight, "what the configuration says")
            own.copy_(weight)
            self._loaded.add(place._replace(name=name))
            written.add(name)
        return written.union(name for name, source in self._tied.items() if source in written)

    def finish_loading(self) -> None:
        """From then on, an unknown name is an error. With no checkpoint, nothing can be missing."""
        counts: Counter[str] = Counter()
        for place in self._loaded:
            counts[place.name] += torch.Size(place.shape).numel()
        missing = [
            name
            for name in self._tensors.keys() - self._tied.keys()
            if counts[name] < torch.Size(self._shape_of(name)).numel()
        ]
        if missing and (self._loaded or self._unused):
            raise BadInputError(f"the checkpoint lacks {_listed(missing)}")
        if self._unused:
            logger.warning("the model does not use the checkpoint's %s", _listed(self._unused))
        self._is_serving = True


def _listed(names: Iterable[str]) -> str:
    first = list(itertools.islice(sorted(names), 4))
    return ", ".join(first[:3]) + " and more" * (len(first) > 3)
