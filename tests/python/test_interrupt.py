"""Ctrl-C, and other signals, during long calls."""

import gc
import signal
import time

import pytest
import sgemm_bi
import torch
from support import assert_same, randn, run_python
from torch.nn import functional as F


@pytest.fixture
def alarm():
    """Counts the CPU time of two threads, which a busy machine does not stretch."""

    def set_alarm(seconds, handler):
        signal.signal(signal.SIGPROF, handler)
        signal.setitimer(signal.ITIMER_PROF, seconds)

    before, threads = signal.getsignal(signal.SIGPROF), torch.get_num_threads()
    torch.set_num_threads(2)
    gc.disable()  # after many tests, one collection takes most of a second
    yield set_alarm
    gc.enable()
    signal.setitimer(signal.ITIMER_PROF, 0)
    signal.signal(signal.SIGPROF, before)
    torch.set_num_threads(threads)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    "call",
    [
        lambda n: zeros(n, n) @ zeros(n, n),
        lambda n: F.scaled_dot_product_attention(*[zeros(1, 16, n, 128)] * 3),
        # Smaller and column-major, or the signal would come during PyTorch's copy.
        lambda n: sgemm_bi.linalg.qr(torch.zeros(n // 2, n // 2).mT),
    ],
    ids=["gemm", "attention", "qr"],
)
def test_a_long_cpu_call_stops_at_once(alarm, call):
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        call(8)  # or the signal could come during one of PyTorch's lazy imports
        alarm(1, signal.default_int_handler)
        start = time.process_time()
        with pytest.raises(KeyboardInterrupt):
            call(8192)
        assert time.process_time() - start < 3
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).sum() == 8


def test_a_handler_that_returns_does_not_disturb_the_call(alarm):
    a, seen = randn(768, 768), []
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        expected = a @ a
        alarm(0.02, lambda *_: seen.append((a[:64] @ a).clone()))
        while not seen:
            assert_same(a @ a, expected)
    assert_same(seen[0], expected[:64])


COMPILING = """
import signal, time, sgemm_bi, torch
q = torch.ones(1, 2, 300, 256, device="cuda", requires_grad=True)
attend = lambda: torch.nn.functional.scaled_dot_product_attention(q, q, q)
sgemm_bi.fingerprint("cuda")
signal.signal(signal.SIGALRM, signal.default_int_handler)
with sgemm_bi.set_batch_invariant_mode(strict=True):
    torch.nn.functional.scaled_dot_product_attention(*[torch.ones(1, 1, 2, 2)] * 3)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    start = time.monotonic()
    try:
        attend()
    except KeyboardInterrupt:
        print(time.monotonic() - start - 0.3, attend().round().unique().item())
"""


@pytest.mark.gpu
def test_a_compilation_stops_soon_and_can_be_repeated():
    delay, result = map(float, run_python(COMPILING, SGB_CACHE_DIR="").split())
    assert delay < 2 and result == 1
