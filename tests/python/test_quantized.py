from pathlib import Path

import pytest
import safetensors.torch
import sgemm_bi
import torch
from sgemm_bi import QuantizedLinear, QuantizedWeight, quantize, quantized_linear
from support import (
    DTYPES,
    assert_all_same,
    assert_same,
    at_odd_address,
    gradients,
    randn,
    small_llama,
)

FORMATS = [("fp8", 128), ("fp8_tensor", 128), ("fp4", 64), ("fp4", 128)]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
DATA = Path(__file__).parents[1] / "data"


def nibbles(codes):
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def reference(weight, format, group):
    """The formats' rules, in PyTorch's own operations: the codes, one to a byte, and the scales."""
    scopes = weight.float().reshape(
        -1, {"fp8": weight.shape[1], "fp8_tensor": weight.numel(), "fp4": group}[format]
    )
    most = 6.0 if format == "fp4" else 448.0
    scales = scopes.abs().nan_to_num(0, torch.inf).amax(1, keepdim=True) / torch.tensor([most])
    scales[scales == 0] = 1
    scaled = torch.where((1 / scales).isinf(), scopes / scales, scopes * (1 / scales))
    if format == "fp4":
        halfway = (E2M1[1:] + E2M1[:-1]) / 2
        codes = torch.where(
            scaled.isnan(), 7, (scaled.abs()[..., None] >= halfway).sum(-1) + 8 * (scaled < 0)
        )
    else:
        codes = scaled.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        codes[scaled.isnan()] = 0x7F
    return codes.to(torch.uint8).view(weight.shape), scales.flatten()


def assert_follows_the_rules(weight, format, group, device):
    q = quantize(weight.to(device), format, group).to("cpu")
    codes, scales = reference(weight, format, group)
    assert_same(nibbles(q.codes) if format == "fp4" else q.codes, codes)
    assert_same(q.scales.flatten(), scales.expand(q.scales.numel()))


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(("format", "group"), FORMATS)
def test_every_16_bit_value_through_each_encoder(device, format, group, dtype):
    every = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(dtype)
    most = 6 if format == "fp4" else 448
    unscaled = torch.full((1 << 16, 2), most, dtype=dtype)
    unscaled[:, 1] = every.clamp(-most, most)
    for weight in (unscaled, every, every[torch.randperm(1 << 16)]):
        assert_follows_the_rules(weight.view(-1, 128), format, group, device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("format", "group"), FORMATS)
def test_ordinary_and_awkward_rows(device, format, group, dtype):
    weight = torch.randn(9, 256)
    weight[0], weight[1], weight[2] = 0, -0.0, torch.nan
    weight[3, 5], weight[4, 7] = torch.nan, -torch.inf
    weight[5] *= 1e-38
    weight[5, ::2] = 0
    weight[6] *= 1e-45
    for rows in (weight, weight[5:6], weight[7:]):
        assert_follows_the_rules(rows.to(dtype), format, group, device)


