#!/usr/bin/env python3
"""Turns the output of `sgb bench --json` into the manual's chart (SVG) or table (Markdown)."""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from pathlib import Path

WIDTH, LEFT, RIGHT, TOP, ROW = 760, 110, 130, 56, 34
SLOWEST, FASTEST = 0.35, 10.0
TICKS = (0.5, 0.7, 1, 1.4, 2, 3, 5, 8)
UNCAPPED = ("binary", "qr")  # their instructions' ceilings are not measured
UNCHARTED = ("host", "qr")


@dataclass(frozen=True)
class Case:
    """One line of the benchmark's output. What was not measured is None."""

    suite: str
    device: str
    speed: float | None
    unsplit_speed: float | None
    share: float | None


def parse(line: str) -> Case:
    row = json.loads(line)
    suite = row["suite"]
    if suite in ("fp8", "fp4"):
        suite += ", M ≤ 16" if row["m"] <= 16 else f", M = {row['m']}"
    return Case(
        suite=suite,
        device=row["device"],
        speed=row["baseline_us"] and row["baseline_us"] / row["us"],
        unsplit_speed=row["unsplit_us"] and row["unsplit_us"] / row["us"],
        share=None if suite in UNCAPPED else row.get("ceiling_share"),
    )


def position(speed: float) -> float:
    """Places a speed on the chart's logarithmic axis."""
    part = math.log(min(max(speed, SLOWEST), FASTEST) / SLOWEST) / math.log(FASTEST / SLOWEST)
    return round(LEFT + part * (WIDTH - LEFT - RIGHT), 1)


def chart(suites: dict[str, list[Case]]) -> str:
    """Draws a dot for every case and a bar at each suite's geometric mean."""
    suites = {
        name: cases for name, cases in suites.items() if name not in UNCHARTED and cases[0].speed
    }
    if not suites:
        sys.exit("there is no kernel time with a cuBLAS baseline to draw")
    bottom = TOP + ROW * len(suites)
    device = escape(next(iter(suites.values()))[0].device)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {bottom + 36}"'
        ' font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="#fff"/>',
        f'<text x="12" y="24" font-size="15">Speed against cuBLASLt on an {device}:'
        " a dot for each case, higher is faster</text>",
        f'<text x="{WIDTH - 12}" y="{TOP - 6}" text-anchor="end">mean (worst)</text>',
    ]
    for tick in TICKS:
        x, colour = position(tick), "#222" if tick == 1 else "#ddd"
        parts.append(f'<path d="M{x} {TOP}V{bottom}" stroke="{colour}"/>')
        parts.append(f'<text x="{x}" y="{bottom + 20}" text-anchor="middle">{tick}</text>')
    for i, (name, cases) in enumerate(suites.items()):
        y, speeds = TOP + ROW * i + ROW // 2, [case.speed for case in cases if case.speed]
        mean = statistics.geometric_mean(speeds)
        parts.append(f'<text x="12" y="{y + 4}">{escape(name)}</text>')
        for j, speed in enumerate(speeds):
            parts.append(
                f'<circle cx="{position(speed)}" cy="{y + j % 5 * 4 - 8}" r="3.5"'
                f' fill="{"#0072b2" if speed >= 1 else "#d55e00"}" opacity=".6"/>'
            )
        parts.append(f'<path d="M{position(mean)} {y - 13}v26" stroke="#222" stroke-width="3"/>')
        parts.append(
            f'<text x="{WIDTH - 12}" y="{y + 4}" text-anchor="end">'
            f"{mean:.2f} ({min(speeds):.2f})</text>"
        )
    return "\n".join([*parts, "</svg>"])


def cell(
    values: list[float | None],
    style: str = ".2f",
    summary: Callable[[list[float]], float] = statistics.geometric_mean,
) -> str:
    known = [value for value in values if value]
    return format(summary(known), style) if known else ""


def table(suites: dict[str, list[Case]]) -> str:
    """Sums up each suite."""
    lines = [
        "| Suite | Cases | Speed | Worst | Against unsplit | Of ceiling |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    for name, cases in suites.items():
        speeds = [case.speed for case in cases]
        lines.append(
            f"| {name} | {len(cases)} | {cell(speeds)} | {cell(speeds, summary=min)}"
            f" | {cell([case.unsplit_speed for case in cases])}"
            f" | {cell([case.share for case in cases], '.0%')} |"
        )
    return "\n".join(lines)


def main() -> None:
    """Prints the chart or the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the output of sgb bench --json")
    parser.add_argument("--tables", action="store_true", help="print Markdown instead of SVG")
    arguments = parser.parse_args()
    suites: dict[str, list[Case]] = {}
    try:
        for case in map(parse, arguments.results.read_text().splitlines()):
            suites.setdefault(case.suite, []).append(case)
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"{arguments.results} is not the output of sgb bench --json: {error!r}")
    print(table(suites) if arguments.tables else chart(suites))


if __name__ == "__main__":
    main()
