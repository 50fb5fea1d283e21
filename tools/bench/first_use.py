"""A small Llama's first training step, in a new process with an empty kernel cache."""

from __future__ import annotations

import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import sgemm_bi
import torch
import transformers

from .timer import Case, Options, Suite, mode


def first_step(prepares: bool) -> tuple[float, dict[str, float]]:
    """From entering the mode to the end of AdamW's step."""
    config = transformers.LlamaConfig(
        hidden_size=512,
        intermediate_size=1408,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=2,
    )
    model = transformers.LlamaForCausalLM(config).to("cuda", torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(config.vocab_size, (4, 256), device="cuda")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["SGB_CACHE_DIR"] = cache
        start, used = time.perf_counter(), time.process_time()
        with mode():
            if prepares:
                sgemm_bi.prepare_model(model)
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
        torch.cuda.synchronize()
        seconds, used = time.perf_counter() - start, time.process_time() - used
        return seconds, {"cpu_seconds": used, "kernels": len(os.listdir(cache))}


def first_use(options: Options) -> Iterator[Case]:
    for name, prepares in ("As it comes", False), ("Prepared", True):
        if options.wants(name):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, facts = process.submit(first_step, prepares).result()
            yield Case(name, "wall", seconds, facts=facts)


SUITES: dict[str, Suite] = {"first-use": first_use}
