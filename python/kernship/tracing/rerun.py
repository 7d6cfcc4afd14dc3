"""Checks each trace against the user's code run with plain integers at the edges of its region."""

from .._native import SymbolKind
from ..errors import Error, refusal, site_of, summary
from ..ir.events import Trace
from ..support.log import Progress
from ..symbolic.domain import Domain, Point, Region
from ..symbolic.functions import at_most
from .journal import DivergenceError
from .tracer import Job, Tracer


def edges(domain: Domain, region: Region) -> list[Point]:
    """The least point, the least with no size below 1, then below 2, and the greatest."""
    sizes = domain.integers()
    points = [domain.corner(region, high=())]
    for least in (1, 2):
        floors = [at_most(least, s) for s in sizes if domain.possible(*region, at_most(least, s))]
        points.append(domain.corner((*region, *floors), high=()))
    points.append(domain.corner(region, high=sizes))
    return [*{tuple(point.values()): point for point in points if point}.values()]


def check(job: Job, trace: Trace, progress: Progress) -> None:
    for edge in edges(job.signature.domain, trace.region):
        check_at(job, trace, {**trace.point, **edge}, progress)


def check_at(job: Job, trace: Trace, point: Point, progress: Progress) -> None:
    domain = job.signature.domain
    at = domain.point_text(point)
    progress(f"checking the trace with plain integers at {at}")
    try:
        Tracer(job, point, symbolic=False, reference=trace).run()
    except DivergenceError as error:
        raise Error(
            f"{error}, at {at}. The code treats a symbolic size differently from a plain "
            "integer (as n.__class__ does), or changes from call to call"
        ) from None
    except Error:
        raise
    except Exception as failure:
        # Such as view(-1) of an empty tensor. There is then no result to differ from.
        sizes = domain.of_kind(SymbolKind.Size)
        if point is job.signature.example or all(point[symbol] > 1 for symbol in sizes):
            message = f"at {at} this fails with plain integers: {summary(failure)}"
            raise refusal(message, site_of(failure)) from failure
