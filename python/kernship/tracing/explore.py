"""Traces the user's code repeatedly, until every declared size is covered by some path."""

import collections
import traceback
from dataclasses import dataclass, field

from .._native import SymbolKind
from ..errors import Error, Site, UserCodeError, is_user_file, refusal, site_of, summary
from ..ir.events import Trace
from ..support.log import Progress
from ..symbolic.domain import Point, Region
from ..symbolic.functions import ZERO, equal
from .budget import Budget
from .fixed_inputs import FixedInputFinder, check_inputs_vary
from .forks import Fork, ForkFinder
from .observer import NotDynamicError, Observer
from .path import Guard
from .tracer import TraceJob, Tracer


@dataclass(frozen=True)
class Gap:
    """A set of sizes that is within the declared ranges but cannot run.

    For example, the user's code raises there, or a kernel does not compile. The op refuses such
    calls, and reports `site` and `reason`.
    """

    region: Region
    site: Site
    reason: str


@dataclass
class Paths:
    """One trace for each path through the user's code, and the gaps where the code fails."""

    traces: list[Trace] = field(default_factory=list)  # the first is the most typical
    gaps: list[Gap] = field(default_factory=list)


def explore(job: TraceJob, progress: Progress) -> Paths:
    """Trace every path that the declared sizes can take.

    At each branch of a trace, the solver looks for sizes that go another way. Any that it finds are
    queued to be traced in turn.
    """
    signature, domain = job.signature, job.signature.domain
    paths, budget, pending = Paths(), Budget(), collections.deque[Fork]()

    def visit(region: Region, point: Point) -> None:
        point = {**signature.example, **point}
        progress(f"tracing at {domain.point_text(point)}")
        finder = ForkFinder(signature, budget, region, point)
        trace, _, failure = follow(job, point, finder)
        pending.extendleft(fork for fork in finder.forks if fork.leaps)
        pending.extend(fork for fork in finder.forks if not fork.leaps)
        if failure is None:
            trace.region = finder.region
            paths.traces.append(trace)
        elif domain.contains(finder.region, signature.example):
            raise refusal(
                f"the example fails here: {summary(failure)}", site_of(failure), kind=UserCodeError
            ) from failure
        else:
            paths.gaps.append(Gap(finder.region, site_of(failure), summary(failure)))

    visit((), _first_point(job))
    while pending:
        fork = pending.popleft()
        budget.begin(fork.site, fork.shared_steps)
        visit(fork.region, fork.point)
    return paths


def follow_example(job: TraceJob, progress: Progress) -> Paths:
    """The one path that the example takes. Every branch on it becomes a guard."""
    signature, domain = job.signature, job.signature.domain
    progress(f"tracing at {domain.point_text(signature.example)}")
    trace, guards, failure = follow(job, signature.example, FixedInputFinder(signature))
    if failure is not None:
        raise refusal(
            f"the call fails here: {summary(failure)}", site_of(failure), kind=UserCodeError
        ) from failure
    trace.region = tuple(guard.condition for guard in guards)
    check_inputs_vary(signature, guards)
    return Paths([trace])


def _first_point(job: TraceJob) -> Point:
    """The sizes to trace first: the example's, with 0 and 1 raised to 2 where the ranges allow.

    The first trace counts as typical, and the layouts at sizes 0 and 1 would suit other sizes
    badly.
    """
    domain, example = job.signature.domain, job.signature.example
    small = [
        s for s in domain.of_kind(SymbolKind.Size) if example[s] < 2 <= domain.variables[s].high
    ]
    point = {**example, **dict.fromkeys(small, 2)}
    return point if domain.contains((), point) else example


def follow(
    job: TraceJob, point: Point, finder: Observer
) -> tuple[Trace, list[Guard], Exception | None]:
    """Trace at `point`. Returns the trace, its guards, and the exception if the code raised one."""
    tracer, plain = Tracer(job, point, symbolic=True), len(job.plain_comparisons)
    tracer.path.observer = finder
    try:
        with finder.observing():
            trace = tracer.run()
    except Exception as failure:
        if len(job.plain_comparisons) > plain:
            return follow(job, point, finder)
        if isinstance(failure, Error | NotDynamicError):
            raise
        # PyTorch rejects a SymBool for a flag such as is_causal. In that case, trace again with
        # comparisons in the offending files giving Python bools.
        files = {frame.filename for frame in traceback.extract_tb(failure.__traceback__)}
        files = set(filter(is_user_file, files)) - job.plain_comparisons
        if "SymBool" in str(failure) and files:
            culprit = site_of(failure).file
            job.plain_comparisons |= {culprit} if culprit in files else files
            return follow(job, point, finder)
        _require_plain_failure(job, point, failure)
        # Code can fail at a size of 0 or 1 without branching on it, as in a division by zero. Add
        # guards for those values, so that the failure is not attributed to all other sizes too.
        sizes = job.signature.domain.integers()
        culprits = [s for s in sizes if point[s] == 0 or isinstance(failure, ArithmeticError)]
        pins = [equal(symbol, ZERO + point[symbol]) for symbol in culprits if point[symbol] < 2]
        guards = [Guard(pin, site_of(failure), None) for pin in pins]
        if isinstance(finder, ForkFinder):
            for guard in guards:
                finder.split(guard)
        return tracer.trace, [*tracer.path.guards.values(), *guards], failure
    finally:
        # PyTorch's C++ keeps the path for a while, and the finder leads to the caller's tensors.
        tracer.path.observer = None
    if len(job.plain_comparisons) > plain:  # see `Comparisons`
        return follow(job, point, finder)
    return trace, [*tracer.path.guards.values()], None


def _require_plain_failure(job: TraceJob, point: Point, failure: Exception) -> None:
    """Refuse the export unless the code also fails at `point` with plain integers.

    If it fails only on symbols, the sizes are valid and must not be recorded as a gap.
    """
    try:
        Tracer(job, point, symbolic=False).run()
    except Exception:
        return
    raise refusal(
        f"this line cannot take a dynamic size: {summary(failure)}", site_of(failure)
    ) from failure
