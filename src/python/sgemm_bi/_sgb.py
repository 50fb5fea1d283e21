"""The `sgb` command of the wheel."""

import ctypes
import os
import signal
import sys
from pathlib import Path

from sgemm_bi import _native


def main() -> int:
    # NVIDIA's wheels, wherever Python finds them, give NVRTC and the benchmark's baseline.
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))
    if "bench" in sys.argv:
        for name in ("cublasLt", "cublas"):
            pattern = f"nvidia/cu*/lib/lib{name}.so.*"
            for library in [path for root in sys.path for path in Path(root).glob(pattern)][:1]:
                ctypes.CDLL(str(library))
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    return _native.sgb(*map(os.fsencode, sys.argv[1:]))
