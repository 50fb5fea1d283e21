"""What a quantised layer shows as its `weight`, to models that look at it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sgemm_bi.torch._core import private
from sgemm_bi.torch.quantized import QuantizedWeight

_READ_ONLY = (
    "a quantised layer's weight cannot be written: change the weights first and then quantise, "
    "or keep a LoRA adapter unmerged"
)


class WeightView(Tensor):
    """It has a shape, a type and a device, but no memory: each use dequantises the codes."""

    _is_hf_initialized = True  # or transformers would draw new values for it

    source: QuantizedWeight

    def __new__(cls, source: QuantizedWeight, dtype: torch.dtype) -> WeightView:
        view: WeightView = private.hollow_tensor(cls, source.shape, dtype, source.codes.device)
        view.source = source
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightView({self.source.format}, {list(self.shape)}, {self.dtype}, {self.device})"

    # Having this also keeps PyTorch's transformer layers off fast paths that would skip the layer.
    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (Tensor.data.__set__, Tensor.__setitem__) and isinstance(args[0], cls):  # type: ignore[attr-defined]
            raise RuntimeError(_READ_ONLY)
        if func in (Tensor.tolist, Tensor.numpy):
            args = (args[0].clone(), *args[1:])
        with private.no_subclass_functions():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(isinstance(item, cls) for item in private.written_arguments(func, args, kwargs)):
            raise RuntimeError(_READ_ONLY)
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].source, args[0].dtype)
        args, kwargs = private.tree_map_only(
            cls, lambda view: view.source.dequantize(view.dtype), (args, kwargs)
        )
        return func(*args, **kwargs)
