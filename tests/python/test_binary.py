import re
import sys
from pathlib import Path

import pytest
import safetensors.torch
import sgemm_bi
import torch
from sgemm_bi import BinaryLinear, binary_matmul, pack_signs, unpack_signs
from support import DTYPES, assert_all_same, assert_same, gradients, randn, run_python


def signs(x):
    return 1 - 2 * x.signbit().cpu().double()


@pytest.mark.parametrize("dtype", DTYPES)
def test_bits_go_from_the_top_and_rows_end_with_zeros(device, dtype):
    x = torch.ones(2, 1, 35, dtype=dtype)
    x[0, 0, 0], x[0, 0, 30], x[0, 0, 33], x[1] = -2, -0.0, -torch.inf, -1
    x.view(torch.int8)[0, 0, 4 * x.itemsize : 5 * x.itemsize] = -1  # a NaN with its sign set
    bits = pack_signs(x.to(device))
    assert (bits.long() % 2**32).tolist() == [
        [[0x88000002, 0x40000000]],
        [[0xFFFFFFFF, 0xE0000000]],
    ]
    assert_same(unpack_signs(bits, 35, dtype), signs(x).to(dtype))


@pytest.mark.parametrize("k", [0, 1, 31, 32, 33, 255, 1024, 1100, 65536 + 77])
def test_both_modes_are_exact_whatever_the_padding_holds(device, k):
    x, w = randn(19, k), randn(43, k)
    x_bits, w_bits = pack_signs(x.to(device)), pack_signs(w.to(device))
    if k % 32:
        x_bits[:, -1] |= (1 << 32 - k % 32) - 1
        w_bits[::2, -1] |= (1 << 32 - k % 32) - 1
    assert_same(binary_matmul(x_bits, w_bits, k), (signs(x) @ signs(w).T).int())
    both = x.signbit().double() @ w.signbit().double().T
    assert_same(binary_matmul(x_bits.view(torch.uint32), w_bits, k, "and"), both.int())


