"""Scores and samples tokens. Callers check devices, types and shapes."""

from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._core.custom_ops import gradients_by, quick_op
from sgemm_bi.torch._core.launch import aligned, dense, launch, single
from sgemm_bi.torch._ops.dense import as_rows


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


def gradient_into(
    out: Tensor,
    grad: Tensor,
    logits: Tensor,
    tokens: Tensor,
    statistics: Tensor,
    temperature: float,
) -> Tensor:
    """`out` is contiguous, and may be the logits themselves."""
    arrays = {"grad": dense(grad), "statistics": dense(statistics), "dlogits": out}
    _launch(_c.log_probs_backward, logits, tokens, temperature, **arrays)
    return out


def _gradient(
    grad: Tensor, logits: Tensor, tokens: Tensor, statistics: Tensor, temperature: float
) -> Tensor:
    return gradient_into(
        logits.new_empty(logits.shape), grad, logits, tokens, statistics, temperature
    )


def differentiable_gradient(
    grad: Tensor, logits: Tensor, tokens: Tensor, temperature: float
) -> Any:
    def as_operators(logits: Tensor) -> Tensor:
        scores = (logits.float() / temperature).log_softmax(-1)
        return torch.where(tokens < 0, 0, scores.gather(-1, tokens.clamp(min=0)[..., None])[..., 0])

    return gradients_by(as_operators, (logits,), grad)[0]


def entropy_gradient(grad: Tensor, logits: Tensor, entropy: Tensor, temperature: float) -> Tensor:
    scores = (logits.float() / temperature).log_softmax(-1).clamp(min=-128)
    slopes = scores.exp() * (scores + entropy[:, None])
    return (slopes * (-grad / temperature)[:, None]).to(logits.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.temperature = inputs[2]
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*inputs[:2], output[1])


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
    if torch.is_grad_enabled():
        logits, tokens, _ = ctx.saved_tensors
        return differentiable_gradient(grad, logits, tokens, ctx.temperature), None, None
    return _gradient_op(grad, *ctx.saved_tensors, ctx.temperature), None, None


score_tokens = quick_op("log_probs", _score, _empty_scores, _save, _backward)

_gradient_op = quick_op("log_probs_backward", _gradient, _empty_gradient)


def _empty_tokens(logits: Tensor, seeds: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    scores = seeds.new_empty(seeds.shape if rest[-1] else 0, dtype=torch.float32)
    return seeds.new_empty(seeds.shape), scores


def _sample(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    temperatures: Tensor | None,
    top_ks: Tensor | None,
    top_ps: Tensor | None,
    temperature: float,
    top_k: int,
    top_p: float,
    scored: bool,
) -> tuple[Tensor, Tensor]:
    """Gives the tokens, and their log-probabilities if they are to be `scored`."""
    (logits, pitch), (tokens, scores) = as_rows(logits), _empty_tokens(logits, seeds, scored)
    given = {
        "seeds": seeds,
        "positions": positions,
        "temperatures": temperatures,
        "top_ks": top_ks,
        "top_ps": top_ps,
    }
    arrays = {name: dense(each) for name, each in given.items() if each is not None}
    call = _c.sample(
        tokens=tokens.data_ptr(),
        log_probs=scores.data_ptr() if scored else 0,
        logits=logits.data_ptr(),
        rows=len(logits),
        vocabulary=logits.shape[1],
        row_stride=pitch,
        top_k=top_k,
        dtype=DTYPES[logits.dtype],
        temperature=single(temperature),
        top_p=max(top_p, 2.0**-126),  # 0 would keep all
        **{name: each.data_ptr() for name, each in arrays.items()},
    )
    launch(tokens, call)
    return tokens, scores


draw_tokens = quick_op("sample", _sample, _empty_tokens)


def describe_rows(logits: Tensor, statistics: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """For [rows, vocabulary] and `score_tokens`' statistics, without a gradient.

    Gives each row's entropy, sum of squared probabilities and mean logit, and its likeliest token.
    """
    logits, statistics = dense(logits), dense(statistics)
    out = statistics.new_empty(len(logits), 3)
    likeliest = out.new_empty(len(logits), dtype=torch.int64)
    call = _c.entropy(
        out=out.data_ptr(),
        likeliest=likeliest.data_ptr(),
        logits=logits.data_ptr(),
        statistics=statistics.data_ptr(),
        rows=len(logits),
        vocabulary=logits.shape[1],
        dtype=DTYPES[logits.dtype],
        temperature=single(temperature),
    )
    launch(out, call)
    return out, likeliest
