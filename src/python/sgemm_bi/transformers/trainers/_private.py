"""Every use of a name that the trainers of transformers and TRL, or accelerate, keep private."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from accelerate.utils import convert_outputs_to_fp32
from torch import Tensor, nn

from sgemm_bi.transformers.trainers.ranks import shadowing

_LAST = "sgemm_bi"  # the key of a step's last micro-batch


def autocast_dtype(accelerator: Any) -> torch.dtype | None:
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(accelerator.mixed_precision)


def allow_float16(accelerator: Any) -> None:
    """On a CPU, accelerate would silently train in float32."""
    if accelerator.mixed_precision == "fp16" and not accelerator.native_amp:
        accelerator.native_amp, accelerator.scaler = True, torch.GradScaler("cpu")


def remove_autocast(model: nn.Module) -> None:
    if "_original_forward" in vars(model):
        model.forward = vars(model).pop("_original_forward")


def add_autocast(model: Any, accelerator: Any) -> None:
    """As `accelerator.prepare` would, which then leaves the model as it is."""
    model._is_accelerate_prepared = True
    if dtype := autocast_dtype(accelerator):
        model._original_forward = model.forward
        autocast = torch.autocast(accelerator.device.type, dtype)
        model.forward = convert_outputs_to_fp32(autocast(model.forward))


def layer_classes(model: nn.Module) -> list[str]:
    return sorted(
        {name for each in model.modules() for name in getattr(each, "_no_split_modules", ()) or ()}
    )


def tokenizer_of(trainer: Any) -> Any:
    return trainer._tokenizer


def reads_images(trainer: Any) -> bool:
    return bool(trainer._is_vision_dataset)


def model_columns(trainer: Any) -> list[str]:
    trainer._set_signature_columns_if_needed()
    return list(trainer._signature_columns)


def without_unused_columns(trainer: Any, collator: Any) -> tuple[Any, Any]:
    """The training data and their collator, of which one drops what the model does not take."""
    dataset = trainer.train_dataset
    if hasattr(dataset, "remove_columns") and hasattr(dataset, "num_rows"):
        return trainer._remove_unused_columns(dataset, "Training"), collator
    return dataset, trainer._get_collator_with_removed_columns(collator, "Training")


def sampler_of(trainer: Any, dataset: Any, global_batch: int) -> Any:
    with shadowing(
        trainer.args, per_device_train_batch_size=global_batch, gradient_accumulation_steps=1
    ):
        return trainer._get_train_sampler(dataset)


def count_items(trainer: Any, inputs: dict[str, Any]) -> int | None:
    count = trainer._get_num_items_in_batch([inputs], torch.device("cpu"))
    return None if count is None else int(count)


def on_device(trainer: Any, inputs: dict[str, Any]) -> Any:
    return trainer._prepare_input(inputs)


def generate_and_score(trainer: Any, examples: list[Any]) -> Any:
    return trainer._generate_and_score_completions(examples)


def send_weights_with(colocated: Any, weights: Callable[[], Any]) -> None:
    colocated._iter_named_params = weights


def load_model(trainer: Any, checkpoint: str) -> None:
    trainer._load_from_checkpoint(checkpoint)


def saving_state(trainer: Any, state: Any) -> AbstractContextManager[None]:
    stock = trainer._save
    return shadowing(trainer, _save=lambda folder=None, state_dict=None: stock(folder, state))


@contextlib.contextmanager
def own_metrics(trainer: Any) -> Iterator[dict[str, list[float]]]:
    """Collects what TRL logs of one unit. Its loss sees a generation that fills one micro-batch."""
    metrics: dict[str, list[float]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        if hasattr(trainer, "_total_train_tokens"):
            stack.enter_context(
                shadowing(trainer, _metrics={"train": metrics}, _total_train_tokens=0)
            )
        if hasattr(trainer.args, "steps_per_generation"):
            stack.enter_context(shadowing(trainer.args, steps_per_generation=1))
        yield metrics


def log_step(trainer: Any, metrics: dict[str, float], tokens: int, seconds: float) -> None:
    is_online = isinstance(trainer, _Online)  # which counts its tokens when it generates them
    if trainer.args.include_num_input_tokens_seen not in (False, "no") and not is_online:
        trainer.state.num_input_tokens_seen += tokens
    if not hasattr(trainer, "_total_train_tokens"):
        return
    for name, value in (metrics | ({"step_time": seconds} if is_online else {})).items():
        trainer._metrics["train"][name].append(value)
    if not is_online:
        trainer._total_train_tokens += tokens
        trainer._metrics["train"]["num_tokens"] = [trainer._total_train_tokens]


def precompute_again(trainer: Any, bits: str) -> None:
    """DPO's constructor has scored the reference with TRL's own kernel."""
    args, was_training = trainer.args, trainer.model.training
    trainer._precompute_model_hash = trainer._precompute_model_hash, bits  # the key of its cache
    rows = args.precompute_ref_batch_size or args.per_device_train_batch_size

    def again(dataset: Any, name: str) -> Any:
        if isinstance(dataset, dict):
            return {key: again(each, key) for key, each in dataset.items()}
        bare = dataset.remove_columns(["ref_chosen_logps", "ref_rejected_logps"])
        return trainer._precompute_ref_logps(bare, name, rows)

    trainer.model.eval()
    trainer.train_dataset = again(trainer.train_dataset, "train")
    if trainer.eval_dataset is not None:
        trainer.eval_dataset = again(trainer.eval_dataset, "eval")
    trainer.model.train(was_training)


class _Prepared:
    """Comes before the trainer's own class among the bases, and passes calls to `sgemm_bi`."""

    sgemm_bi: Any
    args: Any
    state: Any
    train_dataset: Any

    @property
    def _stock(self) -> Any:
        return super()

    @property
    def _unit(self) -> Any:
        run = self.sgemm_bi.run
        return run and run.stepper and run.stepper.unit

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        stock = self._stock.train
        return self.sgemm_bi.train(
            lambda start: stock(start, *args, **kwargs), resume_from_checkpoint
        )

    def call_model_init(self, trial: Any = None) -> Any:
        model = self._stock.call_model_init(trial)
        self.sgemm_bi.adopt(model)
        return model

    def get_train_dataloader(self) -> Any:
        run = self.sgemm_bi.run
        return run.loader() if run and not run.stepper else self._stock.get_train_dataloader()

    def num_examples(self, dataloader: Any) -> Any:
        is_ours = isinstance(getattr(dataloader, "dataset", None), range)
        return len(self.train_dataset) if is_ours else self._stock.num_examples(dataloader)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        return [*({} for _ in range(num_batches - 1)), {_LAST: True}], None

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if self.sgemm_bi.run is None:
            return self._stock.training_step(model, inputs, num_items_in_batch)
        return (
            self.sgemm_bi.run.step(self._stock.training_step)
            if inputs
            else torch.zeros((), device=self.args.device)
        )

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        loss = self._stock.compute_loss(*args, **kwargs)
        if not self._unit:
            return loss
        return (
            (loss[0] * self._unit.weight, *loss[1:])
            if isinstance(loss, tuple)
            else loss * self._unit.weight
        )

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """`log_step` does."""

    def _load_rng_state(self, checkpoint: Any) -> None:
        """Everything is seeded from its step."""

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        self.sgemm_bi.save_model(partial(self._stock.save_model, *args, **kwargs))

    def _load_from_checkpoint(self, checkpoint: str, model: Any = None) -> None:
        self.sgemm_bi.load_model(
            checkpoint, partial(self._stock._load_from_checkpoint, checkpoint, model)
        )

    def _load_best_model(self) -> None:
        self.sgemm_bi.load_model(self.state.best_model_checkpoint, self._stock._load_best_model)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        stock = partial(self._stock._save_optimizer_and_scheduler, output_dir)
        self.sgemm_bi.run.save(output_dir, stock) if self.sgemm_bi.run else stock()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is not None:
            self.sgemm_bi.run.load(checkpoint)


