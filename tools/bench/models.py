"""Whole Hugging Face models with random weights, beside the fastest that PyTorch makes of them."""

from __future__ import annotations

import copy
import itertools
import random
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import sgemm_bi
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from .timer import Case, Contender, Options, Suite, Work, beside_stock, mode

without_cudnn = partial(sdpa_kernel, [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])


def decoder(
    kind: str, layers: int, width: int, inner: int, heads: int, vocabulary: int, **rest: Any
) -> Any:
    settings = {"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 40960}
    return transformers.AutoConfig.for_model(
        kind,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=inner,
        num_attention_heads=heads,
        vocab_size=vocabulary,
        **settings | rest,
    )


def qwen(layers: int) -> Any:
    return decoder("qwen3", layers, 1024, 3072, 16, 151936, tie_word_embeddings=True)


DENSE = {"Qwen3-0.6B": qwen(28), "Qwen3-8B": decoder("qwen3", 36, 4096, 12288, 32, 151936)}


class Workload(NamedTuple):
    config: Any
    batch: int
    lengths: list[int]  # of the sequences that are packed into each row

    def has_mask(self) -> bool:
        return len(self.lengths) > 1 or getattr(self.config, "sliding_window", None) is not None


EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "num_key_value_heads": 4,
}
_NO_DROPOUT = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)
LLAMA, GPT2 = decoder("llama", 2, 4096, 14336, 32, 128256), transformers.GPT2Config(**_NO_DROPOUT)
WORKLOADS = {
    "Qwen3-0.6B: 4 x 2,048 tokens": Workload(qwen(28), 4, [2048]),
    "Qwen3-0.6B: 8,192 tokens": Workload(qwen(28), 1, [8192]),
    "Qwen3-0.6B at half depth: six packed sequences": Workload(
        qwen(14), 1, [3000, 2000, 1200, 1000, 700, 292]
    ),
    "12 layers of Qwen3-8B: 2 x 4,096 tokens": Workload(
        decoder("qwen3", 12, 4096, 12288, 32, 151936), 2, [4096]
    ),
    "Two layers of Llama-3-8B: 32,768 tokens": Workload(LLAMA, 1, [32768]),
    "Three layers of Qwen3-30B-A3B: 2 x 4,096 tokens": Workload(
        decoder("qwen3_moe", 3, 2048, 6144, 32, 151936, **EXPERTS), 2, [4096]
    ),
    "Two Mistral layers, window 1,024: 8,192 tokens": Workload(
        decoder("mistral", 2, 2048, 7168, 16, 32000, sliding_window=1024), 1, [8192]
    ),
    "GPT-2 without dropout: 8 x 1,024 tokens": Workload(GPT2, 8, [1024]),
    "GPT-2 with dropout: 8 x 1,024 tokens": Workload(transformers.GPT2Config(), 8, [1024]),
}


def build(config: Any, device: str, attention: str = "sdpa") -> Any:
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=torch.bfloat16, attn_implementation=attention
        )


def random_weights(config: Any, device: str) -> Iterator[tuple[str, Tensor]]:
    """The same in every process, in the mode or out of it, which torch's draws are not."""
    draw = random.Random(0)
    for name, each in build(config, "meta").named_parameters():
        start = draw.getrandbits(30)
        values = torch.empty_like(each, device=device)
        for i, piece in enumerate(values.view(-1).split(1 << 24)):
            numbers = torch.arange(len(piece), device=device).add_(start + (i << 24))
            numbers.mul_(numbers).mul_(0x2545F4914F6CDD1D).bitwise_right_shift_(48)
            piece.copy_(numbers).mul_(2**-20)  # uniform within 1/32
        yield name, values + 1 if each.ndim == 1 else values


def prepared(config: Any, device: str) -> Any:
    model = build(config, device)
    with mode():
        return sgemm_bi.prepare_model(model)


def eager_step(model: Any, inputs: dict[str, Any]) -> Work:
    def step() -> None:
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
        model.zero_grad()

    return step


def compiled_step(model: Any, inputs: dict[str, Any]) -> Work:
    """Compiles each block, and the LM head with its loss. That beats compiling the whole model."""
    body = model.base_model
    for block in next(each for each in body.children() if isinstance(each, nn.ModuleList)):
        block.compile(dynamic=False)

    @torch.compile(dynamic=False)
    def loss(hidden: Tensor, labels: Tensor) -> Tensor:
        logits = model.lm_head(hidden).float()
        return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def step() -> None:
        labels = functional.pad(inputs["input_ids"][:, 1:], (0, 1), value=-100)
        loss(body(**inputs).last_hidden_state, labels).backward()
        model.zero_grad()

    return step


