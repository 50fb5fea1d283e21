"""Quantised layers inside real models, which look at more than a layer's results."""

import copy
import io
import warnings

import peft
import pytest
import sgemm_bi
import torch
import transformers
from sgemm_bi import QuantizedLinear, quantize_model
from support import DTYPES, assert_same, randn, small_llama
from torch import nn


def with_dequantised_weights(model, quantised):
    for name, layer in quantised.named_modules():
        if isinstance(layer, QuantizedLinear):
            twin = model.get_submodule(name)
            twin.weight = nn.Parameter(layer.quantized.dequantize(twin.weight.dtype))
    return model


@pytest.mark.parametrize("dtype", DTYPES)
def test_t5(device, mode, dtype):
    config = transformers.T5Config(
        vocab_size=96, d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4
    )
    config.decoder_start_token_id = 0
    plain = transformers.T5ForConditionalGeneration(config).to(device, dtype).eval()
    model, tokens = quantize_model(copy.deepcopy(plain)), torch.randint(96, (2, 7), device=device)
    with torch.no_grad():
        expected = with_dequantised_weights(plain, model)(tokens, labels=tokens).logits
        assert_same(model(tokens, labels=tokens).logits, expected)
    assert len(model.generate(tokens, max_new_tokens=3)) == 2


@pytest.mark.download
def test_a_trained_t5_still_translates():
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small").bfloat16()
    prompt = tokenizer("translate English to German: The house is small.", return_tensors="pt")
    tokens = quantize_model(model, skip=["lm_head"]).generate(**prompt, max_new_tokens=8)
    assert tokenizer.decode(tokens[0], skip_special_tokens=True) == "Das Haus ist klein."


@pytest.mark.parametrize("padded", [False, True])
def test_pytorchs_encoder_in_inference(device, padded):
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    plain = nn.TransformerEncoder(layer, 2).to(device, torch.bfloat16).eval()
    model, x = quantize_model(copy.deepcopy(plain)), randn(2, 5, 64, device=device)
    padding = torch.tensor([[0] * 5, [0, 0, 0, 1, 1]], device=device).bool() if padded else None
    with torch.no_grad():
        outside = model(x, src_key_padding_mask=padding)
        with sgemm_bi.set_batch_invariant_mode(strict=True):
            expected = with_dequantised_weights(plain, model)(x, src_key_padding_mask=padding)
            assert_same(model(x, src_key_padding_mask=padding), expected)
    torch.testing.assert_close(outside, expected, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("dora", [False, True])
def test_lora_trains_on_a_quantised_llama(device, mode, dora):
    base, tokens = quantize_model(small_llama(device)), torch.randint(1000, (2, 9), device=device)
    expected, stored = base(tokens).logits, sgemm_bi.digest(base.state_dict())
    config = peft.LoraConfig(target_modules="all-linear", use_dora=dora, task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config)
    result = model(tokens, labels=tokens)
    torch.testing.assert_close(result.logits, expected, rtol=0, atol=0.02 * dora)
    result.loss.backward()
    adapters = [value for name, value in model.named_parameters() if "lora_B" in name]
    assert len(adapters) == 14 and all(value.grad.abs().sum() > 0 for value in adapters)
    with pytest.raises(RuntimeError, match="cannot be written"):
        model.merge_adapter()
    assert sgemm_bi.digest(model.unload().state_dict()) == stored


def test_the_weight_is_a_view_that_follows_casts_and_refuses_writes(device):
    layer = QuantizedLinear.from_torch(nn.Linear(128, 8, dtype=torch.float16)).to(device)
    assert (layer.weight.dtype, layer.weight.device.type) == (torch.float16, device)
    assert_same(layer.bfloat16().weight.clone(), layer.quantized.dequantize(torch.bfloat16))
    assert layer.weight.tolist() == layer.quantized.dequantize().tolist()
    assert "weight" not in layer.state_dict()
    for write in (
        layer.reset_parameters,
        lambda: layer.weight.data.add_(1),
        lambda: torch.neg(layer.weight, out=layer.weight),
        lambda: setattr(layer.weight, "data", layer.weight + 1),
        lambda: layer.weight.__setitem__(0, 1),
    ):
        with pytest.raises(RuntimeError, match="cannot be written"):
            write()


def test_tying_weights_afterwards_changes_no_result():
    model, tokens = quantize_model(small_llama("cpu")), torch.randint(1000, (1, 5))
    expected = model(tokens).logits
    model.tie_weights()
    assert_same(model(tokens).logits, expected)


def test_a_skip_that_names_no_layer_is_pointed_out():
    with pytest.warns(UserWarning, match="'lm_haed'.*Did you mean 'lm_head'"):
        model = quantize_model(small_llama("cpu"), skip=["lm_haed", "q_proj"])
    with pytest.warns(UserWarning, match="'mlp', which names no linear layer"):
        quantize_model(model, skip=["mlp", "q_proj"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        quantize_model(model, skip=["lm_head", "model.layers.0.self_attn.q_proj"])


def reloaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file)


def test_a_quantised_weight_passes_through_a_default_torch_load(device):
    q = sgemm_bi.quantize(randn(8, 128, device=device), "fp4", 64)
    assert_same(reloaded({"q": q})["q"].dequantize(), q.dequantize())
    vars(q)["in_features"] = 256
    with pytest.raises(ValueError, match=r"codes is .*\[8, 64\]"):
        reloaded(q)


@pytest.mark.parametrize("plain", [torch.Tensor.tolist, torch.Tensor.numpy])
def test_headers_may_be_plain_numbers(plain):
    saved, layer = (QuantizedLinear.from_torch(nn.Linear(128, 8)) for _ in range(2))
    state = saved.state_dict()
    state.update({name: plain(state[name]) for name in ("format_version", "layout")})
    layer.load_state_dict(state)
    assert sgemm_bi.digest(layer.state_dict()) == sgemm_bi.digest(saved.state_dict())
    for name, value, text in (("format_version", 2, "is 2, but"), ("codes", [1], "not a tensor")):
        with pytest.raises(RuntimeError, match=text):
            layer.load_state_dict({**state, name: value})


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_digest_sees_the_scales_of_pytorchs_quantised_tensors():
    x, ones = torch.tensor([[1.0, 2.0]]), torch.ones(2)
    tensors = [
        torch.quantize_per_tensor(x, 1.0, 0, torch.qint8),
        torch.quantize_per_tensor(2 * x, 2.0, 0, torch.qint8),
        torch.quantize_per_tensor(x - 1, 1.0, 1, torch.qint8),
        torch.quantize_per_channel(x, ones, 0 * ones.long(), 1, torch.qint8),
        torch.quantize_per_channel(2 * x, 2 * ones, 0 * ones.long(), 1, torch.qint8),
    ]
    assert all(tensor.int_repr().tolist() == [[1, 2]] for tensor in tensors)
    assert len(set(map(sgemm_bi.digest, tensors))) == len(tensors)
