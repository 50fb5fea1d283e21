"""Scores and samples tokens with the mode's bits, in or out of the mode."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.custom_ops import quick_op
from sgemm_bi.torch._core.launch import (
    DTYPES,
    BadInputError,
    aligned,
    check_beside,
    check_floating,
    dense,
    launch,
    single,
)
from sgemm_bi.torch._ops.dense import as_rows


def _check_logits(logits: Tensor) -> None:
    check_floating("logits", logits)
    if not logits.dim() or not 0 < logits.shape[-1] <= _c.MAX_VOCABULARY:
        raise BadInputError(
            f"logits is {list(logits.shape)}, but needs a last dimension "
            f"of 1 to {_c.MAX_VOCABULARY}"
        )


def _as_batches(logits: Tensor) -> Tensor:
    """[batch, rows, vocabulary]. A slice of each sequence is not copied."""
    logits = aligned(
        logits.flatten(0, -3) if logits.dim() > 2 else logits[(None,) * (3 - logits.dim())]
    )
    across, down, step = logits.stride()
    return logits if across and down >= logits.shape[2] and step == 1 else logits.contiguous()


def _launch(
    call: Any, logits: Tensor, tokens: Tensor, temperature: float, **arrays: Tensor
) -> None:
    if not tokens.numel():
        return
    logits, tokens = _as_batches(logits), dense(tokens)
    batch, rows, vocabulary = logits.shape
    descriptor = call(
        logits=logits.data_ptr(),
        tokens=tokens.data_ptr(),
        batch=batch,
        rows=rows,
        vocabulary=vocabulary,
        batch_stride=logits.stride(0),
        row_stride=logits.stride(1) if rows > 1 else 0,
        dtype=DTYPES[logits.dtype],
        temperature=single(temperature),
        **{name: each.data_ptr() for name, each in arrays.items()},
    )
    launch(logits, descriptor)


def _empty_scores(logits: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    out = logits.new_empty(tokens.shape, dtype=torch.float32)
    return out, out.new_empty((*tokens.shape, 2))


def _score(logits: Tensor, tokens: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    out, statistics = _empty_scores(logits, tokens, temperature)
    _launch(_c.log_probs, logits, tokens, temperature, out=out, statistics=statistics)
    return out, statistics


def _empty_gradient(
    grad: Tensor, logits: Tensor, tokens: Tensor, statistics: Tensor, temperature: float
) -> Tensor:
    return logits.new_empty(logits.shape)


def _gradient(
    grad: Tensor, logits: Tensor, tokens: Tensor, statistics: Tensor, temperature: float
) -> Tensor:
    out = logits.new_empty(logits.shape)
    _launch(
        _c.log_probs_backward,
        logits,
        tokens,
        temperature,
        grad=dense(grad),
        statistics=dense(statistics),
        dlogits=out,
    )
    return out


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.temperature = inputs[2]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:2], output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
    return _gradient_op(grad, *ctx.saved_tensors, ctx.temperature), None, None


_score_op = quick_op("log_probs", _score, _empty_scores, _keep, _backward)
_gradient_op = quick_op("log_probs_backward", _gradient, _empty_gradient)


def token_log_probs(logits: Tensor, tokens: Tensor, temperature: float = 1.0) -> Tensor:
    """The float32 log-probabilities of int64 tokens[...] under logits[..., vocabulary].

    They have the bits that `log_softmax(logits.float() / temperature, -1)` has in the mode,
    but no float32 copy is made. A negative token, such as the label -100, gives 0 and no gradient.
    """
    _check_logits(logits)
    check_beside("tokens", tokens, torch.int64, "logits", logits)
    if tokens.shape != logits.shape[:-1]:
        raise BadInputError(f"tokens is {list(tokens.shape)}, but logits is {list(logits.shape)}")
    if not 0 < temperature < math.inf:
        raise BadInputError(f"temperature is {temperature}, not a finite number above 0")
    private.require((tokens < logits.shape[-1]).all(), "a token lies beyond the vocabulary")
    scores: Tensor = _score_op(logits, tokens, float(temperature))[0]
    return scores


def _empty_tokens(
    logits: Tensor, seeds: Tensor, positions: Tensor, temperature: float, top_k: int, top_p: float
) -> Tensor:
    return seeds.new_empty(seeds.shape)


def _sample(
    logits: Tensor, seeds: Tensor, positions: Tensor, temperature: float, top_k: int, top_p: float
) -> Tensor:
    (logits, pitch), seeds, positions = as_rows(logits), dense(seeds), dense(positions)
    tokens = seeds.new_empty(seeds.shape)
    call = _c.sample(
        tokens=tokens.data_ptr(),
        logits=logits.data_ptr(),
        seeds=seeds.data_ptr(),
        positions=positions.data_ptr(),
        rows=len(logits),
        vocabulary=logits.shape[1],
        row_stride=pitch,
        top_k=top_k,
        dtype=DTYPES[logits.dtype],
        temperature=single(temperature),
        top_p=max(top_p, 2.0**-126),  # 0 would keep all
    )
    launch(tokens, call)
    return tokens


_sample_op = quick_op("sample", _sample, _empty_tokens)


def _check_options(temperature: float, top_k: int, top_p: float) -> None:
    if not 0 <= temperature < math.inf:
        raise BadInputError(f"temperature is {temperature}, not a finite number from 0 up")
    if operator.index(top_k) < 0:
        raise BadInputError(f"top_k is {top_k}, below 0")
    if not 0 < top_p <= 1:
        raise BadInputError(f"top_p is {top_p}, not above 0 and up to 1")


def sample(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
) -> Tensor:
    """Draws a token for each row of logits[batch, vocabulary], from it, its seed and position.

    `seeds` and `positions` are int64 [batch], on any device. `top_k` and then `top_p` keep the
    likeliest tokens, and any that tie with the last of those. A temperature of 0 is greedy.
    """
    _check_logits(logits)
    _check_options(temperature, top_k, top_p)
    seeds, positions = seeds.to(logits.device), positions.to(logits.device)
    for name, numbers in ("seeds", seeds), ("positions", positions):
        check_beside(name, numbers, torch.int64, "logits", logits)
        if logits.dim() != 2 or numbers.shape != logits.shape[:1]:
            raise BadInputError(
                f"logits and {name} are {list(logits.shape)} and {list(numbers.shape)}, "
                "not [batch, vocabulary] and [batch]"
            )
    options = float(temperature), min(top_k, _c.MAX_VOCABULARY), float(top_p)
    tokens: Tensor = _sample_op(logits.detach(), seeds, positions, *options)
    private.require((tokens >= 0).all(), "a row of logits has a NaN, or no finite largest value")
    return tokens


class Sampler:
    """`sample` as the last logits processor of one call of `generate(do_sample=False, ...)`.

    There is a seed for each sequence. Positions count the generated tokens, from 0.
    """

    def __init__(
        self,
        seeds: Tensor | Sequence[int],
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
    ) -> None:
        _check_options(temperature, top_k, top_p)
        self.seeds = torch.as_tensor(seeds)
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self._prompt_length, self._position = 0, 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Leaves the drawn token's score, and makes all others minus infinity."""
        if not self._position:
            self._prompt_length = input_ids.shape[1]
            self.seeds = self.seeds.to(scores.device)
        if input_ids.shape[1] != self._prompt_length + self._position:
            raise BadInputError(
                f"after {self._position} tokens a Sampler got sequences of {input_ids.shape[1]}, "
                f"not {self._prompt_length + self._position}. Make a new one for each call."
            )
        positions = torch.full_like(self.seeds, self._position)
        tokens = sample(scores, self.seeds, positions, self.temperature, self.top_k, self.top_p)[
            :, None
        ]
        self._position += 1
        return torch.full_like(scores, -math.inf).scatter_(1, tokens, scores.gather(1, tokens))
