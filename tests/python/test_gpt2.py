"""OpenAI's GPT-2, on the CPU engine."""

import copy

import pytest
import torch
import transformers
from sgemm_bi import QuantizedLinear, quantize_model, set_batch_invariant_mode
from support import assert_same

pytestmark = pytest.mark.download
NAME = "openai-community/gpt2"
TEXT = (
    "The river runs past the old mill and under two bridges before it reaches the sea. In spring "
    "the water is high and brown, and the farmers move their sheep to the upper fields. By August "
    "it is so low that children can walk across it without getting their knees wet. The town was "
    "built on the north bank, where the ground is firm, and for three hundred years its people "
    "made their living from wool. When the railway came, the mill mode, and many families left "
    "to find work in the city. Today the building is a museum, and visitors come from all over the "
    "country to see the great wooden wheel, which still turns on the first Sunday of every month."
)


@pytest.fixture(scope="module")
def gpt2():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def tokens():
    return transformers.AutoTokenizer.from_pretrained(NAME)(TEXT, return_tensors="pt").input_ids


def test_logits_match_pytorchs_and_layers_ignore_the_batch(gpt2, tokens):
    batch, calls = tokens[0, :96].view(4, 24), []
    expected = gpt2(batch).logits
    kinds = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    hooks = [
        module.register_forward_hook(lambda *call: calls.append(call))
        for module in gpt2.modules()
        if isinstance(module, kinds)
    ]
    with set_batch_invariant_mode(strict=True):
        torch.testing.assert_close(gpt2(batch).logits, expected, rtol=1e-4, atol=1e-3)
        for hook in hooks:
            hook.remove()
        assert len(calls) == 49
        for module, (x,), y in calls:
            assert_same(module(x[2:3]), y[2:3])
            assert_same(module(x[3:, -1:]), y[3:, -1:])


def test_perplexity_with_quantised_weights(gpt2, tokens, capsys):
    def perplexity(model):
        with set_batch_invariant_mode():
            logits = model(tokens[:, :64]).logits[0, :-1].float()
        return float(torch.nn.functional.cross_entropy(logits, tokens[0, 1:64]).exp())

    found = {"bf16": perplexity(copy.deepcopy(gpt2).bfloat16())}
    for format, group in [("fp8", 128), ("fp8_tensor", 128), ("fp4", 128), ("fp4", 64)]:
        model = quantize_model(copy.deepcopy(gpt2).bfloat16(), format, group, skip=["lm_head"])
        assert sum(isinstance(module, QuantizedLinear) for module in model.modules()) == 48
        found[f"{format}/{group}" if format == "fp4" else format] = value = perplexity(model)
        assert value != found["bf16"] and value < found["bf16"] * (1.3 if format == "fp4" else 1.1)
    with capsys.disabled():
        print("\nGPT-2's perplexity:", {name: round(value, 2) for name, value in found.items()})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_padded_rollout_equals_teacher_forcing(gpt2, tokens, dtype):
    model, prompts = copy.deepcopy(gpt2).to(dtype), tokens[0, :16].view(2, 8)
    mask = torch.ones_like(prompts)
    mask[1, :3] = 0
    with set_batch_invariant_mode(strict=True):
        rollout = model.generate(
            prompts,
            attention_mask=mask,
            max_new_tokens=3,
            output_logits=True,
            return_dict_in_generate=True,
            pad_token_id=0,
        )
        for row, start in enumerate((0, 3)):
            forced = model(rollout.sequences[row : row + 1, start:]).logits[0, -4:-1]
            assert_same(torch.stack(rollout.logits, 1)[row], forced.float())
