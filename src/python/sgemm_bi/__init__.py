"""Matrix products whose bits never change: not between runs, with the batch, or on a CPU.

Importing this starts no CUDA and compiles nothing. Names that need PyTorch import it on first use.
"""

import importlib
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import _sgemm_bi_startup

from sgemm_bi import _native
from sgemm_bi.engine import Engine as Engine
from sgemm_bi.engine import get_cpu_arithmetic as get_cpu_arithmetic
from sgemm_bi.engine import set_cpu_arithmetic as set_cpu_arithmetic

if TYPE_CHECKING:
    from sgemm_bi import batch_invariant_ops as batch_invariant_ops
    from sgemm_bi import flash_attn as flash_attn
    from sgemm_bi import linalg as linalg
    from sgemm_bi import torch as torch
    from sgemm_bi import vllm as vllm
    from sgemm_bi.torch import *  # noqa: F403
    from sgemm_bi.transformers import *  # noqa: F403

__version__ = _native.version()

_SUBMODULES = ("batch_invariant_ops", "flash_attn", "linalg", "torch", "vllm")


def _exports_of(package: str) -> list[str]:
    """A package lists its public names once, as `import name as name`. This does not run it."""
    source = (Path(__file__).parent / package / "__init__.py").read_text(encoding="utf-8")
    return re.findall(r"\b(\w+) as \1\b", source)


_HOMES = {name: package for package in ("torch", "transformers") for name in _exports_of(package)}

if not TYPE_CHECKING:
    __all__ = ["Engine", *_HOMES]

    def __getattr__(name: str) -> Any:
        if name in _SUBMODULES:
            return importlib.import_module(f"sgemm_bi.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'sgemm_bi' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"sgemm_bi.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *_SUBMODULES, *_HOMES})


_sgemm_bi_startup.register()  # where the package lies in a folder whose .pth files are not run
