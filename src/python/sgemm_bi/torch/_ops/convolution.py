"""Convolutions: as implicit GEMMs, as GEMMs on copies of some windows at a time, or directly."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.launch import address, aligned, dense, launch
from sgemm_bi.torch._ops.dense import product_into, round_into

Sizes = Sequence[int]

# Elements of the windows that are held at a time. The weight's gradient adds up such pieces, so
# this is part of its order.
_WORKSPACE = 1 << 26

IMPLICIT_ON = ("cuda",)  # a CPU would copy the windows anyway


def _has_channels_last(tensor: Tensor) -> bool:
    return not tensor.is_contiguous() and tensor.movedim(1, -1).is_contiguous()


def _round(out: Tensor, totals: Tensor) -> Tensor:
    rows = totals.reshape(len(out), -1)
    return out.copy_(round_into(out.new_empty(rows.shape), rows).view(out.shape))


@dataclass(frozen=True)
class Convolution:
    """From images [n, channels, ...] to maps [n, filters, ...]. A transposed one goes back."""

    weight: Tensor
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int
    tensor_cores: bool

    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.weight.shape[2:], self.dilation, strict=True)]

    def _windows(self, padded: Tensor, maps: Tensor) -> Tensor:
        """A view [groups, channels, taps..., n, positions...]."""
        rank = padded.ndim - 2
        for dim, (span, step) in enumerate(zip(self.spans(), self.stride, strict=True), 2):
            padded = padded.unfold(dim, span, step).narrow(dim, 0, maps.shape[dim])
        steps: tuple[Any, ...] = ..., *(slice(None, None, each) for each in self.dilation)
        order = 1, *range(2 + rank, 2 + 2 * rank), 0, *range(2, 2 + rank)
        return torch.unflatten(padded[steps].permute(order), 0, (self.groups, -1))

    def _padded(self, images: Tensor) -> Tensor:
        sides = [each for each in reversed(self.padding) for _ in range(2)]
        return functional.pad(images, sides) if any(sides) else images

    def _by_group(self, maps: Tensor) -> Tensor:
        """A view [groups, filters, n, positions...]."""
        return torch.unflatten(maps.transpose(0, 1), 0, (self.groups, -1))

    def _rows_in_piece(self, maps: Tensor) -> int:
        width = max(math.prod(self.weight.shape[1:]) * self.groups, len(self.weight))
        return max(_WORKSPACE // (math.prod(maps.shape[3:]) * width), 1)

    def _pieces(self, maps: Tensor) -> list[tuple[Any, ...]]:
        """Indices of whole images, or else of some rows of one."""
        n, _, height, *rest = maps.shape
        rows, whole = self._rows_in_piece(maps), [slice(None)] * len(rest)
        images = max(rows // height, 1)
        return [
            (..., slice(i, i + images), slice(j, j + rows), *whole)
            for i in range(0, n, images)
            for j in range(0, height, rows)
        ]

    def _filters(self) -> Tensor:
        return self.weight.reshape(self.groups, len(self.weight) // self.groups, -1)

    def _launch(
        self, result: int, images: Tensor, maps: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """The direct kernel if it is depthwise, and otherwise the implicit GEMM."""
        given, fill, is_gemm = (maps, images, weight), 5 - images.ndim, not self._is_depthwise()
        out, last = given[result], [is_gemm and _has_channels_last(each) for each in given]
        arrays = [
            aligned(each)
            if last[i] or each.is_contiguous()
            else each.new_empty(each.shape)
            if i == result
            else each.contiguous()
            for i, each in enumerate(given)
        ]
        bias = None if bias is None else dense(bias)
        rows, height = self._rows_in_piece(maps), maps.shape[2]
        piece = math.prod(maps.shape[3:]) * (rows if rows < height else rows - rows % height)
        call = _c.convolution(
            maps=arrays[0].data_ptr(),
            images=arrays[1].data_ptr(),
            weight=arrays[2].data_ptr(),
            bias=address(bias),
            batch=len(images),
            groups=self.groups,
            channels=weight.shape[1],
            filters=len(weight) // self.groups,
            image_sizes=(*[1] * fill, *images.shape[2:]),
            map_sizes=(*[1] * fill, *maps.shape[2:]),
            taps=(*[1] * fill, *weight.shape[2:]),
            stride=(*[1] * fill, *self.stride),
            padding=(*[0] * fill, *self.padding),
            dilation=(*[1] * fill, *self.dilation),
            result=result,
            dtype=DTYPES[out.dtype],
            tier=_c.TIER_TENSOR if is_gemm else _c.TIER_SCALAR,
            channels_last=sum(each << i for i, each in enumerate(last)),
            piece=piece if is_gemm else 0,
        )
        launch(out, call)
        return out if arrays[result] is out else out.copy_(arrays[result])

    def _is_depthwise(self) -> bool:
        """One channel in each group would leave a GEMM nearly empty."""
        return self.groups > 1 and self.weight.shape[1] == 1 and self.weight.ndim <= 5

    def _has_kernel(self, result: int, images: Tensor, maps: Tensor) -> bool:
        """Otherwise GEMMs run on copies of the windows, with the same bits."""
        if self._is_depthwise():
            return True
        if not (
            images.device.type in IMPLICIT_ON
            and self.tensor_cores
            and images.itemsize == 2
            and images.ndim <= 5
        ):
            return False
        taps = self.weight.shape[2:]
        dims = list(
            zip(
                images.shape[2:],
                maps.shape[2:],
                self.spans(),
                self.stride,
                self.padding,
                strict=True,
            )
        )
        if result == _c.CONVOLUTION_IMAGES:
            # Where each pixel has one tap, few channels leave most of a tile empty.
            edge_taps = (
                sum(taps)
                if self.weight.shape[1] >= 16 or any(span > step for _, _, span, step, _ in dims)
                else math.inf
            )
        else:
            edge_taps = sum(
                k
                for k, (size, count, span, step, side) in zip(taps, dims, strict=True)
                if side or (count - 1) * step + span > size
            )
        phased = len(images) * math.prod(size + step for size, _, _, step, _ in dims)
        largest = max(images.numel(), maps.numel(), phased, 2 * self.weight.numel())
        return (
            edge_taps <= _c.CONVOLUTION_MOST_EDGE_TAPS
            and largest <= _c.CONVOLUTION_MOST_ELEMENTS
            and images.numel() > 0
        )

    def _multiply_pointwise(self, out: Tensor, x: Tensor, bias: Tensor | None, back: bool) -> bool:
        """Whether one tap made it a dense GEMM on the tensors as they lie, which has then run."""
        if not (
            out.device.type in IMPLICIT_ON
            and self.groups == 1
            and max(self.weight.shape[2:]) == 1
            and max(self.stride) == 1
            and not any(self.padding)
            and x.shape[2:] == out.shape[2:]
        ):
            return False
        matrix = self.weight.flatten(1).t() if back else self.weight.flatten(1)
        if _has_channels_last(x) and _has_channels_last(out):
            y, rows = (each.movedim(1, -1).flatten(0, -2) for each in (out, x))
            product_into(y, rows, matrix.t(), bias, tensor_cores=self.tensor_cores)
            return True
        if (
            not (x.is_contiguous() and out.is_contiguous())
            or math.prod(x.shape[2:]) % 8
            or bias is not None
        ):
            return False
        product_into(
            out.flatten(2),
            matrix.expand(len(x), -1, -1),
            x.flatten(2),
            tensor_cores=self.tensor_cores,
        )
        return True

    def forward(self, images: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
        """Each element is one chain over its group's channels and taps."""
        if self._multiply_pointwise(out, images, bias, False):
            return out
        if self._has_kernel(_c.CONVOLUTION_MAPS, images, out):
            return self._launch(_c.CONVOLUTION_MAPS, images, out, self.weight, bias)
        windows, maps, filters = (
            self._windows(self._padded(images), out),
            self._by_group(out),
            self._filters(),
        )
        addend = None if bias is None else bias.reshape(self.groups, -1, 1)
        for piece in self._pieces(out):
            columns = windows[piece].reshape(self.groups, filters.shape[2], -1)
            result = out.new_empty(*filters.shape[:2], columns.shape[2])
            product_into(result, filters, columns, addend, tensor_cores=self.tensor_cores)
            maps[piece].copy_(result.view(maps[piece].shape))
        return out

    def transposed(self, maps: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
        """Each tap's term is one chain over the group's filters, and the taps are added in turn."""
        if self._multiply_pointwise(out, maps, bias, True):
            return out
        if self._has_kernel(_c.CONVOLUTION_IMAGES, out, maps):
            return self._launch(_c.CONVOLUTION_IMAGES, out, maps, self.weight, bias)
        sizes = zip(out.shape[2:], self.padding, strict=True)
        padded = out.new_zeros(
            *out.shape[:2], *(size + 2 * side for size, side in sizes), dtype=torch.float32
        )
        windows, grouped, filters = (
            self._windows(padded, maps),
            self._by_group(maps),
            self._filters().mT,
        )
        # Taps that cannot meet go together.
        apart = [span <= step for span, step in zip(self.spans(), self.stride, strict=True)]
        ranges = [
            [slice(None)] if each else range(k)
            for each, k in zip(apart, self.weight.shape[2:], strict=True)
        ]
        for piece in reversed(self._pieces(maps)):  # later rows reach a pixel by earlier taps
            rows, target = grouped[piece].flatten(2), windows[piece]
            terms = padded.new_empty(*filters.shape[:2], rows.shape[2])
            terms = product_into(terms, filters, rows, tensor_cores=self.tensor_cores).view(
                target.shape
            )
            for tap in itertools.product([slice(None)], [slice(None)], *ranges):
                target[tap].add_(terms[tap])
        for dim, side in enumerate(self.padding, 2):
            padded = padded.narrow(dim, side, out.shape[dim])
        return _round(
            out, padded if bias is None else padded + bias.view(-1, *[1] * (out.ndim - 2))
        )

    def weight_gradient(self, images: Tensor, maps: Tensor, out: Tensor) -> Tensor:
        """A linear layer's weight gradient, whose rows are the windows."""
        if self._has_kernel(_c.CONVOLUTION_WEIGHT, images, maps):
            return self._launch(_c.CONVOLUTION_WEIGHT, images, maps, out)
        windows, grouped = self._windows(self._padded(images), maps), self._by_group(maps)
        total = torch.zeros(self._filters().shape, dtype=torch.float32, device=maps.device)
        for piece in self._pieces(maps):
            columns = windows[piece].reshape(self.groups, total.shape[2], -1)
            product_into(
                total,
                grouped[piece].flatten(2),
                columns.mT,
                total,
                tensor_cores=self.tensor_cores,
                segment=_c.GRADIENT_SEGMENT,
            )
        return _round(out, total)
