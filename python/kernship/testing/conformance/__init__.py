"""Checks that a back end gives right answers, or refuses, on this machine."""

from . import basics, concurrency, guards, limits, packing
from .harness import BACKENDS, ConformanceCase, Outcome, run_case

CASES: dict[str, ConformanceCase] = {
    case.name: case
    for module in (basics, guards, packing, concurrency, limits)
    for case in vars(module).values()
    if isinstance(case, ConformanceCase)
}

__all__ = ["BACKENDS", "CASES", "ConformanceCase", "Outcome", "run_case"]
