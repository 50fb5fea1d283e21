"""Forward-mode derivatives and torch.func give the right values or an error, and never zeros."""

import pytest
import sgemm_bi
import torch
from torch.autograd import forward_ad
from torch.nn import functional as F


def attend(x):
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(x, x, x)


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "dual": dual,
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x.cos(),))[1],
    "grad": lambda function, x: torch.func.grad(lambda x: function(x).sin().sum())(x),
    "vmap": lambda function, x: torch.vmap(function)(x),
}
REPORTED = {
    "layer_norm": lambda x: F.layer_norm(x, (8,)),
    "rms_norm": lambda x: F.rms_norm(x, (8,)),
    "attention": attend,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_products_and_row_operations_stay_covered(device, transform):
    def function(x):
        return F.linear(x @ x.mT, weight, weight[0]).log_softmax(-1).mean(-1)

    x, weight = torch.randn(2, 3, 5, 8, device=device), torch.randn(5, 5, device=device)
    expected = TRANSFORMS[transform](function, x)
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        actual = TRANSFORMS[transform](function, x)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", REPORTED)
@pytest.mark.parametrize("transform", ["dual", "jvp", "grad"])
def test_norms_and_attention_are_reported_and_right(device, name, transform):
    x = torch.randn(2, 3, 5, 8, device=device)
    expected = TRANSFORMS[transform](REPORTED[name], x)
    with sgemm_bi.set_batch_invariant_mode(strict=False), pytest.warns(sgemm_bi.UncoveredWarning):
        actual = TRANSFORMS[transform](REPORTED[name], x)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("transform", ["dual", "jvp"])
def test_the_layers_refuse_a_tangent(transform):
    x, w = torch.randn(2, 8, 8, dtype=torch.bfloat16)
    for function in (
        lambda x: sgemm_bi.deterministic_linear(x, w),
        lambda w: sgemm_bi.deterministic_linear(x, w),
        lambda bias: sgemm_bi.deterministic_linear(x, w, bias[0].float()),
        sgemm_bi.QuantizedLinear.from_torch(torch.nn.Linear(8, 8).requires_grad_(False), "fp8"),
        sgemm_bi.BinaryLinear(8, 8),
    ):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            TRANSFORMS[transform](function, x)
