"""`fp8_linear`, its grouped form, and the format "fp8_block"."""

import pytest
import sgemm_bi
import torch
from sgemm_bi import fp8_linear, quantize
from sgemm_bi.torch._core.checks import DTYPES
from sgemm_bi.torch._ops import fp8_activations as activations
from sgemm_bi.torch._ops.fp8 import multiply
from sgemm_bi.torch._ops.fp8_weights import quantized_by_blocks
from sgemm_bi.torch._ops.gated import gated
from sgemm_bi.torch._ops.rows import rms_norm_op
from support import assert_all_same, assert_same, at_odd_address, gradients, randn
from torch.nn import functional

E4M3, FORMATS = torch.float8_e4m3fn, ["fp8_block", "fp8", "fp8_tensor"]
SHAPES = [
    (1, 128, 8),
    (5, 300, 200),
    (70, 1040, 136),
    (130, 7, 1),
    (3, 0, 5),
    (0, 16, 8),
    (2, 9, 0),
]


def by_the_manual(x, rows=1):
    """The values of the codes, and a scale for each element."""
    m, k = x.shape
    blocks = functional.pad(x.detach().cpu().float(), (0, -k % 128, 0, -m % rows))
    blocks = blocks.view(-1, rows, blocks.shape[1] // 128, 128)
    scales = blocks.abs().amax((1, 3), True) / 448
    codes = (blocks * (1 / scales)).clamp(-448, 448).to(E4M3)
    return [
        each.expand_as(blocks).double().flatten(2).flatten(0, 1)[:m, :k] for each in (codes, scales)
    ]


def error(actual, exact):
    return float((actual.detach().cpu().double() - exact).norm() / exact.norm())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_blocks_have_the_manuals_codes_and_scales(device, dtype):
    weight = randn(130, 300, dtype=dtype) * torch.arange(1, 301).to(dtype)
    q, (codes, scales) = quantize(weight, "fp8_block", device=device), by_the_manual(weight, 128)
    assert_same(q.codes, codes.to(E4M3).view(torch.uint8))
    assert_same(q.scales, scales[::128, ::128].float())
    assert_same(q.dequantize(torch.float32), codes.float() * scales.float())
    x = randn(3, 300, device=device)
    with sgemm_bi.set_batch_invariant_mode():
        assert_same(sgemm_bi.quantized_linear(x, q), functional.linear(x, q.dequantize()))


@pytest.mark.parametrize("arithmetic", ["hopper", "ampere", "blackwell"])
def test_it_is_near_the_product_in_f64(arithmetic):
    sgemm_bi.set_cpu_arithmetic(arithmetic)
    x, weight, bias = (
        randn(9, 1000, dtype=torch.float16),
        randn(200, 1000).half(),
        randn(200).half(),
    )
    x[:, 128:256] *= 100
    (a, of_a), (b, of_b) = by_the_manual(x), by_the_manual(weight, 128)
    y = fp8_linear(x, weight, bias)
    assert error(y, (a * of_a) @ (b * of_b).T + bias) < 3e-4  # mostly the rounding to f16
    assert error(y, functional.linear(x.double(), weight.double(), bias.double())) < 0.04
    for format in FORMATS:
        q = quantize(weight, format)
        assert error(fp8_linear(x, q), (a * of_a) @ q.dequantize(torch.float32).double().T) < 3e-4


@pytest.mark.parametrize(
    ("name", "of_16_bits", "kept"),
    [("hopper", "hopper", 0), ("ampere", "ampere", 2**-7), ("blackwell", "hopper", 2**-7 + 2**-9)],
)
def test_each_arithmetic_has_its_name_and_keeps_its_own_bits(name, of_16_bits, kept):
    """Beside products of 2^16 that cancel, a sum keeps 13, 24 or 25 bits after the point."""
    sgemm_bi.set_cpu_arithmetic(name)
    about = sgemm_bi.fingerprint("cpu")
    assert (about["arithmetic"], about["fp8_arithmetic"]) == (of_16_bits, name)
    x = torch.tensor([448, -448, 2**-4, 2**-5, 2**-5]).half()
    weight = torch.tensor([[448, 448, 2**-3, 2**-4, 2**-5]]).half()
    assert fp8_linear(x, weight).item() == kept


@pytest.mark.parametrize("format", [None, *FORMATS])
@pytest.mark.parametrize(("m", "k", "n"), SHAPES)
def test_a_row_ignores_its_batch_and_its_device(device, format, m, k, n):
    x, weight, bias = randn(m, k), randn(n, k), randn(n)
    weight = quantize(weight, format) if format else weight
    expected = fp8_linear(x, weight, bias)
    x, weight, bias = (each.to(device) for each in (x, weight, bias))
    assert_same(fp8_linear(x, weight, bias), expected)
    for rows in slice(0, 1), slice(1, 66):
        assert_same(fp8_linear(x[None, rows], weight, bias.float())[0], expected[rows])
    if not k:
        assert_same(expected, bias.expand(m, n))


def test_layouts_and_autocast_change_nothing(device):
    x, weight, bias = (randn(*each, device=device) for each in ((70, 160), (24, 160), (24,)))
    expected = fp8_linear(x, weight, bias)
    assert_same(fp8_linear(x, quantize(weight, "fp8_block"), bias), expected)
    assert_same(fp8_linear(x.T.contiguous().T, weight.T.contiguous().T, bias), expected)
    assert_same(fp8_linear(functional.pad(x, (1, 2))[:, 1:-2], weight, bias), expected)
    assert_same(fp8_linear(x[0], weight, bias), expected[0])
    assert_same(fp8_linear(*(at_odd_address(each.cpu()) for each in (x, weight, bias))), expected)
    with torch.autocast(device, torch.bfloat16):
        nudged = [each.float() * (1 + 2**-12) for each in (x, weight, bias)]
        assert_same(fp8_linear(*nudged), expected)


def test_a_value_that_is_not_finite_spoils_only_its_row(device):
    x, weight = randn(4, 200, device=device), randn(16, 200, device=device)
    expected = fp8_linear(x, weight)
    x[0, 3], x[1, 199], x[2] = torch.nan, torch.inf, 0
    y = fp8_linear(x, weight)
    assert y[:2].isnan().all() and not y[2].any()
    assert_same(y[3], expected[3])


def test_the_backward_pass_is_the_16_bit_one(device):
    x, weight, bias = (
        randn(*each, device=device, grad=True) for each in ((2, 9, 200), (40, 200), (40,))
    )
    grad, q = randn(2, 9, 40, device=device), quantize(weight, "fp8_block")
    with sgemm_bi.set_batch_invariant_mode():
        expected = gradients(functional.linear(x, weight, bias), grad, x, weight, bias)
        frozen = gradients(functional.linear(x, q.dequantize(), bias), grad, x, bias)
    assert_all_same(gradients(fp8_linear(x, weight, bias), grad, x, weight, bias)[1:], expected[1:])
    assert_all_same(gradients(fp8_linear(x, q, bias), grad, x, bias)[1:], frozen[1:])
    assert_same(gradients(fp8_linear(x.detach(), weight), grad, weight)[1], expected[2])


@pytest.mark.parametrize(("n", "parts"), [(128, 1), (80, 2), (256, 2)])
def test_each_group_is_a_layer_of_its_own(device, n, parts):
    x, weight = randn(90, 144, device=device, grad=True), randn(4, n, 144, device=device, grad=True)
    ends, grad = [70, 70, 71, 85], randn(90, n, device=device)
    offsets, codes = torch.tensor(ends, device=device).int(), quantized_by_blocks(weight, parts)
    y, *grads = gradients(multiply(x, codes, master=weight, offsets=offsets), grad, x, weight)
    *groups, rest = x.tensor_split(ends)
    layers = [
        torch.cat([fp8_linear(rows, part) for part in each.chunk(parts)], 1)
        for rows, each in zip(groups, weight, strict=True)
    ]
    assert_same(y, torch.cat([*layers, rest.new_zeros(len(rest), n)]))
    with sgemm_bi.set_batch_invariant_mode():
        stock = functional.grouped_mm(x, weight.mT, offs=offsets)
        assert_all_same(grads, gradients(stock, grad, x, weight)[1:])
    values = [
        [quantize(part, "fp8_block").dequantize() for part in each.chunk(parts)] for each in weight
    ]
    master = torch.stack([torch.cat(each) for each in values])
    frozen, own = (multiply(x, codes, master=each, offsets=offsets) for each in (None, master))
    assert_all_same(gradients(frozen, grad, x), gradients(own, grad, x))


def test_a_norm_and_a_gate_give_the_codes_of_their_results(device):
    x, up, grad = (randn(5, 264, device=device, grad=True) for _ in range(3))
    weight = randn(264, device=device, grad=True)
    norm, gate = (x, weight, 1e-5, DTYPES[x.dtype]), (x, up, 0, False)
    for (y, *_, codes, scales), alone, inputs in (
        (activations.normalised_with_codes(*norm), rms_norm_op(*norm)[0], (x, weight)),
        (activations.gated_with_codes(*gate), gated(*gate), (x, up)),
    ):
        assert_all_same(gradients(y, grad, *inputs), gradients(alone, grad, *inputs))
        assert_all_same((codes, scales), activations.encode(alone.detach()))
        assert_same(codes[:, :264], by_the_manual(alone)[0].to(E4M3).view(torch.uint8))


def test_it_compiles(device):
    x, weight, bias = (
        randn(*each, device=device, grad=True) for each in ((5, 200), (40, 200), (40,))
    )
    compiled, grad = (
        torch.compile(fp8_linear, fullgraph=True, backend="aot_eager"),
        randn(5, 40, device=device),
    )
    expected = gradients(fp8_linear(x, weight, bias), grad, x, weight, bias)
    assert_all_same(gradients(compiled(x, weight, bias), grad, x, weight, bias), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda x, w: (x.float(), w.float()), "x is torch.float32, but FP8 products take"),
        (lambda x, w: (x, w.half()), "weight is torch.float16, but must be torch.bfloat16"),
        (lambda x, w: (x, w.to(E4M3)), "weight is torch.float8_e4m3fn"),
        (lambda x, w: (x, w[0]), r"weight is \[128\], not \[out, in\]"),
        (lambda x, w: (x[:, 1:], w), r"x is \[2, 127\], but the weight is \[8, 128\]"),
        (lambda x, w: (x[0, 0], w), r"x is \[\], but the weight"),
        (lambda x, w: (x, w, x[0]), r"bias is \[128\], but the weight is \[8, 128\]"),
        (lambda x, w: (x, w, w[:, 0].half()), "bias is torch.float16"),
        (lambda x, w: (x, quantize(w, "fp4")), "the format is 'fp4'"),
        (lambda x, w: (x, w.to("meta")), "weight is on meta, but x is on cpu"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        fp8_linear(*arguments(randn(2, 128), randn(8, 128)))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "k", "n"), [(2**20 + 70, 4096, 128), (2**20 + 70, 128, 4096), (70, 4096, 2**20 + 128)]
)
def test_places_past_32_bits(m, k, n):
    x, weight = (torch.randn(each, k, dtype=torch.bfloat16, device="cuda") for each in (m, n))
    expected = fp8_linear(x[-3:].cpu(), weight[-128:].cpu())
    assert_same(fp8_linear(x, weight)[-3:, -128:].cpu(), expected)
    assert_same(fp8_linear(x[-3:], weight)[:, -128:].cpu(), expected)
