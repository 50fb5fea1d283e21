"""sgemm_bi.flash_attn against f64."""

import itertools

import pytest
import sgemm_bi
import torch
from attention_reference import assert_near, error, exact_attention
from sgemm_bi.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from sgemm_bi.torch._ops.attention import Arrays, Inputs, Options, attend
from support import DTYPES, assert_all_same, assert_same, gradients, randn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

LENGTHS = [(1, 147), (113, 203), (128, 217), (211, 113), (256, 128), (3, 1025)]
HEAD_DIMS = [
    (32, 32),
    (59, 59),
    (64, 64),
    (111, 111),
    (128, 128),
    (192, 128),
    (256, 256),
    (512, 264),
]


def inputs(queries, keys, dims, dtype, device, heads=(4, 2), batch=2):
    shapes = (queries, heads[0], dims[0]), (keys, heads[1], dims[0]), (keys, heads[1], dims[1])
    return [randn(batch, *shape, dtype=dtype, device=device, grad=True) for shape in shapes]


def beside_exact(call, reference, leaves):
    out = call(*leaves)
    grad = torch.randn_like(out)
    wide = [leaf.detach().double().requires_grad_() for leaf in leaves]
    return gradients(out, grad, *leaves), gradients(reference(*wide), grad.double(), *wide)


# Every combination of the options, with the shapes in turn.
OPTIONS = list(itertools.product(*[[False, True]] * 5))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("index", range(len(OPTIONS)))
def test_both_passes_with_every_option(device, dtype, index):
    (causal, local, capped, alibi, sinks), turn = OPTIONS[index], index + 3 * DTYPES.index(dtype)
    heads = [(2, 2), (4, 2), (3, 1)][turn % 3]
    leaves = inputs(*LENGTHS[turn // 3 % 6], HEAD_DIMS[turn * 3 // 2 % 8], dtype, device, heads)
    options = {
        "causal": causal,
        "window_size": (70, 9) if local else (-1, -1),
        "softcap": 2.0 * capped,
    }
    if alibi:
        options["alibi_slopes"] = torch.rand((2, heads[0])[turn % 2 :], device=device) * 0.3
    leaves += [randn(heads[0], dtype=torch.float32, device=device, grad=True)] * sinks

    def with_options(attention):
        return lambda q, k, v, *rest: attention(
            q, k, v, **options, **dict(zip(["sinks"], rest, strict=False))
        )

    actual, exact = beside_exact(
        with_options(flash_attn_func), with_options(exact_attention), leaves
    )
    assert_near(actual[:4], exact[:4], dtype, 1 + 2 * alibi * (dtype == torch.float32))
    assert_near(actual[4:], exact[4:], dtype, 8)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [-0.2, 0.0, 30.0, 1e9, 1e30])
def test_huge_and_odd_scales(device, dtype, scale):
    q, k, v = (item.detach().round() for item in inputs(9, 1100, (16, 16), dtype, device))
    out = flash_attn_func(q, k, v, softmax_scale=scale)
    assert_near([out], [exact_attention(q, k, v, softmax_scale=scale)], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("place", [0, 127, 1024, 1099])
def test_one_dominant_key_gives_its_value(device, dtype, place):
    q, k, v = (item.detach() for item in inputs(1, 1100, (64, 64), dtype, device, (1, 1)))
    k[:, place] = 20 * q[:, 0]
    torch.testing.assert_close(flash_attn_func(q, k, v)[:, 0], v[:, place], rtol=2e-7, atol=0)


def test_the_log_sum_exp(device):
    q, k, v = (item.detach() for item in inputs(5, 3, (16, 16), torch.float32, device, (2, 2)))
    _, lse, _ = flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    scores = torch.einsum("bqhd,bkhd->bhqk", q[:, 2:], k) / 4
    hidden = torch.ones(3, 3, dtype=torch.bool, device=device).triu(1)
    torch.testing.assert_close(lse[..., 2:], scores.masked_fill(hidden, -torch.inf).logsumexp(-1))
    assert lse[..., :2].eq(torch.inf).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_dropout_drops_the_same_weights_in_both_passes_and_on_both_devices(device, dtype):
    leaves = inputs(70, 96, (32, 96), dtype, device)

    def dropping(q, k, v):
        torch.manual_seed(1)
        return flash_attn_func(q, k, v, 0.25)

    identity = torch.eye(96, dtype=dtype, device=device)[:, None].expand_as(leaves[2])
    kept = dropping(0 * leaves[0], leaves[1], identity).transpose(1, 2) != 0
    assert abs(kept.float().mean() - 0.75) < 0.01
    for dim in range(4):
        assert abs((kept == kept.roll(1, dim)).float().mean() - 0.625) < 0.02
    actual, exact = beside_exact(dropping, lambda *x: exact_attention(*x, kept=kept / 0.75), leaves)
    assert_near(actual, exact, dtype)
    assert_same(dropping(*(leaf.cpu() for leaf in leaves)), actual[0])
    assert not torch.equal(flash_attn_func(*leaves, 0.25), actual[0])


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_appending_with_a_rotary_embedding(device, interleaved, causal):
    q, k, v = (item.detach() for item in inputs(3, 3, (48, 48), torch.float16, device))
    caches = [randn(3, 40, 2, 48, dtype=torch.float16, device=device) for _ in range(2)]
    angles = torch.rand(40, 16, device=device) * 6
    cos, sin = angles.cos().half(), angles.sin().half()
    lengths, places, padding = (
        torch.tensor(n, device=device).int() for n in ([7, 37], [2, 0], [0, 5])
    )

    def turned(x, positions):
        pairs = x[..., :32].double().unflatten(-1, (16, 2) if interleaved else (2, 16))
        pairs = pairs if interleaved else pairs.mT
        by = torch.complex(cos[positions].double(), sin[positions].double())[:, None]
        pairs = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * by)
        return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2).half(), x[..., 32:]], -1)

    before = [cache.clone() for cache in caches]
    out = flash_attn_with_kvcache(
        q,
        *caches,
        k,
        v,
        cos,
        sin,
        lengths,
        places,
        padding,
        causal=causal,
        rotary_interleaved=interleaved,
    )
    for i, (length, place, start) in enumerate(
        zip(lengths.tolist(), places.tolist(), padding.tolist(), strict=True)
    ):
        positions = torch.arange(length, length + 3)
        before[0][place, positions], before[1][place, positions] = turned(k[i], positions), v[i]
        own = turned(q[i], positions if causal else positions[:1])[None]
        exact = exact_attention(
            own, *(cache[None, place, start : length + 3] for cache in before), causal
        )
        assert_near([out[i]], [exact[0]], torch.float16)
    torch.testing.assert_close(caches, before)


