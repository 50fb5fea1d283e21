"""Layers across several processes."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sgemm_bi import _c
from sgemm_bi.torch._core import gloo_threads
from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._ops.dense import (
    as_matrix,
    bias_gradient,
    product,
    product_into,
    round_into,
    shaped_like,
)
from sgemm_bi.torch.linear import KeepsTypes, Linear, check_linear, copied


def _gathered(mine: Tensor, group: dist.ProcessGroup | None) -> list[Tensor]:
    parts = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, mine, group)
    return parts


class _RowParallel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, layer: RowParallelLinear
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.tensor_cores = layer.tensor_cores
        shape = (x.shape[0], weight.shape[1])
        counts = [math.ceil(len(rows) / layer.segment) for rows in layer.shards]
        mine = x.new_zeros((max(counts), *shape), dtype=torch.float32)
        for partial, first in zip(mine, range(0, weight.shape[0], layer.segment), strict=False):
            terms = slice(first, first + layer.segment)
            product_into(partial, x[:, terms], weight[terms], tensor_cores=layer.tensor_cores)
        total = x.new_zeros(shape, dtype=torch.float32)
        if bias is not None:
            total.copy_(bias)
        for count, partials in zip(counts, _gathered(mine, layer.group), strict=True):
            for partial in partials[:count]:
                total += partial
        return round_into(x.new_empty(shape), total)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rest = (None, 1.0, 1.0, x.dtype, ctx.tensor_cores)
        wants_x, wants_weight, wants_bias, _ = ctx.needs_input_grad
        return (
            product(grad, weight.T, *rest, 0) if wants_x else None,
            product(x.T, grad, *rest, _c.GRADIENT_SEGMENT) if wants_weight else None,
            bias_gradient(grad) if wants_bias else None,
            None,
        )


class RowParallelLinear(KeepsTypes):
    """A `Linear` whose rows are split over a process group, with the same bits for any group size.

    The inputs are cut into segments of `segment`, and each rank takes whole ones: its `rows`. It is
    given those columns of x, and every rank returns the whole result. The segments' f32 results are
    gathered and added in order, so the bits are those of one product with that segment.

    Each rank draws the whole layer and keeps its part, so give all ranks the same seed.
    """

    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype = torch.float32,
        tensor_cores: bool = False,
        *,
        segment: int = 1024,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        if segment <= 0 or segment % 64:
            raise BadInputError(f"segment is {segment}, not a positive multiple of 64")
        ranks, segments = dist.get_world_size(group), math.ceil(in_features / segment)
        if segments < ranks:
            raise BadInputError(
                f"{in_features} inputs are {segments} segments of {segment}, "
                f"too few for {ranks} ranks"
            )
        ends = [min(segments * rank // ranks * segment, in_features) for rank in range(ranks + 1)]
        self.shards = [range(*pair) for pair in itertools.pairwise(ends)]
        mine = self.shards[dist.get_rank(group)]
        self.rows = slice(mine.start, mine.stop)
        self.in_features, self.out_features = in_features, out_features
        self.segment, self.group, self.tensor_cores = segment, group, tensor_cores
        self._take(Linear(in_features, out_features, bias, device, dtype))
        gloo_threads.let_them_finish()

    def _take(self, whole: Linear) -> None:
        weight, bias = whole.weight, whole.bias
        self.weight = copied(weight[self.rows], weight.dtype, weight.requires_grad)
        self.register_parameter(
            "bias", None if bias is None else copied(bias, torch.float32, bias.requires_grad)
        )

    @classmethod
    def from_linear(
        cls, linear: Linear, *, segment: int = 1024, group: dist.ProcessGroup | None = None
    ) -> RowParallelLinear:
        """This rank's part of a `Linear` that is the same on every rank."""
        k, n = linear.weight.shape
        layer = cls(
            k, n, False, "meta", tensor_cores=linear.tensor_cores, segment=segment, group=group
        )
        layer._take(linear)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        check_linear(x, self.weight, self.bias)
        y = _RowParallel.apply(as_matrix(x), self.weight, self.bias, self)  # type: ignore[no-untyped-call]
        return shaped_like(y, x)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"rows={self.rows.start}:{self.rows.stop}, segment={self.segment}"
        )


def replicate_biases(model: nn.Module, group: dist.ProcessGroup | None = None) -> set[nn.Parameter]:
    """Keeps the f32 biases of this package's layers out of FSDP2, which wants one type in a group.

    Pass the result to `fully_shard` as `ignored_params`. The biases take the first rank's values
    now, and each backward pass averages their gradients over the ranks, in rank order.
    """

    def average(grad: Tensor) -> Tensor:
        parts = _gathered(grad.contiguous(), group)
        return sum(parts[1:], parts[0]) / len(parts)

    gloo_threads.let_them_finish()
    layers = [module for module in model.modules() if isinstance(module, KeepsTypes)]
    biases = {layer.bias: None for layer in layers if isinstance(layer.bias, nn.Parameter)}
    for bias in biases:
        dist.broadcast(bias.detach(), group=group, group_src=0)
        if bias.requires_grad:
            bias.register_hook(average)
    return set(biases)
