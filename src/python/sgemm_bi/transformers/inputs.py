"""Derives positions from the attention mask, and reports padding that a model cannot ignore."""

from __future__ import annotations

import dis
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._core.reports import PADDING
from sgemm_bi.transformers import _private, alibi, logits, loss, outside_cache, packing
from sgemm_bi.transformers.adapters import adapt_peft
from sgemm_bi.transformers.fp8 import activations
from sgemm_bi.transformers.hybrids import kinds as hybrids
from sgemm_bi.transformers.hybrids.rows import seq_idx_for
from sgemm_bi.transformers.limits import makes_masks, report_limit, require_mode
from sgemm_bi.transformers.masks import LazyMask
from sgemm_bi.transformers.packing import Packing
from sgemm_bi.transformers.patching import Bound, add_pre_hook, code_of, parameters_of, uncompiled
from sgemm_bi.transformers.patterns import has_early_padding, has_gaps, is_capturing
from sgemm_bi.transformers.routing import BY_HAND, NAMES

# Finds padding in a mask that the model cannot ignore, and says why.
Limit = tuple[Callable[[Tensor], Tensor], str]


class Forward(Bound):
    """Takes the place of a model's `forward`, which PEFT calls without running its hooks."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.inner = vars(model).get("forward")  # another library's replacement
        self.uses_fp8 = False

    @property
    def __wrapped__(self) -> Any:
        """Also gives `inspect` the model's signature."""
        return self.inner or MethodType(type(self.module).forward, self.module)


