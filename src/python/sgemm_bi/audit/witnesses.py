"""Watches a trainer's steps: to record them, or in an audit to compare them with the record."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from sgemm_bi.audit.checksums import Checksums
from sgemm_bi.audit.records import HEADER, STEPS, Entry, Record, RecordError
from sgemm_bi.torch._core.reports import uncovered_operations

Gather = Callable[[Any], list[Any]]  # takes a rank's value, and gives every rank's


class Witness:
    replays = False

    def train(self, stock: Callable[[Any], Any], checkpoint: Any) -> Any:
        return stock(checkpoint)

    def begin(self, about: Entry, step: int, parameters: dict[str, Tensor]) -> None:
        """Every rank calls it and `step`."""
        kinds = {
            kind: {name: each for name, each in parameters.items() if each.requires_grad == trained}
            for kind, trained in (("trained", True), ("frozen", False))
        }
        header = about | {
            kind: {name: f"{each.dtype}{list(each.shape)}" for name, each in tensors.items()}
            for kind, tensors in kinds.items()
        }
        header["frozen_weights"] = "".join(Checksums(list(kinds["frozen"].values())).read())
        self._trained = Checksums(list(kinds["trained"].values()))
        self.began(header, self.weights_at(step))

    def weights_at(self, step: int) -> Entry:
        return {"step": step, "weights": "".join(self._trained.read())}

    def step(self, step: int, loss: float, data: Any, load: Callable[[str], None]) -> None:
        """`load` gives the model a checkpoint's weights."""
        self.stepped(self.weights_at(step) | {"loss": loss, "data": data}, load)

    def began(self, header: Entry, start: Entry) -> None:
        raise NotImplementedError

    def stepped(self, entry: Entry, load: Callable[[str], None]) -> None:
        raise NotImplementedError


class Recorder(Witness):
    """The first rank writes. A run that resumes checks the steps that it takes again."""

    def __init__(self, folder: Path, writes: bool, gather: Gather) -> None:
        self.folder, self.writes, self.gather = folder, writes, gather

    def _on_first_rank(self, work: Callable[[], None]) -> None:
        """Its error stops every rank."""
        failure = None
        try:
            if self.writes:
                work()
        except (RecordError, OSError) as error:
            failure = error
        if (failure := self.gather(failure)[0]) is not None:
            raise failure

    def _open(self, header: Entry, start: Entry) -> None:
        if not (self.folder / HEADER).exists():
            if (self.folder / STEPS).exists() and (self.folder / STEPS).read_bytes().count(
                b"\n"
            ) > 1:
                raise RecordError(f"{self.folder} already has a {STEPS}: name another folder")
            self._record = Record.create(self.folder, header, start)
            return
        self._record = record = Record(self.folder)
        if not start["step"] and record.last > 0:
            raise RecordError(
                f"{self.folder} already holds a run: resume it, or name another folder"
            )
        record.check_header(header)
        if start["step"] not in record.steps:
            raise RecordError(
                f"{self.folder} has steps {record.first} to {record.last}, not {start['step']}"
            )
        if name := record.frozen_difference(header["frozen_weights"]) or record.difference(start):
            raise RecordError(
                f"{self.folder} is of another run: {name} differs at step {start['step']}"
            )

    def began(self, header: Entry, start: Entry) -> None:
        self._on_first_rank(lambda: self._open(header, start))

    def _write(self, entry: Entry) -> None:
        if entry["step"] > self._record.last:
            uncovered = sorted(uncovered_operations())
            self._record.append(entry | ({"uncovered": uncovered} if uncovered else {}))
        elif name := self._record.difference(entry):
            raise RecordError(
                f"{name} differs from {self.folder} in step {entry['step']}, which is taken again. "
                "To go on differently, name another folder"
            )

    def stepped(self, entry: Entry, load: Callable[[str], None]) -> None:
        self._on_first_rank(lambda: self._write(entry))


auditing: list[Witness] = []  # the audit's command puts its own here


def of(record: str | os.PathLike[str] | None, writes: bool, gather: Gather) -> Witness | None:
    if record is None:
        return None
    return auditing[-1] if auditing else Recorder(Path(record), writes, gather)