@pytest.mark.parametrize("dtype", DTYPES)
def test_scales_and_the_bias_follow_the_formula(device, dtype):
    x, w, rows, columns, bias = (
        randn(130, 512),
        randn(72, 512),
        torch.randn(130),
        torch.randn(72),
        torch.randn(72),
    )
    expected = ((signs(x) @ signs(w).T).float() * rows[:, None] * columns + bias).to(dtype)
    vectors = {
        "row_scales": rows.to(device),
        "column_scales": columns.to(device),
        "bias": bias.to(device),
    }
    assert_same(
        binary_matmul(
            pack_signs(x.to(device)), pack_signs(w.to(device)), 512, out_dtype=dtype, **vectors
        ),
        expected,
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
@pytest.mark.parametrize("rows", [1, 70])
def test_sign_weights_equal_the_dense_product(device, dtype, rows):
    weight, scales, x = randn(45, 301), torch.rand(45), randn(rows, 301, dtype=dtype, device=device)
    wide = torch.float16 if dtype == torch.float16 else torch.bfloat16
    expanded = (signs(weight).float() * scales[:, None]).to(device, wide)
    q = sgemm_bi.sign_weight(weight, scales).to(device)
    assert_same(q.dequantize(wide), expanded)
    assert_same(
        sgemm_bi.quantized_linear(x, q),
        sgemm_bi.deterministic_linear(x.to(wide), expanded.T, None, True),
    )


@pytest.mark.parametrize("clip", [None, 0.1])
@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_go_straight_through(device, dtype, clip):
    layer = BinaryLinear(70, 9, device=device, clip=clip)
    x = randn(2, 6, 70, dtype=dtype, device=device).mul(0.1).requires_grad_()
    dy = torch.randint(-3, 4, (2, 6, 9)).double()
    weight, bias = layer.weight.detach().cpu(), layer.bias.detach().cpu()
    dx, dw = dy @ signs(weight), dy.flatten(0, 1).T @ signs(x).flatten(0, 1)
    if clip:
        dx[x.abs().cpu() > clip], dw[weight.abs() > clip] = 0, 0
    expected = (
        ((signs(x) @ signs(weight).T).float() + bias).to(dtype),
        dx.to(dtype),
        dw.float(),
        dy.sum((0, 1)).float(),
    )
    assert_all_same(gradients(layer(x), dy.to(x), x, layer.weight, layer.bias), expected)


def test_scales_ignore_the_batch_and_an_export_gives_the_same_results(device):
    layer = BinaryLinear(200, 33, device=device, scale_weights=True, scale_inputs=True)
    x = randn(50, 200, dtype=torch.float32, device=device)
    y, weight = layer(x), layer.weight.detach()
    scales = x.abs().mean(1, True) * weight.abs().mean(1)
    torch.testing.assert_close(y, (x.sign() @ weight.sign().T) * scales + layer.bias)
    assert_same(layer(x[7]), y[7])
    state = safetensors.torch.load(safetensors.torch.save(layer.export().state_dict()))
    loaded = sgemm_bi.PackedBinaryLinear(200, 33, scale_inputs=True)
    loaded.load_state_dict(state)
    assert_same(loaded(x.cpu()), y)
    with pytest.raises(RuntimeError, match="layout"):
        sgemm_bi.PackedBinaryLinear(200, 33).load_state_dict(state)


def test_the_operations_are_custom_ops_that_compile(device):
    x, layer = randn(5, 70, device=device, grad=True), BinaryLinear(70, 9, device=device, clip=1.0)
    bits, ops = pack_signs(x), torch.ops.sgemm_bi
    torch.library.opcheck(ops.pack_signs, (x.detach(),))
    torch.library.opcheck(ops.unpack_signs, (bits, 70, torch.float16))
    torch.library.opcheck(
        ops.binary_product, (bits, bits, 70, "sign", None, None, None, torch.int32)
    )
    compiled, dy = (
        torch.compile(layer, fullgraph=True, backend="aot_eager"),
        randn(5, 9, device=device),
    )
    assert_all_same(
        gradients(compiled(x), dy, x, layer.weight), gradients(layer(x), dy, x, layer.weight)
    )


def test_bad_input_names_the_values():
    bits = torch.zeros(3, 2, dtype=torch.int32)
    for call, text in [
        (lambda: binary_matmul(bits, bits, 65), r"\[3, 2\].*65"),
        (lambda: binary_matmul(bits, bits, 32), r"\[3, 2\].*32"),
        (lambda: binary_matmul(bits, bits.float(), 64), "float32, not int32"),
        (lambda: binary_matmul(bits, bits, 64, "xor"), "'xor'"),
        (
            lambda: binary_matmul(bits, bits, 64, bias=torch.zeros(3)),
            "with bias, out_dtype is torch.int32",
        ),
        (
            lambda: binary_matmul(*[bits[:1, :1].expand(1, 2**26)] * 2, 2**31),
            "2147483648.*2147483647",
        ),
        (lambda: pack_signs(bits), "int32"),
        (lambda: BinaryLinear(8, 3)(randn(2, 9)), r"\[2, 9\].*8"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()


def test_the_demo_learns_the_digits_and_repeats_itself(device, capsys):
    demo = Path(__file__).parents[2] / "docs" / "examples" / "binary_digits.py"
    code = "import runpy, sys\nfor _ in range(2): runpy.run_path(sys.argv[1])['main'](sys.argv[2:])"
    shorter = [] if device == "cuda" else ["--epochs", "4", "--only", "1-bit"]
    report = run_python(code, str(demo), "--device", device, *shorter)
    first, second = re.findall(r"1-bit +([\d.]+)%.* (\w+)$", report, re.M)
    assert first == second and float(first[0]) > 90
    with capsys.disabled():
        print(f"\n{report}", file=sys.stderr)
