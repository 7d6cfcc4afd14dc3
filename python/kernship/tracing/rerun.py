"""Checks each trace against the user's code run with plain integers at the edges of its region."""

import itertools
import math
from collections.abc import Iterator

from .._native import SymbolKind
from ..errors import Error, Site, refusal, site_of, summary
from ..log import Progress
from ..symbolic.domain import Domain, Point, Region
from ..symbolic.functions import at_most
from .events import Buffer, Compute, Copy, Fill, Launch, Trace, View
from .memory import DivergenceError
from .tracer import Job, Tracer


def edges(domain: Domain, region: Region) -> list[Point]:
    """The least point, the least with no size below 1, then below 2, and the greatest."""
    sizes = domain.of_kind(SymbolKind.Size, SymbolKind.IntScalar)
    points = [domain.corner(region, high=())]
    for least in (1, 2):
        floors = [at_most(least, s) for s in sizes if domain.possible(*region, at_most(least, s))]
        points.append(domain.corner((*region, *floors), high=()))
    points.append(domain.corner(region, high=sizes))
    return [*{tuple(point.values()): point for point in points if point}.values()]


def check(job: Job, trace: Trace, progress: Progress) -> None:
    domain = job.signature.domain
    for edge in edges(domain, trace.region):
        point = {**trace.point, **edge}
        at = domain.point_text(point)
        progress(f"checking the trace with plain integers at {at}")
        try:
            _compare(domain, point, trace, Tracer(job, point, trace).run(), job.site)
        except DivergenceError as error:
            raise Error(
                f"{error}, at {at}. The code treats a symbolic size differently from a plain "
                "integer (as type(n) does), or changes from call to call"
            ) from None
        except Error:
            raise
        except Exception as failure:
            # Such as view(-1) of an empty tensor. There is then no result to differ from.
            if all(point[symbol] > 1 for symbol in domain.of_kind(SymbolKind.Size)):
                message = f"at {at} this fails with plain integers: {summary(failure)}"
                raise refusal(message, site_of(failure)) from failure


def _compare(domain: Domain, point: Point, traced: Trace, plain: Trace, site: Site) -> None:
    facts = (_facts(domain, point, trace, site) for trace in (traced, plain))
    ending = (site, "the end of the call", None)
    for (_, name, expected), (where, plain_name, value) in itertools.zip_longest(
        *facts, fillvalue=ending
    ):
        if name != plain_name:
            raise DivergenceError(
                f"{where}: the code reaches {plain_name}, and the trace has {name}"
            )
        both_nan = all(isinstance(v, float) and math.isnan(v) for v in (expected, value))
        if expected != value and not both_nan:
            raise DivergenceError(f"{where}: {name} is {value}, and the trace has {expected}")


def _facts(
    domain: Domain, point: Point, trace: Trace, site: Site
) -> Iterator[tuple[Site, str, object]]:
    """All that a trace does at one point, in order."""
    numbers: dict[Buffer, int] = {}

    def shown(view: View) -> object:
        buffer = view.buffer.source or f"buffer {numbers.setdefault(view.buffer, len(numbers))}"
        return buffer, [domain.value(n, point) for n in (view.offset, *view.sizes, *view.strides)]

    for event in trace.events:
        name = {Fill: "a fill", Copy: "a copy"}.get(type(event), "")
        if isinstance(event, Launch):
            name = event.calls[0].request.name
            for call in event.calls:
                for argument, value in call.request.passes(domain, point).items():
                    yield event.site, f"{argument} of {call.request.name}", value
        elif isinstance(event, Compute):
            name = str(event.operator)
            yield event.site, f"the call of {name}", event.arguments
            for number in event.numbers:
                yield event.site, f"an argument of {name}", domain.value(number, point)
        elif isinstance(event, Fill):
            yield event.site, "the value of a fill", domain.value(event.value, point)
        yield event.site, f"the tensors of {name}", [*map(shown, event.views)]
    yield site, "the result", (trace.result, [*map(shown, trace.outputs)])
