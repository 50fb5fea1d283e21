"""Operators of ordinary programs: close to float64, alike in any batch, and on both devices."""

import copy
import math

import numpy as np
import pytest
import sgemm_bi
import torch
from sgemm_bi.torch._ops import recurrent
from support import DTYPES, assert_all_same, assert_same, randn, run_python
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._pytree import tree_leaves


def definite(x):
    return x @ x.mT / x.shape[-1] + torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)


def resize(mode, **options):
    return lambda x: F.interpolate(x, mode=mode, **options)


def sampled(mode, padding, corners):
    return lambda x, grid: F.grid_sample(x, grid, mode, padding, corners)


def bag(mode):
    def run(table):
        index = torch.arange(table.numel() // 8, device=table.device).view(-1, 5) % 5
        index = index + 10 * torch.arange(len(table), device=table.device)[:, None].repeat(
            1, 2
        ).view(-1, 1)
        return F.embedding_bag(index, table.flatten(0, 1), mode=mode).view(len(table), -1)

    return run


def spectrum(x):
    window = torch.hann_window(40, dtype=x.dtype, device=x.device)
    return torch.stft(x, 40, 16, window=window, return_complex=True).abs() ** 2


def rotated(x, angles):
    turned = torch.view_as_complex(x) * (torch.polar(torch.ones_like(angles), angles) * 1.1)
    return torch.view_as_real(turned)


IMAGE, SQUARE = (3, 14, 11), (70, 70)
# Each takes a batch of tensors of these shapes.
CALLS = {
    "nearest": (resize("nearest", scale_factor=2.3), IMAGE),
    "nearest-exact": (resize("nearest-exact", size=(9, 30)), IMAGE),
    "doubled": (resize("nearest", scale_factor=2), IMAGE),
    "linear": (resize("linear", size=33, align_corners=True), (3, 14)),
    "bilinear": (resize("bilinear", scale_factor=1.7), IMAGE),
    "trilinear": (resize("trilinear", size=(2, 20, 7)), (2, *IMAGE)),
    "bicubic": (resize("bicubic", size=(37, 5)), IMAGE),
    "smooth bilinear": (resize("bilinear", size=(5, 19), antialias=True), IMAGE),
    "smooth bicubic": (resize("bicubic", size=(4, 6), antialias=True), IMAGE),
    "channels last": (lambda x: resize("bicubic", size=9)(x.movedim(-1, 1)), IMAGE),
    "average": (lambda x: F.avg_pool2d(x, 3, 2, 1, True, False), IMAGE),
    "divisor": (lambda x: F.avg_pool3d(x, (1, 2, 3), divisor_override=5), (2, *IMAGE)),
    "adaptive": (lambda x: F.adaptive_avg_pool2d(x, (5, 17)), IMAGE),
    "reflect": (lambda x: F.pad(x, (3, -1, 5, 2), "reflect"), IMAGE),
    "replicate": (lambda x: F.pad(x, (3, 12, -2, 2), "replicate"), IMAGE),
    **{
        f"grid {mode} {padding}": (sampled(mode, padding, corners), IMAGE, (5, 6, 2))
        for mode in ("bilinear", "bicubic")
        for padding, corners in (("zeros", False), ("border", True), ("reflection", False))
    },
    "grid of volumes": (sampled("bilinear", "reflection", True), (2, *IMAGE), (2, 3, 4, 3)),
    "cholesky": (lambda x: torch.linalg.cholesky(definite(x)), SQUARE),
    "qr": (lambda x: torch.linalg.qr(definite(x)).Q, SQUARE),
    "solve": (lambda a, b: torch.linalg.solve(definite(a).flip(-1), b), SQUARE, (70, 3)),
    "inverse": (lambda a: torch.linalg.inv(definite(a).roll(5, -2)), SQUARE),
    "slogdet": (lambda a: definite(a).logdet(), SQUARE),
    "triangular": (
        lambda a, b: torch.linalg.solve_triangular(definite(a), b, upper=True, left=False),
        SQUARE,
        (40, 70),
    ),
    "prod": (lambda x: (1 + x / 64).prod(1), (1100, 2)),
    "cumprod": (lambda x: (1 + x / 64).cumprod(1), (1100,)),
    "moments": (lambda x: x.std(1) + x.mean(1) + x.norm(dim=1) + x.cumsum(1)[:, 1024], (1100,)),
    "median": (lambda x: x.median(1).values + x.kthvalue(3, 1).values, (40,)),
    "bag sum": (bag("sum"), (10, 8)),
    "bag mean": (bag("mean"), (10, 8)),
    "bag max": (bag("max"), (10, 8)),
    "stft": (spectrum, (200,)),
    "fft": (lambda x: torch.fft.irfft2(torch.fft.rfft2(x) * 0.5j), (6, 10)),
    "complex rope": (rotated, (5, 8, 2), (1, 8)),
    "angles": (
        lambda x, y: x.atan2(y) + (x / 9).asin() + (y / 9).acos() + (x / 9).atanh(),
        (99,),
        (99,),
    ),
    "gammas": (
        lambda x: (x.exp().lgamma() + x.exp().digamma()).logaddexp((x / 99 + 0.5).logit()),
        (99,),
    ),
}


def outcome(function, inputs):
    leaves = [each.detach().requires_grad_() for each in inputs]
    y = function(*leaves)
    grad = (torch.arange(y[0].numel(), device=y.device) % 5 - 2).view(y[0].shape).expand(y.shape)
    return y.detach(), *torch.autograd.grad(y, leaves, grad.to(y.dtype))


@pytest.mark.parametrize("name", CALLS)
def test_a_call_and_its_gradients(device, name):
    function, *shapes = CALLS[name]
    inputs = [torch.randn(3, *shape) for shape in shapes]
    exact = outcome(function, [each.double() for each in inputs])
    with sgemm_bi.set_batch_invariant_mode():
        for dtype, error in (torch.float32, 2e-5), (torch.float64, 1e-11):
            results = outcome(function, [each.to(device, dtype) for each in inputs])
            assert_all_same(results, outcome(function, [each.to(dtype) for each in inputs]))
            alone = outcome(function, [each[1:2].to(device, dtype) for each in inputs])
            assert_all_same([each[1:2] for each in results], alone)
            for ours, theirs in zip(results, exact, strict=True):
                assert (ours.cpu() - theirs).abs().max() <= error * theirs.abs().max()


def test_compiled_calls_have_the_eager_bits(device, mode):
    lstm = nn.LSTM(11, 4, device=device)

    def work(*inputs):
        names = (
            "nearest",
            "bilinear",
            "bicubic",
            "smooth bilinear",
            "average",
            "adaptive",
            "reflect",
            "channels last",
        )
        others = (
            lambda x: x.double().exp().sum(-1).float(),
            lambda x: x.median(1).values % 0.3,
            lambda x: lstm(x[:, 0])[0],
            lambda x: F.grid_sample(x, x[..., :2], align_corners=False),
            lambda x: bag("mean")(x.flatten(1)[:, :80].unflatten(1, (10, 8))),
        )
        functions = *(CALLS[name][0] for name in names), *others
        return torch.cat([f(x).flatten(1) for f, x in zip(functions, inputs, strict=True)], 1)

    inputs = list(torch.randn(13, 2, *IMAGE, device=device))
    ours, expected = outcome(torch.compile(work), inputs), outcome(work, inputs)
    assert [i for i, each in enumerate(ours) if not each.equal(expected[i])] == []
    with pytest.raises(RuntimeError, match="a gradient in compiled code"):
        outcome(torch.compile(lambda x: x.prod(1)), inputs[:1])


@pytest.mark.parametrize("kind", ["bilinear", "bicubic"])
def test_bytes_are_resized_as_pytorch_resizes_them(device, kind):
    image = torch.randint(256, (2, 3, 50, 37), dtype=torch.uint8)
    calls = [resize(kind, size=size, antialias=True) for size in ((22, 22), (50, 99))]
    expected = [call(image) for call in calls]
    with sgemm_bi.set_batch_invariant_mode():
        assert_all_same([call(image.to(device)) for call in calls], expected)


def test_nearest_takes_cudas_pixels_and_keeps_their_bits(device, mode):
    x = -torch.arange(14.0, device=device).expand(1, 1, 14, 14)
    row = F.interpolate(x, scale_factor=2.07)[0, 0, 0]
    assert_same(row, -torch.tensor([float(math.floor(i / 2.07)) for i in range(28)]))


RECURRENT = {
    "lstm": lambda: nn.LSTM(5, 7, 2, batch_first=True, bidirectional=True),
    "projected": lambda: nn.LSTM(5, 7, batch_first=True, proj_size=3, bias=False),
    "gru": lambda: nn.GRU(5, 7, 2, batch_first=True, bidirectional=True),
    "rnn": lambda: nn.RNN(5, 7, batch_first=True),
    "lstm cell": lambda: nn.LSTMCell(5, 7),
    "gru cell": lambda: nn.GRUCell(5, 7),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(6, 4, 3), dim=2),
}


