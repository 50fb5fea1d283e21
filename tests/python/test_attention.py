import pytest
import sgemm_bi
import torch
from sgemm_bi.torch._ops.attention import Options
from support import DTYPES, assert_all_same, assert_same, gradients, randn
from torch.nn.functional import pad
from torch.nn.functional import scaled_dot_product_attention as attend


def heads(device, dtype, queries=300, keys=300, head_dim=40, grad=False):
    shapes = [(2, 4, queries, head_dim), (2, 2, keys, head_dim), (2, 2, keys, head_dim)]
    return [randn(*shape, dtype=dtype, device=device, grad=grad) for shape in shapes]


def band(queries, keys, width, device):
    behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    return ((behind >= 0) & (behind < width)).to(device)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("masking", ["none", "causal", "window", "holes", "bias"])
def test_both_passes_are_close_to_f64(device, dtype, masking):
    inputs, grad = (
        heads(device, dtype, 70, grad=True),
        randn(2, 4, 70, 40, dtype=dtype, device=device),
    )
    mask = {
        "window": band(70, 300, 33, device),
        "holes": torch.rand(2, 1, 70, 300, device=device) < 0.5,
        "bias": randn(4, 1, 300, dtype=dtype, device=device),
    }.get(masking)
    options = {"is_causal": masking == "causal", "enable_gqa": True, "scale": 0.2}
    exact = [item.detach().double().requires_grad_() for item in inputs]
    expected = gradients(
        attend(*exact, mask.double() if masking == "bias" else mask, **options),
        grad.double(),
        *exact,
    )
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        ours = gradients(attend(*inputs, mask, **options), grad, *inputs)
    for mine, theirs in zip(ours, expected, strict=True):
        assert (mine - theirs).norm() < theirs.norm() * torch.finfo(dtype).eps * (
            8 if dtype == torch.float32 else 1
        )


@pytest.mark.parametrize("width", [300, 50])
@pytest.mark.parametrize(
    ("dtype", "cores"),
    [(torch.bfloat16, True), (torch.float16, True), (torch.bfloat16, False), (torch.float32, True)],
)
def test_prefill_chunks_decoding_and_padding_agree(device, dtype, cores, width):
    q, k, v = heads(device, dtype)
    mask = band(300, 300, width, device)
    with sgemm_bi.set_batch_invariant_mode(strict=True, tensor_cores=cores):
        whole = attend(q, k, v, mask, enable_gqa=True)
        if width == 300:
            assert_same(attend(q, k, v, is_causal=True, enable_gqa=True), whole)
        repeated = [item.repeat_interleave(2, 1) for item in (k, v)]
        assert_same(
            attend(q[:, :, 100:270], *(item[:, :, :270] for item in repeated), mask[100:270, :270]),
            whole[:, :, 100:270],
        )
        for i in (0, 255, 256, 299):
            cache = [item[1:, :, max(0, i + 1 - width) : i + 1] for item in (k, v)]
            assert_same(
                attend(q[1:, :, i : i + 1], *cache, enable_gqa=True), whole[1:, :, i : i + 1]
            )
        padded = [pad(item, (0, 0, 37, 11), value=3) for item in (q, k, v)]
        lowest = torch.where(pad(mask, (37, 11, 37, 11)), 0, torch.finfo(dtype).min).to(dtype)
        result = attend(*padded, lowest, enable_gqa=True)
        assert_same(result, pad(whole, (0, 0, 37, 11)))


def test_gradients_ignore_the_batch_and_the_device(device, mode):
    inputs, grad = (
        heads(device, torch.bfloat16, 90, 90, grad=True),
        randn(2, 4, 90, 40, device=device),
    )
    together = gradients(attend(*inputs, is_causal=True, enable_gqa=True), grad, *inputs)
    alone = [item[1].detach().cpu().requires_grad_() for item in inputs]
    assert_all_same(
        gradients(attend(*alone, is_causal=True, enable_gqa=True), grad[1].cpu(), *alone),
        [item[1] for item in together],
    )


@pytest.mark.parametrize(
    "shapes",
    [
        ((5, 8), (7, 8), (7, 3)),
        ((2, 3, 4, 5, 8), (3, 1, 7, 8), (1, 7, 8)),
        ((2, 0, 8), (2, 7, 8), (2, 7, 8)),
        ((2, 1, 5, 8), (2, 1, 7, 8), (2, 1, 7, 0)),
    ],
)
def test_other_ranks_and_broadcasts_follow_pytorch(device, shapes):
    inputs = [
        randn(*shape, dtype=torch.float32, device=device).mT.contiguous().mT for shape in shapes
    ]
    mask = randn(shapes[0][-2], 1, dtype=torch.float32, device=device)
    expected = attend(*(item.cpu() for item in (*inputs, mask)))
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        ours = attend(*inputs, mask)
    torch.testing.assert_close(ours.cpu(), expected)


def test_values_of_no_columns_give_gradients_of_zero(device, mode):
    inputs = [randn(1, 2, 5, width, device=device, grad=True) for width in (8, 8, 0)]
    out, *grads = gradients(attend(*inputs), inputs[2].detach(), *inputs)
    assert [each.shape for each in (*grads, out)] == [each.shape for each in (*inputs, inputs[2])]
    assert not any(each.any() for each in grads)


@pytest.mark.gpu
def test_memory_grows_with_the_length(mode):
    peaks = []
    for length in (2048, 20480):
        inputs = [randn(1, 2, length, 128, device="cuda", grad=True) for _ in range(3)]
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        gradients(attend(*inputs, is_causal=True), inputs[0].detach(), *inputs)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] <= 10.5 * peaks[0]


def test_what_is_not_covered_is_reported_and_bad_input_names_its_values(device, mode):
    q, k, v = heads(device, torch.bfloat16, 5, 6)
    for call, text in [
        (lambda: attend(*[q.double()] * 3), "float64"),
        (lambda: attend(*[randn(1, 2, 513, device=device)] * 3), "head_dim"),
    ]:
        with pytest.raises(sgemm_bi.UncoveredError, match=text):
            call()
    for call, text in [
        (lambda: attend(q, k, v), r"\[2, 4, 5, 40\], \[2, 2, 6, 40\]"),
        (lambda: attend(q[:, :3], k, v, enable_gqa=True), r"\[2, 3, 5, 40\], \[2, 2, 6, 40\]"),
        (lambda: attend(q, q, q, band(5, 6, 2, device)), r"\[5, 6\].*\[2, 4, 5, 5\]"),
        (lambda: attend(q, q.half(), q), "float16.*bfloat16"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()


def test_attention_is_a_custom_op_that_compiles(device, mode):
    inputs, grad = (
        heads(device, torch.bfloat16, 20, 20, grad=True),
        randn(2, 4, 20, 40, device=device),
    )
    arguments = *inputs, *[None] * 4, [None] * 8, *Options(0.1, causal=True), [0, 2, 1, 3]
    torch.library.opcheck(torch.ops.sgemm_bi.attention, arguments)

    def causal(*inputs):
        return attend(*inputs, is_causal=True, enable_gqa=True)

    compiled = torch.compile(causal, fullgraph=True, backend="aot_eager")
    assert_all_same(
        gradients(compiled(*inputs), grad, *inputs), gradients(causal(*inputs), grad, *inputs)
    )
