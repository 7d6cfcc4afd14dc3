"""Finds out whether the user's code depends on answers that may be different where it runs.

A trace answers some questions with a guess. A model's input is taken to have the example's layout,
and an *estimate* is given for the GPU's name, memory, multiprocessor count and capability, and for
a kernel's use of registers. Code normally uses these only to schedule kernels. To check that, a
*probe* runs it again with other answers, and compares the calls that it makes.
"""

import copy
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence

import sympy

from ..errors import Site, UnsupportedError, is_library_file, refusal
from ..ir.events import Buffer, LaunchEvent, Trace
from ..ir.launches import MAX_ALIGNMENT, Alternative, Request
from ..support.archs import ARCHS
from ..support.log import Progress
from ..symbolic.domain import Point
from ..symbolic.functions import ONE, TRUE, ZERO, Expr, Sizes, at_most, equal
from . import other_answers, resemblance
from .device import CAPABILITY, MULTIPROCESSORS
from .explore import Gap, Paths
from .open_guesses import OpenGuesses
from .resemblance import ProbeOutcome
from .tracer import TraceJob, Tracer, shift_of

type _Place = tuple[int, int]  # the index of an input, and one of its dimensions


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
            if not _estimate_matters(job, trace, what, value):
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
    dims: dict[int, set[_Place]] = {}  # by their example's size
    for index, dim in _free_strides(job, trace):
        shape = job.signature.examples[index].shape
        dims.setdefault(0 if 0 in shape else shape[dim], set()).add((index, dim))
    left = {size: dims[size] for size in dims.keys() - {*job.options.sizes.exact_strides}}
    return _free_strides_that_matter(job, trace, left)


def free_strides_fixed(job: TraceJob, trace: Trace) -> dict[int, Site]:
    """The same for an export: the inputs whose strides it acts on, and a line that reads them."""
    dims: dict[int, set[_Place]] = {}
    for index, dim in _free_strides(job, trace):
        dims.setdefault(index, set()).add((index, dim))
    questions = sorted(trace.layout_questions, key=lambda question: str(question[1]))
    sites = {view.buffer.made_like or view.buffer: site for view, site in questions}
    return {i: sites[trace.inputs[i].buffer] for i in _free_strides_that_matter(job, trace, dims)}


def _free_strides(job: TraceJob, trace: Trace) -> list[_Place]:
    """The strides that the code may read, and through which some call reaches no element."""
    possible = job.signature.domain.possible
    return [p for p in _read_strides(job, trace) if possible(*trace.region, _is_free(job, p))]


def _is_free(job: TraceJob, place: _Place) -> Expr:
    index, dim = place
    sizes = job.signature.tensors[index].sizes
    return sympy.Or(equal(sizes[dim], ONE), *(equal(size, ZERO) for size in sizes))


def _read_strides(job: TraceJob, trace: Trace) -> list[_Place]:
    asked = {b.made_like or b for b in _asked_buffers(trace) & trace.strides_minded}
    inputs = ((i, view) for i, view in enumerate(trace.inputs) if view.buffer in asked)
    return [(index, dim) for index, view in inputs for dim in range(len(view.sizes))]


def _free_strides_that_matter(
    job: TraceJob, trace: Trace, groups: Mapping[int, set[_Place]]
) -> set[int]:
    """The keys of those groups of `_free_strides` in which the code acts on some stride."""
    if not groups:
        return set()
    signature, value = job.signature, job.signature.domain.value
    here = {**signature.example, **trace.point}
    smallest = {**here, **(signature.domain.corner(trace.region, ()) or {})}

    def matters(keys: Collection[int], point: Point) -> bool:
        chosen = [p for key in keys for p in groups[key] if value(_is_free(job, p), point)]
        for other in (lambda n: 2 * n + 3, lambda n: 256 * (n + 1)) if chosen else ():
            values = {
                (i, d): other(value(signature.tensors[i].strides[d], point)) for i, d in chosen
            }
            if _probe(job, trace, {}, _strides_with(job, values), point) is ProbeOutcome.DIFFERENT:
                return True
        return False

    found = set[int]()
    free_here = {
        k for k, group in groups.items() if all(value(_is_free(job, p), here) for p in group)
    }
    for keys, point in ((free_here, here), (groups.keys() - free_here, smallest)):
        if matters(keys, point):
            found |= {key for key in keys if len(keys) > 1 and matters([key], point)} or keys
    left = {p: _is_free(job, p) for key in groups.keys() - found for p in sorted(groups[key])}
    tested = _tested_strides(job, trace, left)
    return found | {key for key, group in groups.items() if group & tested}


