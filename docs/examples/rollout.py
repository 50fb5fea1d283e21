#!/usr/bin/env python3
"""Generates with a model, scores the same tokens by teacher forcing, and compares the two."""

from __future__ import annotations

import argparse
from typing import Any

import sgemm_bi
import torch
import transformers


def largest_difference(model: Any, prompts: torch.Tensor, steps: int) -> float:
    """Between the log-probabilities of a batched rollout and of each sequence scored alone."""
    rollout = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        min_new_tokens=steps,
        max_new_tokens=steps,
        output_logits=True,
        return_dict_in_generate=True,
        pad_token_id=0,
    )
    generated = torch.stack(rollout.logits, 1)
    forced = torch.cat([model(tokens[None]).logits for tokens in rollout.sequences])[
        :, -steps - 1 : -1
    ]
    return float((generated.float().log_softmax(-1) - forced.float().log_softmax(-1)).abs().max())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name or a folder; by default a small random Llama")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--width", type=int, default=2048, help="of that Llama")
    parser.add_argument("--steps", type=int, default=32)
    options = parser.parse_args()
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("there is no GPU: add --device cpu")

    torch.manual_seed(0)
    if options.model:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model)
    else:
        sizes = {
            "hidden_size": options.width,
            "intermediate_size": 3 * options.width,
            "num_hidden_layers": 4,
            "vocab_size": 4000,
        }
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(**sizes, num_attention_heads=16, num_key_value_heads=4)
        )
    model = model.to(options.device, torch.bfloat16).eval()
    prompts = torch.randint(model.config.vocab_size, (4, 100)).to(options.device)
    for enabled in (False, True):
        with sgemm_bi.set_batch_invariant_mode(enabled):
            difference = largest_difference(model, prompts, options.steps)
        print(f"largest difference {'with' if enabled else 'without'} the mode: {difference:g}")


if __name__ == "__main__":
    main()
