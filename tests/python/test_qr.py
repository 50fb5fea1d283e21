import pytest
import scipy.linalg.lapack
import sgemm_bi
import torch
from support import assert_all_same, assert_same, randn

linalg = sgemm_bi.linalg
REALS = [torch.float32, torch.float64]
SIDES = [0, 1, 2, 3, 5, 10, 50]


def lapack_matrices(m, n, dtype):
    """LAPACK's kinds of test matrix, and some of lower rank."""
    info, k = torch.finfo(dtype), min(m, n)
    eps = info.eps / 2
    u, v = (torch.linalg.qr(torch.randn(side, k, dtype=torch.float64)).Q for side in (m, n))

    def conditioned(condition):
        return u * condition ** -torch.linspace(0, 1, k, dtype=torch.float64) @ v.T

    plain, small = conditioned(2), info.tiny / eps / 4
    kinds = [
        plain.triu().tril(),
        plain.triu(),
        plain.tril(),
        plain,
        conditioned((0.1 / eps) ** 0.5),
        conditioned(0.1 / eps),
    ]
    kinds += [
        plain * small,
        plain / small,
        plain * 0,
        plain * (torch.arange(n) % 2),
        u[:, :1] @ v[:, :1].T,
        torch.ones_like(plain),
    ]
    return torch.stack(kinds).to(dtype)


def norm(a):
    return a.abs().sum(-2).amax(-1) if a.numel() else a.new_zeros(a.shape[:-2])


def assert_ratios_below_30(a, device):
    (m, n), eps = a.shape[-2:], torch.finfo(a.dtype).eps / 2
    q, r = (factor.cpu().double() for factor in linalg.qr(a.to(device), "complete"))
    assert not r.tril(-1).any()
    assert (norm(r - q.mT @ a.double()) <= 30 * m * eps * norm(a.double())).all(), (m, n)
    assert (norm(torch.eye(m) - q.mT @ q) <= 30 * m * eps).all(), (m, n)
    packed, tau = linalg.geqrf(a.to(device))
    for left, transpose in [(True, True), (True, False), (False, True), (False, False)]:
        c = torch.randn((len(a), m, 7) if left else (len(a), 7, m), dtype=a.dtype)
        explicit = q.mT if transpose else q
        expected = explicit @ c.double() if left else c.double() @ explicit
        applied = linalg.ormqr(packed, tau, c.to(device), left, transpose).cpu()
        assert (norm(applied - expected) <= 30 * m * eps * norm(c)).all(), (m, n, left, transpose)


@pytest.mark.parametrize("dtype", REALS)
def test_lapacks_ratios(device, dtype):
    shapes = [(m, n) for m in SIDES for n in SIDES] + [
        (128, 128),
        (129, 129),
        (200, 70),
        (140, 300),
        (1100, 40),
    ]
    for m, n in shapes:
        assert_ratios_below_30(lapack_matrices(m, n, dtype)[:: 1 if m < 1000 else 5], device)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("shape", [(5, 5), (40, 9), (9, 40), (200, 150), (150, 200)])
def test_the_packed_form_is_lapacks_and_lapacks_is_accepted(device, dtype, shape):
    a = torch.randn(shape, dtype=dtype) + 30 * torch.eye(*shape) * torch.randn(shape[1]).sign()
    routine = scipy.linalg.lapack.get_lapack_funcs("geqrf", (a.numpy(),))
    packed, tau = (torch.tensor(part, device=device) for part in routine(a.numpy())[:2])
    close = {"rtol": 0, "atol": 2000 * torch.finfo(dtype).eps}
    torch.testing.assert_close(tuple(linalg.geqrf(a.to(device))), (packed, tau), **close)
    r = linalg.ormqr(packed, tau, a.to(device), transpose=True)
    torch.testing.assert_close(r, packed.triu(), **close)


