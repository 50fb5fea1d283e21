"""prepare_trainer on several ranks and under FSDP2. The ranks share a device, and use gloo."""

import itertools
import random

import pytest
import sgemm_bi
import torch
import torch.distributed as dist
import trainer_runs as runs
import transformers
from architectures import HYBRIDS, tiny
from support import run_ranks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from trainer_runs import KINDS, run

SHORT = {"max_steps": 3}
FSDP = {"fsdp": True}


def noisy(completions, **_):
    return [random.random() for _ in completions]


def translation(folder):
    """Its decoder's layers all read the encoder's output."""
    torch.manual_seed(0)
    sizes = {
        "d_model": 32,
        "d_kv": 16,
        "d_ff": 32,
        "num_layers": 1,
        "num_decoder_layers": 3,
        "num_heads": 2,
    }
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=61, **sizes, decoder_start_token_id=0)
    )
    data = runs.examples("plain").map(lambda row: {"labels": row["input_ids"][::-2]})
    given = {
        "train_dataset": data,
        "data_collator": transformers.DataCollatorForSeq2Seq(runs.tokenizer()),
    }
    return "plain", model, {"given": given, "max_steps": 1}


def job(name, saved):
    """A trainer's kind, its model and its settings."""
    if name == "translation":
        return translation(saved)
    if name == "hybrid":
        sizes = {
            "linear_num_key_heads": 1,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": 16,
            "linear_value_head_dim": 16,
        }
        torch.manual_seed(0)
        model = tiny(
            "qwen3_5_text",
            dtype=torch.float32,
            **HYBRIDS["qwen3_5_text"] | sizes,
            vocab_size=runs.WORDS,
        )
        return "grpo", model, SHORT | {"gradient_checkpointing": True, "max_steps": 1}
    evaluating = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4}
    others = {
        "grpo": ("grpo", evaluating | {"given": {"eval_dataset": runs.examples("grpo", 2)}}),
        "offloaded": ("plain", {"optim": "adamw_torch"}),
        "LoRA": ("sft", {"lora": True, "gradient_checkpointing": True}),
        "float16": ("sft", {"bf16": False, "fp16": True, "unit_tokens": 4096}),
        "moving": ("dpo", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
        "noisy": ("grpo", {"given": {"reward_funcs": noisy}, "generation_batch_size": 24}),
    }
    kind, settings = others.get(name, (name, {}))
    return kind, saved, SHORT | settings


def on_each_rank(rank, plan, device, saved, folder, expected):
    """`plan` has, for each number of ranks, jobs and their further settings."""
    with sgemm_bi.set_batch_invariant_mode():
        for stage, (ranks, backend, jobs) in enumerate(plan):
            if rank >= ranks:
                continue
            runs.join(rank, ranks, folder / f"rendezvous-{stage}", backend)
            for name, more in jobs:
                kind, model, settings = job(name, saved)
                settings |= more | {"ddp_backend": backend}
                found = run(kind, model, folder / name, 1, device, **settings)
                assert found == expected[name], f"{name} with {more} on {ranks} ranks"
            dist.barrier()
            dist.destroy_process_group()


def check(plan, device, folder):
    with sgemm_bi.set_batch_invariant_mode():
        saved, expected = runs.save_model(folder / "model", attention_dropout=0.1), {}
        for name in dict(itertools.chain.from_iterable(jobs for _, _, jobs in plan)):
            kind, model, settings = job(name, saved)
            saving = {"save_strategy": "steps", "save_steps": 1}
            expected[name] = run(kind, model, folder / f"{name}-alone", 12, **settings | saving)
    run_ranks(on_each_rank, max(each[0] for each in plan), plan, device, saved, folder, expected)
    return saved, expected


def test_three_ranks_give_the_digest_of_one(device, tmp_path):
    jobs = [(name, {}) for name in (*KINDS, "float16", "noisy")]
    jobs.append(("noisy", {"resume": tmp_path / "noisy-alone/checkpoint-1"}))
    check([(3, "gloo", jobs)], device, tmp_path)


def test_fsdp2_gives_the_unsharded_digest(device, tmp_path):
    saving = FSDP | {"save_strategy": "steps", "save_steps": 1}
    names = (*KINDS, "LoRA", "moving", "float16", "translation", "hybrid")
    plan = [
        (4, "gloo", [("sft", saving | {"record": tmp_path / "record"}), ("LoRA", saving)]),
        (2, "gloo", [(name, FSDP) for name in names if name != "LoRA"]),
        (
            2,
            "gloo",
            [
                (name, FSDP | {"resume": tmp_path / name / "checkpoint-1"})
                for name in ("sft", "LoRA")
            ],
        ),
        (2, "gloo", [("moving", FSDP | {"resume": tmp_path / "moving-alone/checkpoint-2"})]),
        (2, "gloo", [("offloaded", FSDP | {"fsdp_config": {"cpu_offload": True}})]),
        (1, "gloo" if device == "cpu" else "nccl", [("sft", FSDP), ("grpo", FSDP)]),
    ]
    saved, expected = check(plan, device, tmp_path)
    with sgemm_bi.set_batch_invariant_mode():  # which checks its steps against the shards' record
        settings = SHORT | {"resume": tmp_path / "sft/checkpoint-1", "record": tmp_path / "record"}
        assert run("sft", saved, tmp_path / "again", 4, **settings) == expected["sft"]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "sft/checkpoint-3")
    assert sgemm_bi.digest(loaded.state_dict()) == expected["sft"]


