"""Hybrid models, beyond the trials that every architecture has."""

import copy
import functools
import io
import pickle

import peft
import pytest
import sgemm_bi
import torch
from architectures import HYBRIDS, decodes_alike, distance, padded, seeing, sequences_of, tiny
from sgemm_bi import prepare_model
from sgemm_bi.transformers.decoding import steps
from support import assert_all_same, assert_same, randn
from test_graphs import assert_as_stock, graphs, rollout  # noqa: F401
from training_runs import HYBRID_MODELS, train

pytestmark = pytest.mark.usefixtures("mode")
KINDS = ["qwen3_5_text", "falcon_h1", "lfm2"]  # one of each formula


def prepared(name, device, **settings):
    return prepare_model(tiny(name, device=device, **HYBRIDS[name] | settings))


def unpadded(tokens):
    """Without a mask, `generate` would take some tokens for padding."""
    return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}


def gradients_of(model, **inputs):
    model.zero_grad()
    (logits := model(**inputs).logits).square().mean().backward()
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {"logits": logits.detach(), **found}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in HYBRIDS),
        ("falcon_h1", {"mamba_rms_norm": False}),
        ("falcon_h1", {"mamba_norm_before_gate": False, "time_step_limit": (0.5, 1.0)}),
    ],
)
def test_logits_and_gradients_are_near_stocks_in_f64(device, name, settings):
    tokens = torch.stack(sequences_of(70, 70))
    with sgemm_bi.set_batch_invariant_mode(False):
        options = (
            HYBRIDS[name] | settings | {"dtype": torch.float32, "experts_implementation": "eager"}
        )
        model = tiny(name, **options)
        expected = gradients_of(copy.deepcopy(model).double(), input_ids=tokens)
    actual = gradients_of(prepare_model(model.to(device)), input_ids=tokens.to(device))
    assert actual.keys() == expected.keys()
    for key, each in expected.items():
        bound = 1e-3 if key.endswith(("A_log", "dt_bias")) else 1e-4  # whose terms cancel
        assert distance(actual[key].cpu(), each) < bound or not (each.any() or actual[key].any()), (
            key
        )


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_ignore_padding_packing_and_checkpointing(device, name, reentrant):
    model, sequences = prepared(name, device).train(), sequences_of(70, 5, device=device)

    def by_token(tokens, real=..., **inputs):
        x = model.get_input_embeddings()(tokens).detach().requires_grad_()
        model(inputs_embeds=x, use_cache=False, **inputs).logits[real].float().sum().backward()
        return x.grad[real].flatten()

    expected = torch.cat([by_token(each[None]) for each in sequences])
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    tokens, mask = padded(sequences, [30, 0], device).values()
    assert_same(by_token(tokens, mask.bool(), attention_mask=mask), expected)
    positions = torch.cat([torch.arange(len(each), device=device) for each in sequences])
    assert_same(by_token(torch.cat(sequences)[None], position_ids=positions[None]), expected)


@torch.no_grad()
def test_seq_idx_alone_packs_mamba2(device):
    model, sequences = prepared("mamba2", device), sequences_of(70, 5, device=device)
    tokens, numbers = (
        torch.cat(sequences)[None],
        (torch.arange(75, device=device) >= 70).int()[None],
    )
    expected = torch.cat([model(each[None]).logits for each in sequences], 1)
    assert_same(model(tokens, seq_idx=numbers).logits, expected)


@pytest.mark.parametrize("name", HYBRIDS)
@torch.no_grad()
def test_a_graph_decodes_past_a_chunks_end(device, graphs, name):  # noqa: F811
    decodes_alike(prepared(name, device), 9, 50)
    assert (graphs.captures, graphs.replays) == (1, 49), graphs.reasons()


@torch.no_grad()
def test_what_is_hoisted_out_of_a_step_follows_the_weights(device, graphs, monkeypatch):  # noqa: F811
    model, stock, names = prepared("qwen3_5_text", device, linear_num_value_heads=8), steps.fuse, []

    def fuse(*args):
        names.extend(each.function.__name__.partition(".")[0] for each in stock(*args))
        return stock(*args)

    def change(tokens, scores):
        if tokens.shape[1] in (29, 32):
            layer.input_layernorm.weight.neg_()
            layer.linear_attn.in_proj_a.weight.neg_()
        return scores

    # A graph is used again only if its cache comes at the same address.
    monkeypatch.setattr(steps, "_allocate", functools.cache(steps._allocate))
    monkeypatch.setattr(steps, "fuse", fuse)
    layer = model.model.layers[0]
    assert_as_stock(model, logits_processor=[change])
    layer.input_layernorm.weight.data.mul_(2)
    assert_as_stock(model)
    mixer = ["project", "short_conv_from_states", "delta_from_states", "gated_norm", "project"]
    assert names[names.index("project") :][:7] == [*mixer, "project", "project"]
    assert graphs.captures == 1


@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_a_rollout_goes_on_from_the_cache_that_it_returned(device, graphs, name):  # noqa: F811
    model, prompt = prepared(name, device), sequences_of(55, device=device)[0][None]
    whole = rollout(model, 20, unpadded(prompt))
    tokens = whole.sequences[0, 55:].tolist()
    end = next(i for i in range(5, 20) if tokens[i] not in tokens[:i])
    first = rollout(model, 20, unpadded(prompt), eos_token_id=tokens[end])
    cache = pickle.loads(pickle.dumps(first.past_key_values))
    rest = rollout(model, 19 - end, unpadded(first.sequences), past_key_values=cache)
    assert_all_same([*first.logits, *rest.logits], whole.logits)
    assert graphs.replays


