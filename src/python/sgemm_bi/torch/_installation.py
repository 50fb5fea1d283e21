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
from sgemm_bi.torch import _private
from sgemm_bi.torch._interception import COMPOSITE, Interception
from sgemm_bi.torch._launch import on_pytorchs_threads
from sgemm_bi.torch._overrides import (
    Override,
    Settings,
    find_operator,
    make_kernel,
    make_tracing_rule,
)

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


@functools.cache
def _seeded_operators() -> list[Any]:
    names = (name for name in _private.operator_names() if name.startswith("aten::"))
    operators = (
        find_operator(name) for name in names if not _private.has_own_kernel(name, COMPOSITE)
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
    """Hold `switching` to use it. Of two overrides for one place, the later one holds."""

    def __init__(self, overrides_of: Callable[[int], Iterable[Override]]) -> None:
        self._overrides_of = overrides_of
        self._kept: dict[tuple[Any, str], tuple[Interception, dict[int, Override]]] = {}
        self._open: set[Interception] = set()
        self._places: set[_private.Place] = set()  # where another library's kernel is a rival
        self._undo = contextlib.ExitStack()
        self._contract: int | None = None  # of the last settings

    def _choose(self, contract: int) -> dict[Interception, Override]:
        chosen = {}
        for override in self._overrides_of(contract):
            if override.operator is None:  # this PyTorch is older than the operator
                continue
            for key in (COMPOSITE,) if override.composite else override.keys:
                place = override.operator, key
                if place not in self._kept:
                    choices: dict[int, Override] = {}
                    self._kept[place] = Interception(*place, partial(make_kernel, choices)), choices
                interception, choices = self._kept[place]
                chosen[interception] = choices[contract] = override
        return chosen

    def apply(self, settings: Settings | None) -> set[str]:
        """Gives the operators for which another library has kernels too."""
        if not self._places:
            names = {each.qualified_name for each in self._choose(1).values()}
            names |= {f"aten::{name}" for name in _ABOVE_OURS}
            self._places = {(name, key) for name in names for key in ("CPU", "CUDA", COMPOSITE)}
        displaced = {(each.operator.name(), each.key) for each in self._open if each.is_displaced()}
        self._undo.close()
        _private.claim_places(displaced & self._places)  # they are the others' now
        rivals = {name for name, _ in _private.places_of_other_libraries(self._places)}
        chosen = {} if settings is None else self._choose(settings.contract)
        for interception in self._open.difference(chosen):
            interception.close()
        self._open = set(chosen)
        for interception in chosen:
            interception.open(settings)
        _native.forget_calls()
        if settings is None:
            return rivals
        # Then `torch.library` refuses a second kernel, unless it is told to allow one.
        claimed = _private.claim_places(
            {
                (each.operator.name(), each.key)
                for each in chosen
                if each.operator.namespace == "aten" or settings.contract == 1
            }
        )
        self._undo.callback(_private.release_places, claimed)
        self._undo.enter_context(_separate_compiled_code(settings))
        if settings.contract == 2:  # a program under contract 1 may count on having no pool to fork
            self._undo.enter_context(on_pytorchs_threads())
        if self._contract not in (None, settings.contract) and _private.has_compiled():
            torch.compiler.reset()  # no switch is left for Dynamo to tell the contracts apart by
        self._contract = settings.contract
        self._trace_with(dataclasses.replace(settings, tracing=True), chosen.values())
        return rivals

    def _trace_with(self, settings: Settings, overrides: Iterable[Override]) -> None:
        from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode

        rules = {}
        if settings.contract == 2:
            self._undo.enter_context(_private.compiling_operators_as_they_are())
            rules = dict.fromkeys(_seeded_operators(), _draw_once)
        rules |= {
            each.operator: make_tracing_rule(each, settings)
            for each in overrides
            if each.is_traced()
        }
        library = self._undo.enter_context(_private.aten_library())
        for operator, rule in rules.items():
            torch.library.register_torch_dispatch(
                operator, ProxyTorchDispatchMode, rule, lib=library
            )
