"""Whether vLLM has a GPU, and its runner's Triton kernels where it has none."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

from vllm import platforms


@functools.cache
def has_gpu() -> bool:
    """It does not start CUDA, since vLLM may yet fork."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and platforms.cuda_platform_plugin() is not None


def _interpret_triton() -> None:
    """TRITON_INTERPRET would come too late, since a trainer may have imported Triton already."""
    import triton
    import vllm.config.vllm
    from triton.language.extra import libdevice
    from triton.runtime.interpreter import InterpretedFunction
    from vllm import triton_utils

    interpreted = functools.cache(InterpretedFunction)

    def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        return interpreted(kernel.fn).run(*args, **kwargs)

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return interpreted(function.fn)(*args, **kwargs)

    triton.JITFunction.run, triton.JITFunction.__call__ = run, call
    vars(triton_utils).update(
        HAS_TRITON=True, triton=triton, tl=triton.language, tldevice=libdevice
    )
    vllm.config.vllm.HAS_TRITON = True


@functools.cache
def use_the_cpu() -> None:
    """vLLM may have found no platform before the plug-in was on, and its modules hold that one."""
    from vllm.utils.platform_utils import is_pin_memory_available

    from sgemm_bi.vllm.cpu_platform import Cpu

    platforms.current_platform.__class__ = Cpu
    is_pin_memory_available.cache_clear()
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and "PIN_MEMORY" in vars(module):
            vars(module)["PIN_MEMORY"] = False
    _interpret_triton()
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # or a rank needs a NUMA node
    os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")  # OpenMP hangs after a fork
