"""Lets `from_pretrained` load what `save_pretrained` stored of a quantised model.

transformers imports this with its own quantisers, so it imports the rest of the package only when
it has a model to load.
"""

from __future__ import annotations

from typing import Any

from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

METHOD = "sgemm_bi"


@register_quantization_config(METHOD)
class QuantizationConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """`layers` gives each quantised layer's format and group size, by its name."""

    def __init__(self, layers: dict[str, list[Any]], format_version: int, **unused: Any) -> None:
        self.quant_method, self.layers, self.format_version = METHOD, layers, format_version


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    requires_calibration = True  # it only loads, and `quantize_model` converts
    is_trainable = True

    def is_serializable(self, *unused: Any, **others: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: nn.Module, **unused: Any) -> None:
        from sgemm_bi.transformers.quantized_models import make_room

        make_room(model, self.quantization_config)

    def _process_model_after_weight_loading(self, model: nn.Module, **unused: Any) -> None:
        from sgemm_bi.transformers.quantized_models import check_headers

        check_headers(model)