def training_baselines(
    workload: Workload, inputs: dict[str, Any], device: str
) -> dict[str, Contender]:
    """With a mask, PyTorch's own attention is dense, and FlexAttention skips the masked blocks."""
    eager = eager_step(build(workload.config, device), inputs)
    attention = "flex_attention" if workload.has_mask() else "sdpa"
    return {
        "eager": Contender(eager),
        "eager, without cuDNN": Contender(eager, without_cudnn),
        f"compiled, {attention}": Contender(
            compiled_step(build(workload.config, device, attention), inputs)
        ),
    }


def training(options: Options) -> Iterator[Case]:
    for name in filter(options.wants, WORKLOADS):
        torch.compiler.reset()  # which would fall back to eager code after a few shapes
        config, batch, lengths = workload = WORKLOADS[name]
        tokens = torch.randint(config.vocab_size, (batch, sum(lengths)), device=options.device)
        inputs = {"input_ids": tokens, "use_cache": False}
        if len(lengths) > 1:
            inputs["position_ids"] = torch.cat([torch.arange(each) for each in lengths])[None].to(
                options.device
            )
        yield Case(
            name,
            "wall",
            Contender(eager_step(prepared(config, options.device), inputs), mode),
            training_baselines(workload, inputs, options.device) if options.baselines else {},
            rounds=15,  # a step that waits for the host varies by a tenth
        )


def sampling(options: Options) -> Iterator[Case]:
    """transformers compiles the steps of a static cache, into CUDA graphs."""
    config, device = qwen(28), options.device
    tokens = torch.randint(config.vocab_size, (16, 200), device=device)
    mask = torch.arange(200, device=device) >= 6 * torch.arange(16, device=device)[:, None]

    def generate(model: Any, **settings: Any) -> Work:
        lengths = {"max_new_tokens": 32, "min_new_tokens": 32}
        return partial(
            model.eval().generate,
            tokens,
            attention_mask=mask.long(),
            do_sample=True,
            pad_token_id=0,
            **lengths,
            **settings,
        )

    eager = generate(build(config, device))
    baselines = {
        "eager": Contender(eager),
        "eager, without cuDNN": Contender(eager, without_cudnn),
        "compiled": Contender(generate(build(config, device), cache_implementation="static")),
    }
    ours = Contender(generate(prepared(config, device)), mode)
    yield Case(
        "Qwen3-0.6B: 32 tokens after 16 left-padded prompts of 200",
        "wall",
        ours,
        baselines,
        rounds=3,
    )


def unprepared(options: Options) -> Iterator[Case]:
    """A Llama as it comes, in the mode and out of it."""
    config = decoder("llama", 8, 4096, 14336, 32, 32000)
    model, tokens = build(config, "cuda"), torch.randint(32000, (1, 2048), device="cuda")
    yield beside_stock(
        "Training step", "gpu", eager_step(model, {"input_ids": tokens, "use_cache": False})
    )
    model.eval().requires_grad_(False)
    yield beside_stock("Prefill", "gpu", partial(model, tokens))
    for batch in 1, 16:
        # Every replay appends a token, so the cache has room for them all.
        cache = transformers.StaticCache(config, max_cache_len=2048 + 128)
        model(tokens.expand(batch, -1), past_key_values=cache, logits_to_keep=1)
        step = partial(
            model,
            tokens[:, :1].repeat(batch, 1),
            attention_mask=(torch.arange(2048 + 128, device="cuda") <= 2048).expand(
                batch, 1, 1, -1
            ),
            position_ids=torch.full((batch, 1), 2048, device="cuda"),
            past_key_values=cache,
        )
        yield beside_stock(f"Decoding {batch} under a graph", "graph", step)


def accumulating(name: str, config: Any) -> Case:
    """`add()` reads a gradient, and reads and writes eight bytes, for each element."""
    parameters = list(build(config, "cuda").parameters())
    accumulator = sgemm_bi.GradientAccumulator(parameters)
    grads = [torch.randn_like(each) for each in parameters]
    moved = sum(each.nbytes + 16 * each.numel() for each in grads)
    source, target = torch.zeros(2, moved // 32 * 16, dtype=torch.uint8, device="cuda")

    def add() -> None:
        for each, grad in zip(parameters, grads, strict=True):
            each.grad = grad
        accumulator.add()

    facts: dict[str, float] = {
        "tensors": len(grads),
        "elements": sum(each.numel() for each in grads),
    }
    return Case(
        name, "gpu", Contender(add), {"a copy": Contender(partial(target.copy_, source))}, facts
    )


def accumulate(options: Options) -> Iterator[Case]:
    models = {"GPT-2": GPT2, "Qwen3-0.6B": qwen(28), "Two layers of Llama-3-8B": LLAMA}
    return itertools.starmap(accumulating, models.items())


SUITES: dict[str, Suite] = {
    each.__name__: each for each in (training, sampling, unprepared, accumulate)
}
