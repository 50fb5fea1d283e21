"""prepare_trainer in one process. test_trainers_on_ranks.py has several."""

import copy
import json
import random
import runpy
import sys
from pathlib import Path

import pytest
import sgemm_bi
import torch
import trainer_runs as runs
import transformers
from sgemm_bi.transformers.trainers.units import cut
from support import assert_same
from trainer_runs import GLOBAL_BATCH, KINDS, make, run

ONLINE = "grpo", "rloo"


@pytest.fixture(scope="module", autouse=True)
def saved(tmp_path_factory):
    with sgemm_bi.set_batch_invariant_mode():
        yield runs.save_model(tmp_path_factory.mktemp("model"), attention_dropout=0.1)


@pytest.fixture
def clean_state():
    """The mode stays on for the whole file."""


def losses(trainer):
    return [{**each, "step_time": 0} for each in trainer.state.log_history if "loss" in each]


def test_units_hold_at_most_so_many_tokens():
    assert cut([3, 4, 9, 1, 1, 5], 7, True) == [range(2), range(2, 3), range(3, 6)]
    assert cut([3, 4, 9, 1, 1, 5], 7, False) == [
        range(1),
        range(1, 2),
        range(2, 3),
        range(3, 5),
        range(5, 6),
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_one_digest_for_any_split_with_evaluation_and_after_resuming(kind, saved, tmp_path, device):
    whole = sgemm_bi.prepare_trainer(make(kind, saved, tmp_path, GLOBAL_BATCH), unit_tokens=40)
    whole.train()
    expected = sgemm_bi.digest(runs.weights_of(whole))
    evaluating = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 4}
    saving = {"save_strategy": "steps", "save_steps": 1, "gradient_checkpointing": True}
    given = {"eval_dataset": runs.examples(kind, 4)}
    split = make(kind, saved, tmp_path, 2, device, given=given, **evaluating | saving)
    sgemm_bi.prepare_trainer(split, unit_tokens=40).train()
    assert sgemm_bi.digest(runs.weights_of(split)) == expected
    assert losses(split) == losses(whole)
    for step in (1, 3) if kind != "rloo" else (3,):
        assert (
            run(kind, saved, tmp_path, 3, device, resume=tmp_path / f"checkpoint-{step}")
            == expected
        )
    assert run(kind, saved, tmp_path, 2, device, seed=1, max_steps=1) != expected


VARIANTS = {
    "LoRA": ("sft", {"lora": True}),
    "packing": ("sft", {"packing": True, "max_length": 16, "loss_type": "dft"}),
    "float16": ("sft", {"bf16": False, "fp16": True, "optim": "adamw_torch"}),
    "by length, in workers": (
        "plain",
        {"train_sampling_strategy": "group_by_length", "dataloader_num_workers": 1},
    ),
    "precomputed": ("dpo", {"precompute_ref_log_probs": True, "use_weighting": True}),
    "a moving reference": ("dpo", {"sync_ref_model": True, "ref_model_sync_steps": 1}),
    "off policy": (
        "grpo",
        {"generation_batch_size": 24, "num_iterations": 2, "beta": 0.1, "lora": True},
    ),
    "small generations": ("grpo", {"generation_batch_size": 4, "loss_type": "grpo", "top_k": 9}),
}


@pytest.mark.parametrize(("kind", "settings"), VARIANTS.values(), ids=VARIANTS)
def test_other_settings_have_one_digest_too(kind, settings, saved, tmp_path, device):
    settings = settings | {"max_steps": 3}
    expected = run(kind, saved, tmp_path, 4, save_strategy="steps", save_steps=1, **settings)
    assert run(kind, saved, tmp_path, 1, device, **settings) == expected
    assert (
        run(kind, saved, tmp_path, 2, device, resume=tmp_path / "checkpoint-1", **settings)
        == expected
    )


def test_a_stream_resumes_in_its_second_epoch(saved, tmp_path):
    given = {
        "train_dataset": runs.examples("plain", 20).to_iterable_dataset().shuffle(0, buffer_size=5)
    }
    expected = run("plain", saved, tmp_path, 4, given=given, save_strategy="steps", save_steps=3)
    assert (
        run("plain", saved, tmp_path, 2, given=given, resume=tmp_path / "checkpoint-3") == expected
    )


