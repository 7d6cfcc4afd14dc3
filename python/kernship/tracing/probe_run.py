"""Runs one probe: the user's code with other answers, compared with its trace. See `probes`."""

import copy
import dataclasses
from collections.abc import Collection, Mapping

from ..errors import UnsupportedError
from ..ir.events import Trace
from ..symbolic.domain import Point
from ..symbolic.functions import Sizes
from . import resemblance
from .resemblance import ProbeOutcome
from .tracer import TraceJob, Tracer


def run_probe(
    job: TraceJob,
    trace: Trace,
    answers: Mapping[str, int | str],
    strides: Mapping[int, Sizes],
    at: Point | None = None,
    copies: Collection[str] = (),
) -> ProbeOutcome:
    """Run the code with other estimates or other strides, by default at the trace's sizes.

    With other estimates, it may also differ in its calls of the functions named in `copies`.
    """
    point: Point = {**job.signature.example, **(at or trace.point)}
    tracer, finished = Tracer(scratch_job(job, strides), point, False, trace, answers), True
    try:
        tracer.run()
    except UnsupportedError:
        return ProbeOutcome.DIFFERENT
    except Exception:
        finished = False
    pair = resemblance.TracePair(job.signature.domain, point, trace, tracer.trace, finished)
    # A difference costs `ks.jit` only a variant, where an export would refuse calls.
    cautious = job.call is not None
    if not (
        pair.differ_only_in_strides(cautious) if strides else pair.differ_only_in_schedule(copies)
    ):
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
