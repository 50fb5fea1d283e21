"""The layers of transformers whose formulas the kernels have. transformers calls them mixers."""

from __future__ import annotations

from typing import Any

from torch import nn

from sgemm_bi import _c

DELTA_NETS = "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen3NextGatedDeltaNet"
MAMBAS = "Mamba2Mixer", "NemotronHMamba2Mixer", "GraniteMoeHybridMambaLayer", "FalconH1Mixer"
SHORT_CONVOLUTIONS = ("Lfm2ShortConv",)

# A configuration's `layer_types` beside those.
LAYER_TYPES = {"linear_attention", "conv", "hybrid", "mlp"}


def name_of(module: nn.Module) -> str:
    """Of the class of transformers' whose `forward` it has. FSDP2, for one, makes subclasses."""
    owner = next(each for each in type(module).__mro__ if "forward" in vars(each))
    return owner.__name__ if owner.__module__.startswith("transformers.models.") else ""


def convolution_of(mixer: Any) -> Any:
    return mixer.conv if name_of(mixer) in SHORT_CONVOLUTIONS else mixer.conv1d


def is_mixer(module: Any) -> bool:
    name = name_of(module)
    if name not in (*DELTA_NETS, *MAMBAS, *SHORT_CONVOLUTIONS):
        return False
    names = "head_k_dim", "head_v_dim", "head_dim", "ssm_state_size"
    return (
        module.conv_kernel_size <= _c.SHORT_CONV_MAX_TAPS
        and max(getattr(module, each, 0) for each in names) <= _c.DELTA_MAX_DIM
        and getattr(module, "activation", "silu") in ("silu", "swish")
    )


def is_hybrid(model: nn.Module) -> bool:
    return any(map(is_mixer, model.modules()))


def has_only_mixers(model: Any) -> bool:
    """And so no attention and no positions."""
    return is_hybrid(model) and not hasattr(model.config.get_text_config(), "num_attention_heads")