def test_experts_resume(tmp_path):
    model = runs.save_model(tmp_path / "model", "mixtral", num_local_experts=3)
    with pytest.raises(ValueError, match="router_aux_loss_coef=0"):
        run("sft", model, tmp_path, 4)
    settings = {"router_aux_loss_coef": 0, "max_steps": 2}
    expected = run("sft", model, tmp_path, 4, save_strategy="steps", save_steps=1, **settings)
    assert run("sft", model, tmp_path, 2, resume=tmp_path / "checkpoint-1", **settings) == expected


class Gradients(transformers.TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.found = torch.cat([each.grad.flatten().double() for each in model.parameters()])


def compare_with_stock(build):
    """One step in float32, beside the stock trainer on one batch in float64, outside the mode."""
    found = []
    for is_ours in True, False:
        with sgemm_bi.set_batch_invariant_mode(is_ours):
            trainer, gradients = build(torch.float32 if is_ours else torch.float64), Gradients()
            trainer.add_callback(gradients)
            (sgemm_bi.prepare_trainer(trainer, unit_tokens=30) if is_ours else trainer).train()
            found.append((trainer.state.log_history[0], gradients.found))
    (ours, our_gradients), (stock, stock_gradients) = found
    assert (our_gradients - stock_gradients).norm() < 1e-4 * stock_gradients.norm()
    for name in "loss", "grad_norm":
        assert ours[name] == pytest.approx(stock[name], 1e-4, 1e-6)
    return ours, stock


ONE_STEP = {"max_steps": 1, "bf16": False}
LOSSES = [
    ("plain", {}),
    ("plain", {"label_smoothing_factor": 0.1}),
    ("sft", {}),
    ("sft", {"packing": True, "max_length": 24}),
    ("dpo", {"loss_type": ["ipo", "apo_zero"], "use_weighting": True}),
    ("grpo", {}),
    ("grpo", {"loss_type": "dr_grpo", "beta": 0.1}),
    ("grpo", {"generation_batch_size": 4, "mask_truncated_completions": True}),
    ("rloo", {}),
]


@pytest.mark.parametrize(("kind", "settings"), LOSSES)
def test_the_loss_is_the_stock_trainers(kind, settings, saved, tmp_path):
    def build(dtype):
        load = transformers.AutoModelForCausalLM.from_pretrained
        given = {"train_dataset": runs.examples(kind, 3 if kind in ONLINE else GLOBAL_BATCH)}
        batch = settings.get("generation_batch_size", GLOBAL_BATCH)
        more = {"shuffle_dataset": False} if kind in ONLINE else {}
        model = load(saved, dtype=dtype, attention_dropout=0.0)
        trainer = make(kind, model, tmp_path, batch, given=given, **ONE_STEP | settings | more)
        if kind in ONLINE:  # both get the same completions
            draw = random.Random(0)

            def complete(prompts, *_):
                rows = [
                    [*draw.choices(range(2, 61), k=draw.randint(1, 5)), draw.choice([1, 1, 5])]
                    for _ in prompts
                ]
                return (rows, None, None) if kind == "grpo" else rows

            trainer._generate_single_turn = complete
        return trainer

    ours, stock = compare_with_stock(build)
    if "packing" not in settings:  # where TRL counts padding
        assert ours.get("num_tokens") == stock.get("num_tokens")
    for name in {"entropy", "logits/chosen", "logps/chosen"} & set(stock):
        assert ours[name] == pytest.approx(stock[name], 1e-3, 1e-2 * (name == "logits/chosen"))


@pytest.mark.parametrize("task", ["SequenceClassification", "TokenClassification"])
def test_a_mean_over_examples_or_tokens_is_over_the_global_batch(task, tmp_path):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = transformers.BertConfig(
        vocab_size=61, **sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    model, by_token = getattr(transformers, f"BertFor{task}")(config), task.startswith("Token")
    data = runs.examples("plain", GLOBAL_BATCH).map(
        lambda row: {
            "labels": [each % 2 for each in row["input_ids"]]
            if by_token
            else len(row["input_ids"]) % 2
        }
    )
    collator = (
        transformers.DataCollatorForTokenClassification(runs.tokenizer()) if by_token else None
    )
    given = {"train_dataset": data, "data_collator": collator}
    compare_with_stock(
        lambda dtype: make(
            "plain", copy.deepcopy(model).to(dtype), tmp_path, 12, given=given, **ONE_STEP
        )
    )


@pytest.mark.parametrize("lora", [False, True])
def test_the_trainer_scores_tokens_as_they_were_drawn(saved, tmp_path, device, lora, monkeypatch):
    drawn, draw, scored = {}, sgemm_bi.Sampler.draw, []

    def noting(sampler, sequences, logits):
        tokens = draw(sampler, sequences, logits)
        scores = sgemm_bi.token_log_probs(logits, tokens, sampler.temperature)
        for row, token, score in zip(sequences.tolist(), tokens.tolist(), scores, strict=True):
            drawn[(trainer.state.global_step, *filter(None, row), token)] = score
        return tokens

    def comparing(module, args, kwargs, output):
        for row, wanted, scores in zip(
            kwargs["input_ids"].tolist(), output.label_mask, output.log_probs, strict=True
        ):
            for place in wanted.nonzero()[:, 0].tolist():
                if 0 not in row[next(i for i, each in enumerate(row) if each) : place + 2]:
                    key = trainer.state.global_step, *filter(None, row[: place + 2])
                    assert_same(scores[place], drawn[key])
                    scored.append(key)

    monkeypatch.setattr(sgemm_bi.Sampler, "draw", noting)
    trainer = sgemm_bi.prepare_trainer(make("grpo", saved, tmp_path, 2, device, lora, max_steps=2))
    stock = trainer.compute_loss

    def compute_loss(*args, **kwargs):
        with trainer.model.register_forward_hook(comparing, with_kwargs=True):
            return stock(*args, **kwargs)

    trainer.compute_loss = compute_loss
    trainer.train()
    assert len(scored) > 100


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("plain", {"neftune_noise_alpha": 5}),
        ("plain", {"auto_find_batch_size": True}),
        ("dpo", {"loss_type": ["sigmoid", "aot"]}),
        ("grpo", {"loss_type": "bnpo"}),
        ("grpo", {"top_entropy_quantile": 0.2}),
        ("grpo", {"generation_kwargs": {"typical_p": 0.5}}),
        ("rloo", {"repetition_penalty": 1.1}),
    ],
)
def test_a_setting_that_depends_on_the_split_is_named(kind, settings, saved, tmp_path):
    trainer = make(kind, saved, tmp_path, 4, **settings)
    with pytest.raises(ValueError, match=f"refuses .*{next(iter(settings))}"):
        sgemm_bi.prepare_trainer(trainer)
    assert type(trainer) is KINDS[kind][0]


