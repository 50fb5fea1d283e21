"""Gives every rank the first one's weights, and shards a model with FSDP2 so that no bit changes.

accelerate's own way would widen the weights to float32 and run norms and embeddings in 16 bits.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sgemm_bi.torch._core import private, private_distributed
from sgemm_bi.torch._core.sharded import is_sharded, row_counts, row_group, whole
from sgemm_bi.transformers.patching import code_of
from sgemm_bi.transformers.trainers import _private, ranks


def is_fsdp(model: object) -> bool:
    return hasattr(model, "set_requires_gradient_sync")


def reshard(model: nn.Module) -> None:
    """After a forward pass alone, some parameters stay gathered."""
    for each in filter(is_fsdp, model.modules()):
        each.reshard()  # type: ignore[operator]


@torch.no_grad()
def broadcast(model: nn.Module, device: torch.device) -> None:
    """What is not sharded yet, one tensor at a time, since the model may not fit on the device."""
    for each in (*model.parameters(), *model.buffers()) if ranks.are_several() else ():
        if not is_sharded(each):
            there = each.detach().to(device).contiguous()
            dist.broadcast(there.flatten().view(torch.uint8), 0)
            if there.data_ptr() != each.data_ptr() and dist.get_rank():
                each.copy_(there)


def _only_multiplies(parent: Any) -> bool:
    """Whether autocast alone reads the weights of this module's linear layers."""
    library = type(parent).__module__
    if library.startswith("peft.tuners.lora"):
        return not getattr(parent, "lora_variant", True)
    names = code_of(type(parent).forward).co_names
    return library.startswith("transformers.models.") and not any(
        "weight" in each or "autocast" in each for each in names
    )


def _narrowed(model: nn.Module, dtype: torch.dtype | None) -> dict[int, torch.dtype]:
    """By id, the parameters that can travel in autocast's type, since it rounds them anyway."""
    uses = [id(each) for _, each in model.named_parameters(remove_duplicate=False)]
    head = getattr(model, "get_output_embeddings", lambda: None)()
    return {
        id(each): dtype
        for parent in filter(_only_multiplies, model.modules())
        for child in parent.children()
        for each in child.parameters(recurse=False)
        if dtype and type(child) is nn.Linear and each.dtype == torch.float32
        if child is not head or uses.count(id(each)) == 1
    }


def shard(model: nn.Module, trainer: Any, layers: Iterable[str], **options: Any) -> None:
    """Each of those layers is gathered by itself. TRL may have sharded a reference already."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    if not is_fsdp(model):
        everyone: Any = dist.group.WORLD
        mesh, names = DeviceMesh.from_group(everyone, trainer.args.device.type), set(layers)
        for each in reversed(list(model.modules())[1:]):
            if type(each).__name__ in names:
                fully_shard(each, mesh=mesh, **options)
        options["reshard_after_forward"] = False  # since its backward pass comes next
        fully_shard(model, mesh=mesh, **options)
        if hasattr(model, "generate"):
            register_fsdp_forward_method(model, "generate")
    reshard(model)
    dtypes = _narrowed(model, _private.autocast_dtype(trainer.accelerator))
    for each in filter(is_fsdp, model.modules()):
        private_distributed.gather_in_types(each, dtypes)


def gathered(state: Any, wanted: bool) -> Any:
    """A state_dict with whole tensors on the CPU, on ranks that want it. Tied ones stay tied."""
    found: dict[int, Any] = {}

    def fetch(tensor: Tensor) -> Any:
        if id(tensor) not in found:
            values = whole(tensor) if is_sharded(tensor) else tensor.detach()
            found[id(tensor)] = values.to("cpu", copy=True) if wanted else None
        return found[id(tensor)]

    return private.tree_map_only(Tensor, fetch, state)


def shard_like(tensor: Any, parameter: Any) -> Any:
    """This rank's part of a value that has an element for each of the parameter's."""
    from torch.distributed.tensor import DTensor

    is_whole = isinstance(tensor, Tensor) and not is_sharded(tensor)
    if not (is_whole and is_sharded(parameter) and tensor.shape == parameter.shape):
        return tensor
    group = row_group(parameter)
    part = tensor.split(row_counts(len(tensor), group.size()))[group.rank()]
    mesh, layout = parameter.device_mesh, {"shape": parameter.shape, "stride": parameter.stride()}
    spread = DTensor.from_local(part.clone(), mesh, parameter.placements, **layout)
    return spread.to(parameter.device)


def load_whole_tensors(model: nn.Module, state: dict[str, Any], prefix: str, *unused: Any) -> None:
    """A hook for `load_state_dict`."""
    reshard(model)
    for name, each in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        if name in state:
            state[name] = shard_like(state[name], each)


def _as_one_input(module: nn.Module, args: Any, kwargs: Any) -> Any:
    def view(tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor) if tensor.requires_grad else tensor

    return private.tree_map_only(Tensor, view, (args, kwargs))


@contextlib.contextmanager
def summing_by_layer(model: nn.Module, layers: Iterable[str]) -> Iterator[None]:
    """FSDP2 adds up a layer's gradients of an input first. This does so in an unsharded model.

    It shows only where several layers read one tensor, as a decoder's read the encoder's output.
    """
    names = set(layers)
    with contextlib.ExitStack() as hooks:
        for each in model.modules():
            if type(each).__name__ in names:
                hooks.enter_context(each.register_forward_pre_hook(_as_one_input, with_kwargs=True))
        yield
