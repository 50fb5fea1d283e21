"""token_log_probs, sample and Sampler."""

import copy
import math

import pytest
import sgemm_bi
import torch
from architectures import padded, sequences_of, tiny
from sgemm_bi.torch._ops.tokens import describe_rows, score_tokens
from support import DTYPES, assert_all_same, assert_same, gradients, randn


@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("vocabulary", [1, 7, 256, 5001, 49152])
@pytest.mark.parametrize("dtype", DTYPES)
def test_log_probs_have_the_bits_of_log_softmax(device, dtype, vocabulary, temperature):
    logits = (4 * randn(2, 4, vocabulary, dtype=dtype, device=device)).requires_grad_()
    tokens, grad = (
        torch.randint(vocabulary, (2, 3)).to(device),
        randn(2, 3, dtype=torch.float32, device=device),
    )
    ours = gradients(sgemm_bi.token_log_probs(logits[:, :-1], tokens, temperature), grad, logits)
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        scores = (logits[:, :-1].float() / temperature).log_softmax(-1)
        assert_all_same(ours, gradients(scores.gather(-1, tokens[..., None])[..., 0], grad, logits))
    exact = (logits[:, :-1].double() / temperature).log_softmax(-1).gather(-1, tokens[..., None])
    torch.testing.assert_close(ours[0].double(), exact[..., 0], atol=1e-5, rtol=1e-6)


def test_log_probs_of_any_rank_and_strides(device):
    logits, tokens = randn(2, 3, 4, 50, device=device), torch.randint(50, (2, 3, 4)).to(device)
    expected = sgemm_bi.token_log_probs(logits, tokens)
    assert_same(sgemm_bi.token_log_probs(logits.mT.contiguous().mT, tokens), expected)
    assert_same(sgemm_bi.token_log_probs(logits.transpose(1, 2)[1], tokens[1].T), expected[1].T)
    assert_same(sgemm_bi.token_log_probs(logits[1, 2, 3], tokens[1, 2, 3]), expected[1, 2, 3])
    same = sgemm_bi.token_log_probs(logits[0, 0, 0].expand(2, 3, 50), tokens[0, 0, 0].expand(2, 3))
    assert_same(same, expected[0, 0, 0].expand(2, 3))
    assert sgemm_bi.token_log_probs(logits[:, :0], tokens[:, :0]).shape == (2, 0, 4)


def test_an_ignored_token_gives_zeros_whatever_its_logits(device):
    logits = torch.tensor([[math.nan, 1.0], [0.0, -math.inf]], device=device, requires_grad=True)
    scores = sgemm_bi.token_log_probs(logits, torch.tensor([-100, 0], device=device))
    assert scores.tolist() == [0, 0]
    assert torch.autograd.grad(scores.sum(), logits)[0].tolist() == [[0, 0], [0, 0]]


@pytest.mark.gpu
def test_log_probs_take_no_float32_copy():
    logits, tokens = (
        randn(512, 32000, device="cuda", grad=True),
        torch.zeros(512, dtype=torch.int64, device="cuda"),
    )
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sgemm_bi.token_log_probs(logits, tokens).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < 1.1 * logits.nbytes


def test_compiled_calls_have_the_eager_bits(device):
    def both(logits, seeds):
        tokens = sgemm_bi.sample(logits, seeds, seeds, 0.8, 5)
        return sgemm_bi.token_log_probs(logits, tokens, 0.8)

    logits, seeds = randn(3, 90, device=device, grad=True), torch.arange(3, device=device)
    results = [
        gradients(each(logits, seeds), seeds.float(), logits)
        for each in (both, torch.compile(both, fullgraph=True, backend="aot_eager"))
    ]
    assert_all_same(*results)


def draws(logits, count, by_position=False, **options):
    numbers, zeros = torch.arange(count), torch.zeros(count, dtype=torch.int64)
    pair = (zeros, numbers) if by_position else (numbers, zeros)
    return sgemm_bi.sample(logits.expand(count, -1), *pair, **options).cpu()


