"""Checks a trace that took the code's path for compilers against each path of the plain call.

They should compute the same, but some do not: a model may attend in both directions once it has
dropped a mask of ones, and in one if it keeps the mask. So the code is traced again with true
answers, once for each way in which its tests of tensors and of sizes can come out. Each such trace
must give the first one's values, given what those outcomes say.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import sympy

from .._native import SymbolKind
from ..errors import UnsupportedError, refusal
from ..ir.events import Compute, Trace, View
from ..support.log import Progress
from ..symbolic.domain import Domain, Point, Region
from ..symbolic.functions import Sizes
from .attention_probes import varying_outputs
from .explore import Gap, follow
from .observer import Observer
from .path import Guard
from .probe_run import scratch_job
from .shortcuts import attention_rule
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


def check(job: TraceJob, trace: Trace, progress: Progress) -> list[Gap]:
    """The sizes at which a plain call may differ from `trace`. Raises if they are the example's.

    A path on which the code raises an error differs too, since the op would give a result there.
    An attention whose causal mask a plain call drops is marked in `trace`, with `plain_keys`.
    """
    domain, example = job.signature.domain, job.signature.example
    pending, gaps = [(PlainPath(trace.region, ()), trace.point)], list[Gap]()
    for _ in range(_MOST_PATHS):
        plain, point = pending.pop()
        point = {**example, **point}
        progress(f"tracing a plain call at {domain.point_text(point)}")
        guards, agrees = _compare(job, trace, plain, point)
        if not agrees:
            gap = _gap(trace, plain, guards, "could not be shown to give the same results")
            if domain.contains(gap.region, example):
                raise refusal(gap.reason, gap.site, kind=ShortcutError)
            gaps.append(gap)
        pending += _other_outcomes(plain, point, guards)
        pending += _other_sizes(domain, plain, point, guards)
        if not pending:
            return gaps
    gap = _gap(trace, plain, (), f"stands for more than {_MOST_PATHS} paths")
    raise refusal(gap.reason, gap.site, kind=ShortcutError)


def _gap(trace: Trace, plain: PlainPath, guards: Region, problem: str) -> Gap:
    region = _joined(plain.region, guards)
    if not plain.tests:
        reason = f"this takes another path for a compiler, which {problem}"
        return Gap(region, trace.told_of_compiler[0], reason)
    reason = (
        "this tests a tensor's contents, which an op cannot do. The code leaves the test out for "
        f"a compiler, but that path {problem}"
    )
    return Gap(region, plain.tests[0].site, reason)


def _joined(*regions: Region) -> Region:
    return tuple(dict.fromkeys(itertools.chain(*regions)))


def _compare(job: TraceJob, trace: Trace, plain: PlainPath, point: Point) -> tuple[Region, bool]:
    """Trace a plain path. Returns its guards, and whether `trace` can stand for it."""
    domain, other = job.signature.domain, scratch_job(job, {})
    # A jitted call's guard has to know the tensors that only a plain call looks at.
    constants = job.constants if job.call else other.constants
    other = dataclasses.replace(other, plain=plain, constants=constants, cached={})
    found, recorded, failure = follow(other, point, _Bystander())
    for guard in recorded:
        is_new = guard.condition not in plain.region
        if is_new and guard.condition.has(*domain.of_kind(SymbolKind.FloatScalar)):
            raise refusal("only a plain call tests this float", guard.site, kind=ShortcutError)
    guards = tuple(guard.condition for guard in recorded)
    if failure is not None:
        return guards, False
    written = {write.label for write in job.writes.get(trace, ())}
    if any(write.label not in written for write in other.writes[found]):
        return guards, False
    algebra = Algebra(Formulas(domain, _joined(plain.region, guards), point))
    facts = facts_from(algebra, plain.informative())

    attentions: dict[Trace, attention_rule.AttentionCalls] = {}

    def effects(trace: Trace) -> object:
        values = BufferValues(algebra, facts, trace.events)
        attentions[trace] = values.attentions
        objects = [leaf for leaf in trace.journal[-1].operands.values() if isinstance(leaf, str)]
        outputs = [*map(values.read, trace.outputs)]
        shared = _sharing(trace) if job.call else None
        return trace.result.tree, objects, shared, outputs, values.changed(), values.launches

    theirs = effects(found)
    if facts.learn_from_bounds(algebra.made()):
        theirs = effects(found)
    if effects(trace) != theirs or (job.call and not _same_layouts(trace, found, algebra.formulas)):
        return guards, False
    if (followers := attention_rule.to_follow(attentions[trace], attentions[found])) is None:
        return guards, False
    for position, event in enumerate(trace.events):
        if isinstance(event, Compute) and (way := followers.get(event)):
            way = max(way, event.plain_keys or way)
            trace.events[position] = dataclasses.replace(event, plain_keys=way)
    return guards, True


def _sharing(trace: Trace) -> object:
    """Which results are the same object, or share memory, with an argument or with each other."""
    buffers = [view.buffer for view in trace.outputs]
    return trace.result.objects, [b.source or buffers.index(b) for b in buffers]


def _same_layouts(a: Trace, b: Trace, formulas: Formulas) -> bool:
    """Whether the results lie alike in memory, unless eager's own layout varies for them."""

    def layout(view: View) -> Sizes:
        dims = zip(formulas.sizes(view.sizes), view.strides, strict=True)
        return formulas.sizes((view.offset, *(stride for size, stride in dims if size != 1)))

    pairs = enumerate(zip(a.outputs, b.outputs, strict=True))
    others = {position for position, (x, y) in pairs if layout(x) != layout(y)}
    return not others or others <= {*varying_outputs(a), *varying_outputs(b)}


def _other_outcomes(
    plain: PlainPath, point: Point, guards: Region
) -> Iterator[tuple[PlainPath, Point]]:
    """The paths that branch off from a traced one at a test of a tensor."""
    outcomes = [test.outcome[-1] for test in plain.tests]
    for position, test in enumerate(plain.tests):
        if test.is_open:
            region = _joined(plain.region, guards[: test.guards])
            yield PlainPath(region, [*outcomes[:position], not outcomes[position]]), point


def _other_sizes(
    domain: Domain, plain: PlainPath, point: Point, guards: Region
) -> Iterator[tuple[PlainPath, Point]]:
    """The paths that branch off from a traced one at a test of sizes."""
    floats = domain.of_kind(SymbolKind.FloatScalar)
    for position, guard in enumerate(guards):
        region = _joined(plain.region, guards[:position], (sympy.Not(guard),))
        on_sizes = [condition for condition in region if not condition.has(*floats)]
        if guard not in plain.region and (found := domain.typical(on_sizes)):
            earlier = [test.outcome[-1] for test in plain.tests if test.guards <= position]
            yield PlainPath(region, earlier), {**point, **found}
