"""On a GPU, the ranks share it through gloo. NCCL has one rank."""

import copy
import math
import random
from fractions import Fraction

import pytest
import sgemm_bi
import torch
import torch.distributed as dist
from sgemm_bi import GradientAccumulator
from support import DTYPES, assert_all_same, assert_same, randn, run_ranks
from torch import nn


def summed(units, **options):
    """Each unit lists a gradient or None for each parameter."""
    firsts = [next(g for g in grads if g is not None) for grads in zip(*units, strict=True)]
    parameters = [nn.Parameter(torch.zeros_like(each)) for each in firsts]
    accumulator = GradientAccumulator(parameters, **options)
    for unit in units:
        for each, grad in zip(parameters, unit, strict=True):
            each.grad = grad
        accumulator.add()
        assert all(each.grad is None for each in parameters)
    accumulator.finish()
    return [each.grad for each in parameters]


def rounded_once(exact, dtype):
    info = torch.finfo(dtype)
    step = Fraction(max(2.0 ** (math.frexp(exact)[1] - 1), info.tiny) * info.eps)
    return float(round(exact / step) * step)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("resolution", [2**-44, 2**-6])
def test_the_sum_is_exact_and_rounded_once(device, dtype, resolution):
    units = (torch.randn(5, 600) * (4 * torch.randn(5, 600)).exp2().clamp(max=1000)).to(dtype)
    # Rounding to f32 first would make these ties.
    half = torch.finfo(dtype).eps / 2
    units[:, :2] = torch.tensor(
        [[512] * 2, [512 * half] * 2, [2**-22, -(2**-22)], [0] * 2, [0] * 2]
    )
    exact = [
        sum(round(x / resolution) for x in each) * Fraction(resolution) for each in units.T.tolist()
    ]
    (grad,) = summed([[each] for each in units.to(device)], resolution=resolution)
    assert_same(grad, torch.tensor([rounded_once(each, dtype) for each in exact], dtype=dtype))


def test_order_device_and_layout_cannot_show(device):
    shapes = [(i * i * 7 % 3000,) for i in range(25)] + [(), (70, 90)]
    units = [
        [
            randn(shape, dtype=DTYPES[i % 3]) if unit != i % 7 else None
            for i, shape in enumerate(shapes)
        ]
        for unit in range(6)
    ]
    expected = summed(units)
    random.Random(0).shuffle(units)
    moved = [[g if g is None else g.to(device) for g in unit] for unit in units]
    for unit in moved:
        unit[-1] = None if unit[-1] is None else unit[-1].T.contiguous().T
    grads = summed(moved)
    assert_all_same(grads, expected)
    assert grads[-1].stride() == (1, 70)


@pytest.mark.parametrize(
    ("values", "total"),
    [
        ([2.0**18, 2.0**17], 3 * 2.0**17),
        ([2.0**19], math.nan),
        ([2.0**18, 2.0**18], math.nan),
        ([2.0**18] * 4, math.nan),  # which wraps around to 0
        ([2.0**18, -(2.0**18), 2.0**18], math.nan),  # which overflows only in some orders
        ([1.0, math.inf, -math.inf], math.nan),
        ([math.nan, 1.0], math.nan),
    ],
)
def test_overflow_spoils_its_own_parameter(device, values, total):
    units = [list(torch.zeros(2, 5000, device=device)) for _ in values]
    for unit, value in zip(units, values, strict=True):
        unit[0][4321] = value
    first, second = summed(units)
    assert first.isnan().all() if math.isnan(total) else first.sum() == total
    assert_same(second, torch.zeros(5000))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(50, 32), nn.Linear(32, 50)
        self.usual, self.rare, self.unused, self.frozen = (nn.Linear(32, 32) for _ in range(4))
        self.head.weight = self.table.weight
        self.frozen.requires_grad_(False)

    def forward(self, tokens, rare):
        x = nn.functional.dropout(self.frozen(self.usual(self.table(tokens)).tanh()), 0.1)
        return nn.functional.cross_entropy(self.head(self.rare(x) if rare else x), tokens.roll(1))


