"""A call that is repeated without Python must be what the first call was."""

import sys
import threading
import weakref

import pytest
import sgemm_bi
import sgemm_bi.flash_attn
import torch
from sgemm_bi import _c, _native
from sgemm_bi.torch._core.cached_calls import Seed, cached
from sgemm_bi.torch._core.launch import launch
from sgemm_bi.torch._ops.gated import gated
from sgemm_bi.torch._ops.random import draw_integer
from sgemm_bi.torch._ops.rope import rope
from sgemm_bi.torch._ops.rows import rms_norm, rms_norm_op
from support import assert_all_same, assert_same, randn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.usefixtures("unchecked")

CALLS = {
    "linear": lambda x, w: functional.linear(x, w),
    "linear with a bias": lambda x, w: functional.linear(x[None], w, w[0]),
    "bmm": lambda x, w: torch.bmm(x[None], w[None]),
    "grouped_mm": lambda x, w: functional.grouped_mm(
        x, w.view(2, 32, 16), offs=torch.tensor([5, 32], dtype=torch.int32, device=x.device)
    ),
    "softmax": lambda x, w: x.softmax(-1),
    "silu": lambda x, w: functional.silu(x),
    "div": lambda x, w: x / 3,
    "attention": lambda x, w: functional.scaled_dot_product_attention(
        x[None, None], w[None, None], w[None, None]
    ),
}


def runs_python(work):
    files = []
    sys.setprofile(lambda frame, *_: files.append(frame.f_code.co_filename))
    try:
        result = work()
    finally:
        sys.setprofile(None)
    return result, any(each.startswith(sgemm_bi.__path__[0]) for each in files)


def first_call(call, *args, **settings):
    with sgemm_bi.set_batch_invariant_mode(strict=True, **settings):
        return call(*args)


@pytest.mark.parametrize("name", CALLS)
def test_a_second_call_runs_no_python_and_has_the_firsts_bits(device, name):
    call, (x, w, y, v) = CALLS[name], (randn(32, 32, device=device) for _ in range(4))
    expected = first_call(call, y, v)
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        assert runs_python(lambda: call(x, w))[1]
        result, ran = runs_python(lambda: call(y, v))
    assert not ran
    assert_same(result, expected)
    assert result.stride() == expected.stride()


def test_calls_that_look_alike_are_told_apart(device):
    a, b = randn(2, 17, 16, device=device)[:, :16]
    odd, number = randn(257, device=device)[1:].view(16, 16), torch.tensor(3.0, dtype=torch.float64)
    calls = [
        *(
            lambda pair=pair: torch.mm(*pair)
            for pair in [(a, a), (a, b), (a, b.T), (odd, b), (a.half(), b.half())]
        ),
        *(lambda each=each: a / each for each in (3, 5, 3.5, number, number + 1, b[0, 0], b[0, 1])),
        *(lambda each=each: torch.addmm(a, a, b, beta=each) for each in (0, 1, 2.0, True, 2 + 0j)),
        *(lambda each=each: each.softmax(0) for each in (a, a.T, b)),
        *(lambda each=each: a.softmax(each) for each in (0, 1)),
        lambda: a[0, 0] / 3.0,
        lambda: a[0, 0].cpu() / number,
    ]
    expected = [first_call(each) for each in calls]
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        for call, result in 2 * list(zip(calls, expected, strict=True)):
            assert_same(call(), result)


def test_settings_reach_a_repeated_call():
    a, b = randn(16, 256), randn(256, 16)
    a[:, 0], b[0], a[:, -1], b[-1] = 4096, 1, -4096, 1  # the orders lose different digits
    results = []
    with sgemm_bi.set_batch_invariant_mode():
        results += a @ b, a @ b
        sgemm_bi.set_cpu_arithmetic("ampere")
        results += a @ b, a @ b
        with sgemm_bi.set_batch_invariant_mode(tensor_cores=False):
            results += a @ b, a @ b
    assert len({sgemm_bi.digest(each) for each in results}) == 3


