"""Tensor parallelism with the bits of one device.

A GEMM's output depends on one row of the weight alone. So each rank has some outputs of every
layer, and some heads of attention, and the ranks gather their results. Nothing is ever summed
across them.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from sgemm_bi.torch._core import private
from sgemm_bi.torch._ops.fp8_activations import BLOCK
from sgemm_bi.torch.quantized_modules import QuantizedLinear
from sgemm_bi.transformers import _private
from sgemm_bi.transformers.decoding.flow import Flow
from sgemm_bi.transformers.decoding.tape import Call, Tape, Value, new_value, without_unused
from sgemm_bi.transformers.fp8.matrices import SCALES, Matrix, are_experts, matrices_of
from sgemm_bi.transformers.outside_cache import attend_served
from sgemm_bi.transformers.pages import Unsuited

_ROUTERS = "gate", "router"  # small, and some models read their weights without calling them
_GROUPED = (
    getattr(torch.ops.aten, _private.GROUPED_MM).default,
    torch.ops.aten.bmm.default,
    torch.ops.sgemm_bi.fp8_product.default,
)

_gathering: ContextVar[Callable[[Tensor], Tensor]] = ContextVar("gathering")


@torch.library.custom_op("sgemm_bi::gather_columns", mutates_args=())
def _gather(x: Tensor) -> Tensor:
    return _gathering.get()(x)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def outputs_of(module: Any) -> int:
    """Of a linear layer, on this rank."""
    count: int = module.nf if isinstance(module, Conv1D) else module.out_features
    return count


def _coded(module: nn.Module) -> list[Matrix]:
    """Its matrices that are an FP8 checkpoint's codes."""
    matrices = matrices_of(module) if is_linear(module) or are_experts(module) else []
    return [each for each in matrices if hasattr(module, each.name + SCALES)]


def _divides(module: nn.Module, tensors: dict[str, tuple[Tensor, int]], size: int) -> bool:
    """Ranks can share out blocks of codes only whole."""
    if matrices := _coded(module):
        return getattr(module, "block_size", True) is not None and not any(
            getattr(*each).shape[-2] % (BLOCK * math.lcm(size, each.parts)) for each in matrices
        )
    if getattr(module, "format", None) == "fp8_block":
        return outputs_of(module) % (BLOCK * size) == 0
    return not any(each.shape[dim] % (8 * size) for each, dim in tensors.values())


def _output_dims(module: nn.Module) -> dict[str, int]:
    """Of the module's own tensors that can be shared out."""
    if isinstance(module, QuantizedLinear):
        return {"codes": 0, "scales": 0, "bias": 0}
    if matrices := _coded(module):
        dim = int(are_experts(module))
        names = [name for each in matrices for name in (each.name, each.name + SCALES)]
        return dict.fromkeys(names, dim) | ({} if dim else {"bias": 0})
    if is_linear(module):
        return {"weight": int(isinstance(module, Conv1D)), "bias": 0}
    dim = 2 if getattr(module, "is_transposed", True) else 1
    tensors = module.named_parameters(recurse=False) if hasattr(module, "num_experts") else ()
    return {name: dim for name, each in tensors if each.ndim == 3}


