#!/usr/bin/env python3
"""Times a small Llama's first two training steps under the mode, from an empty kernel cache."""

import argparse
import logging
import os
import tempfile
import time
from pathlib import Path

import sgemm_bi
import torch
from transformers import LlamaConfig, LlamaForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--verbose", action="store_true", help="log each kernel")
    arguments = parser.parse_args()
    logging.basicConfig()
    logging.getLogger("sgemm_bi").setLevel(logging.INFO if arguments.verbose else logging.WARNING)
    config = LlamaConfig(
        hidden_size=512,
        intermediate_size=1408,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
    )
    model = LlamaForCausalLM(config).to("cuda", getattr(torch, arguments.dtype))
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(config.vocab_size, (4, 256), device="cuda")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["SGB_CACHE_DIR"] = cache
        for step in (1, 2):
            start, used = time.perf_counter(), time.process_time()
            with sgemm_bi.set_batch_invariant_mode(strict=True):
                model(tokens, labels=tokens).loss.backward()
                optimizer.step()
            torch.cuda.synchronize()
            print(
                f"step {step}: {time.perf_counter() - start:.2f} s, "
                f"{time.process_time() - used:.2f} CPU-seconds, "
                f"{len(list(Path(cache).iterdir()))} kernels"
            )


if __name__ == "__main__":
    main()
