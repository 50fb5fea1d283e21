"""Each architecture passes a trial or is reported. docs/models.md has the same table."""

import copy

import pytest
import sgemm_bi
import torch
import transformers
from architectures import (
    DECODERS,
    HYBRIDS,
    SETTINGS,
    TRIALS,
    distance,
    padded,
    run,
    sequences_of,
    tiny,
)
from support import assert_same, randn

ENCODERS = "albert bert deberta-v2 distilbert electra modernbert mpnet roberta mobilebert"
PADDING, EARLY = ("right", "left", "middle"), {"left", "middle"}
PACKING = {"lengths", "positions"}
TEXT = [
    *((name, "ForCausalLM", tuple(TRIALS)) for name in (*DECODERS.split(), *HYBRIDS)),
    *((name, "ForMaskedLM", (*PADDING, *PACKING)) for name in ENCODERS.split()),
    *(
        (name, "ForSeq2SeqLM", (*PADDING, *PACKING, "cache", "rollout"))
        for name in ("t5", "longt5", "bart")
    ),
]
REPORTED = {
    "gpt_neo": {"middle", "static"},
    "t5": {"middle"},
    "mpnet": {"middle"},
    "bart": EARLY,
    "llama4_text": EARLY | {"rollout", "static"},
    "longt5": EARLY,
    "deberta-v2": EARLY,
    "mobilebert": set(PADDING),
}
NOT_PACKED = """
    codegen falcon gpt_neo gptj xglm llama4_text deberta-v2 mpnet mobilebert t5 longt5 bart
"""


@pytest.mark.parametrize(
    ("name", "auto", "trials"), TEXT, ids=[f"{each[0]}-{each[1]}" for each in TEXT]
)
@torch.no_grad()
def test_text(device, name, auto, trials):
    model = tiny(name, auto, device, attn_implementation="eager", **SETTINGS.get(name, {}))
    wide, tokens = copy.deepcopy(model).float(), sequences_of(37, device=device)[0][None]
    expected, reported, skipped = run(wide, input_ids=tokens), set(), set()
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        result = run(sgemm_bi.prepare_model(wide), input_ids=tokens)
        sgemm_bi.prepare_model(model)
        for trial in trials:
            if (name, trial, transformers.__version__[:5]) == ("llama4_text", "static", "5.17."):
                skipped.add(trial)  # that version cannot make its masks
                continue
            try:
                TRIALS[trial](model)
            except sgemm_bi.UncoveredError as error:
                assert "model::padding" in str(error)
                reported.add(trial)
    assert distance(result, expected) < 1e-4
    assert reported - PACKING == REPORTED.get(name, set()) - skipped
    may_be_reported = (
        PACKING if name in NOT_PACKED.split() else {"positions"} if auto == "ForMaskedLM" else set()
    )
    assert reported & PACKING <= may_be_reported


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mamba", {}),
        ("qwen3_5_text", HYBRIDS["qwen3_5_text"] | {"linear_conv_kernel_dim": 5}),
        ("mamba2", HYBRIDS["mamba2"] | {"hidden_act": "gelu"}),
        ("minimax", {}),
        ("rwkv", {}),
    ],
)
def test_recurrent_layers_are_reported_and_left_alone(mode, name, settings):
    with sgemm_bi.set_batch_invariant_mode(False):
        model = tiny(name, **settings)
    with pytest.raises(sgemm_bi.UncoveredError, match="model::recurrence"):
        sgemm_bi.prepare_model(model)
    assert not any(each._forward_pre_hooks for each in model.modules())


