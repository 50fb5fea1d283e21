"""The model that the vLLM plug-in serves, on steps that these tests schedule by themselves."""

import itertools
import json

import peft
import pytest
import safetensors.torch
import sgemm_bi
import torch
import transformers
from architectures import DECODERS, HYBRIDS, SETTINGS, sequences_of, tiny
from sgemm_bi.torch._ops.sequences import Sequences
from sgemm_bi.transformers.outside_cache import Pages, Requests, attend_served
from sgemm_bi.transformers.pages import Unsuited
from sgemm_bi.vllm.model import lora, programs
from sgemm_bi.vllm.model.building import build
from sgemm_bi.vllm.model.sharding import Shards
from sgemm_bi.vllm.model.weights import Weights
from support import assert_same, run_ranks

pytestmark = pytest.mark.usefixtures("mode")

PAGE, LONGEST = 16, 96
# Each request's new tokens: prefills beyond 64 rows, a mixed step, drafts, and decoding.
STEPS = [(30, 41, 3), (1, 1, 29), (3, 3, 3), (1, 1, 1), (0, 1, 0)]
SERVED = SETTINGS | {"llama4_text": {"attention_chunk_size": 128}}
BY_HAND = {"gpt_neo", "xglm"}
if transformers.__version__.startswith("5.17."):
    BY_HAND |= {"codegen", "falcon", "gptj"}


