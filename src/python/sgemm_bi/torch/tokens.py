"""Scores and samples tokens with the mode's bits, in or out of the mode."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sgemm_bi import _c
from sgemm_bi.torch._core import private
from sgemm_bi.torch._core.checks import BadInputError, check_beside, check_floating
from sgemm_bi.torch._ops.tokens import draw_tokens, score_tokens


def _check_logits(logits: Tensor) -> None:
    check_floating("logits", logits)
    if not logits.dim() or not 0 < logits.shape[-1] <= _c.MAX_VOCABULARY:
        raise BadInputError(
            f"logits is {list(logits.shape)}, but needs a last dimension "
            f"of 1 to {_c.MAX_VOCABULARY}"
        )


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
    scores: Tensor = score_tokens(logits, tokens, float(temperature))[0]
    return scores


def _check_options(temperature: Tensor | float, top_k: Tensor | int, top_p: Tensor | float) -> None:
    """The kernel checks the values of tensors."""
    if not (isinstance(temperature, Tensor) or 0 <= temperature < math.inf):
        raise BadInputError(f"temperature is {temperature}, not a finite number from 0 up")
    if not isinstance(top_k, Tensor) and operator.index(top_k) < 0:
        raise BadInputError(f"top_k is {top_k}, below 0")
    if not (isinstance(top_p, Tensor) or 0 < top_p <= 1):
        raise BadInputError(f"top_p is {top_p}, not above 0 and up to 1")


def as_seeds(seeds: Tensor | Sequence[int]) -> Tensor:
    """Seeds have 64 bits, and those from 2**63 up become negative, as in `torch.manual_seed`."""
    if isinstance(seeds, Tensor):
        return seeds.view(torch.int64) if seeds.dtype == torch.uint64 else seeds
    numbers = [operator.index(each) for each in seeds]
    if beyond := [each for each in numbers if not -(2**63) <= each < 2**64]:
        raise BadInputError(f"the seed {beyond[0]} does not fit in 64 bits")
    return torch.tensor([(each + 2**63) % 2**64 - 2**63 for each in numbers], dtype=torch.int64)


def _for_each_row(name: str, values: Tensor, dtype: torch.dtype, logits: Tensor) -> Tensor:
    values = values.to(
        logits.device,
        dtype if values.is_floating_point() == dtype.is_floating_point else values.dtype,
    )
    check_beside(name, values, dtype, "logits", logits)
    if logits.dim() != 2 or values.shape != logits.shape[:1]:
        raise BadInputError(
            f"logits and {name} are {list(logits.shape)} and {list(values.shape)}, "
            "not [batch, vocabulary] and [batch]"
        )
    return values.detach()


def _draw(
    logits: Tensor, seeds: Tensor, positions: Tensor, settings: Any, scored: bool
) -> tuple[Tensor, Tensor]:
    _check_logits(logits)
    settings = [
        each.item() if isinstance(each, Tensor) and not each.ndim else each for each in settings
    ]
    temperature, top_k, top_p = settings
    _check_options(temperature, top_k, top_p)
    arrays = [
        _for_each_row(name, each, dtype, logits) if isinstance(each, Tensor) else None
        for name, each, dtype in (
            ("seeds", as_seeds(seeds), torch.int64),
            ("positions", positions, torch.int64),
            ("temperature", temperature, torch.float32),
            ("top_k", top_k, torch.int64),
            ("top_p", top_p, torch.float32),
        )
    ]
    if (shares := arrays[4]) is not None:  # for which the library takes 0 as 1
        arrays[4] = shares.masked_fill(shares == 0, -1)
    tokens, scores = draw_tokens(
        logits.detach(),
        *arrays,
        1.0 if isinstance(temperature, Tensor) else float(temperature),
        0 if isinstance(top_k, Tensor) else min(top_k, _c.MAX_VOCABULARY),
        1.0 if isinstance(top_p, Tensor) else float(top_p),
        scored,
    )
    private.require(
        (tokens >= 0).all(),
        "a row of logits has a NaN, no finite largest value, or a setting out of range",
    )
    return tokens, scores


def sample(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    temperature: Tensor | float = 1.0,
    top_k: Tensor | int = 0,
    top_p: Tensor | float = 1.0,
) -> Tensor:
    """Draws a token for each row of logits[batch, vocabulary], from it, its seed and position.

    `seeds` and `positions` are int64 [batch], on any device. `top_k` and then `top_p` keep the
    likeliest tokens, and any that tie with the last of those. A temperature of 0 is greedy.
    Each of those three is a number, or a tensor with one for each row.
    """
    return _draw(logits, seeds, positions, (temperature, top_k, top_p), False)[0]


def sample_with_log_probs(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    temperature: Tensor | float = 1.0,
    top_k: Tensor | int = 0,
    top_p: Tensor | float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`sample`, and what `token_log_probs` gives for those tokens, without a gradient.

    `top_k` and `top_p` do not change a log-probability, and a temperature of 0 counts as 1 there.
    """
    return _draw(logits, seeds, positions, (temperature, top_k, top_p), True)


class Sampler:
    """`sample` as the last logits processor of one call of `generate(do_sample=False, ...)`.

    There is a seed for each sequence. A token's position is its distance from the prompt's
    end, which the first call gives. So a draft that is taken back changes no token.
    """

    def __init__(
        self,
        seeds: Tensor | Sequence[int],
        temperature: Tensor | float = 1.0,
        top_k: Tensor | int = 0,
        top_p: Tensor | float = 1.0,
    ) -> None:
        _check_options(temperature, top_k, top_p)
        self.seeds = as_seeds(seeds)
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self._prompt: Tensor | None = None
        self._length = self._longest = 0  # of the last call's sequences, and of any

    def _position_after(self, input_ids: Tensor) -> int:
        length = input_ids.shape[1]
        if self._prompt is None:
            self._prompt = input_ids.clone()
        elif length != self._length + 1 and not (
            length <= self._longest + 1
            and torch.equal(input_ids[:, : self._prompt.shape[1]].to(self._prompt), self._prompt)
        ):
            raise BadInputError(
                f"a Sampler got sequences of {length} tokens that do not follow from its earlier "
                "ones. Make a new one for each call."
            )
        self._length, self._longest = length, max(self._longest, length)
        return length - self._prompt.shape[1]

    def draw(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """The next token of each sequence."""
        if self._prompt is None:
            for name in "seeds", "temperature", "top_k", "top_p":
                if isinstance(values := getattr(self, name), Tensor) and values.ndim:
                    setattr(self, name, values.to(scores.device))
        positions = torch.full_like(self.seeds, self._position_after(input_ids))
        return sample(scores, self.seeds, positions, self.temperature, self.top_k, self.top_p)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Leaves the drawn token's score, and makes all others minus infinity."""
        tokens = self.draw(input_ids, scores)[:, None]
        return torch.full_like(scores, -math.inf).scatter_(1, tokens, scores.gather(1, tokens))