@pytest.mark.parametrize("dtype", REALS)
@pytest.mark.parametrize("shape", [(7, 5), (32, 32), (140, 40)])
def test_a_matrix_gives_the_same_bytes_alone_in_a_batch_and_on_the_cpu(device, dtype, shape):
    batch = torch.randn(1000, *shape, dtype=dtype)
    batch[498, 2, 1] = batch[500, 0, 0] = torch.nan
    q, r = linalg.qr(batch.to(device))
    for i in (0, 499, 500, 999):
        assert_all_same(linalg.qr(batch[i].to(device)), (q[i], r[i]))
        assert_all_same(linalg.qr(batch[i]), (q[i], r[i]))
    assert r.isnan().flatten(1).any(1).nonzero().flatten().tolist() == [498, 500]


@pytest.mark.parametrize("shape", [(100_000, 8), pytest.param((4096, 4096), marks=pytest.mark.gpu)])
def test_size_is_not_limited_by_shared_memory(device, shape):
    a = torch.randn(shape).to(device)
    q, r = linalg.qr(a)
    q, r, a = (t.double().to("cuda" if shape[1] > 8 else "cpu") for t in (q, r, a))
    assert norm(r - q.T @ a) < 30 * shape[0] * 2**-24 * norm(a)
    assert (q.T @ q - torch.eye(shape[1], device=q.device)).abs().max() < 1e-5


@pytest.mark.parametrize("mode", ["reduced", "complete", "r"])
@pytest.mark.parametrize("shape", [(2, 3, 6, 4), (4, 6), (0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_modes_shapes_and_strides_follow_pytorch(device, mode, shape):
    a = torch.randn(*shape, 2, dtype=torch.float64, device=device)[..., 0]
    before, ours = a.clone(), linalg.qr(a, mode)
    theirs = torch.linalg.qr(a.cpu(), mode)
    torch.testing.assert_close((ours.Q.cpu(), ours.R.cpu()), tuple(theirs))
    assert_same(a, before)


@pytest.mark.parametrize("shape", [(2, 5, 3), (4, 4), (3, 6)])
def test_derivatives(device, shape):
    a = randn(*shape, dtype=torch.float64, device=device, grad=True)
    assert torch.autograd.gradcheck(lambda a: tuple(linalg.qr(a)), a, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda a: tuple(linalg.qr(a)), a)
    stacked = torch.stack([a, 2 * a], -1).detach()
    assert_same(torch.vmap(lambda a: linalg.qr(a).R, -1)(stacked)[0], linalg.qr(a).R)
    with pytest.raises(RuntimeError, match="no derivative"):
        linalg.qr(a, "r").R.sum().backward()


def test_the_operations_are_custom_ops_that_compile(device):
    a = randn(2, 5, 3, dtype=torch.float32, device=device, grad=True)
    torch.library.opcheck(torch.ops.sgemm_bi.qr, (a, "reduced"))
    torch.library.opcheck(torch.ops.sgemm_bi.geqrf, (a.detach(),))
    torch.library.opcheck(
        torch.ops.sgemm_bi.ormqr, (*linalg.geqrf(a.detach()), a.detach(), True, True)
    )
    assert_same(
        torch.compile(lambda a: linalg.qr(a)[1], fullgraph=True, backend="aot_eager")(a),
        linalg.qr(a).R,
    )


def test_bad_input_names_the_values():
    a, tau = torch.ones(4, 3), torch.ones(3)
    for call, text in [
        (lambda: linalg.qr(a.half()), "float16, not float32 or float64"),
        (lambda: linalg.qr(tau), r"\[3\], not"),
        (lambda: linalg.qr(a, "raw"), "'raw'"),
        (lambda: linalg.ormqr(a, torch.ones(4), a), r"4 reflectors.*\[4, 3\]"),
        (lambda: linalg.ormqr(a, tau, a, left=False), r"\[4, 3\] from the right"),
        (lambda: linalg.ormqr(a, tau.double(), a), "float64.*float32"),
    ]:
        with pytest.raises(ValueError, match=text):
            call()
