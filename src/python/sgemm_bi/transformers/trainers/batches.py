"""The steps of a trainer that reads its examples from a data set."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.transformers.trainers import _private, ranks, scoring
from sgemm_bi.transformers.trainers.kinds import Kind, has_stock_loss
from sgemm_bi.transformers.trainers.units import Step, Turns, Unit, cut, derived_seed, seed_all

_PATCH = 16 * 16 * 3  # numbers that count as a token, in an example that has no tokens
_TEXT = {"input_ids", "attention_mask", "labels"}


class Order:
    """A data set's examples in batches, epoch after epoch, from any batch on."""

    def __init__(
        self, dataset: Any, size: int, seed: int, whole: bool, sampler: Callable[[], Any]
    ) -> None:
        """With `whole`, an epoch's last batch is dropped if it is short."""
        self.dataset, self.size, self.seed, self.whole = dataset, size, seed, whole
        self.is_stream = isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized)
        self.sampler = None if self.is_stream else sampler()
        self.batches: int | None = None  # in an epoch
        if isinstance(source := dataset if self.sampler is None else self.sampler, Sized):
            self.batches = len(source) // size if whole else -(-len(source) // size)

    def _epoch(self, epoch: int) -> Iterator[list[Any]]:
        """Of indices, or of a stream's examples."""
        source = self.dataset if self.sampler is None else self.sampler
        seed_all(self.seed, "epoch", epoch)
        if hasattr(source, "set_epoch"):
            source.set_epoch(epoch)
        if not self.is_stream and hasattr(source, "generator"):
            source.generator = torch.Generator().manual_seed(self.seed + epoch)
        items = iter(source if self.is_stream else list(source))
        for number in itertools.count():
            if self.is_stream:
                seed_all(self.seed, "stream", epoch, number)
            batch = list(itertools.islice(items, self.size))
            if len(batch) < (self.size if self.whole else 1):
                if not number:
                    raise BadInputError(f"the training data do not fill a batch of {self.size}")
                return
            yield batch

    def starting_at(self, first: int) -> Iterator[tuple[int, list[Any]]]:
        epoch, skipped = divmod(first, self.batches) if self.batches else (0, first)
        batches = itertools.chain.from_iterable(map(self._epoch, itertools.count(epoch)))
        yield from enumerate(itertools.islice(batches, skipped, None), first)


def examples_of(dataset: Any, indices: list[Any]) -> list[Any]:
    at_once = getattr(dataset, "__getitems__", None)
    return list(at_once(indices)) if at_once else [dataset[each] for each in indices]


