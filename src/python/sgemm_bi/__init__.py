"""Matrix products whose bits never change: not between runs, with the batch, or on a CPU.

Importing this starts no CUDA and compiles nothing. Names that need PyTorch import it on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

from sgemm_bi import _native
from sgemm_bi.engine import Engine as Engine
from sgemm_bi.engine import get_cpu_arithmetic as get_cpu_arithmetic
from sgemm_bi.engine import set_cpu_arithmetic as set_cpu_arithmetic

if TYPE_CHECKING:
    from sgemm_bi import batch_invariant_ops as batch_invariant_ops
    from sgemm_bi import flash_attn as flash_attn
    from sgemm_bi import linalg as linalg
    from sgemm_bi import torch as torch
    from sgemm_bi.torch import *  # noqa: F403

__version__ = _native.version()

_SUBMODULES = ("batch_invariant_ops", "flash_attn", "linalg", "torch")
_FROM_TORCH = (
    "BinaryLinear",
    "Difference",
    "GradientAccumulator",
    "Linear",
    "PackedBinaryLinear",
    "QuantizedLinear",
    "QuantizedWeight",
    "RowParallelLinear",
    "Sampler",
    "UncoveredError",
    "UncoveredWarning",
    "binary_matmul",
    "check_invariance",
    "deterministic_linear",
    "digest",
    "disable_batch_invariant_mode",
    "enable_batch_invariant_mode",
    "fingerprint",
    "is_batch_invariant_mode_enabled",
    "pack_signs",
    "prepare_model",
    "quantize",
    "quantize_model",
    "quantized_linear",
    "replicate_biases",
    "sample",
    "set_batch_invariant_mode",
    "sign_weight",
    "token_log_probs",
    "uncovered_operations",
    "unpack_signs",
)

if not TYPE_CHECKING:
    __all__ = ["Engine", "get_cpu_arithmetic", "set_cpu_arithmetic", *_FROM_TORCH]

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"sgemm_bi.{name}")
        if name not in _FROM_TORCH:
            raise AttributeError(f"module 'sgemm_bi' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module("sgemm_bi.torch"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_SUBMODULES, *_FROM_TORCH})
