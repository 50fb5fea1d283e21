import pytest
import sgemm_bi
import torch


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if "gpu" in item.keywords:
                item.add_marker(pytest.mark.skip(reason="there is no GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def clean_state():
    torch.manual_seed(0)
    sgemm_bi.uncovered_operations(reset=True)
    if torch.cuda.is_available():
        sgemm_bi.set_cpu_arithmetic(sgemm_bi.fingerprint("cuda")["arithmetic"])
    yield
    sgemm_bi.set_cpu_arithmetic("hopper")
    assert not sgemm_bi.is_batch_invariant_mode_enabled()


@pytest.fixture
def mode():
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        yield
