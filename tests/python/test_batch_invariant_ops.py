import pytest
import sgemm_bi
import torch
from sgemm_bi import batch_invariant_ops as ops
from support import DTYPES, assert_all_same, assert_same, gradients, randn


def test_the_switches_are_the_modes():
    for name in ops.__all__:
        if "mode" in name:
            assert getattr(ops, name) is getattr(sgemm_bi, name)
    assert ops.get_batch_invariant_attention_block_size() == ops.AttentionBlockSize(16, block_n=16)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("ours", "pytorchs"),
    [
        (lambda x: ops.matmul_persistent(x, x.T), lambda x: x @ x.T),
        (ops.log_softmax, lambda x: x.log_softmax(-1)),
        (lambda x: ops.log_softmax(x, dim=0), lambda x: x.log_softmax(0)),
        (lambda x: ops.mean_dim(x, -1), lambda x: x.mean(-1)),
        (lambda x: ops.mean_dim(x, 0, keepdim=True), lambda x: x.mean(0, True)),
    ],
)
def test_both_passes_have_the_modes_bits_outside_it(device, dtype, ours, pytorchs):
    x = randn(9, 700, dtype=dtype, device=device, grad=True)
    grad = torch.randn_like(ours(x))
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        expected = gradients(pytorchs(x), grad, x)
        assert_same(ours(x), expected[0])
    assert_all_same(gradients(ours(x), grad, x), expected)


def test_a_bias_other_types_and_the_scalar_tier(device):
    a, b, bias = (randn(*shape, device=device) for shape in ((9, 700), (700, 5), (5,)))
    with ops.set_batch_invariant_mode(tensor_cores=False):
        assert_same(ops.matmul_persistent(a, b, bias=bias), torch.addmm(bias, a, b))
        assert_same(ops.mean_dim(a, 1, dtype=torch.float32), a.mean(1, dtype=torch.float32))
    assert ops.mean_dim(torch.arange(4, device=device), 0).item() == 1.5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.matmul_persistent(x, x), r"\[2, 3\] and \[2, 3\]"),
        (lambda x: ops.matmul_persistent(x, x.T, x), r"a bias of \[N\]"),
        (lambda x: ops.log_softmax(x.double()), "float64"),
        (lambda x: ops.mean_dim(x.double(), 0), "float64"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(2, 3))
