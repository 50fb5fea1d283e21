import re
from pathlib import Path

import pytest
import sgemm_bi
import torch
from sgemm_bi import _native
from support import (
    DTYPES,
    assert_all_same,
    assert_same,
    foreign_products,
    gradients,
    kernels_of,
    randn,
    run_python,
    small_llama,
)

pytestmark = pytest.mark.gpu


def narrow_layer():
    """Its dW over many rows wants workspace."""
    layer = sgemm_bi.Linear(128, 136, device="cuda", dtype=torch.bfloat16, tensor_cores=True)
    x, dy = randn(20000, 128, device="cuda", grad=True), randn(20000, 136, device="cuda")
    return x, lambda: gradients(layer(x), dy, x, *layer.parameters())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cores", [False, True])
def test_the_cpu_replays_a_step(dtype, cores):
    layer = sgemm_bi.Linear(264, 137, dtype=dtype, tensor_cores=cores)
    x, dy = randn(9001, 264, dtype=dtype), randn(9001, 137, dtype=dtype)

    def step(device):
        inputs = (x.detach().to(device).requires_grad_(), *layer.to(device).parameters())
        return gradients(layer(inputs[0]), dy.to(device), *inputs)

    assert_all_same(step("cuda"), step("cpu"))


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_a_llama_step_runs_no_cublas_kernel(attention):
    model = small_llama("cuda", attn_implementation=attention)
    tokens = torch.randint(1000, (4, 64), device="cuda")

    def step():
        model(tokens, labels=tokens).loss.backward()

    with sgemm_bi.set_batch_invariant_mode(strict=True):
        ours = kernels_of(step)
    assert not foreign_products(ours)
    assert foreign_products(ours | kernels_of(step)), "the check should notice cuBLAS"


def test_two_processes_train_to_the_same_digest():
    code = """
import sys, torch, sgemm_bi
sys.path.insert(0, sys.argv[1])
from support import small_llama
torch.manual_seed(0)
model = small_llama("cuda", attn_implementation="eager")
optimiser = torch.optim.AdamW(model.parameters(), 1e-3)
print(sgemm_bi.digest(model.state_dict()))
with sgemm_bi.set_batch_invariant_mode(strict=True):
    for tokens in torch.randint(1000, (100, 8, 64)).cuda():
        optimiser.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimiser.step()
print(sgemm_bi.digest(model.state_dict()))
"""
    first, second = (run_python(code, str(Path(__file__).parent)).split() for _ in range(2))
    assert first == second and first[0] != first[1]


def test_calls_follow_the_current_stream_and_do_not_wait(unchecked):
    x, step = narrow_layer()
    expected, values = step(), x.detach().clone()
    x.detach().zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()  # fills this stream's pool of memory
        torch.cuda._sleep(1_000_000_000)
        x.detach().copy_(values)
        results = step()
        assert not torch.cuda.current_stream().query()
        assert_all_same(results, expected)


GREEN = """
import sys, sgemm_bi, torch
x, w = (torch.randn(2048, 2048, device="cuda").bfloat16() for _ in range(2))
late, green = torch.zeros_like(x), torch.cuda.GreenContext.create(num_sms=16, device_id=0)
sgemm_bi.enable_batch_invariant_mode(strict=True)
expected = (x @ w).softmax(-1)
torch.cuda.synchronize()
green.set_context() if sys.argv[1] == "context" else torch.cuda.set_stream(green.Stream())
for _ in range(2):  # the first fills the allocator's pool
    late.zero_()
    torch.cuda._sleep(500_000_000)
    late.copy_(x)
    equal = torch.equal((late @ w).softmax(-1), expected)
print(equal)
"""


@pytest.mark.parametrize("way", ["context", "stream"])
def test_calls_follow_a_green_contexts_stream(way):
    assert run_python(GREEN, way) == "True"


