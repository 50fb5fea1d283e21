"""Models in FP8: from 16-bit weights and from FP8 checkpoints, trained, decoded and served."""

import copy
import pickle
import subprocess
import sys
from pydoc_data.topics import topics
from unittest import mock

import peft
import pytest
import sgemm_bi
import torch
import trainer_runs as runs
import transformers
from architectures import (
    HYBRIDS,
    SETTINGS,
    decodes_alike,
    distance,
    ignores_padding,
    sequences_of,
    tiny,
)
from fp8_checkpoints import publish
from sgemm_bi import fp8_linear, prepare_model
from sgemm_bi.transformers.decoding import steps
from sgemm_bi.transformers.fp8 import activations, holding, layers
from sgemm_bi.vllm.model import programs
from sgemm_bi.vllm.model.sharding import Shards
from support import assert_all_same, assert_same, run_ranks
from test_audit import command
from test_graphs import LAYERS, assert_as_stock, graphs, rollout, stock_loop  # noqa: F401
from test_served_model import LONGEST, assert_serves, loaded, saved, stored

pytestmark = pytest.mark.usefixtures("mode")

# More than one block each way, with a ragged last one.
WIDE = {"hidden_size": 160, "intermediate_size": 272}
SPARSE = {"hidden_size": 160, "moe_intermediate_size": 128}
MODELS = {
    "qwen2": WIDE,
    "gpt2": {},
    "phi3": {"intermediate_size": 128},
    "qwen3_moe": {"moe_intermediate_size": 48},
    "gpt_oss": {},
    "deepseek_v3": {},
    "qwen3_5_moe_text": {},
    "nemotron_h": {},
}


def in_fp8(name, device="cpu", **settings):
    settings = SETTINGS.get(name, HYBRIDS.get(name, {})) | MODELS.get(name, {}) | settings
    return prepare_model(tiny(name, device=device, use_cache=True, **settings), fp8=True)


def load(folder, device="cpu", **options):
    options = {"dtype": torch.bfloat16} | options
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).to(device)


def logits_of(model, count=70):
    return model(input_ids=sequences_of(count, device=model.device)[0][None]).logits


def names_in_fp8(model):
    own = {each.module for each in layers.masters_of(model)}
    return {name.rpartition(".")[2] for name, each in model.named_modules() if each in own}


@pytest.mark.parametrize("name", MODELS)
def test_a_rollout_has_the_trainers_logits(device, graphs, name):  # noqa: F811
    model = in_fp8(name, device)
    decodes_alike(model, 0, 5)
    assert graphs.replays == 4 or name == "deepseek_v3"
    ignores_padding(model, 9)
    assert_same(logits_of(model), logits_of(copy.deepcopy(model).cpu()))


@pytest.mark.parametrize("name", ["qwen2", "gpt2", "qwen3_moe", "gpt_oss"])
def test_logits_and_gradients_are_near_stocks_in_f64(name):
    settings = MODELS[name] | (
        {"num_experts_per_tok": 4} if name in ("qwen3_moe", "gpt_oss") else {}
    )
    with sgemm_bi.set_batch_invariant_mode(False):
        stock = tiny(name, **settings, attn_implementation="eager")
        for each in stock.parameters():  # or attention would be so sharp that it magnifies errors
            each.data *= 0.5 if each.ndim > 1 else 1
        model, tokens = copy.deepcopy(stock), sequences_of(40)[0][None]
        stock.double().set_experts_implementation("eager")
        exact = stock(input_ids=tokens, labels=tokens)
        exact.loss.backward()
    outputs = prepare_model(model, fp8=True)(input_ids=tokens, labels=tokens)
    outputs.loss.backward()
    grads = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (model, stock))
    assert 0.01 < distance(outputs.logits.detach(), exact.logits.detach()) < 0.12
    assert distance(*grads) < 0.2


def test_heads_routers_and_adapters_stay_in_16_bits():
    attention = {"q_proj", "k_proj", "v_proj", "o_proj"}
    assert names_in_fp8(in_fp8("qwen2_moe")) == {
        *attention,
        "gate_proj",
        "up_proj",
        "down_proj",
        "experts",
    }
    assert names_in_fp8(in_fp8("gpt_oss")) == {*attention, "experts"}
    scorer = prepare_model(tiny("llama", "ForSequenceClassification"), fp8=True)
    assert "score" not in names_in_fp8(scorer) > attention
    adapted = peft.get_peft_model(tiny("llama"), peft.LoraConfig(target_modules="all-linear"))
    assert names_in_fp8(prepare_model(adapted, fp8=True)) == {"base_layer"}
    assert names_in_fp8(prepare_model(adapted)) == {"base_layer"}
    assert not names_in_fp8(prepare_model(tiny("llama")))


