"""A prepared model computes what its modules say, whatever is done to it or beside it."""

import copy
import gc
import pickle
import weakref

import pytest
import sgemm_bi
import torch
import transformers
from architectures import distance, sequences_of, tiny
from sgemm_bi import prepare_model, set_batch_invariant_mode
from support import assert_all_same, assert_same, run_python, small_llama
from torch import nn
from transformers.models.llama import modeling_llama as llama

CHANGES = {
    "activation": lambda layer, patch: setattr(layer.mlp, "act_fn", nn.ReLU()),
    "hook": lambda layer, patch: layer.mlp.act_fn.register_forward_hook(lambda _, x, y: 2 * y),
    "own forward": lambda layer, patch: setattr(layer.mlp.act_fn, "forward", torch.tanh),
    "epsilon": lambda layer, patch: setattr(layer.input_layernorm, "variance_epsilon", 1.0),
    "mlp class": lambda layer, patch: patch(llama.LlamaMLP, "forward", lambda self, x: x),
    "norm class": lambda layer, patch: patch(llama.LlamaRMSNorm, "forward", lambda self, x: x),
    "rotation": lambda layer, patch: patch(llama, "apply_rotary_pos_emb", lambda q, k, *_: (q, k)),
    "half": lambda layer, patch: patch(llama, "rotate_half", lambda x: x),
    "rsqrt": lambda layer, patch: patch(torch, "rsqrt", torch.reciprocal),
    "silu": lambda layer, patch: patch(nn.functional, "silu", lambda x, **_: x.tanh()),
}


@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_a_change_after_preparing_counts(device, mode, monkeypatch, name):
    stock = tiny("llama", device=device, dtype=torch.float32)
    early, late, tokens = (
        copy.deepcopy(stock),
        copy.deepcopy(stock),
        sequences_of(9, device=device)[0][None],
    )
    before = prepare_model(early)(tokens).logits
    for model in stock, early, late:
        CHANGES[name](model.model.layers[0], monkeypatch.setattr)
    expected = stock(tokens).logits
    assert not expected.equal(before)
    for model in early, prepare_model(late), copy.deepcopy(early):
        assert_same(model(tokens).logits, expected)


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps, self._power = nn.Parameter(torch.rand(width)), 1e-6, 2

    def _norm(self, x):
        return x * torch.rsqrt(x.pow(self._power).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        return self.weight * self._norm(x.float()).to(x.dtype)


@pytest.mark.parametrize("change", ["setting", "method", "own method"])
def test_a_private_member_counts(mode, monkeypatch, change):
    model = tiny("llama", dtype=torch.float32)
    norm = model.model.norm = Norm(model.config.hidden_size)
    x = torch.randn(3, len(norm.weight))
    prepare_model(model)
    assert "rms_norm" in type(norm(x).grad_fn).__name__
    if change == "setting":
        norm._power = 4
    else:
        monkeypatch.setattr(Norm if change == "method" else norm, "_norm", torch.tanh)
    assert_same(norm(x), Norm.forward(norm, x))


def test_buffers_do_not_depend_on_where_the_model_was_built(device):
    def build():
        return small_llama(
            device,
            torch.float32,
            head_dim=128,
            rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        )

    outside, own = build(), build()
    own.model.rotary_emb.inv_freq /= 4
    expected = own.model.rotary_emb.inv_freq.clone()
    with set_batch_invariant_mode():
        inside, weights = build(), sgemm_bi.digest(outside.state_dict())
        assert not outside.model.rotary_emb.inv_freq.equal(inside.model.rotary_emb.inv_freq)
        state = torch.get_rng_state()
        assert_all_same(prepare_model(outside).buffers(), prepare_model(inside).buffers())
        assert_same(prepare_model(own).model.rotary_emb.inv_freq, expected)
        assert weights == sgemm_bi.digest(outside.state_dict()) and state.equal(
            torch.get_rng_state()
        )


def test_a_model_with_the_same_configuration_is_untouched():
    first, tokens = small_llama("cpu"), torch.arange(5)[None]
    second = type(first)(first.config)
    expected = second(tokens).logits
    with set_batch_invariant_mode():
        sgemm_bi.quantize_model(prepare_model(first))
    assert_same(second(tokens).logits, expected)
    assert not hasattr(second.config, "quantization_config")


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "bloom", "gpt2"])
def test_deleting_a_model_frees_it_and_spares_its_copies(mode, name):
    model, tokens = prepare_model(tiny(name)).requires_grad_(False), torch.arange(5)[None]
    expected, copies = (
        model(tokens).logits,
        (copy.deepcopy(model), pickle.loads(pickle.dumps(model))),
    )
    weights = [weakref.ref(each) for each in model.parameters()]
    gc.collect()
    gc.disable()
    try:
        del model
        assert not any(each() is not None for each in weights)
    finally:
        gc.enable()
    for each in copies:
        assert_same(each(tokens).logits, expected)


