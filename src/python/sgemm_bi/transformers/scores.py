"""Scores tokens from lazy logits: a piece at a time, or else with the gradient in their place."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from sgemm_bi.torch._core import private
from sgemm_bi.torch._ops.lm_head import Gradients, Head
from sgemm_bi.torch._ops.tokens import (
    describe_rows,
    differentiable_gradient,
    entropy_gradient,
    gradient_into,
    score_tokens,
)
from sgemm_bi.transformers.logits import LazyLogits, Source

_ALL = slice(None)


class Request(NamedTuple):
    tokens: Tensor  # one for each row of logits; a negative one has no score
    temperature: float = 1.0
    describes: bool = False  # the rows too, as `describe_rows` does
    guess: Tensor | None = None  # at every score's gradient, for which pieces make theirs at once


def is_unread(logits: Tensor) -> bool:
    """Whether `score` takes them: within the model's call, and as its head gave them."""
    if not isinstance(logits, LazyLogits) or logits.unwidened is not None:
        return False
    return (
        logits.source.values is None
        and logits.source.head is not None
        and not logits.source.is_outlived
    )


def _score(request: Request, head: Head, logits: Tensor, rows: slice) -> list[Tensor]:
    """The scores and statistics, and then any facts and likeliest tokens."""
    scores, statistics = score_tokens(logits, request.tokens[rows], request.temperature)
    described = (
        describe_rows(head.unpadded(logits), statistics, request.temperature)
        if request.describes
        else ()
    )
    return [scores, statistics, *described]


def _logits_gradient(
    request: Request,
    head: Head,
    logits: Tensor,
    rows: slice,
    in_place: bool,
    statistics: Tensor,
    entropy: Any,
    grads: tuple[Any, Any],
) -> Tensor:
    (dscores, dentropy), tokens, temperature = grads, request.tokens[rows], request.temperature
    terms = (
        []
        if dentropy is None
        else [entropy_gradient(dentropy[rows], logits, entropy[rows], temperature)]
    )
    if dscores is not None and torch.is_grad_enabled():
        terms.append(differentiable_gradient(dscores[rows], logits, tokens, temperature))
    elif dscores is not None:
        out = logits if in_place else torch.empty_like(logits)
        terms.append(gradient_into(out, dscores[rows], logits, tokens, statistics, temperature))
    return head.unpadded(sum(terms[1:], terms[0]))


class _Scores(torch.autograd.Function):
    """A gradient goes to the lazy logits, to meet their readers'. Only pieces pass them by."""

    @staticmethod
    def forward(
        ctx: Any, lazy: Tensor, hidden: Tensor, weight: Tensor, source: Source, request: Request
    ) -> tuple[Tensor, ...]:
        assert source.head is not None
        head, ctx.guessed, logits = source.head, None, None
        if source.by_pieces:
            if request.guess is not None:
                ctx.guessed = Gradients(head, ctx.needs_input_grad[1:3])
            pieces = [_Scores.score_piece(ctx, request, head, rows) for rows in head.pieces()]
            scores, statistics, *described = map(torch.cat, zip(*pieces, strict=True))
        else:
            scores, statistics, *described = _score(
                request, head, logits := source.computed(), _ALL
            )
        entropy = [described[0][:, 0].clone()] if described else []
        ctx.request, ctx.source, ctx.use = request, weakref.ref(source), source.use
        ctx.shape, ctx.tensor_cores = lazy.shape, head.tensor_cores
        ctx.by_pieces, ctx.is_overwritten = source.by_pieces, False
        ctx.save_for_backward(hidden, weight, logits, statistics, *entropy)
        ctx.mark_non_differentiable(*described)
        ctx.set_materialize_grads(False)
        return scores, *entropy, *described

    @staticmethod
    def score_piece(ctx: Any, request: Request, head: Head, rows: slice) -> list[Tensor]:
        results = _score(request, head, logits := head.logits(rows), rows)
        if request.guess is not None:
            grads = request.guess.expand(len(request.tokens)), None
            ctx.guessed.add(
                head,
                rows,
                _logits_gradient(request, head, logits, rows, True, results[1], None, grads),
            )
        return results

    @staticmethod
    def backward(
        ctx: Any, dscores: Tensor | None, dentropy: Tensor | None = None, *_: None
    ) -> tuple[Tensor | None, ...]:
        if dscores is None and dentropy is None:
            return (None,) * 5
        hidden, weight, logits, statistics, *rest = ctx.saved_tensors
        head, request = Head(hidden, weight, ctx.tensor_cores), ctx.request
        entropy, grads = rest[0] if rest else None, (dscores, dentropy)
        found, ctx.guessed = ctx.guessed, None
        if ctx.by_pieces and not (ctx.use.is_read or torch.is_grad_enabled()):
            if not (
                found and dscores is not None and dscores.equal(request.guess.expand_as(dscores))
            ):
                del found  # before its memory is needed again
                found = Gradients(head, ctx.needs_input_grad[1:3])
                for rows in head.pieces():
                    piece = head.logits(rows)
                    piece = _logits_gradient(
                        request, head, piece, rows, True, statistics[rows], entropy, grads
                    )
                    found.add(head, rows, piece)
                    del piece
            return None, found.dhidden, found.dweight, None, None
        del found
        if torch.is_grad_enabled():
            logits, in_place = functional.linear(hidden, weight), False
        elif logits is None or ctx.is_overwritten:
            logits, in_place = head.logits(), True
        else:
            in_place = ctx.is_overwritten = ctx.source() is None and not ctx.use.is_read
        dlogits = _logits_gradient(
            request, head, logits, _ALL, in_place, statistics, entropy, grads
        )
        return dlogits.view(ctx.shape), None, None, None, None


_apply = private.plain_apply(_Scores)


def score(logits: Any, request: Request) -> tuple[Tensor, ...]:
    """Of unread logits. Described rows also give entropies, facts and likeliest tokens."""
    results: tuple[Tensor, ...] = _apply(logits, *logits.source.head[:2], logits.source, request)
    return results
