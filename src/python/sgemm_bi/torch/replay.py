"""What a run should record so that it can be checked and replayed."""

from __future__ import annotations

import ctypes
import hashlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from sgemm_bi import _c, _native
from sgemm_bi.torch._core import sharded
from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._core.launch import engine_for
from sgemm_bi.torch._core.reports import uncovered_operations
from sgemm_bi.torch.mode import current_settings


def fingerprint(device: torch.device | str | int | None = None) -> dict[str, Any]:
    """Plain values that say which bits `device` gives: by default the GPU in use, else the CPU.

    To replay on a CPU, pass its "arithmetic" to `set_cpu_arithmetic`, or for a run with FP8
    products its "fp8_arithmetic". Its "uncovered" lists what has been left to PyTorch so far, so
    take it at the end of a run.
    """
    if device is None:
        device = "cuda" if torch.cuda.is_initialized() else "cpu"
    device = torch.device(device)
    if device.type not in ("cpu", "cuda"):
        raise BadInputError(f"the device is {device}, not cuda or cpu")
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    info, settings = _native.info(engine_for(device)), current_settings()
    return {
        "contract": _c.CONTRACT,
        "arithmetic": info["arithmetic"],
        "fp8_arithmetic": info["fp8_arithmetic"],
        "verified": info["verified"],
        "gradient_segment": _c.GRADIENT_SEGMENT,
        "mode": settings and {"tensor_cores": settings.tensor_cores},
        "allow": list(settings.allow) if settings else [],
        "uncovered": sorted(uncovered_operations()),
        "device": info["name"],
        "version": _native.version(),
        "torch": str(torch.__version__),
        "transformers": getattr(sys.modules.get("transformers"), "__version__", None),
        "trl": getattr(sys.modules.get("trl"), "__version__", None),
    }


def _quantizer(tensor: torch.Tensor) -> list[object]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return [tensor.q_scale(), tensor.q_zero_point()]
    return [
        tensor.q_per_channel_scales(),
        tensor.q_per_channel_zero_points(),
        tensor.q_per_channel_axis(),
    ]


def _pieces(value: object, path: str) -> Iterator[Any]:
    """A form of `value` that no other value has. Users pin its hash, so it must never change."""
    if isinstance(value, torch.Tensor):
        whole = sharded.whole(value) if sharded.is_sharded(value) else value
        if whole.layout != torch.strided or whole.is_meta or whole.is_nested:
            layout = "nested" if whole.is_nested else whole.layout
            raise BadInputError(f"{path} is {layout} on {whole.device}, not dense values")
        if whole.is_quantized:
            yield f"{whole.dtype}{list(whole.shape)} quantised\n".encode()
            yield from _pieces([whole.int_repr(), *_quantizer(whole)], path)
            return
        data = whole.detach().resolve_conj().resolve_neg().cpu().contiguous()
        data = data if data.data_ptr() else data.clone()  # autograd's zeros have no memory
        if data.numel() and not data.data_ptr():
            raise BadInputError(f"{path} is a {type(data).__name__}, which holds no values itself")
        yield f"{data.dtype}{list(data.shape)}\n".encode()
        yield (ctypes.c_char * data.nbytes).from_address(data.data_ptr())
    elif isinstance(value, Mapping):
        yield f"dict {len(value)}\n".encode()
        for key in sorted(value, key=repr):
            yield from _pieces(key, f"a key of {path}")
            yield from _pieces(value[key], f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        yield f"list {len(value)}\n".encode()
        for index, item in enumerate(value):
            yield from _pieces(item, f"{path}[{index}]")
    elif value is None or isinstance(value, bool | int | float | str | bytes):
        yield f"{value!a}\n".encode()
    else:
        raise TypeError(f"{path} is a {type(value).__name__}, not a tensor or a state_dict")


def digest(value: torch.Tensor | Mapping[Any, Any]) -> str:
    """The SHA-256, in hex, of a tensor's or a state_dict's names, types, shapes and bytes.

    Devices, strides and the order of keys do not count. With DTensors, every rank must call it.
    """
    total = hashlib.sha256()
    for piece in _pieces(value, "the value"):
        total.update(piece)
    return total.hexdigest()
