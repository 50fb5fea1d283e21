#!/usr/bin/env python3
"""Trains a small language model on any number of GPUs, and audits any part of that run on one CPU.

    torchrun --nproc-per-node 4 audit.py train run --text LICENSE
    python audit.py replay run --first 11 --last 15

Training logs the digest of every tensor at each step, and saves checkpoints. A replay either
confirms its steps, or names the first step and tensor that differ and exits with 1.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

import sgemm_bi
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

WIDTH, CONTEXT, SEQUENCES = 64, 32, 4  # those sequences are one unit
FIELDS: dict[str, dict[str, type]] = {
    "run.json": {"text": str, "seed": int, "units": int, "ranks": int, "fingerprint": dict},
    "log.jsonl": {"step": int, "loss": float, "digest": str, "tensors": dict},
}

Digests = dict[str, str]


def refuse(message: str) -> NoReturn:
    print(f"audit.py: {message}", file=sys.stderr)
    sys.exit(2)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, 4 * WIDTH, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

    def forward(self, windows: Tensor) -> Tensor:
        x = self.tokens(windows[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, x.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return functional.cross_entropy(self.head(self.norm(x)).mT, windows[:, 1:])


def read_windows(path: Path) -> Tensor:
    try:
        text = path.read_text("utf-8-sig").encode()
    except UnicodeDecodeError:
        refuse(f"{path} is not UTF-8 text")
    if len(text) <= CONTEXT:
        refuse(f"{path} has {len(text)} bytes, and a sequence needs {CONTEXT + 1}")
    return torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, CONTEXT + 1, 1)


class Trainer:
    """Training and replay take the same steps. Nothing in one depends on which rank runs a unit."""

    def __init__(self, run: dict[str, Any], windows: Tensor, device: str) -> None:
        self.seed, self.units, self.device = run["seed"], run["units"], device
        torch.manual_seed(self.seed)
        self.windows, self.model = windows, Model().to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 3e-3, fused=True)
        self.accumulator = sgemm_bi.GradientAccumulator(self.model.parameters())

    def step(self, step: int, rank: int = 0, ranks: int = 1) -> tuple[float, Digests]:
        """The loss, and the digests of the step's tensors in the order in which they arise."""
        tokens = torch.zeros(self.units, SEQUENCES, CONTEXT + 1, dtype=torch.int64)
        tokens, losses = tokens.to(self.device), torch.zeros(self.units, device=self.device)
        for unit in range(rank, self.units, ranks):
            torch.manual_seed(self.seed + step * self.units + unit)  # for its text and its dropout
            tokens[unit] = self.windows[torch.randint(len(self.windows), (SEQUENCES,))]
            with torch.autocast(self.device, torch.bfloat16):
                loss = self.model(tokens[unit]) / self.units
            loss.backward()
            self.accumulator.add()
            losses[unit] = loss.detach()
        self.accumulator.finish()
        if ranks > 1:  # one rank has each element, so these sums are exact
            dist.all_reduce(tokens)
            dist.all_reduce(losses)
        made = {f"tokens of unit {unit}": each for unit, each in enumerate(tokens)}
        made |= {f"loss of unit {unit}": each for unit, each in enumerate(losses)}
        for name, each in reversed(list(self.model.named_parameters())):
            made[f"gradient of {name}"] = torch.as_tensor(each.grad)
        digests = digests_of(made)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return losses.sum().item(), digests | digests_of(self.state())

    def state(self) -> dict[str, Tensor]:
        """What a checkpoint holds."""
        state: dict[str, Tensor] = {}
        for name, each in self.model.named_parameters():
            state |= {f"{key} of {name}": x for key, x in self.optimizer.state[each].items()}
            state[name] = each.detach()
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, each in self.model.named_parameters():
            each.detach().copy_(state[name])
            keys = "step", "exp_avg", "exp_avg_sq"
            self.optimizer.state[each] = {key: state[f"{key} of {name}"] for key in keys}


def digests_of(tensors: dict[str, Tensor]) -> Digests:
    return {name: sgemm_bi.digest(each) for name, each in tensors.items()}


def checkpoint_path(folder: Path, step: int) -> Path:
    return folder / f"checkpoint-{step}.pt"


def join_ranks(device: str) -> tuple[int, int]:
    """NCCL needs a GPU for each rank. Ranks that share one use gloo."""
    if "RANK" not in os.environ:
        return 0, 1
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    if gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    dist.init_process_group("nccl" if gpus >= int(os.environ["LOCAL_WORLD_SIZE"]) else "gloo")
    return dist.get_rank(), dist.get_world_size()


