"""Every use of a name that PyTorch's dispatcher keeps private. private.py has the others."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from sgemm_bi.torch._core import private

Entry = tuple[str, str]  # a dispatch entry: an operator's whole name, and a dispatch key

# Operators of aten that the mode overrides.
ADDMM_ACTIVATION, GROUPED_MM = "_addmm_activation", "_grouped_mm"

SOFTMAX, LOG_SOFTMAX = "_softmax", "_log_softmax"

MULTI_HEAD_ATTENTION, ENCODER_LAYER = (
    "_native_multi_head_attention",
    "_transformer_encoder_layer_fwd",
)

MAY_NEST = "_nested_tensor_from_mask_left_aligned"

INDEX_PUT, CDIST, CDIST_BACKWARD = "_index_put_impl_", "_cdist_forward", "_cdist_backward"

FUSED_ADAM, FUSED_ADAMW, FUSED_SGD = "_fused_adam_", "_fused_adamw_", "_fused_sgd_"

FOURIER = "_fft_c2c", "_fft_r2c", "_fft_c2r"

LINALG = "_linalg_solve_ex", "_linalg_det", "_linalg_slogdet", "_cholesky_solve_helper"

RESIZE, WEIGHT_NORM = "_upsample", "_weight_norm_interface"

FOREACH = "aten::_foreach_"


def computed_kernel(operator: Any, key: str) -> Any:
    """`torch.library.get_kernel` for any key, or None."""
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), key):
        return None
    return torch.library.get_kernel(operator, torch._C._dispatch_key_parse(key))


def is_mutable(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def unsorted_operator_names() -> list[str]:
    """Of the whole dispatcher, with namespaces and overloads."""
    return torch._C._dispatch_get_all_op_names()


def operator_names() -> list[str]:
    return sorted(unsorted_operator_names())


def has_own_kernel(name: str, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def has_shared_kernel(name: str) -> bool:
    """One for every device, other than a generated form that calls another overload."""
    handle = torch._C._dispatch_find_schema_or_throw(*f"{name}.".split(".")[:2])
    keys = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    return any(has_own_kernel(name, key) for key in keys) and not handle.schema().is_mutable


def is_shared(name: str) -> bool:
    """Whether any kernel of it serves every device."""
    keys = "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    return any(has_own_kernel(name, key) for key in keys)


@functools.cache
def _aten_overloads() -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for name in operator_names():
        found.setdefault(name.partition(".")[0], []).append(name)
    return found


def overloads_of(packet: str) -> list[str]:
    """The whole names of those that this PyTorch has."""
    return _aten_overloads().get(f"aten::{packet}", [])


def out_arguments(operator: Any) -> list[str]:
    return [each.name for each in operator._schema.arguments if each.is_out]


def starts_with_two_tensors(operator: Any) -> bool:
    first = [str(each.type) for each in operator._schema.arguments[:2] if not each.kwarg_only]
    return first == ["Tensor", "Tensor"]


def count_plain_arguments(operator: Any) -> int:
    """0 unless it gives one new tensor, and takes only tensors and numbers."""
    schema, plain = operator._schema, ("Tensor", "int", "float", "bool", "number")
    types = [
        str(each.type).removeprefix("Optional[").removesuffix("]") for each in schema.arguments
    ]
    gives_tensor = [str(each.type) for each in schema.returns] == ["Tensor"]
    return len(types) * (gives_tensor and not schema.is_mutable and set(types) <= set(plain))


def plain_dispatch_keys() -> int:
    """The bits of the keys that a call on ordinary tensors may have."""
    names = "CPU", "CUDA", "AutogradCPU", "AutogradCUDA", "ADInplaceOrView", "BackendSelect"
    keys = (torch.DispatchKeySet(torch._C._dispatch_key_parse(name)) for name in names)
    return int(functools.reduce(torch.DispatchKeySet.__or__, keys).raw_repr())


def bit_of_key(key: str) -> int:
    """Of one that is the same for every device."""
    return int(torch.DispatchKeySet(torch._C._dispatch_key_parse(key)).raw_repr())


@contextlib.contextmanager
def traced_as(decompositions: Mapping[Any, Callable[..., Any] | None]) -> Iterator[None]:
    """Replaces or removes what PyTorch runs above autograd for those operators while it traces."""
    keys = torch.DispatchKey.Autograd, torch.DispatchKey.CompositeImplicitAutograd
    before = {
        each: {key: each.py_kernels[key] for key in keys if key in each.py_kernels}
        for each in decompositions
    }
    try:
        for operator, function in decompositions.items():
            for key in before[operator]:
                del operator.py_kernels[key]
            operator.py_kernels.update(
                dict.fromkeys(before[operator], function) if function else {}
            )
            operator._dispatch_cache.clear()
        yield
    finally:
        for operator, kernels in before.items():
            operator.py_kernels.update(kernels)
            operator._dispatch_cache.clear()


def run_shared_kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


@functools.cache
def keys_after(key: str) -> torch.DispatchKeySet:
    return torch._C._dispatch_keyset_full_after(torch._C._dispatch_key_parse(key))


def without_cpu_autocast() -> AbstractContextManager[object]:
    return torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(torch.DispatchKey.AutocastCPU))


def operator_handle(operator: Any) -> object:
    schema = operator._schema
    return torch._C._dispatch_find_schema_or_throw(schema.name, schema.overload_name)


def register_kernel(
    operator: Any, key: str, kernel: Callable[..., Any], number: int
) -> Callable[[], None]:
    """Gives what removes it. The kernel takes the dispatch keys first, and claims no entry.

    PyTorch lists its source as sgemm_bi:`number`.
    """
    library = torch._C._dispatch_library("IMPL", operator.namespace, "", "sgemm_bi", number)
    library.impl(operator.name(), torch._C._dispatch_key_parse(key), kernel, True)  # type: ignore[call-arg]
    return library.reset


def source_of_kernel(operator: Any, key: str, computed: bool) -> str:
    """Where that key's kernel was registered, or "". A `computed` one may serve other keys too."""
    dump = torch._C._dispatch_dump_table if computed else torch._C._dispatch_dump
    found = re.search(
        rf"^{key}(?:\[alias\])?: (?:\w+ )?registered at (\S+)", dump(operator.name()), re.M
    )
    return found[1] if found else ""


