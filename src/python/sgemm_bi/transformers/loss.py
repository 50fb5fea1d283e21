"""A causal language model's loss, from its logits as they are."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.sharded import is_sharded
from sgemm_bi.torch.tokens import token_log_probs
from sgemm_bi.transformers import _private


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
    scores = token_log_probs(logits.reshape(-1, vocab_size), tokens.masked_fill(~counted, -1))
    count = counted.sum() if num_items_in_batch is None else num_items_in_batch
    return scores.neg().sum() / (count.to(logits.device) if isinstance(count, Tensor) else count)


def fuse(model: PreTrainedModel) -> None:
    stock = LOSS_MAPPING.get(getattr(model, "loss_type", None) or "", ForCausalLMLoss)
    if vars(model).get(_private.OWN_LOSS, stock) is ForCausalLMLoss:
        model.loss_function = causal_lm_loss