def train(options: argparse.Namespace) -> None:
    folder, windows = options.folder, read_windows(options.text)
    if (folder / "log.jsonl").exists():
        refuse(f"{folder} already holds a run")
    rank, ranks = join_ranks(options.device)
    run = {"text": str(options.text.resolve()), "seed": options.seed, "units": options.units}
    run |= {"ranks": ranks, "fingerprint": sgemm_bi.fingerprint(options.device)}
    trainer = Trainer(run, windows, options.device)
    for step in range(1, options.steps + 1):
        loss, digests = trainer.step(step, rank, ranks)
        if rank > 0:
            continue
        if step == 1:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "run.json").write_text(json.dumps(run, indent=2))
        digest = sgemm_bi.digest(digests)
        with (folder / "log.jsonl").open("a") as log:
            line = {"step": step, "loss": loss, "digest": digest, "tensors": digests}
            print(json.dumps(line), file=log)
        if step % options.every == 0 or step == options.steps:
            torch.save(trainer.state(), folder / "unfinished.pt")
            (folder / "unfinished.pt").replace(checkpoint_path(folder, step))
        print(f"step {step:4}  loss {loss:.4f}  digest {digest}", flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()


def read_json(path: Path, text: str) -> Any:
    try:
        found = json.loads(text)
    except json.JSONDecodeError as error:
        refuse(f"{path} is damaged: {error}")
    for name, kind in FIELDS[path.name].items():
        if not isinstance(found, dict) or not isinstance(found.get(name), kind):
            refuse(f"{path} is damaged: it has no {name}")
    return found


def read_log(path: Path) -> list[Any]:
    """A run that is going on, or was killed, may end in part of a line."""
    *lines, rest = path.read_text("utf-8-sig").split("\n")
    log = [read_json(path, line) for line in lines if line.strip()]
    return [*log, read_json(path, rest)] if rest.endswith("}}") else log


def compare(step: int, found: Digests, logged: Digests, where: str) -> None:
    for name, digest in found.items():
        if logged.get(name) != digest:
            print(f"step {step}: {name} {where} differs from the log")
            sys.exit(1)


def checked_checkpoint(path: Path, step: int, logged: Digests) -> dict[str, Tensor]:
    try:
        state: dict[str, Tensor] = torch.load(path, "cpu")
    except Exception as error:  # which one depends on where the damage is
        refuse(f"{path} is damaged: {error}")
    names = [
        name for name in logged if not name.startswith(("tokens of", "loss of", "gradient of"))
    ]
    compare(step, dict.fromkeys(names, "") | digests_of(state), logged, f"in {path.name}")
    return state


def replay(options: argparse.Namespace) -> None:
    folder = options.folder
    run = read_json(folder / "run.json", (folder / "run.json").read_text("utf-8-sig"))
    log = read_log(folder / "log.jsonl")
    first, last = options.first, options.last or len(log)
    if not first <= last <= len(log):
        refuse(f"steps {first} to {last} are not among the log's, which are 1 to {len(log)}")
    trained_with = run["fingerprint"]
    sgemm_bi.set_cpu_arithmetic(trained_with["arithmetic"])
    if trained_with["torch"].split("+")[0] != torch.__version__.split("+")[0]:
        print(f"The run had PyTorch {trained_with['torch']}, which may call other operators.")
    trainer = Trainer(run, read_windows(options.text or Path(run["text"])), "cpu")
    saved = {
        step: path
        for step in range(1, last + 1)
        if (path := checkpoint_path(folder, step)).exists()
    }
    start = max((step for step in saved if step < first), default=0)
    if start:
        trainer.restore(checked_checkpoint(saved[start], start, log[start - 1]["tensors"]))
    for step, line in enumerate(log[start:last], start + 1):
        loss, digests = trainer.step(step)
        compare(step, digests, line["tensors"], "in the replay")
        summary: Any = {"step": step, "loss": loss, "digest": sgemm_bi.digest(digests)}
        compare(step, summary, line, "in the replay")
        if step in saved:
            checked_checkpoint(saved[step], step, line["tensors"])
    print(
        f"Confirmed steps {start + 1} to {last} of a run with {run['ranks']} x "
        f"{trained_with['device']}, ending in the digest {log[last - 1]['digest']}"
    )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is below 1")
    return int(text)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True, metavar="{train,replay}")
    training, replaying = commands.add_parser("train"), commands.add_parser("replay")
    for each, command in (training, train), (replaying, replay):
        each.set_defaults(command=command)
        each.add_argument("folder", type=Path, help="of the run's log and checkpoints")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    training.add_argument("--text", type=Path, default=Path("LICENSE"))
    training.add_argument("--device", choices=["cpu", device], default=device)
    training.add_argument("--steps", type=positive, default=20)
    training.add_argument("--units", type=positive, default=6, help="backward passes in a step")
    training.add_argument("--every", type=positive, default=5, help="steps between checkpoints")
    training.add_argument("--seed", type=int, default=0)
    replaying.add_argument("--text", type=Path, help="if it has moved")
    replaying.add_argument("--first", type=positive, default=1)
    replaying.add_argument("--last", type=positive, help="by default the log's")
    options = parser.parse_args(arguments)
    try:
        with sgemm_bi.set_batch_invariant_mode():
            options.command(options)
    except OSError as error:
        refuse(str(error))


if __name__ == "__main__":
    main()
