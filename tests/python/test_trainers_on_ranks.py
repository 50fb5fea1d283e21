"""prepare_trainer on several ranks and under FSDP2. The ranks share a device, and use gloo."""

import itertools
import random

import sgemm_bi
import torch
import torch.distributed as dist
import trainer_runs as runs
import transformers
from support import run_ranks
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
    evaluating = {"eval_strategy": "steps", "eval_steps": 1, "per_device_eval_batch_size": 4}
    others = {
        "grpo": ("grpo", evaluating | {"given": {"eval_dataset": runs.examples("grpo", 2)}}),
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
    names = (*KINDS, "LoRA", "moving", "float16", "translation")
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
        (1, "gloo" if device == "cpu" else "nccl", [("sft", FSDP), ("grpo", FSDP)]),
    ]
    saved, expected = check(plan, device, tmp_path)
    with sgemm_bi.set_batch_invariant_mode():  # which checks its steps against the shards' record
        settings = SHORT | {"resume": tmp_path / "sft/checkpoint-1", "record": tmp_path / "record"}
        assert run("sft", saved, tmp_path / "again", 4, **settings) == expected["sft"]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "sft/checkpoint-3")
    assert sgemm_bi.digest(loaded.state_dict()) == expected["sft"]
