"""A program ends cleanly although one of gloo's threads is late, as they are on a busy machine."""

from support import run_python

PROGRAMS = """
import hashlib, os, sgemm_bi.torch, signal, sys, threading, torch
import torch._dynamo  # which would keep the group alive if it were imported later
import torch.distributed as dist

def in_the_mode(model):
    with sgemm_bi.set_batch_invariant_mode():
        model(torch.ones(3)).sum().backward()

def accumulating(model):
    accumulator = sgemm_bi.GradientAccumulator(model.parameters())
    model(torch.ones(3)).sum().backward()
    accumulator.add()
    accumulator.finish()

def row_parallel(model):
    sgemm_bi.RowParallelLinear(3, 3)(model(torch.ones(3))).sum().backward()

def dawdle(future):
    if threading.current_thread() is not threading.main_thread():
        late.set()
        hashlib.pbkdf2_hmac("sha256", b"", b"", 500_000)  # busy, without the GIL
        os.write(1, b".")

def train(use):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 3))
    use(model)
    while not late.is_set():
        work = dist.all_reduce(torch.ones(1 << 20), async_op=True)
        called = work.get_future().then(dawdle)
        while not (late.wait(0.001) or called.done()):
            pass
    dist.destroy_process_group()
    return model

late = threading.Event()
freeing = [in_the_mode, accumulating, row_parallel, sgemm_bi.replicate_biases]
for use in [*freeing, None]:
    if not (child := os.fork()):
        signal.alarm(50)
        if use:
            train(use)
            os._exit(0)
        kept = train(in_the_mode)
        sys.exit()
    print(use.__name__ if use else "exiting", os.waitpid(child, 0)[1], flush=True)
"""


def test_a_late_thread_finishes_when_the_model_is_freed_and_at_exit():
    assert run_python(PROGRAMS, GLOO_SOCKET_IFNAME="lo").splitlines() == [
        ".in_the_mode 0",
        ".accumulating 0",
        ".row_parallel 0",
        ".replicate_biases 0",
        ".exiting 0",
    ]
