"""Reports what no kernel can make invariant."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from sgemm_bi.torch._core.reports import LENGTH, RECURRENCE, NotCovered, report
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch.mode import current_settings
from sgemm_bi.transformers import _private
from sgemm_bi.transformers.hybrids import kinds as hybrids
from sgemm_bi.transformers.patching import add_pre_hook, globals_of, uncompiled


def require_mode() -> Settings:
    settings = current_settings()
    if settings is None:
        raise RuntimeError(
            "prepare_model, and a model that it has prepared, run only inside "
            "sgemm_bi.set_batch_invariant_mode()"
        )
    return settings


def report_limit(name: str, reason: str) -> None:
    settings = require_mode()
    report(name, NotCovered(reason), settings.strict and name not in settings.allow)


# A configuration's `layer_types` in which a token's result follows from the tokens that it sees.
_PLAIN_LAYERS = {
    "full_attention",
    "sliding_attention",
    "chunked_attention",
    "window_attention",
    "moe",
}


def makes_masks(model: PreTrainedModel, kind: str = "") -> bool:
    """Whether its code has transformers make them, with a function whose name has `kind`."""
    names = (name for each in {*map(type, model.modules())} for name in globals_of(each))
    return any(name.startswith("create_") and name.endswith(f"{kind}_mask") for name in names)


def _limits_of(module: nn.Module, is_hybrid: bool) -> Iterator[tuple[str, str]]:
    if isinstance(module, PreTrainedModel):
        if module.can_generate() and not makes_masks(module, "" if is_hybrid else "causal"):
            yield RECURRENCE, "decodes by a formula of its own"
        known = _PLAIN_LAYERS | (hybrids.LAYER_TYPES if is_hybrid else set())
        for layer in sorted(set(getattr(module.config, "layer_types", None) or ()) - known):
            yield RECURRENCE, f"has {layer} layers, which padding and decoding change"
    convolves = any(
        isinstance(each, nn.Conv1d) and each.kernel_size[0] > 1 for each in module.children()
    )
    is_stateful = getattr(module, _private.IS_STATEFUL, False) and not is_hybrid
    is_layer = getattr(module, "layer_idx", None) is not None
    if is_stateful or (convolves and is_layer and not hybrids.is_mixer(module)):
        yield RECURRENCE, "keeps a state, which padding and decoding change"
    if hasattr(module, "expert_capacity"):
        yield LENGTH, "drops the tokens that an expert has no room for"


def report_layers(modules: Iterable[nn.Module]) -> None:
    modules = list(modules)
    is_hybrid = any(map(hybrids.is_mixer, modules))
    found = {
        name: f"{type(each).__name__} {reason}"
        for each in modules
        for name, reason in _limits_of(each, is_hybrid)
    }
    for name, reason in found.items():
        report_limit(name, reason)


class _RopeWatch:
    """Beyond `limit` positions, the frequencies follow the batch's longest sequence."""

    def __init__(self, limit: int) -> None:
        self.limit = limit

    @uncompiled
    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
        # Dynamic RoPE also keeps an earlier call's frequencies until a shorter one comes.
        length = int(positions.max()) + 1
        stale = (
            length == self.limit < getattr(module, "max_seq_len_cached", 0)
            and module.rope_type == "dynamic"
        )
        if length > self.limit or stale:
            report_limit(LENGTH, f"{type(module).__name__} rescales beyond {self.limit} positions")


def rope_limit(module: Any) -> int | None:
    """Of a module that rescales its frequencies beyond so many positions."""
    kinds = getattr(module, "rope_type", None)
    if not isinstance(kinds, str | dict) or not hasattr(module, "config"):
        return None
    limits = []
    for layer, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
        if "dynamic" in kind:
            limits.append(module.config.max_position_embeddings)
        elif kind == "longrope":
            parameters = module.config.rope_parameters
            limits.append(parameters.get(layer, parameters)["original_max_position_embeddings"])
    return min(limits, default=None)


def watch_rope(module: nn.Module) -> None:
    if (limit := rope_limit(module)) is not None:
        add_pre_hook(module, _RopeWatch(limit))
