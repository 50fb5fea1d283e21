"""Stock vLLM as a baseline, with random weights, in a process of its own."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any

# Without the first five, it would report its use and listen on outside addresses.
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}
_engines: list[Any] = []


def _start(config: Any) -> None:
    """Its prefix cache is off, since the prompts are the same in every round."""
    os.environ.update(_ENVIRONMENT)
    os.dup2(2, 1)  # the benchmark's output is JSON alone
    with tempfile.TemporaryDirectory() as folder:
        config.architectures, config.dtype = ["Qwen3ForCausalLM"], "bfloat16"
        config.save_pretrained(folder)
        engine = importlib.import_module("vllm").LLM(
            folder,
            load_format="dummy",
            skip_tokenizer_init=True,
            max_model_len=512,
            max_num_seqs=64,
            max_num_batched_tokens=8192,
            enable_prefix_caching=False,
            gpu_memory_utilization=0.1,
            kv_cache_memory_bytes=5 << 30,
            compilation_config={"cudagraph_capture_sizes": [1, 8, 32, 64]},
            kernel_config={"enable_flashinfer_autotune": False, "enable_cutedsl_warmup": False},
        )
    _engines.append(engine)


def _generate(prompts: list[list[int]], steps: int, top_p: float) -> None:
    settings = importlib.import_module("vllm").SamplingParams(
        max_tokens=steps, top_p=top_p, ignore_eos=True, detokenize=False
    )
    _engines[0].generate([{"prompt_token_ids": each} for each in prompts], settings, use_tqdm=False)


class Peer:
    """It starts in the background, which takes a minute or two."""

    def __init__(self, config: Any) -> None:
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.started = self.process.submit(_start, config)

    def generate(self, prompts: list[list[int]], steps: int, top_p: float) -> None:
        self.process.submit(_generate, prompts, steps, top_p).result()

    def close(self) -> None:
        self.process.submit(_stop).result()
        self.process.shutdown()


def _stop() -> None:
    _engines.pop().llm_engine.engine_core.shutdown()
