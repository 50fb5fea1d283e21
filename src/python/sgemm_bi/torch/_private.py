"""Every use of a name that PyTorch keeps private, so that a new PyTorch is met in this one place.

What only the mode needs is looked up when it is called, since the layers work on older versions.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch._prims_common import canonicalize_dim as canonicalize_dim
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

# Operators of aten that the mode overrides.
ADDMM_ACTIVATION, GROUPED_MM = "_addmm_activation", "_grouped_mm"
SOFTMAX, LOG_SOFTMAX = "_softmax", "_log_softmax"
# These multiply matrices in kernels of their own.
OTHER_GEMMS = (
    "_cudnn_rnn",
    "_scaled_mm",
    "_scaled_mm.out",
    "_scaled_mm_v2",
    "_scaled_mm_v2.out",
    "_scaled_grouped_mm",
)


def current_stream(gpu: int) -> int:
    """`torch.cuda.current_stream(gpu).cuda_stream`, without making a Stream."""
    return torch._C._cuda_getCurrentRawStream(gpu)


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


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


def traced_tensor_types() -> tuple[type, ...]:
    """What plain tensors are while a graph is traced."""
    from torch._subclasses import FakeTensor

    return Tensor, nn.Parameter, FakeTensor


def has_kernel(operator: Any, key: str) -> bool:
    return torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.name(), key)


def is_mutable(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def aten_library() -> AbstractContextManager[torch.library.Library]:
    """Its kernels are removed when the block ends."""
    return torch.library._scoped_library("aten", "IMPL")


class HookedModule(nn.Module):
    """Gives subclasses a say in casts and in state_dicts, which PyTorch's hooks do not."""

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
