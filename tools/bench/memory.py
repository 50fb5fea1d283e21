"""The peak memory of training: a step's beside Liger's, and the loss's on many tokens."""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module

import torch

from .models import WORKLOADS, build, decoder, eager_step, prepared
from .timer import Case, Contender, Options, Suite, Timing, Work, mode, race, random

_COMPARED = "Qwen3-0.6B: 4 x 2,048 tokens", "12 layers of Qwen3-8B: 2 x 4,096 tokens"
_TOKENS, _VOCABULARY = 32768, 151936


def _step(name: str, model: torch.nn.Module) -> Work:
    config, batch, lengths = WORKLOADS[name]
    tokens = torch.randint(config.vocab_size, (batch, sum(lengths)), device="cuda")
    return eager_step(model, {"input_ids": tokens, "use_cache": False})


def _with_liger(name: str) -> Timing:
    """It patches transformers itself, so it needs a process of its own."""
    import_module("liger_kernel.transformers").apply_liger_kernel_to_qwen3()
    step = _step(name, build(WORKLOADS[name].config, "cuda"))
    return race({"Liger": Contender(step)}, "wall", "cuda", 3)["Liger"]


def _loss(width: int) -> Case:
    """A model with no layers is its last norm, its LM head and the loss."""
    model = prepared(decoder("qwen3", 0, width, width, 8, _VOCABULARY), "cuda")
    hidden = random(1, _TOKENS, width, grad=True)
    labels = torch.randint(_VOCABULARY, (1, _TOKENS), device="cuda")

    def step() -> None:
        model(inputs_embeds=hidden, labels=labels, use_cache=False).loss.backward()
        model.zero_grad()
        hidden.grad = None

    facts = {"gradient_mib": model.lm_head.weight.nbytes / 2**20}
    return Case(
        f"The loss of 32,768 tokens of width {width:,}",
        "wall",
        Contender(step, mode),
        facts=facts,
        rounds=1,
    )


def memory(options: Options) -> Iterator[Case]:
    for name in filter(options.wants, _COMPARED):
        ours = Contender(_step(name, prepared(WORKLOADS[name].config, "cuda")), mode)
        case = Case(name, "wall", ours, rounds=3)
        if options.baselines:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                liger = process.submit(_with_liger, name).result()
            case.baselines, case.facts = (
                {"Liger": liger.seconds},
                {"liger_peak_mib": liger.peak_bytes / 2**20},
            )
        yield case
    yield from map(_loss, (1024, 4096))


SUITES: dict[str, Suite] = {"memory": memory}