def test_lengths_and_pages_that_are_out_of_range_touch_nothing_else(device):
    q, k, v = (item.detach() for item in inputs(2, 2, (16, 16), torch.bfloat16, device, batch=4))
    pools = [
        torch.full((6, 16, 2, 16), torch.nan, dtype=torch.bfloat16, device=device) for _ in range(2)
    ]
    caches = [pool[1:5].normal_() for pool in pools]
    table = torch.tensor([[0, -1], [1, 4], [2, 1 << 30], [3, 3]], device=device).int()
    lengths = torch.tensor([20, 1 << 30, 15, -(1 << 31)], device=device).int()
    q, k, v, *caches = (each.transpose(1, 2) for each in (q, k, v, *caches))
    unchecked = Options(0.25, end_aligned=True, most_queries=99, most_keys=99)  # as in C
    arrays = Arrays(key_lengths=lengths, block_table=table)
    out, _ = attend(Inputs(q, *caches, new_k=k, new_v=v, arrays=arrays), unchecked)
    assert out.isfinite().all() and all(pool[::5].isnan().all() for pool in pools)
    starts = torch.tensor([-5, 1 << 30, 3], device=device).int()
    arrays = Arrays(cu_seqlens_q=starts, cu_seqlens_k=starts)
    assert attend(Inputs(*[caches[0][:1]] * 3, arrays=arrays), unchecked)[0].isfinite().all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, n: flash_attn_func(x[0], x, x), r"q is \[5, 4, 8\], not \[batch"),
        (lambda x, n: flash_attn_func(x, x[:, :, :3], x[:, :, :3]), "do not fit"),
        (lambda x, n: flash_attn_func(x, x.half(), x), "float16"),
        (lambda x, n: flash_attn_func(x, x, x, 1.5), "dropout_p is 1.5"),
        (lambda x, n: flash_attn_func(*[x.repeat(1, 1, 1, 65)] * 3), "520.*512"),
        (lambda x, n: flash_attn_func(x, x, x, sinks=torch.ones(3)), r"sinks is \[3\].*\[4\]"),
        (
            lambda x, n: flash_attn_func(x, x, x, alibi_slopes=torch.ones(3, 4)),
            r"\[4\] or \[2, 4\]",
        ),
        (lambda x, n: flash_attn_varlen_func(*[x[0]] * 3, n.long(), n, 5, 5), "int64"),
        (
            lambda x, n: flash_attn_varlen_func(*[x[0]] * 3, n, n[:1], 5, 5),
            r"cu_seqlens_k is \[1\]",
        ),
        (lambda x, n: flash_attn_with_kvcache(x, x, x, x, x), "need cache_seqlens"),
        (lambda x, n: flash_attn_with_kvcache(x, x, x, block_table=n), r"block_table is \[2\]"),
        (lambda x, n: flash_attn_with_kvcache(x, x, x, x, x, cache_seqlens=0), "overlaps"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(randn(2, 5, 4, 8), torch.tensor([0, 5]).int())


@pytest.mark.parametrize("shape", [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_empty_inputs(device, shape):
    leaves = inputs(*shape[1:], (8, 8), torch.bfloat16, device, batch=shape[0])
    out = flash_attn_func(*leaves)
    assert not any(item.any() for item in gradients(out, torch.ones_like(out), *leaves))


def test_compiled_calls_have_the_same_bits(device):
    leaves = inputs(20, 20, (16, 16), torch.bfloat16, device)
    starts, grad = torch.tensor([0, 7, 20], device=device).int(), torch.randn_like(leaves[0])

    def train(q, k, v):
        packed = flash_attn_varlen_func(q[0], k[0], v[0], starts, starts, 13, 13, causal=True)
        return torch.stack([packed, flash_attn_func(q, k, v, window_size=(4, 0))[1]])

    def decode(q, k, v, caches):
        return flash_attn_with_kvcache(q, *caches, k[:, :1], v[:, :1], cache_seqlens=starts[:2])

    compiled = torch.compile(train, fullgraph=True, dynamic=True)
    assert_all_same(*(gradients(run(*leaves), grad, *leaves) for run in (compiled, train)))
    detached, results = [leaf.detach() for leaf in leaves], []
    for run in (torch.compile(decode, fullgraph=True), decode):
        caches = [item.flip(1) for item in detached[1:]]
        results.append([run(*detached, caches), *caches])
    assert_all_same(*results)


@pytest.mark.gpu
def test_a_graph_follows_the_lengths_and_draws_afresh():
    q, k, v = (item.detach() for item in inputs(1, 3000, (64, 64), torch.bfloat16, "cuda"))
    lengths, graph = torch.tensor([5, 9], device="cuda").int(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, dropped = (
            flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths),
            flash_attn_func(q, k, v, 0.5),
        )
    lengths += 2040
    graph.replay()
    first = dropped.clone()
    graph.replay()
    assert_same(out, flash_attn_with_kvcache(q, k, v, cache_seqlens=lengths))
    assert not torch.equal(first, dropped)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(("causal", "spread"), [(False, 1), (True, 1), (True, 4)])
def test_errors_are_within_a_quarter_of_flashattentions(dtype, head_dim, causal, spread):
    leaves = inputs(2100, 2100, (head_dim,) * 2, dtype, "cuda", (4, 4), 1)
    leaves[0].detach().mul_(spread)

    def stock(*args):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            by_head = (item.transpose(1, 2) for item in args)
            return F.scaled_dot_product_attention(*by_head, is_causal=causal).transpose(1, 2)

    errors = []
    for call in (lambda *x: flash_attn_func(*x, causal=causal), stock):
        torch.manual_seed(0)
        errors.append(
            list(map(error, *beside_exact(call, lambda *x: exact_attention(*x, causal), leaves)))
        )
    ratios = [round(ours / theirs, 3) for ours, theirs in zip(*errors, strict=True)]
    print(f"errors over FlashAttention's: {ratios}")
    assert max(ratios) <= 1.25


def test_the_mode_can_ask_for_the_scalar_tier(device):
    q, k, v = (item.detach() for item in inputs(9, 200, (24, 24), torch.bfloat16, device))
    with sgemm_bi.set_batch_invariant_mode(tensor_cores=False):
        assert_same(
            flash_attn_func(q, k, v), flash_attn_func(q.float(), k.float(), v.float()).bfloat16()
        )
