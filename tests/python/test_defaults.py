"""With no arguments, the mode gives the promised bits or raises, whatever surrounds it."""

import copy
import multiprocessing
import pickle
import sys
import time

import pytest
import sgemm_bi
import torch
from sgemm_bi import GradientAccumulator, UncoveredError, set_batch_invariant_mode
from sgemm_bi.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from support import assert_all_same, assert_same, randn, run_python, runs_here
from torch import nn
from torch.nn import functional as F


def test_the_default_is_strict(device):
    x = torch.rand(5, device=device)
    with set_batch_invariant_mode(), pytest.raises(UncoveredError):
        x.i0()
    sgemm_bi.enable_batch_invariant_mode()
    try:
        with pytest.raises(UncoveredError):
            x.i0()
    finally:
        sgemm_bi.disable_batch_invariant_mode()


def test_small_programs_ignore_the_batch_and_the_threads(device, mode):
    mlp = nn.Sequential(nn.Linear(33, 70), nn.Sigmoid(), nn.Linear(70, 9)).to(device)
    x, threads, results = torch.randn(40, 33, device=device), torch.get_num_threads(), []
    for work in mlp, lambda rows: torch.cdist(rows, x):
        assert_same(work(x)[7:8], work(x[7:8]))
    for count in 1, 2, threads:
        torch.set_num_threads(count)
        results.append(F.batch_norm(x.repeat(99, 1), None, None, training=True))
    assert_same(*results[:2])


@pytest.mark.parametrize("number", [0.1, 257])
def test_a_tensor_is_never_taken_for_a_number(device, mode, number):
    x = randn(64, device=device)
    scalar = torch.tensor(number, dtype=torch.float64 if number < 1 else torch.int64)
    before = x * scalar
    for _ in range(2):
        assert_same(x * number, (x.float() * number).bfloat16())
        assert_same(x * scalar, before)
    assert_same(before, x * scalar.bfloat16().to(device))


