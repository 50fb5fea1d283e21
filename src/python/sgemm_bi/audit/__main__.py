"""Replays steps of a recorded training run with its own script, on one CPU or one GPU.

It exits with 0 if it confirms them, with 1 if something differs, with 2 if the record is damaged
or is not of that script, and with 3 if the script fails.
"""

from __future__ import annotations

import argparse
import os
import sys
import traceback
from pathlib import Path

from sgemm_bi.audit.records import Record, RecordError

_REFUSED, _FAILED = 2, 3


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m sgemm_bi.audit", description=__doc__)
    parser.add_argument(
        "--first", type=int, help="it starts at the newest checkpoint before this step"
    )
    parser.add_argument("--last", type=int, help="by default the record's last step")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--checkpoints", type=Path, help="their folder, if it is not the script's output_dir"
    )
    parser.add_argument("record", type=Path, help="the folder that prepare_trainer was given")
    parser.add_argument(
        "script", nargs=argparse.PARSER, help="the training script, and its arguments"
    )
    return parser


def _refuse(message: object) -> int:
    print(f"sgemm_bi.audit: {message}", file=sys.stderr)
    return _REFUSED


def main(arguments: list[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        record = Record(options.record)
    except (RecordError, OSError) as error:
        return _refuse(error)
    first = record.first + 1 if options.first is None else options.first
    last = record.last if options.last is None else options.last
    if not record.first < first <= last <= record.last:
        return _refuse(
            f"steps {first} to {last} are not among the record's, "
            f"{record.first + 1} to {record.last}"
        )
    if not Path(options.script[0]).is_file():
        return _refuse(f"there is no script {options.script[0]}")
    if options.checkpoints and not options.checkpoints.is_dir():
        return _refuse(f"there is no folder {options.checkpoints}")
    on_cpu = options.device == "cpu"
    if "torch" not in sys.modules:  # the script then sees that device alone
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        os.environ["CUDA_VISIBLE_DEVICES"] = "" if on_cpu else visible
    try:
        import torch

        from sgemm_bi.audit.replaying import Replay, run_script

        if not (on_cpu or torch.cuda.is_available()):
            return _refuse("there is no GPU: leave --device out")
        verdict = run_script(
            Replay(record, first, last, options.checkpoints), options.script, on_cpu
        )
    except Exception:  # Python's own status would be that of a difference
        traceback.print_exc()
        return _FAILED
    if verdict.status == _REFUSED:
        return _refuse(verdict.message)
    print(verdict.message)
    return verdict.status


if __name__ == "__main__":
    sys.exit(main())
