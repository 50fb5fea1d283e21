"""A causal language model's loss, from its logits as they are."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import DTYPES, needs_gradient
from sgemm_bi.torch._core.sharded import is_sharded
from sgemm_bi.torch.tokens import token_log_probs
from sgemm_bi.transformers import _private
from sgemm_bi.transformers.scores import Request, is_unread, score


def causal_lm_loss(
    logits: Tensor,
    labels: Any,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **unused: Any,
) -> Any:
    if logits.dtype not in DTYPES or is_sharded(logits):
        return ForCausalLMLoss(
            logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels
        )
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    tokens = shift_labels.to(logits.device).reshape(-1)
    counted = tokens != ignore_index
    private.require(((tokens >= 0) | ~counted).all(), "a label is negative, but not ignore_index")
    tokens = tokens.masked_fill(~counted, -1)
    count = counted.sum() if num_items_in_batch is None else num_items_in_batch
    count = count.to(logits.device) if isinstance(count, Tensor) else count
    if is_unread(logits) and (logits.shape[-1], logits.numel()) == (
        vocab_size,
        len(tokens) * vocab_size,
    ):
        return _lazy_loss(logits, tokens, count)
    return token_log_probs(logits.reshape(-1, vocab_size), tokens).neg().sum() / count


def _lazy_loss(logits: Any, tokens: Tensor, count: Tensor | int) -> Tensor:
    """Pieces are computed twice, unless a guess at the loss's gradient gives theirs at once."""
    private.require((tokens < logits.shape[-1]).all(), "a token lies beyond the vocabulary")
    habits, guess = logits.source.habits, None
    learns = logits.source.by_pieces and needs_gradient(logits)
    if learns and (gradient := habits.gradient()) is not None:
        guess = (torch.full((), gradient, dtype=torch.float32, device=tokens.device) / count).neg()
    loss = score(logits, Request(tokens, guess=guess))[0].neg().sum() / count
    if learns:
        loss.register_hook(habits.note)
    return loss


def is_fused(model: Any) -> bool:
    return vars(model).get(_private.OWN_LOSS) is causal_lm_loss


def fuse(model: PreTrainedModel) -> None:
    stock = LOSS_MAPPING.get(getattr(model, "loss_type", None) or "", ForCausalLMLoss)
    if vars(model).get(_private.OWN_LOSS, stock) is ForCausalLMLoss:
        model.loss_function = causal_lm_loss
