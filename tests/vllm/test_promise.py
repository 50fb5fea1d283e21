"""A request has the trainer's tokens and log-probabilities, whatever else the engine does."""

import logging
import math
import re
import shutil

import numpy as np
import pytest
import sgemm_bi
import torch
import transformers
from fp8_checkpoints import publish
from serving import (
    DEVICE,
    assert_promise,
    best_scores,
    count_of,
    engine,
    generated,
    load,
    result_of,
    serve,
    trainer_of,
)
from sgemm_bi.vllm import hybrids
from sgemm_bi.vllm.ngrams import continuations
from vllm.sampling_params import StructuredOutputsParams

NGRAMS = {
    "method": "ngram",
    "num_speculative_tokens": 3,
    "prompt_lookup_max": 2,
    "prompt_lookup_min": 1,
}


def test_with_chunks_cache_hits_and_preemption(checkpoint):
    requests = load(14)
    with engine(checkpoint("qwen3"), block_size=16, num_gpu_blocks_override=15) as llm:
        outputs = serve(llm, requests)
        assert count_of(llm, "num_preemptions") and count_of(llm, "prefix_cache_hits")
    assert max(len(prompt) for prompt, _ in requests) > 80
    assert_promise(outputs, requests, trainer_of(checkpoint("qwen3")))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt_oss", {"block_size": 16}),  # windows, sinks and experts
        ("gemma2", {"block_size": 128, "enforce_eager": True, "logprobs_mode": "raw_logprobs"}),
        ("deepseek_v3", {"block_size": 24}),
        (
            "gpt2",
            {
                "enable_prefix_caching": False,
                "enable_chunked_prefill": False,
                "max_num_batched_tokens": 160,
            },
        ),
    ],
)
def test_with_other_models_and_pages(checkpoint, name, options):
    with engine(checkpoint(name), **options) as llm:
        outputs = serve(llm, load(5))
    assert_promise(outputs, load(5), trainer_of(checkpoint(name)), "logprobs_mode" in options)


def test_a_hybrid_with_chunks_and_preemption(checkpoint, caplog, monkeypatch):
    monkeypatch.setattr(hybrids, "_logger", logging.getLogger("shown"))
    caplog.set_level(logging.INFO, "shown")
    requests, folder = load(14), checkpoint("qwen3_5_text")
    with engine(folder, block_size=16, num_gpu_blocks_override=18) as llm:
        outputs = serve(llm, requests)
        assert count_of(llm, "num_preemptions") and not count_of(llm, "prefix_cache_hits")
    assert "turns prefix caching off" in caplog.text
    assert_promise(outputs, requests, trainer_of(folder))


@pytest.mark.parametrize("name", ["qwen3_5_moe", "mamba2"])
def test_with_other_hybrids(checkpoint, name):
    with engine(checkpoint(name), max_num_seqs=None) as llm:
        outputs = serve(llm, load(3))
    assert_promise(outputs, load(3), trainer_of(checkpoint(name)))


def test_in_fp8(checkpoint):
    with engine(checkpoint("qwen3"), quantization="fp8") as llm:
        outputs = serve(llm, load(4))
    assert_promise(outputs, load(4), trainer_of(checkpoint("qwen3"), fp8=True))


def test_with_an_fp8_checkpoint(checkpoint, tmp_path):
    folder = str(publish(shutil.copytree(checkpoint("qwen3_moe"), tmp_path / "model")))
    with engine(folder) as llm:
        outputs = serve(llm, load(4))
    assert_promise(outputs, load(4), trainer_of(folder))


def test_with_drafts(checkpoint):
    with engine(checkpoint("qwen3_moe"), speculative_config=NGRAMS) as llm:
        outputs = serve(llm, load())
        accepted = count_of(llm, "spec_decode_num_accepted_tokens")
        assert 0 < accepted < count_of(llm, "spec_decode_num_draft_tokens")
    assert_promise(outputs, load(), trainer_of(checkpoint("qwen3_moe")))


def test_with_long_drafts_and_a_window(checkpoint):
    drafts = NGRAMS | {"num_speculative_tokens": 17}
    with engine(checkpoint("mistral"), speculative_config=drafts, block_size=16) as llm:
        outputs = serve(llm, load(3))
    assert_promise(outputs, load(3), trainer_of(checkpoint("mistral")))


