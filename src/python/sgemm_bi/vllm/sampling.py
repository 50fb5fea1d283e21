"""Draws and scores a step's tokens, each from its own logits, seed and position alone."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import get_num_sampled_and_rejected
from vllm.v1.worker.gpu.sample import logprob
from vllm.v1.worker.gpu.sample.output import SamplerOutput

from sgemm_bi.torch._ops.tokens import draw_tokens, score_tokens
from sgemm_bi.vllm import _private, editing
from sgemm_bi.vllm.editing import on_device
from sgemm_bi.vllm.requests import EDITING, is_set


def log_probs_of(logits: Tensor, tokens: Tensor) -> Tensor:
    """What `token_log_probs` gives, for several tokens[rows, count] of each row."""
    tokens = tokens.long()
    first, statistics = score_tokens(logits, tokens[:, 0], 1.0)
    if tokens.shape[1] == 1:
        scores: Tensor = first[:, None]
    else:
        scores = logits.gather(1, tokens).float() - statistics[:, :1] - statistics[:, 1:]
    return scores


def _shared(values: Any, like: Tensor) -> tuple[Tensor | None, Any]:
    """An array for the rows, unless one number does, with which the kernel skips some phases."""
    if (values == values[0]).all():
        return None, values[0].item()
    return on_device(values, like), values.dtype.type(1).item()


def _verified(drawn: Tensor, given: Tensor, starts: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Each request's drawn tokens, and how many count: one more than its draft got right."""
    rows = starts[:-1, None] + torch.arange(most, device=drawn.device)
    exists, rows = rows < starts[1:, None], rows.clamp(max=len(drawn) - 1)
    is_right = (drawn[rows[:, :-1]] == given[rows[:, 1:]]) & exists[:, 1:]
    return drawn[rows], is_right.cummin(1).values.sum(1, dtype=torch.int32) + 1


class _Rows:
    """The settings of a step's rows, which mostly are those of the step before.

    `owners` has vLLM's index of each row's request, and `sampler` is vLLM's own.
    """

    def __init__(self, sampler: Any, owners: Any, like: Tensor) -> None:
        states, self.owners = sampler.sampling_states, owners
        self.temperatures, self.shares = states.temperature.np[owners], states.min_p.np[owners]
        top_ks = states.top_k.np[owners].astype(np.int64) % states.vocab_size
        settings = self.temperatures, top_ks, states.top_p.np[owners]
        self.arrays, self.numbers = zip(*(_shared(each, like) for each in settings), strict=True)
        self.seeds = on_device(states.seeds.np[owners], like)
        self.prompt_ends = on_device(sampler.req_states.prompt_len.np[owners] - 1, like).long()
        self.has_min_p, self.top = self.shares.any(), states.max_num_logprobs(owners)
        self.most_listed = sampler.logprob_token_ids_state.max_num_token_ids(owners)
        divisors = np.where(self.temperatures == 0, np.float32(1), self.temperatures)
        self.divisors = on_device(divisors[:, None], like) if (divisors != 1).any() else None

    def draw(self, logits: Tensor, positions: Tensor) -> Tensor:
        """A row without a finite logit gives the token 0, whose log-probability is then NaN."""
        if self.has_min_p:
            logits = editing.above_min_p(logits, self.shares, self.temperatures)
        steps = positions - self.prompt_ends
        tokens: Tensor = draw_tokens(logits, self.seeds, steps, *self.arrays, *self.numbers, False)[
            0
        ]
        return tokens.clamp_(min=0)


def sampled_rows(x: Tensor, batch: Any) -> Tensor:
    """Of what has a row for each of the step's tokens."""
    if len(batch.logits_indices) == batch.num_tokens:
        return x[: batch.num_tokens]
    return x.index_select(0, batch.logits_indices)