class _GatheringExperts(private.TorchDispatchMode):
    def __init__(self, weights: set[int], used: set[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.weights, self.used = weights, used

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operator(*args, **kwargs or {})
        if operator in _GROUPED and args[1].data_ptr() in self.weights:
            self.used.add(args[1].data_ptr())
            return _gather(result)
        return result


class Shards:
    """`gather` joins every rank's tensor along the last dimension, in the order of the ranks."""

    def __init__(self, rank: int = 0, size: int = 1, gather: Any = None) -> None:
        self.rank, self.size, self.gather = rank, size, gather
        self.dims: dict[str, int] = {}  # along which tensors are shared out, by their names
        self._layers: list[nn.Module] = []
        self._experts: list[tuple[nn.Module, str]] = []

    def part_of(self, count: int) -> range:
        """If there are fewer than ranks, as of KV heads, several ranks have the same one."""
        first = count * self.rank // self.size
        return range(first, first + max(count // self.size, 1))

    def share_out(self, model: nn.Module) -> None:
        """Of a model on the meta device. What does not divide evenly stays whole on every rank."""
        for path, module in model.named_modules() if self.size > 1 else ():
            tensors = {
                name: (each, dim)
                for name, dim in _output_dims(module).items()
                if (each := getattr(module, name)) is not None
            }
            if (
                not tensors
                or path.rpartition(".")[2] in _ROUTERS
                or not _divides(module, tensors, self.size)
            ):
                continue
            for name, (each, dim) in tensors.items():
                own = each.detach().chunk(self.size, dim)[0].contiguous()
                is_buffer = not isinstance(each, nn.Parameter)
                setattr(module, name, own if is_buffer else nn.Parameter(own, False))
                self.dims[f"{path}.{name}"] = dim
            if is_linear(module):
                name = "nf" if isinstance(module, Conv1D) else "out_features"
                setattr(module, name, outputs_of(module) // self.size)
                self._layers.append(module)
            else:
                self._experts += [(module, name) for name in tensors if not name.endswith(SCALES)]

    @contextlib.contextmanager
    def gathering(self) -> Iterator[None]:
        """Within it, the model's own code gets whole results."""
        weights = {getattr(*each).data_ptr() for each in self._experts}
        used: set[int] = set()

        def gather(module: nn.Module, args: Any, result: Tensor) -> Any:
            used.add(id(module))
            return _gather(result)

        with contextlib.ExitStack() as stack:
            stack.callback(_gathering.reset, _gathering.set(self.gather))
            for each in self._layers:
                stack.enter_context(each.register_forward_hook(gather, prepend=True))
            if weights:
                stack.enter_context(_GatheringExperts(weights, used))
            yield
        if used != weights.union(map(id, self._layers)):
            raise Unsuited("it uses a weight in a way that tensor_parallel_size cannot share out")

    def bound(self, tape: Tape) -> Tape:
        """With this group's own gather."""
        marked = torch.ops.sgemm_bi.gather_columns.default
        calls = [
            each._replace(function=self.gather) if each.function is marked else each
            for each in tape.calls
        ]
        return tape._replace(calls=calls)

    def localized(self, tape: Tape) -> Tape:
        """Attention and gates run on this rank's columns, which then need no gathering first."""
        if self.size == 1:
            return tape
        tape = self.bound(tape)
        flow, calls = Flow(tape.calls, tape.result), []
        for call in tape.calls:
            if call.function is attend_served:
                calls += self._local_attention(flow, call)
            elif call.function is torch.ops.sgemm_bi.gated.default:
                calls += self._local_gate(flow, call)
            else:
                calls.append(call)
        return tape._replace(calls=without_unused(calls, tape.result))

    def _source_of(self, flow: Flow, value: Value) -> Value | None:
        """This rank's part of what it views."""
        found = flow.maker(value, self.gather)
        if not found or value.memory.is_changed:
            return None
        part: Value = found[1].args[0]
        return part if part.is_whole() and not part.memory.is_changed else None

    def _before_gathering(self, flow: Flow, heads: Value) -> Value:
        """Only all of this rank's columns qualify, so that every rank decides alike."""
        if not (part := self._source_of(flow, heads)):
            return heads
        width = part.shape[-1]
        own = self.part_of(width * self.size)
        if heads.columns(width * self.size) != own or heads.shape[1] * heads.shape[3] != width:
            return heads
        return heads.moved(part.memory, width * self.size, width, -own.start)

    def _local_attention(self, flow: Flow, call: Call) -> list[Call]:
        x: Any = call.args
        (_, heads, tokens, _), key_heads = x.q.shape, x.k.shape[1]
        if heads % self.size or (key_heads % self.size and self.size % key_heads):
            raise Unsuited(f"tensor_parallel_size does not fit {heads} and {key_heads} heads")
        own = {
            name: self._before_gathering(flow, each.narrow(1, self.part_of(each.shape[1])))
            for name, each in zip("qkv", x, strict=False)
        }
        for name in "sinks", "slopes":
            if each := getattr(x, name):
                own[name] = each.narrow(0, self.part_of(heads))
        out = new_value(x.q.dtype, tokens, heads // self.size * x.v.shape[3])
        return [
            Call(attend_served, x._replace(**own), {}, [out]),
            Call(self.gather, (out,), {}, call.results),
        ]

    def _local_gate(self, flow: Flow, call: Call) -> list[Call]:
        gate, up, activation, _ = call.args
        whole = up and gate.is_whole() and up.is_whole()
        first, second = (self._source_of(flow, each) if whole else None for each in (gate, up))
        if not (first and second and first.shape == second.shape):
            return [call]
        out = new_value(first.dtype, *first.shape)
        return [
            call._replace(args=(first, second, activation, False), results=[out]),
            Call(self.gather, (out,), {}, call.results),
        ]
