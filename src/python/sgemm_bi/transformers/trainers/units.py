"""Cuts a step's global batch into units, and seeds what is random in them."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch


class Unit(NamedTuple):
    """One forward and backward pass."""

    number: int  # in its step
    inputs: dict[str, Any]
    share: float  # of the step's tokens or examples. With none, the pass counts for nothing.
    weight: float  # of its loss, which is that share unless the trainer divides by more
    items: int | None = None  # its own `num_items_in_batch`


class Step(NamedTuple):
    units: list[Unit]  # of this rank
    all_units: int  # the number of all ranks'
    tokens: int


def cut(lengths: Sequence[int], most: int, packed: bool) -> list[range]:
    """In order. Padding counts, and a sequence with more than `most` tokens is alone."""
    units, start, total, longest = [], 0, 0, 0
    for place, length in enumerate(lengths):
        total, longest = total + length, max(longest, length)
        if place > start and (total if packed else longest * (place + 1 - start)) > most:
            units.append(range(start, place))
            start, total, longest = place, length, length
    return [*units, range(start, len(lengths))]


class Turns(NamedTuple):
    """How the ranks share out a step's units."""

    rank: int
    ranks: int
    in_lockstep: bool  # as under FSDP2, where a rank that has run out repeats the last one

    def of(self, count: int) -> list[tuple[int, bool]]:
        """The numbers of the units that this rank runs, and whether each counts."""
        end = -(-count // self.ranks) * self.ranks if self.in_lockstep else count
        return [(min(each, count - 1), each < count) for each in range(self.rank, end, self.ranks)]


def derived_seed(*parts: int | str | tuple[int, ...]) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little") >> 1


def seed_all(*parts: int | str) -> None:
    """PyTorch's, Python's and NumPy's generators."""
    seed = derived_seed(*parts)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would take a millisecond
    if torch.cuda.is_initialized():  # for operators that the mode allows
        torch.cuda.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)
