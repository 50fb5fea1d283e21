"""One call of `train`: runs each step's units, sums their gradients, and merges what they log."""

from __future__ import annotations

import contextlib
import math
import operator
import time
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sgemm_bi._progress import logger
from sgemm_bi.audit.checksums import DataChecksums
from sgemm_bi.torch.accumulator import GradientAccumulator
from sgemm_bi.transformers.trainers import _private, ranks, sharding
from sgemm_bi.transformers.trainers.units import Step, Unit, seed_all

_OF_THE_STEP = "num_tokens", "step_time"  # metrics that are no mean over the units


class _Result(NamedTuple):
    number: int
    share: float
    loss: Any
    metrics: dict[str, float]
    data: Any  # its checksums, if they are wanted


class Outcome(NamedTuple):
    """Of all ranks."""

    loss: float
    data: list[dict[str, str]]  # for each unit


def _merged(name: str, results: list[_Result]) -> float:
    found = [(each.metrics.get(name, math.nan), each.share) for each in results]
    found = [each for each in found if not math.isnan(each[0])]
    for kind in min, max:
        if name.endswith(kind.__name__):
            return kind((value for value, _ in found), default=math.nan)
    total = math.fsum(share for _, share in found)
    return math.fsum(value * share for value, share in found) / total if found else math.nan


def _switch(model: nn.Module, mode: bool = True) -> nn.Module:
    """`train`, which `Trainer` calls for each unit, without a needless visit to every module."""
    return model if model.training == mode else type(model).train(model, mode)


class Stepper:
    def __init__(self, trainer: Any, unit_tokens: int, wants_data: bool) -> None:
        self.trainer, self.unit_tokens, self.wants_data = trainer, unit_tokens, wants_data
        self.unit: Unit | None = None  # which is running
        self.is_sharded = sharding.is_fsdp(trainer.model)
        sharding.reshard(trainer.model.train())
        self._accumulator = GradientAccumulator(trainer.model.parameters())
        self._main_input = getattr(trainer.model, "main_input_name", "input_ids")
        self._flops = trainer.floating_point_ops({self._main_input: torch.empty(1)})  # of a token
        self._has_warned = False

    @contextlib.contextmanager
    def _running(self, unit: Unit) -> Iterator[dict[str, list[float]]]:
        self.unit, model = unit, self.trainer.model
        try:
            with (
                ranks.alone(self.trainer),
                ranks.shadowing(model, train=partial(_switch, model)),
                _private.own_metrics(self.trainer) as metrics,
            ):
                yield metrics
        except torch.OutOfMemoryError as error:
            raise torch.OutOfMemoryError(
                f"a unit did not fit in memory. Lower prepare_trainer's unit_tokens, which is "
                f"{self.unit_tokens}: the batch size for each device has no effect. A longer "
                f"sequence is a unit of its own, and needs gradient checkpointing or FSDP2."
                f"\n{error}"
            ) from error
        finally:
            self.unit = None

    def _run(self, unit: Unit, stock: Callable[..., Tensor]) -> _Result | None:
        trainer, device = self.trainer, self.trainer.args.device
        inputs = _private.on_device(trainer, unit.inputs)
        items = None if unit.items is None else torch.full((), unit.items, device=device)
        data = DataChecksums(inputs) if self.wants_data and unit.share else None
        seed_all(trainer.args.seed, "unit", trainer.state.global_step, unit.number)
        with self._running(unit) as metrics:
            if not unit.share:
                with self._accumulator.idle():
                    stock(trainer.model, inputs, items)
                return None
            loss = stock(trainer.model, inputs, items)
        self._accumulator.add()
        if self._main_input in unit.inputs:
            trainer.current_flos += float(self._flops * unit.inputs[self._main_input].numel())
        last = {
            name: each[-1] for name, each in metrics.items() if each and name not in _OF_THE_STEP
        }
        return _Result(unit.number, unit.share, loss, last, data)

    def _warn_of_idle_ranks(self, step: Step) -> None:
        accelerator = self.trainer.accelerator
        if (
            step.all_units < accelerator.num_processes
            and accelerator.is_main_process
            and not self._has_warned
        ):
            self._has_warned = True
            logger.warning(
                "sgemm-bi: a step has %d units for %d ranks. Lower unit_tokens to use them all",
                step.all_units,
                accelerator.num_processes,
            )

    def step(self, step: Step, started: float, stock: Callable[..., Tensor]) -> Outcome:
        """Leaves the sum of all ranks' gradients in the parameters."""
        trainer = self.trainer
        self._warn_of_idle_ranks(step)
        if (scaler := trainer.accelerator.scaler) is not None:  # a rank may have no units
            scaler.scale(torch.zeros((), device=trainer.args.device))
        runs = [self._run(each, stock) for each in step.units if each.share or self.is_sharded]
        for model in (
            (trainer.model, getattr(trainer, "ref_model", None)) if self.is_sharded else ()
        ):
            if model is not None:
                sharding.reshard(model)
        self._accumulator.finish()
        mine = [
            each._replace(loss=each.loss.item(), data=each.data and each.data.read())
            for each in runs
            if each is not None
        ]
        results = sorted(ranks.joined(mine), key=lambda each: each.number)
        names = dict.fromkeys(name for each in results for name in each.metrics)
        metrics = {name: _merged(name, results) for name in names}
        _private.log_step(trainer, metrics, step.tokens, time.perf_counter() - started)
        seed_all(trainer.args.seed, "optimizer", trainer.state.global_step)
        # What `sum` makes of floats depends on Python's version.
        loss = reduce(operator.add, (each.loss for each in results), 0.0)
        return Outcome(loss, [each.data for each in results])