def test_bad_input_is_named(saved, tmp_path):
    trainer = make("plain", saved, tmp_path, 4, max_steps=1, save_strategy="steps", save_steps=1)
    with sgemm_bi.set_batch_invariant_mode(False), pytest.raises(RuntimeError, match="only inside"):
        sgemm_bi.prepare_trainer(trainer)
    with pytest.raises(ValueError, match="unit_tokens is 0"):
        sgemm_bi.prepare_trainer(trainer, unit_tokens=0)
    with pytest.raises(ValueError, match="is a Qwen3ForCausalLM"):
        sgemm_bi.prepare_trainer(trainer.model)
    with pytest.raises(ValueError, match="batch statistics of 0"):
        run("plain", torch.nn.Sequential(torch.nn.BatchNorm1d(2)), tmp_path, 4)
    with pytest.raises(ValueError, match="do not fill a batch of 3"):
        run("grpo", saved, tmp_path, 4, given={"train_dataset": runs.examples("grpo", 2)})
    assert sgemm_bi.prepare_trainer(trainer) is trainer
    with pytest.raises(ValueError, match="prepared already"):
        sgemm_bi.prepare_trainer(trainer)
    with sgemm_bi.set_batch_invariant_mode(False), pytest.raises(RuntimeError, match="only inside"):
        trainer.train()

    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with (
        trainer.model.register_forward_pre_hook(full),
        pytest.raises(torch.OutOfMemoryError, match="unit_tokens, which is 4096"),
    ):
        trainer.train()
    trainer.train()
    assert json.loads((tmp_path / "checkpoint-1/config.json").read_text())["architectures"] == [
        "Qwen3ForCausalLM"
    ]
    (tmp_path / "checkpoint-1/optimizer.pt").unlink()
    with pytest.raises(ValueError, match=r"has no optimizer\.pt"):
        trainer.train(True)


