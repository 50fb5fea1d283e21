"""Layers that hold quantised weights, their stored form, and converting a model to them."""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Callable, Collection
from difflib import get_close_matches
from typing import Any

import torch
from torch import Tensor, nn

from sgemm_bi.torch._core.checks import DTYPES, BadInputError, check_floating
from sgemm_bi.torch._weight_view import WeightView
from sgemm_bi.torch.linear import KeepsTypes, Linear, copied, deterministic_linear
from sgemm_bi.torch.quantized import (
    FORMAT_VERSION,
    FORMATS,
    QuantizedWeight,
    quantize,
    quantized_linear,
    stored_form,
)

Device = torch.device | str | int | None


def _plain(header: Any) -> Any:
    """A header is saved as a tensor, but may come back as a NumPy array or as plain numbers."""
    if hasattr(header, "tolist"):
        return header.tolist()
    return list(header) if isinstance(header, tuple) else header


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
        nn.Module.__init__(self)  # and not that of nn.Linear, which would make a weight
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
        version = _plain(state.get("format_version", FORMAT_VERSION))
        if version != FORMAT_VERSION:
            return f"format_version is {version!r}, but this release reads {FORMAT_VERSION}"
        needed = {"format_version", "layout", "codes", "scales"}
        if state.keys() & needed and not state.keys() >= needed:
            return f"{sorted(needed - state.keys())} should be there beside {sorted(state)}"
        if "layout" in state and _plain(state["layout"]) != self._layout():
            return (
                f"layout (format, group size, columns, inputs) is {_plain(state['layout'])}, "
                f"but this layer's is {self._layout()}"
            )
        for name in state.keys() & {"codes", "scales", "bias"}:
            given, own = state[name], getattr(self, name)
            if own is not None and not isinstance(given, Tensor):
                return f"{name} is a {type(given).__name__}, not a tensor"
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


class QuantizedLinear(PackedLayer, nn.Linear):  # type: ignore[misc]
    """`quantized_linear` as a module. Casts leave its scales and its bias in float32.

    For code that expects an `nn.Linear`, `weight` is a read-only view of the dequantised values, in
    the type that the layer came from or was cast to. A float32 input is multiplied by those values
    in float32, which is slow.
    """

    _weight_dtype = torch.bfloat16
    _is_hf_initialized = True  # or transformers would draw new weights for it

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name != "weight":
                raise
        return WeightView(self.quantized, self._weight_dtype)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Tying embeddings assigns a `weight`, which is kept and never used."""
        (self._add_parameter if name == "weight" else super().register_parameter)(name, param)

    def _converter(self, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        cast = convert(self.scales.new_empty(0, dtype=self._weight_dtype)).dtype
        self._weight_dtype = cast if cast in DTYPES else self._weight_dtype
        return super()._converter(convert)

    @classmethod
    def from_quantized(cls, q: QuantizedWeight, bias: Tensor | None = None) -> QuantizedLinear:
        """A layer that shares `q`'s tensors, with a copy of the bias."""
        layer = cls(q.in_features, q.shape[0], bias is not None, "meta", q.format, q.group_size)
        layer._adopt(q, bias)
        return layer

    @classmethod
    def shaped_like(cls, linear: nn.Module, format: str, group_size: int) -> QuantizedLinear:
        """One on the meta device, for a state to be loaded into."""
        if (weight := _weight_of(linear)) is None:
            raise BadInputError(f"the layer is a {type(linear).__name__}, not a linear layer")
        has_bias = getattr(linear, "bias", None) is not None
        layer = cls(weight.shape[1], weight.shape[0], has_bias, "meta", format, group_size)
        layer._weight_dtype = weight.dtype
        return layer

    @classmethod
    def from_torch(
        cls, linear: nn.Module, format: str = "fp8", group_size: int = 128, *, device: Device = None
    ) -> QuantizedLinear:
        """Quantises an `nn.Linear`, a `sgemm_bi.Linear` or Hugging Face's `Conv1D`."""
        weight = linear.weight if isinstance(linear, nn.Linear) else _weight_of(linear)
        if weight is None or isinstance(linear, PackedLayer):
            raise BadInputError(
                f"the layer is a {type(linear).__name__}, not a linear layer of floats"
            )
        q = quantize(weight, format, group_size, device=device)
        layer = cls.from_quantized(q, getattr(linear, "bias", None))
        layer._weight_dtype = weight.dtype
        return layer.train(linear.training)

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == torch.float32 and (x.is_meta or not torch.is_autocast_enabled(x.device.type)):
            return deterministic_linear(x, self.quantized.dequantize(x.dtype).T, self.bias)
        return quantized_linear(x, self.quantized, self.bias)


def _warn_of_unknown(skipped: set[str], model: nn.Module) -> None:
    names = {
        spelling
        for name, layer in model.named_modules(remove_duplicate=False)
        if isinstance(layer, nn.Linear)
        or _weight_of(layer) is not None
        or hasattr(layer, "num_experts")
        for spelling in (name, name.rpartition(".")[2])
    }
    for name in sorted(skipped - names):
        hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, names, 1))
        warnings.warn(f"skip has {name!r}, which names no linear layer.{hint}", stacklevel=3)


def _warn_of_experts(skipped: set[str], model: nn.Module) -> None:
    names = [
        name
        for name, layer in model.named_modules()
        if hasattr(layer, "num_experts")
        and any(each.ndim == 3 for each in layer.parameters(recurse=False))
        and not skipped & {name, name.rpartition(".")[2]}
    ]
    if names:
        warnings.warn(
            f"quantize_model converts only linear layers, so these experts keep their type: "
            f"{', '.join(names)}. Name them in skip to silence this.",
            stacklevel=3,
        )


def quantize_model(
    model: nn.Module,
    format: str = "fp8",
    group_size: int = 128,
    *,
    skip: Collection[str] = (),
    device: Device = None,
) -> nn.Module:
    """Replaces the model's linear layers by `QuantizedLinear`, and gives the model.

    `skip` names layers to leave, in full or by the last part of their names. A name that
    matches none gives a warning. A layer that cannot be quantised raises before any is replaced.
    """
    skipped = {skip} if isinstance(skip, str) else set(skip)
    _warn_of_unknown(skipped, model)
    _warn_of_experts(skipped, model)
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
    if "transformers.modeling_utils" in sys.modules:  # or it holds no model of that library's
        importlib.import_module("sgemm_bi.transformers.quantized_models").record(model)
    return model
