"""In the mode every operator is ours, exact or reported."""

import json
import re
import sys
from pathlib import Path

import pytest
import sgemm_bi
import torch
from sgemm_bi import UncoveredError, UncoveredWarning, set_batch_invariant_mode
from sgemm_bi.torch._aten import catalog, closed_world
from sgemm_bi.torch._aten.halves import rounds_at_once
from support import assert_same, run_python

pytestmark = pytest.mark.filterwarnings("ignore")


def walk_in_a_process(*arguments, **environment):
    """PyTorch makes some samples in the order of a set, so the hash seed is fixed."""
    path = Path(__file__).with_name("opinfo_walk.py")
    script = f"import runpy; runpy.run_path({str(path)!r}, run_name='__main__')"
    return json.loads(run_python(script, *arguments, PYTHONHASHSEED="0", **environment))


@pytest.fixture(scope="module")
def walked():
    return walk_in_a_process("1")


def test_each_sample_is_reported_or_close_to_float64(walked):
    reported = list(walked["digests"].values()).count(None)
    assert reported > 500 and len(walked["digests"]) - reported > 2500
    assert not walked["far"]


def test_each_sample_has_the_same_bits_without_vectors_and_on_more_threads(walked):
    assert walk_in_a_process("3", ATEN_CPU_CAPABILITY="default")["digests"] == walked["digests"]


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
def test_each_sample_has_the_same_bits_on_the_gpu(autocast, mode):
    import opinfo_walk as walk  # which takes seconds

    differing, types = [], [torch.float32, torch.bfloat16, torch.float16]
    for name, op, arguments in walk.samples_of(types, 2 if autocast else 12):
        digests = []
        for device in "cpu", "cuda":
            with torch.autocast(device, torch.bfloat16, autocast):
                try:
                    digests.append(walk.digest_of(walk.outcome(op, walk.moved(arguments, device))))
                except (RuntimeError, TypeError, ValueError):
                    digests.append(None)  # PyTorch refuses it there
                    assert autocast or device == "cuda"
        differing += [name] if all(digests) and digests[0] != digests[1] else []
    assert not differing, ", ".join(differing)


def test_the_table_lists_what_the_mode_runs():
    table, overrides = closed_world.table(), catalog.computing()
    assert table["ours"] == {closed_world.base_name(each.qualified_name) for each in overrides}
    on_cpu = {
        closed_world.base_name(each.qualified_name)
        for each in overrides
        if "CUDA" not in each.keys or each.gated
    }
    in_some_cases = {"round", "unique_dim"}
    gradients = {"prod", "cumprod", "median", "nanmedian"}
    assert table["ours"] & table["exact"] == (on_cpu | in_some_cases) - gradients


def test_a_report_names_the_operator_and_how_to_allow_it(device):
    x = torch.rand(5, device=device)
    expected = x.i0()
    with set_batch_invariant_mode(strict=True):
        with pytest.raises(UncoveredError, match=re.escape('allow=["aten::i0"]')):
            x.i0()
        for work in x.double().erf, x.long().i0, x.sinc, lambda: torch._foreach_erfc([x]):
            with pytest.raises(UncoveredError):
                work()
        assert x.long().prod() == 0 and x.double().add(1).reciprocal().max() <= 1
    with (
        set_batch_invariant_mode(strict=True, allow=["i0"]),
        pytest.warns(UncoveredWarning),
    ):
        assert_same(x.i0(), expected)
    assert list(sgemm_bi.uncovered_operations().values()) == [1]


def test_an_operator_that_nobody_classified_is_reported(device):
    for _ in range(2):
        with torch.library._scoped_library("stranger", "DEF") as library:
            library.define("twice(Tensor x) -> Tensor")
            library.impl("twice", lambda x: x + x, "CompositeExplicitAutograd")
            x = torch.ones(3, device=device)
            with set_batch_invariant_mode(strict=True):
                assert torch.ops.stranger.twice(x.long()).tolist() == [2, 2, 2]
                with pytest.raises(UncoveredError, match="stranger::twice"):
                    torch.ops.stranger.twice(x)
            assert torch.ops.stranger.twice(x).tolist() == [2, 2, 2]


def test_exact_operators_and_the_mode_off_run_no_python(device):
    x, calls = torch.randn(8, device=device), []

    def traced(work):
        sys.setprofile(
            lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None
        )
        work()
        sys.setprofile(None)

    # Where PyTorch rounds f64 to f16 at once, a CPU's cast is not exact, and has an override.
    dtype = torch.float32 if device == "cpu" and rounds_at_once() else torch.bfloat16
    with set_batch_invariant_mode():
        traced(lambda: torch.cat([x.floor().neg(), x.abs().view(2, 4)[0]]).to(dtype).argmax())
    traced(lambda: (x.exp() * 2 + x / 3).lgamma().cumsum(0).normal_())
    assert calls == ["<lambda>"] * 2


@pytest.mark.parametrize("number", [3, 0.1, True])
@pytest.mark.parametrize("shape", [(), (3,)])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int32, torch.float32, torch.float64])
def test_numbers_reach_pytorchs_kernels_as_they_are(device, dtype, shape, number):
    def work():
        x = torch.full(shape, 7, dtype=dtype, device=device)
        return x + number, x * number, number * x, x.long() // int(number + 1), 5 - x

    expected = work()
    with set_batch_invariant_mode(strict=True):
        for ours, theirs in zip(work(), expected, strict=True):
            assert_same(ours, theirs)
