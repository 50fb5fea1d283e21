"""A record's files: run.json describes the run, and steps.jsonl has a line for each step.

Each carries a SHA-256 of itself, so that damage is not taken for a difference.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FORMAT = 1
HEADER, STEPS = "run.json", "steps.jsonl"
WIDTH = 16  # of a checksum, in a line's string of them

Entry = dict[str, Any]

# What a replay or a resumed run must share with the record.
_SETTINGS = "trainer", "seed", "unit_tokens", "global_batch", "generation_batch", "autocast"


class RecordError(ValueError):
    """A record is damaged, or belongs to another run."""


def _seal(entry: Entry, beside: str) -> str:
    content = {name: each for name, each in entry.items() if name != "seal"}
    return hashlib.sha256((beside + json.dumps(content, sort_keys=True)).encode()).hexdigest()


def _parse(text: bytes, where: str) -> Entry:
    try:
        entry = json.loads(text)
    except ValueError as error:
        raise RecordError(f"{where} is damaged: {error}") from None
    if not isinstance(entry, dict):
        raise RecordError(f"{where} is damaged: it holds no JSON object")
    return entry


class Record:
    """`steps` has the lines by step. The first holds the weights that the run began with."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.steps = folder, dict[int, Entry]()
        self.header = _parse((folder / HEADER).read_bytes(), str(folder / HEADER))
        if "units" in self.header and "format" not in self.header:
            raise RecordError(
                f"{folder} was written by docs/examples/audit.py, which has its model. "
                f"Replay it with: python docs/examples/audit.py replay {folder}"
            )
        if self.header.get("seal") != _seal(self.header, ""):
            raise RecordError(f"{folder / HEADER} is damaged: its seal does not match")
        if self.header.get("format") != FORMAT:
            raise RecordError(
                f"{folder} has format {self.header.get('format')}, from a later sgemm-bi"
            )
        self._end = 0  # of the last whole line
        for number, line in enumerate(self._lines(), 1):
            where = f"line {number} of {folder / STEPS}"
            entry = _parse(line, where)
            if entry.get("seal") != _seal(entry, self.header["seal"]):
                raise RecordError(
                    f"{where} is damaged, or from another run: its seal does not match"
                )
            if self.steps and entry["step"] != self.last + 1:
                raise RecordError(f"{where} is damaged: step {entry['step']} follows {self.last}")
            self.steps[entry["step"]] = entry
        if not self.steps:
            raise RecordError(f"{folder / STEPS} is damaged: it has no whole line")

    def _lines(self) -> Iterator[bytes]:
        """A run that is going on, or was killed, may end in part of one."""
        with (self.folder / STEPS).open("rb") as lines:
            for line in lines:
                if not line.endswith((b"\n", b'"}')):
                    return
                self._end += len(line)
                if line.strip():
                    yield line

    @property
    def first(self) -> int:
        return next(iter(self.steps))

    @property
    def last(self) -> int:
        return next(reversed(self.steps))

    @classmethod
    def create(cls, folder: Path, header: Entry, start: Entry) -> Record:
        """The header comes last, so a folder that has one is whole."""
        header = {"format": FORMAT, **header}
        header["seal"] = _seal(header, "")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / STEPS).write_text(
            json.dumps(start | {"seal": _seal(start, header["seal"])}) + "\n"
        )
        (folder / f"{HEADER}.part").write_text(json.dumps(header, indent=1) + "\n")
        (folder / f"{HEADER}.part").replace(folder / HEADER)
        return cls(folder)

    def append(self, entry: Entry) -> None:
        line = json.dumps(entry | {"seal": _seal(entry, self.header["seal"])}) + "\n"
        with (self.folder / STEPS).open("r+b") as log:
            log.truncate(self._end)
            log.seek(-1, os.SEEK_END)
            log.write(b"\n" * (log.read(1) != b"\n") + line.encode())
            self._end = log.tell()
        self.steps = {entry["step"]: entry}  # a long run need not keep the others

    def check_header(self, header: Entry) -> None:
        """Raises unless that run can have the recorded bits."""
        own, theirs = self.header["fingerprint"], header["fingerprint"]
        pairs = {name: (self.header[name], header[name]) for name in _SETTINGS}
        bits = "contract", "mode", *["arithmetic"] * own["mode"]["tensor_cores"]
        pairs |= {name: (own[name], theirs[name]) for name in bits}
        pairs["fp8"] = self.header.get("fp8", False), header["fp8"]
        if pairs["fp8"][0]:
            pairs["fp8_arithmetic"] = own["fp8_arithmetic"], theirs["fp8_arithmetic"]
        for kind in "trained", "frozen":
            names = dict.fromkeys([*self.header[kind], *header[kind]])
            pairs |= {
                f"{kind} {each}": (self.header[kind].get(each), header[kind].get(each))
                for each in names
            }
        for name, (recorded, given) in pairs.items():
            if recorded != given:
                raise RecordError(
                    f"{self.folder} has {name} = {recorded}, but this run has {given}"
                )

    def _tensor_that_differs(self, kind: str, recorded: str, found: str) -> str | None:
        for place, name in enumerate(self.header[kind]):
            if (
                recorded[place * WIDTH : (place + 1) * WIDTH]
                != found[place * WIDTH : (place + 1) * WIDTH]
            ):
                return str(name)
        return None

    def frozen_difference(self, found: str) -> str | None:
        return self._tensor_that_differs("frozen", self.header["frozen_weights"], found)

    def difference(self, entry: Entry) -> str | None:
        """The first thing in which it differs from that step's line, in the order of training."""
        logged = self.steps[entry["step"]]
        if "data" in entry:
            for unit, (own, theirs) in enumerate(zip(logged["data"], entry["data"], strict=False)):
                for name in own | theirs:
                    if own.get(name) != theirs.get(name):
                        return f"{name} of unit {unit}"
            if len(logged["data"]) != len(entry["data"]):
                return "the number of units"
        tensor = self._tensor_that_differs("trained", logged["weights"], entry["weights"])
        if "loss" in entry and repr(entry["loss"]) != repr(logged["loss"]):
            return f"{tensor}, like the loss before it," if tensor else "the loss"
        return tensor