@pytest.mark.parametrize("name", RECURRENT)
def test_a_layer_and_its_gradients(device, name):
    layer, x = RECURRENT[name](), torch.randn(3, 6, 5)

    def results(device, dtype):
        twin, given = copy.deepcopy(layer).to(device, dtype), x.to(device, dtype)
        outputs = tree_leaves(twin(given[:, 0] if "cell" in name else given))
        if isinstance(twin, nn.RNNBase):
            packed, last = twin(pack_padded_sequence(given, [2, 6, 4], True, False))
            outputs += [packed.data, *tree_leaves(last)]
        loss = sum(each.square().sum() for each in outputs)
        return [*outputs, *torch.autograd.grad(loss, list(twin.parameters()))]

    exact = results("cpu", torch.float64)
    with sgemm_bi.set_batch_invariant_mode():
        ours = results(device, torch.float32)
        assert_all_same(ours, results("cpu", torch.float32))
    torch.testing.assert_close(
        ours, exact, check_device=False, check_dtype=False, atol=2e-5, rtol=1e-5
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["lstm", "projected", "gru"])
def test_fused_gates_have_the_bits_of_the_separate_operators(
    device, mode, monkeypatch, name, dtype
):
    layer, x = (
        RECURRENT[name]().to(device, dtype),
        randn(3, 6, 5, dtype=dtype, device=device, grad=True),
    )

    def results():
        packed, last = layer(pack_padded_sequence(x, [2, 6, 4], True, False))
        outputs, leaves = [packed.data, *tree_leaves(last)], [x, *layer.parameters()]
        loss = sum(each.square().sum() for each in outputs)
        first = torch.autograd.grad(loss, leaves, retain_graph=True)
        of_last = torch.autograd.grad(outputs[-1].sum(), x, retain_graph=True)
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return [*outputs, *first, *of_last, slope], torch.autograd.grad(slope.sum(), x)

    fused, second = results()
    monkeypatch.setattr(recurrent, "DTYPES", ())
    expected, other = results()
    assert_all_same(fused, expected)
    torch.testing.assert_close(second, other, atol=8 * torch.finfo(dtype).eps, rtol=0.05)