def test_a_layer_is_fp8_linear_and_keeps_its_weights(tmp_path):
    model = in_fp8("qwen2")
    layer, x = model.model.layers[0].self_attn.q_proj, torch.randn(3, 160).bfloat16()
    assert_same(layer(x), fp8_linear(x, layer.weight, layer.bias))
    model.save_pretrained(tmp_path)
    assert {each.dtype for each in stored(tmp_path).values()} == {torch.bfloat16}
    for twin in prepare_model(load(tmp_path), fp8=True), pickle.loads(pickle.dumps(model)):
        assert_same(logits_of(twin), logits_of(model))
    converted = sgemm_bi.quantize_model(load(tmp_path), "fp8_block", skip=["lm_head"])
    converted.save_pretrained(tmp_path / "converted")
    assert_same(logits_of(prepare_model(load(tmp_path / "converted"), fp8=True)), logits_of(model))


@pytest.mark.parametrize("name", ["qwen2", "phi3", "qwen3_moe"])
def test_a_step_has_the_calls_of_a_16_bit_one(device, graphs, monkeypatch, name):  # noqa: F811
    stock, names = steps.fuse, []

    def fuse(*args):
        calls = stock(*args)
        names.extend(each.function.__name__ for each in calls)
        return calls

    monkeypatch.setattr(steps, "fuse", fuse)
    assert_as_stock(in_fp8(name, device))
    assert names[names.index("project") :] == [*LAYERS[name], *LAYERS[name], "project"]


def test_norms_and_gates_quantise_for_the_layers_after_them(device, unchecked):
    model, results = in_fp8("qwen3", device), []
    for _ in range(2):
        with (
            mock.patch.object(activations, "encode", wraps=activations.encode) as alone,
            mock.patch.object(layers, "multiply", wraps=layers.multiply) as products,
        ):
            logits = logits_of(model)
        results.append(
            [logits, *torch.autograd.grad(logits.float().sum(), list(model.parameters()))]
        )
    shared = [each.kwargs["coded"] is not None for each in products.call_args_list]
    assert not alone.called and shared == [True, True, True, False, True, True, True] * 2
    assert_all_same(*results)
    with torch.inference_mode():
        assert_same(logits_of(model), logits)
    model.train().gradient_checkpointing_enable()  # whose second pass shares nothing
    logits = logits_of(model)
    logits.float().sum().backward()
    assert_all_same([logits, *(each.grad for each in model.parameters())], results[0])


@pytest.mark.parametrize("name", ["input_layernorm", "self_attn", "self_attn.k_proj"])
def test_codes_follow_what_a_hook_changes(device, name):
    model = in_fp8("qwen3", device)
    before, module = logits_of(model), model.model.layers[0].get_submodule(name)

    def halve(x):
        x.data.mul_(0.5)

    if name == "input_layernorm":
        module.register_forward_hook(lambda _, args, result: halve(result))
    else:
        module.register_forward_pre_hook(
            lambda _, args, kwargs: halve(args[0] if args else kwargs["hidden_states"]),
            with_kwargs=True,
        )
    changed = logits_of(model)
    with torch.inference_mode():  # in which each layer quantises for itself
        assert_same(logits_of(model), changed)
    assert not torch.equal(changed, before)


def test_codes_never_go_stale(device, graphs):  # noqa: F811
    model = in_fp8("qwen3_moe", device)
    weights = (
        model.model.layers[0].self_attn.o_proj.weight,
        model.model.layers[1].mlp.experts.down_proj,
    )
    for weight in weights:
        before = rollout(model, 4).logits[-1]
        weight.data.neg_()  # which PyTorch does not count
        decodes_alike(model, 0, 4)
        assert not torch.equal(rollout(model, 4).logits[-1], before)

    def change(sequences, scores):
        for weight in weights if sequences.shape[1] % 3 == 0 else ():
            weight.neg_()
        return scores

    with mock.patch.object(holding, "room_for", return_value=None), stock_loop():
        expected = rollout(model, 6, logits_processor=[change])
    assert_all_same(rollout(model, 6, logits_processor=[change]).logits, expected.logits)
    assert graphs.replays and not graphs.reasons()
    assert device == "cpu" or graphs.captures <= 3


