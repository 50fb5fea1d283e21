"""Whole training runs in the mode. The pinned digests are those of a GPU too."""

from functools import partial
from pathlib import Path

import pytest
import sgemm_bi
import torch
import training_runs
from support import assert_all_same, assert_same, run_python
from torch import nn
from torch.utils.checkpoint import checkpoint

PINNED = Path(__file__).parents[1] / "data" / "training-digests.txt"


@pytest.mark.parametrize("name", training_runs.MODELS)
def test_twenty_steps_end_with_the_pinned_digest(device, name):
    digest, losses = training_runs.train(name, device)
    assert losses[-1] < 0.7 * losses[0]
    # Another PyTorch may compose a step of other operators, as it does for trunc_normal_.
    if sgemm_bi.get_cpu_arithmetic() == "hopper" and torch.__version__.startswith("2.11."):
        assert f"{name} {digest}" in PINNED.read_text().splitlines()
    else:
        assert digest == training_runs.train(name, "cpu")[0]


def test_a_cpu_without_vectors_trains_alike():
    script = f"import runpy; runpy.run_path({training_runs.__file__!r}, run_name='__main__')"
    sgemm_bi.set_cpu_arithmetic("hopper")
    other = run_python(
        script, "cpu", "3", "llama", ATEN_CPU_CAPABILITY="default", OMP_NUM_THREADS="1"
    )
    assert other == f"llama {training_runs.train('llama', 'cpu', 3)[0]}"


def test_a_compiled_model_trains_alike(device):
    torch.compiler.reset()
    compiled = training_runs.train("gpt2", device, 2, torch.compile)
    assert compiled == training_runs.train("gpt2", device, 2)


def test_a_compiled_function_has_the_eager_bits(device, mode):
    layers = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.GELU(), nn.GroupNorm(2, 4)).to(
        device
    )

    def function(x, index):
        y = checkpoint(lambda y: torch.dropout(y.tanh(), 0.5, True), layers(x), use_reentrant=False)
        y = y.bfloat16().addcmul(y.bfloat16(), y.bfloat16(), value=0.3) / 3 * 0.1
        return y.flatten(1)[index].cumsum(1).var(0) + torch.rand_like(y).sum()

    def run(function):
        torch.manual_seed(3)
        y = function(x, torch.tensor([0, 1, 0], device=device))
        return y, *torch.autograd.grad(y, (x, *layers.parameters()), torch.ones_like(y))

    torch.compiler.reset()
    x = torch.randn(2, 3, 6, 7, device=device, requires_grad=True)
    assert_all_same(run(torch.compile(function, fullgraph=True)), run(function))


def optimised(make, device, dtype=torch.float32, scaler=None):
    torch.manual_seed(0)
    weights = [torch.randn(n, 7, device=device, dtype=dtype, requires_grad=True) for n in (1, 300)]
    optimizer, scaler = (
        make(weights),
        torch.amp.GradScaler(device, 2.0**10, enabled=bool(scaler), growth_interval=2),
    )
    for step in range(5):
        loss = sum(each.sin().mean() for each in weights) * (
            1e38 if scaler.is_enabled() and step == 1 else 1
        )
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return [each.detach() for each in weights]


OPTIMISERS = [
    partial(torch.optim.SGD, lr=0.1),
    partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1, maximize=True),
    partial(torch.optim.Adam, lr=0.1, weight_decay=0.1, amsgrad=True),
    partial(torch.optim.AdamW, lr=0.1),
]


@pytest.mark.parametrize("scaler", [False, True])
@pytest.mark.parametrize("make", OPTIMISERS)
def test_an_optimisers_forms_agree(device, make, scaler):
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        expected = optimised(partial(make, foreach=False), "cpu", scaler=scaler)
        for form in {"foreach": False}, {"foreach": True}, {"fused": True}:
            assert_all_same(optimised(partial(make, **form), device, scaler=scaler), expected)
    assert all(each.isfinite().all() for each in expected)


@pytest.mark.gpu
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("make", OPTIMISERS)
def test_16_bit_parameters_replay(make, fused, mode):
    assert_all_same(
        *(optimised(partial(make, fused=fused), each, torch.bfloat16) for each in ("cuda", "cpu"))
    )


@pytest.mark.parametrize("order", [2, 1, torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_clipping_replays(device, dtype, order, mode):
    def clipped(device, foreach):
        torch.manual_seed(0)
        weights = [torch.zeros(n, device=device, dtype=dtype) for n in (5, 70000)]
        for each in weights:
            each.grad = torch.randn_like(each)
        return nn.utils.clip_grad_norm_(weights, 0.3, order, foreach=foreach), *(
            each.grad for each in weights
        )

    assert_all_same(clipped(device, True), clipped("cpu", False))


def test_the_cpus_autocast_follows_cudas_until_the_mode_ends():
    x, labels = torch.randn(4, 4, dtype=torch.bfloat16), torch.arange(4)

    def types():
        with torch.autocast("cpu", torch.bfloat16):
            results = (
                x.sum(),
                x.softmax(0),
                x.pow(2),
                torch.layer_norm(x, [4]),
                x.float().mv(x[0].float()),
                x.trace(),
                x.sum(dtype=x.dtype),
                nn.functional.cross_entropy(x, labels),
            )
        return "".join("fb"[each.dtype == x.dtype] for each in results)

    stock = types()
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        assert types() == "ffffbbbf"
    assert types() == stock != "ffffbbbf"


def test_a_checkpoint_drops_what_the_first_pass_dropped(device, mode):
    x = torch.randn(500, device=device, requires_grad=True)
    y = checkpoint(torch.dropout, x, 0.5, True, use_reentrant=False)
    assert_same(torch.autograd.grad(y.sum(), x)[0], (y != 0) * 2.0)