@pytest.mark.parametrize("kind", ["sum", "mean", "max"])
def test_bags_with_padding_weights_and_no_terms(device, kind):
    index, offsets = torch.tensor([4, 2, 2, 0, 1, 1, 3, 2]), torch.tensor([0, 3, 3, 7, 8])

    def work(table, weights):
        given = (each.to(table.device, torch.int32) for each in (index, offsets))
        options = {"per_sample_weights": weights} if kind == "sum" else {}
        y = F.embedding_bag(
            next(given),
            table,
            next(given),
            mode=kind,
            include_last_offset=True,
            padding_idx=-3,
            **options,
        )
        return y + 0 * weights.sum()

    inputs = torch.randn(5, 300), torch.randn(8)
    exact = outcome(work, [each.double() for each in inputs])
    with sgemm_bi.set_batch_invariant_mode():
        ours = outcome(work, [each.to(device) for each in inputs])
        assert_all_same(ours, outcome(work, inputs))
    torch.testing.assert_close(
        ours, exact, check_device=False, check_dtype=False, atol=2e-5, rtol=1e-5
    )


BAD_BAG = """
import sgemm_bi, torch
index, offsets, table = (torch.tensor(each, device="{}") for each in ({}, {}, [[1.0], [2.0]]))
with sgemm_bi.set_batch_invariant_mode():
    torch.nn.functional.embedding_bag(index, table, offsets).tolist()
"""


@pytest.mark.parametrize(
    ("index", "offsets", "words"),
    [([0, 2], [0], "rows of the table"), ([0, 1], [0, 3], "must ascend")],
)
def test_a_bag_that_does_not_fit_is_refused(device, index, offsets, words):
    with pytest.raises((RuntimeError, AssertionError), match=words):
        (exec if device == "cpu" else run_python)(BAD_BAG.format(device, index, offsets))


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_rank_takes_the_first_of_equal_values(device, mode, deterministic):
    x = torch.tensor([[3, -0.0, 0, -1, 0, 5], [1, math.nan, 2, -math.nan, 2, 0]], device=device)
    torch.use_deterministic_algorithms(deterministic)
    try:
        found = x.median(1), x.nanmedian(1), x.kthvalue(4, 1), x.kthvalue(6, 1)
        assert_same(x[0].median(), x[0, 1])
    finally:
        torch.use_deterministic_algorithms(False)
    assert [each.indices.tolist() for each in found] == [[1, 1], [1, 0], [1, 2], [5, 1]]
    for values, indices in found:
        assert_same(values, x.gather(1, indices[:, None])[:, 0])