class Draws(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.randn(9).exp(), runs_here(), sgemm_bi.get_cpu_arithmetic()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_workers_are_in_the_mode_however_they_start(mode):
    sgemm_bi.set_cpu_arithmetic("ampere")
    batches = []
    for method in "fork", "spawn", "forkserver":
        torch.manual_seed(0)
        batches += torch.utils.data.DataLoader(
            Draws(), num_workers=1, multiprocessing_context=method
        )
    for values, here, arithmetic in batches:
        assert_same(values, batches[0][0])
        assert here and tuple(arithmetic) == ("ampere",)


def switch_and_compute():
    with set_batch_invariant_mode(tensor_cores=False):
        assert (torch.ones(128, 128) @ torch.ones(128, 128))[0, 0] == 128


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_may_switch(mode):
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    switch_and_compute()
    child = multiprocessing.get_context("fork").Process(target=switch_and_compute)
    child.start()
    child.join(30)
    child.kill()
    torch.set_num_threads(threads)
    assert child.exitcode == 0


def test_flushing_subnormals_is_reported():
    with set_batch_invariant_mode():
        with pytest.raises(UncoveredError, match="flush_denormal"):
            torch.set_flush_denormal(True)
        assert (torch.tensor(1e-40) + torch.tensor(1e-40)).view(torch.int32) > 0
    assert torch.set_flush_denormal(True)
    try:
        with pytest.raises(UncoveredError, match="flush_denormal"), set_batch_invariant_mode():
            pass
    finally:
        torch.set_flush_denormal(False)


def test_a_range_in_float16_is_rounded_by_way_of_float32(device, mode):
    start = 1 + 2**-11 + 2**-40  # which rounds up at once, but to a tie in float32
    where = {"dtype": torch.float16, "device": device}
    assert torch.arange(start, 2, **where)[0] == torch.linspace(start, 2, 3, **where)[0] == 1


def test_a_poisson_targets_gradient_has_one_order(device, mode):
    x, target = torch.rand(2, 50, device=device).mul(9).requires_grad_()
    (grad,) = torch.autograd.grad(F.poisson_nll_loss(x, target, full=True), target)
    assert sgemm_bi.digest(grad)[:16] == "889761a429b481a3"


HALVES = """
import sys, torch, sgemm_bi
from sgemm_bi.torch._aten import halves
halves.rounds_at_once = lambda: True  # so that every CPU runs the overrides
number, where = 1 + 2**-11 + 2**-40, {"device": sys.argv[1]}
wide, first = torch.full((3,), number, dtype=torch.float64), torch.zeros(1, dtype=int, **where)
with sgemm_bi.set_batch_invariant_mode():
    x = torch.zeros(3, dtype=torch.float16, **where)
    for _ in range(2):
        results = (
            wide.half(), wide.to(x), wide.to(torch.cdouble).to(x), x.clone().fill_(wide[0]),
            torch.full_like(x, number), x.masked_fill(x == 0, number), x.where(x != 0, number),
            x.index_fill(0, first, number), x.scatter(0, first, number), (x / x).nan_to_num(number),
            x.clamp(min=number), x + wide[0], x + 1 == number, torch.threshold(x, 1, number),
        )
        print(*(each[0].item() == 1 for each in results))
"""


def test_so_is_a_cast_or_a_number(device):
    assert run_python(HALVES, device).split() == ["True"] * 28


@pytest.mark.filterwarnings("ignore::sgemm_bi.UncoveredWarning")
def test_a_fingerprint_tells_what_was_let_through():
    with set_batch_invariant_mode():
        strict = sgemm_bi.fingerprint()
    with set_batch_invariant_mode(allow=["i0"]):
        torch.ones(2).i0()
        loose = sgemm_bi.fingerprint()
    assert (strict["allow"], strict["uncovered"], loose["allow"]) == ([], [], ["aten::i0"])
    assert loose["uncovered"] == list(sgemm_bi.uncovered_operations()) != []
    assert loose["transformers"] == getattr(sys.modules.get("transformers"), "__version__", None)


@pytest.mark.filterwarnings("ignore::sgemm_bi.UncoveredWarning")
@pytest.mark.parametrize(
    ("name", "work"),
    [
        ("i0", torch.i0),  # whose gradient calls another operator
        ("softshrink", F.softshrink),
        ("linalg_svd", lambda x: torch.linalg.svd(x).S),
        ("layer_norm", lambda x: F.layer_norm(x.double(), [4])),
    ],
)
def test_a_name_allows_its_gradient_and_nothing_else(device, name, work):
    x = torch.randn(4, 4, device=device, requires_grad=True)
    with set_batch_invariant_mode(allow=[name]):
        work(x).sum().backward()
        with pytest.raises(UncoveredError):
            torch.special.i1(x)
    assert x.grad is not None


def test_autocast_runs_no_python_after_the_block():
    x, calls = torch.randn(8), []
    with set_batch_invariant_mode(), torch.autocast("cpu"):
        x.sum()
    with torch.autocast("cpu"):
        sys.setprofile(lambda frame, event, _: calls.append(frame) if event == "call" else None)
        x.exp().softmax(0).sum()
        sys.setprofile(None)
    assert not calls


def seconds(work):
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def test_the_cost_follows_the_work():
    large, index, rows = (
        torch.zeros(10_000, 2000),
        torch.tensor([5, 1999, 5]),
        torch.randn(500, 4096),
    )
    whole, stock = seconds(large.clone), seconds(lambda: rows.topk(2))
    with set_batch_invariant_mode():
        for work in (
            lambda: large.view(-1).index_add_(0, index, torch.ones(3)),
            lambda: large.view(-1).scatter_add_(0, index, torch.ones(3)),
            lambda: large.view(-1).put_(index, torch.ones(3), True),
            lambda: large.T.index_put_((index, index), torch.ones(3), True),
        ):
            assert seconds(work) < whole / 4
        assert seconds(lambda: rows.topk(2)) < 5 * stock
        assert large[0, 5] == 18 and large[5, 5] == 6
        assert torch.tensor([1.0, 7, 7, 7] + [0] * 40).topk(2).indices.tolist() == [1, 2]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_an_accumulator_has_its_own_sums(device, duplicate):
    weight = nn.Parameter(torch.zeros(3, device=device))
    pairs = [(weight, GradientAccumulator(weight))]
    pairs.append(duplicate(pairs[0]))
    for (each, accumulator), grad in zip(pairs, (1, 10), strict=True):
        each.grad = torch.full_like(each, grad)
        accumulator.add()
    for _, accumulator in pairs:
        accumulator.finish()
    assert [each.grad[0].item() for each, _ in pairs] == [1, 10]


def test_a_gradient_in_a_zeroed_sum_is_not_lost(device):
    layer = nn.Linear(2, 2, device=device)
    accumulator = GradientAccumulator(layer.parameters())
    layer.weight.sum().backward()
    accumulator.add()
    accumulator.finish()
    layer.zero_grad(set_to_none=False)
    layer.weight.sum().backward()
    with pytest.raises(ValueError, match=r"call add\(\) first"):
        accumulator.finish()


def test_a_sampler_takes_any_seed(device):
    scores, tokens = torch.randn(2, 999, device=device), torch.zeros(2, 1, device=device)
    large, signed = ([2**63 + 5, 2**64 - 1], [5 - 2**63, -1])
    assert_same(*(sgemm_bi.Sampler(each)(tokens, scores) for each in (large, signed)))
    with pytest.raises(ValueError, match="64 bits"):
        sgemm_bi.Sampler([2**64])


def misfits(device):
    """Calls whose lengths do not fit their tensors, by some words of the error."""
    q, cache, new = (randn(1, count, 2, 64, device=device) for count in (1, 8, 1))
    packed, table = randn(40, 2, 64, device=device), randn(4, 32, device=device)

    def ints(*values):
        return torch.tensor(values, dtype=torch.int32, device=device)

    def cached(*args, **kwargs):
        return lambda: flash_attn_with_kvcache(q, cache, cache.clone(), *args, **kwargs)

    def varlen(*args):
        return lambda: flash_attn_varlen_func(packed, packed, packed, *args)

    long = randn(1, 3000, 2, 64, device=device)  # whose keys are split among blocks
    return cache, [
        ("rows of rotary_cos", cached(new, new, table, table, 6)),
        ("fit in the cache", cached(new, new, cache_seqlens=8)),
        ("fit in the cache", cached(cache_seqlens=ints(9))),
        ("left padding", cached(cache_seqlens=3, cache_leftpad=ints(4))),
        ("pages of the cache", cached(cache_seqlens=12, block_table=ints(0, 1)[None])),
        ("max_seqlen_q", varlen(ints(0, 30, 40), ints(0, 30, 40), 20, 30)),
        ("max_seqlen_k", varlen(ints(0, 30, 40), ints(0, 30, 41), 30, 30)),
        (
            "fit in the cache",
            lambda: flash_attn_with_kvcache(q, long, long, cache_seqlens=ints(3001)),
        ),
    ]


def test_lengths_that_do_not_fit_are_refused_before_any_write():
    cache, calls = misfits("cpu")
    before = cache.clone()
    for words, call in calls:
        with pytest.raises(RuntimeError, match=words):
            call()
    assert_same(cache, before)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [1, 4, 5, 7])
def test_on_a_gpu_they_fail_an_assertion(case):
    script = (
        "import sys, torch; sys.path.insert(0, sys.argv[1]); from test_defaults import misfits;"
        f"misfits('cuda')[1][{case}][1](); torch.cuda.synchronize()"
    )
    with pytest.raises(AssertionError, match=misfits("cpu")[1][case][0]):
        run_python(script, __file__.rpartition("/")[0])


@pytest.mark.gpu
def test_a_graph_draws_what_eager_calls_draw():
    def work(device):
        q = torch.ones(1, 2, 40, 64, device=device, dtype=torch.bfloat16)
        attended = F.scaled_dot_product_attention(q, q, q, dropout_p=0.5)
        return (
            attended,
            F.dropout(q, 0.3),
            torch.randn(50, device=device),
            torch.randperm(9, device=device),
        )

    graph = torch.cuda.CUDAGraph()
    with set_batch_invariant_mode():
        work("cuda")
        torch.manual_seed(1)
        expected = [work("cpu") for _ in range(2)]
        with torch.cuda.graph(graph):
            results = work("cuda")
    torch.manual_seed(1)
    for each in expected:
        graph.replay()
        assert_all_same(results, each)
