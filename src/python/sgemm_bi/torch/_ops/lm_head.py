"""An LM head's two passes on a piece of the tokens at a time, with the bits of the whole."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sgemm_bi.torch._ops.dense import continue_into, product_into
from sgemm_bi.torch._ops.layers import Linear

PIECE_BYTES = 1280 << 20
ROW_MULTIPLE = 1024  # a piece must end where a block of tensor cores does


class Head(NamedTuple):
    hidden: Tensor  # [tokens, width], contiguous
    weight: Tensor  # [vocabulary, width]
    tensor_cores: bool

    def piece_rows(self) -> int:
        row = len(self.weight) * self.weight.itemsize
        return max(PIECE_BYTES // row // ROW_MULTIPLE, 1) * ROW_MULTIPLE

    def gains_by_pieces(self) -> bool:
        """They keep dW's chains in f32, which take as much memory as some rows of logits."""
        return (
            len(self.hidden) > self.piece_rows() + 4 * self.weight.shape[1] // self.weight.itemsize
        )

    def pieces(self) -> list[slice]:
        rows = self.piece_rows()
        return [slice(i, i + rows) for i in range(0, len(self.hidden), rows)]

    def logits(self, rows: slice = slice(None)) -> Tensor:
        """Rows are filled up to 16 bytes with minus infinity, which changes no score's bits.

        The GEMMs and the scores' kernels then move whole vectors.
        """
        size, spare = len(self.weight), -len(self.weight) % 8
        weight = functional.pad(self.weight, (0, 0, 0, spare)) if spare else self.weight
        logits = Linear(self.tensor_cores).forward(self.hidden[rows], weight, None, False)
        if spare:
            logits[:, size:] = -torch.inf
        return logits

    def unpadded(self, logits: Tensor) -> Tensor:
        return logits[:, : len(self.weight)]


class Gradients:
    """Of the head's hidden states and weight, if they are wanted. Give it the pieces in order."""

    def __init__(self, head: Head, wanted: tuple[bool, bool]) -> None:
        self.dhidden = torch.empty_like(head.hidden) if wanted[0] else None
        self.dweight: Tensor | None = None  # until the last piece, its chains
        self.wants_dweight = wanted[1]

    def add(self, head: Head, rows: slice, dlogits: Tensor) -> None:
        if self.dhidden is not None:
            product_into(self.dhidden[rows], dlogits, head.weight, tensor_cores=head.tensor_cores)
        if not self.wants_dweight:
            return
        dtype = head.weight.dtype if rows.stop >= len(head.hidden) else torch.float32
        chains, x = self.dweight, head.hidden[rows]
        out = (
            chains
            if chains is not None and chains.dtype == dtype
            else x.new_empty(head.weight.shape, dtype=dtype)
        )
        if chains is None:
            product_into(out, dlogits.t(), x, tensor_cores=head.tensor_cores)
        else:
            continue_into(out, dlogits, x, chains, head.tensor_cores)
        self.dweight = out
