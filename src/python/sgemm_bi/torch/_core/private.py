"""Every use of a name that PyTorch or transformers keeps private."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch._prims_common import canonicalize_dim as canonicalize_dim
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

Place = tuple[str, str]  # an operator's whole name, and a dispatch key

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
FOREACH = "aten::_foreach_"

_PLAIN_TYPES = Tensor, nn.Parameter
_is_like_subclass = torch._C._dispatch_isTensorSubclassLike


def current_stream(gpu: int) -> int:
    """`torch.cuda.current_stream(gpu).cuda_stream`, without making a Stream."""
    return torch._C._cuda_getCurrentRawStream(gpu)


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def are_plain(*tensors: Tensor | None) -> bool:
    """Whether nothing traces or wraps them, so that a custom op would only take the host's time."""
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return False
    for each in tensors:  # a generator would take twice as long
        if each is not None and (
            type(each) not in _PLAIN_TYPES
            or _is_like_subclass(each)
            or each._is_zerotensor()
            or each.is_neg()
        ):
            return False
    return True


def resize_out(out: Tensor, shape: tuple[int, ...]) -> None:
    """Resizes an `out=` argument as PyTorch does, with its warning."""
    torch._prims_common.wrappers._maybe_resize_out(out, shape)


def reshaped_result(fresh: Tensor, shape: list[int]) -> Tensor:
    """A view of a tensor that nothing else holds, which autograd does not take for a view."""
    result: Tensor = torch.ops.aten._unsafe_view(fresh, shape)
    return result


def hide_from_dynamo(code: CodeType) -> None:
    """Unlike `torch.compiler.disable`, marking the code costs nothing for each call."""
    from torch._C._dynamo import eval_frame

    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(code, eval_frame._FrameExecStrategy(skip, skip))


def hide_subclass_from_dynamo(kind: type[Tensor]) -> None:
    """It then passes instances on as it would any object."""
    importlib.import_module("torch._dynamo").config.nontraceable_tensor_subclasses.add(kind)


def has_compiled() -> bool:
    return "torch._dynamo" in sys.modules


def traced_tensor_types() -> tuple[type, ...]:
    """What plain tensors are while a graph is traced."""
    from torch._subclasses import FakeTensor

    return Tensor, nn.Parameter, FakeTensor


def computed_kernel(operator: Any, key: str) -> Any:
    """`torch.library.get_kernel` for any key, or None."""
    if not torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), key):
        return None
    return torch.library.get_kernel(operator, torch._C._dispatch_key_parse(key))