@pytest.mark.parametrize("dtype", [torch.complex64, torch.complex128])
def test_complex_factors_commute(device, mode, dtype):
    a, b = torch.view_as_complex(torch.randn(2, 37, 9, 2, dtype=dtype.to_real())).to(device)
    assert_same(a * b[0], b[0] * a)
    assert_same(a.T * (0.3 - 2j), a.cpu().T * torch.tensor(0.3 - 2j, dtype=dtype))
    assert not (a * a.conj()).imag.any()


SPECIAL = [
    0.0,
    -0.0,
    1,
    -1,
    2,
    -3,
    0.5,
    10,
    1000,
    5e-324,
    1e-310,
    1e308,
    math.inf,
    -math.inf,
    math.nan,
]
# The largest error in units of the last place, beside PyTorch's own, which has some too.
FUNCTIONS = {
    **dict.fromkeys("exp log log2 log10 log1p sin cos sqrt".split(), 2),  # noqa: SIM905
    **dict.fromkeys("expm1 tan tanh sinh asinh acosh atanh asin acos atan sigmoid".split(), 5),  # noqa: SIM905
    **{"atan2": 5, "hypot": 2, "pow": 16, "fmod": 0, "remainder": 0},
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_in_float64(device, name):
    wide = torch.randint(-(2**63), 2**63 - 1, (3000,)).view(torch.float64)
    x = torch.cat(
        [wide, *(torch.randn(2000, dtype=torch.float64) * each for each in (0.5, 4, 200))]
    )
    special, reference = torch.tensor(SPECIAL, dtype=torch.float64), getattr(np, name, None)
    inputs = [torch.cat([x, special.repeat(len(special))])]
    if name in ("atan2", "hypot", "pow", "fmod", "remainder"):
        inputs.append(torch.cat([x.roll(1), special.repeat_interleave(len(special))]))
    exact = (
        torch.from_numpy(reference(*(each.numpy() for each in inputs)))
        if reference
        else getattr(torch, name)(*inputs)
    )
    with sgemm_bi.set_batch_invariant_mode():
        ours = getattr(torch, name)(*(each.to(device) for each in inputs))
        assert_same(
            *(y.masked_fill(y != y, math.nan) for y in (ours, getattr(torch, name)(*inputs)))
        )
    error = FUNCTIONS[name] * 2**-52
    torch.testing.assert_close(
        ours.cpu(), exact, rtol=error, atol=1e-307 * bool(error), equal_nan=True
    )


def test_the_gamma_functions_and_exact_powers(device):
    x = torch.cat([torch.randn(5000, dtype=torch.float64) * 9, torch.logspace(-9, 9, 99).double()])
    calls = torch.lgamma, torch.digamma, lambda x: x.polygamma(1)
    exact = [call(x) for call in calls]
    with sgemm_bi.set_batch_invariant_mode():
        ours = [call(x.to(device)).cpu() for call in calls]
        powers = 10 ** torch.arange(23, dtype=torch.float64, device=device)
        assert powers.tolist() == [float(10**i) for i in range(23)]
        assert powers.log10().tolist() == list(range(23))
    for mine, theirs, error in zip(ours, exact, (1e-13, 1e-10, 1e-7), strict=True):  # PyTorch's
        torch.testing.assert_close(mine, theirs, rtol=error, atol=error)


def test_divisions_rounding_and_counts(device):
    x, index = torch.randn(500) * 9, torch.randint(7, (500,))

    def work(x, index):
        divided = x % 0.7, x.fmod(-2), x // 0.3, x.div(0.7, rounding_mode="trunc")
        counted = (
            index.bincount(x),
            index.bincount(x.double()),
            index[:9].add(1).prod(dtype=x.dtype),
        )
        return *divided, x.round(decimals=2), x.round(decimals=-1), *counted

    expected = work(x, index)
    with sgemm_bi.set_batch_invariant_mode():
        ours = work(x.to(device), index.to(device))
        assert_all_same(ours, work(x, index))
    assert_all_same(ours[:6], expected[:6])
    torch.testing.assert_close(ours, expected, check_device=False, rtol=1e-5, atol=1e-4)


def test_a_matrix_without_a_factor_is_refused(device, mode):
    singular = torch.tensor([[1.0, 2], [2, 4]], device=device)
    for call in torch.linalg.cholesky, torch.linalg.inv, lambda a: torch.linalg.solve(a, a[0]):
        with pytest.raises(torch.linalg.LinAlgError):
            call(singular)
    assert singular.det() == 0
