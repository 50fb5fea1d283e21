"""The fused layers of a decoding step have the bits of the separate calls."""

import pytest
import torch
from sgemm_bi import _c
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._ops import gated, rope  # noqa: F401 (they register their ops)
from sgemm_bi.torch._ops.decoding import Layer, Norm, mix_experts, project, rope_append, route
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
    layers = [Layer(*each) for each in layers]
    normed = ours.rms_norm(x, *norm)[0]
    first, second, third = (functional.linear(normed, *each[:2]) for each in layers)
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
    given = {"key_lengths": lengths, "block_table": pages}
    by_length = {name: torch.tensor(each, device=device).int() for name, each in given.items()}
    for places in by_length, {"slots": torch.tensor([[8, 9, 10], [15, 4, 5]], device=device)}:
        written = caches.clone()
        result = rope_append((q, k, v), norms, tables, written, **places)
        assert_all_same([result, written], [rotated_q, expected])


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (6, 3), (128, 8), (300, 16)])
def test_routing(device, experts, top_k, normalize):
    logits = drawing(device, torch.bfloat16)(6, experts)
    logits[0], logits[1], logits[2, 1:] = logits[0].round(), logits[1] * 90, -torch.inf  # with ties
    weights, indices = logits.float().softmax(-1).topk(top_k)
    weights = weights / weights.sum(-1, keepdim=True) if normalize else weights
    for dtype in DTYPES:
        assert_all_same(route(logits, top_k, normalize, dtype), [weights.to(dtype), indices])


@pytest.mark.parametrize("weights_dtype", DTYPES)
@pytest.mark.parametrize(("rows", "top_k"), [(1, 1), (3, 5), (64, 2)])
def test_experts(device, rows, top_k, weights_dtype):
    draw = drawing(device, torch.bfloat16)
    x, residual, gate_up, down = (
        draw(rows, 72),
        draw(rows, 72),
        draw(7, 80, 72) / 8,
        draw(7, 72, 40),
    )
    weights, indices = route(draw(rows, 7), top_k, True, weights_dtype)
    layers, both = zip(gate_up, down, strict=True), (Layer(gate_up), Layer(down))
    results = [
        functional.linear(ours.gated(functional.linear(x, a), None, 0, True), b) for a, b in layers
    ]
    chosen = torch.stack(results, 1).gather(1, indices[..., None].expand(-1, -1, 72))
    expected = (chosen * weights[..., None]).sum(1).to(x.dtype)
    assert_same(mix_experts(x, (weights, indices), both, 0), expected)
    assert_same(mix_experts(x, (weights, indices), both, 0, residual), expected + residual)


def test_keys_and_values_may_share_a_row_but_no_element(device):
    draw = drawing(device, torch.bfloat16)
    heads, tables, cache = draw(3, 1, 2, 1, 16), draw(2, 1, 1, 16), draw(3, 2, 4, 32)
    slots = torch.tensor([5], device=device)
    rope_append(heads, [None] * 2, tables, cache.chunk(2, 3), slots=slots)
    assert_same(cache[1, :, 1, 16:], heads[2, 0, :, 0])
    with pytest.raises(ValueError, match="overlaps k_cache"):
        rope_append(heads, [None] * 2, tables, (cache[..., :16], cache[..., 15:31]), slots=slots)