@pytest.mark.parametrize(
    ("format", "largest", "value", "code"),
    [
        ("fp8", 0x3F8A, 0x3F4F, 0x7B),
        ("fp8", 0x3F84, 0x3784, 0x03),
        ("fp4", 0x3F83, 0x3E03, 1),
        ("fp4", 0x3F8D, 0x3D3C, 0),
    ],
)
def test_weights_are_multiplied_by_the_reciprocal(device, format, largest, value, code):
    weight = torch.tensor([[value, largest] + [0] * 126], dtype=torch.int16).view(torch.bfloat16)
    assert (
        int(quantize(weight.to(device), format).codes[0, 0]) % (16 if format == "fp4" else 256)
        == code
    )


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_code_dequantises_to_its_value_times_its_scale(device, dtype):
    codes, scales = torch.arange(256).to(torch.uint8).expand(5, 256), torch.randn(5, 4) * 9
    fp8 = QuantizedWeight(codes, scales[:, 0], "fp8", 256).to(device).dequantize(dtype).cpu()
    expected = (codes.view(torch.float8_e4m3fn).float() * scales[:, :1]).to(dtype)
    torch.testing.assert_close(fp8, expected, rtol=0, atol=0, equal_nan=True)
    values = torch.cat([E2M1, -E2M1])[nibbles(codes).long()] * scales.repeat_interleave(128, 1)
    assert_same(
        QuantizedWeight(codes, scales, "fp4", 512).to(device).dequantize(dtype), values.to(dtype)
    )


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize(("format", "group"), FORMATS)
def test_a_server_and_a_trainer_agree_at_every_batch_size(device, format, group, dtype):
    k = 384 if format == "fp4" else 301
    q, bias = (
        quantize(randn(137, k, device=device), format, group),
        randn(137, dtype=torch.float32, device=device, grad=True),
    )
    for rows in (1, 17, 70, 1100 if device == "cuda" else 0):
        x, dy = (
            randn(rows, k, dtype=dtype, device=device, grad=True),
            randn(rows, 137, dtype=dtype, device=device),
        )
        dense = sgemm_bi.deterministic_linear(x, q.dequantize(dtype).T, bias, True)
        assert_all_same(
            gradients(quantized_linear(x, q, bias), dy, x, bias), gradients(dense, dy, x, bias)
        )


def test_autocast_casts_the_activations_as_for_the_layer_that_was_replaced(device):
    layer = QuantizedLinear.from_torch(torch.nn.Linear(128, 8, device=device), "fp8")
    x = torch.randn(3, 128, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        y = layer(x)
    assert_same(y, layer(x.bfloat16()))
    assert torch.autograd.grad(y.sum(), x)[0].dtype == torch.float32


def test_strided_and_unaligned_tensors(device):
    weight, x = randn(256, 40, device=device).T, randn(2, 3, 512, device=device)[..., ::2]
    q = quantize(weight, "fp4")
    assert_same(q.codes, quantize(weight.contiguous(), "fp4").codes)
    assert_same(quantized_linear(x, q)[1, 2], quantized_linear(x[1, 2].contiguous(), q))
    odd = QuantizedWeight(at_odd_address(q.codes), at_odd_address(q.scales), "fp4", 256)
    assert_same(quantized_linear(x.cpu(), odd), quantized_linear(x, q))


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "fp8_tensor", "fp4"])
def test_a_host_matrix_is_streamed_through_bounded_memory(format):
    weight = torch.randn(1001, 4096).bfloat16().repeat(12, 1)
    weight[-1, -1] = 100
    torch.cuda.reset_peak_memory_stats()
    q = quantize(weight, format, device="cuda")
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 34 << 20
    whole = quantize(weight.cuda(), format)
    assert_all_same((q.codes, q.scales), (whole.codes, whole.scales))


def test_the_product_is_a_custom_op_that_compiles(device):
    layer = QuantizedLinear.from_torch(torch.nn.Linear(128, 24, device=device), "fp4")
    x, dy = randn(5, 128, device=device, grad=True), randn(5, 24, device=device)
    parts = (layer.codes, layer.scales, 3, 128, 128)
    torch.library.opcheck(torch.ops.sgemm_bi.quantized_product, (x, layer.bias, *parts, False))
    torch.library.opcheck(torch.ops.sgemm_bi.dequantize, (*parts, torch.float16))
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_all_same(gradients(compiled(x), dy, x), gradients(layer(x), dy, x))


