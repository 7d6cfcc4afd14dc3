"""Run PyTorch's OpInfo samples through kernship, and compare the results with eager PyTorch.

With no options, this runs every sample, in float32 and in one more dtype, on both targets.
Operators take turns, so a run that is cut short still covers them all.
"""

import argparse
import contextlib
import os
import sys
from pathlib import Path

from . import pool
from .report import FAILURES, Record, summary


def parser():
    parser = argparse.ArgumentParser("python -m operators.opinfo", description=__doc__)
    add = parser.add_argument
    add("--ops", default=".*", metavar="PATTERN", help="a regular expression for whole names")
    add("--samples", type=int, metavar="N", help="at most N samples of each operator")
    add("--index", type=int, metavar="I", help="only the sample with this index")
    add("--dtypes", nargs="+", metavar="DTYPE", help="run each sample in each of these, or 'all'")
    add("--target", choices=["op", "onnx"], help="default: both")
    add("--device", choices=["cpu", "cuda"], help="cpu emulates; default: cuda if there is a GPU")
    add("--share", type=float, default=1.0, metavar="F", help="run this seeded share of the cases")
    add("--dynamic", type=float, default=0.25, metavar="F", help="share with a dynamic size")
    add("--seed", type=int, default=0)
    add("--jobs", type=int, default=len(os.sched_getaffinity(0)), metavar="N")
    add("--seconds", type=float, metavar="S", help="stop after this long")
    add("--timeout", type=float, default=180.0, metavar="S", help="for one step of one case")
    add("--out", type=Path, metavar="FILE", help="write a line of JSON for each case as it ends")
    add("--resume", type=Path, nargs="+", metavar="FILE", help="skip cases that passed in these")
    add("--summarise", type=Path, nargs="+", metavar="FILE", help="only summarise earlier runs")
    add("--verbose", action="store_true", help="print each outcome, and the workers' own output")
    return parser


def read(files):
    return [Record.from_json(line) for file in files for line in file.read_text().splitlines()]


def latest(records):
    """The last record of each case."""
    return [*{(record.task, record.seed): record for record in records}.values()]


def collect(options):
    records = latest(read(options.resume or []))
    finished = {r.task for r in records if r.seed == options.seed and r.outcome not in FAILURES}
    mode = "a" if options.out in (options.resume or []) else "w"
    with options.out.open(mode) if options.out else contextlib.nullcontext() as out:
        for record in pool.run(options, finished):
            records.append(record)
            if out:
                print(record.to_json(), file=out, flush=True)
            if options.verbose:
                print(f"{record.title}: {record.outcome} {record.detail}", flush=True)
    return records


def main():
    options = parser().parse_args()
    records = latest(read(options.summarise) if options.summarise else collect(options))
    print(summary(records) if records else "no case was run")
    return int(not records or any(record.outcome in FAILURES for record in records))


if __name__ == "__main__":
    sys.exit(main())
