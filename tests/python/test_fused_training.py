"""A prepared model's fused layers have the bits of its separate operators, in both passes."""

import contextlib
import copy
import pickle
from functools import partial

import pytest
import torch
from architectures import sequences_of, tiny
from sgemm_bi import prepare_model
from support import assert_all_same, assert_same
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("mode")


class Separately(TorchDispatchMode):
    """No fused function runs where each operator is watched."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return operator(*args, **kwargs or {})


def nodes_of(result):
    found, waiting = set(), [result.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [each for each, _ in node.next_functions]
    return {each.name().removesuffix("Backward").lstrip("_") for each in found}


def model_and_tokens(name, device, **settings):
    model = prepare_model(tiny(name, device=device, **settings)).train()
    return model, torch.stack(sequences_of(21, 21, device=device))


def compare(model, loss_of):
    """Gives the kinds of node in the fused graph."""
    results = []
    for context in Separately, contextlib.nullcontext:
        torch.manual_seed(1)
        with context():
            loss = loss_of()
        nodes = nodes_of(loss)
        loss.backward()
        results.append([loss, *(each.grad for each in model.parameters() if each.grad is not None)])
        model.zero_grad()
    assert_all_same(*results)
    return nodes


FUSED = {
    "qwen3": {"NormAndLayers", "NormAndRope", "GateAndLayer"},
    "qwen2": {"NormAndLayers", "GateAndLayer"},
    "phi3": {"NormAndLayers", "GateAndLayer"},
    "gemma2": {"GateAndLayer"},
    "glm4": {"NormAndLayers", "styled_rope"},
    "gpt2": {"NormAndLayers", "LayerAndDropout"},
    "qwen3_moe": {"NormAndLayers", "NormAndRope", "Mix"},
    "mixtral": {"NormAndLayers", "Mix"},
}


@pytest.mark.parametrize("name", FUSED)
def test_fusing_changes_no_gradient(device, name):
    model, tokens = model_and_tokens(name, device)
    assert compare(model, lambda: model(tokens, labels=tokens).loss) >= FUSED[name]


def test_f16_autocast_and_frozen_weights(device):
    model, tokens = model_and_tokens("qwen3", device, dtype=torch.float16, attention_bias=True)
    for name, each in model.named_parameters():
        each.requires_grad_(
            not any(part in name for part in ("embed", "k_proj.w", "post", "q_norm"))
        )

    def loss():
        with torch.autocast(device, torch.float16):
            return model(tokens, labels=tokens).loss

    assert compare(model, loss) >= FUSED["qwen3"]


def test_hidden_states_may_have_other_readers(device):
    model, tokens = model_and_tokens("qwen3", device)

    def loss():
        outputs = model(tokens, labels=tokens, output_hidden_states=True)
        return outputs.loss + sum(each.float().square().mean() for each in outputs.hidden_states)

    assert "NormAndLayers" in compare(model, loss)


@pytest.mark.parametrize(
    "part",
    ["self_attn.k_proj", "self_attn.q_norm", "post_attention_layernorm", "mlp", "mlp.down_proj"],
)
def test_a_hook_is_obeyed(part):
    model, tokens = model_and_tokens("qwen3", "cpu")
    before = model(tokens).logits
    model.model.layers[0].get_submodule(part).register_forward_hook(lambda *given: given[2] + 1)
    compare(model, lambda: model(tokens, labels=tokens).loss)
    assert not torch.equal(model(tokens).logits, before)


def test_changes_to_dropout_are_obeyed(monkeypatch):
    model, tokens = model_and_tokens("gpt2", "cpu", resid_pdrop=0.2, attn_pdrop=0.2)
    first, second = model.transformer.h[:2]
    dropout, seen = nn.functional.dropout, []
    for change in (
        lambda: None,
        lambda: setattr(first.mlp.dropout, "p", 0.6),
        lambda: setattr(first.attn.resid_dropout, "p", 1.0),
        second.mlp.dropout.eval,
        lambda: setattr(first.attn.resid_dropout, "p", 0.0),
        lambda: first.mlp.c_proj.register_forward_hook(lambda *given: given[2] * 2),
        lambda: second.attn.resid_dropout.register_forward_hook(lambda *given: given[2] * 2),
        lambda: monkeypatch.setattr(nn.functional, "dropout", lambda *given: dropout(*given) * 2),
    ):
        change()
        assert "NormAndLayers" in compare(model, lambda: model(tokens, labels=tokens).loss)
        torch.manual_seed(1)
        seen.append(model(tokens).logits)
    assert not any(map(torch.equal, seen, seen[1:]))


@pytest.mark.parametrize("p", [0.0, 0.2])
def test_changes_to_an_activation_before_dropout_are_obeyed(p):
    model, tokens = model_and_tokens("gpt2", "cpu", resid_pdrop=p)
    first, second = (each.mlp for each in model.transformer.h[:2])
    seen = []
    for change in (
        lambda: None,
        lambda: first.act.register_forward_hook(lambda *given: given[2] * 2),
        lambda: setattr(first, "act", nn.Sequential(nn.ReLU(), nn.Dropout(0.5))),
        lambda: second.c_proj.register_forward_pre_hook(lambda _, given: given[0] + 1),
    ):
        change()
        compare(model, lambda: model(tokens, labels=tokens).loss)
        torch.manual_seed(1)
        seen.append(model(tokens).logits)
    assert not any(map(torch.equal, seen, seen[1:]))


def test_changed_code_is_obeyed(monkeypatch):
    model, tokens = model_and_tokens("qwen3", "cpu")
    layer = model.model.layers[0]
    attend, kind = type(layer.self_attn).forward, type(layer)

    def reads_its_input_too(self, hidden_states, *args, **kwargs):
        y, weights = attend(self, hidden_states, *args, **kwargs)
        return y + hidden_states, weights

    def halves_a_branch(self, x, **unused):
        return x + self.mlp(self.post_attention_layernorm(x)) * 0.5

    def doubles(self, x):
        return nn.functional.linear(x, self.weight * 2)

    seen = [model(tokens).logits]
    for owner, forward in (
        (type(layer.self_attn), reads_its_input_too),
        (nn.Linear, doubles),
        (kind, halves_a_branch),
    ):
        monkeypatch.setattr(owner, "forward", forward)
        compare(model, lambda: model(tokens, labels=tokens).loss)
        seen.append(model(tokens).logits)
        assert not torch.equal(*seen[-2:])


@pytest.mark.parametrize(
    ("name", "settings"),
    [("qwen3", {}), *(("gpt2", {"n_inner": 96, "resid_pdrop": p}) for p in (0.0, 0.2))],
)
def test_a_layer_saves_no_result_of_a_norm_or_a_gate(name, settings):
    model, tokens = model_and_tokens(name, "cpu", **settings)
    saved, parameters = [], {each.data_ptr() for each in model.parameters()}

    def bytes_saved(context):
        saved.clear()
        with (
            context(),
            torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x),
        ):
            model(tokens)
        storages = (each.untyped_storage() for each in saved)
        sizes = {each.data_ptr(): each.nbytes() for each in storages}
        return sum(size for address, size in sizes.items() if address not in parameters)

    assert (
        bytes_saved(Separately) - bytes_saved(contextlib.nullcontext)
        == 2 * tokens.numel() * (64 + 64 + 96) * 2
    )


def count_saved(model, tokens):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(0) or x, lambda x: x):
        model.base_model(tokens, use_cache=False)
    return len(saved)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["qwen3", "gpt2"])
def test_a_checkpointed_layer_saves_only_its_inputs(name, reentrant):
    model, tokens = model_and_tokens(name, "cpu")
    whole = count_saved(model, tokens)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with Separately():
        unfused = count_saved(model, tokens)
    assert count_saved(model, tokens) == unfused < whole / 2
    model.gradient_checkpointing_disable()
    assert count_saved(model, tokens) == whole


@pytest.mark.parametrize("part", ["", "self_attn", "mlp"])
@pytest.mark.parametrize("context", ["no_grad", "autocast", "checkpoint"])
def test_a_context_inside_a_forward_is_obeyed(context, part, monkeypatch):
    plain, tokens = tiny("llama").train(), torch.stack(sequences_of(21, 21))
    kind = type(plain.model.layers[0].get_submodule(part))
    own = kind.forward

    def forward(self, *args, **kwargs):
        if context == "checkpoint":
            return checkpoint(own, self, *args, use_reentrant=False, **kwargs)
        with torch.no_grad() if context == "no_grad" else torch.autocast("cpu", torch.float16):
            return own(self, *args, **kwargs)

    monkeypatch.setattr(kind, "forward", forward)
    model = prepare_model(copy.deepcopy(plain))
    monkeypatch.setattr("sgemm_bi.transformers.fusion.fuse_layer", lambda module: None)
    monkeypatch.setattr("sgemm_bi.transformers.fusion.fuse_mlp", lambda module: None)
    results, counts = [], []
    for each in model, prepare_model(plain):
        with torch.autocast("cpu", torch.bfloat16):
            logits = each(tokens, use_cache=False).logits
            counts.append(count_saved(each, tokens))
        logits.float().sum().backward()
        results.append([logits, *(it.grad for it in each.parameters() if it.grad is not None)])
    assert_all_same(*results)
    assert counts[0] <= counts[1]


@pytest.mark.parametrize("part", ["", "self_attn", "mlp"])
def test_a_forward_may_keep_its_results(part, monkeypatch):
    model, kept = tiny("llama").train(), []
    kind = type(model.model.layers[0].get_submodule(part))
    own = kind.forward

    def forward(self, hidden_states, *args, **kwargs):
        kept.append(y := own(self, hidden_states, *args, **kwargs))
        return y

    monkeypatch.setattr(kind, "forward", forward)
    prepare_model(model)(torch.stack(sequences_of(21, 21)), use_cache=False)
    results = [each[0] if isinstance(each, tuple) else each for each in kept]
    assert [type(each) for each in results] == [torch.Tensor] * 2


def test_a_setting_of_the_class_is_obeyed(monkeypatch):
    model, tokens = model_and_tokens("qwen3", "cpu")
    layer = model.model.layers[0]

    def forward(self, x, **unused):
        y = self.mlp(self.post_attention_layernorm(x))
        return x + (y * 0.5 if self.halves else y)

    monkeypatch.setattr(type(layer), "forward", forward)
    seen = []
    for owner, halves in (
        (type(layer), False),
        (type(layer), True),
        (type(layer), False),
        (layer, True),
    ):
        monkeypatch.setattr(owner, "halves", halves, raising=False)
        compare(model, lambda: model(tokens, labels=tokens).loss)
        seen.append(model(tokens).logits)
    assert not any(map(torch.equal, seen, seen[1:]))


def observing(model, part):
    hooks = contextlib.ExitStack()
    for name, module in model.named_modules():
        if name.endswith(part):
            hooks.enter_context(module.register_forward_hook(lambda *given: None))
    return hooks


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("qwen3", ["self_attn", "k_proj", "q_norm", "layernorm", "act_fn", "down_proj"]),
        ("gpt2", ["ln_2", "act", "c_proj", "dropout"]),
        ("qwen3_moe", ["act_fn"]),
    ],
)
def test_observers_may_come_and_go_between_a_checkpoints_passes(device, name, parts):
    model, tokens = model_and_tokens(name, device)

    def step(forward=contextlib.nullcontext, backward=contextlib.nullcontext):
        torch.manual_seed(1)
        with forward():
            loss = model(tokens, labels=tokens, use_cache=False).loss
        nodes = nodes_of(loss)
        with backward():
            return nodes, torch.autograd.grad(loss, list(model.parameters()))

    expected = step()[1]
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for observer in Separately, *(partial(observing, model, each) for each in parts):
        assert_all_same(step(forward=observer)[1], expected)
        nodes, gradients = step(backward=observer)
        assert_all_same(gradients, expected)
        assert nodes >= FUSED[name]


def test_copies_are_fused_too():
    model, tokens = model_and_tokens("qwen3_moe", "cpu")
    expected = model(tokens).logits
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_same(logits := twin(tokens).logits, expected)
        assert nodes_of(logits) >= FUSED["qwen3_moe"]


@pytest.mark.parametrize("name", ["qwen3", "gpt2", "qwen3_moe"])
def test_a_backward_pass_that_makes_a_graph(name):
    model, tokens = model_and_tokens(name, "cpu")
    results = []
    for context in Separately, contextlib.nullcontext:
        torch.manual_seed(1)
        with context():
            loss = model(tokens, labels=tokens).loss
        results.append(torch.autograd.grad(loss, list(model.parameters()), create_graph=True))
    assert all(each.requires_grad for each in results[1][-4:])
    assert_all_same(*results)


@pytest.mark.parametrize("name", ["cohere", "glm4", "ernie4_5"])
def test_interleaved_rope_has_the_bits_of_the_models_own(device, name, monkeypatch):
    plain, tokens = tiny(name, device=device), torch.stack(sequences_of(21, 21, device=device))
    fused = prepare_model(copy.deepcopy(plain))
    monkeypatch.setattr("sgemm_bi.transformers.fusion.rotates", lambda module: False)
    losses = [each(tokens, labels=tokens).loss for each in (fused, prepare_model(plain))]
    assert ["styled_rope" in nodes_of(each) for each in losses] == [True, False]
    assert_all_same(
        *(
            [loss, *torch.autograd.grad(loss, list(each.parameters()))]
            for loss, each in zip(losses, (fused, plain), strict=True)
        )
    )
