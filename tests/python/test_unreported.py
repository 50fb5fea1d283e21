"""No GEMM, attention, softmax or norm of PyTorch's may run in the mode without a report."""

import re
import warnings

import pytest
import sgemm_bi
import torch
from sgemm_bi import set_batch_invariant_mode
from support import DTYPES, assert_all_same, assert_same, randn
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right

aten = torch.ops.aten

# Wider than the mode's own net: these match anywhere in a name.
SUSPECT = re.compile(
    "mm|mv|dot|matmul|linear|conv|attention|attn|sdp|transformer|rnn|lstm|gru|softmax|layer_?norm"
    "|rms|qkv|einsum|bmm|ger|outer|mha|moe|mlp"
)
# An operator that is suspect and has a kernel of its own is in the mode's hands, or is listed here.
CLEARED = {
    "has the letters by chance": "gamma|cumm|hamming|symm_mem|comm|convert|upsample|_sdp_choice",
    "prepares weights": "prepack|unpack|reorder|flatten_weight|_search|_use_cudnn|_pack_gemm",
    "reads a setting": r"conv(_transpose)?\dd_(\w*padding|stride|dilation|groups|transpose)$",
    "is element-wise": r"_thnn_fused_\w+_cell|_transform_bias_rescale_qkv",
    "sums integers": "_int_mm|onednn::q|wrapped_quantized",
    "only raises, or has no CPU or CUDA kernel": "overrideable",
    "calls operators that are covered": "::(conv_tbc|_trilinear|_safe_softmax|_sparse_addmm|mv"
    "|(log_)?softmax|_grouped_mm|_foreach_mm|dot|vdot)$",
}
BACKENDS = r"(Sparse|SparseCsr|NestedTensor|Mkldnn)?(CPU|CUDA)"
ENTRY = re.compile(rf"^({BACKENDS}): (?:registered at (\S+))?.*\[([\w ]+)\]$", re.M)


def test_every_suspect_operator_of_the_dispatcher_is_covered_reported_or_cleared():
    cleared = re.compile("|".join(CLEARED.values()))
    names = [
        name
        for name in torch._C._dispatch_get_all_op_names()
        if SUSPECT.search(name.partition("::")[2].partition(".")[0])
        and not cleared.search(name.partition(".")[0])
    ]
    with set_batch_invariant_mode(strict=False):
        tables = {name: torch._C._dispatch_dump_table(name) for name in names}
    compiled = {}
    for name, table in tables.items():
        schema = torch._C._dispatch_find_schema_or_throw(*f"{name}.".split(".")[:2]).schema()
        for key, _, device, source, kind in ENTRY.findall(table):
            # A composite is made of other operators, and a generated `out` form calls its twin.
            shared = kind == "default backend kernel" and key == device and not schema.is_mutable
            if (kind == "kernel" or shared) and re.search(r"\.(cpp|cu|h):", source):
                compiled.setdefault(name, []).append(key)
    assert sum("at sgemm_bi:" in table for table in tables.values()) > 150, "nothing was walked"
    assert compiled == {}


def half(*shape, device="cuda"):
    return randn(*shape, device=device)


def lower_right(device):
    q, k = half(1, 2, 3, 16), half(1, 2, 7, 16)
    return lambda: F.scaled_dot_product_attention(q, k, k, causal_lower_right(3, 7))


def varlen(device):
    from torch.nn.attention.varlen import varlen_attn

    q, starts = half(9, 2, 16), torch.tensor([0, 4, 9], dtype=torch.int32, device=device)
    return lambda: varlen_attn(q, q, q, starts, starts, 5, 5)


def fused(name, *rest):
    def make(device):
        q = half(1, 2, 8, 16, device=device).requires_grad_()

        def both_passes():
            out = getattr(aten, name)(q, q, q, *rest)[0]
            return torch.autograd.grad(out, q, torch.ones_like(out))[0]

        return both_passes

    return make


def int8_weights(device):
    x, w = randn(4, 32, dtype=torch.float32, device=device), torch.ones(8, 32, device=device)
    return lambda: torch._weight_int8pack_mm(x, w.to(torch.int8), w[:, 0].contiguous())


def scaled_groups(device):
    a, b = (half(*s).to(torch.float8_e4m3fn) for s in ((32, 32), (2, 16, 32)))
    ones, ends = torch.ones(32, device=device), torch.tensor([16, 32], device=device).int()
    rows = F.ScalingType.RowWise
    return lambda: F.scaled_grouped_mm(a, b.mT, ones, rows, ones.view(2, 16), rows, offs=ends)


def sparse(device):
    a = torch.eye(4, device=device)
    rows = a.to_sparse_csr()
    return lambda: rows @ a


def nested(device):
    a = torch.ones(4, 4, device=device)
    rows = torch.nested.nested_tensor([a, a[:2]])
    return lambda: F.linear(rows, a, a[0]).to_padded_tensor(0)


def dynamic_int8(device):
    layer, x = torch.ao.nn.quantized.dynamic.Linear(4, 4), torch.ones(2, 4)
    return lambda: layer(x)


def convolution_gradient(device):
    x = torch.ones(1, 2, 3, dtype=torch.float64, device=device, requires_grad=True)
    y = F.conv1d(x, x.detach())
    return lambda: torch.autograd.grad(y, x, y.detach(), retain_graph=True)[0]