def _tokens_in(batch: Mapping[str, Any]) -> int:
    if isinstance(tokens := batch.get("input_ids"), Tensor):
        return int(batch["attention_mask"].sum()) if "attention_mask" in batch else tokens.numel()
    sizes = [each.numel() for each in private.tree_leaves(dict(batch)) if isinstance(each, Tensor)]
    return -(-max(sizes, default=1) // _PATCH)


def _packed(batch: dict[str, Any]) -> dict[str, Any]:
    """Nothing predicts a sequence's first token."""
    if set(batch) != _TEXT:
        return batch
    places, inputs = scoring.pack(batch["input_ids"], batch["attention_mask"])
    labels = batch["labels"].flatten()[places][None]
    return inputs | {"labels": labels.masked_fill(inputs["position_ids"] == 0, -100)}


@dataclass
class _Collation:
    """Makes a rank's units from a global batch, perhaps in a worker process."""

    dataset: Any  # or None, if a batch holds the examples themselves
    collate: Callable[[list[Any]], Any]
    seed: int
    unit_tokens: int
    turns: Turns
    text: set[str]  # an example with no other fields is packed
    packs: bool  # here, and not in the collator or the model

    def _length(self, example: Any) -> int:
        if isinstance(example, Mapping) and "input_ids" in example:
            tokens = example["input_ids"]
            if len(tokens) and isinstance(tokens[0], int):
                return len(tokens)
        return _tokens_in(self.collate([copy.copy(example)]))

    def __getitem__(self, key: tuple[int, list[Any]]) -> Any:
        step, examples = key
        seed_all(self.seed, "examples", step)
        examples = examples if self.dataset is None else examples_of(self.dataset, examples)
        lengths = list(map(self._length, examples))
        is_text = all(isinstance(each, Mapping) and set(each) <= self.text for each in examples)
        spans, mine = cut(lengths, self.unit_tokens, is_text), []
        for number, counts in self.turns.of(len(spans)):
            seed_all(self.seed, "collation", step, number)
            inputs = dict(self.collate([copy.copy(examples[each]) for each in spans[number]]))
            inputs = _packed(inputs) if self.packs and is_text else inputs
            mine.append((number, counts, inputs, len(spans[number])))
        return mine, len(spans), sum(lengths)


def _unchanged(value: Any) -> Any:
    return value


class Batches:
    """Every rank reads the whole global batch, and collates its own units."""

    def __init__(self, trainer: Any, kind: Kind, size: int, unit_tokens: int, turns: Turns) -> None:
        args, self.trainer, self.kind = trainer.args, trainer, kind
        seed = args.seed if args.data_seed is None else args.data_seed
        model, collator = scoring.language_model(trainer.model), copy.copy(trainer.data_collator)
        seed_of_masks = getattr(collator, "seed", None) or 0
        if hasattr(collator, "create_rng"):  # which would follow the units that this rank has had
            collator.seed = collator.generator = None
        can_pack = scoring.can_pack(trainer.model)
        text, packs = set[str](), False
        if can_pack and kind is Kind.PLAIN:
            packs = has_stock_loss(trainer) and scoring.has_causal_loss(model)
            text = _TEXT if packs else text
        elif can_pack and not _private.reads_images(trainer):
            text = set(_private.model_columns(trainer))
            if hasattr(collator, "padding_free") and has_stock_loss(trainer):
                collator.padding_free = True
        dataset, collate = _private.without_unused_columns(trainer, collator)
        self.order = Order(
            dataset,
            size,
            seed,
            args.dataloader_drop_last,
            lambda: _private.sampler_of(trainer, dataset, size),
        )
        self.steps = self.order.batches  # in an epoch
        self._collation = _Collation(
            None if self.order.is_stream else dataset,
            collate,
            derived_seed(args.seed, seed, seed_of_masks),
            unit_tokens,
            turns,
            text,
            packs,
        )

    def _counts(self, inputs: dict[str, Any], examples: int) -> tuple[int, int | None]:
        """What the unit's loss is a mean over, and its `num_items_in_batch`."""
        if self.kind is Kind.DPO:
            return examples, None
        labels = inputs.get("labels")
        if not isinstance(labels, Tensor):
            return examples, None
        items = _private.count_items(self.trainer, inputs)
        if items is not None:
            return items, items
        is_shifted = scoring.has_causal_loss(scoring.language_model(self.trainer.model))
        return int((labels[..., is_shifted:] != -100).sum()), None

    def _step(self, mine: Sequence[Any], count: int, tokens: int) -> Step:
        with ranks.alone(self.trainer):
            found = [self._counts(inputs, examples) for _, _, inputs, examples in mine]
        sizes = [size * each[1] for (size, _), each in zip(found, mine, strict=True)]
        totals, batches = zip(*ranks.from_each((sum(sizes), (count, tokens))), strict=True)
        if len(set(batches)) > 1:
            raise BadInputError(
                "the ranks have read different batches. A prepared trainer shares out each batch "
                "itself, so give every rank the whole data set, in the same order"
            )
        total = max(sum(totals), 1)
        units = [
            Unit(number, inputs, size / total, size / total, items)
            for (number, _, inputs, _), size, (_, items) in zip(mine, sizes, found, strict=True)
        ]
        return Step(units, count, tokens)

    def starting_at(self, first: int) -> Iterator[Step]:
        args = self.trainer.args
        loader: Any = DataLoader(
            self._collation,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self.order.starting_at(first),
            num_workers=args.dataloader_num_workers,
            collate_fn=_unchanged,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
        )
        return itertools.starmap(self._step, loader)

    def state(self) -> Any:
        """The step's number says it all."""

    def restore(self, state: Any) -> None:
        pass