@pytest.mark.parametrize("by_position", [False, True])
@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 8, 0, 4, 2, 2, 3]),
        ({"temperature": 0.5}, [1, 64, 0, 16, 4, 4, 9]),
        ({"top_k": 3}, [0, 8, 0, 4, 0, 0, 3]),
        ({"top_k": 4}, [0, 8, 0, 4, 2, 2, 3]),  # with the tie
        ({"top_p": 0.55}, [0, 8, 0, 4, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.6}, [0, 8, 0, 0, 0, 0, 0]),
        ({"top_p": 1e-50}, [0, 8, 0, 0, 0, 0, 0]),
    ],
)
def test_tokens_follow_their_distribution(device, options, weights, by_position):
    logits = torch.tensor([1.0, 8, 0, 4, 2, 2, 3], device=device).log() - 1
    counts = draws(logits, 4000, by_position, **options).bincount(minlength=7)
    expected = 4000 * torch.tensor(weights) / sum(weights)
    assert ((counts - expected).abs() <= 4 * expected.sqrt()).all(), counts


def test_a_temperature_of_zero_takes_the_first_largest(device):
    logits = torch.tensor([-1.0, -0.0, 0.0, -3.0], device=device)
    assert draws(logits, 20, temperature=0).tolist() == [1] * 20


@pytest.mark.parametrize("options", [{}, {"temperature": 0.6, "top_k": 40, "top_p": 0.9}])
def test_a_token_depends_on_no_other_row_type_or_device(device, options):
    logits, seeds, positions = (
        3 * randn(9, 50257),
        torch.randint(-(2**62), 2**62, (9,)),
        torch.arange(9),
    )
    together = sgemm_bi.sample(logits.to(device), seeds, positions, **options).tolist()
    rows = zip(logits.float()[:, None], seeds[:, None], positions[:, None], strict=True)
    assert together == [sgemm_bi.sample(*row, **options).item() for row in rows]
    assert len(set(together)) == 9


