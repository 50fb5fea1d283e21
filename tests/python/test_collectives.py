"""Collectives in the mode, and GradientAccumulator beside DDP and FSDP2. The ranks use gloo."""

import functools
import math

import pytest
import sgemm_bi
import torch
import torch.distributed as dist
from sgemm_bi import GradientAccumulator
from sgemm_bi.audit.checksums import checksums_of
from sgemm_bi.torch._core import sharded
from sgemm_bi.transformers.trainers import sharding
from support import DTYPES, assert_same, run_ranks
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

UNITS = 5


def in_order(parts, combine=torch.add):
    return functools.reduce(
        combine, (each.to(torch.promote_types(each.dtype, torch.float32)) for each in parts)
    )


def check_collectives(rank, ranks, device):
    for dtype in (*DTYPES, torch.float64):
        torch.manual_seed(0)
        parts = (torch.randn(ranks, ranks, 101) * 2 ** torch.randint(9, (ranks, ranks, 101))).to(
            dtype
        )
        mine, total = parts[rank].to(device), in_order(parts)
        expected = {
            "SUM": total,
            "AVG": total / ranks,
            "PRODUCT": in_order(parts, torch.mul),
            "MAX": parts.amax(0),
        }
        for name, each in expected.items():
            dist.all_reduce(found := mine[0].clone(), getattr(dist.ReduceOp, name))
            assert_same(found, each[0].to(dtype))
        total = total.to(dtype)
        work = dist.all_reduce(found := mine.clone(), async_op=True)
        assert_same(work.get_future().wait()[0], total)
        assert_same(functional.all_reduce(mine, "sum", dist.group.WORLD).wait(), total)
        dist.reduce(found := mine.clone(), 1)
        assert_same(found, total if rank == 1 else mine)
        dist.reduce_scatter_tensor(found := mine.new_empty(101), mine.flatten())
        assert_same(found, total[rank])
        dist.reduce_scatter(
            found := mine.new_empty(rank + 1), [row[: i + 1] for i, row in enumerate(mine)]
        )
        assert_same(found, total[rank, : rank + 1])
        assert_same(
            functional.reduce_scatter_tensor(mine, "sum", 0, dist.group.WORLD).wait()[0],
            total[rank],
        )
    dist.all_reduce(count := torch.tensor(rank, device=device))
    assert count == sum(range(ranks))
    with sgemm_bi.set_batch_invariant_mode(False):
        dist.all_reduce(found := mine.clone())
        torch.testing.assert_close(found.cpu(), total)
        sparse = mine.to_sparse()
    for tensor, operation in (sparse, dist.ReduceOp.SUM), (mine, dist._make_nccl_premul_sum(2.0)):
        with pytest.raises(sgemm_bi.UncoveredError, match="c10d::allreduce_"):
            dist.all_reduce(tensor, operation)


class Model(nn.Module):
    """Some ranks' shards of it are empty."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Sequential(nn.Linear(10, 10), nn.GELU(), nn.Dropout(0.1)) for _ in range(2))
        )
        self.head, self.rare, self.unused = nn.Linear(10, 2), nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x, rare=False):
        y = self.head(self.layers(x))
        return (self.rare(y) if rare else y).float().square().mean()


def built(device, mesh=None, **options):
    with torch.device("meta"):
        model = Model()
    for each in (*model.layers, model) if mesh else ():
        fully_shard(each, mesh=mesh, **options)
    model.to_empty(device=device)
    torch.manual_seed(0)
    for each in model.parameters():
        nn.init.trunc_normal_(each, std=0.3)
    return model


def digest_of(model):
    return sgemm_bi.digest(model.state_dict())


def summed(model, device, rank=0, ranks=1, group=None):
    """The weights after training, and what each step's clipping found."""
    optimizer, norms = torch.optim.AdamW(model.parameters(), 0.01), []
    accumulator = GradientAccumulator(model.parameters(), group)
    for step in range(3):
        for unit in range(rank, math.ceil(UNITS / ranks) * ranks, ranks):
            torch.manual_seed(step * UNITS + unit)
            inputs = torch.randn(4, 10, device=device), unit == step == 1
            if unit < UNITS:
                model(*inputs).backward()
                accumulator.add()
            elif sharding.is_fsdp(model):
                with accumulator.idle():
                    (model(inputs[0], True) * math.nan).backward()
        accumulator.finish()
        assert [each.grad is None for each in model.parameters()][-4:] == [step != 1] * 2 + [
            True
        ] * 2
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=step == 1).item())
        optimizer.step()
        optimizer.zero_grad()
    return digest_of(model), norms


def averaged(model, device, rank):
    """As DDP's and FSDP2's own manuals train."""
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in range(2):
        torch.manual_seed(step * 9 + rank)
        model(torch.randn(4, 10, device=device), True).backward()
        optimizer.step()
        optimizer.zero_grad()
    return digest_of(getattr(model, "module", model))


def averaged_by_hand(ranks, divides_first):
    model = built("cpu")
    optimizer, used = torch.optim.AdamW(model.parameters(), 0.01), list(model.parameters())[:-2]
    for step in range(2):
        grads = []
        for rank in range(ranks):
            torch.manual_seed(step * 9 + rank)
            grads.append(torch.autograd.grad(model(torch.randn(4, 10), True), used))
        for each, parts in zip(used, zip(*grads, strict=True), strict=True):
            each.grad = (
                in_order([part * (1 / ranks) for part in parts])
                if divides_first
                else in_order(parts) / ranks
            )
        optimizer.step()
    return digest_of(model)