class _Relay(Forward):
    """Of a model that holds another, and that may drop a collator's arguments on the way to it."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        drops_positions = "position_ids" not in parameters_of(model)
        self.relayed = (*packing.LENGTH_ARGUMENTS, "seq_idx", *["position_ids"] * drops_positions)
        self.habits = logits.Habits()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (
            kwargs.get("labels") is None
            or torch.compiler.is_compiling()
            or not loss.is_fused(self.module)
        ):
            return self._relay(args, kwargs)
        with logits.deferred(self.module, self.habits):
            return self._relay(args, kwargs)

    def _relay(self, args: Any, kwargs: Any) -> Any:
        offered = {name: kwargs[name] for name in self.relayed if kwargs.get(name) is not None}
        if not offered or "read_index" in kwargs:
            return self.__wrapped__(*args, **kwargs)
        return _call_with(packing.offered, offered, self.__wrapped__, args, kwargs)


@uncompiled
def _call_with(variable: ContextVar[Any], value: Any, function: Any, args: Any, kwargs: Any) -> Any:
    token = variable.set(value)
    try:
        return function(*args, **kwargs)
    finally:
        variable.reset(token)


class _Watch(Forward):
    """Of a model that makes its layers' masks."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.names = parameters_of(model)
        self.reads_mask = _reads_mask(model)
        self.first_position = first_position(model) if "position_ids" in self.names else None
        self.limits = list(_limits_of(model, self.names))
        self.has_own_window = _has_own_window(model)  # which ends at a static cache's last key
        self.packing_limit = packing_limit(model, self.names)
        self.is_causal = makes_masks(model, "causal") and getattr(
            model.config, "is_decoder", True
        ) | (not makes_masks(model, "bidirectional"))
        self.takes_text = "input_ids" in self.names
        self.is_hybrid = hybrids.is_hybrid(model)
        self.is_causal |= self.is_hybrid

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs, found = self.completed(args, kwargs)
        forward = self._sharing_codes if self._can_share_codes() else self.__wrapped__
        if found is None:
            return forward(*args, **kwargs)
        return _call_with(packing.current, found, forward, args, kwargs)

    def _can_share_codes(self) -> bool:
        """A hook could change a norm's result through `.data`, which its codes would miss."""
        return (
            self.uses_fp8
            and not torch.compiler.is_compiling()
            and not any(map(has_users_hook, self.module.modules()))
        )

    def _sharing_codes(self, *args: Any, **kwargs: Any) -> Any:
        return _call_with(
            activations.current, activations.Results(), self.__wrapped__, args, kwargs
        )

    @uncompiled
    def completed(self, args: Any, kwargs: Any) -> tuple[Any, Any, Packing | None]:
        require_mode()
        adapt_peft()
        if not self.takes_text:  # the lengths are those of the text that this model's wrapper has
            kwargs = {
                name: each for name, each in kwargs.items() if name not in packing.LENGTH_ARGUMENTS
            }
        if not self.reads_mask or outside_cache.recording.get() is not None:
            return args, kwargs, None
        given = dict(zip(self.names, args, strict=False)) | kwargs
        tokens = given.get("input_ids")
        tokens = given.get("inputs_embeds") if tokens is None else tokens
        cache = given.get("cache", given.get("past_key_values"))
        known = (packing.offered.get() or {}) | {
            name: each for name, each in given.items() if each is not None
        }
        found = self._packing(known, tokens, cache)
        if found is None:
            changes = self._for_padding(given, tokens, cache)
        else:
            changes = self._for_packing(given, found)
        if self.is_hybrid and tokens is not None:
            changes["seq_idx"] = seq_idx_for(
                found, known.get("attention_mask"), known.get("seq_idx"), tokens
            )
        for name, value in changes.items():
            if name in self.names[: len(args)]:
                place = self.names.index(name)
                args = (*args[:place], value, *args[place + 1 :])
            else:
                kwargs = kwargs | {name: value}
        return args, kwargs, found

    def _packing(self, given: dict[str, Any], tokens: Any, cache: Any) -> Packing | None:
        """Continuous batching has a cache of its own, and gives the layers all that they need."""
        paged = "read_index" in given or (
            cache is not None and not hasattr(cache, "get_seq_length")
        )
        if tokens is None or paged or not self.takes_text:
            return None
        mask, positions = given.get("attention_mask"), given.get("position_ids")
        if given.get("cu_seq_lens_q") is not None:
            if cache is not None and cache.get_seq_length():
                raise BadInputError("cu_seq_lens_q cannot go with a cache that holds tokens")
            if mask is not None and getattr(mask, "shape", None) != tokens.shape[:2]:
                raise BadInputError("cu_seq_lens_q can go only with a mask of [batch, tokens]")
            return packing.of_lengths(given, tokens, mask)
        if mask is not None or positions is None or positions.ndim != 2 or positions.shape[1] < 2:
            return None
        if is_capturing(tokens) or (cache is not None and cache.get_seq_length()):
            return None
        return packing.of_positions(positions, tokens)

    def _for_packing(self, given: dict[str, Any], found: Packing) -> dict[str, Any]:
        limit = self.packing_limit
        if found.offsets is None and not self.is_causal:
            limit = "an encoder attends across them without cu_seq_lens_q"
        if limit:
            report_limit(PADDING, f"packed sequences, where {limit}")
        changes: dict[str, Any] = {"attention_mask": None}
        if (
            self.first_position is not None
            and given.get("position_ids") is None
            and found.offsets is not None
        ):
            changes["position_ids"] = found.positions() + self.first_position
        return changes

    def _for_padding(self, given: dict[str, Any], tokens: Any, cache: Any) -> dict[str, Any]:
        mask, is_static = given.get("attention_mask"), getattr(cache, "is_compileable", False)
        if is_static and self.has_own_window:
            report_limit(
                PADDING, f"a static cache, where {type(self.module).__name__} has a window"
            )
        if isinstance(mask, dict):  # of a static cache, by the type of layer
            mask = next((each for each in mask.values() if getattr(each, "ndim", 0) == 4), None)
        real = mask.pattern.given["attention_mask"] if isinstance(mask, LazyMask) else mask
        if not isinstance(real, Tensor) or real.dim() != 2:
            return {}
        for shows, reason in self.limits:
            if shows(real.bool()):
                report_limit(PADDING, reason)
        if self.first_position is None or tokens is None or given.get("position_ids") is not None:
            return {}
        positions = (real.bool().cumsum(1) - 1).clamp_(min=0).to(
            tokens.device
        ) + self.first_position
        if is_static:  # its mask may be as long as the cache
            steps = torch.arange(tokens.shape[1], device=tokens.device)
            positions = positions[:, steps + cache.get_seq_length()]
        return {"position_ids": positions[:, -tokens.shape[1] :]}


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
    covered = {part for each in modules if hybrids.is_mixer(each) for part in each.modules()}
    if any(
        _mixes_tokens(each, "input_ids" in names and "pixel_values" not in names)
        for each in modules
        if each not in covered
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
    needs_none = has_bias or any(map(alibi.is_routed, modules)) or hybrids.has_only_mixers(model)
    if "position_ids" not in names and not needs_none:
        yield has_early_padding, f"{early} {kind} takes no position_ids"
    if has_bias or _has_own_window(model):
        yield has_gaps, f"padding inside a sequence, where {kind} measures distances by index"


def packing_limit(model: PreTrainedModel, names: list[str]) -> str:
    """Why a packed sequence may differ from that sequence alone, as one after padding may."""
    kind = type(model).__name__
    for shows, reason in _limits_of(model, names):
        if shows is not has_gaps:
            return reason.partition("where ")[2]
    if _private.attention_of(model) == BY_HAND or not makes_masks(model):
        return f"{kind} has attention of its own"
    if model.config.is_encoder_decoder or getattr(model.config, "add_cross_attention", False):
        return f"{kind} attends to another sequence too"
    return ""


class ModeCheck:
    """A hook, which leaves `forward` to the trainers that wrap it."""

    @uncompiled
    def __call__(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        require_mode()


def has_users_hook(module: nn.Module) -> bool:
    """Transformers' and PEFT's own only collect outputs on request, or ask for gradients."""
    return any(
        not isinstance(each, ModeCheck)
        and getattr(each, "__module__", "").partition(".")[0] not in ("transformers", "peft")
        for each in private.forward_hooks_of(module)
    )


def is_watched(model: nn.Module) -> bool:
    return any(isinstance(each, ModeCheck) for each in private.pre_hooks_of(model))


def watch(model: PreTrainedModel) -> None:
    """A model that holds another one leaves the mask to that."""
    if not add_pre_hook(model, ModeCheck()):  # it has been prepared
        return
    models = [each for each in model.modules() if isinstance(each, PreTrainedModel)][1:]
    holds = any("attention_mask" in parameters_of(each) for each in models)
    model.forward = _Relay(model) if holds else _Watch(model)
