"""`generate` replays CUDA graphs, with the results of its own loop.

A CPU takes the same way through the pages, and calls the step in the place of a replay.
"""

import contextlib
import copy
import functools
import gc
import logging
import weakref

import pytest
import sgemm_bi
import torch
import transformers
from architectures import DECODERS, SETTINGS, decodes_alike, padded, sequences_of, tiny
from sgemm_bi import Sampler, prepare_model
from sgemm_bi.transformers.decoding import capturing, loop, steps
from support import assert_all_same, assert_same
from test_architectures import REPORTED
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from transformers.models.llama import modeling_llama as llama

pytestmark = pytest.mark.usefixtures("mode")


class Record:
    captures = replays = 0

    def __init__(self, log):
        self.log = log

    def reasons(self):
        return " ".join(each for each in self.log.messages if "without a CUDA graph" in each)


@pytest.fixture
def graphs(device, monkeypatch, caplog):
    record, stock = Record(caplog), capturing.capture

    def capture(work, where):
        replay = stock(work, where) if device == "cuda" else work
        record.captures += 1

        def counted():
            record.replays += 1
            return replay()

        return counted

    caplog.set_level(logging.INFO, "sgemm_bi")
    monkeypatch.setattr(capturing, "capture", capture)
    monkeypatch.setattr(loop, "DEVICES", (device,))
    return record


@contextlib.contextmanager
def stock_loop():
    before, loop.DEVICES = loop.DEVICES, ()
    try:
        yield
    finally:
        loop.DEVICES = before


def prompts_on(device, place=0):
    return padded(sequences_of(23, 18, 5), [place] * 3, device)


