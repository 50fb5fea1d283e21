"""Tiny models of transformers' architectures, and the trials that a prepared one must pass."""

import inspect

import torch
import transformers
from sgemm_bi.transformers.inputs import first_position
from support import assert_same

VOCABULARY = 120

DECODERS = """
    bloom codegen cohere cohere2 falcon gemma gemma2 gemma3_text glm4 gpt2 gpt_bigcode gpt_neo
    gpt_neox gptj granite llama mistral mpt olmo2 opt phi phi3 qwen2 qwen3 roberta smollm3
    stablelm starcoder2 xglm deepseek_v3 glm4_moe gpt_oss granitemoe mixtral olmoe qwen2_moe
    qwen3_moe deepseek_v2 llama4_text
"""
_DELTA_NET = {"layer_types": ["linear_attention", "full_attention"]}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 24, "mamba_n_groups": 2}
HYBRIDS = {
    "qwen3_5_text": _DELTA_NET,
    "qwen3_5_moe_text": _DELTA_NET,
    "qwen3_next": _DELTA_NET,
    "mamba2": {"num_heads": 8, "state_size": 24, "n_groups": 2, "chunk_size": 16},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "mlp", "full_attention", "moe"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 16,
        "ssm_state_size": 24,
        "n_groups": 2,
        "moe_shared_expert_intermediate_size": 32,
    },
    "granitemoehybrid": _MAMBA | _DELTA_NET,
    "falcon_h1": _MAMBA
    | {
        "mamba_d_ssm": 128,
        "mamba_rms_norm": True,
        "ssm_in_multiplier": 0.7,
        "ssm_multipliers": [0.5, 1.5, 0.75, 1.25, 0.9],
    },
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
}
SETTINGS = HYBRIDS | {
    "t5": {"decoder_start_token_id": 0},
    "longt5": {"decoder_start_token_id": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "gemma2": {"attn_logit_softcapping": 2.0},
}

# Each configuration takes those of these names that it knows.
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size n_embd d_model embedding_size word_embed_proj_dim dim pooler_hidden_size "
    "emb_dim",
    96: "intermediate_size n_inner d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim "
    "ffn_hidden_size intermediate_size_mlp",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "kv_lora_rank q_lora_rank image_size",
    16: "head_dim d_kv v_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim "
    "hidden_size_per_layer_input global_head_dim",
    8: "qk_rope_head_dim rotary_dim patch_size num_mel_bins",
    4: "num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "linear_num_value_heads",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers "
    "num_decoder_layers num_key_value_heads num_experts_per_tok moe_k linear_num_key_heads "
    "eos_token_id",
    1: "n_group topk_group first_k_dense_replace pad_token_id bos_token_id",
    0: "num_kv_shared_layers decoder_start_token_id",
    20: "sliding_window local_attention window_size attention_chunk_size",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
}


def tiny(name, auto="ForCausalLM", device="cpu", dtype=torch.bfloat16, **settings):
    """Its weights are large enough for every input to show in the result."""
    kind, attention = transformers.CONFIG_MAPPING[name], settings.pop("attn_implementation", None)
    known = inspect.signature(kind.__init__).parameters
    sizes = {each: size for size, names in SIZES.items() for each in names.split() if each in known}
    if "kv_lora_rank" in sizes:
        sizes["num_key_value_heads"] = 4
        sizes.pop("head_dim", None)
    if "is_decoder" in known and auto == "ForCausalLM":
        sizes["is_decoder"] = True
    experts = settings.pop("experts_implementation", None)
    model = getattr(transformers, f"AutoModel{auto}").from_config(
        kind(**sizes | settings),
        dtype=dtype,
        attn_implementation=attention,
        experts_implementation=experts,
    )
    with torch.no_grad():
        for each in model.parameters():
            each.add_(torch.randn_like(each), alpha=0.1)
    return model.to(device).eval()


