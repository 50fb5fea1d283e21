"""The mode's random numbers."""

import math

import pytest
import torch
from sgemm_bi import UncoveredError, set_batch_invariant_mode
from support import assert_all_same, assert_same
from torch import nn

COUNT = 200_000


def draws(device, generator=None):
    where = {"device": device, "generator": generator}
    weights = torch.rand(5, 40, **where)
    return [
        weights,
        torch.randn(33, 7, dtype=torch.bfloat16, **where),
        torch.randint(-5, 1000, (50,), dtype=torch.int32, **where),
        torch.randint(1000, (), **where),
        torch.randperm(100, **where),
        torch.bernoulli(weights, generator=generator),
        torch.normal(weights, weights, generator=generator),
        weights.clone().exponential_(2, generator=generator),
        *(
            weights.multinomial(n, again, generator=generator)
            for n, again in ((1, False), (9, False), (90, True))
        ),
        torch.randn(9, dtype=torch.float64, **where),
        nn.init.trunc_normal_(weights.clone(), generator=generator),
    ]


def test_a_seed_a_state_and_a_generator_give_the_same_values_on_either_device(device, mode):
    state, expected = torch.manual_seed(5).get_state(), draws("cpu")
    torch.set_rng_state(state)
    assert_all_same(draws(device), expected)
    for kind in {"cpu", device}:
        generator = torch.Generator(kind).manual_seed(5)
        assert_all_same(draws(device, generator), expected)
        state = generator.get_state()
        later = draws(device, generator)
        assert_all_same(draws(device, generator.set_state(state)), later)
        assert not later[0].cpu().equal(expected[0])


def test_values_follow_the_logical_order(device, mode):
    expected = torch.randn(30, 7, device=device)
    torch.manual_seed(0)
    assert_same(torch.empty(7, 30, device=device).T.normal_(), expected)


@pytest.mark.parametrize(
    ("draw", "cdf"),
    [
        (lambda x: x.uniform_(-1, 3), lambda v: (v + 1) / 4),
        (lambda x: x.normal_(1, 2), lambda v: (1 + math.erf((v - 1) / 8**0.5)) / 2),
        (lambda x: x.exponential_(2), lambda v: 1 - math.exp(-2 * v)),
        (lambda x: x.double().uniform_(-1, 3), lambda v: (v + 1) / 4),
        (lambda x: x.double().normal_(1, 2), lambda v: (1 + math.erf((v - 1) / 8**0.5)) / 2),
        (lambda x: x.double().exponential_(2), lambda v: 1 - math.exp(-2 * v)),
        (lambda x: x.cauchy_(1, 2), lambda v: 0.5 + math.atan((v - 1) / 2) / math.pi),
        (lambda x: x.random_(0, 100000), lambda v: v / 100000),
    ],
)
def test_a_distribution_passes_kolmogorovs_test(device, draw, cdf, mode):
    values = draw(torch.empty(COUNT, device=device)).sort().values.tolist()
    assert max(abs(cdf(value) - i / COUNT) for i, value in enumerate(values)) < 1.95 / COUNT**0.5


@pytest.mark.parametrize("scale", [1, 2.0**-149, 2.0**125])
def test_sampling_follows_the_weights(device, scale, mode):
    weights = torch.tensor([0, 1, 0, 2, 5, -0.0], device=device)
    scaled = weights * scale
    for tokens in scaled.multinomial(COUNT, True), scaled.expand(COUNT, -1).multinomial(1):
        shares = tokens.flatten().bincount(minlength=6) / COUNT
        assert (shares - weights / 8).abs().max() < 0.005 and not shares[weights == 0].any()
    assert torch.randperm(1000, device=device).sort().values.tolist() == list(range(1000))


def test_dropout_keeps_its_share_and_scales_it(device, mode):
    y = torch.dropout(torch.ones(COUNT, device=device), 0.2, True)
    assert y.unique().tolist() == [0, 1.25] and abs(y.mean() - 1) < 0.005


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("p", [0, 0.1, 0.7, 1 - 2**-30, 1])
def test_dropout_in_one_kernel_is_a_draw_and_a_product(device, dtype, p, mode):
    x = torch.randn(37, 29, dtype=dtype, device=device)
    x[:4] = torch.tensor([[math.inf], [math.nan], [-0.0], [torch.finfo(dtype).max]])
    results = []
    for each in x, x.T.contiguous().T:
        torch.manual_seed(1)
        results.append((*torch.native_dropout(each, p, True), torch.get_rng_state()))
    assert_all_same(*results)
    torch.manual_seed(1)
    assert_same(results[0][1], torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p))


def test_bad_arguments_are_refused(mode):
    x = torch.zeros(3)
    for bad in (
        lambda: x.uniform_(1, 0),
        lambda: x.normal_(0, -1),
        lambda: x.bernoulli_(2),
        lambda: torch.native_dropout(x, 2, True),
        lambda: x.random_(3, 3),
        lambda: x.multinomial(1),
        lambda: x.byte().random_(300),
    ):
        with pytest.raises(RuntimeError):
            bad()
    assert not x.any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_no_draw_leaves_its_support(device, dtype, mode):
    x, limits = torch.empty(COUNT, dtype=dtype, device=device), torch.finfo(dtype)
    weights = torch.tensor(
        [0, limits.max / 4, limits.tiny * limits.eps, 0], dtype=dtype, device=device
    )
    assert weights.expand(99, -1).multinomial(2).unique(dim=0).tolist() == [[1, 2]]
    for draw in (
        lambda: x.exponential_(1e4),
        lambda: x.exponential_(1e-5),
        lambda: x.log_normal_(0, 9),
    ):
        assert draw().min() > 0 and x.isfinite().all()
    assert x.random_(257, 5000).double().min() >= 257 and x.double().max() < 5000
    assert x.uniform_().max() < 1 and x.geometric_(0.5).min() == 1 and x.cauchy_().isfinite().all()


@pytest.mark.gpu
def test_a_capture_that_began_outside_the_mode_is_reported():
    x = torch.ones(5, device="cuda")
    with (
        torch.cuda.graph(torch.cuda.CUDAGraph()),
        set_batch_invariant_mode(),
        pytest.raises(UncoveredError, match="capture"),
    ):
        torch.dropout(x + 1, 0.5, True)
