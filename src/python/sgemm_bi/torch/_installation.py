"""Makes PyTorch, and what it compiles, follow the mode's settings."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from functools import partial

import torch

import sgemm_bi
from sgemm_bi.torch import _private
from sgemm_bi.torch._interception import COMPOSITE, Interception
from sgemm_bi.torch._overrides import Override, Settings, make_kernel, make_tracing_rule

# Others replace these too, which keeps calls from ever reaching the mode's operators.
_ABOVE_OURS = ("matmul", "softmax", "softmax.int", "log_softmax", "log_softmax.int")


@contextlib.contextmanager
def _separate_compiled_code(settings: Settings) -> Iterator[None]:
    """Keeps code that was compiled with other settings, or outside the mode, from being reused.

    Dynamo cannot be given a global guard, but it guards two of cuBLAS's switches, which the mode
    has no use for. So these are inverted. The tag does the same for the caches on disk.
    """
    cublas = torch.backends.cuda.matmul
    switches = ["allow_fp16_reduced_precision_reduction"]
    switches += [] if settings.tensor_cores else ["allow_bf16_reduced_precision_reduction"]
    before = {
        name: (getattr(cublas, name), getattr(cublas, f"{name}_split_k", None)) for name in switches
    }
    tag = f"{torch.compiler.config.cache_key_tag} sgemm-bi {sgemm_bi.__version__} {settings}"
    try:
        for name, (allowed, _) in before.items():
            setattr(cublas, name, not allowed)
        with _private.cache_key_tag_on_every_thread(tag):
            yield
    finally:
        for name, (allowed, split) in before.items():
            setattr(cublas, name, allowed if split is None else (allowed, split))


class Installation:
    """Hold `switching` to use it."""

    def __init__(self, overrides: Iterable[Override]) -> None:
        self._interceptions: list[Interception] = []
        self._traced: list[Override] = []
        for override in overrides:
            if override.operator is None:  # this PyTorch is older than the operator
                continue
            for key in (COMPOSITE,) if override.composite else override.keys:
                maker = partial(make_kernel, override)
                self._interceptions.append(Interception(override.operator, key, maker))
            if override.is_traced():
                self._traced.append(override)
        names = {each.operator.name() for each in self._interceptions}
        names |= {f"aten::{name}" for name in _ABOVE_OURS}
        self._places = {(name, key) for name in names for key in ("CPU", "CUDA", COMPOSITE)}
        self._undo = contextlib.ExitStack()
        self._contract: int | None = None  # of the last settings

    def apply(self, settings: Settings | None) -> set[str]:
        """Gives the operators for which another library has kernels too."""
        displaced = {
            (each.operator.name(), each.key) for each in self._interceptions if each.is_displaced()
        }
        self._undo.close()
        _private.claim_places(displaced & self._places)  # they are the others' now
        rivals = {name for name, _ in _private.places_of_other_libraries(self._places)}
        if settings is None:
            for interception in self._interceptions:
                interception.close()
            return rivals
        for interception in self._interceptions:
            interception.open(settings)
        # Then `torch.library` refuses a second kernel, unless it is told to allow one.
        claimed = _private.claim_places(
            {(each.operator.name(), each.key) for each in self._interceptions}
        )
        self._undo.callback(_private.release_places, claimed)
        self._undo.enter_context(_separate_compiled_code(settings))
        if self._contract not in (None, settings.contract) and _private.has_compiled():
            torch.compiler.reset()  # no switch is left for Dynamo to tell the contracts apart by
        self._contract = settings.contract
        self._trace_with(dataclasses.replace(settings, tracing=True))
        return rivals

    def _trace_with(self, settings: Settings) -> None:
        from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

        library = self._undo.enter_context(_private.aten_library())
        for override in self._traced:
            rule = make_tracing_rule(override, settings)
            torch.library.register_torch_dispatch(
                override.operator, ProxyTorchDispatchMode, rule, lib=library
            )