def stored(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def saved(folder, name, **settings):
    tiny(name, **SERVED.get(name, {}) | settings).save_pretrained(folder)
    return folder


def trainer_of(folder, device="cpu", dtype=torch.bfloat16):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return sgemm_bi.prepare_model(model.to(device))


def loaded(
    folder,
    device="cpu",
    shards=None,
    dtype=torch.bfloat16,
    longest=LONGEST,
    tensors=None,
    fp8=False,
):
    config, shards = transformers.AutoConfig.from_pretrained(folder), shards or Shards()
    model = build(config, dtype, torch.device(device), shards, longest, fp8=fp8)
    weights = Weights(model, shards)
    weights.load((stored(folder) if tensors is None else tensors).items())
    weights.finish_loading()
    return programs.Decoder(model, shards), weights


def pages_of(table, own, window):
    """Those before a window have been taken away."""
    rows = table[list(own)]
    for row, each in zip(rows, own.values(), strict=True):
        row[: max(each.start - window + 1, 0) // PAGE if window else 0] = 0
    return rows


def served_logits(recorded, sequences, before_step=lambda counts: None):
    """The pages are out of order, and full of NaNs at first."""
    like = sequences[0].int()
    table = like.new_tensor(torch.randperm(9).add(1).view(3, 3).tolist())
    caches = [
        like.new_full((10, heads, PAGE, sum(widths)), torch.nan, dtype=dtype).split(widths, 3)
        for heads, widths, dtype, *_ in recorded.shapes
    ]
    memory = {
        i: like.new_full((3, size), 255, dtype=torch.uint8) for i, size in recorded.states.items()
    }
    done, results = [0] * 3, [[] for _ in sequences]
    for counts in STEPS:
        own = {i: range(done[i], done[i] + count) for i, count in enumerate(counts) if count}
        done = [a + b for a, b in zip(done, counts, strict=True)]
        owners = [i for i, each in own.items() for _ in each]
        positions = sequences[0].new_tensor([*itertools.chain(*own.values())])
        queries, lengths = [len(each) for each in own.values()], [done[i] for i in own]
        given = (
            queries,
            like.new_tensor([0, *itertools.accumulate(queries)]),
            like.new_tensor(lengths),
            max(lengths),
        )
        slots = table[owners, positions // PAGE].long() * PAGE + positions % PAGE
        layers = [
            Pages(
                *cache,
                Requests(*given, pages_of(table, own, shape.window), slots, PAGE, shape.window),
            )
            for cache, shape in zip(caches, recorded.shapes, strict=True)
        ]
        arrays = like.new_tensor([2 - i for i in own]), given[2] - given[1].diff()
        states = {
            i: Sequences(given[1] if max(counts) > 1 else None, each, *arrays)
            for i, each in memory.items()
        }
        before_step(owners)
        tokens = torch.cat([sequences[i][each] for i, each in own.items()]).int()
        logits = recorded.logits(recorded.hidden_states(tokens, positions, layers, states))
        for i, part in zip(own, logits.split(queries), strict=True):
            results[i].append(part)
    return list(map(torch.cat, results))


def requests_on(device):
    return sequences_of(*map(sum, zip(*STEPS, strict=True)), device=device)


@torch.no_grad()
def assert_serves(recorded, trainer):
    sequences = requests_on(trainer.device)
    for logits, each in zip(served_logits(recorded, sequences), sequences, strict=True):
        assert_same(logits, trainer(input_ids=each[None]).logits[0])


@pytest.mark.parametrize("name", [*DECODERS.split(), *HYBRIDS])
def test_a_stored_decoder_is_served_with_the_trainers_logits(device, tmp_path, name):
    decoder, _ = loaded(saved(tmp_path, name), device)
    if name in BY_HAND:
        with pytest.raises(Unsuited, match="attention by hand"):
            programs.record(decoder, LONGEST)
    else:
        assert_serves(programs.record(decoder, LONGEST), trainer_of(tmp_path, device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_other_types(device, tmp_path, dtype):
    decoder, _ = loaded(saved(tmp_path, "qwen2", head_dim=16), device, dtype=dtype)
    assert_serves(programs.record(decoder, LONGEST), trainer_of(tmp_path, device, dtype))


def functions_of(player):
    return [getattr(function, "__name__", "") for function, *_ in player._steps]


def test_a_layer_takes_five_calls_for_a_few_tokens_and_ten_for_many(tmp_path):
    counts = []
    for layers in 2, 3:
        decoder, _ = loaded(saved(tmp_path, "qwen3", num_hidden_layers=layers))
        recorded = programs.record(decoder, LONGEST)
        counts.append([len(functions_of(each)) for each in recorded[:2]])
    assert [b - a for a, b in zip(*counts, strict=True)] == [5, 10]


@pytest.mark.parametrize("format", ["fp8", "fp4"])
def test_quantised_weights(device, tmp_path, format):
    model = tiny("llama", intermediate_size=128, tie_word_embeddings=True)
    sgemm_bi.quantize_model(model, format, 64).save_pretrained(tmp_path)
    decoder, weights = loaded(tmp_path, device)
    assert_serves(programs.record(decoder, LONGEST), trainer_of(tmp_path, device))
    name = "model.layers.0.mlp.up_proj"
    with pytest.raises(ValueError, match="layout differs"):
        weights.load([(f"{name}.layout", torch.tensor([9, 64, 64, 0]))])
    with pytest.raises(ValueError, match="no weight of the served model"):
        weights.load([(f"{name}.weight", torch.zeros(128, 64))])


@pytest.mark.parametrize("name", ["gemma3_text", "qwen3_moe", "gpt2"])
def test_new_weights_need_no_new_recording(device, tmp_path, name):
    decoder, weights = loaded(saved(tmp_path, name), device)
    recorded, trainer = programs.record(decoder, LONGEST), trainer_of(tmp_path, device)
    for each in trainer.named_parameters():
        each[1].data.mul_(1.25)
        weights.load([each])
    assert_serves(recorded, trainer)


def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path):
    tensors = stored(saved(tmp_path, "mixtral", tie_word_embeddings=True))
    expert = next(name for name in tensors if "experts.3" in name)
    embedding = tensors["model.embed_tokens.weight"]
    for changed, message in (
        ({name: each for name, each in tensors.items() if name != expert}, "lacks .*experts"),
        (tensors | {expert: tensors[expert][1:]}, "but the model needs"),
        (tensors | {expert.replace(".3.", ".4."): tensors[expert]}, "beyond the model's 4 experts"),
        (tensors | {"lm_head.weight": embedding + 1}, "tie_word_embeddings"),
    ):
        with pytest.raises(ValueError, match=message):
            loaded(tmp_path, tensors=changed)
    _, weights = loaded(tmp_path, tensors=tensors | {"lm_head.weight": embedding, "old": embedding})
    assert weights.load([("old", embedding)]) == set()
    with pytest.raises(ValueError, match="new is no weight"):
        weights.load([("new", embedding)])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}),
        ("llama4_text", {"attention_chunk_size": 256}),
        ("llama4_text", {"attention_chunk_size": 512, "floor_scale": 257}),
    ],
)
def test_a_model_that_changes_with_the_length_is_served_up_to_there(tmp_path, name, settings):
    decoder, _ = loaded(saved(tmp_path, name, **settings), longest=256)
    assert_serves(programs.record(decoder, 256), trainer_of(tmp_path))
    with pytest.raises(ValueError, match=r"max_model_len is 257, but .* beyond 256"):
        loaded(tmp_path, longest=257)


def test_recurrent_layers_are_refused(tmp_path):
    with pytest.raises(sgemm_bi.UncoveredError, match="model::recurrence"):
        loaded(saved(tmp_path, "mamba"))