def trained(device, group=None, zero=False, units=3):
    """With three units a fourth rank has none. Step 1 overflows in one unit, and is skipped."""
    rank, ranks = (dist.get_rank(group), dist.get_world_size(group)) if group else (0, 1)
    torch.manual_seed(0)
    model = Model().to(device)
    first = copy.deepcopy(model.state_dict())
    if zero:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, group)
    else:
        optimizer = torch.optim.AdamW(model.parameters())
    accumulator = GradientAccumulator([model.table.weight, *model.parameters()], group)
    scaler = torch.amp.GradScaler(device, init_scale=256.0)
    scaler.scale(torch.zeros((), device=device))  # which a rank with no units would never call
    for step in range(4):
        for unit in reversed(range((rank + step) % ranks, units, ranks)):
            torch.manual_seed(10 * step + unit)
            with torch.autocast(device, torch.float16):
                loss = model(torch.randint(50, (24,)).to(device), rare=unit == 1) / units
            scaler.scale(loss * (math.inf if (step, unit) == (1, 2) else 1)).backward()
            accumulator.add()
        accumulator.finish()
        assert model.unused.weight.grad is None
        assert model.usual.weight.grad.isnan().all() == (step == 1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=step != 2)
    assert scaler.get_scale() == 128
    for name, each in model.state_dict().items():
        assert torch.equal(each, first[name]) == name.startswith(("unused", "frozen"))
    return sgemm_bi.digest(model.state_dict())


def on_each_rank(rank, ranks, backend, device, rendezvous, expected):
    dist.init_process_group(backend, f"file://{rendezvous}", rank=rank, world_size=ranks)
    groups = [dist.new_group(range(size)) for size in range(1, ranks + 1)]
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        for group in groups[rank:]:
            assert trained(device, group) == expected
        assert trained(device, groups[-1], zero=True) == expected
    weight = nn.Parameter(torch.zeros(3 + (rank == 1), device=device))
    if ranks > 1:
        with pytest.raises(ValueError, match="different parameters"):
            GradientAccumulator(weight).finish()
    if rank:
        with pytest.raises(ValueError, match="not in the accumulator's group"):
            GradientAccumulator(weight, groups[0]).finish()
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("ranks", "backend", "place"),
    [
        (4, "gloo", "cpu"),
        pytest.param(4, "gloo", "cuda", marks=pytest.mark.gpu),
        pytest.param(1, "nccl", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_one_to_four_ranks_give_one_digest(mode, tmp_path, ranks, backend, place):
    arguments = ranks, backend, place, tmp_path / "rendezvous", trained("cpu")
    run_ranks(on_each_rank, ranks, *arguments)


def test_it_is_close_to_pytorchs_sum(device):
    model, batches = Model().to(device).eval(), torch.randint(50, (3, 24), device=device)
    twin, accumulator = copy.deepcopy(model), GradientAccumulator(model.parameters())
    for seed, tokens in enumerate(batches):
        for each in model, twin:
            torch.manual_seed(seed)
            each(tokens, rare=seed == 1).backward()
        accumulator.add()
    accumulator.finish()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, twin)))


def test_bad_input_loses_nothing():
    weights = [nn.Parameter(torch.zeros(4, 2)) for _ in range(14)]
    frozen = nn.Parameter(torch.zeros(1), requires_grad=False)
    for resolution in 0, 1e-12, -0.5, math.nan, 2.0**-127:
        with pytest.raises(ValueError, match="not a power of two"):
            GradientAccumulator(weights, resolution=resolution)
    for given, message in (
        ([frozen], "no parameter requires"),
        ([frozen, nn.Parameter(torch.zeros(1).double())], "parameter 1 is torch.float64"),
        ([weights[0] * 2], "not a leaf"),
    ):
        with pytest.raises(ValueError, match=message):
            GradientAccumulator(given)
    with pytest.raises(TypeError, match="parameter 0 is a dict"):
        GradientAccumulator([{"params": weights}])
    accumulator = GradientAccumulator([*weights, frozen])
    weights[0].grad, weights[13].grad = torch.ones(4, 2), torch.ones(4, 2).to_sparse()
    with pytest.raises(ValueError, match=r"parameter 13 is torch\.sparse_coo"):
        accumulator.add()
    weights[13].grad = None
    with pytest.raises(ValueError, match=r"parameter 0 has a gradient .* call add"):
        accumulator.finish()
    frozen.requires_grad_(True)
    with pytest.raises(ValueError, match="parameter 14 was frozen"):
        accumulator.add()
    frozen.requires_grad_(False)
    accumulator.add()
    weights[13].data = torch.zeros(9)
    with pytest.raises(ValueError, match="parameter 13 has changed"):
        accumulator.finish()
    weights[13].data = torch.zeros(4, 2)
    accumulator.finish()
    assert_same(weights[0].grad, torch.ones(4, 2))
