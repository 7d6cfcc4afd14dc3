"""Traces again and again until every declared size is on some path."""

import collections
import traceback
from dataclasses import dataclass, field

import sympy

from .._native import SymbolKind
from ..errors import Error, Site, is_user_file, refusal, site_of, summary
from ..ir.events import Trace
from ..support.log import Progress
from ..symbolic.domain import Point, Region, UndecidedError
from ..symbolic.functions import ZERO, Expr, equal
from .path import Guard
from .tracer import Job, Tracer

MAX_PATHS = 128
MAX_PINNED_VALUES = 64


class NotDynamicError(Exception):
    """These inputs have to be constants; capture starts again."""

    def __init__(self, sites: dict[str, Site]) -> None:
        self.sites = sites  # by name, the line that depends on it


@dataclass(frozen=True)
class Gap:
    """Declared sizes that cannot run."""

    region: Region
    site: Site
    reason: str


@dataclass
class Paths:
    traces: list[Trace] = field(default_factory=list)  # the first is the most typical
    gaps: list[Gap] = field(default_factory=list)


def explore(job: Job, progress: Progress) -> Paths:
    signature, domain = job.signature, job.signature.domain
    paths, splits = Paths(), collections.Counter[Site]()
    pending: collections.deque[tuple[Region, Point]] = collections.deque([((), _first_point(job))])
    while pending:
        region, point = pending.popleft()
        point = {**signature.example, **point}
        progress(f"tracing at {domain.point_text(point)}")
        trace, guards, failure = _follow(job, point)
        for guard in guards:
            _check_guard(job, region, guard)
            other = (*region, sympy.Not(guard.condition))
            try:
                witness = domain.typical(other)
            except UndecidedError:
                raise refusal(
                    f"cannot work out for which sizes {domain.text(guard.condition)} holds; "
                    "narrow the declared ranges",
                    guard.site,
                ) from None
            if witness is not None:
                pending.append((other, witness))
                region = (*region, guard.condition)
                splits[guard.site] += 1
        if failure is None:
            trace.region = region
            paths.traces.append(trace)
        elif domain.contains(region, signature.example):
            raise refusal(
                f"the example fails here: {summary(failure)}", site_of(failure)
            ) from failure
        else:
            paths.gaps.append(Gap(region, site_of(failure), summary(failure)))
        if len(pending) + len(paths.traces) + len(paths.gaps) > MAX_PATHS:
            raise refusal(
                f"the code takes over {MAX_PATHS} different paths across the declared sizes, and "
                "this line splits it most often; narrow the ranges",
                splits.most_common(1)[0][0],
            )
    return paths


def follow_example(job: Job, progress: Progress) -> Paths:
    """The one path that the example takes. Every branch on it becomes a guard."""
    signature, domain = job.signature, job.signature.domain
    progress(f"tracing at {domain.point_text(signature.example)}")
    trace, guards, failure = _follow(job, signature.example)
    if failure is not None:
        raise refusal(f"the call fails here: {summary(failure)}", site_of(failure)) from failure
    trace.region = tuple(guard.condition for guard in guards)
    asked = {s: g.site for g in reversed(guards) for s in g.condition.free_symbols}
    floats = domain.of_kind(SymbolKind.FloatScalar)
    on_integers = [c for c in trace.region if c.free_symbols.isdisjoint(floats)]
    # As constants they cost the solver nothing, and strides made of them are known multiples of 16.
    constant = {
        name: asked[s]
        for s, name in signature.optional.items()
        if s in asked
        and (s in floats or domain.proves(equal(s, ZERO + signature.example[s]), on_integers))
    }
    if constant:
        raise NotDynamicError(constant)
    return Paths([trace])


def _first_point(job: Job) -> Point:
    """The example, moved off sizes 0 and 1, whose layouts would serve other sizes badly."""
    domain, example = job.signature.domain, job.signature.example
    small = [
        s for s in domain.of_kind(SymbolKind.Size) if example[s] < 2 <= domain.variables[s].high
    ]
    point = {**example, **dict.fromkeys(small, 2)}
    return point if domain.contains((), point) else example


def _follow(job: Job, point: Point) -> tuple[Trace, list[Guard], Exception | None]:
    tracer = Tracer(job, point, symbolic=True)
    try:
        return tracer.run(), [*tracer.path.guards.values()], None
    except Error:
        raise
    except Exception as failure:
        # PyTorch takes no symbolic bool for a flag such as is_causal.
        files = {frame.filename for frame in traceback.extract_tb(failure.__traceback__)}
        files = set(filter(is_user_file, files)) - job.plain_comparisons
        if "SymBool" in str(failure) and files:
            culprit = site_of(failure).file
            job.plain_comparisons |= {culprit} if culprit in files else files
            return _follow(job, point)
        _require_plain_failure(job, point, failure)
        # Arithmetic can fail on a zero without any branch having asked for it.
        sizes = job.signature.domain.integers()
        culprits = [s for s in sizes if point[s] == 0 or isinstance(failure, ArithmeticError)]
        pins = [equal(symbol, ZERO + point[symbol]) for symbol in culprits if point[symbol] < 2]
        guards = [
            *tracer.path.guards.values(),
            *(Guard(pin, site_of(failure), None) for pin in pins),
        ]
        return tracer.trace, guards, failure


def _require_plain_failure(job: Job, point: Point, failure: Exception) -> None:
    """Sizes cannot run only if the code fails on them as plain integers too."""
    try:
        Tracer(job, point, symbolic=False).run()
    except Exception:
        return
    raise refusal(
        f"this line cannot take a dynamic size: {summary(failure)}", site_of(failure)
    ) from failure


def _check_guard(job: Job, region: Region, guard: Guard) -> None:
    domain, optional = job.signature.domain, job.signature.optional
    symbols: set[Expr] = guard.condition.free_symbols
    floats = symbols & set(domain.of_kind(SymbolKind.FloatScalar))
    if floats:
        raise NotDynamicError({optional[symbol]: guard.site for symbol in floats})
    if guard.pinned is None or domain.cases([guard.pinned], region, MAX_PINNED_VALUES):
        return
    if symbols & optional.keys():
        raise NotDynamicError({optional[s]: guard.site for s in symbols & optional.keys()})
    raise refusal(
        f"this line needs {domain.text(guard.pinned)} as a plain number (for a loop, a lookup or a "
        f"library call), and it takes over {MAX_PINNED_VALUES} values; "
        "narrow its range to that many or make it static",
        guard.site,
    )
