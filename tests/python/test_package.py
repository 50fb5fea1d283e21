import ast
import importlib.metadata
import io
import logging
import re
import subprocess
import sys
from pathlib import Path

import pytest
import sgemm_bi
import torch
from sgemm_bi import _native, _progress, engine
from support import run_python


def test_importing_loads_neither_pytorch_nor_cuda():
    loaded = run_python(
        "import sys, sgemm_bi; sgemm_bi.Engine('cpu'); maps = open('/proc/self/maps').read();"
        "print('torch' in sys.modules, [n for n in ('libcuda', 'nvrtc', 'libtorch') if n in maps])"
    )
    assert loaded == "False []"


def test_the_plugin_for_vllm_does_nothing_while_it_is_off():
    code = """
import os, sys
from importlib.metadata import entry_points
groups = "vllm.general_plugins", "vllm.platform_plugins"
results = [entry_points(group=each)["sgemm_bi"].load()() for each in groups]
print(results, {"torch", "vllm"} & set(sys.modules), os.environ["VLLM_PLUGINS"])
"""
    assert run_python(code, SGB_VLLM="0", VLLM_PLUGINS="other") == "[None, None] set() other"


def test_a_list_of_vllms_plugins_cannot_leave_it_out():
    show = "import os; print(os.environ['VLLM_PLUGINS'], os.environ['SGB_VLLM'])"
    assert run_python(show, SGB_VLLM="1", VLLM_PLUGINS="other") == "other,sgemm_bi 1"
    enable = "import sgemm_bi; sgemm_bi.vllm.enable()"
    assert run_python(f"{enable}; {show}", VLLM_PLUGINS="other") == "other,sgemm_bi 1"


def test_a_missing_pytorch_is_named():
    message = run_python(
        "import sys; sys.modules['torch'] = None\nimport sgemm_bi\n"
        "try: sgemm_bi.Linear\nexcept ImportError as error: print(error)"
    )
    assert "sgemm-bi[torch]" in message


def test_every_name_is_at_the_top_and_in_the_torch_module():
    assert set(sgemm_bi.__all__) == {
        "Engine",
        "prepare_model",
        "prepare_trainer",
        *sgemm_bi.torch.__all__,
    }
    assert len(sgemm_bi.__all__) > 30 and callable(sgemm_bi.prepare_model)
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


def test_an_old_pytorch_is_named():
    message = run_python(
        "import sgemm_bi, torch; torch.__version__ = type(torch.__version__)('2.10.1+cu128')\n"
        "try: sgemm_bi.Linear\nexcept ImportError as error: print(error)"
    )
    assert re.search(r"2\.11 or later.*2\.10\.1", message)


def test_nvrtc_is_sought_along_the_python_path_and_then_asked_for(monkeypatch, tmp_path):
    wheel = tmp_path / "nvidia/cu13/lib/libnvrtc.so.13"

    def create(device, threads, path, log):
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


def test_the_wheel_installs_sgb():
    def sgb(*arguments):
        command = [str(Path(sys.executable).with_name("sgb")), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    installed = [file for file in importlib.metadata.files("sgemm-bi") if file.name == "sgb"]
    assert installed
    assert sgb("--version").stdout == f"sgb {sgemm_bi.__version__}\n"
    assert "digest qr scalar" in sgb("verify", "--device", "cpu", "--family", "qr").stdout
    refused = sgb("train")
    assert refused.returncode == 2
    assert refused.stderr.startswith("sgb: 'train' is not a command")


def private_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.FunctionDef):
            yield node.name if hasattr(torch.nn.Module, node.name) else ""
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))
        elif isinstance(node, ast.Import):
            yield from (part for alias in node.names for part in alias.name.split("."))
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            name = node.value.partition(".")[0]
            yield name if name.isidentifier() and hasattr(torch.ops.aten, name) else ""


def test_only_a_few_modules_use_other_libraries_private_names():
    trees = {
        str(path.relative_to(sgemm_bi.__path__[0])): ast.parse(path.read_text())
        for path in Path(sgemm_bi.__file__).parent.rglob("*.py")
    }
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    ours |= {
        node.attr if isinstance(node, ast.Attribute) else node.id
        for node in nodes
        if isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store)
    }
    ours |= {"_asdict", "_fields", "_make", "_replace"}  # a named tuple's public interface
    ours.add("_sgemm_bi_startup")
    ours -= set(dir(torch.nn.Module))
    users = {
        file
        for file, tree in trees.items()
        for name in private_names(tree)
        if re.match("_[a-zA-Z]", name) and name not in ours
    }
    assert users - {"vllm/_private.py"} == {
        "torch/_core/private.py",
        "torch/_core/private_dispatcher.py",
        "torch/_core/private_distributed.py",
        "transformers/_private.py",
        "transformers/trainers/_private.py",
    }


LEVELS = [
    "torch._core",
    "torch._ops",
    "torch._aten",
    "torch._dispatch",
    "torch",
    "audit",
    "transformers",
    "vllm",
]


def level_of(module):
    """-1 for what needs no PyTorch. The other modules at the top count as public ones of torch/."""
    name = module.removeprefix("sgemm_bi.") + "."
    if name.startswith(("_", "engine.", "sgemm_bi.")):
        return -1
    return next((i for i, each in enumerate(LEVELS) if name.startswith(each + ".")), 4)


def test_imports_point_down():
    root, seen = Path(sgemm_bi.__path__[0]), set()
    for path in root.rglob("*.py"):
        own = level_of(".".join(path.relative_to(root.parent).with_suffix("").parts))
        for node in ast.walk(ast.parse(path.read_text())) if path != root / "__init__.py" else ():
            if isinstance(node, ast.ImportFrom) and node.module.startswith("sgemm_bi"):
                levels = {level_of(f"{node.module}.{alias.name}") for alias in node.names}
                assert max(levels) <= own, f"{path} imports from {node.module}"
                seen |= levels
    assert seen == set(range(-1, len(LEVELS)))


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("stream", [Terminal, io.StringIO])
def test_compiling_shows_on_a_terminal_and_in_the_log(monkeypatch, caplog, stream):
    monkeypatch.setattr(sys, "stderr", stream())
    caplog.set_level(logging.INFO, "sgemm_bi")
    progress = _progress.Progress()
    progress("a, b", 0, 2)
    assert sys.stderr.getvalue().endswith("(0 done): a, b") == (stream is Terminal)
    for report in [("a", 1, 2), ("b", 2, 2), ("a note", 0, 0), ("a note", 0, 0)]:
        progress(*report)
    assert sys.stderr.getvalue().rpartition("\033[K")[2] == ""
    assert [(record.levelname, record.message[:16]) for record in caplog.records] == [
        ("INFO", "compiling a, b"),
        ("INFO", "compiled a in 0."),
        ("INFO", "compiled b in 0."),
        ("WARNING", "sgemm-bi: a note"),
    ]
