"""The steps of a trainer that learns from its own rollouts.

Each rank generates and scores its slice of a generation batch, and then every rank has all of it.
The samples make a stream, with each generation `num_iterations` times, and a step takes the next.
"""

from __future__ import annotations

import copy
import itertools
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import RandomSampler, SequentialSampler

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch.replay import digest
from sgemm_bi.transformers.trainers import _private, ranks, scoring
from sgemm_bi.transformers.trainers.batches import Order, examples_of
from sgemm_bi.transformers.trainers.sampling import Sampling
from sgemm_bi.transformers.trainers.units import Step, Turns, Unit, cut, derived_seed, seed_all

Sample = dict[str, Any]  # of plain numbers and lists, which are quick to send and safe to store

_MASKS = {"prompt": "prompt_mask", "completion": "completion_mask"}
_BY_TOKENS = "cispo", "dapo", "vespo"  # losses that divide by their generation's tokens


def _samples_of(scored: dict[str, Tensor]) -> list[Sample]:
    """Without padding. A completion that is masked out keeps one token."""
    prompts, completions = (scored[each].sum(1).tolist() for each in _MASKS.values())
    samples: list[Sample] = [{} for _ in prompts]
    for name, values in scored.items():
        rows: list[Any] = values.tolist() if values.ndim else [values.item()] * len(samples)
        for sample, row, prompt, completion in zip(
            samples, rows, prompts, completions, strict=True
        ):
            if values.ndim == 2:
                row = row[-prompt:] if name.startswith("prompt") else row[: max(completion, 1)]
            sample[name] = row
    return samples


def _batch_of(samples: list[Sample], padding: int) -> dict[str, Tensor]:
    batch = {}
    for name, first in samples[0].items():
        if name == "num_items_in_batch":
            batch[name] = torch.tensor(first)
        elif isinstance(first, list):
            rows = [torch.tensor(each[name]) for each in samples]
            side = "left" if name.startswith("prompt") else "right"
            batch[name] = pad_sequence(rows, True, padding * name.endswith("_ids"), side)
        else:
            batch[name] = torch.tensor([each[name] for each in samples])
    return batch


def _generators() -> str:
    numbers: Any = np.random.get_state()
    return digest(
        {"": (torch.get_rng_state(), random.getstate(), numbers[1].tobytes(), numbers[2])}
    )


class Rollouts:
    def __init__(
        self, trainer: Any, size: int, unit_tokens: int, turns: Turns, sampling: Sampling
    ) -> None:
        args, self.trainer, self.sampling = trainer.args, trainer, sampling
        self.size, self.unit_tokens, self.turns = size, unit_tokens, turns
        self.packs = scoring.can_pack(trainer.model)
        dataset, self._collate = _private.without_unused_columns(trainer, trainer.data_collator)
        if args.shuffle_dataset and hasattr(
            dataset, "set_epoch"
        ):  # a stream of the datasets library
            dataset = dataset.shuffle(seed=args.seed)
        sampler = RandomSampler if args.shuffle_dataset else SequentialSampler
        prompts = args.generation_batch_size // args.num_generations
        self.order = Order(dataset, prompts, args.seed, True, lambda: sampler(dataset))
        self.span = (
            args.generation_batch_size * args.num_iterations
        )  # of a generation, in the stream
        self.epoch = None if self.order.batches is None else self.order.batches * self.span
        self.steps = None if self.epoch is None else -(-self.epoch // size)  # in an epoch
        self._prompts: Iterator[tuple[int, list[Any]]] | None = None
        self._number, self._samples = -1, list[Sample]()  # of the newest generation
        self._next = 0  # sample of the stream

    def _generate(self, number: int) -> list[Sample]:
        trainer, args, turns = self.trainer, self.trainer.args, self.turns
        self._prompts = self._prompts or self.order.starting_at(number)
        _, batch = next(self._prompts)
        seed_all(args.seed, "prompts", number)
        prompts = batch if self.order.is_stream else examples_of(self.order.dataset, batch)
        if any(each.get("image") is not None or each.get("images") for each in prompts):
            raise BadInputError("prepare_trainer does not take prompts with images for rollouts")
        count = args.generation_batch_size // turns.ranks
        rows = range(turns.rank * count, (turns.rank + 1) * count)
        mine = self._collate([copy.deepcopy(prompts[row // args.num_generations]) for row in rows])
        seed_all(args.seed, "generation", number)
        if not trainer.model.training:
            trainer.model.train()
        with ranks.shadowing(self.sampling, generation=number):
            samples = ranks.joined(_samples_of(_private.generate_and_score(trainer, mine)))
        if self.size % len(samples):  # so a step takes part of it
            order = sorted(
                range(len(samples)), key=partial(derived_seed, args.seed, "order", number)
            )
            samples = [samples[each] for each in order]
        return samples

    def _places(self, step: int) -> range:
        """Of its samples in the stream. An epoch's last step may be short."""
        if not self.steps or not self.epoch:
            return range(step * self.size, (step + 1) * self.size)
        epoch, within = divmod(step, self.steps)
        start = epoch * self.epoch + within * self.size
        return range(start, min(start + self.size, (epoch + 1) * self.epoch))

    def _step(self, step: int) -> Step:
        places, parts, tokens = self._places(step), [], 0
        for number, own in itertools.groupby(places, lambda place: place // self.span):
            if number != self._number:
                self._samples, self._number = self._generate(number), number
            samples = [self._samples[place % len(self._samples)] for place in own]
            lengths = [len(each["prompt_ids"]) + len(each["completion_ids"]) for each in samples]
            parts += [
                samples[each.start : each.stop]
                for each in cut(lengths, self.unit_tokens, self.packs)
            ]
            tokens += sum(lengths)
        self._next, units = places.stop, []
        by_tokens = getattr(self.trainer, "loss_type", None) in _BY_TOKENS
        for number, counts in self.turns.of(len(parts)):
            share = counts * len(parts[number]) / len(places)
            weight = len(self._samples) / len(places) if by_tokens else share
            units.append(
                Unit(number, _batch_of(parts[number], self.sampling.padding), share, weight)
            )
        return Step(units, len(parts), tokens)

    def starting_at(self, first: int) -> Iterator[Step]:
        return map(self._step, itertools.count(first))

    def state(self) -> Any:
        """The rollouts that later steps still need, which older weights have made."""
        return (self._number, self._samples) if self._next % self.span else None

    def restore(self, state: Any) -> None:
        self._number, self._samples = state or (-1, [])


class Rewards:
    """A rank scores its own samples, until a reward function is seen to draw random numbers.

    From then on every rank scores all samples, as one process would.
    """

    def __init__(self) -> None:
        self.are_random = False

    def __call__(self, stock: Callable[..., Tensor], seed: int, *columns: list[Any]) -> Tensor:
        seed_all(seed, "rewards")
        if not ranks.are_several():
            return stock(*columns)
        if not self.are_random:
            before = _generators()
            rewards = stock(*columns)
            self.are_random = any(ranks.from_each(_generators() != before))
            if not self.are_random:
                return rewards
        whole = [ranks.joined(list(each)) for each in columns]
        seed_all(seed, "rewards")
        return stock(*whole)[: len(whole[0])]  # TRL gathers every rank's copy
