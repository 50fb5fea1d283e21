import threading
import warnings

import pytest
import sgemm_bi
import torch
from sgemm_bi import set_batch_invariant_mode
from support import (
    DTYPES,
    assert_all_same,
    assert_same,
    at_odd_address,
    gradients,
    randn,
    runs_here,
    small_llama,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("cores", [False, True])
def test_one_row_has_the_same_bits_through_every_operation(device, dtype, cores):
    x, w, b = (randn(*s, dtype=dtype, device=device) for s in ((9, 700), (700, 33), (33,)))
    plain, biased = (sgemm_bi.deterministic_linear(x[4], w, c, cores) for c in (None, b.float()))
    xs, ws = x.expand(2, 9, 700), w.expand(2, 700, 33)
    with set_batch_invariant_mode(strict=True, tensor_cores=cores):
        for row in (
            torch.mm(x, w)[4],
            torch.mm(x, w, out=x.new_empty(0))[4],
            torch.mm(x, w, out=x.new_empty(33, 9).T)[4],
            torch.mm(x.T.contiguous().T, w.T.contiguous().T)[4],
            torch.mm(x, w, out_dtype=torch.float32)[4].to(dtype),
            torch.bmm(xs, ws)[1, 4],
            torch.bmm(xs, ws, out_dtype=torch.float32, out=x.new_empty(0).float())[1, 4].to(dtype),
            torch.mv(w.T, x[4]),
            torch.stack([torch.dot(x[4], column) for column in w.T]),
            x[4] @ w,
            (xs[None] @ ws[:, None])[1, 0, 4],
            torch.einsum("bik,kj->jbi", xs, w)[:, 0, 4],
            F.linear(x, w.T)[4],
        ):
            assert_same(row, plain)
        for row in (
            torch.addmm(b, x, w)[4],
            torch.addmm(b.float(), x, w, out_dtype=torch.float32)[4].to(dtype),
            b.repeat(9, 1).addmm_(x, w)[4],
            torch.baddbmm(b, xs, ws)[1, 4],
            b.repeat(2, 9, 1).baddbmm_(xs, ws)[1, 4],
            torch.addbmm(b, x.view(9, 2, 350).transpose(0, 1), w.view(2, 350, 33))[4],
            torch.addmv(b, w.T, x[4]),
            b.clone().addmv_(w.T, x[4]),
            F.linear(x[4], w.T, b),
            F.linear(xs[:, 4:5], w.T, b)[1, 0],
            F.linear(xs, w.T, b, out=x.new_empty(0))[1, 4],
        ):
            assert_same(row, biased)


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_the_bias_is_added_before_rounding(device, mode, batch, context):
    h = torch.zeros(batch, 5, 64, dtype=torch.bfloat16, device=device)
    h[..., 0], h[..., 1] = 1, 2**-8
    with context():
        y = F.linear(h[:, -1:, :], h.new_ones(3, 64), h.new_full((3,), 2**-8))
    assert y.unique().tolist() == [1.0078125]


@pytest.mark.parametrize("shape", [(7,), (5, 1), (5, 7), (), (1, 1)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_addends_broadcast_and_scale(device, shape, dtype):
    c, a, b = (torch.randint(-3, 4, s).to(device, dtype) for s in (shape, (5, 8), (8, 7)))

    def calls():
        return (
            torch.addmm(c, a, b, alpha=2, beta=0.5),
            torch.addmm(c * torch.nan, a, b, beta=0),
            torch.baddbmm(
                torch.stack([c, 2 * c]).view(2, *(1, 1, *shape)[-2:]),
                a.expand(2, 5, 8),
                b.expand(2, 8, 7),
            ),
        )

    expected = calls()
    with set_batch_invariant_mode(strict=True):
        torch.testing.assert_close(calls(), expected, rtol=0, atol=0)


def test_an_output_may_alias_an_input(device, mode):
    a, b = randn(16, 16, device=device), randn(16, 16, device=device)
    expected = a @ b
    assert_same(torch.mm(a, b, out=a), expected)
    expected = torch.addmm(b[0], a, a)
    assert_same(torch.addmm(b[0], a, a, out=b), expected)


def test_tensors_may_start_at_any_byte(mode):
    c, a, b = (randn(*shape, dtype=torch.float32) for shape in ((3, 5), (3, 4), (4, 5)))
    odd = [at_odd_address(tensor) for tensor in (c, a, b)]
    assert_same(torch.addmm(*odd), torch.addmm(c, a, b))
    assert_same(torch.ops.sgemm_bi.bias_gradient(odd[0]), torch.ops.sgemm_bi.bias_gradient(c))
    assert_same(odd[0].addmm_(a, b), torch.addmm(c, a, b))


def test_strided_gradients_equal_their_copies(device, mode):
    x, w = randn(19, 40, device=device, grad=True), randn(24, 40, device=device, grad=True)
    wide = randn(24, 50, device=device)
    for dy in (wide[0, 0].expand(19, 24), wide[:19, 3:27], wide[:, :19].T):
        assert_all_same(*(gradients(F.linear(x, w), g, x, w) for g in (dy, dy.contiguous())))


def test_autocast_and_checkpointing_equal_explicit_casts(device, mode):
    layer = nn.Linear(96, 40, device=device)
    x, dy = (
        randn(33, 96, dtype=torch.float32, device=device, grad=True),
        randn(33, 40, device=device),
    )
    inputs = (x, layer.weight, layer.bias)
    with torch.autocast(device, torch.bfloat16):
        y = checkpoint(layer, x, use_reentrant=False)
    explicit = F.linear(*(t.bfloat16() for t in inputs))
    assert_all_same(gradients(y, dy, *inputs), gradients(explicit, dy, *inputs))


def test_f32_ignores_the_tf32_switch(device, mode):
    w = torch.arange(8192.0, device=device).expand(64, 8192) + 2**-10
    torch.set_float32_matmul_precision("medium")
    try:
        assert_same(torch.eye(64, device=device) @ w, w)
    finally:
        torch.set_float32_matmul_precision("highest")


def test_modes_nest_and_survive_exceptions():
    cublas = torch.backends.cuda.matmul

    def state():
        return (
            sgemm_bi.is_batch_invariant_mode_enabled(),
            runs_here(),
            sgemm_bi.fingerprint()["mode"],
            cublas.allow_fp16_reduced_precision_reduction,
            cublas.allow_bf16_reduced_precision_reduction,
            torch.compiler.config.cache_key_tag,
        )

    outside = state()
    with set_batch_invariant_mode():
        inside = state()
        with pytest.raises(KeyError), set_batch_invariant_mode(False):
            assert state() == outside
            with set_batch_invariant_mode(tensor_cores=False):
                assert state()[:3] == (True, True, {"tensor_cores": False})
                raise KeyError
        assert state() == inside
    assert state() == outside
    assert (outside[:2], inside[:2]) == ((False, False), (True, True))


def test_enabling_holds_on_other_threads_until_disabled():
    seen = []
    sgemm_bi.enable_batch_invariant_mode()
    sgemm_bi.enable_batch_invariant_mode()
    thread = threading.Thread(target=lambda: seen.append(runs_here()))
    thread.start()
    thread.join()
    sgemm_bi.disable_batch_invariant_mode()
    assert seen == [True] and not runs_here()


@pytest.mark.parametrize("dtype", [torch.complex128, torch.complex64])
def test_what_is_not_covered_warns_once_and_is_counted_or_raises(device, dtype):
    a = torch.randn(4, 4, dtype=dtype, device=device)
    expected = a.mH @ a
    with set_batch_invariant_mode(strict=False), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert torch.equal(a.mH @ a, expected)
    assert [item.category for item in caught] == [sgemm_bi.UncoveredWarning]
    assert sgemm_bi.uncovered_operations() == {f"aten::mm ({dtype})": 3}
    with set_batch_invariant_mode(strict=True), pytest.raises(sgemm_bi.UncoveredError):
        F.linear(a, a, a[0])


def test_a_convolution_is_covered_unless_it_is_in_float64(device, mode):
    layer, x = nn.Conv1d(2, 2, 1, device=device), torch.ones(1, 2, 3, device=device)
    assert_same(layer(x)[0].T, F.linear(x[0].T, layer.weight[..., 0], layer.bias))
    with pytest.raises(sgemm_bi.UncoveredError, match="convolution"):
        layer.double()(x.double())


@pytest.mark.parametrize(
    "name", ["softshrink", "aten::softshrink", torch.ops.aten.softshrink.default]
)
def test_strict_lets_through_what_is_allowed(name):
    x = torch.ones(1, 2, 2, requires_grad=True)
    with set_batch_invariant_mode(strict=True, allow=[name]):
        with pytest.warns(sgemm_bi.UncoveredWarning, match="aten::softshrink "):
            y = F.softshrink(x).sum()
        with pytest.warns(sgemm_bi.UncoveredWarning, match="softshrink_backward"):
            y.backward()
    with pytest.raises(ValueError, match="'convolutoin', which is no operator"):
        sgemm_bi.enable_batch_invariant_mode(allow=["convolutoin"])


def test_there_is_one_contract():
    assert sgemm_bi.fingerprint()["contract"] == 2
    for chosen in {}, {"contract": 2}:
        with set_batch_invariant_mode(**chosen):
            assert sgemm_bi.fingerprint()["contract"] == 2
    with pytest.raises(ValueError, match=r"pin your digests afresh, or replay .* 0\.2"):
        sgemm_bi.enable_batch_invariant_mode(contract=1)
    for wrong in (0, 3, "2", True, 2.0):
        with pytest.raises(ValueError, match="not 2"), set_batch_invariant_mode(contract=wrong):
            pass
    with (
        pytest.raises(ValueError, match="contract is 3"),
        set_batch_invariant_mode(False, contract=3),
    ):
        pass


def test_a_plain_mlp_ignores_its_batch_by_default(device):
    model = nn.Sequential(nn.Linear(37, 53), nn.Sigmoid(), nn.Linear(53, 11)).to(device)
    x = torch.randn(67, 37, device=device)
    with set_batch_invariant_mode():
        assert_same(torch.cat([model(row[None]) for row in x]), model(x))
    assert sgemm_bi.uncovered_operations() == {}


def test_exact_integer_products_are_left_to_pytorch(mode):
    assert (torch.arange(4) @ torch.arange(4)).item() == 14


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(2, 3) @ m(4, 5), r"\[2, 3\] and \[4, 5\]"),
        (lambda m: torch.bmm(m(2, 3, 4), m(3, 4, 5)), r"\[2, 3, 4\] and \[3, 4, 5\]"),
        (lambda m: torch.mm(m(3), m(3, 3)), r"\[3\] and \[3, 3\]"),
        (lambda m: torch.mv(m(2, 3), m(2)), r"\[2, 3\], \[2\]"),
        (lambda m: m(2, 3) @ m(3, 5).half(), "float16.*float32"),
        (lambda m: torch.addmm(m(4), m(2, 3), m(3, 5)), r"\[4\].*\[2, 5\]"),
        (lambda m: m(5).addmm_(m(2, 3), m(3, 5)), r"\[2, 5\].*\[5\]"),
        (lambda m: torch.mm(m(2, 3), m(3, 5), out=m(2, 5).half()), "float16.*float32"),
    ],
)
def test_bad_input_is_a_runtime_error_with_both_values(device, mode, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(lambda *shape: torch.ones(shape, device=device))


def test_tied_weights_and_lora_train_unchanged(device):
    import peft

    lora = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    model = peft.get_peft_model(small_llama(device, torch.float32), lora)
    model.get_input_embeddings().weight.requires_grad_()
    trained = [p for p in model.parameters() if p.requires_grad]
    tokens, before = (
        torch.randint(1000, (2, 12), device=device),
        sgemm_bi.digest(model.state_dict()),
    )
    expected = gradients(model(tokens, labels=tokens).loss, None, *trained)
    with set_batch_invariant_mode(strict=True):
        actual = gradients(model(tokens, labels=tokens).loss, None, *trained)
        assert sgemm_bi.digest(model.state_dict()) == before
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
