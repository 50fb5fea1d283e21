#!/usr/bin/env python3
"""Turns the output of `sgb bench --json` into the manual's chart (SVG) or tables (Markdown)."""

import argparse
import json
import math
import statistics
import sys
from dataclasses import dataclass
from html import escape
from pathlib import Path

WIDTH, LEFT, RIGHT, TOP, ROW = 760, 110, 130, 56, 34
SLOWEST, FASTEST = 0.35, 5.0
TICKS = (0.5, 0.7, 1, 1.4, 2, 3, 4)


@dataclass(frozen=True)
class Case:
    """One line of the benchmark's output."""

    suite: str
    label: str
    shape: str
    device: str
    us: float
    speed: float
    unsplit_speed: float | None
    rate: str
    share: float | None


def parse(line: str) -> Case | None:
    """Returns None for a case that has no baseline."""
    row = json.loads(line)
    if not row["baseline_us"]:
        return None
    rate = ""
    if "ceiling" in row:
        by_memory = row["ceiling"] == "memory"
        rate = f"{row['gb_per_s']:.0f} GB/s" if by_memory else f"{row['tflops']:.0f} TFLOP/s"
    return Case(
        suite=row["suite"],
        label=f"{row['op']} {row['dtype']}" + (" nk" if row["layout"] == "nk" else ""),
        shape=f"{row['m']}, {row['k']}, {row['n']}",
        device=row["device"],
        us=row["us"],
        speed=row["baseline_us"] / row["us"],
        unsplit_speed=row["unsplit_us"] / row["us"] if row["unsplit_us"] else None,
        rate=rate,
        share=row.get("ceiling_share"),
    )


def position(speed: float) -> float:
    """Places a speed on the chart's logarithmic axis."""
    part = math.log(min(max(speed, SLOWEST), FASTEST) / SLOWEST) / math.log(FASTEST / SLOWEST)
    return round(LEFT + part * (WIDTH - LEFT - RIGHT), 1)


def chart(suites: dict[str, list[Case]]) -> str:
    """Draws a dot for every case and a bar at each suite's geometric mean."""
    suites = {name: cases for name, cases in suites.items() if name != "host"}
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
        y, speeds = TOP + ROW * i + ROW // 2, [case.speed for case in cases]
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


def tables(suites: dict[str, list[Case]]) -> str:
    """Lists each suite's summary, and then every case."""
    lines = ["| Suite | Cases | Speed | Worst | Against unsplit |", "|---|--:|--:|--:|--:|"]
    for name, cases in suites.items():
        speeds = [case.speed for case in cases]
        unsplit = [case.unsplit_speed for case in cases if case.unsplit_speed]
        against = f"{statistics.geometric_mean(unsplit):.2f}" if unsplit else ""
        mean = statistics.geometric_mean(speeds)
        lines.append(f"| {name} | {len(cases)} | {mean:.2f} | {min(speeds):.2f} | {against} |")
    for name, cases in suites.items():
        lines += ["", f"<details><summary>{name}</summary>", ""]
        lines.append("| Product | M, K, N | µs | Speed | Against unsplit | Rate | Of ceiling |")
        lines.append("|---|---|--:|--:|--:|--:|--:|")
        for case in cases:
            against = f"{case.unsplit_speed:.2f}" if case.unsplit_speed else ""
            share = f"{case.share:.0%}" if case.share else ""
            lines.append(
                f"| {case.label} | {case.shape} | {case.us:.1f} | {case.speed:.2f} | {against}"
                f" | {case.rate} | {share} |"
            )
        lines += ["", "</details>"]
    return "\n".join(lines)


def main() -> None:
    """Prints the chart or the tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the output of sgb bench --json")
    parser.add_argument("--tables", action="store_true", help="print Markdown instead of SVG")
    arguments = parser.parse_args()
    suites: dict[str, list[Case]] = {}
    try:
        for case in map(parse, arguments.results.read_text().splitlines()):
            if case:
                suites.setdefault(case.suite, []).append(case)
    except (OSError, ValueError, KeyError) as error:
        sys.exit(f"{arguments.results} is not the output of sgb bench --json: {error!r}")
    if not suites.keys() - {"host"}:
        sys.exit(f"{arguments.results} has no kernel time with a cuBLAS baseline")
    print(tables(suites) if arguments.tables else chart(suites))


if __name__ == "__main__":
    main()