def test_bad_input_names_both_values():
    weight, x = randn(4, 192), randn(2, 192)
    q = quantize(weight, "fp8")
    for call, text in [
        (lambda: quantize(weight, "int4"), "'int4'.*'fp8'"),
        (lambda: quantize(weight, "fp4", 32), "32, not 64 or 128"),
        (lambda: quantize(weight, "fp4"), "192 columns.*128"),
        (lambda: quantize(weight[0], "fp8"), r"\[192\], not \[out, in\]"),
        (lambda: quantize(weight.double(), "fp8"), "float64"),
        (lambda: QuantizedWeight(q.codes, None, "fp8", 192), r"scales is missing.*\[4\]"),
        (lambda: QuantizedWeight(q.codes, q.scales, "fp8", 200), r"\[4, 192\].*\[4, 200\]"),
        (lambda: quantized_linear(x.float(), q), "float32.*bfloat16"),
        (lambda: quantized_linear(x[:, :9], q), r"\[2, 9\].*192"),
        (lambda: quantized_linear(x, q, torch.zeros(5)), r"\[5\].*\[4\]"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()


def test_a_state_dict_survives_casts_and_both_file_formats(device, tmp_path):
    layer = QuantizedLinear.from_torch(torch.nn.Linear(128, 24), "fp4", 64, device=device)
    x = randn(3, 128, device=device)
    expected = layer(x)
    torch.save(layer.half().state_dict(), tmp_path / "a")
    safetensors.torch.save_file(layer.state_dict(), tmp_path / "b")
    for state in (
        torch.load(tmp_path / "a", weights_only=True),
        safetensors.torch.load_file(tmp_path / "b"),
    ):
        fresh = QuantizedLinear(128, 24, device=device, format="fp4", group_size=64)
        fresh.load_state_dict(state)
        assert_same(fresh(x), expected)


@pytest.mark.parametrize(
    ("name", "value", "text"),
    [
        ("format_version", torch.tensor(2), "is 2, but this release reads 1"),
        ("scales", None, "scales"),
        ("scales", torch.ones(8, dtype=torch.bfloat16), "bfloat16.*float32"),
        ("codes", torch.zeros(8, 64, dtype=torch.uint8), r"\[8, 64\].*\[8, 128\]"),
        ("layout", torch.tensor([2, 128, 128, 0]), r"\[2, 128, 128, 0\].*\[1, 128, 128, 0\]"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(name, value, text):
    layer, other = (QuantizedLinear.from_torch(torch.nn.Linear(128, 8)) for _ in range(2))
    before = sgemm_bi.digest(layer.state_dict())
    state = {
        key: tensor
        for key, tensor in {**other.state_dict(), name: value}.items()
        if tensor is not None
    }
    with pytest.raises(RuntimeError, match=text):
        layer.load_state_dict(state, strict=False)
    assert sgemm_bi.digest(layer.state_dict()) == before


def test_layers_saved_in_version_1_still_open():
    """The file holds each layer's results too. It is never regenerated."""
    saved = safetensors.torch.load_file(DATA / "packed-v1.safetensors")
    layers = torch.nn.ModuleList(
        [QuantizedLinear(128, 3, format=format, group_size=group) for format, group in FORMATS]
    )
    layers += [
        QuantizedLinear(128, 3, format="sign"),
        sgemm_bi.PackedBinaryLinear(128, 3, scale_inputs=True),
    ]
    x, expected = saved.pop("x"), saved.pop("y")
    layers.load_state_dict(saved)
    sgemm_bi.set_cpu_arithmetic("hopper")
    assert_same(torch.stack([layer(x) for layer in layers]), expected)


def test_a_model_converts_whole_or_not_at_all(device):
    model, tokens = small_llama(device), torch.randint(1000, (2, 9), device=device)
    with pytest.raises(ValueError, match=r"layers.0.mlp.down_proj: .*352 columns"):
        sgemm_bi.quantize_model(model, "fp4")
    assert not any(isinstance(module, QuantizedLinear) for module in model.modules())
    trainer = small_llama(device)
    trainer.load_state_dict(model.state_dict())
    assert sgemm_bi.quantize_model(model, "fp4", skip=["down_proj", "lm_head"]) is model
    converted = {name: m for name, m in model.named_modules() if isinstance(m, QuantizedLinear)}
    assert len(converted) == 12
    for name, layer in converted.items():
        trainer.get_submodule(name).weight.data = layer.quantized.dequantize(torch.bfloat16)
    with sgemm_bi.set_batch_invariant_mode():
        assert_same(model(tokens).logits, trainer(tokens).logits)
