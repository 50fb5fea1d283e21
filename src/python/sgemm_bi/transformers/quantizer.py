"""Lets `from_pretrained` load our quantised models, and keep an FP8 checkpoint's codes anywhere.

transformers imports this with its own quantisers, so it imports the rest of the package only when
it has a model to load.
"""

from __future__ import annotations

import sys
from typing import Any

from torch import nn
from transformers.quantizers.auto import (
    AUTO_QUANTIZER_MAPPING,
    register_quantization_config,
    register_quantizer,
)
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

METHOD, FP8 = "sgemm_bi", "fp8"
WAS_DEQUANTIZED = "sgemm_bi_was_dequantized"  # marks a model, unless its user asked for that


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


def _mode_has_tensor_cores() -> bool:
    mode = sys.modules.get("sgemm_bi.torch.mode")
    return bool(mode and (settings := mode.current_settings()) and settings.tensor_cores)


class Fp8Quantizer(FineGrainedFP8HfQuantizer):  # type: ignore[misc]
    """Transformers' own dequantises without an FP8 GPU. Outside the mode, this is that one."""

    _keeps_codes = _fell_back = False

    @property
    def is_trainable(self) -> bool:
        return _mode_has_tensor_cores() or super().is_trainable

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        wants_codes = not self.quantization_config.dequantize
        self._keeps_codes = wants_codes and _mode_has_tensor_cores()
        if not self._keeps_codes:
            super().validate_environment(*args, **kwargs)
            self._fell_back = wants_codes and self.quantization_config.dequantize

    def _process_model_after_weight_loading(self, model: nn.Module, **kwargs: Any) -> Any:
        result = super()._process_model_after_weight_loading(model, **kwargs)
        if self._fell_back:
            setattr(model, WAS_DEQUANTIZED, True)
        if self._keeps_codes:
            from sgemm_bi.transformers.fp8 import choosing, layers

            layers.adapt(model, choosing.with_codes(model))
        return result


AUTO_QUANTIZER_MAPPING[FP8] = Fp8Quantizer
