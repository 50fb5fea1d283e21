"""What `prepare_trainer` does to a trainer, and what the trainer then calls."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerCallback

from sgemm_bi.audit import witnesses
from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch.mode import current_settings
from sgemm_bi.torch.replay import fingerprint
from sgemm_bi.transformers.fp8.layers import uses_fp8
from sgemm_bi.transformers.trainers import (
    _private,
    checkpoints,
    clipping,
    models,
    ranks,
    refusals,
    sharding,
)
from sgemm_bi.transformers.trainers.batches import Batches
from sgemm_bi.transformers.trainers.kinds import Kind, kind_of
from sgemm_bi.transformers.trainers.rollouts import Rewards, Rollouts
from sgemm_bi.transformers.trainers.sampling import Sampling
from sgemm_bi.transformers.trainers.stepping import Outcome, Stepper
from sgemm_bi.transformers.trainers.units import Step, Turns


def _require_mode() -> None:
    if current_settings() is None:
        raise RuntimeError(
            "prepare_trainer, and a trainer that it has prepared, run only inside "
            "sgemm_bi.set_batch_invariant_mode()"
        )


class _Endless(IterableDataset[int]):
    def __iter__(self) -> Iterator[int]:
        return itertools.count()


class Run(TrainerCallback):  # type: ignore[misc]
    """One call of `train`.

    The trainer's loop still counts micro-batches. They are all empty but a step's last one, which
    runs the step's units. So its schedules, callbacks and checkpoints see what they expect.
    """

    def __init__(self, prepared: Prepared) -> None:
        self.prepared, self.trainer, self.witness = prepared, prepared.trainer, prepared.witness
        self.stepper: Stepper | None = None
        self._outcome = Outcome(0.0, [])
        self._undo = contextlib.ExitStack()

    def loader(self) -> Any:
        """It only gives the trainer the length of an epoch."""
        prepared, trainer, args = self.prepared, self.trainer, self.trainer.args
        if trainer.train_dataset is None:
            raise BadInputError("training needs a train_dataset")
        turns = Turns(args.process_index, args.world_size, sharding.is_fsdp(trainer.model))
        sharing = prepared.global_batch, prepared.unit_tokens, turns
        self.source: Batches | Rollouts = (
            Rollouts(trainer, *sharing, prepared.sampling)
            if prepared.kind.is_online
            else Batches(trainer, prepared.kind, *sharing)
        )
        if self.source.steps == 0:
            raise BadInputError(
                f"the training data do not fill a batch of {self.source.order.size}"
            )
        if self.source.steps is None:
            return DataLoader(_Endless())
        return DataLoader(range(self.source.steps * args.gradient_accumulation_steps))  # type: ignore[arg-type]

    def on_train_begin(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        trainer, prepared = self.trainer, self.prepared
        if sharding.is_fsdp(trainer.model):
            refusals.check_sharded_optimizer(trainer.optimizer.optimizer)
        elif getattr(getattr(trainer.model, "config", None), "is_encoder_decoder", False):
            layers = models.layers_of(trainer.model, trainer)
            self._undo.enter_context(sharding.summing_by_layer(trainer.model, layers))
        self.stepper = Stepper(trainer, prepared.unit_tokens, self.witness is not None)
        self._steps: Iterator[Step] = self.source.starting_at(state.global_step)
        if self.witness is not None:
            parameters = dict(trainer.model.named_parameters())
            self.witness.begin(prepared.describe(), state.global_step, parameters)

    def step(self, stock: Callable[..., Tensor]) -> Tensor:
        assert self.stepper is not None
        _require_mode()
        started = time.perf_counter()
        self._outcome = self.stepper.step(next(self._steps), started, stock)
        return torch.full((), self._outcome.loss, device=self.trainer.args.device)

    def on_step_end(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        if self.witness is not None:
            self.witness.step(
                state.global_step, *self._outcome, partial(_private.load_model, self.trainer)
            )

    def save(self, folder: str, stock: Callable[[], None]) -> None:
        checkpoints.save_rest(self.trainer, folder, self.source.state(), stock)

    def load(self, folder: str) -> None:
        """An audit compares the weights with its record instead."""
        checks = self.witness is None or not self.witness.replays
        self.source.restore(checkpoints.load_rest(self.trainer, folder, checks))

    def close(self) -> None:
        """Frees the sums, and stops the data's workers."""
        self.stepper, self._steps = None, iter(())
        self._undo.close()


