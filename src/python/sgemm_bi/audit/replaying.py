"""Runs a training script on one device, from a checkpoint, and compares its steps with a record."""

from __future__ import annotations

import contextlib
import re
import runpy
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from transformers import EarlyStoppingCallback, TrainingArguments

from sgemm_bi.audit import witnesses
from sgemm_bi.audit.records import Entry, Record, RecordError
from sgemm_bi.engine import set_cpu_arithmetic
from sgemm_bi.torch._core import private

CONFIRMED, DIFFERS, REFUSED = 0, 1, 2

# The replay writes nothing that lasts, tells nobody, and skips what cannot change the weights.
_QUIET = {
    "save_strategy": "no",
    "eval_strategy": "no",
    "logging_strategy": "no",
    "logging_first_step": False,
    "eval_on_start": False,
    "load_best_model_at_end": False,
    "enable_jit_checkpoint": False,
    "push_to_hub": False,
    "report_to": "none",
    "disable_tqdm": True,
    "log_completions": False,
    "log_completions_hub_repo": None,
    "fsdp": None,
    "fsdp_config": None,
    "ddp_backend": None,
    "tf32": None,
    "torch_compile": False,
    "activation_offloading": False,
    "dataloader_pin_memory": False,
    "use_vllm": False,
    "steps_per_generation": None,
    "per_device_train_batch_size": 1,
}


class Verdict(BaseException):
    """Ends the script, past its own `except Exception`, before it saves or uploads anything."""

    def __init__(self, status: int, message: str) -> None:
        self.status, self.message = status, message


class Replay(witnesses.Witness):
    replays = True

    def __init__(self, record: Record, first: int, last: int, checkpoints: Path | None) -> None:
        self.record, self.first, self.last, self.checkpoints = record, first, last, checkpoints
        self.has_begun, self._start, self._saved = False, 0, dict[int, Path]()

    def train(self, stock: Callable[[Any], Any], checkpoint: Any) -> Any:
        folders = self.checkpoints.glob("checkpoint-*") if self.checkpoints else ()
        named = ((re.fullmatch(r"checkpoint-(\d+)", each.name), each) for each in folders)
        self._saved = {int(match[1]): each for match, each in named if match}
        starts = [step for step, each in self._saved.items() if (each / "optimizer.pt").exists()]
        self._start = max(
            (each for each in starts if self.record.first <= each < self.first), default=0
        )
        if self._start < self.record.first:
            raise Verdict(
                REFUSED,
                f"the record starts from checkpoint-{self.record.first}, "
                f"which is not in {self.checkpoints}",
            )
        folder = self._saved[self._start] if self._start else None
        try:
            stock(folder and str(folder))
        except Exception as error:
            if self.has_begun or folder is None:
                raise
            raise Verdict(
                REFUSED, f"{folder} is damaged, or not of this script: {error!r}"
            ) from None
        raise Verdict(REFUSED, f"the script's training ended before step {self.last}")

    def _compare(self, name: str | None, step: int, where: str) -> None:
        if name:
            raise Verdict(DIFFERS, f"step {step}: {name} differs {where}")

    def began(self, header: Entry, start: Entry) -> None:
        self.has_begun, self._time = True, time.monotonic()
        try:
            self.record.check_header(header)
        except RecordError as error:
            raise Verdict(REFUSED, str(error)) from None
        if start["step"] != self._start:
            raise Verdict(
                REFUSED, f"{self._saved[self._start]} is damaged: it is at step {start['step']}"
            )
        own, theirs = self.record.header["fingerprint"], header["fingerprint"]
        for name in "torch", "transformers", "trl":
            if str(own.get(name)).split("+")[0] != str(theirs.get(name)).split("+")[0]:
                print(
                    f"The run had {name} {own.get(name)}, which may call other operators.",
                    file=sys.stderr,
                )
        if uncovered := self.record.steps[self.last].get("uncovered"):
            print(f"The run left these to PyTorch, so it may differ: {uncovered}", file=sys.stderr)
        where = f"in {self._saved[self._start]}" if self._start else "before training"
        self._compare(
            self.record.frozen_difference(header["frozen_weights"]), self._start, "before training"
        )
        self._compare(self.record.difference(start), self._start, where)

    def stepped(self, entry: Entry, load: Callable[[str], None]) -> None:
        step = entry["step"]
        self._compare(self.record.difference(entry), step, "in the replay")
        if folder := self._saved.get(step):
            try:
                load(str(folder))
            except Exception as error:  # which one depends on where the damage is
                raise Verdict(REFUSED, f"{folder} is damaged: {error!r}") from None
            self._compare(self.record.difference(self.weights_at(step)), step, f"in {folder}")
        left = (time.monotonic() - self._time) / (step - self._start) * (self.last - step)
        print(
            f"step {step} of {self.last} agrees, about {left:.0f} s to go",
            file=sys.stderr,
            flush=True,
        )
        if step == self.last:
            run = self.record.header
            raise Verdict(
                CONFIRMED,
                f"Confirmed steps {self._start + 1} to {step} of a run on "
                f"{run['ranks']} x {run['fingerprint']['device']}",
            )


@contextlib.contextmanager
def _on_one_device(replay: Replay, on_cpu: bool) -> Iterator[None]:
    """Changes the script's arguments, so that one process has the recorded global batch."""
    stock, header = TrainingArguments.__post_init__, replay.record.header
    with tempfile.TemporaryDirectory() as scratch:

        def post_init(args: Any) -> None:
            replay.checkpoints = replay.checkpoints or Path(args.output_dir or "trainer_output")
            changes = _QUIET | {
                "output_dir": scratch,
                "use_cpu": on_cpu,
                "gradient_accumulation_steps": header["global_batch"],
                "generation_batch_size": header["generation_batch"],
            }
            vars(args).update({name: each for name, each in changes.items() if hasattr(args, name)})
            stock(args)

        with (
            private.replaced(TrainingArguments, __post_init__=post_init),
            # It insists on evaluation, and the record knows where the run stopped.
            private.replaced(EarlyStoppingCallback, on_train_begin=lambda *_, **__: None),
        ):
            yield


def run_script(replay: Replay, command: list[str], on_cpu: bool) -> Verdict:
    header = replay.record.header
    set_cpu_arithmetic(
        header["fingerprint"]["fp8_arithmetic" if header.get("fp8") else "arithmetic"]
    )
    witnesses.auditing.append(replay)
    path = [str(Path(command[0]).resolve().parent), *sys.path]
    try:
        with _on_one_device(replay, on_cpu), private.replaced(sys, argv=command, path=path):
            runpy.run_path(command[0], run_name="__main__")
    except Verdict as verdict:
        return verdict
    except SystemExit as stop:
        return Verdict(
            REFUSED, f"{command[0]} exited with {stop.code or 0} before step {replay.last}"
        )
    finally:
        witnesses.auditing.remove(replay)
    return Verdict(REFUSED, f"{command[0]} did not train with prepare_trainer(trainer, record=...)")
