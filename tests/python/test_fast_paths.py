"""What rests on PyTorch's memory layout is tested first, and can be turned off or checked."""

import ctypes
import json
import mmap

import pytest
import sgemm_bi
import torch
from sgemm_bi import _native
from sgemm_bi.torch._core import cached_calls
from sgemm_bi.torch._dispatch import routing, self_tests, table
from support import run_python

PROGRAM = """
import json, sys, warnings, torch
from sgemm_bi import _native
exec(sys.argv[1])
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import sgemm_bi.torch
    exec(sys.argv[2])

    def runs_python(work):
        files = []
        work()
        sys.setprofile(lambda frame, event, what: files.append(what is _native.run))
        work()
        sys.setprofile(None)
        return any(files)

    a = torch.arange(64.0).view(8, 8) / 7
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        facts = {"slow": [runs_python(lambda: a @ a), runs_python(a.sum)]}
        facts["digest"] = sgemm_bi.digest([(a @ a).softmax(-1), a.sum(), a.sigmoid()])
    facts["warnings"] = [str(each.message) for each in caught if each.category is RuntimeWarning]

    # Another library arrives, is covered by the mode, and leaves.
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm", lambda a, b: torch.full((8, 8), 7.0), "CPU")
        with sgemm_bi.set_batch_invariant_mode():
            assert (a @ a)[0, 0] != 7 and "aten::mm" in str(sgemm_bi.uncovered_operations())
        assert (a @ a)[0, 0] == 7
    with sgemm_bi.set_batch_invariant_mode():
        assert (a @ a)[0, 0] != 7
    assert (a @ a)[0, 0] != 7
print(json.dumps(facts))
"""


def facts_of(before="", after="", setting="1"):
    facts = json.loads(run_python(PROGRAM, before, after, SGB_FAST_PATHS=setting))
    a = torch.arange(64.0).view(8, 8) / 7
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        assert facts["digest"] == sgemm_bi.digest([(a @ a).softmax(-1), a.sum(), a.sigmoid()])
    return facts["slow"], facts["warnings"]


def test_this_pytorch_has_every_fast_path_for_every_operator(mode):
    assert cached_calls.CACHES and self_tests.can_patch() and self_tests.can_read_stacks()
    assert routing._failures == []


def test_the_switch_turns_them_off_without_a_warning():
    assert facts_of(setting="0") == ([True, True], [])


def test_a_wrong_setting_is_refused():
    with pytest.raises(AssertionError, match="SGB_FAST_PATHS is 'off', not 0, 1 or check"):
        run_python("import sgemm_bi.torch", SGB_FAST_PATHS="off")


@pytest.mark.parametrize(
    ("before", "after", "slow", "words"),
    [
        (
            "real = _native.probe_tensor; _native.probe_tensor = lambda: (real()[0], 8)",
            "",
            [True, True],
            "cannot repeat calls from C",
        ),
        (  # pybind11's objects hold something else, which is no address
            "",
            "from sgemm_bi.torch._dispatch import table; table._members = lambda _, n: [24, 8][:n]",
            [True, False],
            "cannot patch the dispatch table",
        ),
        (
            "real = _native.read_stack; _native.read_stack = lambda stack: real(stack + 8)",
            "",
            [True, False],
            "cannot repeat operators from C",
        ),
    ],
    ids=["tensors", "table", "stack"],
)
def test_another_layout_gives_one_warning_and_the_same_bits(before, after, slow, words):
    found, (warning,) = facts_of(before, after)
    assert found == slow and words in warning and torch.__version__ in warning


def test_bad_addresses_raise_and_do_not_crash():
    with mmap.mmap(-1, 2 * mmap.PAGESIZE) as pages:
        start = ctypes.addressof(ctypes.c_char.from_buffer(pages))
        end = start + mmap.PAGESIZE
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(end), mmap.PAGESIZE, 0) == 0
        assert _native.read_memory(start, mmap.PAGESIZE) == bytes(mmap.PAGESIZE)
        for address in 0, 8, end - 8, end, 1 << 63:
            with pytest.raises(OSError, match="cannot be read"):
                _native.read_memory(address, 16)
            with pytest.raises(OSError, match="cannot be read"):
                _native.read_stack(address)
    with pytest.raises(OSError):
        table.is_compiled(2.5)


STALE = """
import sgemm_bi, torch
from sgemm_bi.torch._core import cached_calls
from sgemm_bi.torch._ops.rows import reduce_middle

x, operation = torch.ones(1, 4, 1), [0]
stale = cached_calls.cached(lambda x: reduce_middle(x, operation[0], x.dtype, False))
sgemm_bi.enable_batch_invariant_mode()
for _ in range(3):
    x[0] @ x[0].T, x + x, stale(x)
print(sorted(cached_calls.compared.items()))
operation[0] = 1  # which the cache cannot know
try:
    stale(x)
except AssertionError as error:
    print(error)
"""


def test_the_check_recomputes_each_cached_call_and_catches_a_stale_one():
    counts, error = run_python(STALE, SGB_FAST_PATHS="check").splitlines()
    assert counts == "[('<lambda>', 2), ('aten::add.Tensor', 2), ('aten::mm', 2)]"
    assert error == "sgemm-bi's cached call of <lambda> differs from a fresh one"


def test_checking_forgets_a_call_that_met_a_switch_of_the_mode():
    """Another thread switches it after C has repeated the call, and before Python runs it."""
    code = """
import sgemm_bi, torch
from sgemm_bi import _native
from sgemm_bi.torch import mode
sgemm_bi.enable_batch_invariant_mode()
own = mode._installation._made[torch.ops.aten.mm.default, "CPU"]._open
x, settings = torch.ones(2, 2), own.settings
for own.settings in settings, settings, None:
    x @ x
own.settings = settings
own.route.send(True)
_native.forget_calls()
print((2 * x @ x).sum().item())
"""
    assert run_python(code, SGB_FAST_PATHS="check") == "16.0"
