"""`generate_batch` draws each request's tokens from its own seed."""

import pytest
import torch
import transformers
from architectures import sequences_of, tiny
from sgemm_bi import Sampler, prepare_model

pytestmark = pytest.mark.usefixtures("mode")
PROMPTS, SEEDS, STEPS = (
    [each.tolist() for each in sequences_of(5, 150, 33)],
    [7, 2**64 - 3, 2**40],
    9,
)


@pytest.fixture
def model(device):
    return prepare_model(tiny("llama", device=device))


def settings(generation=None, **batching):
    drawing = {"do_sample": True, "temperature": 0.7, "top_k": 40, "max_new_tokens": STEPS}
    return {
        "generation_config": transformers.GenerationConfig(
            eos_token_id=-1, **drawing | (generation or {})
        ),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(
            **{"num_blocks": 32, "max_batch_tokens": 64} | batching
        ),
    }


def tokens_of(outputs):
    return [each.generated_tokens for each in outputs.values()]


def alone(model, prompt, seed):
    tokens, sampler = torch.tensor([prompt], device=model.device), Sampler([seed], 0.7, 40)
    result = model.generate(
        tokens, max_new_tokens=STEPS, eos_token_id=None, logits_processor=[sampler]
    )
    return result[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    "way", [None, "use_cuda_graph", "use_async_batching", "per_request_processors"]
)
def test_a_request_has_the_tokens_of_a_sampler_with_its_seed(model, device, way):
    if device == "cpu" and str(way).startswith("use"):
        pytest.skip("it needs a GPU")
    options = settings(return_logprobs=True, **{way: True} if way else {})
    outputs = model.generate_batch(PROMPTS, seeds=SEEDS, **options)
    assert tokens_of(outputs) == [alone(model, *each) for each in zip(PROMPTS, SEEDS, strict=True)]
    for output in outputs.values():
        tokens = torch.tensor([output.prompt_ids + output.generated_tokens], device=device)
        scores = model(tokens).logits[0, -STEPS - 1 : -1].float() / 0.7
        chances = transformers.TopKLogitsWarper(40)(None, scores).softmax(-1)
        expected = chances.gather(1, tokens[0, -STEPS:, None]).log().flatten().tolist()
        assert output.logprobs == pytest.approx(expected, abs=1e-5)


def test_a_manager_takes_a_seed_with_a_request(model):
    with model.continuous_batching_context_manager(**settings()) as manager:
        manager.add_request(PROMPTS[0], seed=5)
        tokens = manager.get_result(timeout=100).generated_tokens
    assert tokens == alone(model, PROMPTS[0], 5)


def test_seeds_follow_the_generator_and_the_order_of_the_prompts(model):
    def draw(state, prompts, **options):
        torch.manual_seed(state)
        return tokens_of(model.generate_batch(prompts, **settings(**options)))

    first = draw(0, [PROMPTS[0], *PROMPTS])
    assert first[:2] == draw(0, PROMPTS[:1] * 2) and first[0] != first[1]
    assert first[:1] != draw(1, PROMPTS[:1])
    assert draw(0, PROMPTS[:1], seed=4) == draw(1, PROMPTS[:1], seed=4)


def test_the_sequences_of_one_request_differ(model):
    options = settings({"num_return_sequences": 3})
    with model.continuous_batching_context_manager(**options) as manager:
        name = manager.add_request(PROMPTS[0], seed=5)
        results = (manager.get_result(timeout=100) for _ in range(3))
        found = {each.request_id: tuple(each.generated_tokens) for each in results}
    assert len(set(found.values())) == 3 and list(found[name]) == alone(model, PROMPTS[0], 5)


def test_seeds_must_be_as_many_as_the_prompts(model):
    with pytest.raises(ValueError, match="1 seeds for 3 prompts"):
        model.generate_batch(PROMPTS, seeds=[1], **settings())


def test_seeds_are_refused_where_nothing_would_draw_from_them(model):
    with pytest.raises(ValueError, match="do_sample=True"):
        model.generate_batch(PROMPTS, seeds=SEEDS)
