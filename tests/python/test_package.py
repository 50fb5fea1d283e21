import importlib.metadata
from pathlib import Path

import pytest
import sgemm_bi
import torch
from sgemm_bi import _native, engine
from support import run_python


def test_importing_loads_neither_pytorch_nor_cuda():
    loaded = run_python(
        "import sys, sgemm_bi; sgemm_bi.Engine('cpu'); maps = open('/proc/self/maps').read();"
        "print('torch' in sys.modules, [n for n in ('libcuda', 'nvrtc', 'libtorch') if n in maps])"
    )
    assert loaded == "False []"


def test_a_missing_pytorch_is_named():
    message = run_python(
        "import sys; sys.modules['torch'] = None\nimport sgemm_bi\n"
        "try: sgemm_bi.Linear\nexcept ImportError as error: print(error)"
    )
    assert "sgemm-bi[torch]" in message


def test_every_name_is_at_the_top_and_in_the_torch_module():
    assert set(sgemm_bi.__all__) == {"Engine", *sgemm_bi.torch.__all__}
    for name in sgemm_bi.torch.__all__:
        assert getattr(sgemm_bi, name) is getattr(sgemm_bi.torch, name)
        assert name in dir(sgemm_bi)
    assert not hasattr(sgemm_bi, "nothing")


def test_the_wheel_is_typed_and_on_the_stable_abi():
    extension = Path(_native.__file__)
    assert extension.name == "_native.abi3.so"
    assert extension.with_name("py.typed").exists()
    assert extension.with_name("_native.pyi").exists()
    assert sgemm_bi.__version__ == importlib.metadata.version("sgemm-bi")


def test_a_feature_names_the_pytorch_that_it_needs(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.4.1+cu121")
    with pytest.raises(RuntimeError, match=r"mode needs PyTorch 2\.9 or later.*2\.4\.1"):
        sgemm_bi.enable_batch_invariant_mode()


def test_nvrtc_is_sought_along_the_python_path_and_then_asked_for(monkeypatch, tmp_path):
    wheel = tmp_path / "nvidia/cu13/lib/libnvrtc.so.13"

    def create(device, threads, path):
        if path != str(wheel):
            raise RuntimeError("found no usable NVRTC")
        return "engine"

    monkeypatch.delenv("SGB_NVRTC", raising=False)
    monkeypatch.setattr(_native, "create", create)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RuntimeError, match=r"sgemm-bi\[nvrtc\].*bundled"):
        sgemm_bi.Engine(0)
    wheel.parent.mkdir(parents=True)
    wheel.touch()
    assert engine.create_engine(0) == "engine"