class Prepared:
    """The trainer has it as `sgemm_bi`."""

    def __init__(
        self, trainer: Any, unit_tokens: int, record: str | os.PathLike[str] | None, fp8: bool
    ) -> None:
        self.trainer, self.kind, self.unit_tokens = trainer, kind_of(trainer), unit_tokens
        self.run: Run | None = None
        self.fp8 = fp8 or uses_fp8(trainer.model)
        refusals.check_settings(trainer, self.kind, models.is_to_be_sharded(trainer))
        refusals.check_model(trainer.model, trainer)
        self.witness = witnesses.of(record, trainer.is_world_process_zero(), ranks.from_each)
        if self.kind.is_online:
            self.sampling, self.rewards = Sampling(trainer), Rewards()

    @property
    def global_batch(self) -> int:
        args = self.trainer.args
        devices = 1 if self.trainer.accelerator.split_batches else args.world_size
        return int(args.per_device_train_batch_size * args.gradient_accumulation_steps * devices)

    def describe(self) -> dict[str, Any]:
        args = self.trainer.args
        return {
            "trainer": self.kind.value,
            "seed": args.seed,
            "unit_tokens": self.unit_tokens,
            "global_batch": self.global_batch,
            "generation_batch": getattr(args, "generation_batch_size", None),
            "autocast": self.trainer.accelerator.mixed_precision,
            "fp8": uses_fp8(self.trainer.model),
            "ranks": args.world_size,
            "fingerprint": fingerprint(args.device),
        }

    def adopt(self, model: nn.Module) -> None:
        refusals.check_model(model, self.trainer)
        models.prepare(model, self.trainer, self.kind, self.fp8)

    def train(self, stock: Callable[..., Any], checkpoint: Any) -> Any:
        _require_mode()
        trainer = self.trainer
        refusals.check_settings(trainer, self.kind, sharding.is_fsdp(trainer.model))
        self.run = run = Run(self)
        trainer.add_callback(run)
        try:
            return (
                stock(checkpoint) if self.witness is None else self.witness.train(stock, checkpoint)
            )
        finally:
            trainer.remove_callback(run)
            run.close()
            self.run = None

    def clip(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        if norm_type != 2:
            raise BadInputError(
                f"norm_type is {norm_type}, but a prepared trainer clips by the 2-norm"
            )
        self.trainer.accelerator.unscale_gradients()
        return clipping.clip(parameters, max_norm, self.trainer.args.device)

    def save_model(self, stock: Callable[[], None]) -> None:
        if sharding.is_fsdp(self.trainer.model):
            checkpoints.save_sharded_model(self.trainer, stock)
        else:
            stock()

    def load_model(self, folder: str, stock: Callable[[], None]) -> None:
        checkpoints.load_model(self.trainer.model, folder, stock)

    def rows_to_score(self, width: int) -> int:
        """At once, without gradients. FSDP2 needs the same number on every rank."""
        return max(self.unit_tokens // max(ranks.from_each(width)), 1)


def prepare(
    trainer: Any, unit_tokens: int, record: str | os.PathLike[str] | None, fp8: bool
) -> None:
    _require_mode()
    if isinstance(unit_tokens, bool) or operator.index(unit_tokens) < 1:
        raise BadInputError(f"unit_tokens is {unit_tokens!r}, not a number from 1 up")
    if hasattr(trainer, "sgemm_bi"):
        raise BadInputError("the trainer has been prepared already")
    prepared = Prepared(trainer, operator.index(unit_tokens), record, fp8)
    kind = prepared.kind
    _private.allow_float16(trainer.accelerator)
    prepared.adopt(trainer.model)
    if getattr(trainer, "ref_model", None) is not None:
        models.prepare(trainer.ref_model, trainer, kind, prepared.fp8, is_reference=True)
    for each in getattr(trainer, "reward_funcs", ()):
        if isinstance(each, nn.Module):
            models.prepare_reward(each, trainer)
    if kind is not Kind.PLAIN:  # TRL's choice follows the device, and only serves cuDNN
        for each in trainer, trainer.data_collator:
            if hasattr(each, "pad_to_multiple_of"):
                each.pad_to_multiple_of = None
    _private.take_over(trainer, prepared, kind.is_online)
    if kind is Kind.DPO and trainer.args.precompute_ref_log_probs:
        _private.precompute_again(trainer, repr((fingerprint(trainer.args.device), prepared.fp8)))
