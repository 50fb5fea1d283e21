"""Scores tokens for TRL, from the model's own logits, in the place of its fused LM head."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import BadInputError
from sgemm_bi.torch._ops.tokens import describe_rows, entropy_gradient, score_tokens
from sgemm_bi.transformers import inputs
from sgemm_bi.transformers.logits import Habits, deferred
from sgemm_bi.transformers.loss import causal_lm_loss
from sgemm_bi.transformers.patching import parameters_of
from sgemm_bi.transformers.scores import Request, is_unread, score

_IGNORED = -100


def language_model(model: Any) -> Any:
    """Inside PEFT's wrapper, if it has one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def has_causal_loss(model: nn.Module) -> bool:
    return (
        isinstance(model, PreTrainedModel)
        and model.can_generate()
        and not model.config.is_encoder_decoder
        and model.loss_function is causal_lm_loss
    )


def can_pack(model: Any) -> bool:
    """Whether it is a decoder of text, for which packed sequences are equal."""
    inner = language_model(model)
    prompts = (
        getattr(each, "is_prompt_learning", False)
        for each in getattr(model, "peft_config", {}).values()
    )
    return (
        isinstance(inner, PreTrainedModel)
        and inner.can_generate()
        and inner.config.get_text_config() is inner.config
        and "position_ids" in parameters_of(inner)
        and not any(prompts)
        and not inputs.first_position(inner)
        and not inputs.packing_limit(inner.base_model, parameters_of(inner.base_model))
    )


def pack(tokens: Tensor, mask: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """The real tokens' places in the flattened batch, and inputs with those in one row."""
    lengths = [each for each in (mask != 0).sum(1).tolist() if each]
    places = mask.flatten().nonzero()[:, 0]
    offsets = tokens.new_tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return places, {
        "input_ids": tokens.flatten()[places][None],
        "position_ids": ((mask != 0).cumsum(1) - 1).flatten()[places][None],
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
        "max_length_q": max(lengths),
        "max_length_k": max(lengths),
    }


class _Entropy(torch.autograd.Function):
    """Gives entropies that are known already their gradient, for a subclass whose loss has them."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, entropy: Tensor, temperature: float) -> Tensor:
        ctx.save_for_backward(logits, entropy)
        ctx.temperature = temperature
        return entropy.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        logits, entropy = ctx.saved_tensors
        return entropy_gradient(grad, logits, entropy, ctx.temperature), None, None


def _described(
    logits: Tensor, wanted: Tensor | None, tokens: Tensor, temperature: float
) -> Sequence[Tensor]:
    """For the wanted rows, or for all: scores, entropies, facts and the likeliest tokens."""
    private.require(((tokens >= 0) & (tokens < logits.shape[-1])).all(), "a label is no token")
    if is_unread(logits):
        if wanted is None:
            return score(logits, Request(tokens, temperature, True))
        every = torch.full_like(wanted := wanted.flatten(), -1, dtype=tokens.dtype).masked_scatter(
            wanted, tokens
        )
        return [each[wanted] for each in score(logits, Request(every, temperature, True))]
    logits = logits.flatten(0, 1) if wanted is None else logits[wanted]
    scores, statistics = score_tokens(logits, tokens, temperature)
    facts, likeliest = describe_rows(logits.detach(), statistics, temperature)
    return scores, _Entropy.apply(logits, facts[:, 0], temperature), facts, likeliest  # type: ignore[no-untyped-call]


class Scorer(inputs.Forward):
    """Takes `fused_lm_head=True`. The model runs without padding, and its head on labels alone."""

    def __init__(self, model: PreTrainedModel, temperature: float) -> None:
        super().__init__(model)
        self.temperature, self.packs = temperature or 1.0, can_pack(model)
        self.selects, self.habits = "logits_to_keep" in parameters_of(model), Habits()

    def __call__(self, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        if not fused_lm_head:
            return self.__wrapped__(*args, **kwargs)
        given = dict(zip(parameters_of(self.module), args, strict=False)) if args else {}
        with deferred(self.module, self.habits):
            return self._score(
                {name: each for name, each in (given | kwargs).items() if each is not None}
            )

    def _logits(
        self, given: dict[str, Any], targets: Tensor
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        """Logits, which predict a target unless all do, and where those lie in the flat batch."""
        wanted = targets != _IGNORED
        places = torch.arange(targets.numel(), device=targets.device).view_as(targets)
        others = {name for name, each in given.items() if not isinstance(each, bool | str)}
        if self.packs and others == {"input_ids", "attention_mask"}:
            real, packed = pack(given.pop("input_ids"), given.pop("attention_mask"))
            given, places, wanted = given | packed, real[None], wanted.flatten()[real][None]
        if self.selects and len(wanted) == 1:
            kept = wanted[0].nonzero()[:, 0]
            logits = self.__wrapped__(**given, logits_to_keep=kept).logits
            return logits, None, places[0, kept].to(logits.device)
        logits = self.__wrapped__(**given).logits
        return logits, wanted.to(logits.device), places[wanted].to(logits.device)

    def _score(self, given: dict[str, Any]) -> Any:
        from trl.trainer.utils import FusedCausalLMOutput

        for name in {"support_ids", "score_ids", "output_router_logits"} & set(given):
            if given[name] is not False:
                raise BadInputError(f"a prepared trainer's model does not take {name}")
        labels, shifted = given.pop("labels", None), given.pop("shift_labels", None)
        items = given.pop("num_items_in_batch", None)
        targets = (
            nn.functional.pad(labels[:, 1:], (0, 1), value=_IGNORED) if shifted is None else shifted
        )
        logits, wanted, places = self._logits(given | {"use_cache": False}, targets)
        targets = targets.to(logits.device)
        tokens, width = targets.flatten()[places], targets.shape[1] - (shifted is None)
        scores, entropy, facts, likeliest = _described(logits, wanted, tokens, self.temperature)

        def spread(values: Tensor) -> Tensor:
            whole = values.new_zeros(targets.numel()).index_copy(0, places, values)
            return whole.view_as(targets)[:, :width]

        mask = targets[:, :width] != _IGNORED
        return FusedCausalLMOutput(
            loss=-scores.sum() / (mask.sum().clamp(min=1) if items is None else items),
            log_probs=spread(scores),
            entropy=spread(entropy),
            log_sum_sq_probs=spread(facts[:, 1].log()),
            mean_logits=spread(facts[:, 2]),
            is_top1=spread(likeliest == tokens),
            label_mask=mask,
        )