class _Online(_Prepared):
    """Of GRPO and RLOO."""

    def _prepare_inputs(self, inputs: Any) -> Any:
        return inputs if self._unit else self._stock._prepare_inputs(inputs)

    def _generate_single_turn(self, prompt_ids: Any, *args: Any, **kwargs: Any) -> Any:
        sampling = self.sgemm_bi.sampling
        if self.args.use_vllm:
            with sampling.seeding_vllm():
                return self._stock._generate_single_turn(prompt_ids, *args, **kwargs)
        completions = sampling.generate(prompt_ids)
        return (completions, None, None) if hasattr(self, "loss_type") else completions

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        tokens: Tensor,
        mask: Tensor,
        count: int,
        batch_size: Any = None,
        **kwargs: Any,
    ) -> Any:
        rows = batch_size and self.sgemm_bi.rows_to_score(tokens.shape[1])
        return self._stock._get_per_token_logps_and_entropies(
            model, tokens, mask, count, rows, **kwargs
        )

    def _calculate_rewards(self, *columns: Any) -> Any:
        prepared = self.sgemm_bi
        return prepared.rewards(self._stock._calculate_rewards, prepared.sampling.seed(), *columns)


def _without_wrappers(
    accelerator: Any, stock: Callable[..., Any], *objects: Any, **kwargs: Any
) -> Any:
    """Neither DDP nor accelerate's FSDP may touch a model."""

    def prepare(each: Any) -> Any:
        if isinstance(each, torch.optim.Optimizer):
            each = accelerator.prepare_optimizer(each)
            each._is_accelerate_prepared = True  # or a second `train` would wrap it again
            return each
        return each if isinstance(each, nn.Module) else stock(each, **kwargs)

    return prepare(objects[0]) if len(objects) == 1 else tuple(map(prepare, objects))


def take_over(trainer: Any, prepared: Any, is_online: bool) -> None:
    kind, accelerator = type(trainer), trainer.accelerator
    bases = _Online if is_online else _Prepared, kind
    trainer.__class__, trainer.sgemm_bi = (
        type(kind.__name__, bases, {"__module__": __name__}),
        prepared,
    )
    trainer.is_fsdp_enabled = False  # its checkpoints are those of one rank
    trainer.args._n_gpu = min(trainer.args.n_gpu, 1)  # or it would use DataParallel
    trainer._train_batch_size = trainer.args.train_batch_size
    accelerator.prepare = partial(_without_wrappers, accelerator, accelerator.prepare)
    accelerator.clip_grad_norm_ = prepared.clip
