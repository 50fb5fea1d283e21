"""sgemm-bi for PyTorch. CUDA tensors run on the current stream; CPU tensors get the same bits."""

from typing import TYPE_CHECKING

import sgemm_bi
from sgemm_bi.engine import get_cpu_arithmetic as get_cpu_arithmetic
from sgemm_bi.engine import set_cpu_arithmetic as set_cpu_arithmetic
from sgemm_bi.torch._core.reports import UncoveredError as UncoveredError
from sgemm_bi.torch._core.reports import UncoveredWarning as UncoveredWarning
from sgemm_bi.torch._core.reports import uncovered_operations as uncovered_operations
from sgemm_bi.torch.accumulator import GradientAccumulator as GradientAccumulator
from sgemm_bi.torch.binary import binary_matmul as binary_matmul
from sgemm_bi.torch.binary import pack_signs as pack_signs
from sgemm_bi.torch.binary import sign_weight as sign_weight
from sgemm_bi.torch.binary import unpack_signs as unpack_signs
from sgemm_bi.torch.binary_modules import BinaryLinear as BinaryLinear
from sgemm_bi.torch.binary_modules import PackedBinaryLinear as PackedBinaryLinear
from sgemm_bi.torch.delta_rule import RecurrentState as RecurrentState
from sgemm_bi.torch.delta_rule import gated_delta_rule as gated_delta_rule
from sgemm_bi.torch.delta_rule import mamba2_scan as mamba2_scan
from sgemm_bi.torch.distributed import RowParallelLinear as RowParallelLinear
from sgemm_bi.torch.distributed import replicate_biases as replicate_biases
from sgemm_bi.torch.fp8 import fp8_linear as fp8_linear
from sgemm_bi.torch.invariance import Difference as Difference
from sgemm_bi.torch.invariance import check_invariance as check_invariance
from sgemm_bi.torch.linear import Linear as Linear
from sgemm_bi.torch.linear import deterministic_linear as deterministic_linear
from sgemm_bi.torch.mode import disable_batch_invariant_mode as disable_batch_invariant_mode
from sgemm_bi.torch.mode import enable_batch_invariant_mode as enable_batch_invariant_mode
from sgemm_bi.torch.mode import is_batch_invariant_mode_enabled as is_batch_invariant_mode_enabled
from sgemm_bi.torch.mode import set_batch_invariant_mode as set_batch_invariant_mode
from sgemm_bi.torch.quantized import QuantizedWeight as QuantizedWeight
from sgemm_bi.torch.quantized import quantize as quantize
from sgemm_bi.torch.quantized import quantized_linear as quantized_linear
from sgemm_bi.torch.quantized_modules import QuantizedLinear as QuantizedLinear
from sgemm_bi.torch.quantized_modules import quantize_model as quantize_model
from sgemm_bi.torch.replay import digest as digest
from sgemm_bi.torch.replay import fingerprint as fingerprint
from sgemm_bi.torch.tokens import Sampler as Sampler
from sgemm_bi.torch.tokens import sample as sample
from sgemm_bi.torch.tokens import sample_with_log_probs as sample_with_log_probs
from sgemm_bi.torch.tokens import token_log_probs as token_log_probs

if not TYPE_CHECKING:
    __all__ = sgemm_bi._exports_of("torch")
