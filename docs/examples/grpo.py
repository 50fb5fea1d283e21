#!/usr/bin/env python3
"""Trains a LoRA adapter with TRL's GRPO, to the same weights on any batch split, ranks or device.

It needs: pip install trl peft. With --vllm it needs vLLM too, and gives the same weights again.
"""

from __future__ import annotations

import argparse
from typing import Any

import datasets
import peft
import sgemm_bi
import torch
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer

QUESTIONS = ["Name a colour.", "What is 17 + 25?", "Say hello in French.", "Why is the sky blue?"]


def brevity(completions: list[Any], **_: Any) -> list[float]:
    return [-len(chat[0]["content"]) / 100 for chat in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--tokens", type=int, default=32, help="the most in a completion")
    parser.add_argument("--vllm", action="store_true", help="generate with a colocated vLLM")
    parser.add_argument("--output", default="grpo", help="a folder for checkpoints and the record")
    options = parser.parse_args()

    sgemm_bi.enable_batch_invariant_mode()  # 1
    if options.vllm:
        sgemm_bi.vllm.enable()  # 2
    settings = GRPOConfig(
        options.output,
        model_init_kwargs={"dtype": "bfloat16"},
        max_steps=options.steps,
        max_completion_length=options.tokens,
        num_generations=2,
        per_device_train_batch_size=4,
        learning_rate=1e-3,
        save_steps=5,
        use_vllm=options.vllm,
        use_cpu=not torch.cuda.is_available(),
    )
    prompts = [[{"role": "user", "content": each}] for each in QUESTIONS]
    trainer = GRPOTrainer(
        options.model,
        brevity,
        settings,
        datasets.Dataset.from_dict({"prompt": prompts}),
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
    )
    sgemm_bi.prepare_trainer(trainer, record=f"{options.output}/record")  # 3
    trainer.train()
    print(sgemm_bi.digest(trainer.model.state_dict()))


if __name__ == "__main__":
    main()
