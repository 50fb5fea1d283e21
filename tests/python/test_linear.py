import json

import pytest
import sgemm_bi
import torch
from sgemm_bi import Linear, deterministic_linear
from support import DTYPES, assert_all_same, assert_same, gradients, randn
from torch import nn


def step(layer, x, dy):
    x = x.detach().requires_grad_()
    return gradients(layer(x), dy, x, layer.weight, layer.bias)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cores", [False, True])
@pytest.mark.parametrize("rows", [(), (0,), (5,), (2, 3, 7), (4100,)])
def test_a_step_is_within_one_rounding_of_f64(device, dtype, cores, rows):
    layer = Linear(37, 21, device=device, dtype=dtype, tensor_cores=cores)
    x, dy = (randn(*rows, size, dtype=dtype, device=device) for size in (37, 21))
    exact = [t.detach().double().requires_grad_() for t in (x, layer.weight, layer.bias)]
    expected = gradients(exact[0] @ exact[1] + exact[2], dy.double(), *exact)
    results = step(layer, x, dy)
    assert [t.dtype for t in results] == [dtype, dtype, dtype, torch.float32]
    for mine, theirs in zip(results, expected, strict=True):
        torch.testing.assert_close(
            mine.double(), theirs, atol=2e-3, rtol=torch.finfo(mine.dtype).eps
        )


@pytest.mark.parametrize("cores", [False, True])
def test_a_row_does_not_depend_on_its_batch(device, cores):
    layer = Linear(200, 90, device=device, dtype=torch.bfloat16, tensor_cores=cores)
    x, dy = randn(257, 200, device=device), randn(257, 90, device=device)
    y, dx, *_ = step(layer, x, dy)
    for rows in (slice(0, 1), slice(100, 117), slice(128, 257)):
        assert_all_same(step(layer, x[rows], dy[rows])[:2], (y[rows], dx[rows]))


@pytest.mark.parametrize("dtype", DTYPES)
def test_dw_is_segments_of_4096_rows_rounded_once(device, dtype):
    layer = Linear(8, 16, device=device, dtype=dtype)
    x, dy = (randn(9000, size, dtype=dtype, device=device) for size in (8, 16))
    total = sum(
        deterministic_linear(rows.T.float(), grads.float())
        for rows, grads in zip(x.split(4096), dy.split(4096), strict=True)
    )
    assert_same(step(layer, x, dy)[2], total.to(dtype))


def test_a_nan_in_a_segmented_dw_is_the_contracts(device):
    layer = Linear(2, 2, device=device, dtype=torch.bfloat16)
    x = torch.full((4097, 2), torch.nan, dtype=torch.bfloat16, device=device)
    assert step(layer, x, x)[2].view(torch.int16).tolist() == [[0x7FFF] * 2] * 2


def test_strided_inputs_equal_their_copies(device):
    wide, w = randn(40, 3, 66, device=device), randn(24, 64, device=device)
    bias = randn(48, dtype=torch.float32, device=device)[::2]
    for x in (wide[:, -1:, 1:33], wide[..., :64:2], wide[:32, 0].T, wide[0, 0, :32].expand(5, 32)):
        for weight in (w.T[:32], w.T[::2], w[:1, :24].expand(32, 24)):
            copies = (t.contiguous() for t in (x, weight, bias))
            assert_same(
                deterministic_linear(x, weight, bias, True), deterministic_linear(*copies, True)
            )


def test_strided_gradients_equal_their_copies(device):
    layer = Linear(40, 24, device=device, dtype=torch.bfloat16, tensor_cores=True)
    x, wide = randn(19, 40, device=device), randn(24, 50, device=device)
    for dy in (wide[0, 0].expand(19, 24), wide[:19, 3:27], wide[:, :19].T):
        assert_all_same(step(layer, x, dy), step(layer, x, dy.contiguous()))


def test_second_derivatives_match_pytorchs(device):
    x, w, b = (
        randn(*s, dtype=torch.float32, device=device, grad=True) for s in ((5, 4), (4, 3), (3,))
    )

    def curvature(y):
        first = torch.autograd.grad(y.square().sum(), (x, w, b), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), (x, w, b))

    torch.testing.assert_close(
        curvature(deterministic_linear(x, w, b)), curvature(x @ w + b), rtol=1e-4, atol=1e-3
    )


