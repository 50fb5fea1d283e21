"""Ranks are processes on gloo and the CPU engine."""

import copy
import os

import pytest
import sgemm_bi
import torch
import torch.distributed as dist
from support import assert_all_same, assert_same, gradients, randn, run_ranks
from torch import nn


def row_parallel_equals_one_product(group):
    for dtype, cores in ((torch.bfloat16, True), (torch.float32, False)):
        torch.manual_seed(0)
        whole = sgemm_bi.Linear(680, 40, dtype=dtype, tensor_cores=cores)
        x, dy = randn(2, 5, 680, dtype=dtype, grad=True), randn(2, 5, 40, dtype=dtype)
        part = sgemm_bi.RowParallelLinear.from_linear(whole, segment=128, group=group)
        mine = x[..., part.rows]
        _, dx, dw, db = gradients(whole(x), dy, x, *whole.parameters())
        y = torch.ops.sgemm_bi.product(
            x.flatten(0, 1), whole.weight, whole.bias, 1.0, 1.0, dtype, cores, 128
        )
        assert_all_same(
            gradients(part(mine), dy, mine, *part.parameters()),
            (y.view_as(dy), dx[..., part.rows], dw[part.rows], db),
        )
        torch.manual_seed(0)
        drawn = sgemm_bi.RowParallelLinear(680, 40, dtype=dtype, segment=128, group=group)
        assert_all_same(drawn.parameters(), part.parameters())
    with pytest.raises(ValueError, match="segment is 100"):
        sgemm_bi.RowParallelLinear(680, 40, segment=100, group=group)


def data_parallel_averages_gradients(group):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    for dtype in (torch.bfloat16, torch.float32):
        torch.manual_seed(0)
        model = nn.Sequential(*(sgemm_bi.Linear(32, 32, dtype=dtype) for _ in range(2)))
        batches = randn(2, 6, 32, dtype=dtype)
        first, second = (gradients(model(x).sum(), None, *model.parameters())[1:] for x in batches)
        mesh, sharded = DeviceMesh.from_group(group, "cpu"), copy.deepcopy(model)
        apart = sgemm_bi.replicate_biases(sharded, group) if dtype != torch.float32 else None
        for module in (*sharded, sharded):
            fully_shard(module, mesh=mesh, ignored_params=apart)
        replicated = nn.parallel.DistributedDataParallel(copy.deepcopy(model), process_group=group)
        x = batches[dist.get_rank(group)]
        for wrapped in (replicated, sharded):
            y = wrapped(x)
            assert_same(y, model(x))
            y.sum().backward()
            averages = [(a + b) / 2 for a, b in zip(first, second, strict=True)]
            grads = [p.grad for p in wrapped.parameters()]
            assert sgemm_bi.digest(dict(enumerate(grads))) == sgemm_bi.digest(
                dict(enumerate(averages))
            )


def on_each_rank(rank, rendezvous):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=4)
    groups = {size: dist.new_subgroups(size)[0] for size in (1, 2, 4)}
    for group in groups.values():
        row_parallel_equals_one_product(group)
    with pytest.raises(ValueError, match=r"3 segments.*4 ranks"):
        sgemm_bi.RowParallelLinear(192, 8, segment=64)
    data_parallel_averages_gradients(groups[2])
    dist.barrier()
    dist.destroy_process_group()


def test_groups_of_one_two_and_four(tmp_path):
    run_ranks(on_each_rank, 4, tmp_path / "rendezvous")
