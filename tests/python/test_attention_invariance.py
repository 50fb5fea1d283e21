"""A sequence's attention has the same bits however it is laid out or cut up."""

import itertools

import pytest
import torch
from attention_reference import assert_near, exact_attention
from sgemm_bi import set_batch_invariant_mode
from sgemm_bi.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from support import DTYPES, assert_all_same, assert_same, gradients, randn
from torch.nn import functional as F

# Either side of the edges of blocks and of segments.
EDGES = [edge + side for edge in (64, 128, 256, 1024, 2048) for side in (-1, 0, 1)]
KINDS = [(torch.bfloat16, 16), (torch.float16, 136), (torch.float32, 16)]


def sequence(length, dtype, head_dim, device, heads=2):
    return [
        randn(1, length, n, head_dim, dtype=dtype, device=device, grad=True) for n in (heads, 1, 1)
    ]


def through_slices(out, grad, leaves):
    """Autograd adds up the gradients of slices, which turns -0 into +0."""
    return [item + 0.0 for item in gradients(out, grad, *leaves)]


def sdpa(q, k, v, mask=None, **options):
    by_head = (item.transpose(1, 2) for item in (q, k, v))
    with set_batch_invariant_mode(strict=True):
        return F.scaled_dot_product_attention(*by_head, mask, enable_gqa=True, **options).transpose(
            1, 2
        )


@pytest.mark.parametrize(("dtype", "head_dim"), KINDS)
@pytest.mark.parametrize("window", [-1, 200])
@torch.no_grad()
def test_prefill_chunks_and_paged_decoding_agree(device, dtype, head_dim, window):
    q, k, v = sequence(EDGES[-1], dtype, head_dim, device)
    options = {"causal": True, "window_size": (window, 0), "sinks": torch.randn(2, device=device)}
    whole = flash_attn_func(q, k, v, **options)[0]
    table = torch.randperm(44, device=device).int()[None]
    pools = [k.new_full((44, 48, 1, head_dim), torch.nan) for _ in range(2)]
    for start, end in itertools.pairwise([0, *EDGES]):
        own = [item[:, start:end] for item in (q, k, v)]
        out = flash_attn_with_kvcache(
            own[0], *pools, *own[1:], cache_seqlens=start, block_table=table, **options
        )
        assert_same(out[0], whole[start:end])
    lengths = torch.tensor(EDGES, device=device).int()
    last = q[0, lengths - 1, None]
    out = flash_attn_with_kvcache(
        last, *pools, cache_seqlens=lengths, block_table=table.expand(15, -1), **options
    )
    assert_same(out[:, 0], whole[lengths - 1])
    caches = [
        torch.cat([item[:, :5] * torch.nan, item], 1).expand(15, -1, -1, -1) for item in (k, v)
    ]
    out = flash_attn_with_kvcache(
        last, *caches, cache_seqlens=lengths + 5, cache_leftpad=0 * lengths + 5, **options
    )
    assert_same(out[:, 0], whole[lengths - 1])


@pytest.mark.parametrize(("dtype", "head_dim"), KINDS)
def test_packed_sequences_equal_each_alone_in_both_passes(device, dtype, head_dim):
    lengths = [21, 179, 0, 63, 129, 1025]
    bounds = [0, *itertools.accumulate(lengths)]
    leaves = sequence(bounds[-1], dtype, head_dim, device)
    grad, starts = torch.randn_like(leaves[0]), torch.tensor(bounds, device=device).int()
    pieces = [
        flash_attn_func(*(leaf[:, start:end] for leaf in leaves), causal=True)
        for start, end in itertools.pairwise(bounds)
    ]
    expected = through_slices(torch.cat(pieces, 1), grad, leaves)
    packed = flash_attn_varlen_func(
        *(leaf[0] for leaf in leaves), starts, starts, 1025, 1025, causal=True
    )
    assert_all_same(through_slices(packed[None], grad, leaves), expected)
    mask = torch.block_diag(*(torch.ones(n, n, dtype=torch.bool) for n in lengths)).tril()
    assert_all_same(through_slices(sdpa(*leaves, mask.to(device)), grad, leaves), expected)


@pytest.mark.parametrize(("dtype", "head_dim"), KINDS)
@pytest.mark.parametrize("padding", [False, -torch.inf, -1e4, -1e9])
@pytest.mark.parametrize("causal", [False, True])
def test_padding_on_either_side_changes_nothing_in_both_passes(
    device, dtype, head_dim, padding, causal
):
    leaves = sequence(5 + 300 + 9, dtype, head_dim, device)
    real, grad = slice(5, 305), randn(1, 300, 2, head_dim, dtype=dtype, device=device)
    mask = torch.full((314, 314), padding, device=device)
    mask[:, real] = padding is False
    if causal:
        mask[torch.ones_like(mask, dtype=torch.bool).triu(1)] = padding
    alone = sdpa(*(leaf[:, real] for leaf in leaves), is_causal=causal)
    padded = sdpa(*leaves, mask)[:, real]
    assert_all_same(*(through_slices(out, grad, leaves) for out in (padded, alone)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(1, 2, 70, 70), (3, 1, 70, 70), (70,)])
def test_a_bias_has_its_gradient(device, dtype, shape):
    leaves = [randn(3, 70, 2, 24, dtype=dtype, device=device, grad=True) for _ in range(3)]
    leaves.append(randn(*shape, dtype=dtype, device=device, grad=True))
    grad, wide = (
        torch.randn_like(leaves[0]),
        [leaf.detach().double().requires_grad_() for leaf in leaves],
    )
    exact = gradients(exact_attention(*wide[:3], True, bias=wide[3]), grad.double(), *wide)
    assert_near(gradients(sdpa(*leaves, is_causal=True), grad, *leaves), exact, dtype)


def test_a_shared_masks_gradient_is_the_modes_sum_of_its_terms(device, mode):
    leaves = [randn(300, 3, 1, 8, dtype=torch.float32, device=device) for _ in range(3)]
    shared = randn(3, 3, dtype=torch.float32, device=device, grad=True)
    own = shared.detach().repeat(300, 1, 1, 1).requires_grad_()
    total, terms = (gradients(sdpa(*leaves, mask), leaves[0], mask)[1] for mask in (shared, own))
    assert_same(total, terms.sum(0)[0])


def test_the_sinks_gradient_is_the_modes_sum_of_its_terms(device, mode):
    q, k, v = (randn(700, 1, 1, 8, dtype=torch.float32, device=device) for _ in range(3))
    shared = randn(1, dtype=torch.float32, device=device, grad=True)
    own = shared.detach().repeat(700).requires_grad_()
    total = gradients(flash_attn_func(q, k, v, sinks=shared), q, shared)[1]
    q, k, v = (each.transpose(0, 2) for each in (q, k, v))  # a head for each sequence
    terms = gradients(flash_attn_func(q, k, v, sinks=own), q, own)[1]
    assert_same(total, terms.sum(0, True))
