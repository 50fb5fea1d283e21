"""prepare_model beside the features and the libraries that it is used with."""

import copy
import inspect
import pickle

import peft
import pytest
import sgemm_bi
import torch
import transformers
from architectures import (
    TRIALS,
    VOCABULARY,
    decodes_alike,
    distance,
    ignores_padding,
    padded,
    sequences_of,
    tiny,
)
from sgemm_bi import prepare_model
from support import DTYPES, assert_all_same, assert_same
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.usefixtures("mode")


def step(model, **inputs):
    loss = model(**inputs).loss
    loss.backward()
    gradients = [each.grad.clone() for each in model.parameters() if each.requires_grad]
    model.zero_grad()
    return loss.detach(), *gradients


def labelled(device, place=0):
    batch = padded(sequences_of(30, 17), [place, place], device)
    mask = batch["attention_mask"].bool()
    return batch | {
        "labels": batch["input_ids"].masked_fill(~(mask & mask.roll(1, 1)), -100),
        "use_cache": False,
    }


def operators_in(work):
    names = set()

    class Listing(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            names.add(operator.name().removeprefix("sgemm_bi::"))
            return operator(*args, **kwargs or {})

    with Listing():
        work()
    return names


FUSED = {
    "llama": {"rms_norm", "rope", "gated"},
    "qwen3_moe": {"rms_norm", "rope", "gated"},
    "phi3": {"rms_norm", "rope", "gated"},
    "gemma": {"rms_norm", "rope", "gated"},
    "olmo2": {"rms_norm", "gated"},
    "gpt_neox": {"rope"},
    "gpt2": {"gated"},
}


@pytest.mark.parametrize("dtype", [*DTYPES, "autocast"])
@pytest.mark.parametrize("name", FUSED)
def test_fusing_changes_no_logit_or_loss(device, name, dtype):
    mixed, tokens = dtype == "autocast", torch.stack(sequences_of(19, 19, device=device))
    plain = tiny(name, device=device, dtype=torch.float32 if mixed else dtype)
    fused = prepare_model(copy.deepcopy(plain))
    with torch.autocast(device, torch.bfloat16, enabled=mixed):
        assert_same(fused(tokens).logits, plain(tokens).logits)
        ours, theirs = (step(each, input_ids=tokens, labels=tokens) for each in (fused, plain))
        ran = operators_in(lambda: fused(tokens, labels=tokens))
    assert_same(ours[0], theirs[0])
    flat = (torch.cat([each.flatten() for each in gradients[1:]]) for gradients in (ours, theirs))
    assert distance(*flat) < (1e-5 if dtype == torch.float32 else 0.03)
    assert ran >= {"log_probs", *(() if mixed and name == "gpt2" else FUSED[name])}


def test_a_layer_that_computes_something_else_is_left_alone():
    model = tiny("llama")
    norm, mlp = model.model.norm, model.model.layers[0].mlp
    norm.__class__ = type(
        "Shifted", (type(norm),), {"forward": lambda self, x: x * self.weight + 1}
    )
    mlp.__class__ = type(
        "Ungated",
        (type(mlp),),
        {
            "forward": lambda self, x: self.down_proj(
                self.act_fn(self.up_proj(x)) * self.up_proj(2 * x)
            )
        },
    )
    tokens = sequences_of(9)[0][None]
    expected = model(tokens).logits
    assert_same(prepare_model(model)(tokens).logits, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gpt_oss", "gpt2"])
def test_a_step_replays_on_the_cpu(name):
    model = prepare_model(tiny(name))
    expected = step(model, **labelled("cpu", 9))
    assert_all_same(step(model.cuda(), **labelled("cuda", 9)), expected)


@pytest.mark.parametrize("place", [0, 9, 99])
@pytest.mark.parametrize("name", ["mistral", "bloom", "gpt_neox_japanese"])
def test_training_sees_the_logits_of_inference(device, name, place):
    model = prepare_model(tiny(name, device=device))
    ignores_padding(model, place)  # with gradients, which takes other kernels
    decodes_alike(model)


def test_padding_changes_no_gradient_of_the_inputs(device):
    model, (tokens,) = (
        prepare_model(tiny("mistral", device=device)),
        sequences_of(150, device=device),
    )

    def gradient(input_ids, attention_mask):
        x, real = model.get_input_embeddings()(input_ids), attention_mask.bool()
        return torch.autograd.grad(
            model(inputs_embeds=x, attention_mask=attention_mask).logits[real].sum(), x
        )[0][real]

    expected = gradient(tokens[None], torch.ones_like(tokens)[None])
    for place in (0, 70, 150):
        assert_same(gradient(**padded([tokens], [place], device)), expected)


def test_a_gradient_passes_a_cache_that_has_dropped_keys(device):
    model, (tokens,) = (
        tiny("mistral", device=device, dtype=torch.float32),
        sequences_of(40, device=device),
    )

    def gradient():
        filled = model(tokens[None, :30])
        cache = {name: each for name, each in filled.items() if name != "logits"}
        return torch.autograd.grad(
            model(tokens[None, 30:], **cache).logits.sum(), model.model.embed_tokens.weight
        )[0]

    expected = gradient()
    prepare_model(model)
    assert distance(gradient(), expected) < 1e-5


@pytest.mark.parametrize("collated", [False, True])
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_packed_sequences_have_their_own_logits(device, name, collated):
    model, sequences = prepare_model(tiny(name, device=device)), sequences_of(27, 1, 140)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=collated)
    batch = collate([{"input_ids": each.tolist()} for each in sequences])
    batch = {key: each.to(device) if torch.is_tensor(each) else each for key, each in batch.items()}
    alone = torch.cat([model(each[None].to(device)).logits for each in sequences], 1)
    assert_same(model(**batch, use_cache=False).logits, alone)


@pytest.mark.parametrize("cache", [None, "static"])
@torch.no_grad()
def test_a_window_moves_across_blocks_and_a_prompt_has_a_gap(device, cache):
    model, (prompt,) = (
        prepare_model(tiny("gemma2", device=device, sliding_window=70)),
        sequences_of(180, device=device),
    )
    options = {
        "max_new_tokens": 3,
        "min_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
        "cache_implementation": cache,
    }
    for place in (0, 20):
        rollout = model.generate(**padded([prompt], [place], device), **options)
        forced = model(torch.cat([prompt, rollout.sequences[0, -3:-1]])[None]).logits
        assert_same(torch.stack(rollout.logits, 1), forced[:, -3:].float())
    with pytest.raises(sgemm_bi.UncoveredError, match="inside a window"):
        model.generate(**padded([prompt], [170], device), **options)


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_moe"])
@torch.no_grad()
def test_continuous_batching_has_the_teacher_forced_log_probabilities(device, name, monkeypatch):
    from transformers.generation.continuous_batching.input_outputs import ContinuousBatchingIOs

    def on_a_busy_gpu(buffers, full_reset=False, stock=ContinuousBatchingIOs._reset_static_tensors):
        if full_reset and device == "cuda":
            torch.cuda._sleep(10**8)
        stock(buffers, full_reset)

    monkeypatch.setattr(ContinuousBatchingIOs, "_reset_static_tensors", on_a_busy_gpu)
    model, prompts = prepare_model(tiny(name, device=device)), sequences_of(150, 5, 33)
    generation = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=32, max_batch_tokens=64, return_logprobs=True
    )
    outputs = model.generate_batch(
        [each.tolist() for each in prompts],
        generation,
        continuous_batching_config=batching,
        progress_bar=False,
    )
    assert len(outputs) == 3
    for output in outputs.values():
        tokens = torch.tensor([output.prompt_ids + output.generated_tokens], device=device)
        chances = model(tokens).logits[0, -6:-1].float().softmax(-1)  # as generate_batch scores
        assert output.logprobs == chances.gather(1, tokens[0, -5:, None]).log().flatten().tolist()


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 2.0},
        {
            "rope_type": "longrope",
            "factor": 2.0,
            "short_factor": [1.0] * 8,
            "long_factor": [2.0] * 8,
            "original_max_position_embeddings": 40,
        },
    ],
)
@torch.no_grad()
def test_rope_that_rescales_is_reported_when_it_does(rope):
    model = prepare_model(tiny("llama", rope_parameters=rope, max_position_embeddings=40))
    ignores_padding(model, 0)
    batch = padded(sequences_of(41, 5), [0, 0], "cpu")
    with pytest.raises(sgemm_bi.UncoveredError, match="rescales beyond 40"):
        model(**batch)
    allowing = sgemm_bi.set_batch_invariant_mode(strict=True, allow=["model::length"])
    with allowing, pytest.warns(sgemm_bi.UncoveredWarning, match="model::length"):
        model(**batch)


