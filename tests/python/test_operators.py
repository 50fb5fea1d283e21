"""The mode's sums, functions, scatters and convolutions."""

import math

import pytest
import sgemm_bi
import torch
from sgemm_bi.torch._ops import convolution
from support import DTYPES, assert_all_same, assert_same, gradients, randn
from torch.nn import functional as F


def error(ours, exact):
    return (ours.double() - exact).square().mean().sqrt().item()


def test_a_long_sum_is_accurate(device, mode):
    total = torch.full([1 << 24], 0.1, device=device).sum().item()
    assert abs(total / (0.1 * 2**24) - 1) < 1e-6


def fold(x):
    """Along the second of three dimensions."""
    x = F.pad(x, (0, 0, 0, 2 ** x.shape[1].bit_length() - x.shape[1]))
    while x.shape[1] > 1:
        x = torch.add(*x.chunk(2, 1))
    return x


@pytest.mark.parametrize(
    "shape", [(1, 300001, 1), (2, 70001, 5), (1, 1500, 200), (1, 300, 4100), (1, 2**22 + 9, 1)]
)
def test_threads_that_share_a_sum_keep_the_tree(device, shape, mode):
    x = randn(*shape, dtype=torch.float32, device=device)
    folded, whole = fold(x), fold(x.view(1, -1, 1)).squeeze()
    threads = torch.get_num_threads()
    for count in 1, 3, 17, threads:
        torch.set_num_threads(count)
        ours = x.sum(1, True), x.mean(1, True), x.sum()
        assert_all_same(ours, (folded, folded / shape[1], whole))


@pytest.mark.parametrize("length", [1, 2, 33, 2049, 4096, 4097, 6145, 20000])
def test_a_softmaxs_gradient_keeps_the_tree(device, length, mode):
    x = randn(3, length, dtype=torch.float32, device=device, grad=True)
    y, grad = x.softmax(1), x.detach().flip(1)
    expected = (grad - fold((grad * y)[..., None])[:, 0]) * y
    assert_same(torch.autograd.grad(y, x, grad)[0], expected.detach())


@pytest.mark.parametrize("length", [4096, 1000, 7])
def test_a_constant_row_is_centred_exactly(device, length, mode):
    x = torch.full((2, length), 2.7, device=device)
    assert not F.layer_norm(x, [length], eps=1e-12).any() and not x.var(1).any()


def test_a_direct_layer_norm_has_cudas_types_and_the_layers_gradients(device, mode):
    x, weight, bias = (
        randn(*each, device=device, grad=True) for each in ((5, 3, 8), (3, 8), (3, 8))
    )
    y, mean, rstd = torch.native_layer_norm(x, [3, 8], weight, bias, 1e-5)
    assert mean.dtype == rstd.dtype == torch.float32
    layers = F.layer_norm(x, [3, 8], weight, bias)
    assert_all_same(*(gradients(each, x.detach(), x, weight, bias) for each in (y, layers)))


REDUCTIONS = {
    "sum": lambda x: x.sum(1),
    "columns": lambda x: x.mean(0),
    "var": lambda x: x.var(1),
    "norm": lambda x: x.norm(dim=1),
    "softmax": lambda x: x.softmax(1),
    "log_softmax": lambda x: x.log_softmax(1),
    "logsumexp": lambda x: x.logsumexp(1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:], eps=1e-5),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[1:], eps=1e-5),
    "cumsum": lambda x: x.cumsum(1),
}


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_is_as_accurate_as_pytorchs(name, dtype):
    x, function = randn(512, 5000, dtype=dtype, device="cuda") + 1, REDUCTIONS[name]
    exact, stock = function(x.double()), function(x)
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        ours = function(x)
    assert error(ours, exact) <= 1.25 * error(stock, exact)


@pytest.mark.parametrize("name", sorted(set(REDUCTIONS) - {"columns"}))
def test_a_row_ignores_its_batch_and_its_layout(device, name, mode):
    x, function = randn(40, 300, dtype=torch.float32, device=device), REDUCTIONS[name]
    assert_all_same((function(x)[7:8], function(x.T.contiguous().T)[7:8]), [function(x[7:8])] * 2)


def test_a_distance_ignores_its_batch_and_its_layout(device, mode):
    x, y = (randn(40, 300, dtype=torch.float32, device=device) for _ in range(2))
    for each in x, x.T.contiguous().T:
        assert_same(torch.cdist(each, y)[7:8, :1], torch.cdist(x[7:8], y[:1]))


def test_a_running_sum_ignores_what_follows(device, mode):
    x = randn(5000, dtype=torch.float32, device=device)
    for length in 1, 16, 17, 300, 4097:
        assert_same(x[:length].cumsum(0), x.cumsum(0)[:length])


