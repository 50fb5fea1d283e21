"""What stock PyTorch accepts, the mode accepts or reports."""

import itertools

import pytest
import sgemm_bi
import torch
from sgemm_bi import set_batch_invariant_mode
from support import DTYPES, assert_same, randn
from torch.nn import functional as F

attention = F.scaled_dot_product_attention


def whole(*shape, device, dtype=torch.float32):
    """Small whole numbers, whose sums are exact in any order."""
    return torch.randint(-3, 4, shape).to(device, dtype)


def beside_stock(call, *args, **kwargs):
    expected = call(*args, **kwargs)
    with set_batch_invariant_mode(strict=True):
        return call(*args, **kwargs), expected


def strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def test_linear_takes_every_shape_that_pytorchs_takes(device):
    inputs = [(4,), (2, 4), (2, 5, 4), (1, 1, 4), (0, 4), (2, 0, 4)]
    biases = [(), (1,), (3,), (1, 3), (2, 3), (2, 1), (1, 1, 3), (5, 3), (2, 5, 3), (1, 1)]
    accepted = 0
    for shapes in itertools.product(inputs, [(3, 4), (4,), (1, 4)], biases):
        args = [whole(*shape, device=device) for shape in shapes]
        try:
            F.linear(*args)
        except RuntimeError:
            continue
        accepted += 1
        torch.testing.assert_close(*beside_stock(F.linear, *args), rtol=0, atol=0, msg=str(shapes))
    assert accepted > 40


@pytest.mark.parametrize("scale", [1 + 0j, True, 2**62, float("inf")])
@pytest.mark.parametrize("name", ["alpha", "beta"])
def test_scales_of_any_kind(device, name, scale):
    args = [torch.ones(shape, device=device) for shape in ((3,), (2, 4), (4, 3))]
    torch.testing.assert_close(*beside_stock(torch.addmm, *args, **{name: scale}))


@pytest.mark.parametrize("scale", [1j, 1e39])
def test_a_scale_that_pytorch_refuses_is_refused(mode, scale):
    with pytest.raises(RuntimeError, match=r"alpha is .*float32"):
        torch.addmm(*[torch.ones(2, 2)] * 3, alpha=scale)


def test_addmv_casts_its_addend(device, mode):
    c, a = whole(2, device=device), whole(2, 4, device=device)
    assert_same(torch.addmv(c.double(), a, a[0]), torch.addmv(c, a, a[0]))


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda x: F.rms_norm(x, [8], x[0, 0, 0].double()), "rms_norm.*float64"),
        (lambda x: attention(x, x, x, scale=1e39), "attention.*beyond float32"),
        (lambda x: F.rms_norm(x, [8], eps=1e39), "rms_norm.*beyond float32"),
        (lambda x: F.linear(x.mT, x[0, 0, :, :3], x[0, 0, 0, :3].half()), "linear.*float16"),
    ],
)
@pytest.mark.filterwarnings("ignore:Mismatch dtype")
def test_what_only_pytorch_can_run_is_reported(device, call, reason):
    x = whole(1, 2, 3, 8, device=device)
    try:
        expected = call(x)
    except RuntimeError:  # as some are on a GPU
        with set_batch_invariant_mode(strict=False), pytest.raises(RuntimeError):
            call(x)
        return
    with (
        set_batch_invariant_mode(strict=False),
        pytest.warns(sgemm_bi.UncoveredWarning, match=reason),
    ):
        torch.testing.assert_close(call(x), expected, equal_nan=True)
    with set_batch_invariant_mode(strict=True), pytest.raises(sgemm_bi.UncoveredError):
        call(x)