@pytest.mark.parametrize("experts", ["eager", "batched_mm", "grouped_mm"])
@torch.no_grad()
def test_each_way_to_run_experts(device, experts):
    model, tokens = (
        prepare_model(tiny("qwen3_moe", device=device)),
        sequences_of(30, device=device)[0][None],
    )
    expected = model(tokens).logits
    model.set_experts_implementation(experts)
    decodes_alike(model)
    if experts != "eager":
        assert_same(model(tokens).logits, expected)


def with_lora(model):
    return peft.get_peft_model(
        model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )


@pytest.mark.parametrize("first", [False, True])
def test_lora_under_autocast(device, first):
    model = tiny("qwen3", device=device)
    model = with_lora(prepare_model(model)) if first else prepare_model(with_lora(model))
    with torch.autocast(device, torch.bfloat16):
        decodes_alike(model.eval())
        assert all(each.any() for each in step(model, **labelled(device)))


@torch.no_grad()
def test_lora_on_a_model_without_a_head(device):
    model = tiny("gpt_neox", "", device)
    signature = inspect.signature(model.forward)
    ignores_padding(with_lora(prepare_model(model)).eval(), 0)
    assert inspect.signature(model.forward) == signature


@pytest.mark.parametrize("dropout", [0.0, 0.3])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant, dropout):
    model = prepare_model(tiny("mistral", device=device, attention_dropout=dropout)).train()
    torch.manual_seed(0)
    expected = step(model, **labelled(device))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(0)
    assert_all_same(step(model, **labelled(device)), expected)


