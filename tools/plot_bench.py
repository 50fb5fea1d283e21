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
SLOWEST, FASTEST = 0.35, 10.0
TICKS = (0.5, 0.7, 1, 1.4, 2, 3, 5, 8)
UNCAPPED = ("binary", "qr")  # their instructions' ceilings are not measured
EXTRAS = ("quantize", "quantize_tensor", "with_packing", "packing")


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
    extras: str


def parse(line: str) -> Case | None:
    """Returns None for a case that has no baseline."""
    row = json.loads(line)
    if not row["baseline_us"]:
        return None
    rate = ""
    if "ceiling" in row:
        by_memory = row["ceiling"] == "memory" and row["suite"] not in UNCAPPED
        rate = (
            f"{row['gb_per_s']:.0f} GB/s"
            if by_memory
            else f"{row['tflops']:.{1 if row['tflops'] < 10 else 0}f} TFLOP/s"
        )
        rate = rate.replace("FLOP", "OP") if row["suite"] == "binary" else rate
    suite = row["suite"]
    if suite in ("fp8", "fp4"):
        suite += ", M ≤ 16" if row["m"] <= 16 else f", M = {row['m']}"
    extras = [
        f"{name.replace('_', ' ')}: {row[f'{name}_us']:.1f} µs"
        + (f" ({row[f'{name}_copy_share']:.0%} of a copy)" if f"{name}_copy_share" in row else "")
        for name in EXTRAS
        if f"{name}_us" in row
    ]
    return Case(
        suite=suite,
        label=f"{row['op']} {row['dtype']}" + (" nk" if row["layout"] == "nk" else ""),
        shape=f"{row['m']}, {row['k']}, {row['n']}",
        device=row["device"],
        us=row["us"],
        speed=row["baseline_us"] / row["us"],
        unsplit_speed=row["unsplit_us"] / row["us"] if row["unsplit_us"] else None,
        rate=rate,
        share=None if suite in UNCAPPED else row.get("ceiling_share"),
        extras="; ".join(extras),
    )


def position(speed: float) -> float:
    """Places a speed on the chart's logarithmic axis."""
    part = math.log(min(max(speed, SLOWEST), FASTEST) / SLOWEST) / math.log(FASTEST / SLOWEST)
    return round(LEFT + part * (WIDTH - LEFT - RIGHT), 1)


def chart(suites: dict[str, list[Case]]) -> str:
    """Draws a dot for every case and a bar at each suite's geometric mean."""
    suites = {name: cases for name, cases in suites.items() if name not in ("host", "qr")}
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
        # A suite has either related timings or an unsplit baseline.
        extended = any(case.extras for case in cases)
        further = "Also" if extended else "Against unsplit"
        lines.append(f"| Product | M, K, N | µs | Speed | {further} | Rate | Of ceiling |")
        lines.append("|---|---|--:|--:|--:|--:|--:|")
        for case in cases:
            against = f"{case.unsplit_speed:.2f}" if case.unsplit_speed else case.extras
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
    if not suites.keys() - {"host", "qr"}:
        sys.exit(f"{arguments.results} has no kernel time with a cuBLAS baseline")
    print(tables(suites) if arguments.tables else chart(suites))


if __name__ == "__main__":
    main()
