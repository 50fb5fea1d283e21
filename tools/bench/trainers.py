"""Whole steps of transformers' and TRL's trainers on Qwen3-0.6B's shape, with random weights."""

from __future__ import annotations

import gc
import itertools
import os
import random
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import sgemm_bi
import torch
import transformers

from .models import DENSE, without_cudnn
from .timer import Case, Options, Suite, mode

CONFIG, UNIT_TOKENS = DENSE["Qwen3-0.6B"], 4096
# The first epoch warms up. All have the same batches, so cuDNN has its plans by then.
BATCH, STEPS, EPOCHS = 32, 4, 3
PROMPTS, ANSWERS, NEW = 8, 8, 256


class _Clock:
    """Times steps. Between them it calls `pause`."""

    def __init__(self, pause: Callable[[], object] = tuple) -> None:
        self.spans: list[float] = []
        self._pause, self._start = pause, time.perf_counter()

    def on_step_end(self) -> None:
        torch.cuda.synchronize()
        self.spans.append(time.perf_counter() - self._start)
        self._pause()
        self._start = time.perf_counter()

    def seconds(self, period: int) -> float:
        """Of a step: the mean over a period's steps of each one's least, after the first period."""
        return statistics.mean(min(self.spans[period + each :: period]) for each in range(period))


def _in_turns(runs: dict[str, Callable[[_Clock], object]]) -> dict[str, _Clock]:
    """The host's speed drifts by more than these differ, so they take turns on one core."""
    core = max(os.sched_getaffinity(0))
    batons = [threading.Semaphore(not place) for place in range(len(runs))]

    def work(place: int, run: Callable[[_Clock], object]) -> _Clock:
        own, following = batons[place], batons[(place + 1) % len(runs)]

        def pause() -> None:
            os.sched_setaffinity(0, {core})  # of this thread, once its kernels are compiled
            following.release()
            own.acquire()

        own.acquire()
        try:
            run(clock := _Clock(pause))
        finally:
            following.release(1 << 20)  # so that none waits for one that has ended
        return clock

    with mode(), ThreadPoolExecutor(len(runs)) as threads:
        return dict(zip(runs, threads.map(work, itertools.count(), runs.values()), strict=True))


def _model(dtype: torch.dtype) -> Any:
    gc.collect()
    torch.cuda.empty_cache()
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=dtype)


def _tokenizer() -> Any:
    import tokenizers

    words = {f"w{each}": each for each in range(CONFIG.vocab_size)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="w0", eos_token="w1"
    )


def _sequences() -> list[list[int]]:
    """Log-normal lengths, with a median of 400 and at most 2,048."""
    draw = random.Random(0)
    lengths = (min(int(400 * draw.lognormvariate(0, 0.8)) + 2, 2048) for _ in range(BATCH * STEPS))
    return [draw.choices(range(2, CONFIG.vocab_size), k=each) for each in lengths]


def _train(
    clock: _Clock,
    kinds: tuple[Any, Any],
    dtype: torch.dtype,
    ours: str,
    given: dict[str, Any],
    **settings: Any,
) -> _Clock:
    """`ours` is "", "prepared" or "recorded"."""
    quiet = {
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "logging_strategy": "no",
    }
    with tempfile.TemporaryDirectory() as folder:
        args = kinds[1](folder, bf16=True, gradient_checkpointing=False, **quiet | settings)
        trainer = kinds[0](model=_model(dtype), args=args, **given)
        trainer.remove_callback(transformers.PrinterCallback)
        if ours:
            sgemm_bi.prepare_trainer(
                trainer, record=f"{folder}/record" if ours == "recorded" else None
            )
        stock = trainer.callback_handler.on_step_end

        def on_step_end(*arguments: Any) -> Any:
            """After all callbacks, so that a step includes its record."""
            control = stock(*arguments)
            clock.on_step_end()
            return control

        trainer.callback_handler.on_step_end = on_step_end
        trainer.train()
    return clock


def _plain_loop(clock: _Clock, sequences: list[list[int]], dtype: torch.dtype, epochs: int) -> None:
    """On the prepared trainer's units, which are on the GPU. Autograd sums the gradients."""
    from sgemm_bi.transformers.trainers.units import cut

    collate, steps = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True), []
    for first in range(0, len(sequences), BATCH):
        batch = sequences[first : first + BATCH]
        spans = cut(list(map(len, batch)), UNIT_TOKENS, True)
        units = (collate([{"input_ids": batch[each]} for each in span]) for span in spans)
        steps.append([transformers.BatchEncoding(each).to("cuda") for each in units])
    model = sgemm_bi.prepare_model(_model(dtype)).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    for step in steps * epochs:
        for unit in step:
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(**unit, use_cache=False).loss / len(step)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.on_step_end()