def wide_heads(device):
    layer = nn.MultiheadAttention(1028, 2, batch_first=True, device=device).eval()
    x = torch.ones(1, 2, 1028, device=device)
    return torch.no_grad()(lambda: layer(x, x, x)[1])


def on(device, make, name):
    marks = [pytest.mark.gpu] * (device == "cuda")
    return pytest.param(device, make, name, marks=marks, id=f"{device}-{name}")


@pytest.mark.parametrize(
    ("device", "make", "name"),
    [
        on("cuda", lower_right, "flash_attention"),
        on("cuda", varlen, "varlen_attn"),
        on("cuda", fused("_scaled_dot_product_flash_attention"), "flash_attention_backward"),
        on("cuda", fused("_scaled_dot_product_efficient_attention", None, True), "efficient"),
        on("cuda", fused("_scaled_dot_product_cudnn_attention", None, True), "cudnn_attention"),
        on("cpu", fused("_scaled_dot_product_flash_attention_for_cpu"), "for_cpu_backward"),
        on("cuda", scaled_groups, "_scaled_grouped_mm_v2"),
        on("cpu", dynamic_int8, "linear_dynamic"),
        *(
            on(device, make, name)
            for device in ("cpu", "cuda")
            for make, name in (
                (int8_weights, "_weight_int8pack_mm"),
                (sparse, "mm"),
                (nested, "linear"),
                (convolution_gradient, "convolution_backward"),
                (wide_heads, "head_dim"),
            )
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*(prototype|beta state|deprecated)")
def test_pytorchs_own_kernel_is_refused_or_warned_of_and_counted(device, make, name):
    call = make(device)
    expected = call()
    with set_batch_invariant_mode(strict=True), pytest.raises(sgemm_bi.UncoveredError):
        call()
    with set_batch_invariant_mode(strict=False), pytest.warns(sgemm_bi.UncoveredWarning) as caught:
        results = call(), call()
    torch.testing.assert_close(results, (expected, expected))
    counts = sgemm_bi.uncovered_operations()
    assert [count for what, count in counts.items() if name in what] in ([2], [2, 2]), counts
    assert sum(item.category is sgemm_bi.UncoveredWarning for item in caught) == len(counts)


def test_the_parts_of_a_reported_call_are_not_reported_again(device):
    x = randn(1, 2, 8, 16, dtype=torch.float64, device=device)
    with set_batch_invariant_mode(strict=False), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        F.scaled_dot_product_attention(x, x, x)
        F.conv2d(x, x)
    assert [what.split()[0] for what in sgemm_bi.uncovered_operations()] == [
        "aten::scaled_dot_product_attention",
        "aten::convolution",
    ]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_direct_layer_norm_is_covered_in_both_passes(device, dtype):
    x, w = (randn(*s, dtype=dtype, device=device, grad=True) for s in ((3, 5, 40), (5, 40)))

    def both_passes():
        results = torch.native_layer_norm(x, (5, 40), w, None, 1e-5)
        return *results, *torch.autograd.grad(results[0], (x, w), x.detach().sin())

    expected = both_passes()
    with set_batch_invariant_mode(strict=True):
        actual = both_passes()
        assert_same(actual[0], F.layer_norm(x, (5, 40), w))
    # The statistics are in float32, as on CUDA.
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0.02, check_dtype=False)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_form_of_silu_ignores_an_elements_position(mode, dtype):
    x = (torch.arange(-2048, 2048) / 256).to(dtype)
    expected = torch.cat([F.silu(piece) for piece in x.split(7)])
    assert_same(F.silu(x.clone(), inplace=True), expected)
    assert_same(aten.silu.out(x, out=x.new_empty(0)), expected)


def masks(kind, device):
    causal = torch.ones(9, 9, dtype=torch.bool, device=device).triu(1)
    padding = torch.arange(9, device=device) >= torch.tensor([[9], [4], [7]], device=device)
    return causal if "causal" in kind else None, padding if "padded" in kind else None


def with_and_without_gradients(run):
    with torch.no_grad():
        fast = run()
    assert_all_same(fast, run())
    assert sgemm_bi.uncovered_operations() == {}


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("kind", ["plain", "causal", "padded", "causal and padded"])
@pytest.mark.parametrize("weights", [False, True])
def test_multihead_attentions_fast_path_has_the_bits_of_training(
    device, mode, dtype, kind, weights
):
    layer = nn.MultiheadAttention(32, 4, batch_first=True, device=device, dtype=dtype).eval()
    nn.init.normal_(layer.in_proj_bias)
    x, (mask, padding) = randn(3, 9, 32, dtype=dtype, device=device), masks(kind, device)
    with_and_without_gradients(lambda: layer(x, x, x, padding, weights, mask)[: 1 + weights])


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("kind", ["plain", "causal", "padded", "causal and padded"])
@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_the_encoders_fast_path_has_the_bits_of_training(
    device, mode, dtype, kind, activation, norm_first
):
    layer = nn.TransformerEncoderLayer(
        32, 4, 64, activation=activation, norm_first=norm_first, batch_first=True
    )
    encoder = nn.TransformerEncoder(layer, 2).to(device, dtype).eval()
    x = randn(3, 9, 32, dtype=dtype, device=device)
    with_and_without_gradients(lambda: [encoder(x, *masks(kind, device))])