def test_it_starts_as_nn_linear_does_and_copies_one():
    torch.manual_seed(1)
    theirs = nn.Linear(12, 5)
    torch.manual_seed(1)
    assert_all_same(Linear(12, 5).parameters(), (theirs.weight.T, theirs.bias))
    theirs.bfloat16().weight.requires_grad_(False)
    ours = Linear.from_torch(theirs, tensor_cores=True)
    assert_all_same(ours.parameters(), (theirs.weight.T, theirs.bias.float()))
    assert ours.tensor_cores and ours.weight.is_contiguous() and not ours.weight.requires_grad
    assert list(Linear.from_torch(nn.Linear(3, 2, bias=False)).state_dict()) == ["weight"]


def test_the_bias_stays_f32_through_casts(device):
    layer = Linear(8, 4)
    layer(torch.randn(2, 8)).sum().backward()
    bias = layer.bias.detach().clone()
    nn.Sequential(layer).to(device, torch.bfloat16).half()
    assert (layer.weight.dtype, layer.bias.grad.dtype) == (torch.float16, torch.float32)
    assert layer.bias.device.type == device
    assert_same(layer.bias, bias)


@pytest.mark.parametrize(
    ("x", "weight", "bias", "message"),
    [
        (torch.ones(2, 3), torch.ones(4, 5), None, r"\[2, 3\].*\[4, 5\]"),
        (torch.ones(()), torch.ones(1, 5), None, r"\[\].*\[1, 5\]"),
        (torch.ones(2, 3), torch.ones(3), None, r"\[3\].*\[2, 3\]"),
        (torch.ones(2, 3), torch.ones(3, 5), torch.ones(4), r"\[4\].*\[5\]"),
        (torch.ones(2, 3), torch.ones(3, 5).half(), None, "float16.*float32"),
        (torch.ones(3).half(), torch.ones(3, 5).half(), torch.ones(5).half(), "float16.*float32"),
        (torch.ones(2, 3).double(), torch.ones(3, 5).double(), None, "float64.*float32"),
        (torch.ones(2, 3), torch.ones(3, 5, device="meta"), None, "meta.*cpu"),
        (torch.ones(2, 3), torch.ones(3, 5).to_sparse(), None, "sparse_coo.*strided"),
    ],
)
def test_bad_input_gives_both_values(x, weight, bias, message):
    with pytest.raises(ValueError, match=message):
        deterministic_linear(x, weight, bias)


def test_autocast_casts_nothing(device):
    layer = Linear(8, 4, device=device)
    with torch.autocast(device, torch.bfloat16):
        assert layer(torch.randn(2, 8, device=device)).dtype == torch.float32
        with pytest.raises(ValueError, match="bfloat16"):
            layer(randn(2, 8, device=device))


def test_the_cpu_has_both_families():
    x, w = randn(16, 512, dtype=torch.float16), randn(512, 512, dtype=torch.float16)
    results = {}
    for arithmetic in ("ampere", "hopper"):
        sgemm_bi.set_cpu_arithmetic(arithmetic)
        assert json.loads(json.dumps(sgemm_bi.fingerprint("cpu")))["arithmetic"] == arithmetic
        results[arithmetic] = [deterministic_linear(x, w, None, cores) for cores in (False, True)]
    assert torch.equal(results["ampere"][0], results["hopper"][0])
    assert not torch.equal(results["ampere"][1], results["hopper"][1])
    with pytest.raises(ValueError, match="volta"):
        sgemm_bi.set_cpu_arithmetic("volta")


def test_digests_of_tensors_without_memory():
    from torch.testing._internal.two_tensor import TwoTensor

    x = torch.ones(3, requires_grad=True)
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert sgemm_bi.digest(zeros) == sgemm_bi.digest(torch.zeros(3))
    with pytest.raises(ValueError, match="holds no values"):
        sgemm_bi.digest(TwoTensor(x, x))


def test_digests_see_values_and_not_storage(device):
    w = torch.arange(6.0).view(2, 3)
    state = {"w": w, "step": 3, "more": [w.bfloat16(), None, torch.empty(0)]}
    assert (
        sgemm_bi.digest(state) == "6519d9d11ec6050d3b19612d1eacb08734ec807c727540e39f770797c6ce92c4"
    )
    moved = {**dict(reversed(state.items())), "w": w.T.contiguous().T.to(device)}
    assert sgemm_bi.digest(moved) == sgemm_bi.digest(state)
    others = [w, w.view(3, 2), w.view(torch.int32), torch.where(w == 0, -w, w), {"w": w}, {"v": w}]
    assert len({sgemm_bi.digest(value) for value in others}) == len(others)
    with pytest.raises(TypeError, match=r"\['w'\] is a object"):
        sgemm_bi.digest({"w": object()})
