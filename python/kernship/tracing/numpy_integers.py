"""Finds the calls in which NumPy's integers would wrap around, as `np.uint8(5) * 100` does.

An op computes with 64 signed bits whichever class a call's integer has, and refuses a call that
overflows those. So it agrees with eager as long as each of `Trace.integer_results` fits the class.
"""

import bisect
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from .._native import SymbolKind
from ..errors import Site, refusal, site_of
from ..ir.events import Trace
from ..runtime.demands import Demand, Topic
from ..support.trees import KeyPath
from ..symbolic.domain import Domain, Region
from ..symbolic.functions import FALSE, TRUE, Expr, at_most
from .probe_run import scratch_job
from .tracer import TraceJob, Tracer

_MAY_WRAP = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "uint64")


def guard(job: TraceJob, trace: Trace, classes: Mapping[int, type]) -> None:
    """Keep a jitted trace to the calls that wrap nothing. `classes` is by argument position."""
    signature, domain = job.signature, job.signature.domain
    for symbol, (name,) in signature.scalar_paths().items():
        dtype = np.dtype(classes.get([*signature.trees].index(str(name)), np.int64)).name
        if dtype not in _MAY_WRAP:
            continue
        for result, site in {symbol: job.site, **trace.integer_results}.items():
            fits = _fits(domain, result, dtype) if result.has(symbol) else TRUE
            if not domain.value(fits, signature.example):
                raise refusal(f"this overflows NumPy's {dtype}", site)
            if not domain.proves(fits, trace.region):
                trace.region = (*trace.region, fits)


def demands(job: TraceJob, traces: Sequence[Trace]) -> Iterator[Demand]:
    """For an export: the magnitude from which each argument may wrap around in each class."""
    found: dict[tuple[KeyPath, str], tuple[int, Site]] = {}
    for trace in traces:
        for path, dtype, magnitude, site in _wrapping(job, trace):
            if (path, dtype) not in found or magnitude < found[path, dtype][0]:
                found[path, dtype] = magnitude, site
    for (path, dtype), (magnitude, site) in found.items():
        yield Demand(Topic.NO_WRAPPING, path, site.short, [dtype, magnitude])


def _wrapping(job: TraceJob, trace: Trace) -> Iterator[tuple[KeyPath, str, int, Site]]:
    probe, results = scratch_job(job, {}), trace.integer_results
    signature = probe.signature = job.signature.with_integer_symbols()
    paths, domain = signature.scalar_paths(), signature.domain
    # The solver knows nothing of floats, for which a call may give integers too.
    unknown = {symbol: site for (symbol, _), site in trace.integer_limits.items()}
    if constants := [symbol for symbol in paths if symbol not in job.signature.example]:
        try:
            results = _results_with_symbols(probe, trace)
        except Exception as failure:  # the code needs plain numbers
            unknown |= dict.fromkeys(constants, site_of(failure))
    for symbol, path in paths.items():
        own = {result: site for result, site in results.items() if result.has(symbol)}
        for dtype in _MAY_WRAP:
            if symbol in unknown:
                yield path, dtype, 0, unknown[symbol]
            elif first := _first_wrap(domain, trace.region, symbol, own, dtype):
                yield path, dtype, first[0], own[first[1]]


def _results_with_symbols(job: TraceJob, trace: Trace) -> dict[Expr, Site]:
    """Run the code again, since a trace does not see arithmetic on constant arguments."""
    job.plain_comparisons = {code.co_filename for code in job.footprint.codes.values()}
    point = {**job.signature.example, **trace.point}
    return Tracer(job, point, True, trace, {}).run().integer_results


def _first_wrap(
    domain: Domain, region: Region, symbol: Expr, results: Collection[Expr], dtype: str
) -> tuple[int, Expr] | None:
    """The least magnitude of `symbol` at which one of `results` may not fit, and that result."""

    def wrapping(most: int) -> list[Expr]:
        call = (*region, at_most(-most, symbol), at_most(symbol, most))
        return [x for x in results if not domain.proves(_fits(domain, x, dtype), call)]

    top = min(np.iinfo(dtype).max + 1, 2**62)
    if not (results := wrapping(top)):
        return None
    least = bisect.bisect_left(range(top), True, key=lambda most: bool(wrapping(most)))
    return least, wrapping(least)[0]


def _fits(domain: Domain, result: Expr, dtype: str) -> Expr:
    limits = np.iinfo(dtype)
    if dtype != "uint64":
        return at_most(limits.min, result) & at_most(result, limits.max)
    # With a signed integer of NumPy's, which another argument may be, the result is a float.
    is_mixed = len(result.free_symbols.intersection(domain.of_kind(SymbolKind.IntScalar))) > 1
    return FALSE if is_mixed else at_most(0, result)
