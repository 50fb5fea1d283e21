"""The implicit GEMM has the bits of GEMMs on copies of the windows, which a CPU runs."""

import random

import pytest
import torch
from sgemm_bi.torch._ops import convolution
from support import assert_all_same, gradients, randn
from torch.nn import functional

pytestmark = pytest.mark.usefixtures("mode")


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def compare(monkeypatch, device, function, *inputs):
    def both_passes(implicit_on):
        monkeypatch.setattr(convolution, "IMPLICIT_ON", implicit_on)
        leaves = [each.to(device).requires_grad_() for each in inputs]
        y = function(*leaves)
        grad = torch.arange(y.numel(), device=device).sin().to(y.dtype).view(y.shape)
        return [y, *gradients(y, channels_last(grad) if y.numel() % 3 else grad, *leaves)]

    launches, launch = [], convolution.Convolution._launch
    expected = both_passes(())
    monkeypatch.setattr(
        convolution.Convolution, "_launch", lambda *given: launches.append(1) or launch(*given)
    )
    assert_all_same(both_passes((device,)), expected)
    return len(launches)


@pytest.mark.parametrize("seed", range(24))
def test_random_shapes(monkeypatch, device, seed):
    draw, rank, transposed = random.Random(seed), 1 + seed % 3, seed % 4 == 3
    groups, channels, filters = (
        draw.choice([1, 2]),
        draw.choice([3, 16, 24]),
        draw.choice([5, 8, 72]),
    )
    taps, stride, dilation = ([draw.randint(1, most) for _ in range(rank)] for most in (3, 3, 2))
    options = {
        "stride": stride,
        "dilation": dilation,
        "groups": groups,
        "padding": [draw.randint(0, 2) for _ in taps],
    }
    dtype = draw.choice([torch.bfloat16, torch.float16])
    x = randn(
        3, groups * channels, *(draw.randint(5, 5 + 40 // rank**3) for _ in taps), dtype=dtype
    )
    weight = randn(
        *((groups * channels, filters) if transposed else (groups * filters, channels)),
        *taps,
        dtype=dtype,
    )
    x, weight = (channels_last(each) if draw.random() < 0.5 else each for each in (x, weight))
    function = getattr(functional, f"conv{'_transpose' * transposed}{rank}d")
    monkeypatch.setattr(convolution, "_WORKSPACE", draw.choice([1 << 10, 1 << 15, 1 << 26]))
    assert (
        compare(
            monkeypatch,
            device,
            lambda *given: function(*given, **options),
            x,
            weight,
            randn(groups * filters, dtype=dtype),
        )
        >= 2
    )


@pytest.mark.parametrize("rows", [3, 70, 200])
def test_pieces_of_several_segments(monkeypatch, device, rows):
    monkeypatch.setattr(convolution, "_WORKSPACE", rows * 72 * 61)
    assert (
        compare(monkeypatch, device, functional.conv2d, randn(3, 8, 77, 63), randn(8, 8, 3, 3)) == 3
    )


def test_a_tap_that_misses_adds_nothing_even_if_it_is_infinite(monkeypatch, device):
    weight = randn(8, 16, 3, 3)
    weight[0, 0, 0, 0] = torch.inf
    assert compare(monkeypatch, device, functional.conv2d, randn(2, 16, 6, 6), weight) == 3


def test_too_many_taps_at_an_edge_run_on_copies(monkeypatch, device):
    assert not compare(
        monkeypatch,
        device,
        lambda x, w: functional.conv1d(x, w, padding=3),
        randn(2, 16, 50),
        randn(8, 16, 31),
    )


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, channels_last])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_one_tap_is_a_dense_gemm(monkeypatch, device, layout, dtype):
    x, weight = layout(randn(3, 24, 4, 10, dtype=dtype)), randn(40, 24, 1, 1, dtype=dtype)
    assert compare(monkeypatch, device, functional.conv2d, x, weight) <= 2
