"""Checks each trace by rerunning the user's code with plain integers at its extreme sizes.

This catches code that behaves differently on symbolic sizes, and operators whose result shapes
differ at sizes 0 and 1.
"""

import re

from .._native import SymbolKind
from ..errors import Error, UnsupportedError, UserCodeError, refusal, site_of, summary
from ..ir.events import Trace
from ..support.log import Progress
from ..symbolic.domain import Domain, Point, Region
from ..symbolic.functions import at_most
from .journal import DivergenceError
from .state.errors import StateError
from .tracer import TraceJob, Tracer

# How PyTorch says that a tensor's bytes or elements cannot be counted in 64 bits.
_OVERFLOW = re.compile("size calculation overflowed|integer multiplication overflow", re.IGNORECASE)
_BITS_DROPPED = 8


def edges(domain: Domain, region: Region) -> list[Point]:
    """The extreme points of `region`, at which a trace is checked.

    These are the smallest point, the smallest with all sizes at least 1 where possible, the same
    for 2, and the largest point.
    """
    sizes = domain.integers()
    points = [domain.corner(region, high=())]
    for least in (1, 2):
        floors = [at_most(least, s) for s in sizes if domain.possible(*region, at_most(least, s))]
        points.append(domain.corner((*region, *floors), high=()))
    points.append(domain.corner(region, high=sizes))
    return [*{tuple(point.values()): point for point in points if point}.values()]


def check(job: TraceJob, trace: Trace, progress: Progress) -> None:
    for edge in edges(job.signature.domain, trace.region):
        if (point := {**trace.point, **edge}) not in job.rerun_at.get(trace, ()):
            check_at(job, trace, point, progress)


def check_at(job: TraceJob, trace: Trace, point: Point, progress: Progress) -> None:
    """Rerun the code at `point` with plain integers, and raise if it differs from `trace`."""
    domain = job.signature.domain
    at = domain.point_text(point)
    progress(f"checking the trace with plain integers at {at}")
    try:
        Tracer(job, point, symbolic=False, reference=trace).run()
        job.rerun_at.setdefault(trace, []).append(point)
    except DivergenceError as error:
        raise DivergenceError(
            f"{error}, at {at}. The code treats a symbolic size differently from a plain "
            "integer (as n.__class__ does), or changes from call to call"
        ) from None
    except StateError as error:
        if point is job.signature.example:
            raise
        raise UnsupportedError(f"{error}, at {at}") from None  # narrower ranges may avoid it
    except Error:
        raise
    except Exception as failure:
        # Nobody has declared the ranges of `ks.jit`, which may be too wide for a tensor such as a
        # mask of n by n. Eager has no result there either, so check smaller sizes instead.
        if job.call and _OVERFLOW.search(str(failure)) and (lower := _lower(job, trace, point)):
            check_at(job, trace, lower, progress)
            return
        # A failure at size 0 or 1, such as view(-1) of an empty tensor, is tolerated unless it is
        # the example's: the code then has no result that the op could differ from.
        sizes = domain.of_kind(SymbolKind.Size)
        if point is job.signature.example or all(point[symbol] > 1 for symbol in sizes):
            message = f"at {at} this fails with plain integers: {summary(failure)}"
            raise refusal(message, site_of(failure), kind=UserCodeError) from failure


def _lower(job: TraceJob, trace: Trace, point: Point) -> Point | None:
    """A point on the path whose numbers have fewer bits, but are no smaller than the example's."""
    domain, example = job.signature.domain, job.signature.example
    sizes = domain.integers()
    limits = [at_most(s, max(int(point[s]) >> _BITS_DROPPED, example[s])) for s in sizes]
    corner = domain.corner((*trace.region, *limits), high=sizes)
    is_lower = corner and any(corner[s] < point[s] for s in sizes)
    return {**point, **corner} if corner and is_lower else None