def seeing(name, device="cpu", **settings):
    """Qwen3.5 with its vision encoder. The token 0 stands for four patches of 96 numbers."""
    rope = {"rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}
    text = tiny(f"{name}_text", **HYBRIDS[f"{name}_text"], rope_parameters=rope, **settings).config
    vision = {
        "depth": 1,
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_heads": 2,
        "patch_size": 4,
    }
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 16}
    parts = {"text_config": text.to_dict(), "vision_config": vision, "image_token_id": 0}
    return tiny(name, "ForImageTextToText", device, **parts)


def padded(sequences, places, device):
    """Each sequence gets padding before the token at its place."""
    width = max(map(len, sequences)) + 3
    tokens = torch.ones(len(sequences), width, dtype=torch.int64)
    mask = torch.zeros_like(tokens)
    for row, (each, place) in enumerate(zip(sequences, places, strict=True)):
        columns = torch.arange(len(each))
        columns[place:] += width - len(each)
        tokens[row, columns], mask[row, columns] = each.cpu(), 1
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device)}


def sequences_of(*lengths, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    return [
        torch.randint(3, VOCABULARY, (each,), generator=generator).to(device) for each in lengths
    ]


def run(model, **inputs):
    """An encoder-decoder's padding goes to its encoder."""
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = (
            inputs["input_ids"].new_tensor([[0, 5, 9, 7]]).expand(len(inputs["input_ids"]), -1)
        )
    return model(**inputs)[0]


def ignores_padding(model, place):
    sequences = sequences_of(37, 22, device=model.device)
    batch = padded(sequences, [place, place], model.device)
    for each, out, mask in zip(
        sequences, run(model, **batch), batch["attention_mask"], strict=True
    ):
        kept = out if model.config.is_encoder_decoder else out[mask.bool()]
        assert_same(kept, run(model, input_ids=each[None])[0])


def decodes_alike(model, place=0, steps=4, **options):
    """Each rollout has the logits of a teacher-forced pass on its sequence alone."""
    prompts = sequences_of(23, 18, device=model.device)
    place = 99 if model.config.is_encoder_decoder and place == 0 else place
    batch = (
        {"input_ids": prompts[0][None]}
        if place is None
        else padded(prompts, [place, place], model.device)
    )
    rollout = model.generate(
        **batch,
        max_new_tokens=steps,
        min_new_tokens=steps,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    for prompt, tokens, logits in zip(
        prompts, rollout.sequences, torch.stack(rollout.logits, 1), strict=False
    ):
        if model.config.is_encoder_decoder:
            forced = model(input_ids=prompt[None], decoder_input_ids=tokens[None]).logits
        else:
            forced = model(input_ids=torch.cat([prompt, tokens[-steps:]])[None]).logits
        assert_same(logits, forced[0, -steps - 1 : -1].float())


def ignores_packing(model, *kept):
    """The model gets a collator's tokens, and those of its arguments that start like these."""
    sequences = sequences_of(37, 22, device=model.device)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": each.tolist()} for each in sequences])
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    batch["position_ids"] += first_position(model)
    inputs = {
        name: each.to(model.device) if torch.is_tensor(each) else each
        for name, each in batch.items()
        if name.startswith(("input_ids", *kept))
    }
    together = run(model, **inputs)
    assert_same(together, torch.cat([run(model, input_ids=each[None]) for each in sequences], 1))


TRIALS = {
    "lengths": lambda model: ignores_packing(model, "cu_seq_lens", "max_length", "attention_mask"),
    "positions": lambda model: ignores_packing(model, "position_ids"),
    "right": lambda model: ignores_padding(model, 99),
    "left": lambda model: ignores_padding(model, 0),
    "middle": lambda model: ignores_padding(model, 9),
    "cache": lambda model: decodes_alike(model, None),
    "rollout": decodes_alike,
    "static": lambda model: decodes_alike(model, cache_implementation="static"),
}


def distance(a, b):
    return float((a.float() - b.float()).norm() / b.float().norm())
