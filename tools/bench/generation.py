"""`generate` on whole models with random weights: its rate, and one of its steps."""

from __future__ import annotations

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import sgemm_bi
import torch

from .models import EXPERTS, build, decoder, prepared, qwen
from .timer import Case, Contender, Options, Suite, Work, mode

DENSE = {"Qwen3-0.6B": qwen(28), "Qwen3-8B": decoder("qwen3", 36, 4096, 12288, 32, 151936)}
SPARSE = {"Qwen3-30B-A3B": decoder("qwen3_moe", 48, 2048, 6144, 32, 151936, **EXPERTS)}
BATCHES = 1, 64


def rollout(model: Any, batch: int, prompt: int, steps: int, **settings: Any) -> Work:
    tokens = torch.randint(model.config.vocab_size, (batch, prompt), device=model.device)
    return partial(model.eval().generate, tokens, max_new_tokens=steps, pad_token_id=0, **settings)


def seeded(model: Any, batch: int, prompt: int, steps: int) -> Work:
    sampler = sgemm_bi.Sampler(list(range(batch)), top_p=0.95)
    return rollout(model, batch, prompt, steps, logits_processor=[sampler])


def wanted(options: Options, models: dict[str, Any]) -> Iterator[tuple[str, Any, int]]:
    for name, config in models.items():
        cases = {f"{name}, batch {batch}": batch for batch in BATCHES}
        if names := list(filter(options.wants, cases)):
            model = prepared(config, options.device)
            yield from ((each, model, cases[each]) for each in names)


def rollouts(options: Options) -> Iterator[Case]:
    """256 tokens after 200. transformers compiles the steps of a static cache into CUDA graphs."""
    for name, model, batch in wanted(options, DENSE):
        baselines = {}
        if options.baselines:
            torch.compiler.reset()
            stock = build(model.config, options.device)
            settings = {"do_sample": True, "top_k": 0, "top_p": 0.95}
            work = rollout(stock, batch, 200, 256, cache_implementation="static", **settings)
            baselines["compiled"] = Contender(work)
        ours = Contender(seeded(model, batch, 200, 256), mode)
        yield Case(name, "wall", ours, baselines, {"tokens": 256 * batch}, rounds=2)


def seconds_of(work: Work) -> float:
    """The least of three runs, of which the first may capture."""
    times = []
    with mode():
        for _ in range(3):
            start = time.perf_counter()
            work()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
    return min(times)


def decoding_steps(options: Options) -> Iterator[Case]:
    """The mean step from 464 to 560 cached tokens, with its sampling: a difference of two calls."""
    for name, model, batch in wanted(options, DENSE | SPARSE):
        short, long = (seconds_of(seeded(model, batch, 448, steps)) for steps in (16, 112))
        yield Case(name, "wall", (long - short) / 96, {})


SUITES: dict[str, Suite] = {"rollouts": rollouts, "decoding-steps": decoding_steps}
