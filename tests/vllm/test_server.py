"""`vllm serve` on loopback, with OpenAI's client."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import sgemm_bi
import transformers
from serving import DEVICE, SMALL, expected, generated, load, trainer_of


@contextlib.contextmanager
def server(model, *options, **environment):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *options]
    environment = (
        os.environ | environment | {"SGB_VLLM": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    )
    process = subprocess.Popen(
        [*command, "--host=127.0.0.1", f"--port={port}"], env=environment, start_new_session=True
    )
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    try:
        for _ in range(1200):
            assert process.poll() is None, "the server has stopped"
            with contextlib.suppress(openai.APIConnectionError):
                client.models.list()
                break
            time.sleep(0.5)
        yield client
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def by_token(entries):
    return [{int(name.split(":")[1]): score for name, score in each.items()} for each in entries]


def answer(client, model, prompt, settings):
    usual = {
        name: each for name, each in settings.items() if name not in ("top_k", "prompt_logprobs")
    }
    others = {name: each for name, each in settings.items() if name not in usual}
    others |= dict.fromkeys(("ignore_eos", "return_token_ids", "return_tokens_as_token_ids"), True)
    (choice,) = client.completions.create(
        model=model, prompt=prompt, **usual, extra_body=others
    ).choices
    of_prompt = choice.prompt_logprobs and [
        {int(token): each["logprob"] for token, each in entry.items()}
        for entry in choice.prompt_logprobs[1:]
    ]
    return choice.token_ids, by_token(choice.logprobs.top_logprobs), of_prompt


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_a_load_on_so_many_ranks(checkpoint, ranks):
    """With chunks, cache hits and preemption, and with drafts on two ranks or on a GPU."""
    if DEVICE == "cuda" and ranks > 1:
        pytest.skip("it is for CPUs")
    folder, requests = checkpoint("qwen3_moe"), load(8)
    options = SMALL | {
        "tensor_parallel_size": ranks,
        "block_size": 16,
        "num_gpu_blocks_override": 15,
    }
    if ranks == 2 or DEVICE == "cuda":
        options["speculative_config"] = '{"method": "ngram", "num_speculative_tokens": 2}'
    flags = (f"--{name.replace('_', '-')}={each}" for name, each in options.items())
    quick = (
        {"VLLM_WORKER_MULTIPROC_METHOD": "fork", "OMP_NUM_THREADS": "1"} if DEVICE == "cpu" else {}
    )
    with server(folder, *flags, **quick) as client, ThreadPoolExecutor(8) as threads:
        with pytest.raises(openai.BadRequestError, match="logprobs"):
            answer(client, folder, [1], {"logprobs": 99})
        answers = list(threads.map(lambda each: answer(client, folder, *each), requests))
    trainer = trainer_of(folder)
    with sgemm_bi.set_batch_invariant_mode():
        assert answers == [expected(trainer, *each) for each in requests]


@pytest.mark.download
def test_a_real_model_chats_with_generates_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    settings = {"seed": 7, "temperature": 0.3, "max_tokens": 7}
    with server(name) as client:
        (choice,) = client.chat.completions.create(
            model=name, messages=messages, **settings, extra_body={"return_token_ids": True}
        ).choices
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert choice.token_ids == generated(trainer_of(name), prompt, settings)
    assert "Paris" in choice.message.content
