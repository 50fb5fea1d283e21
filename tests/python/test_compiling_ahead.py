"""The calls whose kernels are compiled ahead must be valid, or that would quietly do nothing."""

import pytest
import sgemm_bi
import torch
from sgemm_bi import _c, _native
from sgemm_bi.torch._core import compiling_ahead, launch
from support import DTYPES, small_llama


@pytest.fixture
def announced(monkeypatch):
    """The calls that are named as if kernels were being compiled. Each must pass the C checks."""
    calls = []

    def check(engine, later):
        for call in later():
            _native.unclaimed_kernels(engine, call)
            calls.append(call[0])

    monkeypatch.setattr(compiling_ahead, "_cores", lambda: 2)
    monkeypatch.setattr(launch, "is_cold", lambda: True)
    monkeypatch.setattr(launch, "compile_ahead", check)
    return calls


def test_the_usual_calls_are_valid():
    fused = (compiling_ahead.other_fused_calls(each) for each in (_c.F32, _c.BF16, _c.F16))
    for call in sum(fused, compiling_ahead._usual_calls()):
        assert _native.unclaimed_kernels(launch.engine_for(torch.device("cpu")), call) == []


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("cores", "guesses"), [(2, set()), (8, {"attention", "attention_backward"})]
)
def test_only_many_cores_guess_at_attention(mode, announced, monkeypatch, dtype, cores, guesses):
    monkeypatch.setattr(compiling_ahead, "_cores", lambda: cores)
    torch.nn.Linear(3, 5, dtype=dtype)(torch.ones(7, 3, dtype=dtype))
    assert set(announced) == {"product", *guesses}


@pytest.mark.parametrize("prepared", [False, True])
def test_a_forward_pass_names_its_backward_pass(device, mode, announced, prepared):
    model, tokens = small_llama(device), torch.randint(1000, (2, 16), device=device)
    if prepared:
        sgemm_bi.prepare_model(model)
    model(tokens, labels=tokens)
    own = {"gated_backward", "log_probs_backward"} if prepared else {"elementwise"}
    assert {"product", "attention_backward", "rows_backward", *own} <= set(announced)


@pytest.mark.parametrize("prepared", [False, True])
@torch.no_grad()
def test_inference_names_nothing(device, mode, announced, prepared):
    model = sgemm_bi.prepare_model(small_llama(device)) if prepared else small_llama(device)
    model(torch.randint(1000, (2, 16), device=device))
    assert announced == []