CONVOLUTIONS = {
    "conv_dim": (16, 16),
    "conv_stride": (5, 2),
    "conv_kernel": (10, 3),
    "num_conv_pos_embeddings": 16,
    "num_conv_pos_embedding_groups": 4,
}
SIGNALS = {
    "vit": ("pixel_values", (3, 32, 32), {}),
    "dinov2": ("pixel_values", (3, 32, 32), {}),
    "clip_vision_model": ("pixel_values", (3, 32, 32), {}),
    "siglip_vision_model": ("pixel_values", (3, 32, 32), {}),
    "convnext": (
        "pixel_values",
        (3, 32, 32),
        {"patch_size": 4, "hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
    ),
    "audio-spectrogram-transformer": ("input_values", (32, 8), {"max_length": 32}),
    "wav2vec2": ("input_values", (400,), CONVOLUTIONS),
    "whisper": ("input_features", (8, 40), {"max_source_positions": 20}),
}


@pytest.mark.parametrize("name", SIGNALS)
@torch.no_grad()
def test_vision_and_audio(device, name):
    argument, shape, settings = SIGNALS[name]
    model, inputs = tiny(name, "", device, **settings), {argument: randn(3, *shape, device=device)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.stack(sequences_of(5, 5, 5, device=device))
    expected = model(**inputs)[0]
    with sgemm_bi.set_batch_invariant_mode():
        together = sgemm_bi.prepare_model(model)(**inputs)[0]
        assert_same(model(**{key: each[1:2] for key, each in inputs.items()})[0], together[1:2])
        if name == "wav2vec2":
            with pytest.raises(sgemm_bi.UncoveredError, match="mixes neighbouring"):
                model(**inputs, attention_mask=torch.ones(3, 400, device=device).tril(300).long())
    assert distance(together, expected) < 0.05


@torch.no_grad()
def test_whisper_decodes_alike(device, mode):
    model = sgemm_bi.prepare_model(
        tiny("whisper", "ForSpeechSeq2Seq", device, max_source_positions=20)
    )
    features, mask = (
        randn(2, 8, 40, device=device),
        torch.ones(2, 40, device=device).tril(30).long(),
    )
    options = {
        "max_new_tokens": 4,
        "min_new_tokens": 4,
        "output_logits": True,
        "return_dict_in_generate": True,
        "begin_suppress_tokens": None,
    }
    rollout = transformers.GenerationMixin.generate(model, features, attention_mask=mask, **options)
    forced = model(features[1:], decoder_input_ids=rollout.sequences[1:, :-1]).logits
    assert_same(torch.stack(rollout.logits, 1)[1:], forced.float())


TEXT_SIZES = {
    "vocab_size": 120,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
VISION_SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}


@pytest.mark.parametrize(
    ("name", "settings"),
    [("llava", {"vision_feature_layer": -1}), ("gemma3", {"mm_tokens_per_image": 4})],
)
@torch.no_grad()
@sgemm_bi.set_batch_invariant_mode(strict=True)  # Gemma 3's
def test_a_prompt_with_an_image(device, name, settings):
    text = TEXT_SIZES | {"sliding_window": 9} if name == "gemma3" else TEXT_SIZES
    model = tiny(
        name,
        "ForImageTextToText",
        device,
        text_config=dict(text),
        vision_config=dict(VISION_SIZES),
        image_token_index=0,
        **settings,
    )
    sgemm_bi.prepare_model(model)
    images = randn(2, 3, 16, 16, device=device)

    def inputs(*lengths):
        prompts = [each.index_fill(0, torch.arange(2, 6), 0) for each in sequences_of(*lengths)]
        batch = padded(prompts, [0] * len(prompts), device)
        marks = {"token_type_ids": (batch["input_ids"] == 0).long()} if name == "gemma3" else {}
        return batch | marks | {"pixel_values": images[: len(prompts)]}

    options = {
        "max_new_tokens": 3,
        "min_new_tokens": 3,
        "suppress_tokens": [0],
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    rollout = model.generate(**inputs(12, 20), **options)
    tokens = rollout.sequences[:1, -15:-1]
    marks = {"token_type_ids": (tokens == 0).long()} if name == "gemma3" else {}
    forced = model(input_ids=tokens, pixel_values=images[:1], **marks).logits
    assert_same(torch.stack(rollout.logits, 1)[:1], forced[:, -3:].float())
