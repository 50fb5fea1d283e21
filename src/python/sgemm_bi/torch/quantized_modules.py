"""Layers that hold quantised weights, their stored form, and converting a model to them."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from sgemm_bi.torch._launch import BadInputError, check_floating
from sgemm_bi.torch.linear import KeepsTypes, Linear, copied
from sgemm_bi.torch.quantized import (
    FORMAT_VERSION,
    FORMATS,
    QuantizedWeight,
    quantize,
    quantized_linear,
    stored_form,
)

Device = torch.device | str | int | None


class PackedLayer(KeepsTypes):
    """Frozen codes and scales, and a float32 bias.

    The state_dict also has `format_version` and `layout`, as tensors for the sake of safetensors.
    A state that does not fit is refused before any of it is copied.
    """

    _fixed = ("scales", "bias")
    codes: Tensor
    scales: Tensor
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        format: str = "fp8",
        group_size: int = 128,
    ) -> None:
        super().__init__()
        if in_features < 0 or out_features < 0:
            raise BadInputError(f"the features are {in_features} and {out_features}, below 0")
        dtype, codes, scales = stored_form(format, out_features, in_features, group_size)
        self.in_features, self.out_features = in_features, out_features
        self.format, self.group_size = format, group_size if format == "fp4" else 128
        self.register_buffer("codes", torch.zeros(codes, dtype=dtype, device=device))
        self.register_buffer("scales", torch.ones(scales, dtype=torch.float32, device=device))
        start = torch.zeros(out_features, dtype=torch.float32, device=device)
        self.register_parameter("bias", nn.Parameter(start) if bias else None)

    @property
    def quantized(self) -> QuantizedWeight:
        return QuantizedWeight(
            self.codes, self.scales, self.format, self.in_features, self.group_size
        )

    def _adopt(self, q: QuantizedWeight, bias: Tensor | None) -> None:
        self.codes, self.scales = q.codes, q.scales
        if bias is not None:
            if bias.shape != q.shape[:1]:
                raise BadInputError(
                    f"bias is {list(bias.shape)}, but the weight is {list(q.shape)}"
                )
            self.bias = copied(bias.to(q.codes.device), torch.float32, bias.requires_grad)

    def _layout(self) -> list[int]:
        """The format, the group size, the columns, and how inputs are taken (0: as they are)."""
        return [FORMATS[self.format], self.group_size, self.in_features, 0]

    def _headers(self) -> dict[str, Tensor]:
        return {
            "format_version": torch.tensor(FORMAT_VERSION, device="cpu"),
            "layout": torch.tensor(self._layout(), device="cpu"),
        }

    def _misfit(self, state: dict[str, Tensor]) -> str | None:
        version = state["format_version"].tolist() if "format_version" in state else FORMAT_VERSION
        if version != FORMAT_VERSION:
            return f"format_version is {version}, but this release reads {FORMAT_VERSION}"
        needed = {"format_version", "layout", "codes", "scales"}
        if state.keys() & needed and not state.keys() >= needed:
            return f"{sorted(needed - state.keys())} should be there beside {sorted(state)}"
        if "layout" in state and state["layout"].tolist() != self._layout():
            return (
                f"layout (format, group size, columns, inputs) is {state['layout'].tolist()}, "
                f"but this layer's is {self._layout()}"
            )
        for name in state.keys() & {"codes", "scales", "bias"}:
            given, own = state[name], getattr(self, name)
            if own is not None and (given.dtype, given.shape) != (own.dtype, own.shape):
                return (
                    f"{name} is {given.dtype} {list(given.shape)}, "
                    f"but this layer's is {own.dtype} {list(own.shape)}"
                )
        return None

    def extra_repr(self) -> str:
        group = f", group_size={self.group_size}" if self.format == "fp4" else ""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.format!r}{group}"
        )


def _weight_of(layer: nn.Module) -> Tensor | None:
    """As [out, in]. Subclasses may do more than multiply, so only these very classes count."""
    weight: Any = getattr(layer, "weight", None)
    if type(layer) is Linear or (type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")):
        return torch.t(weight)
    return weight if type(layer) is nn.Linear else None


class QuantizedLinear(PackedLayer):
    """`quantized_linear` as a module. Casts leave its scales and its bias in float32."""

    @classmethod
    def from_quantized(cls, q: QuantizedWeight, bias: Tensor | None = None) -> QuantizedLinear:
        """A layer that shares `q`'s tensors, with a copy of the bias."""
        layer = cls(q.in_features, q.shape[0], bias is not None, "meta", q.format, q.group_size)
        layer._adopt(q, bias)
        return layer

    @classmethod
    def from_torch(
        cls, linear: nn.Module, format: str = "fp8", group_size: int = 128, *, device: Device = None
    ) -> QuantizedLinear:
        """Quantises an `nn.Linear`, a `sgemm_bi.Linear` or Hugging Face's `Conv1D`."""
        weight = linear.weight if isinstance(linear, nn.Linear) else _weight_of(linear)
        if weight is None:
            raise BadInputError(f"the layer is a {type(linear).__name__}, not a linear layer")
        q = quantize(weight, format, group_size, device=device)
        return cls.from_quantized(q, getattr(linear, "bias", None)).train(linear.training)

    def forward(self, x: Tensor) -> Tensor:
        return quantized_linear(x, self.quantized, self.bias)


def quantize_model(
    model: nn.Module,
    format: str = "fp8",
    group_size: int = 128,
    *,
    skip: Collection[str] = (),
    device: Device = None,
) -> nn.Module:
    """Replaces the model's linear layers by `QuantizedLinear`, and gives the model.

    `skip` names layers to leave, in full or by the last part of their names. A layer that cannot be
    quantised raises before any is replaced.
    """
    skipped = {skip} if isinstance(skip, str) else set(skip)
    places = []
    for name, layer in model.named_modules(remove_duplicate=False):
        weight = _weight_of(layer)
        if weight is None or skipped & {name, name.rpartition(".")[2]}:
            continue
        try:
            check_floating("weight", weight)
            stored_form(format, weight.shape[0], weight.shape[1], group_size)
        except BadInputError as error:
            raise BadInputError(f"{name or 'the model'}: {error}") from None
        places.append((name, id(layer)))
    converted: dict[int, QuantizedLinear] = {}
    for name, identity in places:
        if identity not in converted:
            converted[identity] = QuantizedLinear.from_torch(
                model.get_submodule(name), format, group_size, device=device
            )
        if not name:
            return converted[identity]
        parent, _, child = name.rpartition(".")
        setattr(model.get_submodule(parent), child, converted[identity])
    return model
