"""Checks a registry kernel's CONFIGS in the simulator."""

import argparse
import sys
import time
import unittest

from kernship import Error
from kernship.testing.library import checking, registry

from . import simulate


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m simulator", description=__doc__)
    parser.add_argument("kernel")
    parser.add_argument("configs", nargs="*", help="labels or shell patterns; by default all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--multiprocessors", type=int, default=4)
    options = parser.parse_args(arguments)
    found = registry.discover()
    for problem in found.problems_among([options.kernel], None):
        print(problem, file=sys.stderr)
    try:
        cases = [case for kernel in found.select([options.kernel]) for case in kernel.cases()]
        cases = registry.labelled(cases, options.configs)
    except Error as error:
        parser.error(str(error))
    failed = False
    for case in cases:
        start, verdict, detail = time.perf_counter(), "ok", ""
        try:
            with simulate(options.multiprocessors, options.seed):
                checking.check(case)
        except unittest.SkipTest as reason:
            verdict, detail = "skipped", f"\n{reason}"
        except (AssertionError, Error) as error:
            failed, verdict, detail = True, "FAILED", f"\n{error}"
        seconds = time.perf_counter() - start
        print(f"{case.kernel.name} {case.label}: {verdict} ({seconds:.1f} s){detail}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
