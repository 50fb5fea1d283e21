"""Every use of a name that PyTorch keeps private, apart from those in the other private_*.py."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch._prims_common import canonicalize_dim as canonicalize_dim
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only

TO_COPY = torch.ops.aten._to_copy  # `Tensor.to`, as a dispatch mode sees it
_PLAIN_TYPES = Tensor, nn.Parameter
_is_like_subclass = torch._C._dispatch_isTensorSubclassLike


def current_stream(gpu: int) -> int:
    """`torch.cuda.current_stream(gpu).cuda_stream`, without making a Stream."""
    return torch._C._cuda_getCurrentRawStream(gpu)


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_transforming() -> bool:
    """Either of those."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def plain_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply`, without the Python that looks for transforms."""
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply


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


def implementation_of(tensor: Tensor) -> int:
    """The address of its TensorImpl."""
    return tensor._cdata


def identity_of_storage(tensor: Tensor) -> int:
    """Unlike their data, even empty storages have different ones."""
    identity: int = tensor.untyped_storage()._cdata
    return identity


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Hides calls from the user's function and dispatch modes, such as a default device."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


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


def is_being_traced(tensor: Tensor) -> bool:
    """For the graphs of both passes."""
    from torch._subclasses.functional_tensor import FunctionalTensor

    return isinstance(tensor, FunctionalTensor)


def extension_path() -> str:
    return torch._C.__file__


def promoted_type(*operands: Any) -> torch.dtype:
    """`torch.result_type` of any number of tensors and numbers."""
    if len(operands) <= 2 and isinstance(operands[0], Tensor):  # which is ten times as quick
        return torch.result_type(operands[0], operands[-1])
    common = torch._prims_common
    kind = common.ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
    return common.elementwise_dtypes(*operands, type_promotion_kind=kind)[1]


def suggested_memory_format(tensor: Tensor) -> torch.memory_format:
    is_plain = tensor.ndim not in (4, 5) or tensor.stride(1) > max(tensor.stride()[2:])
    return (
        torch.contiguous_format if is_plain else torch._prims_common.suggest_memory_format(tensor)
    )


def version_of(tensor: Tensor) -> int:
    """It counts changes in place."""
    return tensor._version


def require(condition: Tensor, message: str) -> None:
    """Raises on a CPU. On a GPU it is a device-side assertion, as PyTorch's own checks are."""
    torch.ops.aten._assert_async.msg(condition, message)


def check_lapack_info(info: Tensor, name: str, a: Tensor) -> None:
    """Raises PyTorch's own error for a factorisation that failed."""
    torch.ops.aten._linalg_check_errors(info, name, is_matrix=a.ndim == 2)


def cdist_by_differences(a: Tensor, b: Tensor, p: float) -> Tensor:
    result: Tensor = torch.ops.aten._cdist_forward(a, b, p, None)
    return result


@functools.cache
def address_of(symbol: str) -> int:
    """Of a function in PyTorch or a library that it links, or 0."""
    function = getattr(ctypes.CDLL(extension_path()), symbol, None)
    return ctypes.cast(function or 0, ctypes.c_void_p).value or 0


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


@contextlib.contextmanager
def replaced(owner: object, **members: object) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in members}
    try:
        for name, each in members.items():
            setattr(owner, name, each)
        yield
    finally:
        for name, each in before.items():
            if getattr(owner, name) is members[name]:
                setattr(owner, name, each)


def hooks_saved_tensors() -> bool:
    """As checkpointing and offloading do."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def current_checkpoint() -> object | None:
    """One object for a first pass of `torch.utils.checkpoint` and for its recomputation."""
    if torch.compiler.is_dynamo_compiling():
        return None
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return None if hooks is None else _checkpoint_of(hooks[0])


def _checkpoint_of(pack: Any) -> object | None:
    pack = getattr(pack, "__wrapped__", pack)
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return None
    cells = dict(zip(pack.__code__.co_freevars, pack.__closure__, strict=True))
    frame: object = (
        cells["frame"].cell_contents
        if "frame" in cells
        else cells["target_frame_ref"].cell_contents()
    )
    return frame


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def open_contexts() -> tuple[Any, ...]:
    """What differs inside `no_grad`, `autocast`, a checkpoint, saved-tensor hooks or a mode."""
    autocasts = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return (
        torch.is_grad_enabled(),
        autocasts,
        torch._C._autograd._top_saved_tensors_default_hooks(False),
        torch._C._len_torch_dispatch_stack(),
    )


def cast_by_autocast(weight: Tensor) -> Tensor:
    """The copy that autocast keeps of a weight that needs a gradient, which all its uses share."""
    node: Any = nn.functional.linear(
        weight.new_empty(0, weight.shape[1], requires_grad=True), weight
    ).grad_fn
    cast: Tensor = node._saved_mat2.t()
    return cast


def with_children(module: nn.Module, children: dict[str, Any]) -> Any:
    """A shallow copy, in which anything callable may stand for some of its children."""
    twin = object.__new__(type(module))
    twin.__dict__.update(module.__dict__, **children, _modules=module._modules | children)
    return twin


def current_autograd_node() -> Any:
    return torch._C._current_autograd_node()


def inherit_in_workers(name: str, value: object) -> None:
    """multiprocessing pickles the value with each process that it starts."""
    multiprocessing.current_process()._config[name] = value  # type: ignore[attr-defined]


def is_transient(module: nn.Module, buffer: str) -> bool:
    """Whether that buffer stays out of the state_dict."""
    return buffer in module._non_persistent_buffers_set


def member_names(module: nn.Module) -> list[str]:
    """Of its parameters, buffers and children, even those that are None."""
    return [*module._parameters, *module._buffers, *module._modules]


def parameter_of(module: nn.Module, name: str) -> Any:
    """`getattr`, which takes ten times as long to find a parameter."""
    own = module._parameters
    return own[name] if name in own else getattr(module, name)


def child_of(module: nn.Module, name: str) -> Any:
    """Likewise."""
    own = module._modules
    return own[name] if name in own else getattr(module, name)


def children_of(module: nn.Module) -> Iterable[str]:
    """Their names."""
    return module._modules


def has_hooks(module: nn.Module) -> bool:
    """Its own, or those for every module."""
    every = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or every._global_forward_hooks
        or every._global_forward_pre_hooks
        or every._global_backward_hooks
        or every._global_backward_pre_hooks
    )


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


def forward_hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    """Before and after it, with those for every module."""
    every = nn.modules.module
    return [
        *module._forward_hooks.values(),
        *module._forward_pre_hooks.values(),
        *every._global_forward_hooks.values(),
        *every._global_forward_pre_hooks.values(),
    ]


def is_compiled(module: nn.Module) -> bool:
    """By its `compile`, or by compiling its `forward`."""
    own = module.__dict__
    return own.get("_compiled_call_impl") is not None or hasattr(
        own.get("forward"), "get_compiler_config"
    )


def pre_hooks_of(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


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