def test_a_function_ignores_an_elements_place(device, mode):
    x = torch.arange(-2048, 2048, device=device) / 256
    for size in 7, 1:
        assert_same(torch.cat([F.gelu(piece) for piece in x.split(size)]), F.gelu(x))


def test_the_forms_of_a_function_agree(device, mode):
    x, y = randn(6, 1, 5, device=device).permute(2, 1, 0), randn(4, 6, device=device)
    expected = torch.div(x, y)
    assert_same(torch.div(x, y, out=x.new_empty(0)), expected)
    assert_same(torch.div(x, y, out=x.new_empty(5, 4, 12)[..., ::2]), expected)
    assert_same(torch.div(x, y, out=x.new_empty(0, dtype=torch.float32)), expected.float())
    assert_same(x.repeat(1, 4, 1).div_(y), expected)
    many = randn(*[2] * 10, device=device).permute(*range(1, 10, 2), *range(0, 10, 2))
    assert_same(many.exp(), many.flatten().exp().view(many.shape))
    for bad in lambda: x.div_(y), lambda: x.long().exp_(), lambda: x.expand(5, 4, 6).exp_():
        before = x.clone()
        with pytest.raises(RuntimeError):
            bad()
        assert_same(x, before)


def test_results_are_laid_out_as_pytorchs(device):
    x = randn(2, 3, 4, 5, device=device).permute(0, 2, 3, 1)
    pairs = (x, 2), (x[..., :1], x), (x.contiguous(), x), (x[0, 0], x), (x[:, ::2], x[0, 0, 0])
    expected = [(a / b).stride() for a, b in pairs]
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        assert [(a / b).stride() for a, b in pairs] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_cudas_plain_arithmetic_is_what_the_cpu_follows(dtype, mode):
    def work(device):
        a, b, wide = x.to(device), y.to(device), torch.tensor(0.1, device=device)
        yield from (
            a + 0.1,
            0.1 - a,
            a * 0.1,
            a.add(b, alpha=0.3),
            a.sub(0.7, alpha=0.3),
            a * wide,
            a + wide,
            wide * a,
        )
        yield from (
            a.abs().sqrt(),
            a.reciprocal(),
            a / 3,
            3 / a,
            a.double() / 3,
            a * (b * 99).long(),
            F.leaky_relu(a, 0.1),
        )
        yield from (
            *torch._foreach_add([a], [b], alpha=0.3),
            *torch._foreach_mul([a], 0.1),
            *torch._foreach_mul([a], wide),
        )
        yield from (
            *torch._foreach_add([a], 0.1),
            *torch._foreach_sqrt([a.abs()]),
            *torch._foreach_div([a], [3.0]),
        )
        yield from (
            *torch._foreach_sub([a], [b], alpha=0.3),
            F.threshold(a, 0.1, 0.3),
            F.hardtanh(a, -0.1, 0.3),
        )
        aten = torch.ops.aten
        yield from (
            (a * 0).relu(),
            aten.threshold_backward(b, a, 0.1),
            aten.hardtanh_backward(b, a, -0.1, 0.3),
        )

    x, y = (randn(100003, dtype=dtype) for _ in range(2))
    differing = [
        i
        for i, (a, b) in enumerate(zip(work("cuda"), work("cpu"), strict=True))
        if sgemm_bi.digest(a) != sgemm_bi.digest(b)
    ]
    assert not differing


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("length", [1, 100, 5000])
def test_the_signs_of_zeros_and_nans_follow_one_rule(device, dtype, length, mode):
    plus = torch.zeros(length, dtype=dtype, device=device)
    minus, both = -plus, torch.cat([-plus, plus, -plus])
    for a, b in (plus, minus), (minus, plus):
        larger = a.maximum(b), a.fmax(b), a.clamp(min=b), *torch._foreach_maximum([a], [b])
        smaller = a.minimum(b), a.fmin(b), a.clamp(max=b), a.clamp_max(-0.0)
        assert not torch.cat([*larger, a.relu(), a.clamp(0, 1), F.relu6(a)]).signbit().any()
        assert torch.cat(smaller).signbit().all()
    first = torch.zeros(3 * length, dtype=torch.int64, device=device)
    scattered = minus.scatter_reduce(0, first, both, "amin")[0]
    extremes = both.max(), both.min(), both.amax(), both.amin(), *both.aminmax(), scattered
    assert not torch.stack(extremes).signbit().any()
    nans = torch.full_like(both, torch.nan).copysign(both)
    assert nans.maximum(both).isnan().all() and not nans.fmin(both).isnan().any()
    values, order = torch.cat([nans, both]).sort()
    assert order.equal(torch.arange(6 * length, device=device).roll(3 * length))
    assert_same(values[: 3 * length], both)
    x = torch.arange(2, dtype=dtype, device=device).requires_grad_()
    assert torch.autograd.grad(-x.max(), x)[0].signbit().all()


