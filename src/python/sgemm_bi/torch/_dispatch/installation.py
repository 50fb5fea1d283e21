"""Makes PyTorch, and what it compiles, follow the mode's settings."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch

import sgemm_bi
from sgemm_bi import _native
from sgemm_bi.torch._aten.catalog import computing, decompositions, lasting
from sgemm_bi.torch._aten.closed_world import of_other_libraries
from sgemm_bi.torch._aten.overrides import COMPOSITE, Override, find_operator
from sgemm_bi.torch._core import gloo_threads, private, private_dispatcher, private_distributed
from sgemm_bi.torch._core.launch import on_pytorchs_threads
from sgemm_bi.torch._core.seeds import watching_captures
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._dispatch.interception import Interception
from sgemm_bi.torch._dispatch.kernels import make_kernel, make_tracing_rule
from sgemm_bi.torch._dispatch.sharded_draws import drawing_by_global_position
from sgemm_bi.torch._dispatch.sharded_norms import norms_of_whole_tensors
from sgemm_bi.torch._dispatch.subnormals import watching_subnormals

# Others replace these too, which keeps calls from ever reaching the mode's operators.
_ABOVE_OURS = ("matmul", "softmax", "softmax.int", "log_softmax", "log_softmax.int")


@functools.cache
def _contested_entries() -> set[private_dispatcher.Entry]:
    """Where another library's kernel would take calls away from the mode."""
    names = {each.qualified_name for each in computing()} | {
        f"aten::{each}" for each in _ABOVE_OURS
    }
    return {(name, key) for name in names for key in ("CPU", "CUDA", COMPOSITE)}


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
        name: (getattr(cublas, name), getattr(cublas, f"{name}_split_k")) for name in switches
    }
    tag = f"{torch.compiler.config.cache_key_tag} sgemm-bi {sgemm_bi.__version__} {settings}"
    try:
        for name, (allowed, _) in before.items():
            setattr(cublas, name, not allowed)
        with private.cache_key_tag_on_every_thread(tag):
            yield
    finally:
        for name, both in before.items():
            setattr(cublas, name, both)


@functools.cache
def _seeded_operators() -> list[Any]:
    names = (name for name in private_dispatcher.operator_names() if name.startswith("aten::"))
    operators = (
        find_operator(name)
        for name in names
        if not private_dispatcher.has_own_kernel(name, COMPOSITE)
    )
    return [each for each in operators if each and torch.Tag.nondeterministic_seeded in each.tags]


def _draw_once(mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """To draw again, a compiled checkpoint would rewind the GPU's generator and not the CPU's."""
    from torch.utils.checkpoint import CheckpointPolicy

    last = next(iter(reversed(mode.tracer.graph.nodes)), None)
    result = mode.__torch_dispatch__(operator, types, args, kwargs)
    for node in itertools.takewhile(
        lambda each: each is not last, reversed(mode.tracer.graph.nodes)
    ):
        if "recompute" in node.meta:
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return result


class Installation:
    """Hold `switching` to use it."""

    def __init__(self) -> None:
        self._made: dict[tuple[Any, str], Interception] = {}
        self._open: set[Interception] = set()
        self._undo = contextlib.ExitStack()

    def _intercept(self, overrides: Iterable[Override]) -> dict[Interception, Override]:
        """Of two for one dispatch entry, the later one holds."""
        latest = {
            (override.operator, key): override
            for override in overrides
            if override.operator is not None  # or PyTorch does not have it
            for key in ((COMPOSITE,) if override.composite else override.keys)
        }
        for entry, override in latest.items():
            if entry not in self._made:
                self._made[entry] = Interception(
                    *entry, partial(make_kernel, override), override.gated
                )
        return {self._made[entry]: override for entry, override in latest.items()}

    @functools.cached_property
    def _lasting(self) -> dict[Interception, Override]:
        return self._intercept(lasting())

    @functools.cached_property
    def _aten_entries(self) -> set[private_dispatcher.Entry]:
        own = (each for each in self._lasting if each.operator.namespace == "aten")
        return {(each.operator.name(), each.key) for each in own}

    def _choose(self) -> dict[Interception, Override]:
        """Other libraries' operators come and go."""
        own = self._lasting  # first, so that it has the entries that both want
        return self._intercept(of_other_libraries()) | own

    def apply(self, settings: Settings | None) -> set[str]:
        """Gives the operators for which another library has kernels too."""
        displaced = {(each.operator.name(), each.key) for each in self._open if each.is_displaced()}
        self._undo.close()
        private_dispatcher.claim_entries(
            displaced & _contested_entries()
        )  # they are the others' now
        contested = {
            name for name, _ in private_dispatcher.entries_of_other_libraries(_contested_entries())
        }
        chosen = {} if settings is None else self._choose()
        for interception in self._open.difference(chosen):
            interception.close()
        self._open = set(chosen)
        for interception in chosen:
            interception.open(settings)
        _native.forget_calls()
        if settings is None:
            return contested
        # Then `torch.library` refuses a second kernel, unless it is told to allow one.
        claimed = private_dispatcher.claim_entries(self._aten_entries)
        self._undo.callback(private_dispatcher.release_entries, claimed)
        self._undo.enter_context(_separate_compiled_code(settings))
        self._undo.enter_context(on_pytorchs_threads())
        self._undo.enter_context(watching_captures())
        self._undo.enter_context(watching_subnormals(settings))
        self._undo.enter_context(drawing_by_global_position())
        self._undo.enter_context(norms_of_whole_tensors())
        self._undo.enter_context(private_distributed.watching_coalescing())
        gloo_threads.let_them_finish()
        self._trace_with(dataclasses.replace(settings, tracing=True), chosen.values())
        return contested

    def _trace_with(self, settings: Settings, overrides: Iterable[Override]) -> None:
        from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

        self._undo.enter_context(private.compiling_operators_as_they_are())
        self._undo.enter_context(private_dispatcher.traced_as(decompositions()))
        rules: dict[Any, Callable[..., Any]] = dict.fromkeys(_seeded_operators(), _draw_once)
        rules |= {
            each.operator: make_tracing_rule(each, settings)
            for each in overrides
            if each.is_traced()
        }
        library = self._undo.enter_context(private_dispatcher.aten_library())
        for operator, rule in rules.items():
            torch.library.register_torch_dispatch(
                operator, ProxyTorchDispatchMode, rule, lib=library
            )
