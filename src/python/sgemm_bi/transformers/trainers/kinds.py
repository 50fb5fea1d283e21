"""Which trainer it is. TRL is not imported unless the user has imported it."""

from __future__ import annotations

import enum
from typing import Any

from transformers import Trainer

from sgemm_bi.torch._core.checks import BadInputError


class Kind(enum.Enum):
    PLAIN = "Trainer"
    SFT = "SFTTrainer"
    DPO = "DPOTrainer"
    GRPO = "GRPOTrainer"
    RLOO = "RLOOTrainer"

    @property
    def is_online(self) -> bool:
        """Whether it trains on its own rollouts."""
        return self in (Kind.GRPO, Kind.RLOO)


def kind_of(trainer: object) -> Kind:
    """A user's subclass counts as its base."""
    trl = [each for each in type(trainer).__mro__ if each.__module__.startswith("trl.")]
    names = {each.value: each for each in Kind}
    if isinstance(trainer, Trainer) and not trl:
        return Kind.PLAIN
    if not trl or trl[0].__name__ not in names or not trl[0].__module__.startswith("trl.trainer."):
        raise BadInputError(
            f"the trainer is a {type(trainer).__name__}, and not one of {', '.join(names)}"
        )
    return names[trl[0].__name__]


def is_overridden(trainer: object, method: str) -> bool:
    """By the user."""
    owners = (each.__module__ for each in type(trainer).__mro__ if method in vars(each))
    libraries = {each.partition(".")[0] for each in owners}
    return method in vars(trainer) or not libraries <= {"sgemm_bi", "transformers", "trl"}


def has_stock_loss(trainer: Any) -> bool:
    own = any(is_overridden(trainer, each) for each in ("compute_loss", "training_step"))
    return trainer.compute_loss_func is None and not own
