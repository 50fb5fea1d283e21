"""Checksums of tensors on one device. Callers check that they are dense."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.launch import launch


def _in_whole_words(tensor: Tensor, first_byte: int) -> Tensor:
    """Zeros add nothing, so a word that two parts share comes out as it would in the whole."""
    tensor = tensor.contiguous()
    if not (first_byte | tensor.nbytes | tensor.data_ptr()) % 4:
        return tensor
    padding = first_byte % 4, -(first_byte + tensor.nbytes) % 4
    return torch.nn.functional.pad(tensor.detach().flatten().view(torch.uint8), padding).clone()


def checksums(tensors: Sequence[Tensor], first_bytes: Sequence[int]) -> Tensor:
    """An int64 for each, which is the part of a larger tensor from that byte on."""
    sums = torch.zeros(len(tensors), dtype=torch.int64, device=tensors[0].device)
    most = _c.CHECKSUM_ARRAYS
    for start in range(0, len(tensors), most):
        firsts = first_bytes[start : start + most]
        arrays = list(map(_in_whole_words, tensors[start : start + most], firsts))
        unused = (0,) * (most - len(arrays))
        call = _c.checksum(
            sums=sums.data_ptr() + 8 * start,
            words=(*(each.data_ptr() for each in arrays), *unused),
            counts=(*(each.nbytes // 4 for each in arrays), *unused),
            firsts=(*(each // 4 for each in firsts), *unused),
            arrays=len(arrays),
        )
        launch(sums, call)
    return sums
