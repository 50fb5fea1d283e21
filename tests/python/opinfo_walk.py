"""Runs PyTorch's samples of every operator in the mode.

As a program, it takes a number of threads, and prints the digests and the samples far from f64.
"""

import contextlib
import itertools
import json
import random
import re
import sys
import warnings

import torch
from sgemm_bi import UncoveredError, digest, set_batch_invariant_mode
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

# They leave memory as it is, have sparse results, or take only one device's tensors.
UNSUITED = ("empty", "new_empty", "resize", "to_sparse", "sparse.", "jiterator", "torch.ops.aten._")
# In float64 these draw other numbers, or the samples do not survive a cast. bfloat16 has ties, and
# the last two gradients cancel between operators.
NOT_COMPARABLE = re.compile(
    "rand|normal($|[ .])|uniform|exponential|cauchy|geometric|bernoulli|multinomial|dropout"
    "|attention|as_strided"
    r"|(sort|topk|median|kthvalue|normalize|triplet_margin\w+) torch.bfloat16"
    "|hardsigmoid torch.float64"  # whose slope PyTorch keeps in float32
    "|^cov torch.float64"  # whose weights are float32
)
TOLERANCES = {"torch.float64": 1e-10, "torch.float32": 1e-4, "torch.bfloat16": 2**-3}
OPERATIONS = [op for op in op_db if not op.name.startswith(UNSUITED)]


def mode(strict=True):
    return set_batch_invariant_mode(strict=strict)


def samples_of(dtypes, most):
    """(name, operation, arguments), on the CPU. Call it in the mode, for the same on any CPU."""
    for op, dtype in itertools.product(OPERATIONS, dtypes):
        if op.supports_dtype(dtype, "cpu") and op.supports_dtype(dtype, "cuda"):
            torch.default_generator.manual_seed(0)
            random.seed(0)
            wanted = op.supports_autograd and dtype in op.supported_backward_dtypes("cuda")
            with contextlib.suppress(UncoveredError):
                found = list(itertools.islice(op.sample_inputs_func(op, "cpu", dtype, wanted), 60))
                for i, each in list(enumerate(found))[:: -(-len(found) // most) or 1]:
                    yield f"{op.full_name} {dtype} {i}", op, ((each.input, *each.args), each.kwargs)


def tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def moved(arguments, device):
    def move(value):
        if isinstance(value, torch.Tensor):
            whole = value.detach().new_empty(0).set_(value.untyped_storage().clone()).to(device)
            copy = whole.as_strided(value.shape, value.stride(), value.storage_offset())
            return copy.detach().requires_grad_(value.requires_grad)
        return device if isinstance(value, str | torch.device) and str(value) == "cpu" else value

    return tree_map(move, arguments)


def widened(arguments):
    def widen(value):
        floating = value.is_floating_point()
        return value.detach().double().requires_grad_(value.requires_grad) if floating else value

    return tree_map_only(torch.Tensor, widen, arguments)


def results_of(op, arguments):
    """Its results and then, unless the backward pass is reported, its gradients."""
    torch.default_generator.manual_seed(1)
    results = tensors(op(*arguments[0], **arguments[1]))
    leaves = [each for each in tensors(arguments) if each.requires_grad]
    roots = [each for each in results if each.requires_grad and each.is_floating_point()]
    if leaves and roots:
        grads = [torch.arange(y.numel(), device=y.device).view(y.shape) % 5 - 2 for y in roots]
        with contextlib.suppress(UncoveredError):
            grads = [grad.to(y.dtype) for grad, y in zip(grads, roots, strict=True)]
            results += tensors(torch.autograd.grad(roots, leaves, grads, allow_unused=True))
    return [each.detach() for each in results]


def outcome(op, arguments):
    """None if it is reported."""
    try:
        return results_of(op, arguments)
    except UncoveredError:
        return None


def digest_of(results):
    """A NaN's payload aside."""
    return results and digest(
        [y.masked_fill(y != y, torch.nan) if y.is_floating_point() else y for y in results]
    )


def is_close(ours, exact, eps):
    ours, exact = ours.to(torch.cdouble), exact.to(ours.dtype).to(torch.cdouble)
    scale = max([1, *exact.abs().nan_to_num(0, 0).flatten().topk(min(exact.numel(), 1))[0]])
    return ours.shape == exact.shape and ours.allclose(exact, eps, eps * float(scale), True)


def is_far(name, op, arguments, results):
    if results is None or NOT_COMPARABLE.search(name):
        return False
    exact = results_of(op, widened(moved(arguments, "cpu")))
    pairs = zip(results, exact, strict=False)  # gradients may have been reported
    return not all(is_close(*pair, TOLERANCES[name.split()[1]]) for pair in pairs)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(int(sys.argv[1]))
    with mode():
        walked = [
            (name, op, arguments, outcome(op, moved(arguments, "cpu")))
            for name, op, arguments in samples_of([torch.float32, torch.bfloat16, torch.float64], 5)
        ]
    digests = {name: digest_of(results) for name, _, _, results in walked}
    print(json.dumps({"digests": digests, "far": [each[0] for each in walked if is_far(*each)]}))
