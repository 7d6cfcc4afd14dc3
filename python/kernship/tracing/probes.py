"""Finds out whether the user's code depends on answers that may be different where it runs.

A trace answers some questions with a guess. A model's input is taken to have the example's layout,
and an *estimate* is given for the GPU's name, memory, multiprocessor count and capability, and for
a kernel's use of registers. Code normally uses these only to schedule kernels. To check that, a
*probe* runs it again with other answers, and compares the calls that it makes.
"""

import copy
import dataclasses
import enum
from collections.abc import Callable, Collection, Mapping, Sequence

import sympy

from ..errors import Site, UnsupportedError, is_library_file, refusal
from ..ir.events import Buffer, LaunchEvent, Trace
from ..ir.launches import Alternative, Request
from ..support.archs import ARCHS
from ..support.log import Progress
from ..symbolic.domain import Point
from ..symbolic.functions import ZERO, Sizes, at_most, equal
from . import other_answers, resemblance
from .device import CAPABILITY, MULTIPROCESSORS
from .explore import Gap, Paths
from .tracer import TraceJob, Tracer


class _Outcome(enum.Enum):
    UNSEEN = enum.auto()  # the same, and no tensor that the code asks about has other strides
    SAME = enum.auto()
    DIFFERENT = enum.auto()
    RAISES = enum.auto()  # so eager has no result with these answers


def check(job: TraceJob, paths: Paths, progress: Progress) -> None:
    """Make the export refuse the calls for which a guess would give another result than eager."""
    for trace in paths.traces:
        _check_weights_with_gaps(job, trace)
        if _asked_buffers(trace) and not job.options.layouts.strided:
            progress("checking the trace with other layouts of the inputs")
            trace.layout_uses += [(trace.inputs[i].buffer, None) for i in _laid_out(job, trace)]
        for what, (value, site) in trace.estimates.items():
            if what == CAPABILITY:  # see `check_binaries`
                continue
            progress(f"checking the trace with other values for {what}")
            others = other_answers.estimates(what, value, job.askers)
            if _Outcome.DIFFERENT not in (_probe(job, trace, {what: x}, {}) for x in others):
                continue
            if what != MULTIPROCESSORS:
                raise refusal(
                    f"what the code computes depends on {what}, which may be different when it "
                    "runs; use that only to configure kernels, or write a number instead",
                    site,
                )
            paths.gaps.append(_other_gpus(job, trace, "the result depends on"))


def check_binaries(
    job: TraceJob, paths: Paths, alternatives: Callable[[Request], Sequence[Alternative]]
) -> None:
    """The rest of `check`, which needs the compiled kernels."""
    for trace in paths.traces:
        launches = (event for event in trace.events if isinstance(event, LaunchEvent))
        binaries = [a.binary for launch in launches for a in alternatives(launch.request)]
        # A kernel that reads its multiprocessor's id may index scratch that the count has sized.
        if MULTIPROCESSORS in trace.estimates and any(b.reads_smid for b in binaries):
            paths.gaps.append(_other_gpus(job, trace, "a kernel reads %smid, and may rely on"))
        if CAPABILITY in trace.estimates:
            arch, site = trace.estimates[CAPABILITY]
            if all(b.ptx for b in binaries if b.arch == arch):  # or no later GPU can run them
                paths.gaps += _later_gpus(job, trace, int(arch), site)


