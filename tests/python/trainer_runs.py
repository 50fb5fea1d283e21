"""Short runs of each trainer on a tiny model. As a script, it is what an audit replays."""

import json
import os
import random
import sys
import warnings
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import datasets
import sgemm_bi
import tokenizers
import torch
import transformers
from trl import (
    DPOConfig,
    DPOTrainer,
    GRPOConfig,
    GRPOTrainer,
    RLOOConfig,
    RLOOTrainer,
    SFTConfig,
    SFTTrainer,
)

KINDS = {
    "plain": (transformers.Trainer, transformers.TrainingArguments),
    "sft": (SFTTrainer, SFTConfig),
    "dpo": (DPOTrainer, DPOConfig),
    "grpo": (GRPOTrainer, GRPOConfig),
    "rloo": (RLOOTrainer, RLOOConfig),
}
WORDS, GLOBAL_BATCH, UNIT_TOKENS = 61, 12, 40  # no number of ranks divides the vocabulary

datasets.disable_progress_bars()
transformers.logging.disable_progress_bar()


def tokenizer():
    words = ["<pad>", "<eos>", *(f"w{each}" for each in range(2, WORDS))]
    model = tokenizers.models.WordLevel(dict(zip(words, range(WORDS), strict=True)), "<pad>")
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<eos>"
    )


def save_model(folder, kind="qwen3", dtype=torch.float32, **settings):
    """Call it in the mode, so that its weights are the same everywhere."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "head_dim": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": True}
    tokens = {"vocab_size": WORDS, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **sizes | heads | tokens | settings)
    transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def examples(kind, count=29):
    """Two whole batches and a short one, of mixed lengths."""
    draw = random.Random(1)

    def text(least, most):
        return "".join(f" w{draw.randrange(2, WORDS)}" for _ in range(draw.randint(least, most)))

    makers = {
        "plain": lambda: {"input_ids": tokenizer().encode(text(2, 20))},
        "sft": lambda: {"prompt": text(1, 8), "completion": text(1, 12)},
        "dpo": lambda: {"prompt": text(1, 5), "chosen": text(1, 6), "rejected": text(1, 6)},
    }
    make = makers.get(kind, lambda: {"prompt": text(1, 6)})
    return datasets.Dataset.from_list([make() for _ in range(count)])


def even_words(completion_ids, **_):
    return [sum(token % 2 == 0 for token in each) / len(each) for each in completion_ids]


def make(kind, model, folder, batch, device="cpu", lora=False, given=None, **settings):
    """A stock trainer. `batch` is for each device, and `given` goes to its constructor."""
    trainer_class, config_class = KINDS[kind]
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    usual = {
        "per_device_train_batch_size": batch,
        "gradient_accumulation_steps": GLOBAL_BATCH // batch // ranks,
        "max_steps": 4,
        "learning_rate": 1e-2,
        "max_grad_norm": 0.05,
        "weight_decay": 0.1,
        "bf16": True,
        "gradient_checkpointing": False,
        "use_cpu": device == "cpu",
        "ddp_backend": "gloo" if "WORLD_SIZE" in os.environ else None,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    arguments = {"train_dataset": examples(kind), "processing_class": tokenizer()}
    if kind in ("grpo", "rloo"):
        usual |= {"num_generations": 4, "max_completion_length": 6, "temperature": 0.8}
        arguments["reward_funcs"] = even_words
    if kind == "plain":
        arguments["data_collator"] = transformers.DataCollatorForLanguageModeling(
            tokenizer(), False
        )
    if isinstance(model, str):
        model = transformers.AutoModelForCausalLM.from_pretrained(model)
    if lora:
        import peft

        torch.manual_seed(1)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", r=3)
        model = peft.get_peft_model(model, config)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        args = config_class(str(folder), **usual | settings)
    trainer = trainer_class(model=model, args=args, **arguments | (given or {}))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def weights_of(trainer):
    return trainer.model.state_dict()


def run(*arguments, resume=None, record=None, unit_tokens=UNIT_TOKENS, fp8=False, **settings):
    """The digest of the weights that a prepared trainer ends with."""
    trainer = make(*arguments, **settings)
    sgemm_bi.prepare_trainer(trainer, unit_tokens=unit_tokens, record=record, fp8=fp8)
    trainer.train(resume and str(resume))
    return sgemm_bi.digest(weights_of(trainer))


def join(rank, ranks, rendezvous, backend):
    """As a launcher would leave a process. Its local rank names the GPU, which they share."""
    place = {"RANK": rank, "LOCAL_RANK": 0, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    os.environ.update({name: str(each) for name, each in place.items()}, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    if backend == "gloo":  # or a device mesh would pick NCCL
        backend = "cpu:gloo,cuda:gloo"
    torch.distributed.init_process_group(
        backend, f"file://{rendezvous}", rank=rank, world_size=ranks
    )


if __name__ == "__main__":
    with sgemm_bi.set_batch_invariant_mode():
        run(*sys.argv[1:4], 2, **json.loads(sys.argv[4]))
    Path(sys.argv[3], "ended").touch()
