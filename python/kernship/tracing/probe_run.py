"""Runs one probe: the user's code with other answers, compared with its trace. See `probes`."""

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping

from ..errors import Site, UnsupportedError
from ..ir.events import Trace, Written
from ..symbolic.domain import Point
from ..symbolic.functions import Sizes
from . import aliasing, resemblance
from .resemblance import ProbeOutcome
from .tracer import TraceJob, Tracer


def run_probe(
    job: TraceJob,
    trace: Trace,
    answers: Mapping[str, int | str],
    at: Point | None = None,
    copies: Collection[str] = (),
) -> ProbeOutcome:
    """Run the code with other estimates, by default at the trace's sizes.

    It may differ in its calls of the functions named in `copies`.
    """
    point: Point = {**job.signature.example, **(at or trace.point)}
    return _outcome(
        scratch_job(job, {}), trace, point, answers, lambda p: p.differ_only_in_schedule(copies)
    )


def run_layout_probe(
    job: TraceJob,
    trace: Trace,
    strides: Mapping[int, Sizes],
    written: Written,
    at: Point | None = None,
) -> ProbeOutcome:
    """Run the code with other strides of its inputs, or with those that `job` gives elsewhere."""
    point: Point = {**job.signature.example, **(at or trace.point)}

    def is_same(pair: resemblance.TracePair) -> bool:
        # A difference costs `ks.jit` only a variant, where an export would refuse calls.
        if not pair.differ_only_in_strides(cautious=job.call is not None):
            return False
        domain = job.signature.domain
        return not (pair.finished and aliasing.changes_values(domain, point, *pair.traces, written))

    return _outcome(scratch_job(job, strides), trace, point, {}, is_same)


def run_result_probe(
    job: TraceJob, trace: Trace, written: Written, point: Point
) -> tuple[bool, Site | None]:
    """Run the code with the strides that `job` gives some results, which no kernel can know.

    Returns whether values may differ, and the line of a launch if it is to blame.
    """
    blamed: list[Site] = []

    def is_same(pair: resemblance.TracePair) -> bool:
        blamed.extend(launch.site for launch in pair.launches_without_strides())
        if blamed or not pair.differ_only_in_strides(cautious=False):
            return False
        domain = job.signature.domain
        return not (pair.finished and aliasing.changes_values(domain, point, *pair.traces, written))

    outcome = _outcome(scratch_job(job, {}), trace, point, {}, is_same)
    return outcome is ProbeOutcome.DIFFERENT, next(iter(blamed), None)


def _outcome(
    job: TraceJob,
    trace: Trace,
    point: Point,
    answers: Mapping[str, int | str],
    is_same: Callable[[resemblance.TracePair], bool],
) -> ProbeOutcome:
    tracer, finished = Tracer(job, point, False, trace, answers), True
    try:
        tracer.run()
    except UnsupportedError:
        return ProbeOutcome.DIFFERENT
    except Exception:
        finished = False
    pair = resemblance.TracePair(job.signature.domain, point, trace, tracer.trace, finished)
    if not is_same(pair):
        return ProbeOutcome.DIFFERENT
    if not finished:
        return ProbeOutcome.RAISES
    return ProbeOutcome.UNSEEN if pair.ask_about_equal_strides() else ProbeOutcome.SAME


def scratch_job(job: TraceJob, strides: Mapping[int, Sizes]) -> TraceJob:
    """A copy of the job, so that a branch which only a probe takes adds no weights or notes."""
    signature = copy.copy(job.signature)
    signature.tensors = [
        dataclasses.replace(spec, strides=strides.get(index, spec.strides))
        for index, spec in enumerate(signature.tensors)
    ]
    return dataclasses.replace(
        job,
        signature=signature,
        constants=job.constants.copy(),
        notes={},
        classes={**job.classes},
        writes={},
        edits={},
    )