def test_a_rollout_quantises_each_weight_once_and_needs_no_room_for_that(device, graphs):  # noqa: F811
    model = in_fp8("llama", device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        with mock.patch.object(
            holding, "quantize_blocks_into", wraps=holding.quantize_blocks_into
        ) as made:
            expected = rollout(model, 5)
        assert made.call_count == len(layers.masters_of(model)) == 14
        with mock.patch.object(holding, "set_apart", side_effect=torch.OutOfMemoryError):
            assert_all_same(rollout(model, 5).logits, expected.logits)
    with pytest.raises(ValueError, match=r"x is torch\.float32"):
        logits_of(model)


def test_what_cannot_run_in_fp8_is_refused():
    model = tiny("llama4_text")
    with pytest.raises(ValueError, match="experts, since Llama4TextExperts multiplies in a way"):
        prepare_model(model, fp8=True)
    assert not layers.uses_fp8(model)
    with (
        sgemm_bi.set_batch_invariant_mode(tensor_cores=False),
        pytest.raises(ValueError, match="need tensor cores"),
    ):
        in_fp8("llama")


@pytest.mark.parametrize(("name", "settings"), [("qwen2", WIDE), ("qwen3_moe", SPARSE)])
def test_a_published_checkpoint_runs_on_its_own_codes(device, graphs, tmp_path, name, settings):  # noqa: F811
    masters = prepare_model(load(saved(tmp_path, name, **settings), device), fp8=True)
    expected, originals = logits_of(masters), stored(tmp_path)
    originals = {name: each.clone() for name, each in originals.items()}
    model = prepare_model(load(publish(tmp_path), device))
    assert model.model.layers[0].self_attn.q_proj.weight.dtype == torch.float8_e4m3fn
    assert_same(logits_of(model), expected)
    decodes_alike(model, 0, 4)
    assert graphs.replays == 3
    model.save_pretrained(tmp_path / "again")
    assert_same(logits_of(prepare_model(load(tmp_path / "again", device), fp8=True)), expected)
    decoder, weights = loaded(tmp_path, device)
    recorded = programs.record(decoder, LONGEST)
    assert_serves(recorded, model)
    weights.load((name, -each) for name, each in originals.items())
    for each in masters.parameters():
        each.data.neg_()
    assert_serves(recorded, masters)


@pytest.mark.parametrize(
    "form",
    [
        {"scales_dtype": torch.bfloat16},
        {"by_blocks": False},
        {"activation_scheme": "dynamic", "scale_fmt": "ue8m0"},
    ],
    ids=str,
)
def test_other_forms_are_near_what_transformers_dequantises(tmp_path, form):
    if "scale_fmt" in form:
        form = form | {"scales_dtype": torch.float8_e8m0fnu}
    with sgemm_bi.set_batch_invariant_mode(False):
        publish(
            saved(tmp_path, "llama", hidden_size=256, intermediate_size=256, head_dim=64), **form
        )
        asked = transformers.FineGrainedFP8Config(dequantize=True)
        tokens = sequences_of(9)[0][None]
        exact = load(tmp_path, quantization_config=asked).double()(tokens).logits
    model = prepare_model(load(tmp_path))
    assert distance(model(tokens).logits.detach(), exact.detach()) < 0.25
    assert_serves(programs.record(loaded(tmp_path)[0], LONGEST), model)


def test_a_checkpoint_never_gives_other_bits_without_a_word(tmp_path):
    saved(tmp_path, "llama")
    publish(tmp_path)
    with pytest.raises(ValueError, match=r"have been cast to torch\.float16"):
        logits_of(prepare_model(load(tmp_path)).type(torch.float16))
    with (
        sgemm_bi.set_batch_invariant_mode(False),
        mock.patch("torch.cuda.is_available", return_value=False),
    ):
        dequantized = load(tmp_path)
    assert dequantized.model.layers[0].mlp.up_proj.weight.dtype == torch.bfloat16
    with pytest.raises(ValueError, match="Call from_pretrained inside the mode"):
        prepare_model(dequantized)
    asked = transformers.FineGrainedFP8Config(dequantize=True)
    assert not layers.uses_fp8(prepare_model(load(tmp_path, quantization_config=asked)))
    publish(saved(tmp_path, "llama"), weight_block_size=[256, 256])
    with pytest.raises(ValueError, match=r"q_proj is a FP8Linear of .* in blocks of \[256, 256\]"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["qwen2", "gpt2", "qwen3_moe", "gpt_oss", "qwen3_5_moe_text"])
def test_the_served_model_quantises_weights_as_they_come(device, tmp_path, name):
    decoder, weights = loaded(saved(tmp_path, name, **MODELS[name]), device, fp8=True)
    assert not layers.masters_of(decoder.model)
    recorded, trainer = (
        programs.record(decoder, LONGEST),
        prepare_model(load(tmp_path, device), fp8=True),
    )
    assert_serves(recorded, trainer)
    for each in trainer.parameters():
        each.data.mul_(0.75)
    weights.load(trainer.named_parameters())
    assert_serves(recorded, trainer)


def serve_on_a_rank(rank, folder):
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2
    )

    def gather(x):
        parts = [torch.empty_like(x) for _ in range(2)]
        torch.distributed.all_gather(parts, x.contiguous())
        return torch.cat(parts, -1)

    with sgemm_bi.set_batch_invariant_mode():
        decoder, _ = loaded(folder, shards=Shards(rank, 2, gather), fp8=True)
        shared = {name.rpartition(".")[2] for name in decoder.shards.dims}
        assert {"gate_up_proj_scale_inv", "down_proj", "weight_scale_inv"} <= shared
        assert_serves(programs.record(decoder, LONGEST), prepare_model(load(folder), fp8=True))