@pytest.mark.skipif(not hasattr(torch.Tensor, "names"), reason="this PyTorch has no named tensors")
@pytest.mark.filterwarnings("ignore:Named tensors")
@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.sum("C"),
        lambda x: x.mean("N", True),
        lambda x: torch.mm(x, x.rename(N="O").t()),
        lambda x: F.linear(x, x.rename(None), x.rename(None)[:, 0]),
    ],
)
def test_named_tensors_keep_their_names_and_are_reported(device, call):
    with pytest.warns(sgemm_bi.UncoveredWarning, match="named tensors"):
        actual, expected = beside_stock(call, whole(2, 4, device=device).refine_names("N", "C"))
    assert actual.names == expected.names
    assert_same(actual.rename(None), expected.rename(None))


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_attention_has_pytorchs_strides(device, dtype):
    mask, calls = torch.ones(5, 5, dtype=torch.bool, device=device), []
    for order in itertools.permutations(range(4)):
        q = torch.empty_permuted((2, 4, 5, 8), order, device=device, dtype=dtype).normal_()
        calls += [
            ((q, q, q), {}),
            ((q, q, q, mask), {}),
            ((q, q[:, :2], q[:, :2]), {"enable_gqa": True, "is_causal": True}),
            ((q, q, q[..., :4]), {}),
            ((q, q[:1], q[:1]), {}),
            ((q[0], q[0], q[0]), {}),
            ((q[:, :, :1], q, q), {}),
        ]
    results = beside_stock(lambda: [attention(*args, **options) for args, options in calls])
    for (args, _), actual, expected in zip(calls, *results, strict=True):
        assert strides(actual) == strides(expected), [(a.shape, a.stride()) for a in args]
        torch.testing.assert_close(actual, expected, rtol=0.03, atol=0.03)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_attention_has_them_too(device, mode, dynamic):
    def merged(q):
        return attention(q, q, q).view(-1, *q.shape[2:])

    q = randn(2, 3, 5, 8, device=device)
    compiled = torch.compile(merged, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    assert_same(compiled(q), merged(q))


@pytest.mark.parametrize("heads", [(4, 2, 4), (4, 4, 2), (6, 2, 3), (4, 1, 2)])
def test_keys_and_values_may_have_different_heads(device, heads):
    inputs = [randn(2, n, 5, 8, dtype=torch.float32, device=device, grad=True) for n in heads]

    def both_passes():
        out = attention(*inputs, enable_gqa=True)
        return out, *torch.autograd.grad(out.square().sum(), inputs)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.testing.assert_close(*beside_stock(both_passes), rtol=1e-4, atol=1e-4)


def test_a_second_derivative_of_attention_names_the_limit(device, mode):
    q = randn(1, 2, 5, 8, dtype=torch.float32, device=device, grad=True)
    (grad,) = torch.autograd.grad(attention(q, q, q).square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="attention has no second derivative"):
        grad.sum().backward()


@pytest.mark.parametrize("dtype", DTYPES)
def test_adding_nothing_in_place_keeps_every_byte(device, mode, dtype):
    bits = {torch.float32: 0x7FC12345, torch.bfloat16: 0x7FC3, torch.float16: 0x7E03}[dtype]
    integer = torch.int32 if dtype == torch.float32 else torch.int16
    nans = torch.full((8, 8), bits, dtype=integer, device=device).view(dtype)
    a = torch.ones(8, 8, dtype=dtype, device=device)
    for change in (
        lambda c: c.addmm_(a, a, alpha=0),
        lambda c: c.T.addmm_(a, a, alpha=0),
        lambda c: c.addmm_(a[:, :0], a[:0]),
        lambda c: c[:, 0].addmv_(a, a[0], alpha=0),
        lambda c: c[None].baddbmm_(a[None], a[None], alpha=0),
        lambda c: c.addbmm_(a[None], a[None], alpha=0),
    ):
        c = nans.clone()
        change(c)
        assert_same(c, nans)
    # Anything that is written has the contract's one NaN.
    written = torch.addmm(nans, a, a, alpha=0).view(integer)
    assert written.unique().tolist() == [torch.iinfo(integer).max]
