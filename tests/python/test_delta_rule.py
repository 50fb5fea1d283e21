"""The gated delta rule, Mamba-2's scan, and the ops around them."""

import itertools

import pytest
import sgemm_bi
import torch
from recurrences import error, layer_inputs, recurrence
from sgemm_bi import RecurrentState, _c, gated_delta_rule, mamba2_scan
from sgemm_bi.torch._ops import short_conv as conv_op
from sgemm_bi.torch._ops.delta import delta
from sgemm_bi.torch._ops.gated_norm import gated_norm
from sgemm_bi.torch._ops.sequences import Sequences
from support import DTYPES, assert_all_same, assert_same, gradients, randn
from torch.nn import functional

BOUNDS = {torch.float32: 2e-5, torch.bfloat16: 8e-3, torch.float16: 1e-3}
LENGTHS = [1, 63, 64, 65, 0, 2, 127, 128, 129]


def as_mamba2(q, k, v, g, beta, **options):
    return mamba2_scan(v, beta, -torch.arange(v.shape[2], device=v.device).float(), k, q, **options)


def leaves(tensors, device, dtype=None):
    return [each.detach().to(device, dtype).requires_grad_() for each in tensors]


def assert_near(ours, exact, inputs, device, bound):
    """The results and all gradients."""
    own, wide = leaves(inputs, device), leaves(inputs, "cpu", torch.float64)
    y, expected = ours(*own), exact(*wide)
    grad = randn(*y.shape, dtype=y.dtype)
    pairs = zip(
        gradients(y, grad.to(device), *own), gradients(expected, grad.double(), *wide), strict=True
    )
    errors = list(itertools.starmap(error, pairs))
    assert max(errors) < bound, errors


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("likeness", "dims"), [(0, (32, 24)), (4, (64, 64)), (0, (136, 72)), (1, (5, 3))]
)
def test_the_delta_rule_is_near_f64(dtype, likeness, dims, device):
    """Keys that are nearly parallel magnify every rounding."""
    inputs, bound = (
        layer_inputs(2, 150, dtype, dims=dims, likeness=likeness),
        BOUNDS[dtype] * (1 + 3 * likeness),
    )
    assert_near(gated_delta_rule, lambda *x: recurrence(*x, dims[0] ** -0.5), inputs, device, bound)


@pytest.mark.parametrize("dtype", DTYPES)
def test_mamba2_is_near_f64(dtype, device):
    c, b, x, _, dt = layer_inputs(2, 150, dtype, (1, 3))

    def exact(x, dt, a, b, c):
        return recurrence(c, b, x, dt * a, dt, 1, is_delta=False)

    assert_near(
        mamba2_scan,
        exact,
        [x, dt, torch.tensor([-0.001, -1.0, -40.0]), b, c],
        device,
        BOUNDS[dtype],
    )


def test_queries_and_keys_get_unit_length(device):
    def unit(x):
        return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

    q, k, *rest = layer_inputs(1, 70, torch.float32)
    assert_near(
        lambda *x: gated_delta_rule(*x, scale=0.5, use_qk_l2norm_in_kernel=True),
        lambda q, k, *x: recurrence(unit(q), unit(k), *x, 0.5),
        [3 * q, 0.1 * k, *rest],
        device,
        2e-5,
    )


@pytest.mark.parametrize("rule", [_c.RULE_DELTA, _c.RULE_MAMBA2])
def test_raw_gates_are_near_f64(rule, device):
    is_delta = rule == _c.RULE_DELTA
    inputs = [*layer_inputs(2, 100, torch.float32)[:3], torch.randn(2, 100, 4), *torch.randn(2, 4)]

    def ours(q, k, v, a, a_log, bias, b=None):
        return delta(q, k, v, a, b, a_log, bias, rule, 0.5, True, 0.2, 1.5, sequences=Sequences())

    def exact(q, k, v, a, a_log, bias, b=None):
        dt = functional.softplus(a + bias).clamp(0.2, 1.5)
        return recurrence(
            q, k, v, -a_log.exp() * dt, b.sigmoid() if is_delta else dt, 0.5, is_delta
        )

    assert_near(ours, exact, inputs + [torch.randn(2, 100, 4)] * is_delta, device, 2e-5)


def test_a_total_decay_forgets_everything(device):
    q, k, v, g, beta = (each.to(device) for each in layer_inputs(1, 128, torch.bfloat16))
    g[:, 70] = -torch.inf
    other = torch.cat([-v[:, :70], v[:, 70:]], 1)
    outs = [gated_delta_rule(q, k, each, g.requires_grad_(), beta)[:, 70:] for each in (v, other)]
    assert_same(*outs)
    assert torch.autograd.grad(outs[0].sum(), g)[0].isfinite().all()