def is_mutable(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def operator_names() -> list[str]:
    """Of the whole dispatcher, with namespaces and overloads."""
    return sorted(torch._C._dispatch_get_all_op_names())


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


def extension_path() -> str:
    return torch._C.__file__


def run_shared_kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
    return operator._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


def promoted_type(*operands: Any) -> torch.dtype:
    """`torch.result_type` of any number of tensors and numbers."""
    common = torch._prims_common
    kind = common.ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    return common.elementwise_dtypes(*operands, type_promotion_kind=kind)[1]


def suggested_memory_format(tensor: Tensor) -> torch.memory_format:
    return torch._prims_common.suggest_memory_format(tensor)


def require(condition: Tensor, message: str) -> None:
    """Raises on a CPU. On a GPU it is a device-side assertion, as PyTorch's own checks are."""
    torch.ops.aten._assert_async.msg(condition, message)


@functools.cache
def keys_after(key: str) -> torch.DispatchKeySet:
    return torch._C._dispatch_keyset_full_after(torch._C._dispatch_key_parse(key))


def without_cpu_autocast() -> AbstractContextManager[object]:
    return torch._C._ExcludeDispatchKeyGuard(torch.DispatchKeySet(torch.DispatchKey.AutocastCPU))


def cdist_by_differences(a: Tensor, b: Tensor, p: float) -> Tensor:
    result: Tensor = torch.ops.aten._cdist_forward(a, b, p, None)
    return result


def operator_handle(operator: Any) -> object:
    schema = operator._schema
    return torch._C._dispatch_find_schema_or_throw(schema.name, schema.overload_name)


def register_kernel(operator: Any, key: str, kernel: Callable[..., Any]) -> Callable[[], None]:
    """Gives what removes it. The kernel takes the dispatch keys first, and claims no place."""
    library = torch._C._dispatch_library("IMPL", operator.namespace, "")
    library.impl(operator.name(), torch._C._dispatch_key_parse(key), kernel, True)  # type: ignore[call-arg]
    return library.reset


@functools.cache
def address_of(symbol: str) -> int:
    """Of a function in PyTorch or a library that it links, or 0."""
    function = getattr(ctypes.CDLL(extension_path()), symbol, None)
    return ctypes.cast(function or 0, ctypes.c_void_p).value or 0


def address_of_has_names() -> int:
    """Of at::impl::has_names, or 0 if this PyTorch has no named tensors."""
    return address_of("_ZN2at4impl9has_namesEPKN3c1010TensorImplE")


def _entry_of(place: Place) -> str:
    return f"{place[0].replace('::', '/')}/{place[1]}"


def claim_places(places: set[Place]) -> set[Place]:
    """Enters them in `torch.library`'s list of Python kernels. Gives those that were free."""
    free = {place for place in places if _entry_of(place) not in torch.library._impls}
    torch.library._impls.update(map(_entry_of, free))
    return free


def release_places(places: set[Place]) -> None:
    torch.library._impls.difference_update(map(_entry_of, places))


def places_of_other_libraries(places: set[Place]) -> set[Place]:
    """A newer PyTorch has Python kernels of its own, which are left out."""
    own = getattr(sys.modules.get("torch._native.registry"), "_graphs", ())
    others = places - {(f"{namespace}::{name}", key) for namespace, name, key in own}
    return {place for place in others if _entry_of(place) in torch.library._impls}


@contextlib.contextmanager
def _on_every_thread(module: str, values: Mapping[str, object]) -> Iterator[None]:
    """A newer PyTorch keeps what is assigned to a setting for that thread alone."""
    entries = importlib.import_module(module)._config
    before = {name: entries[name].env_value_force for name in values if name in entries}
    try:
        for name in before:
            entries[name].env_value_force = values[name]
        yield
    finally:
        for name, value in before.items():
            entries[name].env_value_force = value


def cache_key_tag_on_every_thread(tag: str) -> AbstractContextManager[None]:
    return _on_every_thread("torch.compiler.config", {"cache_key_tag": tag})


@contextlib.contextmanager
def compiling_operators_as_they_are() -> Iterator[None]:
    """Compiled code then calls the operators that eager code calls, with the same arguments."""
    inductor = importlib.import_module("torch._inductor").lite_mode_options
    dynamo = {"enable_dynamo_decompositions": False, "specialize_float": True}
    with (
        _on_every_thread("torch._inductor.config", {**inductor, "fallback_random": True}),
        _on_every_thread("torch._dynamo.config", dynamo),
        _on_every_thread("torch._functorch.config", {"backward_pass_autocast": "off"}),
    ):
        yield


def aten_library() -> AbstractContextManager[torch.library.Library]:
    """Its registrations are removed when the block ends."""
    return torch.library._scoped_library("aten", "IMPL")


def attention_backend(*args: Any, **kwargs: Any) -> int:
    """The `SDPBackend` that PyTorch would pick, for the arguments of its own attention."""
    with torch._C._DisableTorchDispatch():  # traced tensors are judged as PyTorch judges them
        return torch._fused_sdp_choice(*args, **kwargs)


def hollow_tensor(
    kind: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Any:
    """An instance of a subclass with `__torch_dispatch__`, which has no memory."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def no_subclass_functions() -> AbstractContextManager[object]:
    return torch._C.DisableTorchFunctionSubclass()


def written_arguments(operator: Any, args: Any, kwargs: Any) -> list[Any]:
    parameters = operator._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    written = (each for each in parameters if each.alias_info and each.alias_info.is_write)
    return tree_leaves([given.get(each.name) for each in written])


def pre_hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


# Members of transformers' modules. The last is the `forward` that Accelerate's hooks wrap.
EXPERT_GATE, FIRST_POSITIONS = "_apply_gate", "_prepare_position_ids_for_generation"
IS_STATEFUL, OWN_LOSS, WRAPPED_FORWARD = "_is_stateful", "_loss_function", "_old_forward"
MAKE_PROCESSOR = "_create_batch_processor"  # of 5.17's manager of continuous batching


def attention_of(model: Any) -> str:
    return str(model.config._attn_implementation)


def set_attention(model: Any, name: str) -> None:
    """Of this model alone, and whether or not its layers call an attention function."""
    model.config._attn_implementation_internal = name


def attention_support(model: Any) -> tuple[bool, bool, bool]:
    """Whether it calls an attention function, which may be PyTorch's, or another than its own."""
    others = model._supports_flash_attn or model._supports_attention_backend
    return model._can_set_attn_implementation(), model._supports_sdpa, others


class HookedModule(nn.Module):
    """Gives subclasses a say in casts and in state_dicts, which PyTorch's hooks do not."""

    def _add_parameter(self, name: str, value: nn.Parameter | None) -> None:
        """Even if there is an attribute of that name."""
        self._parameters[name] = value

    def _converter(self, convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """What `to` and its like apply to each tensor, in the place of `convert`."""
        return convert

    def _headers(self) -> dict[str, Tensor]:
        """Further entries of a state_dict, which are checked and never loaded."""
        return {}

    def _misfit(self, state: dict[str, Tensor]) -> str | None:
        """Why this module's part of a state_dict must not be loaded."""
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(self._converter(fn), recurse)  # type: ignore[no-untyped-call]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: value for name, value in self._headers().items()})

    def _load_from_state_dict(
        self,
        state_dict: Any,
        prefix: str,
        local_metadata: Any,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = {
            key[len(prefix) :]: value for key, value in state_dict.items() if key.startswith(prefix)
        }
        if misfit := self._misfit(own):
            error_msgs.append(f"{prefix[:-1] or type(self).__name__}: {misfit}")
            return
        headers = [prefix + name for name in self._headers()]
        if headers:
            state_dict = {key: value for key, value in state_dict.items() if key not in headers}
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
