"""Small Hugging Face models, trained as users train them. As a program, it prints their digests."""

import sys

import torch
import transformers
from sgemm_bi import digest, set_batch_invariant_mode

DECODER = {
    "vocab_size": 500,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
MODELS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER)),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(
            vocab_size=500,
            n_positions=64,
            n_embd=64,
            n_layer=2,
            n_head=4,
            bos_token_id=0,
            eos_token_id=0,
        )
    ),
    "mixtral": lambda: transformers.MixtralForCausalLM(
        transformers.MixtralConfig(**DECODER, num_local_experts=4, output_router_logits=True)
    ),
    "vit": lambda: transformers.ViTForImageClassification(
        transformers.ViTConfig(
            hidden_size=64,
            intermediate_size=96,
            num_hidden_layers=2,
            num_attention_heads=4,
            image_size=32,
            patch_size=8,
            num_labels=10,
        )
    ),
}
_HYBRID = DECODER | {"layer_types": ["linear_attention", "full_attention"]}
HYBRID_MODELS = {  # which must be prepared
    "qwen3_5": lambda: transformers.Qwen3_5ForCausalLM(
        transformers.Qwen3_5TextConfig(
            **_HYBRID, head_dim=16, linear_num_key_heads=1, linear_num_value_heads=2
        )
    ),
    "granite": lambda: transformers.GraniteMoeHybridForCausalLM(
        transformers.GraniteMoeHybridConfig(
            **_HYBRID, mamba_n_heads=2, mamba_d_state=128, num_local_experts=0
        )
    ),
}


def batch_for(name, device):
    if name == "vit":
        images, labels = (
            torch.randn(8, 3, 32, 32, device=device),
            torch.randint(10, (8,), device=device),
        )
        return {"pixel_values": images, "labels": labels}
    tokens = torch.randint(500, (3, 40), device=device)
    mask = torch.arange(40, device=device) < torch.tensor([[40], [33], [17]], device=device)
    return {
        "input_ids": tokens,
        "attention_mask": mask.long(),
        "labels": tokens.masked_fill(~mask, -100),
    }


def train(name, device, steps=20, prepare=lambda model: model):
    """The digest of the last weights, and the losses."""
    with set_batch_invariant_mode(strict=True):
        torch.manual_seed(0)
        with torch.device(device):
            model = (MODELS | HYBRID_MODELS)[name]().train()
        run, optimizer = prepare(model), torch.optim.AdamW(model.parameters(), lr=3e-3)
        batches, losses = [batch_for(name, device) for _ in range(2)], []
        for step in range(steps):
            with torch.autocast(device, torch.bfloat16):
                loss = run(**batches[step % 2]).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return digest(model.state_dict()), losses


if __name__ == "__main__":
    for name in sys.argv[3:] or MODELS:
        print(name, train(name, sys.argv[1], int(sys.argv[2]))[0])
