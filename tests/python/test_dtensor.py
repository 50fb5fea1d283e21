"""DTensors under the mode have the bits of whole tensors. Ranks are processes on gloo."""

import os

import pytest
import sgemm_bi
import torch
import torch.distributed as dist
from support import assert_all_same, assert_same, gradients, randn, run_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn import functional as F

WHOLE = Replicate()


def attend(q, k, v, mask=None):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)


def check(mesh, call, shapes, placements, kept):
    torch.manual_seed(0)
    inputs = [randn(*shape, dtype=torch.float32, device=mesh.device_type) for shape in shapes]
    shards = [distribute_tensor(x, mesh, [p]) for x, p in zip(inputs, placements, strict=True)]
    for tensor in (*inputs[:3], *shards[:3]):
        tensor.requires_grad_()
    grad = torch.randn_like(inputs[0])
    expected = gradients(call(*inputs), grad, *inputs[:3])
    actual = gradients(call(*shards), distribute_tensor(grad, mesh, [WHOLE]), *shards[:3])
    assert mesh.size() == 1 or actual[0].placements == (kept,)
    actual = [tensor.full_tensor() for tensor in actual]
    assert_same(actual[0], expected[0])
    assert_same(actual[1], expected[1])
    # A parameter's gradient is summed over the ranks, in the all-reduce's order.
    torch.testing.assert_close(actual[2:], expected[2:], rtol=1e-5, atol=1e-5 * (mesh.size() > 1))


def draws(x):
    filled = (
        x.clone().normal_(),
        x.clone().exponential_(),
        x.long().random_(99),
        x.double().uniform_(),
    )
    return *filled, F.dropout(x, 0.3), torch.rand_like(x), x.sigmoid().bernoulli()


def check_draws(mesh):
    """Each shard is its part of what the whole tensor draws."""
    torch.manual_seed(0)
    x = torch.randn(5, 7, 3, device=mesh.device_type)
    for placement in WHOLE, Shard(0), Shard(1):
        state, shard = torch.get_rng_state(), distribute_tensor(x, mesh, [placement])
        made = torch.distributed.tensor.randn(5, 7, device_mesh=mesh, placements=[placement])
        ours = [each.full_tensor() for each in (made, *draws(shard))]
        torch.set_rng_state(state)
        assert_all_same(ours, (torch.randn(5, 7), *draws(x)))
    with torch.device("meta"):
        sharded, whole = (nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 7)) for _ in range(2))
    for model in fully_shard(sharded, mesh=mesh), whole:
        torch.manual_seed(1)
        for layer in model.to_empty(device=mesh.device_type):
            layer.reset_parameters()
    assert sgemm_bi.digest(sharded.state_dict()) == sgemm_bi.digest(whole.state_dict())


def check_all(device, ranks):
    mesh = init_device_mesh(device, (ranks,))
    norms = (
        lambda x, w, b: F.layer_norm(x, [16], w, b),
        lambda x, w, b: F.rms_norm(x, [16], w * b),
    )
    heads = [(2, 4, 5, 8), (2, 2, 5, 8), (2, 2, 5, 8)]
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        check_draws(mesh)
        for given, kept in ((WHOLE,) * 2, (Shard(0),) * 2, (Shard(1),) * 2, (Shard(2), WHOLE)):
            for norm in norms:
                check(mesh, norm, [(3, 4, 16), (16,), (16,)], [given, WHOLE, WHOLE], kept)
        for given in (WHOLE, Shard(0), Shard(1)):
            check(mesh, attend, heads, [given] * 3, given)
            check(mesh, attend, [*heads, (2, 1, 5, 5)], [given, WHOLE, WHOLE, WHOLE], given)
        check(mesh, attend, [(2, 6, 5, 8), *[(2, 3, 5, 8)] * 2], [Shard(1)] * 3, WHOLE)
        with pytest.raises(sgemm_bi.UncoveredError, match="sharded by position"):
            check(mesh, attend, heads, [Shard(2)] * 3, None)


def on_each_rank(rank, ranks, device, rendezvous):
    if device == "cpu" and ranks > 1:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=ranks)
    try:
        check_all(device, ranks)
    finally:
        dist.destroy_process_group()


def test_one_rank(device, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    on_each_rank(0, 1, device, tmp_path / "rendezvous")


def test_two_ranks(tmp_path):
    run_ranks(on_each_rank, 2, 2, "cpu", tmp_path / "rendezvous")
