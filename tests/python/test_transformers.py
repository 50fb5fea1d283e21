"""Unchanged Hugging Face models, with seeded random weights, under the mode."""

from pathlib import Path

import pytest
import sgemm_bi
import torch
import transformers
from support import assert_same, run_python
from torch import nn


def build(architecture, device, attention="sdpa"):
    width = 512 if device == "cuda" else 64
    sizes = {
        "vocab_size": 1000,
        "attn_implementation": attention,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    if architecture == "gpt2":
        config = transformers.GPT2Config(n_embd=width, n_layer=2, n_head=4, attn_pdrop=0.0, **sizes)
    else:
        sizes |= {
            "hidden_size": width,
            "intermediate_size": 3 * width - 24,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
        }
        config = (
            transformers.LlamaConfig if architecture == "llama" else transformers.MixtralConfig
        )(**sizes)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).to(device, torch.bfloat16).eval()


def tokens_for(device, rows):
    return torch.randint(1000, (rows, 300 if device == "cuda" else 21)).to(device)


@pytest.fixture(params=["llama", "gpt2", "mixtral"])
def architecture(request):
    return request.param


@torch.no_grad()
def test_logits_are_equal_alone_in_a_batch_and_padded(device, mode, architecture):
    model, batch = build(architecture, device), tokens_for(device, 32)
    alone = model(batch[:1]).logits[0]
    for place in (0, 13, 31):
        assert_same(model(batch.roll(place, 0)).logits[place], alone)
    padded = torch.cat([batch.flip(0)[:, :19], batch], 1)
    mask = torch.ones_like(padded)
    mask[0, :19] = mask[1, :5] = 0
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    assert_same(model(padded, attention_mask=mask, position_ids=positions).logits[0, 19:], alone)


@torch.no_grad()
def test_generated_logits_equal_teacher_forced_ones(device, mode, architecture):
    model, prompts, steps = (
        build(architecture, device),
        tokens_for(device, 3)[:, :245],
        32 if device == "cuda" else 8,
    )
    mask = torch.ones_like(prompts)
    for padding in (0, 7):
        mask[1, :padding] = 0
        rollout = model.generate(
            prompts,
            attention_mask=mask,
            do_sample=True,
            max_new_tokens=steps,
            output_logits=True,
            return_dict_in_generate=True,
            pad_token_id=0,
        )
        for row, start in enumerate((0, padding, 0)):
            forced = model(rollout.sequences[row : row + 1, start:]).logits[0, -steps - 1 : -1]
            assert_same(torch.stack(rollout.logits, 1)[row], forced.float())


def test_two_training_runs_end_with_the_same_digest(device, mode, architecture):
    def train():
        model = build(architecture, device).train()
        optimiser, first = (
            torch.optim.AdamW(model.parameters(), 1e-3),
            sgemm_bi.digest(model.state_dict()),
        )
        for _ in range(50 if device == "cuda" else 2):
            tokens = tokens_for(device, 4)
            optimiser.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimiser.step()
        assert all(parameter.isfinite().all() for parameter in model.parameters())
        return first, sgemm_bi.digest(model.state_dict())

    first, last = train()
    assert (first, last) == train() and first != last


def test_gradients_match_pytorchs(device, architecture):
    model, tokens = build(architecture, device).float(), tokens_for(device, 2)

    def gradient():
        parts = torch.autograd.grad(model(tokens, labels=tokens).loss, model.parameters())
        return torch.cat([part.flatten() for part in parts])

    expected = gradient()
    with sgemm_bi.set_batch_invariant_mode(strict=True):
        ours = gradient()
    assert (ours - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_check_invariance_finds_only_padding_and_nothing_once_prepared(
    device, mode, architecture, attention
):
    model, inputs = build(architecture, device, attention), {"input_ids": tokens_for(device, 3)}
    assert sgemm_bi.check_invariance(model, inputs).trial == "padding"  # which moves the positions
    assert sgemm_bi.check_invariance(sgemm_bi.prepare_model(model), inputs) is None


def test_check_invariance_names_the_first_module_that_differs(device, mode):
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(8, 8)

        def forward(self, x):
            return self.inner(x - x.mean(0))

    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(True), nn.Sequential(Centred()), Centred()).to(
        device
    )
    difference = sgemm_bi.check_invariance(model, torch.randn(4, 8, device=device))
    assert (difference.module, difference.kind) == ("2.0", "Centred") and "2.0 (Centred)" in str(
        difference
    )
    assert not any(module._forward_hooks for module in model.modules())
    with pytest.raises(ValueError, match=r"\[1\]"):
        sgemm_bi.check_invariance(model, torch.randn(1, 8))


def test_the_example_prints_no_difference_with_the_mode(device):
    example = Path(__file__).parents[2] / "docs" / "examples" / "rollout.py"
    code = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
    smaller = [] if device == "cuda" else ["--steps", "2", "--width", "64"]
    report = run_python(code, str(example), "--device", device, *smaller)
    print(report)
    assert report.endswith("with the mode: 0")
