"""Refuses the settings under which a trainer's weights would depend on more than they may."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._core.sharded import is_sharded, row_group
from sgemm_bi.transformers.trainers import sharding
from sgemm_bi.transformers.trainers.kinds import Kind, is_overridden
from sgemm_bi.transformers.trainers.sampling import GENERATION_KWARGS

_SPLIT = "its loss depends on the micro-batch by definition"
_KERNELS = "it runs kernels that the mode cannot see"
_UNSEEDED = "its samples cannot be seeded one by one"
_UNITS = "unit_tokens decides what a pass holds"
_PARALLEL = "only data parallelism and FSDP2 keep the bits"

# For each argument: the values that are accepted, and why others are not.
_ARGUMENTS: dict[str, tuple[tuple[Any, ...], str]] = {
    "average_tokens_across_devices": ((True,), "its loss depends on the ranks by definition"),
    "neftune_noise_alpha": ((None,), "its noise depends on the micro-batch's padding"),
    "auto_find_batch_size": ((False,), _UNITS),
    "train_sampling_strategy": (("random", "sequential", "group_by_length"), _UNITS),
    "use_liger_kernel": ((False,), _KERNELS),
    "deepspeed": ((None,), _PARALLEL),
    "top_entropy_quantile": ((1,), _SPLIT),
    "entropy_coef": ((0,), _SPLIT),
    "use_adaptive_entropy": ((False,), _SPLIT),
    "min_p": ((None, 0), "Sampler does not have it"),
    "repetition_penalty": ((1,), "generate would count the padding"),
    "vllm_structured_outputs_regex": ((None,), "generate could not replay it"),
}
_LOSSES = {Kind.DPO: ("aot", "aot_unpaired", "sft"), Kind.GRPO: ("bnpo",)}

# An element's update depends on that element alone.
_ELEMENTWISE = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD"


def _refuse(found: Iterator[tuple[str, str]]) -> None:
    for what, why in found:
        raise BadInputError(f"prepare_trainer refuses {what}, because {why}")


def _of_rollouts(trainer: Any) -> Iterator[tuple[str, str]]:
    args = trainer.args
    for name in "rollout_func", "tools", "environment_factories":
        if getattr(trainer, name, None):
            yield name.replace("factories", "factory"), _UNSEEDED
    if args.use_vllm and args.vllm_mode != "colocate":
        yield f"vllm_mode={args.vllm_mode!r}", _UNSEEDED
    known = ("min_tokens", "max_tokens", "ignore_eos", "stop_token_ids") if args.use_vllm else ()
    for name in sorted(set(args.generation_kwargs or ()) - {*GENERATION_KWARGS, *known}):
        yield f"{name} in generation_kwargs", "it may depend on the batch or on the engine"


def _of_settings(trainer: Any, kind: Kind, is_sharded_run: bool) -> Iterator[tuple[str, str]]:
    args, accelerator = trainer.args, trainer.accelerator
    for name, (accepted, why) in _ARGUMENTS.items():
        if (value := getattr(args, name, accepted[0])) not in accepted:
            yield f"{name}={value!r}", why
    losses = getattr(args, "loss_type", None) or ()
    for each in [losses] if isinstance(losses, str) else losses:
        if each in _LOSSES.get(kind, ()):
            yield f"loss_type={each!r}", _SPLIT
    if getattr(trainer, "aux_loss_enabled", False):
        yield "the experts' balancing loss", f"{_SPLIT}. Set router_aux_loss_coef=0"
    if trainer.is_deepspeed_enabled:
        yield "DeepSpeed", _PARALLEL
    if (config := accelerator.parallelism_config) and config.non_data_parallel_size > 1:
        yield "parallelism_config", _PARALLEL
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    if getattr(plugin, "fsdp_version", (args.fsdp_config or {}).get("version", 2)) != 2:
        yield "FSDP's version 1", _PARALLEL
    if getattr(plugin, "cpu_ram_efficient_loading", False) and getattr(trainer, "ref_model", None):
        yield "cpu_ram_efficient_loading beside a reference model", "TRL would shard it empty"
    if accelerator.mixed_precision not in ("no", "bf16", "fp16"):
        yield f"mixed_precision={accelerator.mixed_precision!r}", _KERNELS
    if any(each in args.optim for each in ("lomo", "layerwise")):
        yield f"optim={args.optim.value!r}", "it steps in each backward pass"
    for method in "get_train_dataloader", "get_batch_samples":
        if is_overridden(trainer, method):
            yield f"a trainer with its own {method}", "the global batch is read and cut here"
    if kind.is_online:
        yield from _of_rollouts(trainer)
        has_copy = args.use_vllm and (is_sharded_run or args.vllm_tensor_parallel_size > 1)
        if has_copy and hasattr(trainer.model, "get_base_model"):
            yield "PEFT with a sharded model and use_vllm", "merged adapters give other logits"


def check_settings(trainer: Any, kind: Kind, is_sharded_run: bool) -> None:
    _refuse(_of_settings(trainer, kind, is_sharded_run))


def _of_model(model: Any, trainer: Any) -> Iterator[tuple[str, str]]:
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    if getattr(config, "output_router_logits", False):
        yield "output_router_logits=True", _SPLIT
    if trainer.can_return_loss and "logit_scale" in dict(model.named_parameters(recurse=False)):
        yield f"{type(model).__name__}'s contrastive loss", _SPLIT
    for name, each in model.named_modules():
        is_batch_norm = isinstance(
            each, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm
        )
        if is_batch_norm or getattr(each, "track_running_stats", False):
            yield f"the batch statistics of {name}", _SPLIT
    for name, each in model.named_parameters():
        if is_sharded(each) and not (sharding.is_fsdp(model) and row_group(each)):
            yield f"the shards of {name}", "only FSDP2's shards of rows keep the bits"


def check_model(model: nn.Module, trainer: Any) -> None:
    _refuse(_of_model(model, trainer))


def check_sharded_optimizer(optimizer: object) -> None:
    if not isinstance(
        optimizer, tuple(getattr(torch.optim, each) for each in _ELEMENTWISE.split())
    ):
        why = "its steps may depend on the shards"
        _refuse(iter([(f"{type(optimizer).__name__} under FSDP2", why)]))
