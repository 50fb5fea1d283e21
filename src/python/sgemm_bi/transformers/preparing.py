"""What `prepare_model` does to a model of transformers."""

from __future__ import annotations

from torch import nn
from transformers import PreTrainedModel

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.transformers import buffers, configs, fusion, inputs, limits, loss, routing
from sgemm_bi.transformers.decoding import generation
from sgemm_bi.transformers.fp8 import choosing
from sgemm_bi.transformers.fp8 import layers as fp8_layers
from sgemm_bi.transformers.hybrids import layers


def _without_hub_kernels(model: PreTrainedModel) -> None:
    """They can be on by default, but exist for some devices alone, and may bypass the mode."""
    if getattr(model, "use_kernels", False):
        if not hasattr(model, "reset_kernels"):
            raise BadInputError("the model runs kernels from the hub: load it without use_kernels")
        model.reset_kernels()


def prepare(root: nn.Module, fp8: bool) -> None:
    limits.require_mode()
    modules = list(root.modules()) if isinstance(root, nn.Module) else []
    models = [each for each in modules if isinstance(each, PreTrainedModel)]
    if not models:
        raise BadInputError(
            f"the model is a {type(root).__name__}, which holds no PreTrainedModel of transformers"
        )
    limits.report_layers(modules)  # first, so that a refused model stays as it was
    in_fp8 = choosing.with_codes(root) or (choosing.to_quantize(root) if fp8 else [])
    if in_fp8:
        fp8_layers.require_tensor_cores()
    for model in models:
        _without_hub_kernels(model)
    for module in modules:
        layers.check(module)
    if not all(map(inputs.is_watched, models)):
        configs.unshare(root)
    for model in models:
        buffers.rebuild(model)
        routing.route(model)
        loss.fuse(model)
    for model in models:
        inputs.watch(model)
        generation.adapt(model)
    fp8_layers.adapt(root, in_fp8)
    for module in modules:
        layers.adapt(module)
        limits.watch_rope(module)
    fusion.fuse(modules)
