import gc

import pytest
import sgemm_bi
import torch
from sgemm_bi import _native
from sgemm_bi.torch._core import cached_calls, fast_paths


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="there is no GPU"))


def pytest_collection_finish():
    """Or every full collection would walk all of PyTorch and transformers again."""
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    if fast_paths.CHECKED and (counts := cached_calls.compared):
        terminalreporter.line(
            f"{counts.total()} cached calls of {len(counts)} kinds were recomputed"
        )


@pytest.fixture
def unchecked():
    """For a test of what a cached call leaves out, which SGB_FAST_PATHS=check would put back."""
    _native.check_calls(False)
    yield
    _native.check_calls(fast_paths.CHECKED)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def clean_state():
    torch.manual_seed(0)
    sgemm_bi.uncovered_operations(reset=True)
    if torch.cuda.is_available():
        sgemm_bi.set_cpu_arithmetic(sgemm_bi.fingerprint("cuda")["fp8_arithmetic"])
    yield
    sgemm_bi.set_cpu_arithmetic("hopper")
    assert not sgemm_bi.is_batch_invariant_mode_enabled()


@pytest.fixture
def mode():
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        yield
