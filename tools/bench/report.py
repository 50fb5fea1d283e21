"""Turns the JSON lines of `python -m tools.bench` into Markdown tables."""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def read(path: Path) -> dict[str, list[Record]]:
    """By suite."""
    suites: dict[str, list[Record]] = {}
    for line in path.read_text(encoding="utf-8-sig").split("\n"):
        if line.strip():
            record = json.loads(line)
            suites.setdefault(record["suite"], []).append(record)
    return suites


def speeds(record: Record, earlier: Record | None) -> dict[str, float]:
    """Against the fastest baseline of each kind, the fastest of all, and an earlier run."""
    found: dict[str, float] = {}
    for name, us in sorted(record["baselines_us"].items(), key=lambda each: -each[1]):
        found[name.partition(",")[0]] = us / record["us"]
    found = dict(sorted(found.items()))
    if len(found) > 1:
        found["the fastest"] = record["speed"]
    if earlier is not None:
        found["the earlier run"] = earlier["us"] / record["us"]
    return found


def row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(suite: str, records: list[Record], earlier: list[Record]) -> Iterator[str]:
    before = {each["case"]: each for each in earlier}
    rows = [speeds(each, before.get(each["case"])) for each in records]
    kinds = list(dict.fromkeys(kind for each in rows for kind in each))
    yield row([suite, "Ours, µs", *(f"Speed against {kind}" for kind in kinds)])
    yield "|---|" + "--:|" * (1 + len(kinds))
    for record, own in zip(records, rows, strict=True):
        cells = (f"{own[kind]:.2f}" if kind in own else "" for kind in kinds)
        yield row([record["case"], f"{record['us']:.1f}", *cells])
    columns = [[each[kind] for each in rows if kind in each] for kind in kinds]
    means = [f"{statistics.geometric_mean(each):.2f} ({min(each):.2f})" for each in columns]
    if means:
        yield row(["Geometric mean (worst)", "", *means])


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.bench.report", description=__doc__)
    parser.add_argument("lines", type=Path)
    parser.add_argument(
        "--against", type=Path, help="an earlier run's lines, from the same machine"
    )
    arguments = parser.parse_args()
    try:
        suites, earlier = (
            read(arguments.lines),
            read(arguments.against) if arguments.against else {},
        )
        tables = [
            "\n".join(table(name, each, earlier.get(name, []))) for name, each in suites.items()
        ]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"the benchmark's JSON lines cannot be read: {error!r}")
    print(*tables, sep="\n\n")


if __name__ == "__main__":
    main()
