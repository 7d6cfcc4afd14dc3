"""Checks a trace that took the code's path for compilers against each path of the plain call.

They should compute the same, but some do not: a model may attend in both directions once it has
dropped a mask of ones, and in one if it keeps the mask. So the code is traced again with true
answers, once for each way in which its tests of tensors and of sizes can come out. Each such trace
must give the first one's values, given what those outcomes say.
"""

import dataclasses
import traceback
from collections.abc import Iterator, Sequence

import sympy

from .._native import SymbolKind
from ..errors import Error, UnsupportedError, is_user_file, refusal
from ..ir.events import Trace
from ..support.log import Progress
from ..symbolic.domain import Domain, Point, Region
from ..symbolic.functions import Expr
from .explore import follow
from .observer import Observer
from .path import Guard
from .probe_run import scratch_job
from .shortcuts.algebra import Algebra
from .shortcuts.contents import BufferValues, facts_from
from .shortcuts.formulas import Formulas
from .shortcuts.plain_path import PlainPath
from .tracer import TraceJob

_MOST_PATHS = 32


class ShortcutError(UnsupportedError):
    """The plain call may give other results than the code's path for compilers."""


class _Bystander(Observer):
    def guarded(self, guard: Guard) -> None:
        """It lets each trace run to its end."""

    def stepped(self) -> None:
        """It lets each trace run to its end."""


def check(job: TraceJob, trace: Trace, progress: Progress) -> None:
    """Refuse a trace that may differ from a plain call. Errors that only the latter raises pass."""
    domain, pending = job.signature.domain, [(PlainPath(trace.region, ()), trace.point)]
    for _ in range(_MOST_PATHS):
        plain, point = pending.pop()
        point = {**job.signature.example, **point}
        progress(f"tracing a plain call at {domain.point_text(point)}")
        # A guard has to know the tensors that only a plain call looks at.
        other = scratch_job(job, {})
        constants = job.constants if job.call else other.constants
        other = dataclasses.replace(other, plain=plain, constants=constants, cached={})
        found, guards, failure = follow(other, point, _Bystander())
        conditions = [guard.condition for guard in guards]
        if failure is None:
            algebra = Algebra(Formulas(domain, (*plain.region, *conditions), point))
            changes = (
                {w.label for w in j.writes.get(t, ())} for j, t in ((job, trace), (other, found))
            )
            if not (next(changes) >= next(changes) and _same(algebra, plain, trace, found)):
                raise _refusal(trace, plain, "could not be shown to give the same results")
        elif not any(is_user_file(f.filename) for f in traceback.extract_tb(failure.__traceback__)):
            raise failure  # it is not the code that has failed
        pending += _other_paths(domain, plain, point, conditions)
        if not pending:
            return
    raise _refusal(trace, plain, f"stands for more than {_MOST_PATHS} paths")


def _refusal(trace: Trace, plain: PlainPath, problem: str) -> Error:
    if not plain.tests:
        message = f"this takes another path for a compiler, which {problem}"
        return refusal(message, trace.told_of_compiler[0], kind=ShortcutError)
    return refusal(
        "this tests a tensor's contents, which an op cannot do. The code leaves the test out for "
        f"a compiler, but that path {problem}",
        plain.tests[0].site,
        kind=ShortcutError,
    )


def _same(algebra: Algebra, plain: PlainPath, *traces: Trace) -> bool:
    def effects(trace: Trace) -> object:
        values = BufferValues(algebra, facts, trace.events)
        texts = [leaf for leaf in trace.journal[-1].operands.values() if isinstance(leaf, str)]
        outputs = [*map(values.read, trace.outputs)]
        return trace.result.tree, texts, outputs, values.changed(), values.launches

    facts = facts_from(algebra, plain.informative())
    ours, theirs = map(effects, traces)
    return ours == theirs


def _other_paths(
    domain: Domain, plain: PlainPath, point: Point, guards: Sequence[Expr]
) -> Iterator[tuple[PlainPath, Point]]:
    """The paths that branch off from one that has been traced."""

    def branch(region: Region, outcomes: Sequence[bool]) -> PlainPath:
        return PlainPath((*dict.fromkeys((*plain.region, *region)),), outcomes)

    outcomes, floats = (
        [test.outcome[-1] for test in plain.tests],
        domain.of_kind(SymbolKind.FloatScalar),
    )
    for position, test in enumerate(plain.tests):
        if test.is_open:
            yield (
                branch((*guards[: test.guards],), [*outcomes[:position], not outcomes[position]]),
                point,
            )
    for position, guard in enumerate(guards):
        if guard in plain.region:
            continue
        if guard.has(*floats):
            raise refusal(
                "only a plain call tests this float",
                plain.tests[0].site if plain.tests else None,
                kind=ShortcutError,
            )
        earlier = sum(test.guards <= position for test in plain.tests)
        other = branch((*guards[:position], sympy.Not(guard)), outcomes[:earlier])
        if found := domain.typical([c for c in other.region if not c.has(*floats)]):
            yield other, {**point, **found}
