"""FP8 products, beside cuBLASLt with the same block scales and beside our own bf16."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import sgemm_bi
import torch
from sgemm_bi.torch._ops.fp8 import multiply, product_into
from sgemm_bi.torch._ops.fp8_activations import BLOCK, Coded, encode
from sgemm_bi.torch._ops.fp8_weights import Fp8Weights, quantized_by_blocks
from torch import Tensor
from torch.nn import functional

from .generation import PROMPT, STEPS, cases_of, seeded, step_of
from .models import DENSE, WORKLOADS, eager_step, prepared
from .timer import Case, Contender, Options, Suite, Work, in_turns, mode, random

LAYERS = (4096, 6144), (4096, 4096), (4096, 24576), (12288, 4096)  # k and n, of Qwen3-8B
# Experts, the choices of a token, k and n: Qwen3-30B-A3B, 32 of DeepSeek-V3's, and Mixtral's.
EXPERTS = (
    (128, 8, 2048, 1536),
    (128, 8, 768, 2048),
    (32, 1, 7168, 4096),
    (32, 1, 2048, 7168),
    (8, 2, 14336, 4096),
)
_ROTATED_BYTES = 200 << 20  # of FP8 weights that a call goes through, so that none is in L2
_CHECKED_ROWS = 256


def _cublaslt(x: Coded, weights: Fp8Weights, dtype: torch.dtype) -> Work:
    a, b = (each.codes.view(torch.float8_e4m3fn) for each in (x, weights))
    scaled_mm: Callable[..., Tensor] = torch._scaled_mm
    return partial(scaled_mm, a, b.T, x.scales.T, weights.scales.T, out_dtype=dtype)


def _errors(x: Tensor, weights: Fp8Weights) -> dict[str, float]:
    """Of f32 results, against the product of the same codes and scales in f64."""
    coded = Coded(*encode(x[:_CHECKED_ROWS]))
    a, b = (each.codes.view(torch.float8_e4m3fn).double() for each in (coded, weights))
    by_block = weights.scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    exact = (a * coded.scales.T.repeat_interleave(BLOCK, 1)) @ (b * by_block).T
    results: dict[str, Any] = {
        "error": product_into(torch.empty_like(exact, dtype=torch.float32), coded, weights, None),
        "cublaslt_error": _cublaslt(coded, weights, torch.float32)(),
    }
    return {name: float((each - exact).norm() / exact.norm()) for name, each in results.items()}


def many_rows(options: Options) -> Iterator[Case]:
    """On the same codes, so neither time has the quantising."""
    for m, (k, n) in itertools.product((256, 1024, 4096, 8192), LAYERS):
        if options.wants(name := f"{m} x {k} x {n}"):
            x, weight = random(m, k), random(n, k)
            coded, weights = Coded(*encode(x)), quantized_by_blocks(weight)
            ours = Contender(partial(product_into, x.new_empty(m, n), coded, weights, None))
            baselines = {
                "cuBLASLt": Contender(_cublaslt(coded, weights, x.dtype)),
                "our bf16": Contender(partial(functional.linear, x, weight), mode),
            }
            yield Case(name, "graph", ours, baselines, _errors(x, weights))


def _each(function: Callable[..., Tensor], x: Tensor, weights: list[Any]) -> None:
    for each in weights:
        function(x, each)


def few_rows(options: Options) -> Iterator[Case]:
    """With the quantising. A call goes through several layers."""
    for m, (k, n) in itertools.product((1, 8, 32, 64), LAYERS):
        if options.wants(name := f"{m} x {k} x {n}"):
            x, weights = random(m, k), [random(n, k) for _ in range(_ROTATED_BYTES // (n * k) + 1)]
            codes = [sgemm_bi.quantize(each, "fp8_block") for each in weights]
            ours = Contender(partial(_each, sgemm_bi.fp8_linear, x, codes))
            bf16 = Contender(partial(_each, functional.linear, x, weights), mode)
            yield Case(name, "graph", ours, {"our bf16": bf16}, {"layers": len(weights)})


def grouped(quantises: bool, options: Options) -> Iterator[Case]:
    """Each token chooses its experts at random."""
    for tokens, (experts, chosen, k, n) in itertools.product((512, 8192), EXPERTS):
        if options.wants(name := f"{tokens * chosen} x {k} x {n}, {experts} experts"):
            x, weight = random(tokens * chosen, k), random(experts, n, k)
            counts = torch.randint(experts, (len(x),), device=x.device).bincount(minlength=experts)
            offsets, coded = counts.cumsum(0).int(), None if quantises else Coded(*encode(x))
            ours = partial(multiply, x, quantized_by_blocks(weight), offsets=offsets, coded=coded)
            bf16 = Contender(partial(functional.grouped_mm, x, weight.mT, offs=offsets), mode)
            yield Case(name, "graph", Contender(ours), {"our bf16": bf16})


def _both(config: Any, device: str) -> dict[str, Any]:
    models = {each: prepared(config, device) for each in ("ours", "our bf16")}
    with mode():
        sgemm_bi.prepare_model(models["ours"], fp8=True)
    return models


def training(options: Options) -> Iterator[Case]:
    """Both passes, of which only the forward one is in FP8."""
    for name, (config, batch, lengths) in WORKLOADS.items():
        if "Qwen3" in name and batch > 1 and options.wants(name):
            tokens = torch.randint(config.vocab_size, (batch, *lengths), device=options.device)
            steps = {
                kind: Contender(eager_step(each, {"input_ids": tokens}), mode)
                for kind, each in _both(config, options.device).items()
            }
            yield Case(name, "wall", steps.pop("ours"), steps)


def rollouts(options: Options) -> Iterator[Case]:
    """The FP8 model has 16-bit weights, and so quantises them again in each `generate`."""
    if not (cases := cases_of(options, name := "Qwen3-8B")):
        return
    models = _both(DENSE[name], options.device)
    for case, batch in cases.items():
        with mode():
            works = {kind: seeded(each, batch, PROMPT, STEPS) for kind, each in models.items()}
            seconds = in_turns(works, 2)
        steps = {f"step_us of {kind}": 1e6 * step_of(each, batch) for kind, each in models.items()}
        yield Case(case, "wall", seconds.pop("ours"), seconds, {"tokens": STEPS * batch, **steps})


SUITES: dict[str, Suite] = {
    "fp8-many-rows": many_rows,
    "fp8-few-rows": few_rows,
    "fp8-grouped": partial(grouped, False),
    "fp8-grouped-quantising": partial(grouped, True),
    "fp8-training": training,
    "fp8-rollouts": rollouts,
}
