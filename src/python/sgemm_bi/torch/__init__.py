"""sgemm-bi for PyTorch. CUDA tensors run on the current stream; CPU tensors get the same bits."""

from sgemm_bi.engine import get_cpu_arithmetic, set_cpu_arithmetic
from sgemm_bi.torch import _version_check  # noqa: F401  (before anything imports PyTorch)
from sgemm_bi.torch._uncovered import UncoveredError, UncoveredWarning, uncovered_operations
from sgemm_bi.torch.accumulator import GradientAccumulator
from sgemm_bi.torch.binary import binary_matmul, pack_signs, sign_weight, unpack_signs
from sgemm_bi.torch.binary_modules import BinaryLinear, PackedBinaryLinear
from sgemm_bi.torch.distributed import RowParallelLinear, replicate_biases
from sgemm_bi.torch.invariance import Difference, check_invariance
from sgemm_bi.torch.linear import Linear, deterministic_linear
from sgemm_bi.torch.mode import (
    disable_batch_invariant_mode,
    enable_batch_invariant_mode,
    is_batch_invariant_mode_enabled,
    set_batch_invariant_mode,
)
from sgemm_bi.torch.models import prepare_model
from sgemm_bi.torch.quantized import QuantizedWeight, quantize, quantized_linear
from sgemm_bi.torch.quantized_modules import QuantizedLinear, quantize_model
from sgemm_bi.torch.replay import digest, fingerprint
from sgemm_bi.torch.tokens import Sampler, sample, token_log_probs

__all__ = [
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
    "get_cpu_arithmetic",
    "is_batch_invariant_mode_enabled",
    "pack_signs",
    "prepare_model",
    "quantize",
    "quantize_model",
    "quantized_linear",
    "replicate_biases",
    "sample",
    "set_batch_invariant_mode",
    "set_cpu_arithmetic",
    "sign_weight",
    "token_log_probs",
    "uncovered_operations",
    "unpack_signs",
]