def rollout(model, steps=12, prompts=None, **options):
    torch.manual_seed(3)
    settings = {"output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}
    prompts = prompts or prompts_on(model.device)
    return model.generate(**prompts, max_new_tokens=steps, **settings | options)


def tensors_of(result):
    return result.sequences, *(result.logits or ()), *(result.scores or ())


def assert_as_stock(model, *args, **options):
    with stock_loop():
        expected, state = rollout(model, *args, **options), torch.get_rng_state()
    result = rollout(model, *args, **options)
    assert_all_same([*tensors_of(result), torch.get_rng_state()], [*tensors_of(expected), state])
    return result


# Their attention is by hand in some versions, or they cache or mask in ways of their own.
MAY_RUN_EAGERLY = "codegen falcon gpt_neo gptj xglm llama4_text deepseek_v2 deepseek_v3"


@pytest.mark.parametrize("name", DECODERS.split())
@torch.no_grad()
def test_a_rollout_has_the_trainers_logits(device, graphs, name):
    model = prepare_model(tiny(name, device=device, use_cache=True, **SETTINGS.get(name, {})))
    decodes_alike(model, None if "rollout" in REPORTED.get(name, ()) else 0, 7)
    assert (graphs.captures, graphs.replays) == (1, 6) or (
        name in MAY_RUN_EAGERLY.split() and graphs.reasons()
    )


DENSE = ["project", "_attend_after", "project", "project", "project"]
SPARSE = [
    "project",
    "_attend_after",
    "project",
    "rms_norm.default",
    "mm.default",
    "route",
    "mix_experts",
]
LAYERS = dict.fromkeys(["llama", "qwen2", "qwen3", "phi3"], DENSE) | dict.fromkeys(
    ["qwen3_moe", "mixtral"], SPARSE
)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_a_few_fused_calls(device, graphs, monkeypatch, name):
    stock, names = steps.fuse, []

    def fuse(*args):
        calls = stock(*args)
        names.extend(each.function.__name__ for each in calls)
        return calls

    monkeypatch.setattr(steps, "fuse", fuse)
    assert_as_stock(prepare_model(tiny(name, device=device)))
    layer = LAYERS[name]
    assert names[names.index("project") :] == [*layer, *layer, "project"]


class Stop(transformers.StoppingCriteria):
    def __call__(self, sequences, scores):
        return sequences[:, -3:].sum(1) % 4 == 0


OPTIONS = {
    "sampler": lambda: {"logits_processor": [Sampler([1, 2, 3], 0.8, 20, 0.9)]},
    "sampler alone": lambda: {"logits_processor": [Sampler([1, 2, 3])], "output_logits": False},
    "scores": lambda: {"logits_processor": [Sampler([1, 2, 3])], "output_scores": True},
    "sampling": lambda: {"do_sample": True, "top_p": 0.9, "eos_token_id": list(range(3, 40))},
    "penalties": lambda: {
        "repetition_penalty": 1.5,
        "no_repeat_ngram_size": 2,
        "output_scores": True,
    },
    "criteria": lambda: {"stopping_criteria": [Stop()], "eos_token_id": 2},
    "static": lambda: {"cache_implementation": "static"},
    "several": lambda: {"do_sample": True, "num_return_sequences": 2},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_gives_what_it_gives_without_graphs(device, graphs, name):
    model = prepare_model(tiny("qwen3", device=device))
    with stock_loop():
        expected, state = rollout(model, 30, **OPTIONS[name]()), torch.get_rng_state()
    for _ in range(2):
        result = rollout(model, 30, **OPTIONS[name]())
        assert_all_same(
            [*tensors_of(result), torch.get_rng_state()], [*tensors_of(expected), state]
        )
    assert graphs.replays and not graphs.reasons()
    assert name not in ("sampling", "criteria") or result.sequences.shape[1] < 26 + 30


def test_streamers_and_processors_see_each_token_once(device, graphs):
    model = prepare_model(tiny("llama", device=device))

    def calls():
        seen = []

        class Streamer:
            def put(self, tokens):
                seen.append((tokens.device.type, tokens.tolist()))

            def end(self):
                seen.append("end")

        def processor(sequences, scores):
            seen.append((sequences.tolist(), scores.dtype, scores.tolist()))
            return scores

        rollout(
            model, 30, streamer=Streamer(), logits_processor=[processor], stopping_criteria=[Stop()]
        )
        return seen

    with stock_loop():
        expected = calls()
    assert calls() == calls() == expected and graphs.replays


@pytest.mark.parametrize("place", [0, 3])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_conversation_goes_on_from_the_cache(device, graphs, name, place):
    """It ends early, so a step has started that the cache must not hold."""
    model, place = prepare_model(tiny(name, device=device)), place * (name == "llama")

    def turns():
        prompts = prompts_on(device, place)
        first = rollout(model, 30, prompts, stopping_criteria=[Stop()])
        cache_name, cache = list(first.items())[-1]
        assert cache.get_seq_length() == first.sequences.shape[1] - 1 < 50
        tokens = nn.functional.pad(first.sequences, (0, 2), value=9)
        mask = nn.functional.pad(prompts["attention_mask"], (0, tokens.shape[1] - 26), value=1)
        second = rollout(
            model, 6, {"input_ids": tokens, "attention_mask": mask}, **{cache_name: cache}
        )
        return *tensors_of(first), *tensors_of(second)

    with stock_loop():
        expected = turns()
    assert_all_same(turns(), expected)
    assert graphs.replays and not graphs.reasons()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_pages_grow_and_a_window_goes_round_its_ring(device, graphs, monkeypatch, dtype):
    monkeypatch.setattr(steps, "_LEAST_ROOM", 0)
    model = prepare_model(tiny("gemma2", device=device, dtype=dtype, max_position_embeddings=2000))
    for length in 500, 1000:
        assert_as_stock(model, 40, padded(sequences_of(length, length - 250), [0, 0], device))
    assert (graphs.captures, graphs.replays) == (4, 2 * 39)


def with_lora(model):
    import peft

    settings = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, settings).eval()


@pytest.mark.parametrize("kind", ["lora", "fp8", "fp4", "autocast", "inference"])
def test_other_kinds_of_model(device, graphs, kind):
    model = tiny(
        "llama",
        device=device,
        dtype=torch.float32 if kind == "autocast" else torch.bfloat16,
        intermediate_size=128,
    )
    if kind in ("fp8", "fp4"):
        sgemm_bi.quantize_model(model, kind, 64 if kind == "fp4" else 128)
    model = prepare_model(with_lora(model) if kind == "lora" else model)
    with (
        torch.autocast(device, torch.bfloat16, kind == "autocast"),
        torch.inference_mode(kind == "inference"),
    ):
        assert_as_stock(model)
    assert_as_stock(model)
    assert graphs.replays == 22, graphs.reasons()


@pytest.mark.parametrize("mixed", [False, True])
def test_a_graph_survives_training_and_gives_its_memory_back(device, graphs, mixed):
    model = prepare_model(tiny("llama", device=device, dtype=torch.float32))
    optimizer, tokens = torch.optim.SGD(model.parameters(), 0.5), prompts_on(device)["input_ids"]
    for _ in range(3):
        with torch.autocast(device, torch.bfloat16, mixed):
            assert_as_stock(model.eval())
            loss = model.train()(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    known = steps._known[model]
    assert list(known.verdicts.values()) == [""] and graphs.replays == 33
    assert not any(layer.pages for each in known.graphs.values() for layer in each.pages.layers)
    assert (
        device == "cpu" or graphs.captures == 1
    )  # a CPU's memory seldom comes at the same address


@torch.no_grad()
@pytest.mark.parametrize("device", ["cpu"])
def test_a_kept_graph_does_not_hold_its_cache(device, graphs, monkeypatch):
    allocate, storages = steps._allocate, []

    def watched(*args):
        memory = allocate(*args)
        storages.append(StorageWeakRef(memory.untyped_storage()))
        return memory

    monkeypatch.setattr(steps, "_allocate", watched)
    model = prepare_model(tiny("gemma2", device=device))
    rollout(model)
    (graph,) = steps._known[model].graphs.values()
    del graph.replay  # which has tensors where a CUDA graph has addresses
    gc.collect()
    assert [each.expired() for each in storages] == [True]


CHANGES = {
    "parameter": lambda model, patch: setattr(
        model.model.norm, "weight", nn.Parameter(-model.model.norm.weight)
    ),
    "type": lambda model, patch: model.half(),
    "activation": lambda model, patch: setattr(model.model.layers[0].mlp, "act_fn", nn.ReLU()),
    "scale": lambda model, patch: setattr(model.model.layers[0].self_attn, "scaling", 2.0),
    "configuration": lambda model, patch: setattr(model.config, "num_hidden_layers", 1),
    "function": lambda model, patch: patch(llama, "rotate_half", lambda x: x),
    "hook": lambda model, patch: model.model.norm.register_forward_hook(lambda _, x, y: -y),
    "adapter": lambda model, patch: with_lora(model),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_drops_the_graphs(device, graphs, monkeypatch, name):
    model = prepare_model(tiny("llama", device=device))
    before, known = rollout(model), steps._known[model]
    CHANGES[name](model, monkeypatch.setattr)
    assert not assert_as_stock(model).logits[-1].equal(before.logits[-1])
    assert graphs.reasons() or steps._known[model] is not known


class Unsuited(nn.Module):
    def __init__(self, work):
        super().__init__()
        self.work, self.calls = work, 0

    def forward(self, x):
        return self.work(self, x)


def count(module, x):
    module.calls += 1
    return x


UNSUITED = {
    "needs the host": lambda _, x: x if x.sum() > 0 else -x,
    "draws random": lambda _, x: x + torch.rand_like(x),
    "changes its modules": count,
}


@pytest.mark.parametrize("reason", UNSUITED)
def test_what_cannot_be_captured_runs_as_it_is(device, graphs, reason):
    model = prepare_model(tiny("llama", device=device))
    model.model.layers[1].mlp = Unsuited(UNSUITED[reason])
    for _ in range(2):
        assert_as_stock(model)
    assert reason in graphs.reasons() and not graphs.captures


@torch.library.custom_op("test_graphs::after_waiting", mutates_args=())
def after_waiting(x: torch.Tensor) -> torch.Tensor:
    torch.cuda.current_stream().synchronize()
    return x.clone()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_capture_that_fails_leaves_nothing_behind(device, graphs):
    model = prepare_model(tiny("llama", device=device))
    model.model.layers[1].mlp = Unsuited(lambda _, x: after_waiting(x))
    with sgemm_bi.set_batch_invariant_mode(allow=["test_graphs::after_waiting"]):
        assert_as_stock(model)
    assert "its capture failed" in graphs.reasons()
    with sgemm_bi.set_batch_invariant_mode(False):
        assert torch.rand(9, device=device).lt(1).all()
    torch.cuda.empty_cache()
    assert_as_stock(prepare_model(tiny("llama", device=device)))
    assert graphs.replays == 11


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_deleting_a_model_frees_its_graphs(device, graphs):
    model = prepare_model(tiny("llama", device=device))
    assert_same(rollout(model).sequences, rollout(copy.deepcopy(model)).sequences)
    held = [
        weakref.ref(each) for each in (*model.parameters(), *steps._known[model].graphs.values())
    ]
    gc.collect()
    gc.disable()
    try:
        del model
        assert not any(each() is not None for each in held)
    finally:
        gc.enable()


def test_a_graph_follows_the_weights_under_a_trainers_autocast(device, graphs, monkeypatch):
    """accelerate wraps `forward` so, and the prefill leaves its casts in autocast's cache."""
    monkeypatch.setattr(steps, "_allocate", functools.cache(steps._allocate))  # so the graph stays
    model = prepare_model(tiny("llama").float().to(device))
    model.forward = torch.autocast(device, torch.bfloat16)(model.forward)
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16):
            found = rollout(model, 4).logits
            with stock_loop():
                assert_all_same(found, rollout(model, 4).logits)
        for each in model.parameters():
            each.detach().mul_(1.5)
    assert graphs.replays == 6
