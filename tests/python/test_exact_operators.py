"""What operators.ini calls exact has the same bits on a GPU, and on CPUs with and without vectors.

As a program, it prints the digests.
"""

import itertools
import json
import math
from pathlib import Path

import pytest
import sgemm_bi
import torch
from sgemm_bi.torch._aten import closed_world
from sgemm_bi.torch._aten.overrides import find_operator
from sgemm_bi.torch._core import private_dispatcher
from support import run_python
from torch.utils._pytree import tree_leaves

TYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.int32
VALUES = [
    0.0,
    -0.0,
    1,
    -1,
    0.1,
    -2.5,
    0.5,
    3,
    1e-40,
    6e-8,
    3e38,
    65504,
    math.inf,
    -math.inf,
    math.nan,
]
# They give addresses, layouts or nothing, or take only valid offsets.
UNSUITED = (
    "_assert",
    "_convert_indices",
    "_aminmax",
    "_functional",
    "empty",
    "record_stream",
    "resize",
    "set",
    "is_set_to",
)


SCRIPT = """
import runpy, sys
sys.path.insert(0, sys.argv[1])
runpy.run_module(sys.argv[2], run_name="__main__")
"""


def operand(dtype, size, turn):
    """Every pair of those values meets, and other numbers follow."""
    generator = torch.Generator().manual_seed(turn)
    special = torch.tensor(VALUES, dtype=torch.float64)
    pairs = special.repeat_interleave(len(VALUES)) if turn % 2 else special.repeat(len(VALUES))
    x = torch.cat([pairs, torch.randn(300, generator=generator).double() * 7])
    x = x[:: len(x) // size][:size] if size < 99 else x[:size]
    if dtype.is_complex:
        return torch.complex(x.float(), x.float().roll(turn + 1))
    return (
        x.float().to(dtype).masked_fill(x != x, math.nan)  # a cast gives a NaN either sign
        if dtype.is_floating_point
        else x.nan_to_num(5, 9, -9).clamp(-99, 99).to(dtype)
    )


def calls():
    """Each overload whose required arguments are all tensors, lists of them, numbers and a dim."""
    for packet in sorted(closed_world.table()["exact"]):
        for name in () if packet.startswith(UNSUITED) else private_dispatcher.overloads_of(packet):
            if (operator := find_operator(name)) and not private_dispatcher.is_mutable(operator):
                needed = [
                    each for each in operator._schema.arguments if not each.has_default_value()
                ]
                kinds = ["dim" if each.name == "dim" else str(each.type) for each in needed]
                plain = not any(each.kwarg_only for each in needed) and "Tensor" in "".join(kinds)
                if plain and set(kinds) <= {"Tensor", "List[Tensor]", "number", "dim"}:
                    yield name, operator, kinds


def argument(kind, x):
    return {
        "Tensor": x,
        "List[Tensor]": [x],
        "number": 0.1 if x.is_floating_point() else 3,
        "dim": 0,
    }[kind]


def digests(device):
    found = {}
    for dtype, size in itertools.product(TYPES, (7, 65, 525)):
        operands = [operand(dtype, size, turn).to(device) for turn in range(4)]
        for name, operator, kinds in calls():
            if (
                "searchsorted" in name
                or "bucketize" in name
                or (
                    not dtype.is_floating_point
                    and not dtype.is_complex
                    and any(
                        each in name
                        for each in ("index", "gather", "scatter", "take", "repeat", "bincount")
                    )
                )
            ):
                continue  # those need sorted values, or indices within range
            try:
                results = operator(*map(argument, kinds, operands))
            except (RuntimeError, TypeError, IndexError):  # refused, or reported
                continue
            results = results[0] if "unique" in name else results  # the rest was not asked for
            tensors = [each for each in tree_leaves(results) if isinstance(each, torch.Tensor)]
            parts = [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in tensors]
            found[f"{name} {dtype} {size}"] = sgemm_bi.digest(
                [x.masked_fill(x != x, math.nan) if x.is_floating_point() else x for x in parts]
            )
    return found


def differing(ours, others):
    assert len(ours.keys() & others.keys()) > 1500
    return sorted(
        {name.rpartition(" ")[0] for name in ours if others.get(name, ours[name]) != ours[name]}
    )


@pytest.mark.parametrize("instructions", ["default", "avx2"])
def test_other_instructions_give_the_same_bits(mode, instructions):
    here = Path(__file__)
    others = json.loads(
        run_python(SCRIPT, str(here.parent), here.stem, ATEN_CPU_CAPABILITY=instructions)
    )
    found = differing(digests("cpu"), others)
    assert not found, ", ".join(found)


@pytest.mark.gpu
def test_a_gpu_gives_the_same_bits(mode):
    found = differing(digests("cpu"), digests("cuda"))
    assert not found, ", ".join(found)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TYPES)
def test_alpha_and_a_cpus_scalar_beside_a_gpus_tensor(mode, dtype):
    x, y = (operand(dtype, 525, turn)[230:] for turn in range(2))  # which are finite
    scalar, alpha = torch.tensor(0.1), 3 if dtype == torch.int32 else 0.3

    def work(x, y):
        lists = torch._foreach_add([x], [y], alpha=alpha), torch._foreach_mul([x], [y])
        return x * scalar, x + scalar, scalar - x, x.add(y, alpha=alpha), x * 0.1, *lists

    for ours, expected in zip(work(x.cuda(), y.cuda()), work(x, y), strict=True):
        assert sgemm_bi.digest(ours) == sgemm_bi.digest(expected)


if __name__ == "__main__":
    with sgemm_bi.set_batch_invariant_mode():
        print(json.dumps(digests("cpu")))