def test_bad_input_is_named():
    logits, numbers = torch.zeros(2, 5), torch.arange(2)
    for call, message in [
        (lambda: sgemm_bi.token_log_probs(logits, numbers + 4), "beyond the vocabulary"),
        (lambda: sgemm_bi.token_log_probs(logits, numbers[:1]), r"tokens is \[1\]"),
        (lambda: sgemm_bi.token_log_probs(logits, numbers.int()), "must be torch.int64"),
        (lambda: sgemm_bi.token_log_probs(logits.double(), numbers), "float64"),
        (lambda: sgemm_bi.token_log_probs(logits, numbers, 0), "temperature is 0"),
        (lambda: sgemm_bi.sample(logits[:, :0], numbers, numbers), "last dimension"),
        (lambda: sgemm_bi.sample(logits, numbers[:1], numbers), "seeds"),
        (lambda: sgemm_bi.sample(logits, numbers, numbers.float()), "positions"),
        (lambda: sgemm_bi.sample(logits / 0, numbers, numbers), "NaN"),
        (lambda: sgemm_bi.sample(logits.log(), numbers, numbers), "no finite"),
        (lambda: sgemm_bi.Sampler(numbers, -1), "temperature is -1"),
        (lambda: sgemm_bi.Sampler(numbers, top_k=-1), "top_k is -1"),
        (lambda: sgemm_bi.Sampler(numbers, top_p=0), "top_p is 0"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


@pytest.mark.parametrize("vocabulary", [300, 50257])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_row_has_its_own_settings_and_its_log_probability(device, dtype, vocabulary):
    logits, seeds = randn(5, vocabulary, dtype=dtype, device=device) * 3, torch.arange(5)
    rows = [(1.0, 0, 1.0), (0.0, 3, 0.5), (0.7, 40, 1.0), (1.5, 0, 0.9), (0.9, 10**6, 0.2)]
    settings = [torch.tensor(each) for each in zip(*rows, strict=True)]
    tokens, scores = sgemm_bi.sample_with_log_probs(logits, seeds, seeds + 9, *settings)
    for i, row in enumerate(rows):
        own = logits[i : i + 1].cpu()
        token = sgemm_bi.sample(own, seeds[i : i + 1], seeds[i : i + 1] + 9, *row)
        assert_same(tokens[i : i + 1], token)
        assert_same(scores[i : i + 1], sgemm_bi.token_log_probs(own, token, row[0] or 1))


@pytest.mark.parametrize(
    "setting", [{"temperature": -1.0}, {"top_k": -1}, {"top_p": 0.0}, {"top_p": 1.5}]
)
def test_a_rows_setting_out_of_range_is_refused(setting):
    numbers, given = (
        torch.arange(2),
        {name: torch.tensor([1, each]) for name, each in setting.items()},
    )
    with pytest.raises(RuntimeError, match="out of range"):
        sgemm_bi.sample(torch.zeros(2, 5), numbers, numbers, **given)


def test_a_prompt_gets_the_same_tokens_alone_and_in_a_batch(device, mode):
    model, prompts = sgemm_bi.prepare_model(tiny("llama", device=device)), sequences_of(5, 11, 11)
    prompts[2] = prompts[1]

    def generate(prompts, sampler):
        batch = padded(prompts, [0] * len(prompts), device)
        return model.generate(
            **batch, max_new_tokens=6, min_new_tokens=6, do_sample=False, logits_processor=[sampler]
        )[:, -6:].tolist()

    together = generate(prompts, used := sgemm_bi.Sampler([7, 8, 9], 0.9, 50, 0.95))
    alone = [
        generate([each], sgemm_bi.Sampler([7 + i], 0.9, 50, 0.95))[0]
        for i, each in enumerate(prompts)
    ]
    assert together == alone
    assert together[1] != together[2]
    with pytest.raises(ValueError, match="new one for each call"):
        generate(prompts[::-1], used)


@pytest.mark.parametrize("draft", ["assistant", "itself", "lookup"])
def test_a_draft_changes_no_sampled_token(device, mode, draft):
    model, other = (sgemm_bi.prepare_model(tiny("llama", device=device)) for _ in range(2))
    prompt, calls = sequences_of(9, device=device)[0].repeat(3)[None], []
    settings = {
        "assistant": {"assistant_model": other},
        "itself": {"assistant_model": copy.deepcopy(model)},
        "lookup": {"prompt_lookup_num_tokens": 4},
    }[draft]

    def generate(**settings):
        sampler = sgemm_bi.Sampler([5], 0.8, top_k=6)
        return model.generate(
            prompt, max_new_tokens=24, eos_token_id=None, logits_processor=[sampler], **settings
        )

    expected = generate()
    model.lm_head.register_forward_hook(lambda _, x, y: calls.append(y.shape[1]))
    assert_same(generate(**settings), expected)
    assert max(calls) > 1 and (draft != "itself" or len(calls) < 24)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [1, 2047, 151936])
def test_a_rows_entropy_is_close_to_f64_and_has_the_cpus_bits(device, dtype, vocabulary):
    logits = (torch.randn(4, vocabulary) * torch.tensor([[0], [1], [5], [30]])).to(dtype)
    logits[1, 1:9] = -math.inf

    def described(x):
        return describe_rows(x, score_tokens(x, x.new_zeros(4, dtype=torch.int64), 0.7)[1], 0.7)

    facts, likeliest = described(logits.to(device))
    scaled = logits.double() / 0.7
    shares = scaled.softmax(1)
    expected = torch.special.entr(shares).sum(1), shares.square().sum(1), scaled.mean(1)
    torch.testing.assert_close(facts.cpu().double(), torch.stack(expected, 1), rtol=2e-5, atol=2e-5)
    assert_same(likeliest, logits.argmax(1))
    assert_same(facts[2:], described(logits.flip(0))[0].flip(0)[2:])