def test_graphs_replay_a_step_and_the_mode(mode):
    x, step = narrow_layer()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def work():
        return *step(), x.detach()[:9] @ x.detach().T

    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        work()
        with torch.cuda.graph(graph, stream=stream):
            results = work()
        x.detach().normal_()
        graph.replay()
        assert_all_same(results, work())


def test_running_out_of_memory_leaves_the_engine_usable():
    x, w = randn(1, 64, device="cuda"), randn(64, 1 << 16, device="cuda")
    expected = sgemm_bi.deterministic_linear(x, w)
    with pytest.raises(torch.OutOfMemoryError):
        sgemm_bi.deterministic_linear(x.expand(1 << 24, 64), w)
    assert_same(sgemm_bi.deterministic_linear(x, w), expected)


def test_workspace_comes_from_pytorch_and_may_run_out(monkeypatch):
    _, step = narrow_layer()
    expected, empty = step(), torch.empty
    _native.forget_calls()  # a cached call asks PyTorch's allocator from C

    def refuse_bytes(*args, dtype=None, **kwargs):
        if dtype == torch.uint8:
            raise torch.OutOfMemoryError("no workspace")
        return empty(*args, dtype=dtype, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        patch.setattr(torch, "empty", refuse_bytes)
        step()
    assert_all_same(step(), expected)


def test_mixed_devices_are_refused(mode):
    on_gpu, on_cpu = torch.ones(2, 2, device="cuda"), torch.ones(2, 2)
    for call in (sgemm_bi.deterministic_linear, torch.mm):
        with pytest.raises(ValueError, match=r"cpu.*cuda:0"):
            call(on_gpu, on_cpu)


FIRST_USE = """
import logging, sys, sgemm_bi, torch
logging.basicConfig(stream=sys.stdout, format="%(message)s")
logging.getLogger("sgemm_bi").setLevel(logging.INFO)
x, w = (torch.randn(size, 256, device="cuda", dtype=torch.bfloat16) for size in (3000, 256))
graph = torch.cuda.CUDAGraph()
with sgemm_bi.set_batch_invariant_mode(strict=True):
    with torch.cuda.graph(graph):
        y = (x @ w).softmax(-1)
    graph.replay()
    sgemm_bi.set_cpu_arithmetic(sgemm_bi.fingerprint()["arithmetic"])
    print(torch.equal(y.cpu(), (x.cpu() @ w.cpu()).softmax(-1)))
"""


def test_first_use_compiles_only_what_runs_even_during_a_capture(monkeypatch, tmp_path):
    monkeypatch.setenv("SGB_CACHE_DIR", str(tmp_path))
    *log, equal = run_python(FIRST_USE).splitlines()
    assert [line.split()[0] for line in log] == ["compiling", "compiled"] * 2
    assert equal == "True"
    assert len(list(tmp_path.iterdir())) == 2
    assert run_python(FIRST_USE) == "True"


TRAINING = """
import logging, sys, sgemm_bi, torch
from sgemm_bi.torch._core import compiling_ahead
from torch.nn import functional
logging.basicConfig(stream=sys.stdout, format="%(message)s")
logging.getLogger("sgemm_bi").setLevel(logging.INFO)
x, w = (torch.randn(n, 64, device="cuda").bfloat16().requires_grad_() for n in (4096, 1024))
with sgemm_bi.set_batch_invariant_mode(strict=True):
    y = functional.linear(functional.rms_norm(x, [64], w[0]), w).view(4, 16, 1024, 64)
    out = functional.scaled_dot_product_attention(y, y, y).softmax(-1)
    compiling_ahead._spare_cores().shutdown()  # which waits for them
    print("backward")
    out.backward(torch.ones_like(out))
"""


def test_a_backward_pass_is_compiled_beside_its_forward_pass(monkeypatch, tmp_path):
    monkeypatch.setenv("SGB_CACHE_DIR", str(tmp_path))
    log = run_python(TRAINING).splitlines()
    assert any(re.match("compiled attention_(backward|dkv).* ahead", line) for line in log)
    assert log[-1] == "backward"