def test_65536_tokens_stay_near_f64(device):
    inputs = layer_inputs(1, 65536, torch.bfloat16, (1, 2), (16, 8), likeness=1)
    inputs[3][..., 1] *= 1e-5
    actual, expected = (
        gated_delta_rule(*(each.to(device) for each in inputs)),
        recurrence(*inputs, 0.25),
    )
    early, late = (
        error(actual[:, each], expected[:, each])
        for each in (slice(1024, 2048), slice(-1024, None))
    )
    assert late < 1.25 * early < 2 * BOUNDS[torch.bfloat16]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", [gated_delta_rule, as_mamba2])
def test_a_packed_sequence_has_its_own_bits_and_gradients(op, dtype, device):
    inputs, grad = layer_inputs(1, sum(LENGTHS), dtype), randn(1, sum(LENGTHS), 4, 24, dtype=dtype)

    def run(tensors, grad, **options):
        own = leaves(tensors, grad.device)
        return gradients(op(*own, **options), grad, *own[:3], own[4])

    ends = torch.tensor([0, *itertools.accumulate(LENGTHS)], device=device)
    packed = run(inputs, grad.to(device), cu_seqlens=ends)
    parts = zip(*(each.split(LENGTHS, 1) for each in (*inputs, grad)), strict=True)
    alone = [run(each[:-1], each[-1]) for each in parts]
    assert_all_same(packed, [torch.cat(each, 1) for each in zip(*alone, strict=True)])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("op", [gated_delta_rule, as_mamba2])
@pytest.mark.parametrize("cuts", [[62, 1, 1, 1, 63, 1, 71], [1] * 66 + [134], [64, 0, 130, 6]])
def test_a_sequence_may_be_cut_at_any_token(op, dtype, cuts, device):
    inputs, state = layer_inputs(2, 200, dtype), RecurrentState(2, device)
    parts = zip(*(each.to(device).split(cuts, 1) for each in inputs), strict=True)
    assert_same(torch.cat([op(*each, state=state) for each in parts], 1), op(*inputs))
    assert state.lengths.tolist() == [200, 200]


def test_sequences_share_slots_in_any_order(device):
    inputs = layer_inputs(3, 140, torch.bfloat16)
    expected, state, seen = gated_delta_rule(*inputs), RecurrentState(5, device), [0, 0, 0]
    for counts in ({2: 70, 0: 1}, {0: 1, 1: 63, 2: 1}, {1: 1, 2: 69}, {1: 70, 0: 130}):
        spans = [(row, slice(seen[row], seen[row] + count)) for row, count in counts.items()]
        ends = torch.tensor([0, *itertools.accumulate(counts.values())], device=device)
        chosen = state.select(torch.tensor([4 - row for row in counts], device=device))
        given = (torch.cat([each[span] for span in spans])[None].to(device) for each in inputs)
        out = gated_delta_rule(*given, cu_seqlens=ends, state=chosen)
        assert_same(out[0], torch.cat([expected[span] for span in spans]))
        seen = [each + counts.get(row, 0) for row, each in enumerate(seen)]
    state.lengths[4] = 0
    chosen = state.select(torch.tensor([-1, 4, -1], device=device))
    assert_same(gated_delta_rule(*(each.to(device) for each in inputs), state=chosen), expected)
    assert state.lengths.tolist() == [0, 0, 140, 134, 140]


@pytest.mark.gpu
def test_a_graph_of_a_step_serves_whichever_sequences_close_a_chunk():
    inputs = [each.cuda() for each in layer_inputs(2, 200, torch.bfloat16, (1, 2), (128, 128))]
    expected, state, rows = (
        gated_delta_rule(*inputs),
        RecurrentState(2, "cuda"),
        torch.arange(2).cuda(),
    )
    for row, count in enumerate((3, 40)):
        gated_delta_rule(
            *(each[row, None, :count] for each in inputs), state=state.select(rows[row, None])
        )

    def step():
        places = state.lengths.long()
        out = gated_delta_rule(*(each[rows, places, None] for each in inputs), state=state)
        return out[:, 0], expected[rows, places]

    assert_same(*step())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        pair = step()
    for _ in range(150):
        graph.replay()
        assert_same(*pair)


def test_gradients_pass_through_a_new_state_alone(device):
    own, state = leaves(layer_inputs(1, 70, torch.bfloat16), device), RecurrentState(1, device)
    grad = randn(1, 70, 4, 24, device=device)
    expected = gradients(gated_delta_rule(*own), grad, *own)
    assert_all_same(gradients(gated_delta_rule(*own, state=state), grad, *own), expected)
    with pytest.raises(NotImplementedError, match="holds earlier tokens"):
        gated_delta_rule(*own, state=state).backward(grad)


