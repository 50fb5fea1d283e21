"""Records a model's quantised layers in its configuration, and rebuilds them from that."""

from __future__ import annotations

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch.quantized import FORMAT_VERSION
from sgemm_bi.torch.quantized_modules import QuantizedLinear
from sgemm_bi.transformers import configs
from sgemm_bi.transformers.quantizer import QuantizationConfig


def record(root: nn.Module) -> None:
    model = next((each for each in root.modules() if isinstance(each, PreTrainedModel)), None)
    if model is None:
        return
    layers = {
        name.removesuffix(".base_layer"): [each.format, each.group_size]  # as PEFT wraps it
        for name, each in model.named_modules(remove_duplicate=False)
        if isinstance(each, QuantizedLinear)
    }
    if layers:
        configs.unshare(root)
        model.config.quantization_config = QuantizationConfig(layers, FORMAT_VERSION)


def make_room(model: Any, config: QuantizationConfig) -> None:
    """The model may have a head that the saved one lacked, or lack one that it had."""
    if config.format_version != FORMAT_VERSION:
        raise BadInputError(
            f"format_version is {config.format_version!r}, but this release reads {FORMAT_VERSION}"
        )
    prefix = f"{model.base_model_prefix}."
    saved = {name.removeprefix(prefix): each for name, each in config.layers.items()}
    for name, layer in list(model.named_modules(remove_duplicate=False)):
        if name.removeprefix(prefix) in saved:
            empty = QuantizedLinear.shaped_like(layer, *saved[name.removeprefix(prefix)])
            for header, value in empty._headers().items():  # which transformers loads as buffers
                empty.register_buffer(header, value)
            model.set_submodule(name, empty)
            model.all_tied_weights_keys.pop(f"{name}.weight", None)  # it has codes of its own


def check_headers(model: nn.Module) -> None:
    """After loading. They then stop being buffers."""
    for name, layer in model.named_modules():
        for header, own in layer._headers().items() if isinstance(layer, QuantizedLinear) else ():
            if (stored := getattr(layer, header).tolist()) != own.tolist():
                raise BadInputError(
                    f"{name}.{header} is {stored}, but the configuration has {own.tolist()}"
                )
            delattr(layer, header)