def test_a_draft_continues_the_longest_repeated_ending():
    history = torch.tensor([[1, 2, 3, 9, 2, 4, 1, 2, 7], [5, 6, 7, 6, 8, 6, 0, 0, 0]])
    drafts = continuations(history, torch.tensor([8, 6]), range(1, 3), 3)
    assert drafts.tolist() == [[3, 9, 2], [8, 6, 6]]


class Edits(transformers.LogitsProcessor):
    """What vLLM's manual says of these options, for one sequence."""

    def __init__(self, prompt, settings):
        self.length, self.settings, self.seen = len(prompt), settings, []

    def __call__(self, tokens, scores):
        given, drawn = self.settings.get, tokens[0, self.length :]
        for token, bias in given("logit_bias", {}).items():
            scores[0, token] += bias
        if penalty := given("repetition_penalty"):
            scores = transformers.RepetitionPenaltyLogitsProcessor(penalty)(tokens, scores)
        counts = drawn.bincount(minlength=scores.shape[1])
        scores = scores - given("frequency_penalty", 0.0) * counts
        scores = scores - given("presence_penalty", 0.0) * (counts > 0)
        if allowed := given("allowed_token_ids"):
            scores[0, sorted(set(range(scores.shape[1])) - set(allowed))] = -math.inf
        self.seen.append(scores[0])
        chances = np.exp((scores - scores.max()).cpu().double().numpy() / given("temperature"))
        return scores.masked_fill(
            torch.tensor(chances < given("min_p", 0), device=DEVICE), -math.inf
        )


EDITS = [
    {"repetition_penalty": 1.3},
    {"frequency_penalty": 0.7, "presence_penalty": -1.9, "repetition_penalty": 0.7},
    {"logit_bias": {7: 5.1, 9: 4.3}, "frequency_penalty": 0.3},
    {"min_p": 0.3},
    {"allowed_token_ids": [3, 4, 5], "presence_penalty": 0.5},
    {},
]


@pytest.mark.parametrize("options", [{}, {"speculative_config": NGRAMS}], ids=["plain", "drafts"])
def test_edits_of_the_logits_do_not_depend_on_the_batch(checkpoint, options):
    common = {"temperature": 0.7, "logprobs": 2, "max_tokens": 12}
    # vLLM itself refuses those two beside drafts.
    edits = [each for each in EDITS if not (options and each.keys() & {"logit_bias", "min_p"})]
    requests = [([i, 5, 6, 7] * 4, common | each | {"seed": i}) for i, each in enumerate(edits)]
    grammar = StructuredOutputsParams(regex=(pattern := r"(ab|cd){4}[0-9]{2}"))
    shaped = [1, 2, 3], common | {"seed": 9, "structured_outputs": grammar, "ignore_eos": False}
    with engine(checkpoint("qwen3"), **options) as llm:
        *outputs, together = serve(llm, [*requests, shaped])
        (alone,) = serve(llm, [shaped])
    assert result_of(together) == result_of(alone) and re.fullmatch(pattern, alone.outputs[0].text)
    trainer = trainer_of(checkpoint("qwen3"))
    for output, request in zip(outputs, requests, strict=True):
        tokens = generated(trainer, *request, edited := Edits(*request))
        scores = best_scores(torch.stack(edited.seen), tokens, 2, 0.7)
        assert result_of(output) == (tokens, scores)


def test_ranks_listed_tokens_and_several_answers(checkpoint):
    prompt, settings = [4, 5, 6], {"seed": 2**63 - 1, "max_tokens": 4, "logprobs": 0}
    listing = settings | {"logprobs": 2, "logprob_token_ids": [8, 200]}
    with engine(checkpoint("qwen3")) as llm:
        several, listed = serve(llm, [(prompt, settings | {"n": 2}), (prompt, listing)])
    trainer = trainer_of(checkpoint("qwen3"))
    answers = [generated(trainer, prompt, settings | {"seed": seed}) for seed in (2**63 - 1, 2**63)]
    assert [list(each.token_ids) for each in several.outputs] == answers
    with sgemm_bi.set_batch_invariant_mode():
        logits = trainer(torch.tensor([prompt], device=DEVICE)).logits[0, -1]
        scores = logits.float().log_softmax(-1).tolist()
    first = answers[0][0]
    assert several.outputs[0].logprobs[0][first].rank == (logits >= logits[first]).sum()
    assert result_of(listed)[1][0] == {each: scores[each] for each in (first, 8, 200)}
