"""`generate` on whole models with random weights: its rate, and one of its steps."""

from __future__ import annotations

import importlib.util
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import sgemm_bi
import torch

from .models import EXPERTS, decoder, prepared, qwen
from .timer import Case, Contender, Options, Suite, Work, mode
from .vllm_peer import Peer

DENSE = {"Qwen3-0.6B": qwen(28), "Qwen3-8B": decoder("qwen3", 36, 4096, 12288, 32, 151936)}
SPARSE = {"Qwen3-30B-A3B": decoder("qwen3_moe", 48, 2048, 6144, 32, 151936, **EXPERTS)}
BATCHES, TOP_P = (1, 64), 0.95
BYTES_A_MICROSECOND = 4.3e6  # of a large copy on an H200


def prompts(model: Any, batch: int, length: int) -> torch.Tensor:
    tokens = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (batch, length), generator=tokens)


def seeded(model: Any, batch: int, prompt: int, steps: int) -> Work:
    return partial(
        model.eval().generate,
        prompts(model, batch, prompt).to(model.device),
        max_new_tokens=steps,
        logits_processor=[sgemm_bi.Sampler(list(range(batch)), top_p=TOP_P)],
    )


def cases_of(options: Options, name: str) -> dict[str, int]:
    """A model's wanted cases, with their batches."""
    cases = {f"{name}, batch {batch}": batch for batch in BATCHES}
    return {case: batch for case, batch in cases.items() if options.wants(case)}


def wanted(options: Options, models: dict[str, Any]) -> Iterator[tuple[str, Any, int]]:
    for name, config in models.items():
        if cases := cases_of(options, name):
            model = prepared(config, options.device)
            yield from ((case, model, batch) for case, batch in cases.items())


def rollouts(options: Options) -> Iterator[Case]:
    """256 tokens after 200, beside stock vLLM if that is installed."""
    has_peer = options.baselines and importlib.util.find_spec("vllm")
    peers = {
        name: Peer(config) for name, config in DENSE.items() if has_peer and cases_of(options, name)
    }
    for name, model, batch in wanted(options, DENSE):
        work, baselines = seeded(model, batch, 200, 256), {}
        with mode():
            work()  # which compiles while the peers start
        for each in peers.values():
            each.started.result()
        if peer := peers.get(name.split(",")[0]):
            given = prompts(model, batch, 200).tolist()
            baselines["vLLM"] = Contender(partial(peer.generate, given, 256, TOP_P))
        yield Case(
            name, "wall", Contender(work, mode), baselines, {"tokens": 256 * batch}, rounds=3
        )
    for each in peers.values():
        each.close()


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


def floor_of(model: Any, batch: int) -> float:
    """The microseconds in which the memory gives a step its weights, and 512 cached tokens each."""
    used: dict[Any, float] = {}

    def count(module: Any, args: Any) -> None:
        used[module] = len(args[1].unique()) / module.num_experts

    experts = [each for name, each in model.named_modules() if name.endswith(".experts")]
    hooks = [each.register_forward_pre_hook(count) for each in experts]
    with mode():
        seeded(model, batch, 512, 2 if experts else 1)()
    for each in hooks:
        each.remove()
    config, layers = model.config, (*model.model.layers.modules(), model.lm_head)
    weights = sum(
        used.get(layer, 1) * each.nbytes for layer in layers for each in layer.parameters(False)
    )
    cache = (
        512 * batch * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4
    )
    return float(weights + cache) / BYTES_A_MICROSECOND


def decoding_steps(options: Options) -> Iterator[Case]:
    """The mean step from 464 to 560 cached tokens, with its sampling: a difference of two calls."""
    for name, model, batch in wanted(options, DENSE | SPARSE):
        short, long = (seconds_of(seeded(model, batch, 448, steps)) for steps in (16, 112))
        yield Case(name, "wall", (long - short) / 96, {}, {"floor_us": floor_of(model, batch)})


SUITES: dict[str, Suite] = {"rollouts": rollouts, "decoding-steps": decoding_steps}
