"""The `forward` of linear layers and experts in FP8, and putting it in their place."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations import moe

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._ops.fp8 import multiply, working_type
from sgemm_bi.torch._ops.fp8_weights import quantized_by_blocks
from sgemm_bi.torch.fp8 import check_master
from sgemm_bi.torch.mode import current_settings
from sgemm_bi.transformers import _private
from sgemm_bi.transformers.fp8 import activations, holding
from sgemm_bi.transformers.fp8.matrices import OF_EXPERTS, SCALES, Matrix, are_experts, matrices_of
from sgemm_bi.transformers.inputs import Forward
from sgemm_bi.transformers.patching import replace, replacement_of, with_globals


def require_tensor_cores() -> None:
    if (settings := current_settings()) and not settings.tensor_cores:
        raise BadInputError("FP8 layers need tensor cores, but the mode has tensor_cores=False")


def _times(x: Tensor, matrix: Matrix, bias: Tensor | None, offsets: Tensor | None = None) -> Tensor:
    require_tensor_cores()
    cast, master = x.to(working_type(x)), None
    if matrix.has_codes:
        weights = matrix.codes()
    else:
        master = matrix.as_rows(getattr(*matrix))
        dtype = check_master(master, x)
        held = None if torch.compiler.is_compiling() else holding.current.get()
        if held and (codes := held.codes_of(matrix, dtype)):
            weights = codes
        else:
            weights = quantized_by_blocks(master := master.to(dtype), matrix.parts)
    coded = activations.codes_of(x, cast)
    return multiply(cast, weights, bias, master=master, offsets=offsets, coded=coded)


def _linear_forward(module: Any, input: Tensor) -> Tensor:
    return _times(input, Matrix(module, "weight"), module.bias)


class _Experts:
    """Stands for a module in transformers' code, which passes its matrices on unread."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __getattr__(self, name: str) -> Any:
        return Matrix(self.module, name) if name in OF_EXPERTS else getattr(self.module, name)


def _grouped_linear(
    input: Tensor, weight: Matrix, offs: Tensor, bias: Tensor | None = None, **unused: Any
) -> Tensor:
    """The bias has a row for each of the input's."""
    y = _times(input, weight, None, offs)
    return y if bias is None else y + bias.to(y.dtype)


_sorting_forward: Callable[..., Any] = with_globals(
    moe.grouped_mm_experts_forward, **{_private.GROUPED_LINEAR: _grouped_linear}
)


def _experts_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return _sorting_forward(_Experts(module), *args, **kwargs)


def _is_adapted(module: nn.Module) -> bool:
    return replacement_of(module) in (_linear_forward, _experts_forward)


def uses_fp8(model: nn.Module) -> bool:
    return any(map(_is_adapted, model.modules()))


def masters_of(model: nn.Module) -> list[Matrix]:
    """The matrices that have no codes of their own."""
    adapted = filter(_is_adapted, model.modules())
    return [each for module in adapted for each in matrices_of(module) if not each.has_codes]


def _generate(model: Any, *args: Any, **kwargs: Any) -> Any:
    with holding.holding(holding.room_for(masters_of(model), model.device)):
        return type(model).generate(model, *args, **kwargs)


def _freeze(matrix: Matrix) -> None:
    """Codes get no gradient. Scales may be stored in fewer bits, which float32 holds exactly."""
    if (scales := getattr(matrix.module, matrix.name + SCALES, None)) is not None:
        getattr(*matrix).requires_grad_(False)
        scales.requires_grad_(False).data = scales.data.float()


def adapt(root: nn.Module, modules: Iterable[nn.Module]) -> None:
    for module in modules:
        replace(module, "forward", _experts_forward if are_experts(module) else _linear_forward)
        for matrix in matrices_of(module):
            _freeze(matrix)
    for model in root.modules():
        if isinstance(forward := vars(model).get("forward"), Forward):
            forward.uses_fp8 = uses_fp8(model)
        if isinstance(model, PreTrainedModel) and hasattr(model, "generate") and masters_of(model):
            replace(model, "generate", _generate)