def free_strides_minded(job: TraceJob, trace: Trace) -> set[int]:
    """The sizes to add to a jitted trace's `SizeRule.exact_strides`.

    Their dimensions are 1 or empty in some call, and the code then acts on the value of a stride
    through which no element is reached.
    """
    signature, asked = job.signature, _asked_buffers(trace) & trace.strides_minded
    specs = {i: spec for i, spec in enumerate(signature.tensors) if trace.inputs[i].buffer in asked}
    value, example = signature.domain.value, signature.example
    smallest = {**example, **((specs and signature.domain.corner(trace.region, ())) or {})}
    dims: dict[int, set[tuple[int, int]]] = {}  # as (input, dimension), by their example's size
    for index, spec in specs.items():
        shape = signature.examples[index].shape
        for dim, size in enumerate(spec.sizes):
            if 0 in shape or value(size, smallest) == 1:
                dims.setdefault(0 if 0 in shape else shape[dim], set()).add((index, dim))

    def matters(sizes: Collection[int], point: Point) -> bool:
        chosen = {place for size in sizes for place in dims[size]}
        for other in (lambda n: 2 * n + 3, lambda n: 256 * (n + 1)) if chosen else ():
            strides = {
                index: tuple(
                    ZERO + other(value(stride, point)) if (index, dim) in chosen else stride
                    for dim, stride in enumerate(spec.strides)
                )
                for index, spec in specs.items()
            }
            if _probe(job, trace, {}, strides, point) is _Outcome.DIFFERENT:
                return True
        return False

    found, left = set[int](), dims.keys() - {*job.options.sizes.exact_strides}
    for sizes, point in ((left & {0, 1}, example), (left - {0, 1}, smallest)):
        if matters(sizes, point):
            found |= {n for n in sizes if len(sizes) > 1 and matters([n], point)} or sizes
    return found


def _asked_buffers(trace: Trace) -> set[Buffer]:
    """Those whose layout the code asks about. The library's kernels are right for every layout."""
    return {view.buffer for view, site in trace.layout_questions if not is_library_file(site.file)}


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


def _other_gpus(job: TraceJob, trace: Trace, cause: str) -> Gap:
    count, site = trace.estimates[MULTIPROCESSORS]
    differs = sympy.Not(equal(job.signature.multiprocessors(int(count)), ZERO + count))
    reason = f"{cause} the number of multiprocessors, which was {count} at export"
    return Gap((*trace.region, differs), site, reason)


def _later_gpus(job: TraceJob, trace: Trace, arch: int, site: Site) -> list[Gap]:
    """Of the later GPUs that would take the code for `arch`, those that eager treats otherwise."""
    for later in sorted(other for other in ARCHS if other > arch):
        if later in job.signature.archs:
            break
        if _probe(job, trace, {CAPABILITY: later}, {}) is _Outcome.DIFFERENT:
            reason = f"the result depends on {CAPABILITY}; export again with this GPU in archs"
            return [Gap((*trace.region, at_most(later, job.signature.device_arch())), site, reason)]
    return []


def _laid_out(job: TraceJob, trace: Trace) -> set[int]:
    """The inputs for which another layout changes what the code does."""
    # Inputs that the same lines ask about are probed together, such as the caches of all layers.
    groups: dict[frozenset[Site], list[int]] = {}
    for index, view in enumerate(trace.inputs):
        sites = frozenset(site for v, site in trace.layout_questions if v.buffer is view.buffer)
        groups.setdefault(sites, []).append(index)
    specs, found = job.signature.tensors, set[int]()

    def probe(arrange: other_answers.Arrangement, indices: Collection[int]) -> _Outcome:
        moved = {i: new for i in indices if (new := arrange(i, specs[i])) != specs[i].strides}
        return _probe(job, trace, {}, moved) if moved else _Outcome.UNSEEN

    def is_seen(arrange: other_answers.Arrangement) -> bool:
        left = {i for i, spec in enumerate(specs) if spec.sizes} - found
        if (whole := probe(arrange, left)) in (_Outcome.UNSEEN, _Outcome.SAME):
            return whole is _Outcome.SAME
        parts = [part for group in groups.values() if (part := left.intersection(group))]
        parts = [p for p in parts if len(parts) > 1 and probe(arrange, p) is _Outcome.DIFFERENT]
        found.update(*parts or [left if whole is _Outcome.DIFFERENT else set()])
        return True

    # Most code asks only about tensors that it has made dense, and then the first few will do.
    if any([*map(is_seen, other_answers.FIRST_ARRANGEMENTS)]):
        for arrange in other_answers.further_arrangements(specs):
            is_seen(arrange)
    return found


def _probe(
    job: TraceJob,
    trace: Trace,
    answers: Mapping[str, int | str],
    strides: Mapping[int, Sizes],
    at: Point | None = None,
) -> _Outcome:
    """Run the code with other estimates or other strides, by default at the trace's sizes."""
    point: Point = {**job.signature.example, **(at or trace.point)}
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
    if not finished:
        return _Outcome.RAISES
    return _Outcome.UNSEEN if pair.ask_about_equal_strides() else _Outcome.SAME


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