def test_a_hot_target_is_rounded_once(device, mode):
    ones, index = (
        torch.ones(1000, 3, dtype=torch.bfloat16, device=device),
        torch.ones(1000, dtype=torch.int64, device=device),
    )
    table = ones[:2].clone().zero_().requires_grad_()
    zeros, spread = table.detach(), index[:, None].expand(-1, 3)
    results = [
        zeros.index_add(0, index, ones),
        zeros.scatter_add(0, spread, ones),
        zeros.scatter_add(0, spread.clone(), ones),
        zeros.index_put((index,), ones, True),
    ]
    for y in (
        F.embedding(index, table),
        table[index],
        table.gather(0, spread),
        table.repeat_interleave(torch.tensor([0, 1000], device=device), 0),
    ):
        results += torch.autograd.grad(y, table, ones)
    assert [each.tolist() for each in results] == [[[0] * 3, [1000] * 3]] * 8


def test_an_index_out_of_range_is_refused(mode):
    x, index = torch.zeros(3), torch.tensor([0, 3])
    for work in (
        x.index_add_,
        x.scatter_add_,
        lambda _, index, ones: x.index_put_((index,), ones, True),
    ):
        with pytest.raises((IndexError, RuntimeError)):
            work(0, index, torch.ones(2))
    assert not x.any()


@pytest.mark.parametrize("length", [8, 300, 20000])
def test_ties_go_to_the_first(device, length, mode):
    x = (torch.arange(length, device=device) % 2).bfloat16().expand(3, -1)
    assert (
        x.topk(3).indices.tolist() == x.argsort(descending=True)[:, :3].tolist() == [[1, 3, 5]] * 3
    )
    assert x.argmax(1).tolist() == x.max(1).indices.tolist() == [1] * 3 and x.argmin() == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("largest", [False, True])
def test_topk_of_a_long_row_is_the_start_of_its_sort(device, dtype, largest, mode):
    special = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, -math.nan, 1e-40])
    x = torch.cat([special.repeat(100, 1).view(-1, 2), torch.randn(4000, 2)])[torch.randperm(4350)]
    x = x.to(device, dtype)
    for k in 0, 70, 4350:
        for found, whole in zip(x.topk(k, 0, largest), x.sort(0, largest), strict=True):
            assert_same(found, whole[:k])


@pytest.mark.parametrize("shape", [(4100,), (0, 4100), (1, 4100), (3, 4100), (3, 4100, 2)])
def test_topk_takes_any_number_of_long_rows(device, shape, mode):
    x, dim = torch.randint(50, shape).to(device, torch.float32), shape.index(4100)
    for found, whole in zip(x.topk(9, dim), x.sort(dim, True), strict=True):
        assert_same(found, whole.narrow(dim, 0, 9))
        assert found.is_contiguous()


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_convolution_ignores_its_batch_and_its_workspace(
    device, transposed, groups, mode, monkeypatch
):
    def run(x, grad=None):
        y = (F.conv_transpose2d if transposed else F.conv2d)(x, weight, bias, 2, 1, groups=groups)
        return gradients(y, y.detach() if grad is None else grad, x, weight)

    x, weight, bias = (
        randn(*shape, device=device, grad=True)
        for shape in ((3, 4, 19, 9), (4, 4 // groups, 5, 3), [4])
    )
    y, dx, dweight = run(x)
    assert_all_same(run(x[1:2])[:2], (y[1:2], dx[1:2]))
    assert_all_same(run(x.contiguous(memory_format=torch.channels_last)), (y, dx, dweight))
    monkeypatch.setattr(convolution, "_WORKSPACE", 700)
    *pieces, added = run(x)
    assert_all_same(pieces, (y, dx))
    torch.testing.assert_close(added, dweight)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_a_depthwise_convolution_has_the_order_of_the_gemms(device, rank, transposed, mode):
    def run(x, weight, bias, groups):
        convolve = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
        y = convolve(x, weight, bias, stride=2, padding=1, groups=groups)
        return gradients(y, y.detach(), x, weight)

    shapes = (2, 3, *[7] * (rank - 1), 300), (3, 1, *[3] * rank), (3,)
    x, weight, bias = (
        randn(*each, dtype=torch.float32, device=device, grad=True) for each in shapes
    )
    y, dx, dweight = run(x, weight, bias, 3)
    alone = run(x[:, 1:2], weight[1:2], bias[1:2], 1)
    assert_all_same((y[:, 1:2], dx[:, 1:2]), alone[:2])
    torch.testing.assert_close(dweight[1:2], alone[2], rtol=1e-3, atol=1e-2)
