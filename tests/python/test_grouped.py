import itertools

import pytest
import torch
from support import DTYPES, assert_all_same, assert_same, gradients, randn


def offsets(device, *ends):
    return torch.tensor(ends, dtype=torch.int32, device=device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("transposed", [False, True])
def test_each_group_equals_its_dense_product(device, mode, dtype, transposed):
    ends = [0, 3, 3, 140, 200]
    x, w, dy = (
        randn(200, 72, dtype=dtype, device=device, grad=True),
        randn(5, 72, 40, dtype=dtype, device=device),
        randn(200, 40, dtype=dtype, device=device),
    )
    w = (w.mT.contiguous().mT if transposed else w).requires_grad_()
    dense = torch.cat(
        [x[start:end] @ w[i] for i, (start, end) in enumerate(itertools.pairwise([0, *ends]))]
    )
    ours = gradients(torch._grouped_mm(x, w, offsets(device, *ends)), dy, x, w)
    assert_all_same(ours, gradients(dense, dy, x, w))
    assert not ours[2][[0, 2]].any()


def test_groups_of_columns_and_plain_batches(device, mode):
    a, b = randn(2, 16, 24, device=device), randn(24, 40, device=device)
    assert_same(
        torch._grouped_mm(a, b, offsets(device, 8, 40)),
        torch.cat([a[0] @ b[:, :8], a[1] @ b[:, 8:]], 1),
    )
    assert_same(torch._grouped_mm(a, a.mT), a @ a.mT)


def test_offsets_that_descend_or_run_past_the_end_are_clamped(device, mode):
    x, w = randn(50, 16, device=device), randn(4, 16, 8, device=device)
    assert_same(
        torch._grouped_mm(x, w, offsets(device, -(2**31), 30, 7, 2**31 - 1)),
        torch.cat([x[:30] @ w[1], x[30:] @ w[3]]),
    )
    assert not torch._grouped_mm(x, w, offsets(device, 1, 2, 3, 4))[4:].any()
    with pytest.raises(ValueError, match=r"\[4, 16, 8\].*\[3\]"):
        torch._grouped_mm(x, w, offsets(device, 1, 2, 3))
