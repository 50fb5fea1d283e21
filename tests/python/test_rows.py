import pytest
import sgemm_bi
import torch
from support import DTYPES, assert_all_same, assert_same, gradients, randn
from torch.nn import functional as F

OPERATIONS = {
    "sum": lambda x, w: x.sum(-1),
    "mean": lambda x, w: x.mean(-1),
    "rms_norm": lambda x, w: F.rms_norm(x, w.shape, w, 1e-6),
    "layer_norm": lambda x, w: F.layer_norm(x, w.shape, w, w),
    "softmax": lambda x, w: x.softmax(-1),
    "log_softmax": lambda x, w: x.log_softmax(-1),
}


def ordered_sum(row):
    terms = F.pad(row, (0, 2 ** len(row).bit_length() - len(row)))
    while len(terms) > 1:
        terms = torch.add(*terms.chunk(2))
    return terms[0]


@pytest.mark.parametrize("length", [1, 7, 255, 256, 257, 5000])
def test_a_sum_has_the_documented_order_along_any_dimension_and_with_padding(device, mode, length):
    x = torch.randn(3, length) * 10 ** torch.randn(3, length)
    expected, x = torch.stack([ordered_sum(row) for row in x]), x.to(device)
    for total in (
        x.sum(1),
        x.T.contiguous().sum(0),
        F.pad(x, (37, 300)).sum(1),
        torch.stack([row.sum() for row in x]),
    ):
        assert_same(total, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPERATIONS)
def test_a_row_ignores_its_batch_and_its_device(device, mode, name, dtype):
    x, w = (
        randn(70, 1500, dtype=dtype, device=device, grad=True),
        randn(1500, dtype=dtype, device=device),
    )
    grad = torch.randn_like(OPERATIONS[name](x, w))
    y, dx = gradients(OPERATIONS[name](x, w), grad, x)
    for place in (device, "cpu"):
        row = x[41].detach().to(place).requires_grad_()
        alone = gradients(OPERATIONS[name](row, w.to(place)), grad[41].to(place), row)
        assert_all_same(alone, (y[41], dx[41]))


def test_masked_padding_does_not_change_a_softmax(device, mode):
    x = randn(5, 300, dtype=torch.float32, device=device)
    assert_same(F.pad(x, (101, 900), value=-torch.inf).softmax(-1)[:, 101:401], x.softmax(-1))


def test_types_are_widened_before_a_sum_and_integers_stay_exact(device, mode):
    x = torch.tensor([256, 1, 1], dtype=torch.bfloat16, device=device)
    assert [x.sum(dtype=torch.float32).item(), x.half().softmax(0, torch.float32).dtype] == [
        258,
        torch.float32,
    ]
    assert torch.full((3,), 2**40 + 1, device=device).sum().item() == 3 * 2**40 + 3
    assert (x * 2**20).sum(dtype=torch.float64).item() == 258 * 2**20


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm", "softmax"])
def test_second_derivatives_match_pytorchs(device, name):
    x, w = (
        randn(*shape, dtype=torch.float32, device=device, grad=True) for shape in ((4, 9), (9,))
    )

    def curvature():
        (first,) = torch.autograd.grad(OPERATIONS[name](x, w).pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    expected = curvature()
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        ours = curvature()
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-3)


def test_a_compiled_graph_keeps_the_rows_order(device, mode):
    x, w = (
        randn(6, 700, dtype=torch.float32, device=device, grad=True),
        randn(700, dtype=torch.float32, device=device),
    )

    def every(x):
        return [operation(x, w) for operation in OPERATIONS.values()]

    compiled = torch.compile(every, fullgraph=True, dynamic=True)(x)
    assert_all_same(compiled, every(x))
    assert_same(
        *(torch.autograd.grad(results[3], x, x.detach())[0] for results in (compiled, every(x)))
    )
    torch.library.opcheck(torch.ops.sgemm_bi.norm, (x, w, None, True, 1e-5))