@pytest.mark.parametrize("first", [False, True])
@torch.no_grad()
def test_quantised_weights(device, first):
    model = tiny("llama", device=device, hidden_size=128, intermediate_size=128, head_dim=32)
    sgemm_bi.quantize_model(prepare_model(model) if first else model, "fp8")
    assert isinstance(prepare_model(model).model.layers[0].mlp.up_proj, sgemm_bi.QuantizedLinear)
    decodes_alike(model)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_data_parallel(device, wrapper, tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = tiny("llama", device=device)
    expected = step(prepare_model(copy.deepcopy(model)), **labelled(device))
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        if wrapper == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            mesh = torch.distributed.device_mesh.init_device_mesh(device, (1,))
            for each in (*model.model.layers, model):
                fully_shard(each, mesh=mesh)
        loss, *gradients = step(prepare_model(model), **labelled(device))
        assert_all_same(
            [loss, *(each.to_local() if wrapper == "fsdp2" else each for each in gradients)],
            expected,
        )
    finally:
        torch.distributed.destroy_process_group()


def test_a_compiled_model_has_the_eager_bits(device):
    torch.compiler.reset()
    model = prepare_model(tiny("llama", device=device, num_hidden_layers=1))
    assert_all_same(
        step(torch.compile(model, backend="aot_eager"), **labelled(device)),
        step(model, **labelled(device)),
    )


@pytest.mark.gpu
@torch.no_grad()
def test_a_cuda_graph_follows_its_mask():
    model, graph = prepare_model(tiny("llama", device="cuda")), torch.cuda.CUDAGraph()
    batch, other = (padded(sequences_of(30, 17), [place] * 2, "cuda") for place in (9, 0))
    model(**batch)
    with torch.cuda.graph(graph):
        logits = model(**batch, use_cache=False).logits
    for name, each in batch.items():
        each.copy_(other[name])
    graph.replay()
    real = other["attention_mask"].bool()
    assert_same(logits[real], model(**other).logits[real])


def test_checkpoints_and_copies_are_as_they_were(tmp_path):
    model = tiny("qwen3_moe")

    def saved(name):
        model.save_pretrained(tmp_path / name)
        return {each.name: each.read_bytes() for each in (tmp_path / name).iterdir()}

    parameters, files, state = list(model.parameters()), saved("before"), torch.get_rng_state()
    assert prepare_model(model) is prepare_model(model) is model
    assert torch.equal(torch.get_rng_state(), state)
    assert len(model.model._forward_pre_hooks) == 1
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert saved("after") == files
    expected = step(model, **labelled("cpu"))
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    with torch.no_grad():
        model.model.norm.weight.zero_()
    for each in copies:
        assert_all_same(step(each, **labelled("cpu")), expected)


def test_misuse_is_named():
    model, tokens = tiny("llama"), sequences_of(5)[0][None]

    def refused():
        return pytest.raises(RuntimeError, match=r"only inside .*set_batch_invariant_mode")

    with sgemm_bi.set_batch_invariant_mode(False), refused():
        prepare_model(model)
    prepare_model(model)
    for part in model, model.model:
        with sgemm_bi.set_batch_invariant_mode(False), refused():
            part(tokens)
    for call, message in [
        (lambda: prepare_model(nn.Linear(2, 2)), "holds no PreTrainedModel"),
        (lambda: model.set_attn_implementation("sdpa"), "cannot change"),
        (lambda: model(tokens, output_attentions=True), "output_attentions"),
        (lambda: model(tokens, labels=-tokens), "negative"),
        (lambda: model(tokens, labels=tokens + VOCABULARY), "beyond the vocabulary"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call()


def test_check_invariance_tries_padding_and_decoding(device):
    inputs = {"input_ids": torch.stack(sequences_of(12, 12, device=device))}
    model = tiny("gpt2", device=device)
    found = sgemm_bi.check_invariance(model, inputs)
    assert (found.trial, found.module) == ("padding", "transformer")
    assert sgemm_bi.check_invariance(prepare_model(model), inputs) is None

    class Reversed(nn.Module):
        def forward(self, x):
            return (2 * x).flip(1)

    model.transformer.ln_f = nn.Sequential(model.transformer.ln_f, Reversed())
    found = sgemm_bi.check_invariance(model, inputs)
    assert (found.kind, found.operator) == ("Reversed", "aten::flip")

    class Shortcut(nn.Module):
        def forward(self, x):
            return torch.mul(x, 2 if x.shape[1] == 1 else 3)

    model.transformer.ln_f[1] = Shortcut()
    found = sgemm_bi.check_invariance(model, inputs)
    assert (found.trial, found.module) == ("decoding", "transformer.ln_f.1")
    assert str(found).endswith("decoded from a cache and in one pass, first at aten::mul.Tensor")


@pytest.mark.download
@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@torch.no_grad()
def test_a_pretrained_model_ignores_left_padding(name):
    model = prepare_model(
        transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    )
    TRIALS["left"](model)
