"""Finds the GEMMs, attention, softmaxes and norms that closed_world.py would leave unreported.

Those are kernels for sparse, nested and quantised tensors, and composites that are not made of
operators. They are found by name, so that those of a newer PyTorch are reported too.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

from sgemm_bi.torch._aten.overrides import Override
from sgemm_bi.torch._core import private_dispatcher
from sgemm_bi.torch._core.reports import NotCovered
from sgemm_bi.torch._core.settings import Settings

_NAMESPACES = r"(aten|_?quantized|sparse|mkl|mkldnn|mkldnn_prepacked|onednn|prepacked)::"
# Whole words of a name, which underscores part.
_HAS_OWN_ORDER = re.compile(
    r"(?<![a-z])(\w*mm|(add)?mv|matmul|q?linear|q?conv(olution)?\d?d?|attention|attn|transformer"
    r"|rnn|lstm|gru|softmax|(layer|rms)_norm)(?![a-z])"
)
_IS_HARMLESS = re.compile(
    # They prepare weights or plans, or multiply nothing.
    r"prepack$|prepack_|unpack|reorder|flatten_weight|_search$|::_use_|quantize_weight|_pack_gemm"
    r"|conv(_transpose)?\dd_(\w*padding|stride|dilation|groups|transpose)$"
    r"|upsample|_thnn_fused|overrideable"
    # Integer sums are exact.
    r"|::_int_mm|onednn::q|wrapped_quantized"
)
# Their kernels only call operators that the mode covers.
_REDISPATCHES = re.compile(
    r"aten::(conv_tbc|_safe_softmax|_sparse_addmm|(log_)?softmax|mv|_grouped_mm|_foreach_mm)$"
)
# These are registered as composite, but are not made of operators.
_ONLY_LOOKS_COMPOSITE = re.compile(r"aten::(fbgemm_linear|quantized_\w+_cell)")

_DEVICES = ("CPU", "CUDA")
_LAYOUTS = ("", "Sparse", "SparseCsr", "NestedTensor")
_KEYS = ("MkldnnCPU", *(layout + device for layout in _LAYOUTS for device in _DEVICES))


def _report(settings: Settings, *args: Any, **kwargs: Any) -> None:
    raise NotCovered("it has no batch-invariant kernel")


def _report_layout(settings: Settings, *args: Any, **kwargs: Any) -> None:
    raise NotCovered("a nested, sparse or other special tensor")


def overrides(covered: Iterable[Override]) -> Iterator[Override]:
    taken = {each.qualified_name: each.keys for each in covered if not each.composite}
    for name in private_dispatcher.operator_names():
        packet = name.partition(".")[0]
        if not (re.match(_NAMESPACES, name) and _HAS_OWN_ORDER.search(packet.partition("::")[2])):
            continue
        if _ONLY_LOOKS_COMPOSITE.match(packet) and "quantize_weight" not in packet:
            yield Override(name, _report, composite=True)
        if _IS_HARMLESS.search(packet):
            continue
        keys = {key for key in _KEYS if private_dispatcher.has_own_kernel(name, key)}
        if private_dispatcher.has_shared_kernel(name) and not _REDISPATCHES.match(packet):
            keys.update(_DEVICES)
        if keys := keys.difference(taken.get(name, ())):
            run = _report_layout if name in taken else _report
            yield Override(name, run, keys=tuple(sorted(keys)))
