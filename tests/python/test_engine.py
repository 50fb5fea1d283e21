import pytest
import sgemm_bi
import torch
from support import DTYPES, assert_all_same, gradients, randn


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cores", [False, True])
def test_raw_pointers_give_the_bits_of_tensors(device, dtype, cores):
    dims = m, k, n = 33, 70, 50
    x, w = (randn(*size, dtype=dtype, device=device, grad=True) for size in ((m, k), (k, n)))
    bias, dy = randn(n, dtype=torch.float32, device=device), randn(m, n, dtype=dtype, device=device)
    y, dx, dw = torch.empty_like(dy), torch.empty_like(x), torch.zeros(k, n, device=device)
    spare = torch.empty(1 << 20, dtype=torch.uint8, device=device)
    engine = sgemm_bi.Engine(0 if device == "cuda" else "cpu")
    rest = (dims, str(dtype).removeprefix("torch."), 0, cores)
    engine.presize_upcast_scratch(m * k, k * n, m * n)
    engine.forward([t.data_ptr() for t in (y, x, w, bias)], *rest)
    engine.backward_dx([t.data_ptr() for t in (dx, dy, w)], *rest)
    engine.backward_dw(
        [t.data_ptr() for t in (dw, dy, x)], *rest, workspace=(spare.data_ptr(), spare.nbytes)
    )
    engine.synchronize()
    expected = gradients(sgemm_bi.deterministic_linear(x, w, bias, cores), dy, x, w)
    assert_all_same((y, dx, dw.to(dtype)), expected)


@pytest.mark.parametrize(
    ("name", "dtype"), list(zip(("f32", "bf16", "f16", "half"), (*DTYPES, torch.half), strict=True))
)
def test_short_names_of_types(name, dtype):
    x, w, y = (randn(4, 4, dtype=dtype) for _ in range(3))
    addresses = y.data_ptr(), x.data_ptr(), w.data_ptr(), None
    sgemm_bi.Engine("cpu").forward(addresses, (4, 4, 4), name, 0, True)
    assert_all_same([y], [sgemm_bi.deterministic_linear(x, w, None, True)])


@pytest.mark.parametrize(
    ("ptrs", "dims", "dtype", "message"),
    [
        ((8, 16, 24), (1, 1, 1), "float32", "3 items"),
        ((8, 16, 24, None), (1, 1), "float32", "dims 2"),
        ((8, 16, 24, None), (1, 1, 1), "float64", "float64"),
        ((8, 16, 24, None), (-1, 1, 1), "float32", "m is -1"),
        ((8, -16, 24, None), (1, 1, 1), "float32", "-16"),
        ((8, 0, 24, None), (1, 1, 1), "float32", "NULL"),
    ],
)
def test_bad_calls_are_refused(ptrs, dims, dtype, message):
    with pytest.raises(ValueError, match=message):
        sgemm_bi.Engine("cpu").forward(ptrs, dims, dtype, 0)


@pytest.mark.parametrize("device", [-1, "gpu"])
def test_bad_devices_are_refused(device):
    with pytest.raises(ValueError, match=str(device)):
        sgemm_bi.Engine(device)