def test_the_modes_tier_is_followed():
    inputs = layer_inputs(1, 70, torch.bfloat16)
    with sgemm_bi.set_batch_invariant_mode(tensor_cores=False):
        scalar = gated_delta_rule(*inputs)
    sgemm_bi.set_cpu_arithmetic("ampere")
    with sgemm_bi.set_batch_invariant_mode(tensor_cores=False):
        assert_same(gated_delta_rule(*inputs), scalar)
    assert not torch.equal(gated_delta_rule(*inputs), scalar)


def test_it_compiles():
    own, grad = leaves(layer_inputs(1, 70, torch.bfloat16), "cpu"), randn(1, 70, 4, 24)
    compiled = torch.compile(gated_delta_rule, backend="aot_eager", fullgraph=True)
    assert_all_same(
        gradients(compiled(*own), grad, *own), gradients(gated_delta_rule(*own), grad, *own)
    )


def test_bad_input_is_refused_and_the_state_is_kept():
    q, k, v, g, beta = inputs = layer_inputs(1, 10, torch.bfloat16)
    gated_delta_rule(*inputs, state=(state := RecurrentState(1)))
    for arguments, options, message in [
        ((q, k, v[:, :, :3], g[..., :3], beta[..., :3]), {}, "a multiple of groups"),
        ((q, k, v, g[..., None].expand(-1, -1, -1, 32), beta), {}, r"g is \[1, 10, 4, 32\]"),
        ((q.float(), k, v, g, beta), {}, "q is torch.float32"),
        ((q.repeat(1, 1, 1, 9), k.repeat(1, 1, 1, 9), v, g, beta), {}, "not 1 to 256"),
        (inputs, {"cu_seqlens": torch.tensor([0, 11]), "state": state}, "must ascend"),
        (inputs, {"cu_seqlens": torch.tensor([0, 4, 10]), "state": state}, "has 1 slots"),
        (inputs, {"state": state.select(torch.tensor([1]))}, "out of range"),
        ((q, k, v[..., :8], g, beta), {"state": state}, "another rule, type or shape"),
        (inputs, {"state": v}, "not a sgemm_bi.RecurrentState"),
    ]:
        with pytest.raises((ValueError, IndexError), match=message):
            gated_delta_rule(*arguments, **options)
    twice = gated_delta_rule(*(torch.cat([each, each], 1) for each in inputs))
    assert_same(gated_delta_rule(*inputs, state=state), twice[:, 10:])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("taps", "silu", "heads"), [(4, True, 2), (3, False, 0), (2, True, 0)])
def test_the_short_convolution_is_near_f64_and_may_be_cut(dtype, taps, silu, heads, device):
    inputs = [randn(*shape, dtype=dtype) for shape in ((2, 70, 300), (300, 1, taps), (300,))]

    def ours(*x, sequences=Sequences()):  # noqa: B008
        return conv_op.short_conv(*x, silu, heads, 24, sequences=sequences)

    def exact(x, weight, bias):
        y = functional.conv1d(functional.pad(x.mT, (taps - 1, 0)), weight, bias, groups=300).mT
        y = functional.silu(y) if silu else y
        unit = functional.normalize(y[..., : 24 * heads].unflatten(2, (heads, 24)), dim=3)
        return torch.cat([unit.flatten(2), y[..., 24 * heads :]], 2)

    assert_near(ours, exact, inputs, device, BOUNDS[dtype] / 2)
    x, *filters = (each.to(device) for each in inputs)
    states = torch.full(
        (2, conv_op.state_bytes(dtype, 300, taps)), 255, dtype=torch.uint8, device=device
    )
    parts, seen = [], torch.zeros(2, dtype=torch.int32, device=device)
    for each in x.split([1, 1, 2, 40, 1, 25], 1):
        parts.append(ours(each, *filters, sequences=Sequences(None, states, None, seen)))
        seen += each.shape[1]
    assert_same(torch.cat(parts, 1), ours(*inputs))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("gate_first", "width", "weights"), [(False, 24, 24), (True, 300, 600)])
def test_the_gated_norm_is_near_f64(dtype, gate_first, width, weights, device):
    def exact(x, gate, weight):
        gate = functional.silu(gate)
        groups = (x * gate if gate_first else x).unflatten(2, (-1, width))
        unit = functional.rms_norm(groups, (width,), eps=1e-3).flatten(2)
        return unit * weight.repeat(600 // weights) * (1 if gate_first else gate)

    inputs = [randn(*shape, dtype=dtype) for shape in ((2, 9, 600), (2, 9, 600), (weights,))]
    assert_near(
        lambda *x: gated_norm(*x, width, 1e-3, gate_first), exact, inputs, device, BOUNDS[dtype] / 2
    )
