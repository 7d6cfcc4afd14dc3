"""Checks that a back end gives right answers, or refuses, on this machine."""

from . import basics, concurrency, guards, limits, packing
from .harness import BACKENDS, Case, Outcome, run_case

CASES: dict[str, Case] = {
    case.name: case
    for module in (basics, guards, packing, concurrency, limits)
    for case in vars(module).values()
    if isinstance(case, Case)
}

__all__ = ["BACKENDS", "CASES", "Case", "Outcome", "run_case"]
