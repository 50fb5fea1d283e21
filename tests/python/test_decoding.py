"""The fused layers of a decoding step have the bits of the separate calls."""

import pytest
import torch
from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._ops.decoding import Norm, project, rope_append
from support import assert_all_same, assert_same
from torch.nn import functional

pytestmark = pytest.mark.usefixtures("mode")
ours = torch.ops.sgemm_bi


def drawing(device, dtype):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape).to(device, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("rows", "k"), [(1, 8), (1, 1032), (2, 4104), (17, 264), (70, 128)])
def test_projections(device, dtype, rows, k):
    draw = drawing(device, dtype)
    x, residual, norm = draw(rows, k), draw(rows, 104), Norm(draw(k), 1e-5, DTYPES[dtype])
    layers = [(draw(104, k) / 16, draw(104)), (draw(104, k) / 16, None), (draw(8, k), draw(8))]
    normed = ours.rms_norm(x, *norm)[0]
    first, second, third = (functional.linear(normed, *each) for each in layers)
    assert_all_same(project(x, layers, norm), [first, second, third])
    assert_same(project(normed, layers[:1], residual=residual)[0], first + residual)
    for activation in range(4):
        expected = ours.gated(first, second, activation, False)
        assert_same(project(x, layers[:2], norm, activation)[0], expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("head_dim", "rotary_dim"), [(16, 16), (96, 32), (128, 128), (256, 64)])
def test_rotating_and_caching(device, dtype, head_dim, rotary_dim):
    draw = drawing(device, dtype)
    q, k, v = (draw(2, count, 3, head_dim) for count in (4, 2, 2))
    norms, tables = [Norm(draw(head_dim), 1e-6, _c.F32) for _ in "qk"], draw(2, 2, 3, rotary_dim)
    caches = draw(2, 4, 2, 4, head_dim)
    lengths, pages = [0, 3], [[2, 0], [3, 1]]
    normed = (ours.rms_norm(each, *norm)[0] for each, norm in zip((q, k), norms, strict=True))
    rotated_q, rotated_k = ours.rope(*normed, *tables, dtype, False)
    expected = caches.clone()
    for row, length in enumerate(lengths):
        for i in range(3):
            page, place = divmod(length + i, 4)
            expected[:, pages[row][page], :, place] = torch.stack([rotated_k, v])[:, row, :, i]
    places = (torch.tensor(each, dtype=torch.int32, device=device) for each in (lengths, pages))
    assert_all_same(
        [rope_append((q, k, v), norms, tables, caches, *places), caches], [rotated_q, expected]
    )
