"""The mode's overrides of PyTorch's convolutions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from sgemm_bi.torch._aten.overrides import Override, require_covered_type
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import BadInputError, check_beside
from sgemm_bi.torch._core.settings import Settings
from sgemm_bi.torch._ops.convolution import Convolution, Sizes


def _for_each_dim(name: str, values: Sizes, rank: int, least: int) -> list[int]:
    if len(values) not in (1, rank) or min(values) < least:
        raise BadInputError(f"{name} is {values}, not {rank} numbers from {least} on")
    return list(values) * (rank // len(values))


def _describe(
    settings: Settings,
    x: Tensor,
    weight: Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
) -> Convolution:
    require_covered_type(x.dtype)
    check_beside("the weight", weight, x.dtype, "the input", x)
    if x.ndim != weight.ndim or x.ndim < 3 or groups < 1 or len(weight) % groups:
        raise BadInputError(
            f"the input is {list(x.shape)}, but the weight {list(weight.shape)} in {groups} groups"
        )
    rank = x.ndim - 2
    return Convolution(
        weight,
        _for_each_dim("stride", stride, rank, 1),
        _for_each_dim("padding", padding, rank, 0),
        _for_each_dim("dilation", dilation, rank, 1),
        groups,
        settings.tensor_cores,
    )


def _empty(shape: Sizes, x: Tensor, weight: Tensor) -> Tensor:
    """Channels come last if they do in either operand, as in PyTorch."""
    formats = {private.suggested_memory_format(each) for each in (x, weight)} - {
        torch.contiguous_format
    }
    return torch.empty(
        shape,
        dtype=x.dtype,
        device=x.device,
        memory_format=next(iter(formats), torch.contiguous_format),
    )


def _convolution(
    settings: Settings,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    conv = _describe(settings, x, weight, stride, padding, dilation, groups)
    taken, given = (weight.shape[1] * groups, len(weight))[:: -1 if transposed else 1]
    extra = (
        _for_each_dim("output_padding", output_padding, x.ndim - 2, 0)
        if transposed
        else [0] * (x.ndim - 2)
    )
    dims = list(zip(x.shape[2:], conv.spans(), conv.stride, conv.padding, extra, strict=True))
    if transposed:
        sizes = [
            (size - 1) * step + span - 2 * side + more for size, span, step, side, more in dims
        ]
    else:
        sizes = [(size + 2 * side - span) // step + 1 for size, span, step, side, _ in dims]
    if (
        x.shape[1] != taken
        or min(sizes) < 1
        or not weight.numel()
        or (bias is not None and bias.shape != (given,))
    ):
        shapes = [list(each.shape) for each in (x, weight, bias) if each is not None]
        raise BadInputError(
            f"the convolution cannot take {shapes}, with groups={groups} and padding={padding}"
        )
    if bias is not None:
        check_beside("the bias", bias, x.dtype, "the input", x)
    out = _empty((len(x), given, *sizes), x, weight)
    if not out.numel():
        return out
    return (conv.transposed if transposed else conv.forward)(x, bias, out)


def _backward(
    settings: Settings,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Sizes | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    conv = _describe(settings, x, weight, stride, padding, dilation, groups)
    dx = _empty(x.shape, x, weight) if wanted[0] else None
    dweight = _empty(weight.shape, x, weight) if wanted[1] else None
    if dx is not None and x.numel():
        (conv.forward if transposed else conv.transposed)(grad, None, dx)
    if dweight is not None and x.numel():
        conv.weight_gradient(*((grad, x) if transposed else (x, grad)), dweight)
    elif dweight is not None:
        dweight.zero_()
    return dx, dweight, grad.sum([0, *range(2, grad.ndim)], dtype=grad.dtype) if wanted[2] else None


def overrides() -> Iterator[Override]:
    yield Override("convolution", _convolution, traced=False)
    yield Override("convolution_backward", _backward, traced=False)