def test_attention_still_meets_autograd_and_the_choice_of_back_end(device, mode):
    q = randn(1, 8, 2, 16, device=device).transpose(1, 2)
    attend = functional.scaled_dot_product_attention
    assert attend(q, q, q).stride() == attend(q, q, q).stride() == q.stride()
    with sdpa_kernel(SDPBackend.MATH):
        assert attend(q, q, q).is_contiguous()
    with forward_ad.dual_level(), pytest.raises(sgemm_bi.UncoveredError, match="forward-mode"):
        dual = forward_ad.make_dual(q, q)
        attend(dual, dual, dual)
    q.requires_grad_()
    with torch.no_grad():
        assert not attend(q, q, q).requires_grad
    assert attend(q, q, q).requires_grad
    assert attend(q, q, q).requires_grad


def test_a_repeated_call_lets_go_of_its_arguments(device, mode):
    a, b = randn(2, 8, 8, device=device)
    counts = a._use_count(), b._use_count()
    results = [a @ b for _ in range(5)]
    assert (a._use_count(), b._use_count()) == counts
    assert {each._use_count() for each in results} == {1}


def test_threads_cache_more_shapes_than_there_is_room_for(mode):
    x = randn(1200, 2)
    expected, results = functional.silu(x), []

    def work():
        results.append(
            all(torch.equal(functional.silu(x[: i // 2]), expected[: i // 2]) for i in range(2400))
        )

    threads = [threading.Thread(target=work) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True, True]


def gradients(call):
    def run(x, w):
        x, w = (each.detach().requires_grad_() for each in (x, w))
        y = call(x, w)
        return y, *torch.autograd.grad(y, (x, w), y.detach())

    return run


def split_attention(x, w):
    q, k, v = (each.view(2, 16, 1, 8) for each in torch.cat([x[:, :16], w[:, :8]], 1).split(8, 1))
    return sgemm_bi.flash_attn.flash_attn_func(q, k, v, causal=True)


def rotation(x, w):
    table = w.detach()[None, :16, :16].contiguous()
    heads = (each.view(1, 4, 16, 16) for each in (x, w))
    return torch.cat(rope(*heads, table, table, x.dtype, False))


FUNCTIONS = {
    "sum": lambda x, w: (x.sum(0), x.mean(1, True), w.sum()),
    "layer norm": gradients(lambda x, w: functional.layer_norm(x, [32], w[0], w[1])),
    "RMS norm": gradients(lambda x, w: functional.rms_norm(x, [32], w[0])),
    "fused RMS norm": gradients(lambda x, w: rms_norm(x, w[0], 1e-6, _c.F32)),
    "gate": gradients(lambda x, w: gated(x, w, _c.ACTIVATION_SILU, False)),
    "gate in halves": gradients(lambda x, w: gated(x + w, None, _c.ACTIVATION_SILU, True)),
    "rope": gradients(rotation),
    "attention on one tensor's parts": gradients(split_attention),
}


def count_launches(work):
    """Those that Python makes on this thread."""
    calls = []
    sys.setprofile(lambda frame, event, function: calls.append(function is _native.run))
    try:
        with torch.autograd.set_multithreading_enabled(False):
            result = work()
    finally:
        sys.setprofile(None)
    return result, sum(calls) // 2


@pytest.mark.parametrize("name", FUNCTIONS)
def test_both_passes_of_a_layer_repeat_with_the_firsts_bits(device, name):
    call, (x, w, y, v) = FUNCTIONS[name], (randn(32, 32, device=device) for _ in range(4))
    expected = first_call(call, y, v)
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        assert count_launches(lambda: call(x, w))[1]
        results, launches = count_launches(lambda: call(y, v))
    assert not launches
    for result, wanted in zip(results, expected, strict=True):
        assert_same(result, wanted)


def test_arguments_of_a_function_that_look_alike_are_told_apart(device):
    memory = randn(1024, device=device)
    a, b, near, far = (memory[start:][:256].view(16, 16) for start in (0, 512, 8, 16))
    silu, gelu = _c.ACTIVATION_SILU, _c.ACTIVATION_GELU
    calls = [
        *(
            lambda up=up: gated(a, up, silu, False)
            for up in (a, near, far, b, b.T, None)  # the transpose is copied
        ),
        lambda: gated(a, b, gelu, False),
        lambda: gated(a, None, silu, True),
        *(lambda each=each: functional.layer_norm(a, [16], eps=each) for each in (1e-5, 1.0)),
        *(
            lambda pair=pair: functional.layer_norm(a, [16], *pair)
            for pair in [(b[0], None), (None, b[0]), (a[0], a[1]), (a[1], a[0]), (b[0], b[1])]
        ),
        *(lambda each=each: a.sum(*each) for each in [(), (0,), (1,), (0, True)]),
    ]
    expected = [first_call(each) for each in calls]
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        for call, result in 2 * list(zip(calls, expected, strict=True)):
            assert_same(call(), result)


def test_rows_outside_every_packed_sequence_stay_zero(device):
    q = randn(12, 1, 8, device=device).requires_grad_()
    ends = torch.tensor([0, 5], dtype=torch.int32, device=device)
    for _ in range(3):
        out = sgemm_bi.flash_attn.flash_attn_varlen_func(q, q, q, ends, ends, 5, 5)
        (grad,) = torch.autograd.grad(out, q, q)
        assert not out[5:].any()
        assert not grad[5:].any()
        out.detach().fill_(1), grad.fill_(1)  # for the allocator to give out again
        del out, grad


def test_a_function_that_does_more_than_fill_new_results_is_not_cached(device):
    def activate(x, out):
        call = _c.gated(
            out=out.data_ptr(),
            gate=x.data_ptr(),
            rows=1,
            length=8,
            ld=8,
            activation=_c.ACTIVATION_SILU,
            dtype=_c.F32,
        )
        launch(x, call)
        return out

    def count_second_launches(function):
        x, y, quick = torch.ones(8, device=device), torch.ones(8, device=device), cached(function)
        quick(x, y)
        return count_launches(lambda: quick(x, y))[1]

    assert count_second_launches(lambda x, y: activate(x, x.new_empty(8))) == 0
    for function in (
        activate,
        lambda x, y: activate(x, x.new_zeros(9)),
        lambda x, y: activate(x.clone(), x.new_empty(8)),
        lambda x, y: activate(activate(x, y), x.new_empty(8)),
        lambda x, y: (activate(x, x.new_empty(8)), x.new_zeros(1)),
        lambda x, y: (activate(x, x.new_empty(8)),) * 2,
        lambda x, y: (activate(x, x.new_empty(8)), None),
    ):
        assert count_second_launches(function)


def test_a_repeated_dropout_draws_afresh(device):
    x = randn(9, 40, device=device)

    def draw():
        return [*torch.native_dropout(x, 0.5, True), draw_integer(x, 1 << 40)]

    torch.manual_seed(3)
    expected = [first_call(draw) for _ in range(3)]
    torch.manual_seed(3)
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        results = [count_launches(draw) for _ in range(3)]
    assert [launches for _, launches in results] == [2, 0, 0]
    for (result, _), wanted in zip(results, expected, strict=True):
        assert_all_same(result, wanted)
    assert not any(map(torch.equal, *expected[:2]))


def test_a_seed_is_not_taken_for_an_equal_number(device):
    def draw(x, seed):
        out = torch.empty_like(x)
        launch(x, _c.random(out=out.data_ptr(), count=8, seed=seed, q=1))
        return out

    x, quick = torch.ones(8, device=device), cached(draw)
    for seed in 0, 8, 5, 8, 0, 2**63 - 1:
        assert_same(quick(x, Seed(seed)), draw(x, seed))


def test_a_repeated_function_holds_no_tensor(device):
    x, weight = randn(8, 8, device=device), randn(8, device=device)
    counts = x._use_count(), sys.getrefcount(x)
    results = [rms_norm_op(x, weight, 1e-6, _c.F32) for _ in range(5)]
    assert (x._use_count(), sys.getrefcount(x)) == counts
    references = [weakref.ref(each) for pair in results for each in pair]
    del results
    assert not any(each() is not None for each in references)
