import faulthandler
import os
import re
import subprocess
import sys

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def randn(*shape, dtype=torch.bfloat16, device="cpu", grad=False):
    return torch.randn(*shape).to(device, dtype).requires_grad_(grad)


def at_odd_address(tensor):
    """A copy such as a memory-mapped safetensors file gives."""
    data = bytearray(1) + bytes(tensor.detach().flatten().view(torch.uint8).tolist())
    return torch.frombuffer(data, dtype=tensor.dtype, offset=1).view(tensor.shape)


def assert_same(actual, expected):
    """Byte for byte, so NaNs and the signs of zeros count."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    a, b = (t.detach().cpu().flatten().clone().view(torch.uint8) for t in (actual, expected))
    assert torch.equal(a, b), f"{int((a != b).sum())} of {a.numel()} bytes differ"


def gradients(y, grad, *inputs):
    return y.detach(), *torch.autograd.grad(y, inputs, grad)


def assert_all_same(actual, expected):
    for mine, theirs in zip(actual, expected, strict=True):
        assert_same(mine, theirs)


def kernels_of(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    on_gpu = torch.autograd.DeviceType.CUDA
    return {event.name for event in profile.events() if event.device_type == on_gpu}


def foreign_products(kernels):
    ours = re.compile(r"gemm_(fma|mma|wgmma)_")
    product = re.compile(r"gemm|gemv|nvjet|cublas|xmma|splitk|dot_kernel|triton_tem", re.I)
    assert any(ours.match(name) for name in kernels), kernels
    return {name for name in kernels if product.search(name) and not ours.match(name)}


def run_python(code, *arguments, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def run_ranks(work, count, *arguments):
    """In processes that are forked from one which has only imported libraries.

    TRL would start CUDA there, which does not survive a fork.
    """
    trl = [each for each in sys.modules if each.startswith("trl.trainer.")]
    modules = ["sgemm_bi.torch", "torch._dynamo", *trl * (not torch.cuda.is_available())]
    torch.multiprocessing.set_forkserver_preload(modules)
    torch.multiprocessing.start_processes(
        _on_loopback, (work, *arguments), count, start_method="forkserver"
    )


def _on_loopback(rank, work, *arguments):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    faulthandler.dump_traceback_later(400, exit=True)  # if the ranks wait for each other
    work(rank, *arguments)


def small_llama(device, dtype=torch.bfloat16, **settings):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=1000,
        hidden_size=128,
        intermediate_size=352,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        **settings,
    )
    return transformers.LlamaForCausalLM(config).to(device, dtype)


def runs_here():
    """Only one ascending chain loses every one of the ones."""
    row = torch.tensor([2.0**24] + [1.0] * 255)
    return torch.dot(row, torch.ones(256)).item() == 2**24