class Sampling:
    """`sampler` is vLLM's, which keeps each request's settings."""

    def __init__(self, sampler: Any, drafts: int) -> None:
        self._sampler, self._drafts, requests = sampler, drafts, sampler.req_states
        self._is_edited = np.zeros(requests.max_num_reqs, dtype=bool)
        self._ones = torch.ones(requests.max_num_reqs, dtype=torch.int32, device=requests.device)
        self._zeros = torch.zeros_like(self._ones)
        self._rows: _Rows | None = None

    def add_request(self, index: int, settings: Any) -> None:
        self._is_edited[index] = any(is_set(settings, name) for name in EDITING)
        self._rows = None

    def _rows_of(self, batch: Any, like: Tensor) -> _Rows:
        owners = batch.idx_mapping_np
        if batch.num_draft_tokens:
            owners = owners.repeat(np.diff(batch.cu_num_logits_np))
        if self._rows is None or self._rows.owners.tobytes() != owners.tobytes():
            self._rows = _Rows(self._sampler, owners.copy(), like)
        return self._rows

    def _edited(
        self, raw: Tensor, batch: Any, rows: _Rows, grammars: Any, positions: Tensor
    ) -> Tensor:
        is_edited = self._is_edited[rows.owners].any()
        if not is_edited and grammars is None:
            return raw
        logits = raw.to(torch.float32, copy=True)
        if grammars is not None and grammars.structured_output_request_ids:
            editing.follow_grammars(
                logits, *_private.grammars_by_row(batch, grammars, self._drafts)
            )
        if is_edited:
            tokens, state = sampled_rows(batch.input_ids, batch), self._sampler.penalties_state
            _private.bias_and_forbid(self._sampler, logits, batch, positions, tokens)
            editing.penalize(
                logits, state, rows.owners, tokens, batch.expanded_local_pos, self._drafts
            )
        return logits

    def _scores(self, raw: Tensor, edited: Tensor, tokens: Tensor, batch: Any, rows: _Rows) -> Any:
        if rows.top < 0 and not rows.most_listed:
            return None
        logits, mode = raw, self._sampler.logprobs_mode
        if mode.startswith("processed"):
            logits = edited if rows.divisors is None else edited / rows.divisors
        return logprob.compute_topk_scores(
            logits,
            max(rows.top, 0),
            tokens,
            batch.cu_num_logits_np.tolist() if batch.num_draft_tokens else None,
            logprob_token_ids_state=self._sampler.logprob_token_ids_state,
            expanded_idx_mapping=batch.expanded_idx_mapping,
            max_per_req_token_ids=rows.most_listed,
            logits_mode=mode.endswith("logits"),
        )

    def _outcome(self, drawn: Tensor, batch: Any) -> tuple[Tensor, Tensor, Tensor]:
        """Each request's tokens, and how many it accepts and rejects. Within a prompt, none."""
        if batch.num_draft_tokens:
            given = sampled_rows(batch.input_ids, batch)
            tokens, counts = _verified(drawn, given, batch.cu_num_logits, self._drafts + 1)
        elif batch.is_prefilling_np.any():
            tokens, counts = drawn[:, None], self._ones[: len(drawn)].clone()
        else:
            return drawn[:, None], self._ones[: len(drawn)], self._zeros[: len(drawn)]
        prefills = self._sampler.req_states.prefill_len.gpu
        accepted, rejected = get_num_sampled_and_rejected(
            counts, batch.seq_lens, batch.cu_num_logits, batch.idx_mapping, prefills
        )
        return tokens, accepted, rejected

    def __call__(self, raw: Tensor, batch: Any, grammars: Any) -> Any:
        """A draft changes no token: each of its rows is drawn as it would be without it."""
        rows, positions = self._rows_of(batch, raw), sampled_rows(batch.positions, batch)
        edited = self._edited(raw, batch, rows, grammars, positions)
        drawn = rows.draw(edited, positions)
        tokens, accepted, rejected = self._outcome(drawn, batch)
        return SamplerOutput(
            sampled_token_ids=tokens,
            logprobs_tensors=self._scores(raw, edited, drawn, batch, rows),
            num_nans=raw.isnan().sum(1, dtype=torch.int32) if self._sampler.compute_nans else None,
            num_sampled=accepted,
            num_rejected=rejected,
        )
