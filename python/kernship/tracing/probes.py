"""Finds out whether the user's code depends on answers that may be different where it runs.

A trace answers some questions with a guess. A model's input is taken to have the example's layout,
and an *estimate* is given for the GPU's name, memory and multiprocessor count, and for a kernel's
use of registers. Code normally uses these only to schedule kernels. To check that, a *probe* runs
it again with other answers, and compares the calls that it makes.
"""

import copy
import dataclasses
import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

import sympy

from ..errors import Site, UnsupportedError, refusal
from ..ir.events import LaunchEvent, Trace
from ..support.archs import ARCHS
from ..support.log import Progress
from ..symbolic.domain import Point
from ..symbolic.functions import ZERO, Sizes, equal
from . import resemblance
from .device import MULTIPROCESSORS
from .explore import Gap, Paths
from .memory import strides_in
from .signature import TensorSpec
from .tracer import TraceJob, Tracer

type _Arrangement = Callable[[TensorSpec], Sizes]  # gives an input other strides

_LIBRARY = Path(__file__).parents[1] / "kernels"  # its kernels are right for every layout
_SPREAD = 7  # a factor between strides that code is unlikely to produce by chance
_CHANNELS_LAST = {4: (0, 2, 3, 1), 5: (0, 2, 3, 4, 1)}
_ARRANGEMENTS: Sequence[_Arrangement] = (
    lambda spec: tuple(stride * _SPREAD for stride in spec.strides),
    lambda spec: strides_in(range(len(spec.sizes)), spec.sizes),
    lambda spec: strides_in(range(len(spec.sizes))[::-1], spec.sizes),
    lambda spec: strides_in(_CHANNELS_LAST.get(len(spec.sizes), spec.order), spec.sizes),
)


class _Outcome(enum.Enum):
    SAME = enum.auto()
    DIFFERENT = enum.auto()
    RAISES = enum.auto()  # so eager has no result with these answers


def check(job: TraceJob, paths: Paths, progress: Progress) -> None:
    """Make the export refuse the calls for which a guess would give another result than eager."""
    for trace in paths.traces:
        _check_weights_with_gaps(job, trace)
        askers = (Path(site.file) for _, site in trace.layout_questions)
        if (
            any(not file.is_relative_to(_LIBRARY) for file in askers)
            and not job.options.layouts.strided
        ):
            progress("checking the trace with other layouts of the inputs")
            trace.layout_uses += [(trace.inputs[i].buffer, None) for i in _laid_out(job, trace)]
        for what, (value, site) in trace.estimates.items():
            progress(f"checking the trace with other values for {what}")
            outcomes = (_probe(job, trace, {what: other}, {}) for other in _others(value))
            if _Outcome.DIFFERENT not in outcomes:
                continue
            if what != MULTIPROCESSORS:
                raise refusal(
                    f"what the code computes depends on {what}, which may be different when it "
                    "runs; use that only to configure kernels, or write a number instead",
                    site,
                )
            paths.gaps.append(_other_gpus(job, trace, int(value), site))


def _check_weights_with_gaps(job: TraceJob, trace: Trace) -> None:
    """An export stores a weight without its gaps. Refuse code that knows the strides by heart."""
    for event in trace.events:
        for view in event.views:
            source, step = view.buffer.source, view.derivation
            by_address = step is None and isinstance(event, LaunchEvent)
            if not (source and by_address) or source.is_input:
                continue
            held = job.constants.tensors[source.index]
            order = [dim for dim in view.buffer.order if dim < held.dim()]  # less a complex pair's
            if view.buffer not in trace.strides_minded and not held.permute(order).is_contiguous():
                raise refusal(
                    "this relies on the strides of a weight that is not dense, and an export "
                    "stores weights densely; read the strides in the call, with .stride()",
                    event.site,
                )


def _others(value: int | str) -> Sequence[int | str]:
    """Answers on both sides of an estimate, so that a test of it goes the other way for one."""
    if isinstance(value, str):
        return "", " ".join(arch.card for arch in ARCHS.values())
    return value // 8 + 1, value * 4 + 1


def _other_gpus(job: TraceJob, trace: Trace, count: int, site: Site) -> Gap:
    differs = sympy.Not(equal(job.signature.multiprocessors(count), ZERO + count))
    reason = f"the result depends on the number of multiprocessors, which was {count} at export"
    return Gap((*trace.region, differs), site, reason)


def _laid_out(job: TraceJob, trace: Trace) -> set[int]:
    """The inputs for which another layout changes what the code does."""
    # Inputs that the same lines ask about are probed together, such as the caches of all layers.
    groups: dict[frozenset[Site], list[int]] = {}
    for index, view in enumerate(trace.inputs):
        sites = frozenset(site for buffer, site in trace.layout_questions if buffer is view.buffer)
        groups.setdefault(sites, []).append(index)
    specs, found = job.signature.tensors, set[int]()

    def probe(arrange: _Arrangement, indices: Collection[int]) -> _Outcome:
        moved = {i: strides for i in indices if (strides := arrange(specs[i])) != specs[i].strides}
        return _probe(job, trace, {}, moved) if moved else _Outcome.SAME

    for arrange in _ARRANGEMENTS:
        left = {i for i, spec in enumerate(specs) if spec.sizes} - found
        if (whole := probe(arrange, left)) is _Outcome.SAME:
            continue
        parts = [part for group in groups.values() if (part := left.intersection(group))]
        parts = [p for p in parts if len(parts) > 1 and probe(arrange, p) is _Outcome.DIFFERENT]
        found.update(*parts or [left if whole is _Outcome.DIFFERENT else set()])
    return found


def _probe(
    job: TraceJob, trace: Trace, answers: Mapping[str, int | str], strides: Mapping[int, Sizes]
) -> _Outcome:
    """Run the code at the trace's sizes, with other estimates or other strides of inputs."""
    point: Point = {**job.signature.example, **trace.point}
    tracer, finished = Tracer(scratch_job(job, strides), point, False, trace, answers), True
    try:
        tracer.run()
    except UnsupportedError:
        return _Outcome.DIFFERENT
    except Exception:
        finished = False
    pair = resemblance.TracePair(job.signature.domain, point, trace, tracer.trace, finished)
    if not (pair.differ_only_in_strides() if strides else pair.differ_only_in_schedule()):
        return _Outcome.DIFFERENT
    return _Outcome.SAME if finished else _Outcome.RAISES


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
    )