def with_own_optimizer(saved, folder, **settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    given = {"optimizers": (optimizer, None)}
    trainer = runs.make("plain", model, folder, 2, given=given, max_steps=1, **settings)
    return sgemm_bi.prepare_trainer(trainer, unit_tokens=runs.UNIT_TOKENS)


class Traffic(TorchDispatchMode):
    """The bytes that a rank sends, in proportion. An all-reduce goes there and back."""

    bytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.name()
        if name.startswith("c10d::") and "broadcast" not in name:
            sizes = [each.nbytes for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
            self.bytes += max(sizes, default=0) * (1 + ("allreduce" in name))
        return operator(*args, **kwargs or {})


def count_traffic(rank, saved, folder, expected):
    runs.join(rank, 2, folder / "rendezvous", "gloo")
    with sgemm_bi.set_batch_invariant_mode():
        trainer = with_own_optimizer(saved, folder, **FSDP)
        passes = []
        trainer.model.register_forward_pre_hook(lambda *_: passes.append(1))
        with Traffic() as ours:
            trainer.train()
        assert sgemm_bi.digest(runs.weights_of(trainer)) == expected
        own = {"train_dataset": runs.examples("plain").shard(2, rank)}
        with pytest.raises(ValueError, match="ranks have read different batches"):
            run("plain", saved, folder, 2, given=own)
    model = transformers.AutoModelForCausalLM.from_pretrained(saved)
    for each in *model.model.layers, model:
        fully_shard(
            each,
            mesh=DeviceMesh.from_group(dist.group.WORLD, "cpu"),
            mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16),
        )
    with Traffic() as stock:
        for _ in passes:
            model(torch.tensor([[2, 3]])).logits.sum().backward()
    assert stock.bytes <= ours.bytes <= 1.25 * stock.bytes, ours.bytes / stock.bytes
    dist.destroy_process_group()


def test_fsdp2_sends_about_as_much_as_stock_and_takes_the_users_optimizer(tmp_path):
    """Stock sends everything in 16 bits. The weights are float32 here."""
    with sgemm_bi.set_batch_invariant_mode():
        saved = runs.save_model(tmp_path / "model", intermediate_size=256)
        trainer = with_own_optimizer(saved, tmp_path)
        trainer.train()
    run_ranks(count_traffic, 2, saved, tmp_path, sgemm_bi.digest(runs.weights_of(trainer)))
