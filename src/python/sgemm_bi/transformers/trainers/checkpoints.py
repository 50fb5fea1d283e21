"""Checkpoints that resume on any ranks, sharded or not, with nothing left out."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_NAME, PreTrainedModel
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from sgemm_bi.audit.checksums import checksums_of
from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.transformers.trainers import _private, ranks, sharding

_OWN_FILE = "sgemm_bi.pt"
_FORMAT = 1


def _whole_state(model: torch.nn.Module, wanted: bool) -> Any:
    sharding.reshard(model)
    return sharding.gathered(dict(model.state_dict(keep_vars=True)), wanted)


def save_sharded_model(trainer: Any, stock: Callable[[], None]) -> None:
    state = _whole_state(trainer.model, trainer.args.should_save)
    with _private.saving_state(trainer, state):
        stock()


def _trained(trainer: Any) -> dict[str, str]:
    sharding.reshard(trainer.model)
    return checksums_of(
        {name: each for name, each in trainer.model.named_parameters() if each.requires_grad}
    )


def save_rest(trainer: Any, folder: str, data: Any, stock: Callable[[], None]) -> None:
    """All but the model. `data` is what the source of the steps needs to go on."""
    saves = trainer.args.should_save
    with contextlib.ExitStack() as stack:
        if sharding.is_fsdp(trainer.model):
            state = sharding.gathered(trainer.optimizer.state_dict(), saves)
            stack.enter_context(ranks.shadowing(trainer.optimizer, state_dict=lambda: state))
        stock()
    moves = getattr(trainer.args, "sync_ref_model", False)
    own = {
        "format": _FORMAT,
        "weights": _trained(trainer),
        "data": data,
        "reference": _whole_state(trainer.ref_model, saves) if moves else None,
    }
    if saves:
        torch.save(own, Path(folder, _OWN_FILE))


def load_model(model: Any, folder: str, stock: Callable[[], None]) -> None:
    """`Trainer` skips the weights that `save_pretrained` has renamed or split, such as experts.

    Older ones also skip the adapter that is trained, if a reference adapter was saved beside it.
    """
    skipped: list[str] = []
    with model.register_load_state_dict_post_hook(
        lambda _, keys: skipped.extend(keys.unexpected_keys)
    ):
        stock()
    if skipped and isinstance(model, PreTrainedModel) and Path(folder, CONFIG_NAME).exists():
        kind: Any = next(each for each in type(model).__mro__ if not sharding.is_fsdp(each))
        model.load_state_dict(kind.from_pretrained(folder, dtype=model.dtype).state_dict())
    if (
        len(getattr(model, "peft_config", ())) > 1
        and Path(folder, ADAPTER_SAFE_WEIGHTS_NAME).exists()
    ):
        import peft

        peft.set_peft_model_state_dict(model, peft.load_peft_weights(folder, "cpu"))


def _read(path: Path) -> Any:
    return torch.load(path, "cpu", weights_only=True, mmap=True)


def _load_optimizer(trainer: Any, folder: str) -> None:
    """Each rank reads only its own shards."""
    state = _read(Path(folder, OPTIMIZER_NAME))
    parameters = [each for group in trainer.optimizer.param_groups for each in group["params"]]
    for number, values in state["state"].items():
        for name, each in values.items():
            part = sharding.shard_like(each, parameters[number])
            values[name] = each.clone() if part is each and torch.is_tensor(each) else part
    trainer.optimizer.load_state_dict(state)
    trainer.lr_scheduler.load_state_dict(
        torch.load(Path(folder, SCHEDULER_NAME), weights_only=True)
    )


def load_rest(trainer: Any, folder: str, checks: bool) -> Any:
    """Gives the `data` that was saved. With `checks`, the weights must be those that were."""
    if not Path(folder, OPTIMIZER_NAME).is_file():
        raise BadInputError(
            f"{folder} has no {OPTIMIZER_NAME}, so training cannot go on as it would have. "
            "To start afresh from its weights, load them with from_pretrained"
        )
    if trainer.args.ignore_data_skip:
        raise BadInputError("prepare_trainer refuses ignore_data_skip=True, which repeats data")
    _load_optimizer(trainer, folder)
    if not Path(folder, _OWN_FILE).exists():  # a trainer that was not prepared has saved it
        return None
    own = _read(Path(folder, _OWN_FILE))
    if own["format"] != _FORMAT:
        raise BadInputError(f"{folder} has format {own['format']}, from a later sgemm-bi")
    for name, checksum in _trained(trainer).items() if checks else ():
        if own["weights"].get(name, checksum) != checksum:
            raise BadInputError(f"{name} was not loaded from {folder} as it was saved")
    if own["reference"] is not None:
        trainer.ref_model.load_state_dict(own["reference"])
    return own["data"]
