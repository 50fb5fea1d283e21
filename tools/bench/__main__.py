"""Times the installed sgemm_bi package beside PyTorch, and prints a JSON line for each case.

`python -m tools.bench.report` turns those lines into tables.
"""

from __future__ import annotations

import argparse
import json
import re
from typing import Any

import sgemm_bi
import torch

from . import (
    attention,
    engines,
    first_use,
    fp8,
    generation,
    hybrids,
    layers,
    lm,
    memory,
    models,
    operators,
    ordinary,
    resnet,
    serving,
    trainers,
)
from .timer import Case, Contender, Options, Suite, race

SUITES: dict[str, Suite] = {
    name: suite
    for module in (
        models,
        memory,
        resnet,
        attention,
        operators,
        ordinary,
        layers,
        lm,
        first_use,
        serving,
        generation,
        trainers,
        hybrids,
        fp8,
    )
    for name, suite in module.SUITES.items()
}
_WITH_ENGINES = "serving", "rollouts"  # which share them


def measure(case: Case, options: Options) -> dict[str, Any]:
    given = {"ours": case.ours, **(case.baselines if options.baselines else {})}
    contenders = {name: each for name, each in given.items() if isinstance(each, Contender)}
    timings = race(contenders, case.clock, options.device, case.rounds)
    peaks = {name: round(each.peak_bytes / 2**20, 1) for name, each in timings.items()}
    baselines = {
        name: 1e6 * (timings[name].seconds if isinstance(each, Contender) else each)
        for name, each in given.items()
    }
    ours = baselines.pop("ours")
    return {
        "case": case.name,
        "clock": case.clock,
        "us": ours,
        "baselines_us": baselines,
        "speed": min(baselines.values()) / ours if baselines else None,
        "peak_mib": peaks if options.device == "cuda" else {},
        **case.facts,
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.bench", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", metavar="SUITE", help=f"by default all: {' '.join(SUITES)}"
    )
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument(
        "--case", type=re.compile, default="", help="a pattern for the cases' names"
    )
    parser.add_argument("--no-baselines", action="store_true", help="time only sgemm-bi")
    arguments = parser.parse_args()
    on_gpu = arguments.device == "cuda"
    suites = SUITES if on_gpu else operators.SUITES | ordinary.SUITES
    if unknown := set(arguments.suites) - set(suites):
        known = f"the suites on {arguments.device} are {', '.join(suites)}"
        parser.error(f"there is no {', '.join(sorted(unknown))}: {known}")
    if on_gpu and not torch.cuda.is_available():
        parser.error("there is no GPU: add --device cpu")
    if on_gpu:
        torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be captured
        torch.backends.cudnn.benchmark = True
    options = Options(
        arguments.device, lambda name: bool(arguments.case.search(name)), not arguments.no_baselines
    )
    about = sgemm_bi.fingerprint(arguments.device)
    machine = {name: about[name] for name in ("device", "version", "torch")}
    for suite in arguments.suites or suites:
        if suite not in _WITH_ENGINES:
            engines.stop()
        torch.manual_seed(0)
        for case in suites[suite](options):
            if options.wants(case.name):
                print(json.dumps({"suite": suite, **measure(case, options), **machine}), flush=True)
            del case  # before the next one takes its memory


if __name__ == "__main__":
    try:
        main()
    finally:
        engines.stop()
