"""Where a call's sequences lie in its rows, from the mask and the `seq_idx` that a mixer gets."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._ops.sequences import Sequences
from sgemm_bi.transformers.packing import Packing
from sgemm_bi.transformers.patterns import Order

_KEPT = "sgemm_bi_rows"  # a tensor's attribute, so that the layers share the work


class Rows(NamedTuple):
    """By default each row is one sequence."""

    sequences: Sequences = Sequences()  # without their states
    real: Tensor | None = None  # bool [batch, length], if there is padding
    order: Order | None = None  # which moves each row's padding to its end
    is_packed: bool = False


def with_padding_last(counts: Tensor, length: int) -> Sequences:
    """For rows that start with so many tokens. A row's padding is a sequence without a slot."""
    rows = torch.arange(len(counts), dtype=torch.int32, device=counts.device)
    if length == 1:
        return Sequences(slots=rows.masked_fill(counts == 0, -1))
    ends = torch.stack([rows * length + counts.int(), (rows + 1) * length], 1).flatten()
    slots = torch.stack([rows, torch.full_like(rows, -1)], 1).flatten()
    return Sequences(torch.nn.functional.pad(ends, (1, 0)), slots=slots)


def _padded(real: Tensor) -> Rows:
    (batch, length), order = real.shape, None
    if length > 1:
        firsts = torch.arange(batch, device=real.device)[:, None] * length
        forth = (real.logical_not().to(torch.uint8).argsort(dim=1, stable=True) + firsts).flatten()
        order = Order(forth, forth.argsort())
    return Rows(with_padding_last(real.sum(1), length), real, order)


def _packed(numbers: Tensor, offsets: Tensor | None = None) -> Rows:
    if offsets is None:
        starts = numbers.diff(prepend=numbers[:, :1] - 1).flatten().nonzero()[:, 0]
        offsets = torch.nn.functional.pad(starts, (0, 1), value=numbers.numel())
    return Rows(Sequences(offsets.int()), is_packed=True)


def _marked(tensor: Tensor, rows: Rows) -> Tensor:
    vars(tensor := tensor.view_as(tensor))[_KEPT] = rows
    return tensor


def seq_idx_for(
    packing: Packing | None, mask: object, given: Tensor | None, tokens: Tensor
) -> Tensor | None:
    """What a model passes on to its mixers, even when gradient checkpointing calls them again."""
    if packing is not None:
        return _marked(packing.sequences, _packed(*packing))
    if given is not None and given.shape != tokens.shape[:2]:
        raise BadInputError(
            f"seq_idx is {list(given.shape)}, but the tokens are {list(tokens.shape[:2])}"
        )
    if isinstance(mask, Tensor) and mask.ndim == 2 and tokens.shape[1] == 1:
        real = mask[:, -1:].to(tokens.device, torch.bool)  # whose mask transformers would drop
        return _marked(real.int() - 1, _padded(real))
    return None if given is None else _marked(given, _packed(given.to(tokens.device)))


def rows_of(x: Tensor, mask: Tensor | None, seq_idx: Tensor | None) -> Rows:
    """A tensor that has come from another device has lost what was kept with it."""
    if mask is not None and seq_idx is not None:
        numbers, rows = seq_idx.to(x.device), _padded(mask.to(x.device, torch.bool))
        assert rows.order is not None
        numbers = numbers.masked_fill(mask == 0, -1).flatten()[rows.order.forth].view_as(numbers)
        return _packed(numbers)._replace(order=rows.order)
    given = mask if seq_idx is None else seq_idx
    if given is None:
        return Rows()
    if given.device != x.device or _KEPT not in vars(given):
        given = given.to(x.device)
        is_packed = seq_idx is not None and x.shape[1] > 1
        vars(given)[_KEPT] = (
            _packed(given)
            if is_packed
            else _padded(given.bool() if seq_idx is None else given >= 0)
        )
    kept: Rows = vars(given)[_KEPT]
    return kept
