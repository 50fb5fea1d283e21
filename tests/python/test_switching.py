"""Turning the mode on and off: under threads, beside other libraries, and at no lasting cost."""

import contextlib
import sys
import threading
import types
from pathlib import Path

import pytest
import sgemm_bi
import torch
from sgemm_bi import set_batch_invariant_mode
from support import run_python, runs_here
from torch.nn import functional as F

SWITCHING = """
import sys, threading, sgemm_bi, torch
from torch.nn import functional as F
a, stop, wrong, rounds = torch.ones(8, 8, device=sys.argv[1]), threading.Event(), [], [0] * 6
w = a.clone().requires_grad_()

@torch.inference_mode()
def boxed():
    return torch.ops.aten.mm(a, a).sum(-1) + 8

WORK = (
    lambda: F.linear(a, a, a[0]).sum(-1),
    lambda: F.linear(a[None], a, a[0]).sum(-1),
    lambda: torch.autograd.grad(F.linear(a, w, a[0]).sum(), w)[0].sum(-1) + 8,
    lambda: F.scaled_dot_product_attention(*[a[None, None]] * 3).round().sum(-1) + 64,
    lambda: torch.bmm(a[None], a[None]).sum(-1) + F.layer_norm(a, [8], a[0], a[0]).sum(-1),
    boxed,
)

def compute(i):
    try:
        while not stop.is_set():
            wrong.extend(set(WORK[i]().flatten().tolist()) - {72})
            rounds[i] += 1
    except BaseException as error:
        wrong.append(error)

# PyTorch's attention reaches these if it began just before a block.
BEGUN = "_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_efficient_attention"
BEGUN += ("_efficient_attention_forward",)
sys.setswitchinterval(1e-4)
threads = [threading.Thread(target=compute, args=(i,)) for i in range(6)]
for thread in threads:
    thread.start()
for i in range(int(sys.argv[2])):
    with sgemm_bi.set_batch_invariant_mode(strict=True, tensor_cores=i % 2 == 0, allow=BEGUN):
        WORK[0]()
stop.set()
for thread in threads:
    thread.join()
print(wrong, min(rounds) > 10)
"""


@pytest.mark.parametrize("count", ["40", "1000"], ids=["some", "a_thousand"])
def test_switches_beside_computing_threads(device, count):
    assert run_python(SWITCHING, device, count) == "[] True"


def test_a_call_while_another_thread_imports_dtensor(device, mode, monkeypatch):
    x, name = torch.ones(2, 4, device=device), "torch.distributed.tensor"
    monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    assert not F.layer_norm(x, [4]).any()


class Worker:
    """A thread that enters and leaves a block when it is told to."""

    def __init__(self, block):
        self.entered, self.may_leave = threading.Event(), threading.Event()
        self.thread = threading.Thread(target=self.run, args=(block,))
        self.thread.start()
        assert self.entered.wait(60)

    def run(self, block):
        with block:
            self.entered.set()
            self.may_leave.wait(60)

    def leave(self):
        self.may_leave.set()
        self.thread.join()


def state():
    return runs_here(), sgemm_bi.fingerprint()["mode"], bool(torch.compiler.config.cache_key_tag)


OFF = False, None, False
ON, SCALAR = ((True, {"tensor_cores": cores}, True) for cores in (True, False))


@pytest.mark.parametrize(("leaves_first", "then"), [(0, SCALAR), (1, ON)])
def test_the_newest_open_block_holds(leaves_first, then):
    workers = [Worker(set_batch_invariant_mode(tensor_cores=cores)) for cores in (True, False)]
    seen = [state()]
    for index in (leaves_first, 1 - leaves_first):
        workers[index].leave()
        seen.append(state())
    assert seen == [SCALAR, then, OFF]


def test_enabling_and_disabling_leave_another_threads_block_alone():
    worker = Worker(set_batch_invariant_mode(tensor_cores=False))
    sgemm_bi.disable_batch_invariant_mode()
    seen = [state()]
    sgemm_bi.enable_batch_invariant_mode()
    worker.leave()
    seen.append(state())
    sgemm_bi.disable_batch_invariant_mode()
    with set_batch_invariant_mode():
        sgemm_bi.disable_batch_invariant_mode()
        seen.append(state())
        sgemm_bi.enable_batch_invariant_mode()
    assert [*seen, state()] == [SCALAR, ON, OFF, OFF]


def our_python_calls(device):
    a, calls, package = torch.ones(8, 8, device=device), [], str(Path(sgemm_bi.__file__).parent)
    sys.setprofile(lambda frame, *_: calls.append(frame.f_code.co_filename))
    try:
        F.silu(F.layer_norm(F.linear(a, a, a[0]) @ a, [8])).softmax(-1).mean(-1)
        F.scaled_dot_product_attention(*[a[None, None]] * 3)
        F.conv1d(a[None] @ a[None], a[..., None])
    finally:
        sys.setprofile(None)
    return sum(name.startswith(package) for name in calls)


@pytest.mark.filterwarnings("ignore::sgemm_bi.UncoveredWarning")
def test_with_the_mode_off_pytorch_runs_none_of_its_code(device):
    idle = Worker(contextlib.nullcontext())
    with set_batch_invariant_mode():
        inside = our_python_calls(device)
    outside = our_python_calls(device)
    idle.leave()
    assert inside > 0 and outside == 0


@contextlib.contextmanager
def another_library(device, **options):
    """As vLLM and Thinking Machines' package register theirs."""
    library = torch.library.Library("aten", "IMPL")
    try:
        library.impl(
            "aten::mm", lambda a, b: a.new_full((len(a), b.shape[1]), 7), device.upper(), **options
        )
        yield
    finally:
        library._destroy()


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_another_librarys_kernels_are_named_and_come_back(device):
    a = torch.ones(2, 2, device=device)
    for _ in range(2):  # which includes the case that the mode has been on before
        with another_library(device):
            sgemm_bi.uncovered_operations(reset=True)
            with (
                pytest.warns(sgemm_bi.UncoveredWarning, match="aten::mm.*VLLM_BATCH_INVARIANT"),
                set_batch_invariant_mode(strict=True),
            ):
                assert (a @ a)[0, 0] == 2
            assert (a @ a)[0, 0] == 7
        assert (a @ a)[0, 0] == 2
        sgemm_bi.uncovered_operations(reset=True)
        with set_batch_invariant_mode(strict=True):
            assert runs_here()
        assert sgemm_bi.uncovered_operations() == {}
        assert our_python_calls(device) == 0


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_a_library_that_comes_second_is_refused_or_named(device):
    a = torch.ones(2, 2, device=device)
    with contextlib.ExitStack() as later:
        with (
            pytest.warns(sgemm_bi.UncoveredWarning, match="another library.*aten::mm"),
            set_batch_invariant_mode(),
        ):
            with pytest.raises(RuntimeError, match="already a kernel"):
                later.enter_context(another_library(device, allow_override=False))
            later.enter_context(another_library(device, allow_override=True))
        assert (a @ a)[0, 0] == 7
    assert (a @ a)[0, 0] == 2
    assert our_python_calls(device) == 0
