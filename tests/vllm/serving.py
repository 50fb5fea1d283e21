"""Tiny checkpoints, a load of requests, and what the trainer gives for them."""

import contextlib
import gc
import random

import sgemm_bi
import tokenizers
import torch
import transformers
from architectures import SETTINGS, seeing, tiny
from vllm import LLM, SamplingParams

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY, NEW = 288, 14
SMALL = {
    "max_model_len": 160,
    "max_num_seqs": 6,
    "max_num_batched_tokens": 80,
    "kv_cache_memory_bytes": 1 << 22,
    "gpu_memory_utilization": 0.01,
    "logprobs_mode": "processed_logprobs",
}


def saved(folder, name):
    """Its first 256 tokens are bytes, and the next ends a text."""
    torch.manual_seed(0)
    ends = dict.fromkeys(("eos_token_id", "bos_token_id", "pad_token_id"), 256)
    text = {"vocab_size": VOCABULARY, **ends}
    is_seeing = name.endswith(("qwen3_5", "qwen3_5_moe"))  # as their checkpoints are
    model = seeing(name, **text) if is_seeing else tiny(name, **text, **SETTINGS.get(name, {}))
    model.save_pretrained(folder)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    own = tokenizers.Tokenizer(
        tokenizers.models.BPE({each: i for i, each in enumerate(letters)}, [])
    )
    own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=own, eos_token="<end>")
    tokenizer.add_tokens([f"<{i}>" for i in range(257, VOCABULARY)])
    tokenizer.save_pretrained(folder)
    return str(folder)


@contextlib.contextmanager
def engine(folder, **options):
    # vLLM collects many times as it starts, and each would walk all that was imported again.
    gc.collect()
    gc.freeze()
    llm = LLM(folder, disable_log_stats=False, **SMALL | options)
    try:
        yield llm
    finally:
        llm.llm_engine.engine_core.shutdown()


def count_of(llm, metric):
    return sum(each.value for each in llm.get_metrics() if each.name == f"vllm:{metric}")


def trainer_of(folder, fp8=False):
    with sgemm_bi.set_batch_invariant_mode():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
        return sgemm_bi.prepare_model(model.to(DEVICE), fp8=fp8)


def load(count=10):
    """Pairs of a prompt and its settings. Prompts repeat themselves, and some share a start."""
    draw = random.Random(0)
    shared, requests = draw.choices(range(256), k=70), []
    kinds = [
        {"temperature": 0.8, "logprobs": 3},
        {"temperature": 0.0, "prompt_logprobs": 2},
        {"top_k": 5, "top_p": 0.9},
        {"temperature": 1.3, "top_p": 0.7, "logprobs": 1, "prompt_logprobs": 0},
        {"temperature": 0.05},
    ]
    for i in range(count):
        prompt = (
            shared[: draw.choice([0, 33, 70])] + draw.choices(range(256), k=draw.randint(1, 20)) * 3
        )
        settings = {"seed": draw.getrandbits(63) - 2**62, "logprobs": 0, "max_tokens": NEW + i % 3}
        requests.append((prompt, settings | kinds[i % len(kinds)]))
    return requests


def serve(llm, requests, **options):
    prompts = [{"prompt_token_ids": prompt} for prompt, _ in requests]
    settings = [SamplingParams(**{"ignore_eos": True} | each) for _, each in requests]
    return llm.generate(prompts, settings, use_tqdm=False, **options)


def scores_of(entries):
    return [{token: each.logprob for token, each in entry.items()} for entry in entries]


def result_of(output):
    return list(output.outputs[0].token_ids), scores_of(output.outputs[0].logprobs)


def generated(trainer, prompt, settings, *processors):
    drawing = {
        name: settings[name] for name in ("temperature", "top_k", "top_p") if name in settings
    }
    with sgemm_bi.set_batch_invariant_mode():
        tokens = trainer.generate(
            input_ids=torch.tensor([prompt], device=DEVICE),
            attention_mask=torch.ones(1, len(prompt), device=DEVICE, dtype=torch.int64),
            logits_processor=[*processors, sgemm_bi.Sampler([settings["seed"]], **drawing)],
            max_new_tokens=settings["max_tokens"],
            eos_token_id=None,
            do_sample=False,
        )
    return tokens[0, len(prompt) :].tolist()


def best_scores(logits, tokens, count, temperature):
    """For each row, those of its token and of the `count` likeliest. The earlier of equals wins."""
    tops = logits.sort(descending=True, stable=True).indices[:, :count]
    columns = torch.cat([torch.tensor(tokens, device=DEVICE)[:, None], tops], 1)
    scores = torch.stack(
        [sgemm_bi.token_log_probs(logits, each, temperature) for each in columns.T], 1
    )
    return [
        dict(zip(*row, strict=True)) for row in zip(columns.tolist(), scores.tolist(), strict=True)
    ]


def expected(trainer, prompt, settings, is_raw=False):
    """The tokens, their scores and the prompt's, from `generate` and from one pass."""
    tokens = generated(trainer, prompt, settings)
    logits = trainer(input_ids=torch.tensor([prompt + tokens], device=DEVICE)).logits[0, :-1]
    before, after = logits[: len(prompt) - 1], logits[len(prompt) - 1 :]
    temperature = 1.0 if is_raw else settings.get("temperature") or 1.0
    asked = settings.get("prompt_logprobs")
    return (
        tokens,
        best_scores(after, tokens, settings["logprobs"], temperature),
        None if asked is None else best_scores(before, prompt[1:], asked, 1.0),
    )


def assert_promise(outputs, requests, trainer, is_raw=False):
    with sgemm_bi.set_batch_invariant_mode():
        for output, request in zip(outputs, requests, strict=True):
            of_prompt = output.prompt_logprobs and scores_of(output.prompt_logprobs[1:])
            assert (*result_of(output), of_prompt) == expected(trainer, *request, is_raw)