def test_several_visible_gpus_and_a_model_init_change_nothing(saved, tmp_path):
    expected = run("plain", saved, tmp_path, 4, max_steps=1)
    given = {"model_init": lambda: transformers.AutoModelForCausalLM.from_pretrained(saved)}
    trainer = make("plain", None, tmp_path, 4, max_steps=1, given=given)
    trainer.args._n_gpu, trainer._train_batch_size = 2, 8
    sgemm_bi.prepare_trainer(trainer, unit_tokens=runs.UNIT_TOKENS).train()
    assert trainer.model_wrapped is trainer.model
    assert sgemm_bi.digest(runs.weights_of(trainer)) == expected


def test_a_prepared_trainer_evaluates_as_the_stock_one(saved, tmp_path):
    given = {"eval_dataset": runs.examples("sft", 7)}
    stock = make("sft", saved, tmp_path, 4, given=given, bf16=False).evaluate()
    ours = sgemm_bi.prepare_trainer(
        make("sft", saved, tmp_path, 4, given=given, bf16=False)
    ).evaluate()
    for name in "eval_loss", "eval_entropy", "eval_mean_token_accuracy":
        assert ours[name] == pytest.approx(stock[name], 1e-5)


def test_the_grpo_example(tmp_path, monkeypatch, capsys):
    tokenizer = runs.tokenizer()
    tokenizer.chat_template = "w2 {{ messages[0].content }}"
    tokenizer.save_pretrained(runs.save_model(tmp_path))
    options = ["--model", str(tmp_path), "--steps", "2", "--tokens", "4", "--output", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["grpo.py", *options])
    runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/grpo.py"), run_name="__main__")
    assert len(capsys.readouterr().out.splitlines()[-1]) == 64
    assert len((tmp_path / "record/steps.jsonl").read_text().splitlines()) == 3


def test_a_subclass_gets_the_entropys_gradient(saved, tmp_path):
    def build(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            saved, dtype=dtype, attention_dropout=0.0
        )
        trainer = make(
            "sft",
            model,
            tmp_path,
            12,
            given={"train_dataset": runs.examples("sft", 12)},
            **ONE_STEP,
        )

        class Bonus(type(trainer)):
            def compute_loss(self, model, inputs, num_items_in_batch):
                return model(**inputs, fused_lm_head=True).entropy.sum() / num_items_in_batch

        trainer.__class__ = Bonus
        return trainer

    compare_with_stock(build)


def test_images_with_random_transforms_have_one_digest(tmp_path, device):
    class Images(torch.utils.data.Dataset):
        def __len__(self):
            return 20

        def __getitem__(self, index):
            return {"pixel_values": torch.randn(3, 32, 32) + random.random(), "labels": index % 2}

    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes))
    given = {"train_dataset": Images(), "data_collator": transformers.default_data_collator}
    found = {
        run(
            "plain",
            copy.deepcopy(model),
            tmp_path,
            *split,
            given=given,
            unit_tokens=20,
            max_steps=3,
        )
        for split in ((12, "cpu"), (2, device))
    }
    assert len(found) == 1


def test_a_collators_own_seed_does_not_depend_on_where_the_run_began(tmp_path):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    model, tokenizer = (
        transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=61, **sizes)),
        runs.tokenizer(),
    )
    tokenizer.mask_token = "w2"

    def train(**settings):
        given = {"data_collator": transformers.DataCollatorForLanguageModeling(tokenizer, seed=3)}
        return run("plain", copy.deepcopy(model), tmp_path, 4, given=given, max_steps=2, **settings)

    assert train(save_strategy="steps", save_steps=1) == train(resume=tmp_path / "checkpoint-1")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemma2", {"final_logit_softcapping": 0.2}),
        ("bloom", {}),
    ],
    ids=["a soft cap", "no positions"],
)
def test_other_models_have_trls_scores(kind, settings, tmp_path):
    folder = runs.save_model(tmp_path / "model", kind, **settings)

    def build(dtype):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        return make(
            "sft",
            model,
            tmp_path,
            12,
            given={"train_dataset": runs.examples("sft", 12)},
            **ONE_STEP,
        )

    compare_with_stock(build)