@contextlib.contextmanager
def temporary_operator(schema: str) -> Iterator[Any]:
    with torch.library._scoped_library("sgemm_bi_trial", "FRAGMENT") as library:
        yield getattr(torch.ops.sgemm_bi_trial, library.define(schema)).default


def address_of_has_names() -> int:
    """Of at::impl::has_names, or 0 if this PyTorch has no named tensors."""
    return private.address_of("_ZN2at4impl9has_namesEPKN3c1010TensorImplE")


@functools.cache
def _name_of(entry: Entry) -> str:
    return f"{entry[0].replace('::', '/')}/{entry[1]}"


def claim_entries(entries: set[Entry]) -> set[Entry]:
    """Enters them in `torch.library`'s list of Python kernels. Gives those that were free."""
    free = {entry for entry in entries if _name_of(entry) not in torch.library._impls}
    torch.library._impls.update(map(_name_of, free))
    return free


def release_entries(entries: set[Entry]) -> None:
    torch.library._impls.difference_update(map(_name_of, entries))


def entries_of_other_libraries(entries: set[Entry]) -> set[Entry]:
    """A newer PyTorch has Python kernels of its own, which are left out."""
    own = getattr(sys.modules.get("torch._native.registry"), "_graphs", ())
    # Its first versions left the namespace out.
    others = entries - {("::".join(("aten", *names)[-2:]), key) for *names, key in own}
    return {entry for entry in others if _name_of(entry) in torch.library._impls}


def aten_library() -> AbstractContextManager[torch.library.Library]:
    """Its registrations are removed when the block ends."""
    return torch.library._scoped_library("aten", "IMPL")