def _tested_strides(job: TraceJob, trace: Trace, places: Mapping[_Place, Expr]) -> set[_Place]:
    """Those strides on which the code acts. Each may be any number where its condition holds."""
    if not places:
        return set()
    guesses = OpenGuesses(scratch_job(job, {}), trace)
    symbols = {guesses.stride(*place, where): place for place, where in places.items()}

    def probe(point: Point, values: Mapping[sympy.Symbol, int]) -> ProbeOutcome:
        strides = _strides_with(job, {symbols[symbol]: n for symbol, n in values.items()})
        return _probe(job, trace, {}, strides, point)

    return {symbols[s] for s in guesses.that_matter(probe, resemblance.beyond_strides)}


def _strides_with(job: TraceJob, values: Mapping[_Place, int]) -> dict[int, Sizes]:
    return {
        index: tuple(ZERO + values.get((index, d), stride) for d, stride in enumerate(spec.strides))
        for index, spec in enumerate(job.signature.tensors)
    }


def _estimate_matters(job: TraceJob, trace: Trace, what: str, value: int | str) -> bool:
    def probe(answer: int | str, point: Point | None = None) -> ProbeOutcome:
        return _probe(job, trace, {what: answer}, {}, point)

    if isinstance(value, str):
        return ProbeOutcome.DIFFERENT in map(probe, other_answers.names(value, job.footprint))
    ends = other_answers.ends(what, value)
    if ProbeOutcome.DIFFERENT in map(probe, ends):
        return True
    guesses = OpenGuesses(scratch_job(job, {}), trace)
    symbol = guesses.estimate(what, value, *ends)
    return bool(
        guesses.that_matter(lambda at, given: probe(given[symbol], at), resemblance.beyond_schedule)
    )


def alignments_fixed(job: TraceJob, trace: Trace, written: Collection[Buffer]) -> set[int]:
    """A model's inputs whose alignment does more than choose kernels, or decide on a copy."""

    def matters(index: int, buffer: Buffer) -> bool:
        guesses, what = OpenGuesses(scratch_job(job, {}), trace), shift_of(index)
        symbol = guesses.estimate(what, 0, 0, MAX_ALIGNMENT // buffer.dtype.itemsize - 1)
        copies = () if buffer in written else ("clone", "contiguous")

        def probe(point: Point, given: Mapping[sympy.Symbol, int]) -> ProbeOutcome:
            return _probe(job, trace, {what: given[symbol]}, {}, point, copies)

        return bool(guesses.that_matter(probe, resemblance.beyond_schedule))

    asked = (i for i, site in trace.asked.addresses.items() if not is_library_file(site.file))
    buffers = {index: trace.inputs[index].buffer for index in asked}
    return {i for i, buffer in buffers.items() if buffer.alignment > 1 and matters(i, buffer)}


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
        if _probe(job, trace, {CAPABILITY: later}, {}) is ProbeOutcome.DIFFERENT:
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

    def probe(arrange: other_answers.Arrangement, indices: Collection[int]) -> ProbeOutcome:
        moved = {i: new for i in indices if (new := arrange(i, specs[i])) != specs[i].strides}
        return _probe(job, trace, {}, moved) if moved else ProbeOutcome.UNSEEN

    def is_seen(arrange: other_answers.Arrangement) -> bool:
        left = {i for i, spec in enumerate(specs) if spec.sizes} - found
        if (whole := probe(arrange, left)) in (ProbeOutcome.UNSEEN, ProbeOutcome.SAME):
            return whole is ProbeOutcome.SAME
        parts = [part for group in groups.values() if (part := left.intersection(group))]
        parts = [p for p in parts if len(parts) > 1 and probe(arrange, p) is ProbeOutcome.DIFFERENT]
        found.update(*parts or [left if whole is ProbeOutcome.DIFFERENT else set()])
        return True

    # Most code asks only about tensors that it has made dense, and then the first few will do.
    if any([*map(is_seen, other_answers.FIRST_ARRANGEMENTS)]):
        for arrange in other_answers.further_arrangements(specs):
            is_seen(arrange)
        left = {place: TRUE for place in _read_strides(job, trace) if place[0] not in found}
        found.update(index for index, _ in _tested_strides(job, trace, left))
    return found


def _probe(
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
    if not (pair.differ_only_in_strides() if strides else pair.differ_only_in_schedule(copies)):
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