@pytest.mark.parametrize("name", KINDS)
@torch.no_grad()
def test_a_prefill_may_come_in_chunks_of_any_size(device, graphs, name):  # noqa: F811
    model = prepared(name, device)
    for size in 1, 7:
        decodes_alike(model, 9, 5, prefill_chunk_size=size)


@pytest.mark.parametrize("name", [*KINDS, "mamba2"])
@torch.no_grad()
def test_beams_have_the_scores_of_one_pass(device, name):
    model, prompts = prepared(name, device), padded(sequences_of(60, 9), [0, 0], device)
    cached, uncached = (
        rollout(model, 6, prompts, num_beams=3, output_scores=True, use_cache=each)
        for each in (True, False)
    )
    assert_all_same([cached.sequences, *cached.logits], [uncached.sequences, *uncached.logits])


@pytest.mark.parametrize("name", [*KINDS, "nemotron_h"])
@torch.no_grad()
def test_a_draft_may_be_taken_back_across_a_chunks_end(device, graphs, name):  # noqa: F811
    model, draft = prepared(name, device), prepared(name, device)
    for own, other in zip(draft.parameters(), model.parameters(), strict=True):
        own.lerp_(other, 0.95)
    draft.generation_config.update(assistant_confidence_threshold=0, num_assistant_tokens=4)
    prompts = unpadded(sequences_of(58, device=device)[0][None])
    expected, drafted = (
        rollout(model, 14, prompts),
        rollout(model, 14, prompts, assistant_model=draft),
    )
    assert_all_same([drafted.sequences, *drafted.logits], [expected.sequences, *expected.logits])


@pytest.mark.parametrize("name", KINDS)
def test_lora_under_autocast_with_f32_weights(device, graphs, name):  # noqa: F811
    targets = ["in_proj_qkv", "in_proj_a", "in_proj", "q_proj"]
    adapters = peft.LoraConfig(r=8, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(prepared(name, device, dtype=torch.float32), adapters).eval()
    with torch.autocast(device, torch.bfloat16):
        decodes_alike(model, 0, 5)
        found = gradients_of(model, input_ids=torch.stack(sequences_of(9, device=device)))
    assert graphs.replays and all(each.any() for each in found.values())


@torch.no_grad()
def test_qwen3_5_with_an_image(device, graphs):  # noqa: F811
    model = prepare_model(seeing("qwen3_5", device))
    patches, grids = randn(2, 16, 96, device=device), torch.tensor([[1, 4, 4]] * 2, device=device)

    def inputs(tokens):
        images = {
            "pixel_values": patches[: len(tokens)].flatten(0, 1),
            "image_grid_thw": grids[: len(tokens)],
        }
        return {"input_ids": tokens, "mm_token_type_ids": (tokens == 0).int(), **images}

    prompts = [each.index_fill(0, torch.arange(2, 6), 0) for each in sequences_of(12, 20)]
    batch = padded(prompts, [0, 0], device)
    result = rollout(model, 6, batch | inputs(batch["input_ids"]), suppress_tokens=[0])
    forced = model(**inputs(result.sequences[:1, -18:-1])).logits
    assert_same(torch.stack(result.logits, 1)[:1], forced[:, -6:].float())
    assert graphs.replays, graphs.reasons()


@torch.no_grad()
def test_a_prepared_model_may_be_copied_and_pickled():
    model, tokens = prepared("qwen3_5_text", "cpu"), torch.stack(sequences_of(9))
    torch.save(model, file := io.BytesIO())
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert_same(prepare_model(twin)(tokens).logits, model(tokens).logits)


@torch.no_grad()
def test_what_would_give_other_bits_is_refused():
    model, tokens = tiny("qwen3_5_text", **HYBRIDS["qwen3_5_text"]), torch.stack(sequences_of(9, 9))
    with sgemm_bi.set_batch_invariant_mode(False):
        foreign = model(tokens).past_key_values
    patched = copy.deepcopy(model)
    patched.model.layers[0].linear_attn.forward = print
    with pytest.raises(ValueError, match="another library has replaced"):
        prepare_model(patched)
    with pytest.raises(ValueError, match="a model that was not prepared"):
        prepare_model(model)(tokens, past_key_values=foreign)
    with pytest.raises(ValueError, match="activate_past_recording"):
        model(tokens).past_key_values.crop(-1)
    packed = model(tokens, position_ids=torch.arange(9)[None] % 5).past_key_values
    with pytest.raises(ValueError, match="packed sequences"):
        model(tokens[:, :1], past_key_values=packed)
    with pytest.raises(ValueError, match="keeps no recurrent states"):
        model.generate_batch(tokens.tolist())


@pytest.mark.parametrize("name", HYBRID_MODELS)
def test_twenty_steps_of_training_have_one_digest(device, name):
    digest, losses = train(name, device, prepare=prepare_model)
    assert losses[-1] < losses[0] / 2
    assert device == "cpu" or digest == train(name, "cpu", prepare=prepare_model)[0]
