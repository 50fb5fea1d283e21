"""Derives positions from the attention mask, and reports padding that a model cannot ignore."""

from __future__ import annotations

import dis
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sgemm_bi.torch._core.reports import PADDING
from sgemm_bi.transformers import _private, alibi
from sgemm_bi.transformers.limits import report_limit, require_mode
from sgemm_bi.transformers.masks import LazyMask
from sgemm_bi.transformers.patching import add_pre_hook, code_of, parameters_of, uncompiled
from sgemm_bi.transformers.patterns import has_early_padding, has_gaps
from sgemm_bi.transformers.routing import BY_HAND, NAMES

# Finds padding in a mask that the model cannot ignore, and says why.
Limit = tuple[Callable[[Tensor], Tensor], str]


@dataclass(eq=False)
class _Watch:
    """Takes the place of a model's `forward`, which PEFT calls without running its hooks."""

    model: nn.Module
    inner: Callable[..., Any] | None  # another library's replacement
    names: list[str]
    first_position: int | None
    limits: list[Limit]
    has_own_window: bool = False  # which ends at the last key, even of a static cache

    @property
    def __wrapped__(self) -> Any:
        """Also gives `inspect` the model's signature."""
        return self.inner or MethodType(type(self.model).forward, self.model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self.completed(args, kwargs)
        return self.__wrapped__(*args, **kwargs)

    @uncompiled
    def completed(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        require_mode()
        given = dict(zip(self.names, args, strict=False)) | kwargs
        mask = given.get("attention_mask")
        cache: Any = given.get("cache", given.get("past_key_values"))
        is_static = getattr(cache, "is_compileable", False)
        if is_static and self.has_own_window:
            report_limit(PADDING, f"a static cache, where {type(self.model).__name__} has a window")
        if isinstance(mask, dict):  # of a static cache, by the type of layer
            mask = next(iter(mask.values()), None)
        real = mask.pattern.given["attention_mask"] if isinstance(mask, LazyMask) else mask
        if not isinstance(real, Tensor) or real.dim() != 2:
            return args, kwargs
        for shows, reason in self.limits:
            if shows(real.bool()):
                report_limit(PADDING, reason)
        tokens = given.get("input_ids")
        tokens = given.get("inputs_embeds") if tokens is None else tokens
        if self.first_position is None or tokens is None or given.get("position_ids") is not None:
            return args, kwargs
        positions = (real.bool().cumsum(1) - 1).clamp_(min=0).to(
            tokens.device
        ) + self.first_position
        if is_static:  # its mask may be as long as the cache
            positions = positions[
                :, torch.arange(tokens.shape[1], device=tokens.device) + cache.get_seq_length()
            ]
        positions = positions[:, -tokens.shape[1] :]
        place = self.names.index("position_ids")
        if place < len(args):
            return (*args[:place], positions, *args[place + 1 :]), kwargs
        return args, kwargs | {"position_ids": positions}


def first_position(model: nn.Module) -> int:
    """RoBERTa and its kin count from after their padding index."""
    modules: Any = model.modules()
    for each in modules:
        if "create_position_ids_from_input_ids" in code_of(type(each).forward).co_names:
            return int(each.padding_idx) + 1
    return 0


def _mixes_tokens(module: Any, of_text: bool) -> bool:
    mixers = nn.Conv1d, nn.AvgPool1d, nn.MaxPool1d, *[nn.Conv2d] * of_text
    convolves = isinstance(module, mixers) and vars(module)["kernel_size"] not in (1, (1,), (1, 1))
    return (
        convolves
        or getattr(module, "trigram_input", False)
        or hasattr(module, "one_sided_attn_window_size")
    )


def _reads_mask(model: nn.Module) -> bool:
    """Whisper's encoder takes one and ignores it."""
    steps = dis.get_instructions(code_of(type(model).forward))
    return any(
        "LOAD_" in each.opname and each.opname != "LOAD_CONST" and "attention_mask" in each.argrepr
        for each in steps
    )


def _has_padding(real: Tensor) -> Tensor:
    return ~real.all()


def _has_own_window(model: PreTrainedModel) -> bool:
    return _private.attention_of(model) == BY_HAND and any(
        "window" in each for each in vars(model.config)
    )


def _limits_of(model: PreTrainedModel, names: list[str]) -> Iterator[Limit]:
    kind, modules = type(model).__name__, list(model.modules())
    implementation = _private.attention_of(model)
    if any(
        _mixes_tokens(each, "input_ids" in names and "pixel_values" not in names)
        for each in modules
    ):
        yield _has_padding, f"padding, where {kind} mixes neighbouring tokens"
    early = "padding before a token, where"
    if implementation not in NAMES:
        yield has_early_padding, f"{early} {kind} has attention of its own"
    if any(getattr(each, "attn_temperature_tuning", False) for each in modules):
        yield has_early_padding, f"{early} {kind} scales its queries by their index"
    if any(hasattr(each, "block_len") for each in modules):
        yield has_early_padding, f"{early} {kind} cuts its sequence into blocks"
    has_bias = any(hasattr(each, "relative_attention_bias") for each in modules)
    if "position_ids" not in names and not (has_bias or any(map(alibi.is_routed, modules))):
        yield has_early_padding, f"{early} {kind} takes no position_ids"
    if has_bias or _has_own_window(model):
        yield has_gaps, f"padding inside a sequence, where {kind} measures distances by index"


class _ModeCheck:
    """A hook, which leaves `forward` to the trainers that wrap it."""

    @uncompiled
    def __call__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        require_mode()


def watch(model: PreTrainedModel) -> None:
    """A model that holds another one leaves the mask to that."""
    if not add_pre_hook(model, _ModeCheck()):  # it has been prepared
        return
    models = [each for each in model.modules() if isinstance(each, PreTrainedModel)][1:]
    if _reads_mask(model) and not any("attention_mask" in parameters_of(each) for each in models):
        names, inner = parameters_of(model), vars(model).get("forward")
        first = first_position(model) if "position_ids" in names else None
        limits = list(_limits_of(model, names))
        model.forward = _Watch(model, inner, names, first, limits, _has_own_window(model))