def test_two_ranks_serve_the_bits_of_one(tmp_path):
    saved(tmp_path, "qwen3_moe", **SPARSE | {"hidden_size": 256, "num_hidden_layers": 1})
    run_ranks(serve_on_a_rank, 2, tmp_path)


def test_lora_trains_on_a_published_checkpoint(device, tmp_path):
    folder = publish(runs.save_model(tmp_path / "model", dtype=torch.bfloat16))
    expected = runs.run("sft", folder, tmp_path, 12, lora=True, max_steps=2)
    trainer = sgemm_bi.prepare_trainer(
        runs.make("sft", folder, tmp_path, 2, device, lora=True, max_steps=2),
        unit_tokens=runs.UNIT_TOKENS,
    )
    trainer.train()
    weights = runs.weights_of(trainer)
    assert sgemm_bi.digest(weights) == expected
    assert all(each.any() for name, each in weights.items() if "lora_B" in name)
    assert sum(each.dtype == torch.float8_e4m3fn for each in weights.values()) == 14


def test_a_grpo_run_in_fp8_replays_on_a_cpu(device, tmp_path):
    model = runs.save_model(tmp_path / "model")
    settings = {"beta": 0.1, "max_steps": 3}
    trainer = runs.make("grpo", model, tmp_path / "out", 3, device, **settings)
    sgemm_bi.prepare_trainer(
        trainer, unit_tokens=runs.UNIT_TOKENS, record=tmp_path / "record", fp8=True
    ).train()
    assert layers.uses_fp8(trainer.ref_model) and trainer.state.log_history[0]["kl"] == 0
    arguments = command(tmp_path, "--device", "cpu", kind="grpo", fp8=True, **settings)
    done = subprocess.run(
        [sys.executable, "-m", "sgemm_bi.audit", *arguments],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.stdout.startswith("Confirmed steps 1 to 3"), done.stderr
    assert runs.run("grpo", model, tmp_path, 12, **settings) != sgemm_bi.digest(
        runs.weights_of(trainer)
    )


@pytest.mark.download
@torch.no_grad()
def test_smollm2s_perplexity(capsys):
    """On the start of the language reference that comes with Python."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    text = "".join(each for _, each in sorted(topics.items()))[:30000]
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    found = {}
    for kind in "bf16", "fp8":
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
        prepare_model(model, fp8=kind == "fp8")
        losses = [model(each, labels=each).loss for each in tokens[0, :4096].view(8, 1, 512)]
        found[kind] = round(float(torch.stack(losses).mean().exp()), 2)
    with capsys.disabled():
        print("\nSmolLM2's perplexity:", found)
    assert found["bf16"] != found["fp8"] < 1.03 * found["bf16"]
