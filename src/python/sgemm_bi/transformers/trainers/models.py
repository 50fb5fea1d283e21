"""Prepares a trainer's models: their kernels, their scores, autocast and their shards."""

from __future__ import annotations

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from sgemm_bi.transformers.models import prepare_model
from sgemm_bi.transformers.trainers import _private, sampling, scoring, sharding
from sgemm_bi.transformers.trainers.kinds import Kind


def is_to_be_sharded(trainer: Any) -> bool:
    """accelerate would ignore `fsdp` on a CPU."""
    return bool(trainer.args.fsdp or _fsdp_plugin(trainer) or sharding.is_fsdp(trainer.model))


def _fsdp_plugin(trainer: Any) -> Any:
    return getattr(trainer.accelerator.state, "fsdp_plugin", None)


def _fsdp_option(trainer: Any, name: str, default: Any) -> Any:
    return getattr(_fsdp_plugin(trainer), name, (trainer.args.fsdp_config or {}).get(name, default))


def layers_of(model: nn.Module, trainer: Any) -> list[str]:
    """The names of the classes that FSDP2 gathers one at a time."""
    chosen = _fsdp_option(trainer, "transformer_cls_names_to_wrap", None)
    chosen = chosen or _fsdp_option(trainer, "transformer_layer_cls_to_wrap", None)
    return (
        chosen.split(",")
        if isinstance(chosen, str)
        else list(chosen or _private.layer_classes(model))
    )


def _shard(model: nn.Module, trainer: Any) -> None:
    from torch.distributed.fsdp import CPUOffloadPolicy

    options = {"reshard_after_forward": bool(_fsdp_option(trainer, "reshard_after_forward", True))}
    offloads = _fsdp_option(trainer, "cpu_offload", False)
    if offloads is True or isinstance(offloads, CPUOffloadPolicy):
        options["offload_policy"] = CPUOffloadPolicy(trainer.args.device.type == "cuda")  # type: ignore[assignment]
    names = {id(each): name for name, each in model.named_parameters()}
    sharding.shard(model, trainer, layers_of(model, trainer), **options)
    if model is trainer.model and trainer.optimizer is not None:  # the user's own
        for group in trainer.optimizer.param_groups:
            group["params"] = [model.get_parameter(names[id(each)]) for each in group["params"]]


def _with_kernels(model: nn.Module, fp8: bool = False) -> None:
    if any(isinstance(each, PreTrainedModel) for each in model.modules()):
        prepare_model(model, fp8=fp8)


def prepare(
    model: nn.Module, trainer: Any, kind: Kind, fp8: bool, is_reference: bool = False
) -> None:
    """The policy, or a reference model."""
    is_users_shards, shards = (
        sharding.is_fsdp(model) and not is_reference,
        is_to_be_sharded(trainer),
    )
    _private.remove_autocast(model)
    _with_kernels(model, fp8)
    if kind is not Kind.PLAIN:
        inner = scoring.language_model(model)
        inner.forward = scoring.Scorer(inner, trainer.temperature if kind.is_online else 1.0)
    if kind.is_online:
        sampling.without_dropout(model)
    if is_reference:
        model.eval()
    sharding.broadcast(model, trainer.args.device)
    _private.add_autocast(model, trainer.accelerator)
    if shards and not is_users_shards:
        _shard(model, trainer)
    if shards:
        model.register_load_state_dict_pre_hook(sharding.load_whole_tensors)
        if _fsdp_option(trainer, "activation_checkpointing", False) and not is_reference:
            model.gradient_checkpointing_enable()  # type: ignore[operator]


def prepare_reward(model: nn.Module, trainer: Any) -> None:
    _private.remove_autocast(model)
    _with_kernels(model.eval())
    sharding.broadcast(model, trainer.args.device)
    _private.add_autocast(model, trainer.accelerator)