def saved_adapter(folder, name, **settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = peft.LoraConfig(**{"init_lora_weights": False} | settings)
    model = peft.get_peft_model(model, config)
    for each in model.parameters():
        each.data.mul_(1.001)  # as training does, it leaves them beyond bfloat16
    model.save_pretrained(folder / name)
    return folder / name


def with_slots(decoder, count):
    layers = lora.adaptable(decoder.model, None)
    sizes, like = lora.sizes_of(layers, decoder.shards), torch.empty(0, device=decoder.model.device)
    return decoder._replace(slots=lora.Slots(layers, sizes, count, 8, 128, like))


@torch.no_grad()
def assert_serves_adapters(decoder, folder):
    """The last request has no adapter."""
    decoder, device = with_slots(decoder, 2), decoder.model.device
    recorded, trainer = programs.record(decoder, LONGEST), trainer_of(folder, device)
    sequences = requests_on(device)
    expected = [trainer(input_ids=sequences[2][None]).logits[0]]
    for slot, name in reversed(list(enumerate("ab"))):
        decoder.slots.fill(slot, lora.read_adapter(folder / name, 8))
        adapted = peft.PeftModel.from_pretrained(trainer_of(folder, device), folder / name)
        expected.insert(0, adapted(input_ids=sequences[slot][None]).logits[0])

    def select(owners):
        decoder.slots.of_tokens[: len(owners)] = torch.tensor(owners)

    for logits, each in zip(served_logits(recorded, sequences, select), expected, strict=True):
        assert_same(logits, each)


def save_adapters(folder, some):
    saved_adapter(folder, "a", r=8, lora_alpha=3, target_modules="all-linear", use_rslora=True)
    patterns = {"rank_pattern": {some[0]: 5}, "alpha_pattern": {some[1]: 7}}
    saved_adapter(folder, "b", r=3, target_modules=some, **patterns)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize(
    ("name", "some"), [("qwen3", ["q_proj", "down_proj"]), ("gpt2", ["c_attn", "c_fc"])]
)
def test_each_request_has_the_bits_of_its_own_adapter(device, tmp_path, name, some):
    save_adapters(saved(tmp_path, name), some)
    assert_serves_adapters(loaded(tmp_path, device)[0], tmp_path)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
        ({"r": 9}, "max_lora_rank is 8"),
        ({"target_modules": ["embed_tokens"]}, "only linear layers"),
    ],
)
def test_an_adapter_that_is_not_covered_is_refused(tmp_path, settings, message):
    with sgemm_bi.set_batch_invariant_mode(False):
        folder = saved_adapter(saved(tmp_path, "llama"), "a", **settings)
    with pytest.raises(ValueError, match=message):
        lora.read_adapter(folder, 8)


def test_an_adapters_settings_may_have_a_byte_order_mark(tmp_path):
    path = saved_adapter(saved(tmp_path, "llama"), "a", lora_alpha=4) / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text())), encoding="utf-8-sig")
    assert {each.scaling for each in lora.read_adapter(path.parent, 8).values()} == {0.5}


SHARED_OUT = "qwen3_5_text qwen3 gpt2 gpt_oss mixtral olmo2 bloom llama4_text deepseek_v3 quantised"


def serve_on_a_rank(rank, size, folder):
    store = f"file://{folder}/store"
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=size)
    torch.set_num_threads(1)

    def gather(x):
        parts = [torch.empty_like(x) for _ in range(size)]
        torch.distributed.all_gather(parts, x.contiguous())
        return torch.cat(parts, -1)

    with sgemm_bi.set_batch_invariant_mode():
        for name in SHARED_OUT.split():
            decoder, _ = loaded(folder / name, shards=Shards(rank, size, gather))
            recorded, trainer = programs.record(decoder, LONGEST), trainer_of(folder / name)
            assert_serves(recorded, trainer)
            own, whole = (
                sum(each.nbytes for key, each in model.state_dict().items() if ".1." in key)
                for model in (decoder.model, trainer)
            )
            assert own < 1.25 * whole / size, name
        decoder, _ = loaded(folder / "qwen3", shards=Shards(rank, size, gather))
        few = functions_of(programs.record(decoder, LONGEST).few)
        # With two KV heads on four ranks, k and v are gathered too.
        assert few.count("gather") == few.count(attend_served.__name__) * {2: 4, 4: 6}[size]
        assert_serves_adapters(decoder, folder / "qwen3")


@pytest.mark.parametrize("size", [2, 4])
def test_several_ranks_have_the_bits_of_one(tmp_path, size):
    with sgemm_bi.set_batch_invariant_mode(False):
        for name in SHARED_OUT.split()[:-1]:
            saved(tmp_path / name, name, vocab_size=128)
        save_adapters(tmp_path / "qwen3", ["q_proj", "down_proj"])
        sgemm_bi.quantize_model(tiny("qwen2"), "fp8").save_pretrained(tmp_path / "quantised")
        run_ranks(serve_on_a_rank, size, size, tmp_path)
