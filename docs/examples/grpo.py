#!/usr/bin/env python3
"""Trains a LoRA adapter with TRL's GRPO trainer, where every importance ratio is exactly 1.

The ratio is the trainer's probability of a token over the one that the rollout drew it with.
It needs: pip install trl peft
"""

from __future__ import annotations

import argparse
import os
import tempfile
from typing import Any

import datasets
import peft
import sgemm_bi
import torch
import transformers
from trl.trainer.grpo_config import GRPOConfig
from trl.trainer.grpo_trainer import GRPOTrainer

QUESTIONS = [
    "Name a colour.",
    "What is 17 + 25? Answer with a number.",
    "Say hello in French.",
    "Why is the sky blue?",
]


def brevity(completions: list[str], **_: Any) -> list[float]:
    return [-len(text) / 100 for text in completions]


@torch.no_grad()
def rollout(prompts: list[str], trainer: Any) -> dict[str, Any]:
    """Samples with the trainer's types, and keeps the log-probability of each token."""
    model, tokenizer, options = trainer.model, trainer.processing_class, trainer.args
    batch = tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt").to(
        model.device
    )
    sampler = sgemm_bi.Sampler(torch.randint(2**62, (len(prompts),)), options.temperature)
    with trainer.accelerator.autocast():
        generated = model.eval().generate(
            **batch,
            max_new_tokens=options.max_completion_length,
            do_sample=False,
            logits_processor=[sampler],
            use_cache=True,
            output_logits=True,
            return_dict_in_generate=True,
        )
    model.train()
    tokens = generated.sequences[:, batch.input_ids.shape[1] :]
    scores = sgemm_bi.token_log_probs(torch.stack(generated.logits, 1), tokens, options.temperature)
    ends = tokens == tokenizer.eos_token_id
    kept = ends.cumsum(1) == ends  # up to the first end

    def lists(values: torch.Tensor, mask: torch.Tensor) -> list[Any]:
        return [row[wanted].tolist() for row, wanted in zip(values, mask.bool(), strict=True)]

    return {
        "prompt_ids": lists(batch.input_ids, batch.attention_mask),
        "completion_ids": lists(tokens, kept),
        "logprobs": lists(scores, kept),
    }


class Trainer(GRPOTrainer):  # type: ignore[misc]
    """TRL scores tokens with a kernel of its own, so this one scores them as the rollout does."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, rollout_func=rollout, **kwargs)
        self.ratios: list[float] = []

    def _get_per_token_logps_and_entropies(
        self,
        model: Any,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        count: int,
        *_: Any,
        **__: Any,
    ) -> tuple[torch.Tensor, torch.Tensor, None]:
        with self.accelerator.autocast():
            output = model(
                input_ids, attention_mask=attention_mask, logits_to_keep=count + 1, use_cache=False
            )
        logits = output.logits[:, :-1]
        self.scores = sgemm_bi.token_log_probs(logits, input_ids[:, -count:], self.temperature)
        logarithms = (logits.detach() / self.temperature).log_softmax(-1)
        return self.scores, -(logarithms.exp() * logarithms).sum(-1), None

    def _compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        """Unless it is given the rollout's scores, TRL compares the trainer's with themselves."""
        drawn = inputs["old_per_token_logps"] = inputs["sampling_per_token_logps"]
        loss = super()._compute_loss(model, inputs)
        self.ratios += (
            (self.scores.detach() - drawn).exp()[inputs["completion_mask"].bool()].tolist()
        )
        return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder"
    )
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--tokens", type=int, default=32, help="the most in a completion")
    options = parser.parse_args()

    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"  # about rollout_func
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    chats = [[{"role": "user", "content": each}] for each in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    with (
        sgemm_bi.set_batch_invariant_mode(),
        tempfile.TemporaryDirectory() as folder,
    ):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.bfloat16
        )
        settings = GRPOConfig(
            folder,
            max_steps=options.steps,
            max_completion_length=options.tokens,
            num_generations=2,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            temperature=0.8,
            learning_rate=1e-3,
            bf16=True,
            use_cpu=not torch.cuda.is_available(),
            save_strategy="no",
            report_to="none",
        )
        trainer = Trainer(
            sgemm_bi.prepare_model(model),
            brevity,
            settings,
            datasets.Dataset.from_dict({"prompt": prompts}),
            processing_class=tokenizer,
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"),
        )
        trainer.train()
    ratios = trainer.ratios
    print(f"{len(ratios)} importance ratios, from {min(ratios)} to {max(ratios)}")


if __name__ == "__main__":
    main()