def test_second_derivatives_and_transforms(device):
    stock = tiny("llama", device=device, dtype=torch.float32, attn_implementation="eager")
    model, tokens = copy.deepcopy(stock), torch.stack(sequences_of(9, 9, device=device))

    def results(model):
        def loss(weights, row):
            return torch.func.functional_call(model, weights, row[None], {"labels": row[None]}).loss

        weights, layer = dict(model.named_parameters()), model.model.layers[0]
        x = model.model.embed_tokens(tokens)
        y = model.lm_head(layer.mlp(layer.input_layernorm(x)))
        (slope,) = torch.autograd.grad(
            model.loss_function(y, tokens, y.shape[-1]), x, create_graph=True
        )
        second = torch.autograd.grad(
            slope.square().sum(), [*layer.mlp.parameters(), layer.input_layernorm.weight]
        )
        return *torch.func.grad(loss)(weights, tokens[0]).values(), *second

    exact = results(stock.double())
    with set_batch_invariant_mode():
        for ours, theirs in zip(results(prepare_model(model)), exact, strict=True):
            assert distance(ours.detach(), theirs.detach()) < 1e-4


@torch.no_grad()
def test_each_row_has_the_bits_of_its_adapter(device, mode):
    import peft

    targets = ["q_proj", "down_proj", "embed_tokens"]
    settings = peft.LoraConfig(target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(prepare_model(tiny("llama", device=device)), settings, "a").eval()
    model.add_adapter("b", settings)
    names, tokens = (
        ["b", "a", "__base__", "b"],
        torch.stack(sequences_of(9, 9, 9, 9, device=device)),
    )
    for name, row, logits in zip(
        names, tokens, model(tokens, adapter_names=names).logits, strict=True
    ):
        if name == "__base__":
            with model.disable_adapter():
                assert_same(logits, model(row[None]).logits[0])
        else:
            model.set_adapter(name)
            assert_same(logits, model(row[None]).logits[0])


def collated(sequences, device, **options):
    batch = transformers.DataCollatorWithFlattening(**options)(
        [{"input_ids": each.tolist()} for each in sequences]
    )
    return {
        name: each.to(device) if torch.is_tensor(each) else each for name, each in batch.items()
    }


@torch.no_grad()
def test_a_collators_lengths_stay_out_of_the_vision_tower(device, mode):
    text, vision = (tiny(name, "").config for name in ("llama", "clip_vision_model"))
    model = tiny(
        "llava",
        "ForImageTextToText",
        device,
        text_config=text,
        vision_config=vision,
        image_token_index=0,
    )
    rows = [torch.cat([torch.zeros(16, dtype=torch.int64), each]) for each in sequences_of(3, 7)]
    images = torch.randn(2, 3, 32, 32, device=device).bfloat16()
    batch = collated(rows, device, return_flash_attn_kwargs=True)
    alone = [
        prepare_model(model)(row[None].to(device), image[None]).logits
        for row, image in zip(rows, images, strict=True)
    ]
    assert_same(model(**batch, pixel_values=images).logits, torch.cat(alone, 1))


def test_lengths_that_do_not_fit_the_tokens_are_refused(mode):
    model, batch = (
        prepare_model(tiny("llama")),
        collated(sequences_of(13, 9), "cpu", return_flash_attn_kwargs=True),
    )
    short = torch.tensor([0, 13, 20], dtype=torch.int32)
    for changes in {"max_length_q": 9}, {"max_length_k": 9}, {"cu_seq_lens_q": short}:
        with pytest.raises(RuntimeError, match="must ascend"):
            model(**batch | changes)


@pytest.mark.parametrize("name", ["llama", "bloom"])
@pytest.mark.parametrize("keys", [[0, 9, 22], [0, 22]])
def test_keys_that_are_packed_otherwise_are_refused(mode, name, keys):
    batch = collated(sequences_of(13, 9), "cpu", return_flash_attn_kwargs=True)
    with pytest.raises(RuntimeError, match="cu_seq_lens_k must ascend as"):
        prepare_model(tiny(name))(**batch | {"cu_seq_lens_k": torch.tensor(keys).int()})


LOAD = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
import sgemm_bi
print(sgemm_bi.digest(model.state_dict()))
"""


@pytest.mark.parametrize(("name", "format"), [("llama", "fp8"), ("gpt2", "fp4")])
@torch.no_grad()
def test_a_quantised_model_comes_back_whole(device, tmp_path, name, format):
    model, tokens = (
        tiny(name, device=device, **{"n_inner": 128} if name == "gpt2" else {}),
        torch.arange(9, device=device)[None],
    )
    sgemm_bi.quantize_model(
        model, format, 64 if format == "fp4" else 128, skip=["o_proj"] * (name == "llama")
    )
    model.save_pretrained(tmp_path)
    loaded, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    with set_batch_invariant_mode():
        assert_same(*(prepare_model(each)(tokens).logits for each in (loaded.to(device), model)))
    if (name, device) == ("llama", "cpu"):  # in a program that has not imported the package
        assert run_python(LOAD, str(tmp_path)) == sgemm_bi.digest(model.state_dict())


def test_experts_that_stay_as_they_are_are_named():
    with pytest.warns(UserWarning, match=r"model\.layers\.1\.mlp\.experts"):
        sgemm_bi.quantize_model(tiny("qwen3_moe"))
