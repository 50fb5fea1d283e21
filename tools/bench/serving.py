"""The plug-in for vLLM, beside stock vLLM and its batch-invariant mode."""

from __future__ import annotations

import importlib.util
import random
from collections.abc import Iterator
from functools import partial

import sgemm_bi
import torch

from . import engines
from .engines import INVARIANT, PLUGIN, STOCK, Answer, Request
from .generation import cases_of, rollout_requests
from .models import DENSE, prepared, random_weights
from .timer import Case, Options, Suite, in_turns, mode

_LOADED = "Qwen3-8B"


def full_load() -> list[Request]:
    draw, tokens = random.Random(0), range(DENSE[_LOADED].vocab_size)
    return [
        Request(draw.choices(tokens, k=draw.randint(32, 512)), draw.randint(32, 384))
        for _ in range(512)
    ]


@torch.no_grad()
def count_differences(requests: list[Request], answers: list[Answer]) -> int:
    """From the log-probabilities of a trainer that packs eight sequences into a row."""
    model, differences = prepared(DENSE[_LOADED], "cuda"), 0
    for name, each in random_weights(DENSE[_LOADED], "cuda"):
        model.get_parameter(name).copy_(each)
    pairs = list(zip(requests, answers, strict=True))
    with mode():
        for first in range(0, len(pairs), 8):
            rows = [
                torch.tensor(each.prompt + own.tokens) for each, own in pairs[first : first + 8]
            ]
            tokens = torch.cat(rows).cuda()
            positions = torch.cat([torch.arange(len(each)) for each in rows]).cuda()
            logits = model(tokens[None], position_ids=positions[None], use_cache=False).logits[0]
            scores = sgemm_bi.token_log_probs(logits, tokens.roll(-1)).split(list(map(len, rows)))
            for (request, answer), own in zip(pairs[first:], scores, strict=False):
                trained = own[len(request.prompt) - 1 : -1].tolist()
                differences += sum(a != b for a, b in zip(trained, answer.log_probs, strict=True))
    return differences


def _served(
    case: str, running: dict[str, engines.Engine], requests: list[Request], rounds: int
) -> Case:
    works = {kind: partial(each.generate, requests, True) for kind, each in running.items()}
    seconds = in_turns(works, rounds)
    tokens = sum(each.steps for each in requests)
    return Case(case, "wall", seconds.pop(PLUGIN), seconds, {"tokens": tokens})


def serving(options: Options) -> Iterator[Case]:
    """The rollouts, with their log-probabilities, and a full load. All engines start together."""
    kinds, loaded = (
        (PLUGIN, STOCK, INVARIANT)[: 3 if options.baselines else 1],
        f"{_LOADED}, full load",
    )
    running = {
        name: {kind: engines.engine(kind, name) for kind in kinds}
        for name in (DENSE if importlib.util.find_spec("vllm") else ())
        if cases_of(options, name) or (name == _LOADED and options.wants(loaded))
    }
    engines.await_all()
    for name, own in running.items():
        seconds = {kind: each.started.result() for kind, each in own.items()}
        yield Case(f"{name}, start", "wall", seconds.pop(PLUGIN), seconds)
        for case, batch in cases_of(options, name).items():
            yield _served(case, own, rollout_requests(name, batch), 3 if name == _LOADED else 5)
    if _LOADED in running and options.wants(loaded):
        requests = full_load()
        timed = _served(loaded, running[_LOADED], requests, 1)
        answers = running[_LOADED][PLUGIN].generate(requests, True)
        engines.stop(PLUGIN, INVARIANT)  # to make room for the trainer
        timed.facts["differing_log_probs"] = count_differences(requests, answers)
        yield timed


SUITES: dict[str, Suite] = {"serving": serving}
