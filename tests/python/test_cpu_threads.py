"""In the mode, the CPU engine runs on PyTorch's threads."""

from support import run_python

SHARING = """
import os, signal, sgemm_bi, torch
from pathlib import Path

def threads():
    return set(os.listdir("/proc/self/task"))

def ticks(names):
    stats = (Path(f"/proc/self/task/{name}/stat").read_text() for name in names)
    return sum(int(each.rpartition(")")[2].split()[11]) for each in stats)

def is_whole(x):
    return set((x / 1).view(torch.int32)[::1000].tolist()) == {5}

torch.set_num_threads(3)
torch.set_flush_denormal(True)  # which the pool inherits as it starts
before = threads()
tiny = torch.full([1 << 22], 5, dtype=torch.int32).view(torch.float32)
pool, a = threads() - before, torch.ones(1024, 1024, dtype=torch.bfloat16)
with sgemm_bi.set_batch_invariant_mode(allow=["cpu::flush_denormal"]):
    idle = ticks(pool)
    a @ a
    print("works", ticks(pool) > idle, "keeps subnormals", all(is_whole(tiny) for _ in range(5)))
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(0 if is_whole(tiny) else 1)
    print("child", os.waitpid(child, 0)[1])
print("still flushes", not (tiny * 1).view(torch.int32).any(), "lives", pool <= threads())
"""


def test_pytorchs_threads_work_and_are_left_as_they_were():
    assert run_python(SHARING, OMP_WAIT_POLICY="passive").splitlines() == [
        "works True keeps subnormals True",
        "child 0",
        "still flushes True lives True",
    ]
