"""`generate` on whole models with random weights: its rate, and one of its steps."""

from __future__ import annotations

import importlib.util
import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import sgemm_bi
import torch

from . import engines
from .engines import TOP_P, Request
from .models import DENSE, EXPERTS, decoder, prepared
from .timer import Case, Options, Suite, Work, in_turns, mode

SPARSE = {"Qwen3-30B-A3B": decoder("qwen3_moe", 48, 2048, 6144, 32, 151936, **EXPERTS)}
HYBRID = {
    "Qwen3.5-9B, 8 layers": decoder(
        "qwen3_5_text", 8, 4096, 12288, 16, 248320, num_key_value_heads=4, head_dim=256
    )
}
BATCHES = 1, 64
PROMPT, STEPS = 200, 256  # of a rollout
BYTES_A_MICROSECOND = 4.3e6  # of a large copy on an H200


def prompts(config: Any, batch: int, length: int) -> torch.Tensor:
    tokens = torch.Generator().manual_seed(0)
    return torch.randint(config.vocab_size, (batch, length), generator=tokens)


def seeded(model: Any, batch: int, prompt: int, steps: int, **more: Any) -> Work:
    return partial(
        model.eval().generate,
        prompts(model.config, batch, prompt).to(model.device),
        max_new_tokens=steps,
        logits_processor=[sgemm_bi.Sampler(list(range(batch)), top_p=TOP_P)],
        **more,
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


def rollout_requests(name: str, batch: int) -> list[Request]:
    return [Request(each, STEPS) for each in prompts(DENSE[name], batch, PROMPT).tolist()]


def rollouts(options: Options) -> Iterator[Case]:
    """Beside stock vLLM, if that is installed."""
    has_peer = options.baselines and importlib.util.find_spec("vllm")
    names = [name for name in DENSE if has_peer and cases_of(options, name)]
    peers = {name: engines.engine(engines.STOCK, name) for name in names}
    for case, model, batch in wanted(options, DENSE):
        works, name = {"ours": seeded(model, batch, PROMPT, STEPS)}, case.split(",")[0]
        if name in peers:
            works[engines.STOCK] = partial(
                peers[name].generate, rollout_requests(name, batch), False
            )
        with mode():
            works["ours"]()  # which compiles while the peers start
            engines.await_all()
            seconds = in_turns(works, 3)
        yield Case(case, "wall", seconds.pop("ours"), seconds, {"tokens": STEPS * batch})


class _Clock:
    """A stopping criterion that notes the time of each token, and never stops."""

    def __init__(self, batch: int, device: torch.device) -> None:
        self.times: list[float] = []
        self._never = torch.zeros(batch, dtype=torch.bool, device=device)

    def __call__(self, *_: Any, **__: Any) -> torch.Tensor:
        self.times.append(time.perf_counter())
        return self._never


def step_of(model: Any, batch: int) -> float:
    """The mean seconds of a step from 448 to 575 cached tokens, which fill two chunks."""
    clock, first, count = _Clock(batch, model.device), 16, 128
    with mode():
        seeded(model, batch, 448 - first, first + count + 1, stopping_criteria=[clock])()
    return (clock.times[first + count] - clock.times[first]) / count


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
    recurrent = (getattr(config, "layer_types", None) or []).count("linear_attention")
    cache = (
        512
        * (config.num_hidden_layers - recurrent)
        * config.num_key_value_heads
        * config.head_dim
        * 4
    )
    if recurrent:  # a 16-bit state, and on average 32 rows of k, r and u
        keys, values = config.linear_key_head_dim, config.linear_value_head_dim
        cache += (
            recurrent
            * config.linear_num_value_heads
            * 2
            * (keys * values + 32 * (keys + 2 * values))
        )
    return float(weights + batch * cache) / BYTES_A_MICROSECOND


def decoding_steps(options: Options) -> Iterator[Case]:
    for name, model, batch in wanted(options, DENSE | SPARSE | HYBRID):
        seconds = statistics.median(step_of(model, batch) for _ in range(3))
        yield Case(name, "wall", seconds, {}, {"floor_us": floor_of(model, batch)})


SUITES: dict[str, Suite] = {"rollouts": rollouts, "decoding-steps": decoding_steps}
