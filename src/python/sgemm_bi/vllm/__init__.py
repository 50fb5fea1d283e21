"""The plug-in for vLLM. Off, it changes nothing and imports no PyTorch."""

from __future__ import annotations

import os
import sys

from _sgemm_bi_startup import allow_plugin

_SWITCH = "SGB_VLLM"


def is_enabled() -> bool:
    value = os.environ.get(_SWITCH, "")
    if value not in ("", "0", "1"):
        raise ValueError(f"{_SWITCH} is {value!r}, not 0 or 1")
    return value == "1"


def enable() -> None:
    """Makes every engine that this process starts from now on serve with sgemm-bi's bits."""
    os.environ[_SWITCH] = "1"
    allow_plugin()
    if "vllm.platforms" in sys.modules:  # which may have looked for its plug-ins already
        install()


def install() -> None:
    """vLLM calls this in each of its processes."""
    if is_enabled():
        from sgemm_bi.vllm import devices

        if not devices.has_gpu():
            devices.use_the_cpu()  # before the rest imports vLLM's kernels
        from sgemm_bi.vllm.installation import install_once

        install_once()


def choose_platform() -> str | None:
    """vLLM calls this first. With a GPU, its own platform serves."""
    if not is_enabled():
        return None
    from sgemm_bi.vllm.devices import has_gpu

    return None if has_gpu() else "sgemm_bi.vllm.cpu_platform.Cpu"
