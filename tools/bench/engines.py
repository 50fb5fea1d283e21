"""vLLM in processes of its own: stock, in its batch-invariant mode, and with the plug-in."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch

from .models import DENSE, random_weights

STOCK, INVARIANT, PLUGIN = "vLLM", "vLLM's batch-invariant mode", "ours"
TOP_P = 0.95

# Without the first five, it would report its use and listen on outside addresses.
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}
_SWITCHES = {STOCK: {}, INVARIANT: {"VLLM_BATCH_INVARIANT": "1"}, PLUGIN: {"SGB_VLLM": "1"}}
_CACHE_GIB = {"Qwen3-0.6B": 4, "Qwen3-8B": 16}  # with which all six engines fit on an H200
_llms: list[Any] = []


class Request(NamedTuple):
    prompt: list[int]
    steps: int


class Answer(NamedTuple):
    tokens: list[int]
    log_probs: list[float]


class RandomWeights:
    """vLLM adds this to its worker. Its own dummy weights would make all logits nearly equal."""

    model_runner: Any

    def load_random_weights(self, name: str) -> None:
        self.model_runner.model.load_weights(random_weights(DENSE[name], "cuda"))
        torch.cuda.empty_cache()


def _start(kind: str, name: str) -> float:
    """Gives the seconds until it serves. Its prefix cache is off, since rounds repeat prompts."""
    os.environ.update(_ENVIRONMENT | _SWITCHES[kind])
    os.dup2(2, 1)  # the benchmark's output is JSON alone
    start, config = time.perf_counter(), DENSE[name]
    with tempfile.TemporaryDirectory() as folder:
        config.architectures, config.dtype = ["Qwen3ForCausalLM"], "bfloat16"
        config.save_pretrained(folder)
        llm = importlib.import_module("vllm").LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=4096,
            max_num_seqs=256,
            enable_prefix_caching=False,
            gpu_memory_utilization=0.05,
            kv_cache_memory_bytes=_CACHE_GIB[name] << 30,
            logprobs_mode="processed_logprobs",
            kernel_config={"enable_flashinfer_autotune": False, "enable_cutedsl_warmup": False},
            worker_extension_cls=f"{__name__}.RandomWeights",
        )
    _llms.append(llm)
    _generate([Request([0], 1)], False)
    seconds = time.perf_counter() - start
    llm.collective_rpc("load_random_weights", args=(name,))
    return seconds


def _generate(requests: list[Request], scored: bool) -> list[Answer]:
    settings = [
        importlib.import_module("vllm").SamplingParams(
            max_tokens=each.steps,
            top_p=TOP_P,
            seed=seed,
            logprobs=0 if scored else None,
            ignore_eos=True,
            detokenize=False,
        )
        for seed, each in enumerate(requests)
    ]
    prompts = [{"prompt_token_ids": each.prompt} for each in requests]
    outputs = (each.outputs[0] for each in _llms[0].generate(prompts, settings, use_tqdm=False))
    return [
        Answer(
            list(each.token_ids),
            [
                entry[token].logprob
                for entry, token in zip(each.logprobs or (), each.token_ids, strict=False)
            ],
        )
        for each in outputs
    ]


def _stop() -> None:
    for each in _llms:
        each.llm_engine.engine_core.shutdown()


class Engine:
    """It starts in the background, which takes a minute or two."""

    def __init__(self, kind: str, name: str) -> None:
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.started = self.process.submit(_start, kind, name)

    def generate(self, requests: list[Request], scored: bool) -> list[Answer]:
        return self.process.submit(_generate, requests, scored).result()


_running: dict[tuple[str, str], Engine] = {}


def engine(kind: str, name: str) -> Engine:
    """Suites share it, until it is stopped."""
    if (kind, name) not in _running:
        _running[kind, name] = Engine(kind, name)
    return _running[kind, name]


def await_all() -> None:
    """Nothing is timed while one of them starts."""
    for each in _running.values():
        each.started.result()


def stop(*kinds: str) -> None:
    """By default, all."""
    for key in [each for each in _running if each[0] in kinds or not kinds]:
        process = _running.pop(key).process
        process.submit(_stop).result()
        process.shutdown()
