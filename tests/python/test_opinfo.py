"""PyTorch's own samples for every operation that the mode overrides, against f64."""

import pytest
import torch
from sgemm_bi import set_batch_invariant_mode
from support import DTYPES
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

NAMES = {
    "mm",
    "addmm",
    "bmm",
    "baddbmm",
    "addbmm",
    "mv",
    "addmv",
    "dot",
    "vdot",
    "matmul",
    "einsum",
}
NAMES |= {"sum", "mean", "softmax", "log_softmax"}
NAMES |= {f"nn.functional.{name}" for name in ("linear", "layer_norm", "rms_norm", "silu")}
OTHER_VARIANTS = ("with_dtype", "triton_optimized")  # the second has no gradients to compare
OPERATIONS = [op for op in op_db if op.name in NAMES and op.variant_test_name not in OTHER_VARIANTS]


def arguments(sample, convert):
    return tree_map_only(torch.Tensor, convert, ((sample.input, *sample.args), sample.kwargs))


def run(op, sample, convert):
    args, kwargs = arguments(sample, convert)
    leaves = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor) and t.requires_grad]
    result = op(*args, **kwargs)
    grad = torch.arange(result.numel(), device=result.device).view(result.shape) % 5 - 2
    return result.detach(), *torch.autograd.grad(result, leaves, grad.to(result.dtype))


def cancellation_error(sample):
    """Of layer norm's dX in f32, which on a short row is a small difference of large terms."""
    x, shape, weight = sample.input.detach().double(), *(*sample.args, None)[:2]
    if x.numel() == 0:
        return 0
    rstd = (x.flatten(-len(shape)).var(-1, correction=0) + sample.kwargs.get("eps", 1e-5)).rsqrt()
    rstd, largest = rstd.nan_to_num().max().item(), x.abs().max().item()
    term = 2 * rstd * (1 if weight is None else weight.abs().max().item())  # gradients are up to 2
    return 2 * torch.finfo(torch.float32).eps * term * (1 + largest * rstd) * (shape[-1] > 1)


def assert_near(actual, exact, dtype, allowance=0):
    assert (actual.dtype, actual.shape) == (dtype, exact.shape)
    scale = exact.nan_to_num().abs().max().item() if exact.numel() else 0
    eps = torch.finfo(dtype).eps * (16 if dtype == torch.float32 else 2)
    torch.testing.assert_close(
        actual.double(), exact, rtol=eps, atol=eps * max(scale, 1) + allowance, equal_nan=True
    )


def test_pytorch_still_has_samples_for_each():
    assert {op.name for op in OPERATIONS} == NAMES


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", OPERATIONS, ids=lambda op: op.full_name)
def test_samples(device, op, dtype):
    samples = list(op.sample_inputs(device, dtype, requires_grad=True))
    samples = [sample for sample in samples if "dtype" not in sample.kwargs]
    for sample in samples * (op.name == "nn.functional.rms_norm"):
        sample.kwargs.setdefault("eps", 1e-5)  # the default depends on the type
    samples += [sample.noncontiguous() for sample in samples]
    exact = [
        run(op, sample, lambda t: t.detach().double().requires_grad_(t.requires_grad))
        for sample in samples
    ]
    cancels = op.name == "nn.functional.layer_norm"
    dx_errors = [cancellation_error(sample) if cancels else 0 for sample in samples]
    with set_batch_invariant_mode(strict=True):
        for sample, expected, dx_error in zip(samples, exact, dx_errors, strict=True):
            results = run(op, sample, lambda t: t)
            for i, (mine, theirs) in enumerate(zip(results, expected, strict=True)):
                assert_near(mine, theirs, dtype, dx_error if i == 1 else 0)
            args, kwargs = arguments(sample, torch.Tensor.detach)
            if op.supports_out:
                out = op(*args, **kwargs, out=results[0].new_empty(0))
                assert_near(out, expected[0], dtype)
            if op.inplace_variant and args[0].shape == results[0].shape:
                changed = op.inplace_variant(args[0].clone(), *args[1:], **kwargs)
                assert_near(changed, expected[0], dtype)


@pytest.mark.parametrize("gelu", [False, True])
def test_the_fused_activation_matches_pytorchs(device, gelu):
    args = [torch.randn(shape, device=device) for shape in ((16,), (8, 32), (32, 16))]
    expected = torch._addmm_activation(*args, use_gelu=gelu)
    with set_batch_invariant_mode(strict=True):
        torch.testing.assert_close(torch._addmm_activation(*args, use_gelu=gelu), expected)
