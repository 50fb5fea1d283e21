import pytest
import sgemm_bi
import torch
from sgemm_bi import set_batch_invariant_mode
from support import assert_all_same, assert_same, foreign_products, gradients, kernels_of, randn
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_the_custom_ops_pass_opcheck(device):
    a, b = randn(2, 5, 8, device=device, grad=True), randn(2, 7, 8, device=device, grad=True).mT
    a2, b2, b = (t.detach().requires_grad_() for t in (a[0], b[0], b))
    bias = randn(7, dtype=torch.float32, device=device, grad=True)
    for op, arguments in [
        (torch.ops.sgemm_bi.product, (a2, b2, bias, 1.0, 1.0, a.dtype, True, 0)),
        (torch.ops.sgemm_bi.product, (a, b, None, 2.0, 1.0, torch.float32, False, 64)),
        (torch.ops.sgemm_bi.bias_gradient, (a2,)),
    ]:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_linear_compiles_whole_with_dynamic_shapes(device):
    layer = sgemm_bi.Linear(64, 24, device=device, dtype=torch.bfloat16, tensor_cores=True)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=counter)
    for rows in (7, 300, 2100):
        x, dy = randn(2, rows, 64, device=device, grad=True), randn(2, rows, 24, device=device)
        assert_all_same(*(gradients(f(x), dy, x, *layer.parameters()) for f in (compiled, layer)))
    assert counter.frame_count == 1


def test_eager_out_and_compiled_agree(device, mode):
    k, n = (4096, 1024) if device == "cuda" else (512, 64)
    layer = nn.Linear(k, n, device=device, dtype=torch.bfloat16)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    x = randn(300, k, device=device)
    with torch.no_grad():
        expected = layer(x)
        for m in (1, 7, 300):
            out = torch.addmm(layer.bias, x[:m], layer.weight.T, out=x.new_empty(m, n))
            assert_all_same((layer(x[:m]), out, compiled(x[:m])), [expected[:m]] * 3)
            if device == "cuda":
                assert not foreign_products(kernels_of(lambda m=m: (layer(x[:m]), compiled(x[:m]))))


@pytest.mark.parametrize(
    "options", [None, {"max_autotune": True, "coordinate_descent_tuning": True}]
)
def test_the_compiler_cannot_fuse_around_the_products(device, mode, options):
    # Left alone, Inductor turns each of these into a reduction of its own, or moves its addend.
    def products(x, w, b):
        return (
            x[0] @ w[0],
            w @ x[0],
            x[:1] @ w.T,
            torch.bmm(x[:, None], x[:, :, None]),
            F.linear(x[None, ::2], w, b).neg(),
            x @ w.T + b,
            b.clone().addmv_(w, x[0]),
        )

    inputs = [randn(*s, dtype=torch.float32, device=device) for s in ((6, 301), (5, 301), (5,))]
    compiled = torch.compile(products, fullgraph=True, options=options)
    assert_all_same(compiled(*inputs), products(*inputs))


def test_a_compiled_backward_pass_stays_here(device, mode):
    x, w = (
        randn(*s, dtype=torch.float32, device=device, grad=True) for s in ((300, 1), (300, 300))
    )
    dy = randn(300, 1, dtype=torch.float32, device=device)
    compiled = torch.compile(lambda w, x: w @ x, fullgraph=True)
    assert_all_same(*(gradients(f(w, x), dy, x, w) for f in (compiled, torch.mm)))


def test_compiled_code_follows_the_mode_and_is_kept(device):
    x, w = (
        randn(1, 4096, dtype=torch.float16, device=device),
        randn(4096, 512, dtype=torch.float16, device=device),
    )

    def model(x, w):
        return torch.mv(w.T, x[0])

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, backend=counter)
    for _ in range(2):
        compiled(x, w)
        for cores in (True, False):
            with set_batch_invariant_mode(tensor_cores=cores):
                assert_same(compiled(x, w), sgemm_bi.deterministic_linear(x[0], w, None, cores))
    assert counter.frame_count == 3
