"""`prepare_trainer`, which imports transformers on its first call."""

from __future__ import annotations

import os
from typing import TypeVar

Trainer = TypeVar("Trainer")


def prepare_trainer(
    trainer: Trainer,
    *,
    unit_tokens: int = 4096,
    record: str | os.PathLike[str] | None = None,
    fp8: bool = False,
) -> Trainer:
    """Makes a trainer's weights independent of its batch split, its ranks and its device, in place.

    It takes transformers' `Trainer`, and TRL's SFT, DPO, GRPO and RLOO trainers, and prepares their
    models too. Each step's global batch is cut into units of at most `unit_tokens`, whose gradients
    are summed exactly. A setting that would still depend on the split is refused by name.

    `record` names a folder for a log of the run, which `python -m sgemm_bi.audit` can check.
    `fp8` is that of `prepare_model`. A reference model multiplies as the trained one does.
    This call and the training need the mode.
    """
    from sgemm_bi.transformers.trainers.preparing import prepare

    prepare(trainer, unit_tokens, record, fp8)
    return trainer