def _sft(name: str, dtype: torch.dtype, baselines: bool) -> Iterator[Case]:
    import datasets
    import trl

    sequences, tokenizer = _sequences(), _tokenizer()
    by_length = [
        row
        for i in range(0, len(sequences), BATCH)
        for row in sorted(sequences[i : i + BATCH], key=len)
    ]
    kinds = {
        "Trainer": (transformers.Trainer, transformers.TrainingArguments),
        "SFTTrainer": (trl.SFTTrainer, trl.SFTConfig),
    }

    def train(trainer: str, ours: str, clock: _Clock, rows: Any = sequences, **more: Any) -> _Clock:
        given = {
            "train_dataset": datasets.Dataset.from_dict({"input_ids": rows}),
            "processing_class": tokenizer,
        }
        if trainer == "Trainer":
            given["data_collator"] = transformers.DataCollatorForLanguageModeling(tokenizer, False)
        else:
            more["max_length"] = None
        split = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": BATCH // 8}
        order = {
            "num_train_epochs": EPOCHS + 2 * bool(ours),
            "train_sampling_strategy": "sequential",
        }
        return _train(clock, kinds[trainer], dtype, ours, given, **split | order | more)

    runs: dict[str, Callable[[_Clock], object]] = {
        each: partial(train, each, "prepared") for each in kinds
    }
    runs["recorded"] = partial(train, "SFTTrainer", "recorded")
    runs["loop"] = partial(_plain_loop, sequences=sequences, dtype=dtype, epochs=EPOCHS + 2)
    ours = {each: clock.seconds(STEPS) for each, clock in _in_turns(runs).items()}
    yield Case(
        f"{name}: with a record", "wall", ours["recorded"], {"no record": ours["SFTTrainer"]}
    )
    for trainer in kinds:
        ways: dict[str, dict[str, Any]] = {"stock": {}, "stock sorted": {"rows": by_length}}
        ways |= {"stock without padding": {"padding_free": True}} if trainer == "SFTTrainer" else {}
        way, best = [*ways.items()][-1]
        ways[f"{way}, with Liger"] = best | {"use_liger_kernel": True}
        stock = {
            way: train(trainer, "", _Clock(), **more).seconds(STEPS)
            for way, more in ways.items()
            if baselines
        }
        facts = {"tokens": sum(map(len, sequences)) / STEPS, "loop_us": 1e6 * ours["loop"]}
        yield Case(f"{name}: {trainer}", "wall", ours[trainer], stock, facts)


def _reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    return [sum(each) % 7 for each in completion_ids]


def _grpo(name: str, dtype: torch.dtype, baselines: bool) -> Iterator[Case]:
    import datasets
    import trl

    draw = random.Random(0)
    prompts = [
        " ".join(f"w{draw.randrange(2, 9999)}" for _ in range(draw.randint(64, 128)))
        for _ in range(PROMPTS)
    ]
    given = {
        "train_dataset": datasets.Dataset.from_dict({"prompt": prompts}),
        "processing_class": _tokenizer(),
        "reward_funcs": _reward,
    }
    settings = {
        "per_device_train_batch_size": 16,
        "gradient_accumulation_steps": PROMPTS * ANSWERS // 16,
        "num_generations": ANSWERS,
        "max_completion_length": NEW,
        "generation_kwargs": {"use_cache": True},  # or stock would generate without its cache here
    }

    def seconds(ours: str, steps: int) -> float:
        """cuDNN would make a plan for every length of the cache."""
        with mode() if ours else without_cudnn():
            kinds = trl.GRPOTrainer, trl.GRPOConfig
            return _train(_Clock(), kinds, dtype, ours, given, max_steps=steps, **settings).seconds(
                1
            )

    yield Case(name, "wall", seconds("prepared", 4), {"stock": seconds("", 3)} if baselines else {})


def trainers(options: Options) -> Iterator[Case]:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    for kind, cases in ("SFT", _sft), ("GRPO", _grpo):
        for weights, dtype in ("bf16", torch.bfloat16), ("f32", torch.float32):
            if options.wants(name := f"{kind}, {weights} weights"):
                yield from cases(name, dtype, options.baselines)


SUITES: dict[str, Suite] = {"trainers": trainers}
