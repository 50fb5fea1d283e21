"""A call that is repeated without Python must be what the first call was."""

import sys
import threading

import pytest
import sgemm_bi
import torch
from support import assert_same, randn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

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
    with sgemm_bi.set_batch_invariant_mode(strict=True, contract=2, **settings):
        return call(*args)


@pytest.mark.parametrize("name", CALLS)
def test_a_second_call_runs_no_python_and_has_the_firsts_bits(device, name):
    call, (x, w, y, v) = CALLS[name], (randn(32, 32, device=device) for _ in range(4))
    expected = first_call(call, y, v)
    with sgemm_bi.set_batch_invariant_mode(strict=True, contract=2):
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
    with sgemm_bi.set_batch_invariant_mode(strict=True, contract=2):
        for call, result in 2 * list(zip(calls, expected, strict=True)):
            assert_same(call(), result)


def test_settings_reach_a_repeated_call():
    a, b = randn(16, 256), randn(256, 16)
    a[:, 0], b[0], a[:, -1], b[-1] = 4096, 1, -4096, 1  # the orders lose different digits
    results = []
    with sgemm_bi.set_batch_invariant_mode(contract=2):
        results += a @ b, a @ b
        sgemm_bi.set_cpu_arithmetic("ampere")
        results += a @ b, a @ b
        with sgemm_bi.set_batch_invariant_mode(contract=2, tensor_cores=False):
            results += a @ b, a @ b
    assert len({sgemm_bi.digest(each) for each in results}) == 3


def test_attention_still_meets_autograd_and_the_choice_of_back_end(device, closed):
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


def test_a_repeated_call_lets_go_of_its_arguments(device, closed):
    a, b = randn(2, 8, 8, device=device)
    counts = a._use_count(), b._use_count()
    results = [a @ b for _ in range(5)]
    assert (a._use_count(), b._use_count()) == counts
    assert {each._use_count() for each in results} == {1}


def test_threads_keep_more_shapes_than_there_is_room_for(closed):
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
