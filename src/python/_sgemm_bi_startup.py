"""Registers sgemm-bi's quantiser with transformers, if and when a program imports that.

Without it, `from_pretrained` would give a quantised model random weights. sgemm_bi.pth runs this
when Python starts, so it imports nothing new.
"""

import os
import sys

_REGISTRY, _QUANTIZER = "transformers.quantizers.auto", "sgemm_bi.transformers.quantizer"

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Finder:
    def find_spec(self, name: str, path: "Any", target: "Any" = None) -> "Any":
        if name != _REGISTRY:
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path, target)
        if spec is not None:
            run = spec.loader.exec_module

            def run_and_register(module: object) -> None:
                run(module)
                __import__(_QUANTIZER)

            spec.loader.exec_module = run_and_register
        return spec


def register() -> None:
    if _REGISTRY in sys.modules:
        __import__(_QUANTIZER)


def allow_plugin() -> None:
    """A list of vLLM's plug-ins that left ours out would silently give vLLM's own bits."""
    allowed = os.environ.get("VLLM_PLUGINS")
    if (
        os.environ.get("SGB_VLLM") == "1"
        and allowed is not None
        and "sgemm_bi" not in allowed.split(",")
    ):
        os.environ["VLLM_PLUGINS"] = f"{allowed},sgemm_bi"


sys.meta_path.insert(0, _Finder())
allow_plugin()