def check_overflow(rank, ranks, device, mesh):
    """Each shard has room for its own sums, but the whole tensor's bound has none."""
    model = fully_shard(nn.Linear(1, ranks, bias=False), mesh=mesh)
    accumulator = GradientAccumulator(model.parameters())
    for size in 3e5, 1:
        (model(torch.ones(1, device=device)).clone()[rank] * size).backward()
        with pytest.raises(ValueError, match="call add"):
            accumulator.finish()
        accumulator.add()
        accumulator.finish()
        assert_same(
            model.weight.grad.to_local().nan_to_num(0), torch.full((1, 1), float(size == 1))
        )
    model(torch.ones(1, device=device)).sum().backward()
    accumulator._exchange.settle()
    with pytest.raises(ValueError, match="twice since the last add"):
        model(torch.ones(1, device=device)).sum().backward()


def check_traffic(device, mesh, monkeypatch):
    """Gradients travel once, in their 16 bits, while the backward pass runs."""
    model = built(device, mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    accumulator, sent, stock = GradientAccumulator(model.parameters()), [], dist.all_to_all_single

    def noting(out, tensor, **options):
        sent.append((tensor.nbytes, options["async_op"]))
        return stock(out, tensor, **options)

    with monkeypatch.context() as patch:
        patch.setattr(dist, "all_to_all_single", noting)
        model(torch.ones(1, 10, device=device)).backward()
    padded = sum(
        math.ceil(len(each) / mesh.size()) * math.prod(each.shape[1:])
        for each in model.parameters()
    )
    assert sum(size for size, _ in sent) == 2 * padded * mesh.size()
    assert [overlaps for _, overlaps in sent] == [True] * 3
    words = sum(
        len(each.words) for group in accumulator._sharded for each in group.batches.values()
    )
    assert words <= padded + 2 * len(list(model.parameters()))
    accumulator.add()


def check_shards(device, mesh):
    torch.manual_seed(0)
    whole = torch.randn(7, 3, 11, device=device).bfloat16()
    spread = distribute_tensor(whole, mesh, [Shard(0)], src_data_rank=None)
    assert checksums_of({"x": spread}) == checksums_of({"x": whole})
    assert_same(spread.norm().to_local(), whole.norm())
    assert_same(sharded.whole(spread.norm(dim=-1)), whole.norm(dim=-1))
    if device == "cpu":  # where gloo can gather a DTensor
        assert_same(spread.norm(1, (0, 2), True).full_tensor(), whole.norm(1, (0, 2), True))


def on_each_rank(rank, ranks, device, rendezvous, expected):
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=ranks)
    torch.set_num_threads(1)
    groups = {size: dist.new_group(range(size)) for size in (1, 2, 3, 4)}
    meshes = {
        size: DeviceMesh.from_group(each, device) for size, each in groups.items() if rank < size
    }
    across, down = (
        dist.new_subgroups_by_enumeration(each)[0] for each in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
    )
    hybrid = DeviceMesh.from_group(
        [down, across], device, [[0, 1], [2, 3]], mesh_dim_names=("copies", "shards")
    )
    with sgemm_bi.set_batch_invariant_mode():
        check_collectives(rank, ranks, device)
        for size, mesh in meshes.items():
            assert summed(built(device, mesh), device, rank, size) == expected["summed"]
        assert summed(built(device, hybrid), device, rank, ranks) == expected["summed"]
        wrapped = DistributedDataParallel(built(device))
        assert summed(wrapped, device, rank, ranks)[1] == expected["summed"][1]
        assert digest_of(wrapped.module) == expected["summed"][0]
        if rank < 3:
            wrapped = DistributedDataParallel(
                built(device), process_group=groups[3], find_unused_parameters=True
            )
            assert averaged(wrapped, device, rank) == expected["DDP"]
            assert averaged(built(device, meshes[3]), device, rank) == expected["FSDP2"]
            part = GradientAccumulator(wrapped.module.head.parameters())
            with pytest.raises(ValueError, match="all of a DDP model's parameters"):
                wrapped(torch.ones(1, 10, device=device))
            del part
        check_overflow(rank, ranks, device, meshes[4])
        check_traffic(device, meshes[4], pytest.MonkeyPatch)
        check_shards(device, meshes[4])
    dist.barrier()
    dist.destroy_process_group()


def test_four_ranks(mode, device, tmp_path):
    expected = {
        "summed": summed(built("cpu"), "cpu"),
        "DDP": averaged_by_hand(3, True),
        "FSDP2": averaged_by_hand(3, False),
    }
    run_ranks(on_each_rank, 4, 4, device, tmp_path / "rendezvous", expected)


def on_nccl(rank, rendezvous, expected):
    dist.init_process_group("nccl", f"file://{rendezvous}", rank=0, world_size=1)
    with sgemm_bi.set_batch_invariant_mode():
        mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
        assert summed(built("cuda", mesh), "cuda") == expected[0]
        wrapped = DistributedDataParallel(built("cuda"), find_unused_parameters=True)
        assert averaged(wrapped, "cuda", 0) == expected[1]
        x = torch.randn(5, device="cuda")
        dist.reduce_scatter_tensor(
            out := torch.empty_like(x), x, dist.ReduceOp.AVG, async_op=True
        ).wait()
        assert_same(out, x)
    dist.destroy_process_group()


@pytest.mark.gpu
def test_one_rank_with_nccl(mode, tmp_path):
    run_ranks(
        on_nccl,
        1,
        tmp_path / "rendezvous",
        (summed(built("cpu"), "cpu"), averaged_by_hand(1, True)),
    )
